"""The backbone: an adapter that gives an encoder's blocks, pooled features and feature map.

It is no `nn.Module`, so the encoder's tensors keep their names. `vit.py` has the one for ViTs.
"""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from outrigger.models.blocks import repeated_blocks
from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.encoders import REFUSALS, first_line, patch_side, trying_out
from outrigger_data.errors import UserError

RESIZE = "_resize_input"
_HEADS = ("avgpool", "classifier", "fc", "head", "heads")


class Backbone:
    """For any encoder. Pixels are normalised, `(batch, C, H, W)`."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    def resize_inputs(self, resize: Callable[[Tensor], Tensor]) -> None:
        """Give the encoder pixels of a size that it can take, however it is called."""
        vars(self.module)[RESIZE] = resize  # on the module, which other backbones may adapt
        self.module.register_forward_pre_hook(lambda _, inputs: resize(inputs[0]))

    def _resized(self, pixels: Tensor) -> Tensor:
        resize = vars(self.module).get(RESIZE)
        return resize(pixels) if resize else pixels

    def blocks(self) -> list[nn.Module]:
        """Return the units of activation checkpointing, compilation and ZeRO-3's gathering."""
        return repeated_blocks(self.module)

    def pooled(self, crops: Sequence[Tensor]) -> Tensor:
        """Return `(rows, width)` for batches of crops, whose sizes may differ, in their order."""
        return concatenated([self.module(pixels) for pixels in crops])

    def pooled_and_map(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return `(batch, width)` and `(batch, rows, columns, width)`. The widths may differ."""
        module, pixels = self.module, self._resized(pixels)
        if hasattr(module, "forward_features") and hasattr(module, "forward_head"):
            features = module.forward_features(pixels)
            pooled = module.forward_head(features)
        else:
            pooled, features = _with_last_map(module, pixels)
        if not isinstance(features, Tensor) or features.ndim not in (3, 4):
            raise ValueError("its last features are not one grid")
        if features.ndim == 3:
            norm = getattr(module, "fc_norm", None)  # a ViT has either this or `norm`
            return pooled, _patches(module, norm(features) if norm else features, *pixels.shape[2:])
        width = getattr(module, "num_features", None)
        is_last = features.shape[3] == width != features.shape[1]
        is_last = is_last or getattr(module, "output_fmt", None) == "NHWC"
        return pooled, features if is_last else features.permute(0, 2, 3, 1)

    def map_width(self, spec: EncoderSpec) -> int:
        """Return the width of the feature map, or refuse an encoder that has none."""
        size = spec.cropsize
        blank = next(self.module.parameters()).new_zeros(1, size, size, spec.channels)
        try:
            with trying_out(self.module):
                return self.pooled_and_map(blank.permute(0, 3, 1, 2))[1].shape[3]
        except REFUSALS as error:
            raise UserError(
                f"{spec.arch} gives no feature map ({first_line(error)}); "
                "use a CNN, a ViT or a Swin"
            ) from error


def concatenated(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, which would copy even a single tensor."""
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]


def _with_last_map(module: nn.Module, pixels: Tensor) -> tuple[Any, Any]:
    """For torchvision's models and plug-ins: the last map that a part before the head gives."""
    latest: list[Any] = [None]

    def keep(_: nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim > 2:
            latest[0] = output

    def is_before_head(named: tuple[str, nn.Module]) -> bool:
        pools = nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d
        return named[0] not in _HEADS and not isinstance(named[1], pools)

    parts = [part for _, part in takewhile(is_before_head, module.named_children())]
    hooks = [
        (part[-1] if isinstance(part, nn.ModuleList) else part).register_forward_hook(keep)
        for part in parts
    ]
    try:
        return module(pixels), latest[0]
    finally:
        for hook in hooks:
            hook.remove()


def _patches(module: nn.Module, tokens: Tensor, height: int, width: int) -> Tensor:
    """Class and register tokens come first."""
    stated = getattr(module, "num_prefix_tokens", None)
    if torch.compiler.is_exporting() and getattr(module, "dynamic_img_size", False):
        patch = patch_side(module)  # a root would tie the graph to one size
        grid = (height + patch - 1) // patch, (width + patch - 1) // patch
        return tokens[:, stated:].unflatten(1, grid)
    for prefix in (0, 1) if stated is None else (stated,):
        count = tokens.shape[1] - prefix
        rows = round(math.sqrt(count * height / width))
        if count > 1 and count % rows == 0 and abs(count / rows - rows * width / height) < 1:
            return tokens[:, prefix:].unflatten(1, (rows, count // rows))
    raise ValueError(f"its {tokens.shape[1]} tokens are not a grid of patches")
