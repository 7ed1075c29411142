"""The largest ViT that fits eight 80 GB GPUs, by the tuner's memory model. Nothing is run.

DINOv2 with its default views and AdamW in bf16, activation checkpointing and 8 images a GPU. Each
cell gives the encoder's parameters and its width, at 40 blocks and within 72 GB.
"""

from functools import cache

import numpy as np
import torch

from benchmarks.support.tables import print_header, print_row
from outrigger.runtime.zero.config.reading import read_config
from outrigger.settings.definitions import Settings
from outrigger.training.recipes import resolve
from outrigger.tuning.memory_model import MemoryModel
from outrigger.tuning.search_space import Candidate
from outrigger.tuning.shape_tracing import Workload, trace

RANKS, ROWS, BUDGET = 8, 8, 0.9 * 80e9
DEPTH, WIDTHS = 40, range(1536, 9217, 128)
PLACEMENTS = ((0, False), (1, False), (2, False), (3, False), (3, True))
PLACES = ("device", "sharded", "host")


@cache
def traced(width: int) -> tuple[Settings, Workload]:
    values = {"method": "dinov2", "data": "none", "output_dir": "none", "batch_size": RANKS * ROWS}
    settings = resolve(values | {"arch": "vit_large_patch14_dinov2"})
    settings._model_args = {"embed_dim": width, "depth": DEPTH, "num_heads": width // 128}
    return settings, trace(settings, torch.bfloat16, on_gpu=True, synced=True)


def peak(stage: int, offload: bool, place: str, width: int) -> int:
    settings, workload = traced(width)
    settings = settings.model_copy(update={"teacher_placement": place})
    model = MemoryModel(workload, settings, read_config(f"zero{stage}"), RANKS, 2, on_gpu=True)
    return model.estimate(Candidate(stage, offload, ROWS, True, 0, False).usual()).peak


def largest(stage: int, offload: bool, place: str) -> str:
    """Memory is quadratic in the width, so three traces give a guess, which is then checked."""
    known = WIDTHS[0], WIDTHS[len(WIDTHS) // 2], WIDTHS[-1]
    curve = np.polyfit(known, [peak(stage, offload, place, width) for width in known], 2)
    width = max(width for width in WIDTHS if np.polyval(curve, width) <= BUDGET)
    while peak(stage, offload, place, width) > BUDGET:
        width -= WIDTHS.step
    return f"{traced(width)[1].encoder / 1e9:.1f} B ({width:,})"


if __name__ == "__main__":
    print_header("--ds-config", *PLACES)
    for stage, offload in PLACEMENTS:
        cells = (largest(stage, offload, place) for place in PLACES)
        print_row(f"zero{stage}{'_offload' * offload}", *cells)
