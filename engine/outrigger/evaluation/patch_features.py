"""The patches of a frozen encoder's feature maps, and the classes of the pixels in each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from outrigger.data.class_numbers import ClassNumbers
from outrigger.data.dataset import Dataset
from outrigger.data.evaluation_batches import WholeImage
from outrigger.evaluation.features import EncodedBatches
from outrigger.models.network import Network
from outrigger.runtime.distributed import collectives
from outrigger_data.errors import UserError
from outrigger_data.images.stored_masks import IGNORED

BANK_BYTES = 1 << 30


@dataclass(frozen=True)
class Bank:
    """Training patches in the data's order. Every rank has them all, on its device."""

    features: Tensor
    """Unit vectors, `(patches, width)`."""
    shares: Tensor
    """Of each class among a patch's pixels that are not ignored, `(patches, classes)`."""
    sampled: bool
    corrupt: int


@dataclass(frozen=True)
class PatchEncoder:
    network: Network
    """In eval mode, with an encoder that has a feature map."""
    classes: list[str]
    batch_size: int
    workers: int

    def encode(self, pixels: Tensor) -> Tensor:
        """From views, `(batch, S, S, C)`, to unit vectors, `(batch, rows, columns, width)`."""
        _, patches = self.network.backbone.pooled_and_map(self.network.normalised(pixels))
        return F.normalize(patches.float(), dim=3)

    def batches(self, data: Dataset, positions: Sequence[int]) -> EncodedBatches:
        whole = WholeImage(self.network.spec.cropsize)
        return EncodedBatches(self.encode, data, positions, whole, self.batch_size)

    @torch.no_grad()
    def bank(self, data: Dataset, positions: Sequence[int], most_bytes: int = BANK_BYTES) -> Bank:
        """Past `most_bytes`, each image gives a seeded sample of its patches. A collective."""
        size, device = self.network.spec.cropsize, collectives.device()
        blank = torch.zeros(1, size, size, self.network.view_channels, device=device)
        _, rows, columns, width = self.encode(blank).shape
        most = max(1, most_bytes // (4 * (width + len(self.classes))))
        images = min(len(positions), most)
        quota = min(rows * columns, most // images)
        sampled = images * quota < len(positions) * rows * columns
        chosen = [positions[n * len(positions) // images] for n in range(images)]
        batches, numbers = self.batches(data, chosen), ClassNumbers(data, self.classes)

        features = torch.empty(images * quota, width, device=device)
        shares = torch.empty(images * quota, len(self.classes), device=device)
        filled = 0
        for crops, maps in batches.read(self.workers):
            own = torch.zeros(batches.rows, quota, width + len(self.classes), device=device)
            for row, (position, mask) in enumerate(zip(crops.positions, crops.masks, strict=True)):
                counts = self._count(numbers.mask(position, mask), rows, columns)
                patches = np.flatnonzero(counts.any(axis=1))
                patches = np.random.RandomState(position % 2**32).permutation(patches)
                patches = np.sort(patches[:quota])
                counts = counts[patches]
                kept = torch.from_numpy(counts / counts.sum(axis=1, keepdims=True))
                places = torch.from_numpy(patches).to(device)
                own[row, : len(patches), :width] = maps[row].flatten(0, 1)[places]
                own[row, : len(patches), width:] = kept.float().to(device)
            everyones = collectives.all_gather(own).flatten(0, 2)
            new = everyones[everyones[:, width:].any(dim=1)]
            features[filled : filled + len(new)] = new[:, :width]
            shares[filled : filled + len(new)] = new[:, width:]
            filled += len(new)
        if not filled:
            raise UserError(f"every pixel of {data} is ignored; shard it with another --ignore")
        return Bank(features[:filled], shares[:filled], sampled, batches.corrupt)

    def _count(self, truth: np.ndarray, rows: int, columns: int) -> np.ndarray:
        """Return each patch's pixels of each class, `(patches, classes)`, at the encoder's size."""
        size, classes = self.network.spec.cropsize, len(self.classes)
        small = np.asarray(Image.fromarray(truth).resize((size, size), Image.Resampling.NEAREST))
        steps = np.arange(size)
        patches = (steps * rows // size)[:, None] * columns + steps * columns // size
        pairs = (patches * classes + small)[small != IGNORED]
        return np.bincount(pairs, minlength=rows * columns * classes).reshape(-1, classes)
