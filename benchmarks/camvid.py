"""Score encoders on CamVid by dense kNN: as released, distilled, continued, and after SemCL.

    python benchmarks/camvid.py CAMVID OUT [--ranks N] [--copies N] [NAME ...]

CAMVID holds train, trainannot, val and valannot. Finished runs are not repeated.
--copies repeats the data, in another OUT, to show how the peak memory grows.
"""

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

RECIPES = Path(__file__).parents[1] / "launch/recipes"
RESNET, DINOV2 = "resnet18.a1_in1k", "facebook/dinov2-small"


class Experiment(NamedTuple):
    scoring: str
    """The flags of `eval dense`, after the model where that has a name."""
    training: str = ""
    recipe: str = ""
    data: str = "train"


def distill(flags: str) -> Experiment:
    short = f"--cropsize 112 -b 16 --iters 100 {flags}"
    return Experiment("--cropsize 112", short, "distill_dinov2_resnet")


def contrast(method: str, flags: str = "") -> Experiment:
    both = f"--pretrained {RESNET} --cropsize 96 -b 16 --iters 60 --optimizer adamw --no-scale-lr"
    both += " --lr 1e-4 --moco-t 0.2 --moco-mlp-dim 1024 --wd 0.1 --decay-norm-bias"
    both += " --no-freeze-bn --head-lr-scale 1 --freeze-encoder-steps 0"
    own, data = ("", "pairs") if method == "semcl" else ("--warmup-epochs 0.34", "train")
    return Experiment("--cropsize 224", f"--method {method} {both} {own} {flags}", data=data)


CONTINUE = f"--pretrained {DINOV2} --cropsize 112 --local-crops 2 --local-cropsize 56 -b 16"
EXPERIMENTS = {
    "resnet": Experiment(f"{RESNET} --cropsize 224"),
    "resnet-16": Experiment(f"{RESNET} --cropsize 224 --output-stride 16"),
    "random-16": Experiment("--cropsize 224 --output-stride 16"),
    "dinov2": Experiment(f"{DINOV2} --cropsize 224"),
    "distilled": Experiment(
        "--cropsize 224", "--cropsize 168 -b 16 --iters 250", "distill_dinov2_resnet"
    ),
    "resnet-16-112": Experiment(f"{RESNET} --cropsize 112 --output-stride 16"),
    "cosine": distill("--pooled-weight 1"),
    "cosine-default": distill(""),
    "cosine-alone": distill("--pooled-weight 0"),
    "relations": distill("--patch-loss relations --pooled-weight 1"),
    "dinov2-112": Experiment(f"{DINOV2} --cropsize 112"),
    "continued": Experiment("--cropsize 112", f"{CONTINUE} --iters 100", "dinov2_continue"),
    "semcl": contrast("semcl"),
    "semcl-lr-0": contrast("semcl", "--lr 0"),
    "semcl-frozen": contrast("semcl", "--freeze-bn"),
    "semcl-frozen-object": contrast("semcl", "--freeze-bn --crop-object 0.2"),
    "mocov3": contrast("mocov3"),
    "mocov3-frozen": contrast("mocov3", "--freeze-bn"),
}


def outrigger(*words: object) -> str:
    command = [sys.executable, "-m", "outrigger", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def shard(camvid: Path, out: Path, copies: int) -> None:
    if copies > 1:
        original, camvid = camvid.absolute(), out / "copies"
        for folder in ("train", "trainannot", "val", "valannot"):
            (camvid / folder).mkdir(parents=True)
            for number in range(copies):
                (camvid / folder / str(number)).symlink_to(original / folder)
    for name, split in [("pairs", "train")] * (copies == 1) + [("train", "train"), ("val", "val")]:
        kind = ["masks", "--compact"] if name == "pairs" else ["segmentation"]
        folders = "--images", camvid / split, "--masks", camvid / f"{split}annot"
        outrigger("shard", *kind, out / name, *folders, "--ignore", 11)


def random_resnet(out: Path) -> Path:
    """timm would zero each block's last gain, and leave only the shortcuts to be scored."""
    import timm
    import torch

    torch.manual_seed(0)
    model = timm.create_model("resnet18", num_classes=0, zero_init_last=False)
    torch.save(model.state_dict(), out / "random.pth")
    return out / "random.pth"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("camvid", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=list(EXPERIMENTS))
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--copies", type=int, default=1)
    options = parser.parse_intermixed_args()
    if not ((out := options.out) / "val").exists():
        shard(options.camvid, out, options.copies)
    ranks = "--ranks", options.ranks
    for name in options.names:
        one, model = EXPERIMENTS[name], [random_resnet(out)] if name == "random-16" else []
        if one.training:
            model = [out / name]
            recipe = ["--config", RECIPES / f"{one.recipe}.yaml"] if one.recipe else []
            places = "--data", out / one.data, "--output-dir", out / name, "--resume", "auto"
            outrigger("train", *recipe, *places, *one.training.split(), *ranks)
        data = "--train-data", out / "train", "--val-data", out / "val"
        printed = outrigger("eval", "dense", *model, *one.scoring.split(), *data, *ranks, "--json")
        result = json.loads(printed)
        print(
            f"{name}: mIoU {result['miou']:.2f}, pixels {result['pixel_accuracy']:.2f}", flush=True
        )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"the largest process peaked at {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
