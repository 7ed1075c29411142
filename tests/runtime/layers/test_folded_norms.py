import pytest
import torch
from torch import nn

from outrigger.models.encoders import build_encoder
from outrigger.models.network import Network
from outrigger.runtime.layers.folded_norms import fold_norms
from support.harness import as_encoder
from support.weight_samples import trained


class Tangled(nn.Module):
    """Only its last norm can be folded."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(4))

    def forward(self, x):
        x = self.norms[0](y := self.convs[0](x)) + y
        x = self.norms[1](self.convs[1](self.convs[1](x)))
        x = self.norms[2](self.convs[2](x).relu_())
        return self.norms[3](self.convs[3](x)).mean((2, 3))


def before_and_after(arch):
    encoder = as_encoder(Tangled(), 3) if arch == "tangled" else build_encoder(arch, 32)
    network, pixels = (
        trained(Network(encoder)).eval().requires_grad_(False),
        torch.randn(2, 3, 32, 32),
    )
    before = network.encoder(pixels)
    fold_norms(network)
    return (
        before,
        network.encoder(pixels),
        sum(isinstance(m, nn.BatchNorm2d) for m in network.modules()),
    )


@pytest.mark.parametrize(
    ("arch", "left"), [("test_resnet", 0), ("test_efficientnet", 0), ("tangled", 3)]
)
def test_a_norm_is_folded_only_where_that_changes_nothing(ranks, arch, left):
    ((before, after, norms),) = ranks(1)(before_and_after, arch)
    torch.testing.assert_close(after, before, atol=1e-5, rtol=1e-4)
    assert norms == left
