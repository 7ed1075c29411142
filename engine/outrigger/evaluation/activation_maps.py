"""Class activation maps (Grad-CAM and its kin) of an encoder's embedding.

There are no classes to explain. The score is the embedding's component along the direction in
which it differs from the embedding of a blank image, and the map is that score's Grad-CAM.
"""

import math
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from outrigger.data.evaluation_batches import WholeImage
from outrigger.evaluation.preprocessing import normalised
from outrigger.models.encoders import Encoder, noise
from outrigger_data.errors import UserError


def require_grad_cam() -> None:
    if find_spec("pytorch_grad_cam") is None:
        raise UserError("heat maps need the grad-cam library; run `pip install grad-cam`")


class ActivationMaps:
    """Draws one encoder's maps. The whole image is resized to the crop size; nothing is cut off."""

    def __init__(self, encoder: Encoder) -> None:
        self.module = encoder.module.eval()
        self.spec = encoder.spec
        size = self.spec.cropsize
        blank = torch.zeros(1, self.spec.channels, size, size)  # the mean colour
        self.layer = last_spatial_layer(encoder)
        with torch.no_grad():
            self.blank = self.module(blank)[0]

    def heat(self, image: np.ndarray) -> np.ndarray:
        """Return values from 0 to 1, `(H, W)`, for an image's levels, `(H, W, bands)`."""
        from pytorch_grad_cam import HiResCAM

        small = WholeImage(self.spec.cropsize)(image, 0)
        inputs = normalised(small, self.spec)[None].requires_grad_()
        # Grad-CAM itself after average pooling, and right too where gradients vary by position.
        with HiResCAM(self.module, [self.layer], reshape_transform=self.as_grid) as cam:
            heat = cam(inputs, [self.score])[0]
        whole = Image.fromarray(heat).resize(image.shape[1::-1], Image.Resampling.BILINEAR)
        return np.asarray(whole).clip(0, 1)

    def score(self, features: Tensor) -> Tensor:
        return features @ (features.detach() - self.blank)

    def as_grid(self, activations: Tensor) -> Tensor:
        """Return tokens or a feature map as `(batch, channels, rows, columns)`."""
        if activations.ndim == 3:
            # Class and register tokens come first.
            side = math.isqrt(activations.shape[1] - getattr(self.module, "num_prefix_tokens", 0))
            activations = activations[:, -side * side :].unflatten(1, (side, side))
        elif activations.shape[2] == activations.shape[3]:
            return activations
        return activations.permute(0, 3, 1, 2)


def last_spatial_layer(encoder: Encoder) -> nn.Module:
    """Return the last module whose output has positions that the pooled features depend on."""
    outputs: list[tuple[nn.Module, Tensor]] = []

    def record(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad and output.ndim in (3, 4):
            outputs.append((module, output))

    hooks = [module.register_forward_hook(record) for module in encoder.module.modules()]
    features = encoder.module(noise(encoder.spec.channels, encoder.spec.cropsize).requires_grad_())
    for hook in hooks:
        hook.remove()
    calls = Counter(module for module, _ in outputs)
    for module, output in reversed(outputs):
        if calls[module] > 1 or isinstance(module, nn.Identity):
            continue
        if output.ndim == 3:
            # After a ViT's last attention only the class token counts, so the patches have no
            # gradient; the norm in front of it is the last layer where they have one.
            if output.shape[1] >= 4 and isinstance(module, nn.LayerNorm | nn.RMSNorm):
                (gradient,) = torch.autograd.grad(
                    features[0, 0], output, retain_graph=True, materialize_grads=True
                )
                if gradient[:, -1].any():
                    return module
        elif output.shape[2] > 1 and output.shape[2] in (output.shape[1], output.shape[3]):
            return module
    raise UserError(f"{encoder.spec.arch} has no feature map to draw; try a larger --cropsize")


def overlay(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    from pytorch_grad_cam.utils.image import show_cam_on_image

    return show_cam_on_image(image.astype(np.float32) / 255, heat, use_rgb=True)


def output_paths(images: Sequence[Path], folder: Path, kind: str = "cam") -> list[Path]:
    """Return `STEM.KIND.png` for each image. Equal stems are numbered; no input is replaced."""
    inputs = {image.resolve() for image in images}
    taken: set[str] = set()
    paths = []
    for image in images:
        name, number = f"{image.stem}.{kind}.png", 1
        while name.casefold() in taken or (folder / name).resolve() in inputs:
            number += 1
            name = f"{image.stem}-{number}.{kind}.png"
        taken.add(name.casefold())  # some file systems ignore case
        paths.append(folder / name)
    return paths
