"""Try every candidate of a small space, and see how close the tuner's search comes to the best.

    python benchmarks/tuner_search.py [--record [--cpu-time]] [FILE.json]

Without `--record` it replays the recording that the tests use. A recorded trial is the tuner's own,
but for two savings: its ranks are forked with the imports done, and it is timed for 1.5 s, not 10.
`--cpu-time` is for a machine with other work on it: steps are timed by rank 0's CPU clock, which
leaves out all waiting.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
sys.path.append(str(Path(__file__).parents[1] / "tests"))

from outrigger.cli import trial
from outrigger.cli.flags import add_settings, parse_settings
from outrigger.cli.parser import Parser
from outrigger.runtime import job, launcher
from outrigger.tuning import measuring
from outrigger.tuning.hardware import Hardware
from outrigger.tuning.plan import make_plan
from outrigger.tuning.search import Result
from outrigger.tuning.space import ds_config
from outrigger.tuning.supervising import ANSWER, DS_CONFIG
from recorded_space import RECORDING, Recording

RANKS = 2
FLAGS = (
    "-a test_resnet --cropsize 64 -b 16 --grad-accum 2 --moco-mlp-dim 512 --precision fp32 "
    "--data SHARDS --output-dir RUN"
)


def as_rank(folder, candidate, environment):
    os.environ |= environment
    request = {
        "flags": FLAGS.split(),
        "generated": True,
        "checkpointing": candidate.checkpointing,
        "on_gpu": False,
    }
    sys.exit(job.run_rank(lambda: trial.as_rank(folder, request)))


def try_one(plan, candidate):
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), launcher.free_port()
        (folder / DS_CONFIG).write_text(json.dumps(ds_config(candidate, plan.model.base)))
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=as_rank, args=(folder, candidate, launcher.rank_environment(n, RANKS, port))
            )
            for n in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        return Result(candidate, **json.loads((folder / ANSWER).read_text()))


def record(file, cpu_time):
    from outrigger.training import loop, records, run  # noqa: F401

    if cpu_time:
        loop.time = records.time = SimpleNamespace(perf_counter=time.process_time)
    measuring.ENOUGH_SECONDS = 1.5
    add_settings(parser := Parser())
    plan = make_plan(parse_settings(parser, FLAGS.split())[0], Hardware(RANKS, False), None)
    # In a random order, so that a drift in the machine's speed favours no kind of candidate.
    order, lines = random.Random(0).sample(list(plan.estimates), len(plan.estimates)), []
    for number, candidate in enumerate(order, 1):
        result = try_one(plan, candidate)
        print(f"{number}/{len(order)} {candidate}: {result.speed:.1f} images/s", file=sys.stderr)
        lines.append(json.dumps(asdict(result) | {"predicted": plan.estimates[candidate].peak}))
    head = {"flags": FLAGS, "ranks": RANKS, "cpu_time": cpu_time, "own": asdict(plan.search.own)}
    trials = ",\n".join(lines)
    file.write_text(f'{json.dumps(head)[:-1]}, "trials": [\n{trials}\n]}}\n')


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", type=Path, default=RECORDING)
    parser.add_argument("--record", action="store_true", help="takes about 4 minutes of 2 cores")
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    if options.record:
        record(options.file, options.cpu_time)
    recording = Recording.read(options.file)
    print("| Budget, MB | Candidates that fit | Trials | Pick | Share of the best speed |")
    print("|--:|--:|--:|---|--:|")
    for limit in recording.limits():
        pick, trials = recording.replay(limit)
        fitting = recording.fitting(limit)
        share = pick.speed / max(result.speed for result in fitting)
        cells = f"{limit / 1e6:,.0f}", len(fitting), trials, pick.candidate, f"{share:.1%}"
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
