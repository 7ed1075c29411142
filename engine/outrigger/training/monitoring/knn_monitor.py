"""A kNN score during the run, on bounded subsets, without touching what is trained."""

import copy
import logging
import math
from typing import Any

import numpy as np
import torch

from outrigger.data.dataset import Dataset
from outrigger.data.sample_order import mix
from outrigger.evaluation import dense
from outrigger.evaluation.cell_features import CellEncoder
from outrigger.evaluation.features import NotFinite, embed_samples
from outrigger.evaluation.knn import knn_accuracy
from outrigger.evaluation.labels import labelled_classes, match_classes, match_mask_classes
from outrigger.methods.base import Method
from outrigger.methods.schedules import Length
from outrigger.runtime.distributed import collectives
from outrigger.runtime.distributed.datasets import open_on_ranks
from outrigger.runtime.layers.mixed_precision import DTYPES, prepare
from outrigger.runtime.zero.engine import Engine
from outrigger_data.errors import UserError

log = logging.getLogger(__name__)

MOST_IMAGES = {"top1": (20_000, 5_000), "miou": (1_000, 250)}
"""Neighbours and queries."""
DENSE_BANK_BYTES = 1 << 28
SCORES_IN_A_RUN = 20
MOST_ROWS = 256


class KnnMonitor:
    """Scores a plain copy of the method's result, so ZeRO and BatchNorm never notice."""

    def __init__(self, method: Method[Any], data: Dataset, length: Length) -> None:
        """Call this before DeepSpeed takes the student apart."""
        self.settings, self.last = method.settings, length.steps
        self.teacher = method.teacher if method.teacher_is_result else None
        epochs = math.ceil(length.epochs / SCORES_IN_A_RUN)
        self.every = self.settings.eval_every or epochs * length.steps_per_epoch

        val = open_on_ranks(self.settings.val_data, self.settings.access)
        val.check_cache(1, MOST_ROWS)
        self.fingerprint = val.fingerprint()
        self.metric = "miou" if val.has_masks else "top1"
        most_neighbours, most_queries = MOST_IMAGES[self.metric]
        if val.has_masks and len(val) < 2:
            raise UserError(f"--val-data {val} has only one image")
        if not val.has_masks and len(labelled_classes(val, "--val-data")) < 2:
            raise UserError(f"--val-data {val} has only one class")
        try:
            if not data.can_jump:
                raise UserError("each score would fetch all of its shards")
            (match_mask_classes if val.has_masks else match_classes)(data, val)
            self.neighbours = data, _subset(len(data), most_neighbours)
            self.queries = val, _subset(len(val), most_queries)
            self.source = "the training data"
        except UserError as reason:  # pretraining data usually has no labels
            log.debug("the kNN score cannot use the training data: %s", reason)
            chosen = _subset(len(val), most_neighbours + most_queries, in_order=False)
            count = min(len(chosen) // 2, most_queries)
            self.neighbours = val, sorted(chosen[count:])
            self.queries = val, sorted(chosen[:count])
            self.source = "--val-data too, as the training data " + (
                "lacks its labels" if data.can_jump else "cannot seek"
            )

        scored = self.teacher or method.student
        heads = {id(head): torch.nn.Identity() for head in list(scored.children())[1:]}
        # Each score fills in the weights, so until then they need no memory.
        blanks = {
            id(p): torch.nn.Parameter(p.new_zeros(()).expand(p.shape)) for p in scored.parameters()
        }
        self.network = copy.deepcopy(scored, heads | blanks).requires_grad_(False).eval()
        if val.has_masks:
            self.network.backbone.map_width(self.network.spec)
        on_cpu = collectives.device().type == "cpu"  # where half precision is seldom faster
        prepare(self.network, DTYPES["fp32" if on_cpu else self.settings.precision], sync_bn=False)
        self.network.cpu()

    def describe(self) -> str:
        return (
            f"{'dense, ' * (self.metric == 'miou')}every {self.every:,} steps, "
            f"{len(self.queries[1]):,} images against "
            f"{len(self.neighbours[1]):,} of {self.source}"
        )

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 or step == self.last

    @torch.no_grad()
    def score(self, engine: Engine) -> float:
        """Return `metric` in percent, or NaN for a diverged encoder. Every rank calls this."""
        self.network.to(collectives.device())
        try:
            self._take_weights(engine)
            rows = min(engine.placement.layout.per_rank, MOST_ROWS)
            return self._miou(rows) if self.metric == "miou" else self._top1(rows)
        except NotFinite:
            return math.nan  # whether the run goes on is for the loop's guards to say
        finally:
            self.network.cpu()

    def _top1(self, rows: int) -> float:
        neighbours, queries = (
            embed_samples(
                self.network.features,
                data,
                positions,
                cropsize=self.settings.cropsize,
                crop_pct=self.settings.crop_pct,
                batch_size=rows,
                workers=self.settings.workers or 0,
            )
            for data, positions in (self.neighbours, self.queries)
        )
        return knn_accuracy(neighbours, queries, len(neighbours.classes)).top1

    def _miou(self, rows: int) -> float:
        classes = match_mask_classes(self.neighbours[0], self.queries[0])
        encoder = CellEncoder(self.network, classes, rows, self.settings.workers or 0)
        bank = encoder.bank(*self.neighbours, DENSE_BANK_BYTES)
        return dense.score(encoder, dense.nearest_neighbours(bank), *self.queries).miou

    def _take_weights(self, engine: Engine) -> None:
        own = self.network.state_dict()
        whole = self.teacher.state_dict() if self.teacher else engine.untrained()
        untrained = {name: tensor for name, tensor in whole.items() if name in own}
        for name, tensor in untrained.items():
            own[name].copy_(tensor)
        # Where BatchNorm is per rank, rank 0's statistics are the ones that a checkpoint holds.
        collectives.copy_from_first_rank(own[name] for name in untrained)
        if trained := [name for name in own if name not in untrained]:
            for names, weights in engine.weights(trained):
                torch._foreach_copy_([own[name] for name in names], weights)


def _subset(size: int, limit: int, in_order: bool = True) -> list[int]:
    """Return up to `limit` positions from all over a set, the same in every run."""
    count = min(size, limit)
    chosen = np.arange(count) * size // count
    return (chosen if in_order else chosen[np.argsort(mix(chosen))]).tolist()
