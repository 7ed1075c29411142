"""What the tuner may change, and the DeepSpeed file that each choice stands for."""

import copy
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from outrigger.runtime.zero.config.placement import Placement
from outrigger.runtime.zero.config.reading import read_config

NORM_FLOOR = 16
"""BatchNorm never sees fewer samples than this, unless the user's own flags already make it."""

BUCKETS = (2_500_000, 10_000_000, 40_000_000)
DEEPSPEED_BUCKET = 500_000_000

PLACEMENTS = ((0, False), (1, False), (2, False), (3, False), (1, True), (2, True), (3, True))
"""Stage and offload, from the simplest. Stage 0 cannot offload."""


@dataclass(frozen=True)
class Candidate:
    stage: int
    offload: bool
    micro_batch: int
    """A rank's rows."""
    checkpointing: bool
    bucket: int
    """In elements; 0 at stage 0, whose one bucket cannot be set."""
    overlap: bool

    def __str__(self) -> str:
        parts = [f"zero{self.stage}{'_offload' * self.offload}", f"micro-batch {self.micro_batch}"]
        if self.checkpointing:
            parts.append("checkpointing")
        if self.bucket != self.usual().bucket:
            parts.append(f"bucket {self.bucket / 1e6:g}M")
        if self.overlap != self.usual().overlap:
            parts.append("overlap" if self.overlap else "no overlap")
        return ", ".join(parts)

    @property
    def kind(self) -> tuple[int, bool, bool]:
        """All but the sizes and the overlap."""
        return self.stage, self.offload, self.checkpointing

    def usual(self) -> "Candidate":
        """Return this with the bucket and overlap of its stage's named file."""
        return replace(self, bucket=BUCKETS[1] if self.stage else 0, overlap=self.stage > 1)

    def placed(self, stage: int, offload: bool = False) -> "Candidate":
        return replace(self, stage=stage, offload=offload).usual()


def own_candidate(placement: Placement, checkpointing: bool) -> Candidate:
    """Return what the user's flags would run without the tuner."""
    zero, stage = placement.config.get("zero_optimization", {}), placement.stage
    return Candidate(
        stage,
        placement.offloads and stage > 0,
        placement.layout.per_rank,
        checkpointing,
        int(zero.get("reduce_bucket_size", DEEPSPEED_BUCKET)) if stage else 0,
        bool(zero.get("overlap_comm", stage == 3)) and stage > 0,
    )


def micro_batches(placement: Placement, norm_ranks: int | None) -> list[int]:
    """Return the even splits of a rank's share. BatchNorm, if there is any, joins `norm_ranks`."""
    layout = placement.layout
    share = layout.effective // layout.ranks
    least = 1 if norm_ranks is None else min(NORM_FLOOR / norm_ranks, layout.per_rank)
    return [rows for rows in range(1, share + 1) if share % rows == 0 and rows >= least]


def candidates(
    placement: Placement, own: Candidate, splits: list[int], can_checkpoint: bool, weights: int
) -> list[Candidate]:
    # Buckets that all hold the whole model would only repeat each other.
    buckets = [size for size in BUCKETS if size == BUCKETS[1] or min(size, BUCKETS[1]) < weights]
    found = [own]
    for (stage, offload), rows, checkpointing in product(
        PLACEMENTS, splits, (False, True)[: 1 + can_checkpoint]
    ):
        # Overlap at stage 1 would reduce at every micro-batch, which is stage 2 without its saving.
        for bucket, overlap in product(buckets if stage else [0], (False, True)[: 1 + (stage > 1)]):
            found.append(Candidate(stage, offload, rows, checkpointing, bucket, overlap))
    return list(dict.fromkeys(found))


def ds_config(candidate: Candidate, base: dict[str, Any]) -> dict[str, Any]:
    """Return the user's file, `base`, with the candidate's placement."""
    config = copy.deepcopy(base)
    config.pop("gradient_accumulation_steps", None)  # it follows from the micro-batch
    zero = config.get("zero_optimization") or {}
    if zero.get("stage") != candidate.stage:
        zero = read_config(f"zero{candidate.stage}")["zero_optimization"]
    if candidate.stage:
        zero |= {"reduce_bucket_size": candidate.bucket, "overlap_comm": candidate.overlap}
    if candidate.stage == 3:
        zero["stage3_prefetch_bucket_size"] = candidate.bucket
    if not candidate.offload:
        zero.pop("offload_optimizer", None)
    elif (zero.get("offload_optimizer") or {}).get("device") != "cpu":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    return config | {
        "train_micro_batch_size_per_gpu": candidate.micro_batch,
        "zero_optimization": zero,
    }
