"""TensorBoard's event file, in the library's own records.

Not through `SummaryWriter`: one failed write, as on a full disk, kills its thread with a traceback,
and every later call raises. This warns once, and goes on when there is room again.
"""

import os
import socket
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
from torch import Tensor
from torch.utils.tensorboard.summary import image

from outrigger.training.monitoring.log_files import LogFile


class EventFile(LogFile):
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard will hide what an earlier attempt logged from `first_step` on."""
        # It reads the files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        super().__init__(folder / name)
        self._add(first_step, file_version="brain.Event:2")
        self._add(first_step, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=float(x)) for tag, x in scalars.items()]
        self._add(step, summary=Summary(value=values))

    def add_image(self, step: int, tag: str, pixels: Tensor) -> None:
        """`pixels` is `(H, W, 3)`."""
        self._add(step, summary=image(tag, pixels, dataformats="HWC"))

    def _add(self, step: int, **content: Any) -> None:
        event = Event(wall_time=time.time(), step=step, **content)
        RecordWriter(self).write(event.SerializeToString())
