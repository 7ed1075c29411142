"""Each rank's peak memory in each phase of a ZeRO-3 run, on four CPU ranks.

    python benchmarks/large_models.py vit_base_patch16_224 [FLAGS OF train]

It takes a step of MoCo v3 with AdamW in bf16, saves, and resumes. The
images are small and few, so that the model's own state is what shows. A peak is resident size.
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from outrigger.runtime.distributed import environment
from outrigger.runtime.launch import launcher

RANKS = 4
FLAGS = "--ds-config zero3 --precision bf16 --optimizer adamw --cropsize 32 -b 8"
FLAGS += " --iters 2 -j 0 --keep 1"
PHASES = ("start", "step", "save", "resume")


def take_peak() -> int:
    """Return the peak in MB since the last call."""
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    Path("/proc/self/clear_refs").write_text("5")
    return int(kilobytes[1]) * 1024 // 10**6 if kilobytes else 0


def as_rank(folder: Path, first_phase: str, flags: list[str]) -> int:
    import outrigger
    from outrigger.runtime.launch import job

    peaks: dict[str, int] = {}

    def ending(phase: str, work: Any) -> Any:
        def measured(*arguments: Any) -> Any:
            peaks.setdefault(first_phase, take_peak())
            result = work(*arguments)
            if phase == "save":
                arguments[0].finish()
            peaks[phase] = max(peaks.get(phase, 0), take_peak())
            (folder / f"{first_phase}-{os.environ['RANK']}").write_text(json.dumps(peaks))
            return result

        return measured

    def once_joined(*_: Any) -> None:  # DeepSpeed must not be imported earlier
        from outrigger.training.run import Saver, Trainer

        Trainer.step, Saver.save = ending("step", Trainer.step), ending("save", Saver.save)

    job.check_ranks = once_joined
    return outrigger.main(["train", *flags])


def main() -> int:
    if environment.is_launched():
        return as_rank(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
    from photos import write_small_shards

    # Or glibc would keep what a step frees, and that would hide the other phases' peaks.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 18)
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).absolute()
        write_small_shards(folder / "data", 24)
        flags = f"{FLAGS} --data {folder}/data --output-dir {folder}/run --resume auto".split()
        for phase, pause in (("start", "1"), ("resume", "2")):
            command = [
                __file__,
                str(folder),
                phase,
                *flags,
                "--stop-after",
                pause,
                "-a",
                *sys.argv[1:],
            ]
            if code := launcher.launch(command, RANKS):
                return code
        print(f"\n| Rank | {' | '.join(PHASES)} |\n|---|{'--:|' * len(PHASES)}")
        for rank in range(RANKS):
            first, resumed = (
                json.loads((folder / f"{p}-{rank}").read_text()) for p in ("start", "resume")
            )
            print(f"| {rank} | {' | '.join(str((resumed | first)[phase]) for phase in PHASES)} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
