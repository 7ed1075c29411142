"""Writing checkpoints, in the format that `outrigger/checkpoint.py` reads."""

import json
import logging
import time
import zlib
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from outrigger.checkpoint import FORMAT, MANIFEST, VERSION, checkpoint_folders
from outrigger.runtime import collectives
from outrigger.runtime.fragments import in_buckets
from outrigger.training.run_folder import discard, sync_folder
from outrigger.training.trainer import Trainer
from outrigger_data.errors import UserError
from outrigger_data.writer import write_durably

log = logging.getLogger(__name__)

FILE_ELEMENTS = 1 << 24
"""A file holds about 64 MB, so that a large model spreads over many writers."""

DEFAULT_INTERVAL_SECONDS = 30 * 60


class Saver:
    def __init__(self, trainer: Trainer, identity: dict[str, Any]) -> None:
        self.trainer, self.identity = trainer, identity
        self.settings = trainer.method.settings
        self.folder = self.settings.output_dir / "checkpoints"
        self.saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        """Partly by this rank's clock, so the ranks must compare their answers."""
        if self.settings.save_every:
            return step % self.settings.save_every == 0
        is_late = time.monotonic() - self.saved_at > DEFAULT_INTERVAL_SECONDS
        return is_late or step % self.trainer.length.steps_per_epoch == 0

    def save(self, step: int) -> None:
        """Write aside, then rename: whatever happens, the earlier checkpoints stay whole."""
        started, final = time.monotonic(), self.folder / f"step-{step}"
        aside = final.with_name(f".{final.name}.partial")
        # Everything is collected before anything is written, so that the ranks write side by side.
        own = [(name, part, tensors) for name, part, tensors in self._files() if tensors]
        try:
            written = {name: _write(aside / name, part, tensors) for name, part, tensors in own}
            shares = collectives.all_gather_objects(written)
            if collectives.rank() == 0:
                files = dict(sorted(item for share in shares for item in share.items()))
                write_durably(aside / MANIFEST, self._manifest(step, files))
                sync_folder(aside)
                aside.rename(final)
                sync_folder(self.folder)
                self._prune()
        except OSError as error:
            raise UserError(
                f"{final} could not be written: {error.strerror}. The earlier checkpoints are "
                "intact; make room, then use --resume auto"
            ) from error
        collectives.barrier()
        self.saved_at = time.monotonic()
        log.debug("saved %s in %.1f s", final, self.saved_at - started)

    def _files(self) -> Iterator[tuple[str, str, dict[str, Tensor]]]:
        """Yield each file's name, its part, and its tensors if this rank writes it."""
        engine, rank = self.trainer.engine, collectives.rank()
        owners = cycle(reversed(range(collectives.world_size())))
        sizes = {name: fragment.shape.numel() for name, fragment in engine.fragments.items()}
        for key in (None, *engine.optimizer.state_keys):
            part = "student" if key is None else f"optimizer.{key}"
            for number, names in enumerate(in_buckets(sizes, FILE_ELEMENTS)):
                yield f"{part}-{number}.safetensors", part, engine.collect(names, key, next(owners))

        teacher = self.trainer.teacher.state()
        sizes = {name: tensor.numel() for name, tensor in teacher.items() if name in sizes}
        for number, names in enumerate(in_buckets(sizes, FILE_ELEMENTS)):
            tensors = {name: teacher[name] for name in names} if next(owners) == rank else {}
            yield f"teacher-{number}.safetensors", "teacher", tensors

        if rank == 0:  # where BatchNorm is per rank, these are the statistics that count
            yield "student-rest.safetensors", "student", engine.untrained()
            rest = {name: tensor for name, tensor in teacher.items() if name not in sizes}
            yield "teacher-rest.safetensors", "teacher", rest
            yield "method.safetensors", "method", self.trainer.method.state

    def _manifest(self, step: int, files: dict[str, Any]) -> bytes:
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "step": step,
            "settings": self.settings.model_dump(mode="json"),
            "identity": self.identity,
            "encoder": self.trainer.method.student.spec.to_dict(),
            "engine": self.trainer.engine.counters(),
            "files": files,
        }
        return json.dumps(manifest, indent=1).encode()

    def _prune(self) -> None:
        for old in checkpoint_folders(self.settings.output_dir)[: -self.settings.keep]:
            discard(old)


def _write(file: Path, part: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel() and not _is_finite(tensor):
            raise UserError(
                f"{name} of the {part} is no longer finite, so the run stops, with its "
                "checkpoints as they were. Lower --lr or lengthen the warm-up"
            )
    # Copies, because safetensors refuses tensors that share their memory.
    data = safetensors.torch.save({n: t.to("cpu", copy=True) for n, t in tensors.items()})
    file.parent.mkdir(parents=True, exist_ok=True)
    write_durably(file, data)
    return {"part": part, "bytes": len(data), "crc32": zlib.crc32(data)}


def _is_finite(tensor: Tensor) -> bool:
    return bool(torch.stack(torch.aminmax(tensor)).isfinite().all())
