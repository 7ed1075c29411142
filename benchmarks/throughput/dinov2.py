"""Time DINOv2 beside lightly-train, from JPEGs, each in a process of its own and in turns.

    python -m venv rival && rival/bin/pip install 'lightly-train==0.18.*'
    make bench ARGS="dinov2 --rival rival/bin/python"

ViT-S/14, 2 global and 8 local views, 65,536 prototypes, a batch of 16, drop-path 0.1, and one
loader worker, on the CPU. lightly-train is under the AGPL, so it is installed apart, and only run.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks.support.images import choose_photos, write_photos, write_shards
from benchmarks.support.tables import print_header, print_row
from benchmarks.support.timing import ratio, take_turns
from outrigger.runtime.layers.cpu_layers import is_native

BATCH, WARM_UP, STEPS = 16, 2, 2

# Both are timed from one update to the next, and report the training process's peak resident size.
WATCH = """
import json, os, resource, sys, time
from torch.optim.optimizer import register_optimizer_step_post_hook
folder, steps, precision, times = sys.argv[1], int(sys.argv[2]), sys.argv[4], []

def note(optimizer, *_):
    if not times or time.perf_counter() - times[-1] > 2:  # a wrapper's step is the same update
        times.append(time.perf_counter())
    if len(times) == steps:
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with open(f"{folder}/answer.json", "w") as file:
            json.dump({"times": times, "peak": peak}, file)
        os.killpg(0, 9)

register_optimizer_step_post_hook(note)
"""
PROGRAMS = {
    "Outrigger": f"""
import outrigger
from outrigger.runtime.launch import launcher
os.environ.update(launcher.rank_environment(0, 1, launcher.free_port()))
outrigger.main(["train", "--data", f"{{folder}}/shards", "--output-dir", sys.argv[3],
    *"--method dinov2 -b {BATCH} --drop-path 0.1 --device cpu -j 1".split(),
    "--save-every", "1000", "--precision", precision])
""",
    "lightly-train": f"""
os.environ["LIGHTLY_TRAIN_EVENTS_DISABLED"] = "1"
import lightly_train
lightly_train.pretrain(out=sys.argv[3], data=f"{{folder}}/photos", method="dinov2",
    model="dinov2/vits14-notpretrained", model_args={{"drop_path_rate": 0.1}},
    method_args={{"output_dim": 65536}},
    batch_size={BATCH}, accelerator="cpu", num_workers=1, epochs=100,
    precision="32-true" if precision == "fp32" else "bf16-mixed")
""",
}


def measure(python: str, program: str, folder: Path, precision: str) -> tuple[float, int]:
    """Return the median seconds of a step, and the peak bytes."""
    (answer := folder / "answer.json").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as out:
        arguments = folder, str(WARM_UP + STEPS), f"{out}/run", precision
        command = [python, "-c", WATCH + program, *arguments]
        ran = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    if not answer.exists():
        sys.exit(ran.stdout + ran.stderr)
    found = json.loads(answer.read_text())
    times = found["times"][WARM_UP - 1 :]
    return statistics.median(b - a for a, b in pairwise(times)), found["peak"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rival", metavar="PYTHON", help="one that has lightly-train")
    parser.add_argument("--photos", type=Path, metavar="DIR", help="default: generated JPEGs")
    parser.add_argument("--rounds", type=int, default=3)
    native = "bf16" if is_native(torch.bfloat16) else "fp32"
    parser.add_argument("--precision", choices=("bf16", "fp32"), default=native)
    options = parser.parse_args()
    pythons = {"lightly-train": options.rival, "Outrigger": sys.executable}
    with tempfile.TemporaryDirectory() as name:
        photos = (folder := Path(name)) / "photos"
        if options.photos:
            photos.symlink_to(options.photos.absolute())
        else:
            write_photos(photos, BATCH * (WARM_UP + STEPS))
        write_shards(choose_photos(photos, folder), folder / "shards", 1, BATCH)
        turns = {
            who: partial(measure, python, PROGRAMS[who], folder, options.precision)
            for who, python in pythons.items()
            if python
        }
        found = take_turns(turns, options.rounds)
    their_seconds, their_peaks = zip(*next(iter(found.values())), strict=True)
    print_header(options.precision, "Seconds a step", "Relative throughput", "Peak, GB", "Relative")
    for who, rounds in found.items():
        seconds, peaks = zip(*rounds, strict=True)
        step, peak = f"{statistics.median(seconds):.1f}", f"{statistics.median(peaks) / 1e9:.1f}"
        print_row(who, step, ratio(their_seconds, seconds), peak, ratio(peaks, their_peaks))


if __name__ == "__main__":
    main()
