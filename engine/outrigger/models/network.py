"""An encoder with its heads: from uint8 views to unit embeddings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from outrigger.models.architectures import set_norm_epsilon
from outrigger.models.backbone import Backbone
from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.encoders import Encoder
from outrigger.models.vit import VitBackbone, is_vit


class Network(nn.Module):
    """A student or a teacher. Its tensors are named `encoder.*`, `projector.*`, `predictor.*`.

    A subclass may add heads, and take and return what its method likes.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        encoder: Encoder,
        projector: nn.Module | None = None,
        predictor: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.encoder = encoder.module
        self.backbone = (VitBackbone if is_vit(self.encoder) else Backbone)(self.encoder)
        self.projector = nn.Identity() if projector is None else projector
        self.predictor = nn.Identity() if predictor is None else predictor
        self.spec = encoder.spec
        self.backward_order = encoder.backward_order
        self.compute_dtype = torch.float32
        self.per_view_norms: list[Any] | None = None
        """If set, views of one size share a pass, and these are told how many `views` it holds."""

    @property
    def spec(self) -> EncoderSpec:
        return self._spec

    @spec.setter
    def spec(self, spec: EncoderSpec) -> None:
        """Weights from elsewhere bring their own normalisation with them."""
        self._spec = spec
        set_norm_epsilon(self.encoder, spec)
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (spec.mean, spec.std))
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def normalise_by(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        """Change the normalisation of the inputs, here and in `spec`. None keeps a value."""
        given: dict[str, Any] = {k: tuple(v) for k, v in (("mean", mean), ("std", std)) if v}
        self.spec = replace(self.spec, **given)

    def blocks(self) -> list[nn.Module]:
        """Return the encoder's blocks and the heads: what is compiled, and what ZeRO-3 gathers."""
        heads = (head for head in self.children() if head is not self.encoder)
        stacks = [stack for head in heads for stack in _stacks(head)]
        return list(dict.fromkeys(self.backbone.blocks() + stacks))

    def forward(self, views: Sequence[Tensor]) -> Any:
        """Embed uint8 views, each `(batch, H, W, 3)`, as fp32 `(batch, views, dim)`.

        Each view has its own BatchNorm statistics, whether or not it has its own pass.
        """
        return torch.stack(self.each_view(self.embed, views), dim=1)

    def each_view(self, run: Callable[[Tensor], Tensor], views: Sequence[Tensor]) -> list[Tensor]:
        """Return `run` of each view. Neighbours of one size share a pass, where that is faster."""
        if self.per_view_norms is None:
            return [run(view) for view in views]
        outputs: list[Tensor] = []
        for _, group in groupby(views, key=lambda view: view.shape):
            alike = list(group)
            self._hold(len(alike))
            output = run(torch.cat(alike))
            if output.requires_grad:  # activation checkpointing runs the layers again from here
                output.register_hook(partial(self._hold, len(alike)))
            outputs += output.chunk(len(alike))
        self._hold(1)
        return outputs

    def _hold(self, views: int, *_: object) -> None:
        for norm in self.per_view_norms or ():
            vars(norm)["views"] = views  # past nn.Module's slow __setattr__

    def embed(self, view: Tensor) -> Tensor:
        """Embed one uint8 view, `(batch, H, W, 3)`, as fp32 `(batch, dim)`."""
        return self.through_heads(self.features(view))

    def through_heads(self, features: Tensor) -> Tensor:
        """From pooled features to fp32 unit vectors."""
        return F.normalize(self.predictor(self.projector(features)).float(), dim=1)

    def features(self, view: Tensor) -> Tensor:
        """The encoder's pooled `(batch, width)` output for one uint8 view, in its own precision."""
        return self.backbone.pooled([self.normalised(view)])

    def normalised(self, view: Tensor) -> Tensor:
        """From a uint8 view to the encoder's input, `(batch, 3, H, W)`."""
        # The permutation leaves the pixels channels-last, which convolutions run fastest on.
        pixels = torch.addcmul(self.shift, view.permute(0, 3, 1, 2), self.scale)
        return pixels.to(self.compute_dtype)


def _stacks(head: nn.Module) -> Iterator[nn.Module]:
    if isinstance(head, nn.Sequential):
        yield head
    else:
        for child in head.children():
            yield from _stacks(child)
