"""The heads that sit on an encoder's pooled features."""

from torch import nn


def moco_head(layers: int, inputs: int, hidden: int, outputs: int, last_norm: bool) -> nn.Module:
    """Return Linear, BatchNorm, ReLU stacks that end in a Linear, as MoCo v3 builds them."""
    modules: list[nn.Module] = []
    for _ in range(layers - 1):
        modules += [nn.Linear(inputs, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU(True)]
        inputs = hidden
    modules.append(nn.Linear(inputs, outputs, bias=False))
    if last_norm:
        modules.append(nn.BatchNorm1d(outputs, affine=False))
    return nn.Sequential(*modules)
