"""A ViT whose class and patch tokens are compared with learned prototypes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from outrigger.models.encoders import Encoder
from outrigger.models.network import Network
from outrigger.models.vit import VitBackbone


class Prototypes(nn.Module):
    """A weight-normalised Linear layer that returns its weight: the logits would be too many."""

    def __init__(self, count: int, dim: int) -> None:
        super().__init__()
        self.weight_g = nn.Parameter(torch.ones(count, 1))
        self.weight_v = nn.Parameter(torch.empty(count, dim).uniform_(-(dim**-0.5), dim**-0.5))

    def forward(self) -> Tensor:
        return torch._weight_norm(self.weight_v, self.weight_g, 0)


class PrototypeHead(nn.Module):
    """From tokens to the fp32 unit vectors of a bottleneck, which meet `last_layer()`."""

    def __init__(self, width: int, hidden: int, bottleneck: int, prototypes: int) -> None:
        super().__init__()
        linear = nn.Linear(width, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, bottleneck)
        for layer in linear:
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(linear[0], nn.GELU(), linear[1], nn.GELU(), linear[2])
        vars(self.mlp)["varying_inputs"] = (0,)  # the number of masked patches
        self.last_layer = Prototypes(prototypes, bottleneck)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.normalize(self.mlp(tokens).float(), dim=-1)


class Output(NamedTuple):
    features: Tensor
    """The encoder's class tokens of the global views, `(rows, 2, width)`."""
    classes: Tensor
    """Bottleneck vectors of every view's class token, `(rows, views, dim)`."""
    patches: Tensor
    """Those of the masked patches, `(places, dim)`."""
    prototypes: tuple[Tensor, ...] = ()
    """The student's. ZeRO-3 has them whole only within its pass."""


class PrototypeNetwork(Network):
    """Its first two views are global ones, of one size, and any others local ones, of another."""

    backbone: VitBackbone

    def __init__(
        self, encoder: Encoder, dino_head: PrototypeHead, ibot_head: PrototypeHead | None
    ) -> None:
        super().__init__(encoder)
        self.backbone.recompute_cheap_activations()
        self.mask_token = nn.Parameter(torch.zeros(1, encoder.width))
        self.dino_head, self.ibot_head = dino_head, ibot_head
        self.is_teacher = False

    def prototypes(self) -> tuple[Tensor, Tensor]:
        """Return those of the class tokens and those of the patches, each `(count, dim)`."""
        shared = self.dino_head.last_layer()
        return shared, self.ibot_head.last_layer() if self.ibot_head else shared

    def forward(self, views: Sequence[Tensor], masks: Tensor, places: Tensor) -> Output:  # type: ignore[override]
        """`masks` is `(rows, 2, patches)`. `places` count through `(2, rows, patches)`."""
        masking = (
            None if self.is_teacher else (masks.transpose(0, 1).flatten(0, 1), self.mask_token)
        )
        crops = [self.normalised(torch.cat(list(some))) for some in (views[:2], views[2:]) if some]
        classes, patches = self.backbone.tokens(crops, places, masking)
        features = classes[: 2 * len(masks)]
        if self.ibot_head:
            # Two class tokens go along, since a head compiles anew for one row and for none.
            patches = self.ibot_head(torch.cat([classes[:2].detach(), patches]))[2:]
            classes = self.dino_head(classes)
        else:
            both = self.dino_head(torch.cat([classes, patches]))
            classes, patches = both.split([len(classes), len(patches)])
        features, classes = (
            t.unflatten(0, (-1, len(masks))).transpose(0, 1) for t in (features, classes)
        )
        return Output(features, classes, patches, () if self.is_teacher else self.prototypes())
