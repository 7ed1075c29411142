"""The last feature map of a CNN, a ViT or a Swin, from the pass that gives its pooled features."""

import math
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.encoders import REFUSALS, first_line, patch_side, trying_out
from outrigger_data.errors import UserError

_HEADS = ("avgpool", "classifier", "fc", "head", "heads")


def offer_feature_maps(module: nn.Module, spec: EncoderSpec) -> int:
    """Let `pooled_and_map` work on an encoder, and return the map's width.

    Its keys and its usual output stay as they are. The map comes from the module's own call, since
    only that makes ZeRO-3 gather the module's own parameters.
    """
    module.forward = partial(_forward, module, module.forward)
    blank = next(module.parameters()).new_zeros(1, spec.cropsize, spec.cropsize, 3)
    try:
        with trying_out(module):
            return pooled_and_map(module, blank.permute(0, 3, 1, 2))[1].shape[3]
    except REFUSALS as error:
        raise UserError(
            f"{spec.arch} gives no feature map ({first_line(error)}); use a CNN, a ViT or a Swin"
        ) from error


def pooled_and_map(module: nn.Module, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(batch, width)` and `(batch, rows, columns, width)`. The widths may differ."""
    return module(pixels, with_map=True)


def _forward(
    module: Any, plain: Callable[..., Any], pixels: Tensor, with_map: bool = False, **options: Any
) -> Any:
    if not with_map:
        return plain(pixels, **options)
    if hasattr(module, "forward_features") and hasattr(module, "forward_head"):
        features = module.forward_features(pixels)
        pooled = module.forward_head(features)
    else:
        pooled, features = _with_last_map(module, plain, pixels)
    if not isinstance(features, Tensor) or features.ndim not in (3, 4):
        raise ValueError("its last features are not one grid")
    if features.ndim == 3:
        norm = getattr(module, "fc_norm", None)  # a ViT has either this or `norm`
        return pooled, _patches(module, norm(features) if norm else features, *pixels.shape[2:])
    width = getattr(module, "num_features", None)
    is_last = features.shape[3] == width != features.shape[1]
    is_last = is_last or getattr(module, "output_fmt", None) == "NHWC"
    return pooled, features if is_last else features.permute(0, 2, 3, 1)


def _with_last_map(module: nn.Module, plain: Callable[..., Any], pixels: Tensor) -> tuple[Any, Any]:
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
        return plain(pixels), latest[0]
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
