"""A rank's batches of uint8 views, made ahead by worker processes."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrigger.data.async_copies import prefetched, upload
from outrigger.data.batch import Batch, Supervision
from outrigger.data.batch_layout import BatchLayout
from outrigger.data.class_numbers import ClassNumbers
from outrigger.data.dataset import Dataset
from outrigger.data.device_augmentations import augment
from outrigger.data.loader_workers import in_workers, pixel_buffer
from outrigger.data.sample_order import Order
from outrigger.data.views import Draw, Mask, View, render
from outrigger_data.errors import UserError
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.shards.shard_sets import union
from outrigger_data.storage.retrying import recent_retries

log = logging.getLogger(__name__)

# Workers share a step in pieces of this many rows, so that the first step comes quickly and what
# waits in shared memory does not grow with workers × batch.
PIECE_ROWS = 32
SUBSTITUTES_TRIED = 8


class _Piece(NamedTuple):
    pixels: Tensor
    """All masks and views in one flat tensor: each that a worker sends costs a file descriptor."""
    keys: list[str]
    labels: list[int]
    corrupt: list[str]
    retries: list[str]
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
        supervision: Supervision = None,
    ) -> None:
        self.order, self.views, self.on_device = order, views, augment_on == "device"
        self.shapes = [view.shape for view in views] * data.images_per_sample
        self.supervision = supervision
        self.mask_shapes = self.shapes if supervision == "masks" else []
        rows = [row for part in layout.rows(rank) for row in range(part.start, part.stop)]
        self.pieces = [rows[n : n + PIECE_ROWS] for n in range(0, len(rows), PIECE_ROWS)]
        self.data = data.in_lanes(len(rows), order.steps_per_epoch)
        self._coming = copy(order)  # an order remembers one epoch, and this one runs ahead

    @cached_property
    def classes(self) -> ClassNumbers:
        return ClassNumbers(self.data, union(self.data.sets).classes)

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
            yield prefetched(joined, Batch.tensors, device)

    def _piece(self, end: int, task: int) -> _Piece:
        step, number = divmod(task, len(self.pieces))
        rows = self.pieces[number]
        pixels = pixel_buffer(sum(self._sizes(len(rows))))
        arrays = [part.numpy() for part in self._split(pixels, len(rows))]
        piece = _Piece(pixels, [], [], [], [], [] if self.on_device else None)
        draws = self.order.draws(step, rows).tolist()
        positions = [draw % self.order.stored for draw in draws]
        self.data.fetch(positions)
        if step < (coming := step + self.data.steps_ahead) < end:
            self.data.fetch_ahead(self._coming.positions(coming, rows).tolist())
        for n, (row, position, draw) in enumerate(zip(rows, positions, draws, strict=True)):
            out = [array[n] for array in arrays]
            try:
                self._render(step, draw, out, piece)
            except UnreadableImage as error:
                piece.corrupt.append(f"{self.data.name(position)} is corrupt ({error})")
                self._substitute(step, row, out, piece)
        piece.retries.extend(recent_retries())
        return piece

    def _render(self, step: int, draw: int, out: list[np.ndarray], piece: _Piece) -> None:
        """Add a row to `piece`. Its key, label and mask are those of the sample that is drawn."""
        record, mask = self.data.read(position := draw % self.order.stored), None
        if count := len(self.mask_shapes):
            mask = Mask(self.classes.mask(position, self.data.read_mask(position)), out[:count])
        seed = self.order.view_seed(step, draw)
        render(record.sides(), self.views, seed, out[count:], piece.draws, mask)
        piece.keys.append(record.key)
        if self.supervision == "labels":
            piece.labels.append(self.classes.label(position, record.label))

    def _substitute(self, step: int, row: int, out: list[np.ndarray], piece: _Piece) -> None:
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

    def _sizes(self, rows: int) -> list[int]:
        """Return the bytes of each int32 mask and of each view. In this order all are aligned."""
        masks = [rows * h * w * 4 for h, w in self.mask_shapes]
        return masks + [rows * h * w * 3 for h, w in self.shapes]

    def _split(self, pixels: Tensor, rows: int) -> list[Tensor]:
        parts = iter(pixels.split(self._sizes(rows)))
        masks = [next(parts).view(torch.int32).view(rows, *shape) for shape in self.mask_shapes]
        return masks + [next(parts).view(rows, *shape, 3) for shape in self.shapes]

    def _join(self, pieces: Iterable[_Piece], device: torch.device) -> Batch:
        parts, keys, labels, draws, substituted = [], [], [], list[Draw](), 0
        for piece in pieces:
            parts.append(self._split(piece.pixels.to(device, non_blocking=True), len(piece.keys)))
            keys += piece.keys
            labels += piece.labels
            draws += piece.draws or ()
            substituted += len(piece.corrupt)
            for problem in piece.corrupt:
                log.warning("%s; another sample stands in for it", problem)
            for retry in piece.retries:
                log.warning("%s", retry)
        joined = [torch.cat(part) for part in zip(*parts, strict=True)]
        count = len(self.mask_shapes)
        masks, views = [mask.long() for mask in joined[:count]], joined[count:]
        for n, crops in enumerate(views if self.on_device else ()):
            views[n] = augment(crops, self.views[n % len(self.views)], draws[n :: len(views)])
        on_device = upload(torch.tensor(labels), device) if labels else None
        return Batch(views, keys, substituted, on_device, masks)
