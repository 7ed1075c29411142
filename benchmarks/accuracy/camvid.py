"""Score encoders on CamVid by dense kNN: as released, distilled, continued, and after SemCL.

    python -m benchmarks.accuracy.camvid CAMVID OUT [--ranks N] [NAME ...]

CAMVID holds train, trainannot, val and valannot. Finished runs are not repeated.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.commands import run_outrigger

RESNET, DINOV2 = "resnet18.a1_in1k", "facebook/dinov2-small"
DISTILL = "--config distill_dinov2_resnet -b 16"


class Experiment(NamedTuple):
    scoring: str
    """The flags of `eval dense`, after the model where that has a name."""
    training: str = ""
    data: str = "train"


def distill(flags: str) -> Experiment:
    return Experiment("--cropsize 112", f"{DISTILL} --cropsize 112 --iters 100 {flags}")


def contrast(method: str, flags: str = "") -> Experiment:
    both = f"--pretrained {RESNET} --cropsize 96 -b 16 --iters 60 --optimizer adamw --no-scale-lr"
    both += " --lr 1e-4 --moco-t 0.2 --moco-mlp-dim 1024 --wd 0.1 --decay-norm-bias"
    both += " --no-freeze-bn --head-lr-scale 1 --freeze-encoder-steps 0"
    own, data = ("", "pairs") if method == "semcl" else ("--warmup-epochs 0.34", "train")
    return Experiment("--cropsize 224", f"--method {method} {both} {own} {flags}", data=data)


CONTINUE = f"--config dinov2_continue --pretrained {DINOV2} --local-crops 2 --local-cropsize 56"
EXPERIMENTS = {
    "resnet": Experiment(f"{RESNET} --cropsize 224"),
    "resnet-16": Experiment(f"{RESNET} --cropsize 224 --output-stride 16"),
    "dinov2": Experiment(f"{DINOV2} --cropsize 224"),
    "distilled": Experiment("--cropsize 224", f"{DISTILL} --cropsize 168 --iters 250"),
    "resnet-16-112": Experiment(f"{RESNET} --cropsize 112 --output-stride 16"),
    "cosine": distill("--pooled-weight 1"),
    "cosine-default": distill(""),
    "cosine-alone": distill("--pooled-weight 0"),
    "relations": distill("--patch-loss relations --pooled-weight 1"),
    "dinov2-112": Experiment(f"{DINOV2} --cropsize 112"),
    "continued": Experiment("--cropsize 112", f"{CONTINUE} --cropsize 112 -b 16 --iters 100"),
    "semcl": contrast("semcl"),
    "semcl-frozen": contrast("semcl", "--freeze-bn"),
    "mocov3": contrast("mocov3"),
    "mocov3-frozen": contrast("mocov3", "--freeze-bn"),
}


def shard_camvid(camvid: Path, out: Path) -> None:
    for name, split in ("pairs", "train"), ("train", "train"), ("val", "val"):
        kind = ["masks", "--compact"] if name == "pairs" else ["segmentation"]
        folders = "--images", camvid / split, "--masks", camvid / f"{split}annot"
        run_outrigger("shard", *kind, out / name, *folders, "--ignore", 11)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("camvid", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=list(EXPERIMENTS))
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_intermixed_args()
    if not ((out := options.out) / "val").exists():
        shard_camvid(options.camvid, out)
    ranks = "--ranks", options.ranks
    for name in options.names:
        one, model = EXPERIMENTS[name], []
        if one.training:
            model = [out / name]
            places = "--data", out / one.data, "--output-dir", out / name, "--resume", "auto"
            run_outrigger("train", *places, *one.training.split(), *ranks)
        data = "--train-data", out / "train", "--val-data", out / "val"
        flags = *one.scoring.split(), *data, *ranks, "--json"
        score = json.loads(run_outrigger("eval", "dense", *model, *flags))
        print(f"{name}: mIoU {score['miou']:.2f}, pixels {score['pixel_accuracy']:.2f}", flush=True)


if __name__ == "__main__":
    main()
