"""Finding an encoder's blocks: as modules, and as depths for layer-wise decay and freezing."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from outrigger_data.errors import UserError

TORCHVISION_RESNET = {"stem": r"^conv1|^bn1", "blocks": r"^layer(\d+)"}
_IN_A_LIST = re.compile(r"[._]\d+\.")
_LISTS = nn.Sequential, nn.ModuleList


def repeated_blocks(encoder: nn.Module) -> list[nn.Module]:
    """Return the outermost composite modules that are in a list, or whose class is used again.

    A class that holds a list of such modules, as a Swin's stage does, gives way to those.
    """
    counts = Counter(type(module) for module in encoder.modules() if _is_composite(module))
    stages = {type(module) for module in encoder.modules() if _holds_a_list(module)}

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_one_of_many = counts[type(child)] > 1 or isinstance(module, _LISTS)
            if _is_composite(child) and is_one_of_many and type(child) not in stages:
                yield child
            else:
                yield from within(child)

    return list(dict.fromkeys(within(encoder)))


def _is_composite(module: nn.Module) -> bool:
    is_container = type(module).forward in (nn.Module.forward, nn.Sequential.forward)
    return not is_container and any(list(child.parameters()) for child in module.children())


def _holds_a_list(module: nn.Module) -> bool:
    lists = [one for one in module.children() if isinstance(one, _LISTS)]
    kinds = (Counter(map(type, filter(_is_composite, items))) for items in lists)
    return any(count > 1 for kind in kinds for count in kind.values())


def block_numbers(encoder: nn.Module, arch: str, flag: str) -> tuple[dict[str, int], int]:
    """Return a number for each parameter, and the count of blocks, L.

    The stem, tokens and positions are 0, the blocks 1 to L, and what follows them L + 1. Where an
    encoder has stages, as a ResNet or Swin has, its stages are the blocks.
    """
    from timm.models import group_parameters
    from torchvision.models import ResNet

    if hasattr(encoder, "group_matcher"):
        matcher = encoder.group_matcher(coarse=True)  # type: ignore[operator]
    elif isinstance(encoder, ResNet):
        matcher = TORCHVISION_RESNET
    else:
        matcher = {}
    groups = group_parameters(encoder, matcher, reverse=True) if matcher else {}
    # timm leaves register tokens out of the stem, and counts the last norm to the last block.
    stem = {name for name, group in groups.items() if group == 0 or "." not in name}
    listed = {name for name in groups.keys() - stem if _IN_A_LIST.search(name)}
    if not (blocks := sorted({groups[name] for name in listed})):
        raise UserError(
            f"{flag} needs an encoder's blocks, and those of {arch} cannot be told apart; leave it "
            "out, or give your own encoder a group_matcher as timm's have"
        )

    def number(name: str) -> int:
        if name in stem:
            return 0
        if name not in listed and groups[name] >= blocks[-1]:
            return len(blocks) + 1
        return bisect_left(blocks, groups[name]) + 1

    return {name: number(name) for name in groups}, len(blocks)


def freeze_blocks(encoder: nn.Module, arch: str, count: int) -> None:
    """Freeze the stem and the first `count` blocks, with their BatchNorm statistics."""
    numbers, blocks = block_numbers(encoder, arch, "--freeze-blocks")
    if count > blocks:
        raise UserError(f"--freeze-blocks is {count}, but {arch} has {blocks}; use that or fewer")
    for name, parameter in encoder.named_parameters():
        if numbers[name] <= count:
            parameter.requires_grad_(False)
    for name, layer in encoder.named_modules():
        if numbers.get(f"{name}.weight", blocks + 1) <= count:
            freeze_statistics(layer)


def freeze_statistics(module: nn.Module) -> None:
    """Mark its BatchNorm layers to normalise by their running statistics, and keep those."""
    for layer in module.modules():
        if isinstance(layer, _BatchNorm):
            vars(layer)["is_frozen"] = True


def remove_drop_path(module: nn.Module) -> None:
    from timm.layers import DropPath

    for layer in module.modules():
        if isinstance(layer, DropPath):
            layer.drop_prob = 0.0
