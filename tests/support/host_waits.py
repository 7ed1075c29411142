"""Counting the waits in one step of a real run, on the simulated device. Run it for a table."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest

from support import simulated_gpu
from support.harness import CONFIGS, write_config
from support.ranks import Ranks
from support.sample_data import write_images
from support.small_runs import HEADS, register_stack, train

STEPS = 5


def waits_in_a_step(layers, precision, values):
    """Return the waits, from the start of one step to that of the next, and our slow lists."""
    from outrigger.training.trainer import Trainer

    marks = []

    def step(trainer, index, views, real=Trainer.step):
        marks.append(simulated_gpu.waits.copy())
        return real(trainer, index, views)

    run = {"arch": register_stack(layers), "cropsize": 8, "batch_size": 8, "workers": 0}
    run |= {"iters": STEPS, "save_every": STEPS, "precision": precision}
    simulated_gpu.slow_lists.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", step)
        train(({} if "method" in values else HEADS) | run | values)
    slow = {place: n for place, n in simulated_gpu.slow_lists.items() if place[0] == "outrigger"}
    return marks[-2] - marks[-3], slow


def by_package(waits):
    totals = Counter()
    for (package, _), times in waits.items():
        totals[package] += times
    return totals


def count_waits(ranks, folder, data, config, precision, layers, **values):
    """Return the waits by package, and our slow lists. The loss scale is too low to overflow."""
    file = write_config(folder, config, fp16={"initial_scale_power": 2})
    values |= {"data": data, "output_dir": folder / "run", "ds_config": file}
    waits, slow_lists = ranks(waits_in_a_step, layers, precision, values)[0]
    return by_package(waits), slow_lists


def print_table(folder):
    ranks, data = Ranks(2, "simulated"), write_images(folder / "data", [48])
    lines = ["| Ours + DeepSpeed's | bf16 | fp16 |", "|---|--:|--:|"]
    try:
        for config in CONFIGS:
            counts = [
                count_waits(ranks, folder / config / precision, data, config, precision, 12)[0]
                for precision in ("bf16", "fp16")
            ]
            cells = [f"{waits['outrigger']} + {waits['deepspeed']}" for waits in counts]
            lines.append(f"| `{config}` | {' | '.join(cells)} |")
    finally:
        ranks.stop()
    print(*lines, sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print_table(Path(name))
