"""The backbone: an adapter that gives an encoder's blocks, pooled features and feature maps.

It is no `nn.Module`, so the encoder's tensors keep their names. `vit.py` has the one for ViTs.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from outrigger.models.blocks import repeated_blocks
from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.encoders import REFUSALS, first_line, patch_side, trying_out
from outrigger_data.errors import UserError

RESIZE = "_resize_input"
_HEADS = ("avgpool", "classifier", "fc", "head", "heads")
_POOLS = nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d

DEPTHS, FINEST_STRIDE = 4, 4
"""Trained heads depend on these, and on the rule of `Backbone.taps`."""


class Tap(NamedTuple):
    """A layer whose output is a feature map."""

    layer: str
    width: int
    side: int
    is_channels_last: bool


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
        return self._blank_map(spec).shape[3]

    def taps(self, spec: EncoderSpec) -> list[Tap]:
        """Choose the earlier maps that go with the last one, the shallowest first.

        They are the last of each finer resolution, as in a CNN or a Swin. Where there are too few
        of those, as in a ViT, evenly spaced blocks of the last resolution make up the number.
        """
        blocks, seen = set(self.blocks()), []
        inner = {layer for block in blocks for layer in block.modules()}
        names = {
            layer: name
            for name, layer in self.module.named_modules()
            if layer in blocks or not (layer in inner or list(layer.children()))
        }
        layers = [name for layer, name in names.items() if name and not isinstance(layer, _POOLS)]
        with self._watching(layers, lambda name, output: seen.append((name, output.shape))):
            last_side = self._blank_map(spec).shape[1]
        found = list(self._maps_among(seen, spec.cropsize))
        finest = math.ceil(spec.cropsize / FINEST_STRIDE)
        finer = list({tap.side: tap for tap in found if last_side < tap.side <= finest}.values())
        in_blocks = {names[block] for block in blocks}
        alike = [tap for tap in found if tap.side == last_side and tap.layer in in_blocks]
        parts = min(DEPTHS - len(finer), len(alike))
        return finer[1 - DEPTHS :] + [alike[n * len(alike) // parts - 1] for n in range(1, parts)]

    def feature_maps(self, pixels: Tensor, taps: Sequence[Tap]) -> list[Tensor]:
        """Return the maps of `taps` and then the last map, each `(batch, width, rows, columns)`."""
        outputs: dict[str, Tensor] = {}
        with self._watching([tap.layer for tap in taps], outputs.__setitem__):
            last = self.pooled_and_map(pixels)[1]
        maps = []
        for tap in taps:
            if (output := outputs[tap.layer]).ndim == 3:
                output = _patches(self.module, output, *pixels.shape[2:])
            maps.append(output.permute(0, 3, 1, 2) if tap.is_channels_last else output)
        return [*maps, last.permute(0, 3, 1, 2)]

    @contextmanager
    def _watching(self, layers: list[str], keep: Callable[[str, Tensor], None]) -> Iterator[None]:
        """A block's hooks lie outside its compiled or recomputed code, and these follow ZeRO's."""

        def hook(name: str, _: nn.Module, __: Any, output: Any) -> None:
            if isinstance(first := output[0] if isinstance(output, tuple) else output, Tensor):
                keep(name, first)

        with ExitStack() as hooks:
            for name in layers:
                layer = self.module.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
            yield

    def _maps_among(self, seen: list[tuple[str, torch.Size]], size: int) -> Iterator[Tap]:
        """`seen` are the layers' outputs for one square image, in the order of their calls."""
        calls = Counter(name for name, _ in seen)
        is_last = False  # a map that is as wide as it is high has the layout of the one before
        for name, shape in seen:
            if calls[name] > 1 or shape[:1] != (1,):
                continue
            if len(shape) == 3:
                with suppress(ValueError):
                    grid = _patches(self.module, torch.empty(shape, device="meta"), size, size)
                    yield Tap(name, shape[2], grid.shape[1], True)
            elif len(shape) == 4 and shape[2] in (shape[1], shape[3]):
                is_last = is_last if shape[1] == shape[3] else shape[1] == shape[2]
                yield Tap(name, shape[3 if is_last else 1], shape[2], is_last)

    def _blank_map(self, spec: EncoderSpec) -> Tensor:
        size = spec.cropsize
        blank = next(self.module.parameters()).new_zeros(1, size, size, spec.channels)
        try:
            with trying_out(self.module):
                return self.pooled_and_map(blank.permute(0, 3, 1, 2))[1]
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
        return named[0] not in _HEADS and not isinstance(named[1], _POOLS)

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
