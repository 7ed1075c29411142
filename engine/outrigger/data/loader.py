"""A rank's batches of uint8 views, made ahead by worker processes."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from outrigger.data.async_copies import prefetched
from outrigger.data.batch_layout import BatchLayout
from outrigger.data.dataset import Dataset
from outrigger.data.device_augmentations import augment
from outrigger.data.loader_workers import in_workers, pixel_buffer
from outrigger.data.sample_order import Order
from outrigger.data.views import Draw, View, render
from outrigger_data.errors import UserError
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.storage.retrying import recent_setbacks

log = logging.getLogger(__name__)

# Workers share a step in pieces of this many rows, so that the first step comes quickly and what
# waits in shared memory does not grow with workers × batch.
PIECE_ROWS = 32
SUBSTITUTES_TRIED = 8


@dataclass(frozen=True)
class Batch:
    """One rank's rows of one step."""

    views: list[Tensor]
    """For each view, uint8 `(rows, H, W, 3)`."""
    keys: list[str]
    substituted: int = 0


class _Piece(NamedTuple):
    pixels: Tensor
    """All views in one flat tensor: every tensor that a worker sends costs a file descriptor."""
    keys: list[str]
    corrupt: list[str]
    setbacks: list[str]
    draws: list[Draw] | None
    """Row by row and view by view, where the device is to apply them."""


class Loader:
    """The loader's whole state is the step, so it can start anywhere."""

    def __init__(
        self,
        data: Dataset,
        order: Order,
        views: Sequence[View],
        layout: BatchLayout,
        rank: int,
        augment_on: str = "host",
    ) -> None:
        self.order, self.views, self.on_device = order, views, augment_on == "device"
        self.shapes = [view.shape for view in views] * data.images_per_sample
        rows = [row for part in layout.rows(rank) for row in range(part.start, part.stop)]
        self.pieces = [rows[n : n + PIECE_ROWS] for n in range(0, len(rows), PIECE_ROWS)]
        self.data = data.in_lanes(len(rows), order.steps_per_epoch)
        self._coming = copy(order)  # an order remembers one epoch, and this one runs ahead

    @contextmanager
    def batches(
        self, steps: range, workers: int, device: torch.device
    ) -> Iterator[Iterator[Batch]]:
        """Start the workers, and give the batch of each step. They run on across epochs."""
        per_step = len(self.pieces)
        tasks = range(steps.start * per_step, steps.stop * per_step)
        rows = [row for piece in self.pieces for row in piece]
        self.data.fetch_together(self.order.positions(steps.start, rows).tolist())
        work = partial(self._piece, steps.stop)
        with in_workers(work, tasks, workers, device, ahead=2 * per_step, held=per_step) as pieces:
            joined = (self._join(islice(pieces, per_step), device) for _ in steps)
            yield prefetched(joined, lambda batch: batch.views, device)

    def _piece(self, end: int, task: int) -> _Piece:
        step, number = divmod(task, len(self.pieces))
        rows = self.pieces[number]
        pixels = pixel_buffer(len(rows) * 3 * sum(h * w for h, w in self.shapes))
        views = [view.numpy() for view in self._split(pixels, len(rows))]
        piece = _Piece(pixels, [], [], [], [] if self.on_device else None)
        draws = self.order.draws(step, rows).tolist()
        positions = [draw % self.order.stored for draw in draws]
        self.data.fetch(positions)
        if step < (coming := step + self.data.steps_ahead) < end:
            self.data.fetch_ahead(self._coming.positions(coming, rows).tolist())
        for n, (row, position, draw) in enumerate(zip(rows, positions, draws, strict=True)):
            out = [view[n] for view in views]
            try:
                piece.keys.append(self._render(step, draw, out, piece))
            except UnreadableImage as error:
                piece.corrupt.append(f"{self.data.name(position)} is corrupt ({error})")
                piece.keys.append(self._substitute(step, row, out, piece))
        piece.setbacks.extend(recent_setbacks())
        return piece

    def _render(self, step: int, draw: int, out: list, piece: _Piece) -> str:
        record = self.data.read(draw % self.order.stored)
        render(record.sides(), self.views, self.order.view_seed(step, draw), out, piece.draws)
        return record.key

    def _substitute(self, step: int, row: int, out: list, piece: _Piece) -> str:
        place = step, row, SUBSTITUTES_TRIED
        for position in chain(self.order.substitutes(*place), self.order.last_resorts(*place)):
            try:
                return self._render(step, position, out, piece)
            except UnreadableImage:
                continue
        raise UserError(
            f"{piece.corrupt[-1]}, and no sound sample could stand in for it; "
            "`outrigger inspect DATA --verify` lists the damage"
        )

    def _split(self, pixels: Tensor, rows: int) -> list[Tensor]:
        parts = pixels.split([rows * h * w * 3 for h, w in self.shapes])
        return [part.view(rows, *s, 3) for part, s in zip(parts, self.shapes, strict=True)]

    def _join(self, pieces: Iterable[_Piece], device: torch.device) -> Batch:
        parts, keys, draws, substituted = [], [], list[Draw](), 0
        for piece in pieces:
            parts.append(self._split(piece.pixels.to(device, non_blocking=True), len(piece.keys)))
            keys += piece.keys
            draws += piece.draws or ()
            substituted += len(piece.corrupt)
            for problem in piece.corrupt:
                log.warning("%s; another sample stands in for it", problem)
            for setback in piece.setbacks:
                log.warning("%s", setback)
        views = [torch.cat(view) for view in zip(*parts, strict=True)]
        for n, crops in enumerate(views if self.on_device else ()):
            views[n] = augment(crops, self.views[n % len(self.views)], draws[n :: len(views)])
        return Batch(views, keys, substituted)
