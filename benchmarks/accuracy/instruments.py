"""Continue DINOv2-S on Sentinel-2 scenes, with all bands and with RGB, and on MR volumes.

    python -m benchmarks.accuracy.instruments EUROSAT HIPPOCAMPUS OUT [NAME ...]

EUROSAT holds {train,val}/CLASS/*.tif of 13 bands, and HIPPOCAMPUS {train,val}/{images,labels}.
Finished runs are not repeated.
"""

import argparse
import json
from pathlib import Path

from benchmarks.accuracy.camvid import DINOV2
from benchmarks.support.commands import run_outrigger

SCENES = "--cropsize 56 --iters 60"
VOLUMES = "--cropsize 84 --iters 100"
BANDS = {"all": "--rgb 4 3 2", "rgb": "--bands 4 3 2"}
SEEDS = 0, 1, 2


def continued(run: Path, shards: Path, flags: str) -> Path:
    places = "--data", shards / "train", "--output-dir", run, "--resume", "auto"
    flags += " -b 16 --local-crops 2"
    run_outrigger("train", "--pretrained", DINOV2, *places, *flags.split())
    return run


def score(model: object, shards: Path, words: str) -> dict:
    kind, *flags = words.split()
    data = "--train-data", shards / "train", "--val-data", shards / "val"
    return json.loads(run_outrigger("eval", kind, model, *data, *flags, "--json"))


def shard(kind: str, source: Path, out: Path, *flags: str) -> Path:
    for split in ("train", "val"):
        if not (out / split).exists():
            run_outrigger("shard", kind, source / split, out / split, *flags)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("eurosat", "hippocampus", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="*", default=[*BANDS, "volumes"])
    options = parser.parse_intermixed_args()
    out = options.out
    for name in filter(BANDS.get, options.names):
        shards = shard("folder", options.eurosat, out / name, *BANDS[name].split())
        runs = [continued(out / f"{name}-{n}", shards, f"{SCENES} --seed {n}") for n in SEEDS]
        for model in (DINOV2, *runs):
            top1 = score(model, shards, "knn --cropsize 56 --crop-pct 1")["top1"]
            print(f"{name} bands, {model}: kNN {top1:.1f}", flush=True)
    if "volumes" in options.names:
        shards = shard("segmentation", options.hippocampus, out / "volumes")
        for model in (DINOV2, continued(out / "volumes-0", shards, VOLUMES)):
            found = score(model, shards, "dense --cropsize 84")
            print(f"volumes, {model}: mIoU {found['miou']:.1f}, {found['class_iou']}", flush=True)


if __name__ == "__main__":
    main()
