"""All that a first GPU should tell us, in one file and under twenty minutes, with no network.

    python -m benchmarks.gpu_report [REPORT.md]

The file is written anew after each part, and a part that fails or runs out of time is recorded with
its output. Without a GPU this is a rehearsal: small models on the CPU, and the simulated device.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

import outrigger
from benchmarks.support.images import choose_photos, write_shards
from outrigger.runtime.distributed import devices
from outrigger.training.recipes import resolve
from outrigger.tuning.hardware import Hardware
from outrigger.tuning.plan import make_plan

ROOT = Path(__file__).parents[1]
ALL_SECONDS = 1110
"""The rest of twenty minutes is for the install."""

ON_GPU = {
    "runs": [
        {"arch": "resnet50", "batch_size": 128, "iters": 60, "precision": "fp16"},
        {"arch": "vit_small", "batch_size": 128, "iters": 60, "precision": "bf16"},
    ],
    "tests": ["-m", "gpu"],
    "bench": ["--cases", "dinov2", "vit", "resnet"],
}
ON_CPU = {
    "runs": [{"arch": "resnet18", "batch_size": 8, "iters": 6, "cropsize": 64}],
    "tests": ["-k", "simulated and not test_a_mixed_precision_step"],
    "bench": ["--batch-size", "4", "--cropsize", "64", "--cases", "resnet"],
}


class Failed(Exception):
    """Carries what the command printed."""


def python(words: list[object], deadline: float) -> str:
    """Return all that Python printed. None of its processes outlives this."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, *map(str, words)]
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True
        )
        try:
            problem = process.wait(deadline - time.monotonic()) and "It failed."
        except subprocess.TimeoutExpired:
            problem = "It ran out of time."
            process.send_signal(signal.SIGINT)  # pytest then tells what it has found
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        text = output.read().strip()
    if problem:
        raise Failed(f"**{problem}**\n\n{quoted(text)}")
    return text


def quoted(text: str) -> str:
    return f"```\n{text[-40_000:]}\n```"


def doctor(plan: dict, deadline: float) -> str:
    return quoted(python(["-m", "outrigger", "doctor", "--ranks", 1], deadline))


def tests(plan: dict, deadline: float) -> str:
    files = "tests/training/test_gpu.py", "tests/training/test_trajectory.py"
    flags = "--quiet", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"
    return quoted(python(["-m", "pytest", *files, *flags, *plan["tests"]], deadline))


def real_runs(plan: dict, deadline: float) -> str:
    """`outrigger train --no-compile` with MoCo v3, timed in the run's second half."""
    lines = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_shards(choose_photos(None, folder), folder / "shards", 1, 1024)
        for values in plan["runs"]:
            run = folder / values["arch"]
            values = values | {"data": folder / "shards", "output_dir": run, "save_every": 1000}
            flags = [f"--{key.replace('_', '-')}={value}" for key, value in values.items()]
            python(["-m", "outrigger", "train", "--ranks", 1, "--no-compile", *flags], deadline)
            steps = outrigger.Run(run).metrics
            late = steps[len(steps) // 2 :]  # by then the loader has lost its head start
            seconds = [values["batch_size"] / step["images_per_second"] for step in late]
            waited = sum(s * step["data_wait"] for s, step in zip(seconds, late, strict=True))
            tuned = make_plan(resolve(values), Hardware(1, plan is ON_GPU), None)
            peak, estimate = steps[-1]["memory"], tuned.estimates[tuned.search.own].peak
            lines.append(
                f"- {values['arch']}, batch {values['batch_size']}, {tuned.placement.precision}: "
                f"{values['batch_size'] / statistics.mean(seconds):,.0f} images/s, waiting for "
                f"data {waited / sum(seconds):.0%} of the time; a peak of {peak / 1e6:,.0f} MB, "
                f"where the tuner estimates {estimate / 1e6:,.0f} MB ({estimate / peak - 1:+.0%})"
            )
    return "\n".join([f"{real_runs.__doc__}\n", *lines])


def throughput(plan: dict, deadline: float) -> str:
    contenders = "--contenders", "baseline", "eager", "compiled"
    return python(["-m", "benchmarks.throughput.training", *contenders, *plan["bench"]], deadline)


PARTS = {  # with the most seconds that each may take
    "Doctor": (doctor, 70),
    "Waiting for data, and peak memory": (real_runs, 110),
    "Tests": (tests, 240),
    "Throughput, eager and compiled, beside plain PyTorch": (throughput, ALL_SECONDS),
}


def main(file: Path) -> int:
    end, failures = time.monotonic() + ALL_SECONDS, 0
    on_gpu = devices.count_gpus("auto") > 0
    title = devices.gpus().get_device_name() if on_gpu else "a rehearsal on the CPU"
    text = f"# GPU report: {title}\n"
    for name, (part, seconds) in PARTS.items():
        print(f"{name} ...", flush=True)
        started = time.monotonic()
        try:
            body = part(ON_GPU if on_gpu else ON_CPU, min(started + seconds, end))
        except Exception as error:
            body = str(error) if isinstance(error, Failed) else quoted(traceback.format_exc())
            failures += 1
        text += f"\n## {name}\n\n{body}\n\nThis part took {time.monotonic() - started:.0f} s.\n"
        file.write_text(text, "utf-8")
    print(f"wrote {file}; parts that failed: {failures}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else "gpu-report.md")))
