"""A light segmentation head: a feature pyramid, with fine detail from a branch on the pixels.

Its norms take each pixel by itself. So a logit depends neither on the batch nor, through any
statistic, on the window that it lies in.
"""

from collections.abc import Sequence

from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F

DETAIL_WIDTH = 32


class SegmentationHead(nn.Module):
    """The feature maps are merged from the deepest up at stride 4, and refined at stride 2."""

    def __init__(self, channels: int, map_widths: Sequence[int], classes: int, width: int) -> None:
        """`channels` are the image's, and `map_widths` those of the maps, the shallowest first."""
        super().__init__()
        self.laterals = nn.ModuleList(
            nn.Sequential(LayerNorm2d(own), nn.Conv2d(own, width, 1)) for own in map_widths
        )
        self.merges = nn.ModuleList(_merging(width) for _ in map_widths)
        self.to_stride_2 = _halving(channels, DETAIL_WIDTH)
        self.to_stride_4 = _halving(DETAIL_WIDTH, width)
        self.classifier = nn.Conv2d(width, classes, 1)
        self.context = nn.Conv2d(width, DETAIL_WIDTH, 1)
        self.refinement = nn.Sequential(
            nn.Conv2d(DETAIL_WIDTH, DETAIL_WIDTH, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(DETAIL_WIDTH, classes, 1),
        )

    def forward(self, pixels: Tensor, maps: Sequence[Tensor]) -> Tensor:
        """From `(rows, C, H, W)` and the encoder's maps of it to fp32 `(rows, classes, H, W)`."""
        half = self.to_stride_2(pixels)
        quarter = self.to_stride_4(half)
        levels = [lateral(one) for lateral, one in zip(self.laterals, maps, strict=True)]
        levels[0] = _resized(levels[0], quarter) + quarter
        x = self.merges[-1](levels[-1])
        for depth in reversed(range(len(levels) - 1)):
            x = self.merges[depth](levels[depth] + _resized(x, levels[depth]))
        detail = self.refinement(half + _resized(self.context(x), half))
        logits = _resized(self.classifier(x), half).float() + detail.float()
        return _resized(logits.contiguous(), pixels)


def _merging(width: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(width, width, 3, padding=1), LayerNorm2d(width), nn.ReLU())


def _halving(inputs: int, outputs: int) -> nn.Module:
    """An even kernel keeps the centres of the pixels where bilinear upsampling expects them."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), nn.ReLU())


def _resized(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear")
