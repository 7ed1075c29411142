"""`outrigger demo`: the whole path on generated images, as the commands that a user would type."""

import csv
import json
import shlex
from itertools import count
from pathlib import Path
from typing import Literal

from outrigger.cli.flags import Command
from outrigger.cli.main import main as outrigger
from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.value_types import LocalPath
from outrigger_data.convert import demo_images
from outrigger_data.errors import UserError

# Sized for two CPU cores.
SMALL = "--ranks 2 --ds-config zero2 --precision fp32 -a test_resnet --cropsize 32 --no-blur -p 20"
ADAMW = "--optimizer adamw --weight-decay 0.05 --save-every 1000 --eval-every 1000 --no-compile"
HEADS = "--moco-dim 32 --moco-mlp-dim 128 --moco-m 0.9 --moco-t 0.2"
RECIPES = {
    "mocov3": f"{HEADS} -b 96 --epochs 4 --warmup-epochs 0.5 --lr 0.01 --crop-min 0.4",
    "semcl": f"{HEADS} -b 32 --iters 110 --lr 0.025 --crop-min 0.3 --loss-mode mocov3",
    "seed": "-b 96 --epochs 3 --warmup-epochs 0 --lr 0.01 --crop-min 0.4 --queue 1024 "
    "--distill-t 0.05",
}
FINETUNING = "--ranks 1 --precision fp32 --no-compile --iters 30 --eval-every 30"


class DemoOptions(SettingsGroup):
    """Generate a small image set, pretrain on two ranks, export, fine-tune and predict.

    outrigger demo
    """

    method: Literal["mocov3", "semcl", "seed"] = setting("the pretraining method", "mocov3")
    output_dir: LocalPath | None = setting("a new folder for it all (default: runs/demo)", None)


class _StepFailed(Exception):
    """The command has already said why."""


def main(argv: list[str]) -> int:
    options = Command("demo", DemoOptions).parse(argv)
    folder = options.output_dir or _unused_folder()
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty; use another --output-dir")
    try:
        _demonstrate(options.method, folder, _device_flags())
    except _StepFailed:
        return 1
    return 0


def _device_flags() -> list[str]:
    from outrigger.runtime.distributed import devices  # imports torch

    try:
        if devices.count_gpus("auto") != 1:
            return []
        print("Two ranks cannot share this machine's one GPU, so the demo runs on the CPU.")
    except UserError:
        print("The demo runs on the CPU. `outrigger doctor` says why PyTorch cannot use the GPU.")
    return ["--device", "cpu"]


def _unused_folder() -> Path:
    names = (Path("runs", "demo" if n == 1 else f"demo-{n}") for n in count(1))
    return next(name for name in names if not name.exists())


def _demonstrate(method: str, folder: Path, device: list[str]) -> None:
    images, shards, run = folder / "images", folder / "shards", folder / "run"
    print(f"The demo's images are generated patterns, not photographs. They go in {images}.")
    demo_images.write_classes(images / "val", per_class=60, seed=1)
    _run("shard", "folder", images / "val", shards / "val")
    if method == "semcl":
        demo_images.write_scenes(images / "train", count=960, seed=0)
        _run("shard", "masks", images / "train", shards / "train", "--layout", "label-maps")
    else:
        demo_images.write_classes(images / "train", per_class=360, seed=0)
        _run("shard", "folder", images / "train", shards / "train")

    def train(method: str, *flags: str | Path) -> None:
        data = ("--data", shards / "train", "--val-data", shards / "val")
        recipe = f"{SMALL} {ADAMW} {RECIPES[method]}".split()
        _run("train", "--method", method, *data, *recipe, *device, *flags)

    if method == "seed":
        print("\nSEED needs a teacher. So that nothing is downloaded, MoCo v3 trains one first.")
        train("mocov3", "--output-dir", folder / "teacher")
        train("seed", "--distill", folder / "teacher", "--output-dir", run)
    else:
        train(method, "--output-dir", run)
    _run("export", run, folder / "export")

    labelled, classifier, predictions = (
        images / "labelled",
        folder / "classifier",
        folder / "val.csv",
    )
    demo_images.write_classes(labelled, per_class=20, seed=2)
    places = "--data", labelled, "--output-dir", classifier
    _run("finetune", run, *places, *FINETUNING.split(), *device)
    _run("predict", classifier, images / "val", "--output", predictions, *device)

    before, *_, after = (
        json.loads(line)["top1"] for line in (run / "knn.jsonl").read_bytes().splitlines()
    )
    source = f"local-dir:{folder / 'export'}"
    print(f"\nThe curves are in {run / 'curves.png'}. Load the encoder with")
    print(f"  timm.create_model({source!r}, pretrained=True)")
    print(
        f"kNN top-1 on the generated images: {before:.1f}% before training, {after:.1f}% after "
        f"(chance: {100 / len(demo_images.PATTERNS):.1f}%)"
    )
    with predictions.open(newline="", encoding="utf-8-sig") as lines:
        hits = [row["label"] == Path(row["source"]).parent.name for row in csv.DictReader(lines)]
    print(
        f"Fine-tuned on 20 labels a class, {sum(hits) / len(hits):.1%} of {predictions} is right."
    )


def _run(*command: str | Path) -> None:
    words = [str(word) for word in command]
    print(f"\n$ outrigger {shlex.join(words)}", flush=True)
    if outrigger(words):
        raise _StepFailed
