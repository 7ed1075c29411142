"""Detecting representation collapse, to a point or to a few dimensions."""

import logging
from collections import deque
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

log = logging.getLogger(__name__)

PATIENCE = 5
LEAST_SPREAD = 0.02

LEAST_DIMENSIONS = 1.5
LINE_PATIENCE = 200
"""A student often learns its first direction well before the second."""
LEAST_ROWS = 8
"""Fewer embeddings than this span few directions however healthy they are."""

LEAST_VIEW_GAP = 0.02
GAP_SAMPLES = 8192
"""Over so many samples, the gap's noise is about a quarter of `LEAST_VIEW_GAP`."""

LEAST = {"spread": LEAST_SPREAD, "dimensions": LEAST_DIMENSIONS, "view_gap": LEAST_VIEW_GAP}
MOST_BLANK = 0.95
BLANK = "nearly every view is one flat colour, so the embeddings can tell nothing else"
PREVIEW = "Look at the data with `outrigger inspect --preview`"


class Health(NamedTuple):
    spread: float
    dimensions: float
    view_gap: float
    blank: float


def measure_spread(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return how far unit vectors, `(rows, dim)`, lie from their mean, and in how many directions.

    The distance is a root mean square: 0 at one point, near 1 all over the sphere. The directions
    are the participation ratio of the covariance, (Σ λ)² / Σ λ².
    """
    centred = embeddings - embeddings.mean(dim=0)
    gram = centred @ centred.T / len(centred)
    variance = gram.trace()
    return variance.sqrt(), variance.square() / gram.square().sum().clamp(min=1e-30)


def measure_view_gap(keys: Tensor) -> Tensor:
    """Return how much higher the cosine is between two views of one image than of two images.

    A BatchNorm in the head blows any noise up to a full spread, but it cannot make this positive.
    `keys` is `(batch, views, dim)`; with one view the answer is NaN.
    """
    if keys.shape[1] < 2:
        return keys.new_full((), torch.nan)
    first, second = (keys[:, :2] - keys[:, :2].mean(dim=0)).unbind(1)
    return (first * second).sum() / (len(keys) - 1)


def measure_blank(view: Tensor) -> Tensor:
    """Return the share of views, `(rows, H, W, channels)`, that are flat within one level."""
    step = max(1, view.shape[1] // 16)
    low, high = view[:, ::step, ::step].flatten(1, 2).aminmax(dim=1)
    return (high - low <= 1).all(dim=1).float().mean()


class CollapseWatch:
    """Warns once when a collapse begins, and says so if it ends.

    Random weights may start in any of these states, and leave it only as the warm-up proceeds. So
    for `grace` steps, a measure counts only once it has been clearly sound.
    """

    def __init__(self, batch: int, grace: int) -> None:
        self.batch, self.grace = batch, grace
        self.recent: deque[Health] = deque(maxlen=PATIENCE)
        self.steps_on_a_line = 0
        self.gaps: deque[float] = deque(maxlen=max(PATIENCE, GAP_SAMPLES // batch))
        self.were_sound: set[str] = set()
        self.collapse: str | None = None
        """The cause of the warning that stands."""
        self.sound_steps = 0

    def observe(self, step: int, health: Health) -> None:
        self.recent.append(health)
        self.gaps.append(health.view_gap)
        on_a_line = self.batch >= LEAST_ROWS and health.dimensions < LEAST_DIMENSIONS
        self.steps_on_a_line = self.steps_on_a_line + 1 if on_a_line else 0
        if len(self.recent) < PATIENCE:
            return
        for name, least in LEAST.items():
            if step > self.grace or all(getattr(one, name) > 3 * least for one in self.recent):
                self.were_sound.add(name)
        if cause := self._cause():
            if not self.collapse:
                advice = "" if cause == BLANK else ", and try a lower --lr"
                log.warning("collapse at step %d: %s. %s%s", step, cause, PREVIEW, advice)
            self.collapse, self.sound_steps = cause, 0
        elif self.collapse:
            self.sound_steps += 1
            if self.sound_steps == self.gaps.maxlen:
                log.info("by step %d the embeddings have recovered", step)
                self.collapse = None

    def _cause(self) -> str | None:
        if all(health.blank > MOST_BLANK for health in self.recent):
            return BLANK
        is_one_point = all(health.spread < LEAST_SPREAD for health in self.recent)
        has_no_gap = len(self.gaps) == self.gaps.maxlen and fmean(self.gaps) < LEAST_VIEW_GAP
        if "spread" in self.were_sound and is_one_point:
            return "all images get nearly the same embedding"
        if "dimensions" in self.were_sound and self.steps_on_a_line >= LINE_PATIENCE:
            return "the embeddings lie along a single line"
        if "view_gap" in self.were_sound and has_no_gap:
            return "two views of one image are no closer than views of two images"
        return None
