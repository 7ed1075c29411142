"""Fine-tune segmenters with the defaults, and score `predict`'s files with scikit-learn.

    python -m benchmarks.accuracy.segmenting CAMVID HIPPOCAMPUS OUT [--iters N] [NAME ...]

CAMVID holds train, trainannot, val and valannot. HIPPOCAMPUS holds train and val, each with images
and labels. A run chooses its best checkpoint on a share of the training data, and never sees val.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import confusion_matrix

from benchmarks.support.commands import run_outrigger

RESNET, DINOV2 = "resnet18.a1_in1k", "facebook/dinov2-small"
EXPERIMENTS = {
    "camvid-resnet": f"{RESNET} --cropsize 224 -b 4",
    "camvid-dinov2": f"{DINOV2} --cropsize 224 -b 4",
    "hippocampus-resnet": f"{RESNET} --cropsize 64",
}
CAMVID_CLASSES = 11
"""The next value is void."""


def confusions(truths: Path, predictions: Path, classes: int) -> Iterator[np.ndarray]:
    import nibabel

    def read(file: Path) -> np.ndarray:
        return np.asarray(nibabel.load(file).dataobj if ".nii" in file.name else Image.open(file))

    for file in sorted(truths.iterdir()):
        truth, predicted = read(file), read(predictions / file.name)
        assert truth.shape == predicted.shape
        yield confusion_matrix(truth.ravel(), predicted.ravel(), labels=range(classes))


def mean_iou(truths: Path, predictions: Path) -> str:
    counts = np.sum(list(confusions(truths, predictions, CAMVID_CLASSES)), axis=0)
    ious = 100 * counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())
    return f"mIoU {ious.mean():.1f}; by class {ious.round(1)}"


def foreground_dice(truths: Path, predictions: Path) -> str:
    """Of each volume and class, as the Medical Segmentation Decathlon scores it."""
    volumes = confusions(truths, predictions, 3)
    dice = np.mean([2 * one.diagonal() / (one.sum(0) + one.sum(1)) for one in volumes], axis=0)[1:]
    return f"mean foreground Dice {dice.mean():.3f}; by class {dice.round(3)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for folder in ("camvid", "hippocampus", "out"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("names", nargs="*", default=list(EXPERIMENTS))
    parser.add_argument("--iters", type=int, help="instead of the default length")
    options = parser.parse_intermixed_args()
    camvid, hippocampus, out = options.camvid, options.hippocampus, options.out
    for name in options.names:
        if name.startswith("camvid"):
            data, images, truths = out / "camvid", camvid / "val", camvid / "valannot"
            if not data.exists():
                folders = "--images", camvid / "train", "--masks", camvid / "trainannot"
                run_outrigger("shard", "segmentation", data, *folders, "--ignore", CAMVID_CLASSES)
            score = mean_iou
        else:
            data, images, truths = (hippocampus / x for x in ("train", "val/images", "val/labels"))
            score = foreground_dice
        flags = EXPERIMENTS[name].split() + (["--iters", options.iters] if options.iters else [])
        run, masks = out / name, out / f"{name}-masks"
        run_outrigger("finetune", *flags, "--data", data, "--output-dir", run, "--resume", "auto")
        run_outrigger("predict", run, images, "--output", masks, "--overwrite")
        print(f"{name}: {score(truths, masks)}", flush=True)


if __name__ == "__main__":
    main()
