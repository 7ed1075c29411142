"""An encoder's stem: the convolution that reads the input channels."""

from torch import nn

RGB = 3


def stems(module: nn.Module) -> dict[str, nn.Conv2d]:
    """Return them by name. timm names a model's, and a few have two; else it is the first."""
    convs = {name: m for name, m in module.named_modules() if isinstance(m, nn.Conv2d)}
    named = getattr(module, "pretrained_cfg", {}).get("first_conv") or list(convs)[:1]
    named = [named] if isinstance(named, str) else named
    return {name: convs[name] for name in named if name in convs}


def with_input_channels(module: nn.Module, channels: int) -> nn.Module:
    """Give a model without `in_chans` a new stem. One whose stem is not for RGB stays as it is."""
    for stem in stems(module).values():
        if stem.in_channels == RGB != channels and stem.groups == 1:
            stem.in_channels, old = channels, stem.weight
            stem.weight = nn.Parameter(
                old.new_empty(len(old), channels, *old.shape[2:]), old.requires_grad
            )
            stem.reset_parameters()
    return module
