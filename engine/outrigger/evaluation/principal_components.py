"""Pictures of patch features: their first three principal components as red, green and blue."""

from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from outrigger.data.evaluation_batches import WholeImage
from outrigger.evaluation.frozen_encoder import frozen_network
from outrigger.models.encoders import Encoder


@torch.no_grad()
def component_pictures(encoder: Encoder, images: Iterable[np.ndarray]) -> list[Image.Image]:
    """Return a picture with a pixel for each patch. All images share the components and colours."""
    network, resize = frozen_network(encoder), WholeImage(encoder.spec.cropsize)
    network.backbone.map_width(encoder.spec)

    def patches(image: np.ndarray) -> Tensor:
        pixels = network.normalised(torch.tensor(resize(image, 0))[None])
        return F.normalize(network.backbone.pooled_and_map(pixels)[1][0], dim=2)

    maps = torch.stack([patches(image) for image in images])
    centred = (maps - maps.mean(dim=(0, 1, 2))).flatten(0, 2)
    axes = torch.linalg.eigh((centred.T @ centred).double()).eigenvectors[:, -3:].flip(1).float()
    axes *= axes.gather(0, axes.abs().argmax(dim=0, keepdim=True)).sign()  # else the sign is free
    projected = (centred @ axes).numpy()
    low, high = np.percentile(projected, [1, 99], axis=0)
    levels = 255 * ((projected - low) / np.maximum(high - low, 1e-12)).clip(0, 1)
    return [Image.fromarray(one) for one in levels.astype(np.uint8).reshape(*maps.shape[:3], 3)]
