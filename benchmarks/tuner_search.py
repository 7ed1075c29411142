"""Try every candidate of a small space, and see how close the tuner's search comes to the best.

    python benchmarks/tuner_search.py [--record] [FILE.json]

Without `--record` it replays the recording that the tests use. A recorded trial is the tuner's own,
but for two savings: its ranks are forked with the imports done, and it is timed for 1.5 s, not 10.
The space is tried three times over, and each candidate keeps its median trial. With one, the best
of so many would merely be the luckiest.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}

from recorded_space import RECORDING, Recording

from outrigger.cli import trial
from outrigger.cli.parser import Parser
from outrigger.cli.train_flags import add_settings, parse_settings
from outrigger.runtime.launch import job, launcher
from outrigger.tuning import trial_steps
from outrigger.tuning.hardware import Hardware
from outrigger.tuning.plan import make_plan
from outrigger.tuning.search import Result
from outrigger.tuning.search_space import ds_config
from outrigger.tuning.trial_processes import ANSWER, DS_CONFIG

RANKS, ROUNDS = 2, 3
FLAGS = (
    "-a test_resnet --cropsize 64 -b 16 --grad-accum 2 --moco-mlp-dim 512 --precision fp32 "
    "--data SHARDS --output-dir RUN"
)


def as_rank(folder, candidate, environment):
    os.environ |= environment
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # its progress would bury the table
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


def record(file):
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 (each rank's engine would)

    import outrigger.training.run  # noqa: F401

    trial_steps.ENOUGH_SECONDS = 1.5
    add_settings(parser := Parser())
    plan = make_plan(parse_settings(parser, FLAGS.split())[0], Hardware(RANKS, False), None)
    # In a random order, so that a drift in the machine's speed favours no kind of candidate.
    chance, tried = random.Random(0), {candidate: [] for candidate in plan.estimates}
    for _ in range(ROUNDS):
        for candidate in chance.sample(list(tried), len(tried)):
            tried[candidate].append(result := try_one(plan, candidate))
            print(f"{candidate}: {result.speed:.1f} images/s", file=sys.stderr)
    medians = [sorted(some, key=lambda r: r.speed)[ROUNDS // 2] for some in tried.values()]
    lines = [
        json.dumps(asdict(r) | {"predicted": plan.estimates[r.candidate].peak}) for r in medians
    ]
    head = {"flags": FLAGS, "ranks": RANKS, "own": asdict(plan.search.own)}
    trials = ",\n".join(lines)
    file.write_text(f'{json.dumps(head)[:-1]}, "trials": [\n{trials}\n]}}\n')


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", type=Path, default=RECORDING)
    parser.add_argument(
        "--record", action="store_true", help="takes about 8 minutes of 2 idle cores"
    )
    options = parser.parse_args()
    if options.record:
        record(options.file)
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
