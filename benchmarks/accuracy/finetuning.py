"""Fine-tune pretrained encoders on a few CIFAR-10 labels, and compare with their linear probes.

    python -m benchmarks.accuracy.finetuning CIFAR OUT [--labels 200] [--iters N] [NAME ...]

CIFAR holds train/CLASS/*.jpg and test/CLASS/*.jpg. No run sees the test images: its score is
counted from the file that `outrigger predict` writes. Finished runs are not repeated.
"""

import argparse
import csv
import json
from pathlib import Path

from benchmarks.accuracy.camvid import DINOV2, RESNET
from benchmarks.support.commands import run_outrigger
from benchmarks.support.tables import print_header, print_row

MODELS = {"dinov2": (DINOV2, "--cropsize", 56), "resnet": (RESNET, "--cropsize", 64)}
TEST_IMAGES = 2000


def link_first(source: Path, out: Path, images: int) -> Path:
    """Return a folder of links to the first images of each class."""
    folders = [] if out.exists() else sorted(source.absolute().iterdir())
    for folder in folders:
        (links := out / folder.name).mkdir(parents=True)
        for image in sorted(folder.iterdir())[: images // len(folders)]:
            (links / image.name).symlink_to(image)
    return out


def top1(run: Path, test: Path) -> float:
    if not (file := run.with_suffix(".csv")).exists():
        run_outrigger("predict", run, test, "--output", file)
    with file.open(newline="", encoding="utf-8-sig") as lines:
        hits = [row["label"] == Path(row["source"]).parent.name for row in csv.DictReader(lines)]
    return 100 * sum(hits) / len(hits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("cifar", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--labels", type=int, default=200)
    parser.add_argument("--iters", type=int, help="default: as finetune chooses")
    options = parser.parse_intermixed_args()
    out, length = options.out, ("--iters", options.iters) if options.iters else ()
    train = link_first(options.cifar / "train", out / f"train-{options.labels}", options.labels)
    test = link_first(options.cifar / "test", out / "test", TEST_IMAGES)
    print_header(f"{options.labels:,} labels", "eval linear", "finetune --frozen", "finetune")
    for name in options.names:
        sets = "--train-data", train, "--val-data", test
        scores = [
            json.loads(run_outrigger("eval", "linear", *MODELS[name], *sets, "--json"))["top1"]
        ]
        for freezing in ("--frozen", "--no-frozen"):
            run = out / f"{name}-{options.labels}-{options.iters or 'default'}{freezing[1:]}"
            places = "--data", train, "--output-dir", run, "--resume", "auto"
            run_outrigger("finetune", *MODELS[name], *places, freezing, *length)
            scores.append(top1(run, test))
        print_row(name, *(f"{score:.1f}" for score in scores))


if __name__ == "__main__":
    main()
