"""Kill a run again and again, and move one between layouts; compare each with an unbroken run.

    python -m benchmarks.robustness.soak [--kills 20] [--seed 0] [--methods mocov3 semcl seed]

The ranks are real processes that run `outrigger train`. No launcher stands by to clear them away.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import outrigger
from benchmarks.support.images import write_small_shards
from outrigger.checkpoint.format import find_checkpoint
from outrigger.runtime.launch.launcher import free_port, rank_environment
from outrigger.runtime.zero.config.reading import read_config
from outrigger.tuning.trial_processes import session_members

# This ResNet is smooth. A ReLU that flips turns rounding into a different gradient, and then
# even unbroken runs on one and two ranks differ by 1e-3.
PLUGIN = """
from timm.models import register_model, resnet
from torch import nn

@register_model
def small_resnet(pretrained=False, **options):
    shape = {"block": resnet.BasicBlock, "layers": (1, 1, 1, 1), "channels": (8, 8, 8, 9)}
    return resnet._create_resnet("small_resnet", False, act_layer=nn.SiLU, **shape | options)
"""
SHARED = (
    "--plugin smooth.py -a small_resnet --cropsize 32 -b 24 --precision fp32 --sync-bn "
    "--resume auto"
)
METHODS = {
    "mocov3": "--data images --moco-dim 32 --moco-mlp-dim 256 --moco-m-cos --warmup-epochs 0.5",
    "semcl": "--data pairs --moco-dim 32 --moco-mlp-dim 256 --moco-m-cos",
    "seed": "--data images --distill teacher --queue 100 --distill-t 0.05",
}
SAVE_EVERY = 3
LOSS_TOLERANCE, CHANGE_TOLERANCE = 1e-4, 1e-3


def flags(method: str, run: str, *more: object) -> list[object]:
    return [*f"{SHARED} --method {method} {METHODS[method]} --output-dir {run}".split(), *more]


def start(folder: Path, ranks: int, arguments: list[object]) -> list[subprocess.Popen]:
    command, port = [sys.executable, "-m", "outrigger", "train", *map(str, arguments)], free_port()
    with (folder / "output").open("w") as output:
        options = {"cwd": folder, "stdout": output, "stderr": output, "start_new_session": True}
        return [
            subprocess.Popen(command, env=os.environ | rank_environment(n, ranks, port), **options)
            for n in range(ranks)
        ]


def run(folder: Path, ranks: int, arguments: list[object]) -> None:
    codes = {rank.wait() for rank in start(folder, ranks, arguments)}
    assert codes == {0}, (folder / "output").read_text()


def wait_until(condition: Callable[[], bool], seconds: float = 200) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def read(run: Path) -> tuple[list[float], dict[str, torch.Tensor]]:
    """Return the losses, and all tensors of the last checkpoint."""
    losses = [step["loss"] for step in outrigger.Run(run).metrics]
    last = find_checkpoint(run)
    parts = {entry["part"] for entry in last.manifest["files"].values()}
    return losses, {f"{p}.{n}": t for p in parts for n, t in last.tensors(p).items()}


def steps_logged(run: Path) -> int:
    metrics = run / "metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def saves_under_way(run: Path, after: int) -> bool:
    partial = (run / "checkpoints").glob(".step-[0-9]*.partial")
    return any(int(path.stem.removeprefix(".step-")) > after for path in partial)


def kill_once(
    folder: Path, name: str, arguments: list[object], step: int, chance: random.Random
) -> bool:
    """Start the run, kill it at about `step`, and return whether that left half a checkpoint."""
    moment = chance.choice(["start", "step", "step", "save", "save"])
    victims, delay = chance.choice([[0], [1], [0, 1]]), chance.random()
    place, seen = folder / name, steps_logged(folder / name)
    ranks = start(folder, 2, arguments)
    if moment == "start":
        time.sleep(10 * delay)
    elif moment == "step":
        wait_until(lambda: steps_logged(place) > max(step, seen))
        time.sleep(0.1 * delay)
    else:
        while not saves_under_way(place, max(step, seen + 2 * SAVE_EVERY)):
            assert ranks[0].poll() is None, (folder / "output").read_text()
            time.sleep(0.001)
    assert all(rank.poll() is None for rank in ranks), "the run ended before it was killed"
    for victim in victims if moment != "start" else [0, 1]:  # as a launcher would, by then
        ranks[victim].kill()
    wait_until(lambda: not any(rank.poll() is None or session_members(rank.pid) for rank in ranks))
    return moment == "save" and saves_under_way(place, seen)


def survives_kills(folder: Path, method: str, kills: int, chance: random.Random) -> bool:
    steps = 3 * SAVE_EVERY * (kills + 1)
    shared = ("--iters", steps, "--ds-config", "zero2", "--keep", 1)
    name = f"{method}-killed"
    arguments = flags(method, name, *shared, "--save-every", SAVE_EVERY)
    moments = sorted(chance.sample(range(steps // 3), kills))
    torn = sum(kill_once(folder, name, arguments, step, chance) for step in moments)
    run(folder, 2, arguments)
    run(folder, 2, flags(method, f"{method}-whole", *shared, "--save-every", steps))

    (killed, ours), (whole, theirs) = read(folder / name), read(folder / f"{method}-whole")
    same = killed == whole and all(
        torch.equal(ours[name], tensor) for name, tensor in theirs.items()
    )
    print(
        f"{method}: {kills} kills in {steps} steps, {torn} of them left half a checkpoint; "
        f"losses and final state {'are equal bit for bit' if same else 'DIFFER'}"
    )
    return same


def survives_moves(folder: Path, method: str) -> bool:
    for ranks, stage, stop in [(2, 3, 2), (1, 0, 4), (3, 2, 6)]:
        config = read_config(f"zero{stage}")
        if stage == 3:  # or it would keep such small tensors whole
            config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        (folder / "config.json").write_text(json.dumps(config))
        place = ("--ds-config", "config.json", "--stop-after", stop)
        run(folder, ranks, flags(method, f"{method}-moved", "--iters", 6, *place))
    run(folder, 1, flags(method, f"{method}-still", "--iters", 6))
    run(folder, 1, flags(method, f"{method}-start", "--iters", 1, "--lr", 0))

    moved, still, (_, before) = (
        read(folder / f"{method}-{n}") for n in ("moved", "still", "start")
    )
    loss = max(abs(a - b) for a, b in zip(moved[0], still[0], strict=True))
    names = [n for n in before if n.startswith("student") and n.endswith(("weight", "bias"))]
    ours, theirs = (
        torch.cat([(after[n].double() - before[n]).flatten() for n in names])
        for _, after in (moved, still)
    )
    error = ((ours - theirs).norm() / theirs.norm()).item()
    print(
        f"{method}: through 2 -> 1 -> 3 ranks and stages 3 -> 0 -> 2, losses differ by {loss:.1e} "
        f"and the parameters' change by {error:.1e}"
    )
    return loss < LOSS_TOLERANCE and error < CHANGE_TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    chance, verdicts = random.Random(options.seed), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "smooth.py").write_text(PLUGIN)
        write_small_shards(folder / "images", 124)
        write_small_shards(folder / "pairs", 124, sides=2)
        run(folder, 1, flags("mocov3", "teacher", "--iters", 3))
        for method in options.methods:
            verdicts.append(survives_moves(folder, method))
            if options.kills:
                verdicts.append(survives_kills(folder, method, options.kills, chance))
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
