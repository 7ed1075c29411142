"""Train MoCo v3 and SEED on a CIFAR-10 subset, and compare their kNN scores with the authors' code.

    python -m benchmarks.accuracy.from_scratch CIFAR OUT

CIFAR holds train/CLASS/*.jpg (10,000 images) and test/CLASS/*.jpg (2,000). An interrupted call
continues when it is repeated.
"""

import argparse
import sys
from pathlib import Path

import outrigger
from benchmarks.support.commands import run_outrigger

SHARED = "--ranks 2 --ds-config zero2 -a resnet18 -b 256 --optimizer adamw --lr 1e-3 --crop-pct 1"

# The flags, and the score that the authors' model and loss code reached with them.
RUNS = {
    "mocov3": (
        "--cropsize 32 --crop-min 0.2 --no-blur --epochs 20 --warmup-epochs 2 --weight-decay 0.1 "
        "--moco-t 0.2 --moco-m 0.99 --moco-m-cos --moco-mlp-dim 512 --moco-dim 128 "
        "--eval-every 195",
        38.9,
    ),
    "seed": (
        "--distill resnet18.a1_in1k --cropsize 64 --epochs 10 --weight-decay 0.05 --queue 4096 "
        "--sync-bn --eval-every 195",
        48.1,
    ),
}
ALLOWED_SHORTFALL = 2.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--methods", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--precision", default="bf16")
    options = parser.parse_args()
    for split in ("train", "test"):
        if not (options.out / split / "index.json").exists():
            run_outrigger("shard", "folder", options.cifar / split, options.out / split)

    falls_short = False
    for method in options.methods:
        flags, reference = RUNS[method]
        folder = options.out / method
        places = ("--data", options.out / "train", "--val-data", options.out / "test")
        how = ("--precision", options.precision, "--output-dir", folder, "--resume", "auto")
        words = f"--method {method} {SHARED} {flags}".split()
        run_outrigger("train", *words, *places, *how)
        log = (folder / "train.log").read_text()
        if " INFO finished; " not in log:
            sys.exit(f"{method} has paused; repeat the command to go on")
        scores = [line["top1"] for line in outrigger.Run(folder).scores]
        collapsed = "collapse at step" in log
        print(
            f"{method}: kNN {scores[0]:.1f} -> {scores[-1]:.1f}; the authors' code ends at "
            f"{reference}; {'a' if collapsed else 'no'} collapse warning"
        )
        falls_short |= collapsed or scores[-1] < reference - ALLOWED_SHORTFALL
    return int(falls_short)


if __name__ == "__main__":
    sys.exit(main())
