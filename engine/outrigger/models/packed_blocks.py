"""Sequence packing for timm's ViT blocks: the tokens of all crops in one matrix.

Each norm, Linear and MLP is then called once a pass, and attention once for each size of crop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from timm import layers
from timm.models.eva import EvaAttention, EvaBlock
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from outrigger.models.cheap_activations import cheaply_concatenated
from outrigger.models.stochastic_depth import Drop, Shapes

_NORMS = nn.LayerNorm | nn.RMSNorm | layers.RmsNorm
_MLPS = layers.Mlp, layers.GluMlp, layers.SwiGLU


class Packing(NamedTuple):
    shapes: Shapes
    ropes: tuple[Tensor | None, ...]
    """The rotary position embedding of each size."""
    drops: tuple[Drop | None, ...] = (None, None)
    """For the attention and for the MLP."""
    reads_patches: bool = True
    """If not, `read` is the class tokens, and no other token's attention is computed."""


class _Packed(nn.Module):
    """Called without a `packing`, it is timm's block."""

    attn: Any
    norm1: Any
    norm2: Any
    mlp: Any
    attend: Callable[..., Tensor] | None = None
    """In place of PyTorch's attention."""
    varying_inputs = ("read",)

    def forward(
        self,
        x: Tensor,
        *more: Any,
        packing: Packing | None = None,
        read: Tensor | None = None,
        **named: Any,
    ) -> Tensor:
        """`x` is `(tokens, width)`. Given `read`, only those tokens are computed and returned."""
        if packing is None:
            return super().forward(x, *more, **named)
        if read is not None:
            return self._only(read, x, packing)
        first, second = packing.drops
        if first is None:
            x = x + self._projected(self._attended(x, packing))
        else:
            attended = self._attended(first.take(x), packing._replace(shapes=first.shapes))
            x = first.add(x, self._projected(attended))
        if second is None:
            return x + self._feed_forward(x)
        return second.add(x, self._feed_forward(second.take(x)))

    def _only(self, read: Tensor, x: Tensor, packing: Packing) -> Tensor:
        attended = self._attended(x, packing)
        attended = attended.index_select(0, read) if packing.reads_patches else attended

        def add(x: Tensor, branch: Tensor, drop: Drop | None) -> Tensor:
            return x + (branch if drop is None else (branch * drop.gain[read]).to(x.dtype))

        x = add(x.index_select(0, read), self._projected(attended), packing.drops[0])
        return add(x, self._feed_forward(x), packing.drops[1])

    def _attended(self, x: Tensor, packing: Packing) -> Tensor:
        attn, shapes, outputs = self.attn, packing.shapes, []
        attend = self.attend or F.scaled_dot_product_attention
        qkv = _queries_keys_values(attn, self.norm1(x))
        sizes = qkv.split([n * length for n, length in shapes]) if len(shapes) > 1 else [qkv]
        for own, shape, rope in zip(sizes, shapes, packing.ropes, strict=True):
            # Unbound before they are transposed, their gradients are stacked in this layout.
            q, k, v = (t.transpose(1, 2) for t in own.view(*shape, 3, attn.num_heads, -1).unbind(2))
            q, k = attn.q_norm(q), attn.k_norm(k)
            if rope is not None:
                q, k = (_rotated(attn, t, rope).type_as(v) for t in (q, k))
            q = q if packing.reads_patches else q[:, :, :1]
            output = attend(q, k, v, dropout_p=attn.attn_drop.p if attn.training else 0.0)
            outputs.append(output.transpose(1, 2).flatten(0, 1).flatten(1))
        return cheaply_concatenated(outputs)

    def _projected(self, attended: Tensor) -> Tensor:
        return self._layer_scale(1, self.attn.proj_drop(self.attn.proj(self.attn.norm(attended))))

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self._layer_scale(2, self.mlp(self.norm2(x)))

    def _layer_scale(self, number: int, branch: Tensor) -> Tensor:
        raise NotImplementedError


class PackedBlock(_Packed, Block):
    def _layer_scale(self, number: int, branch: Tensor) -> Tensor:
        return getattr(self, f"ls{number}")(branch)


class PackedEvaBlock(_Packed, EvaBlock):
    def _layer_scale(self, number: int, branch: Tensor) -> Tensor:
        gamma = getattr(self, f"gamma_{number}")
        return branch if gamma is None else gamma * branch


_PACKED = {Block: PackedBlock, EvaBlock: PackedEvaBlock}


def pack_blocks(blocks: list[nn.Module]) -> bool:
    """Let the blocks take packed tokens, if all of them can. Their tensors stay as they are."""
    if not (blocks and all(map(_can_pack, blocks))):
        return False
    for block in blocks:
        block.__class__ = _PACKED.get(type(block), type(block))
    return True


def _can_pack(block: Any) -> bool:
    """Whether all but the attention is known to treat each token by itself."""
    return isinstance(block, _Packed) or (
        type(block) in _PACKED
        and type(block.attn) in (layers.Attention, layers.AttentionRope, EvaAttention)
        and getattr(block.attn, "num_kv_groups", 1) == 1
        and getattr(block.attn, "gate", None) is None
        and type(block.mlp) in _MLPS
        and isinstance(block.norm1, _NORMS)
        and not any(map(is_customised, block.modules()))
    )


def is_customised(module: nn.Module, own_hooks: int = 0) -> bool:
    """Whether a plug-in has patched or hooked its call, which packing would bypass or change."""
    hooks = len(module._forward_pre_hooks) + len(module._forward_hooks)
    return "forward" in vars(module) or hooks > own_hooks


def _queries_keys_values(attn: Any, x: Tensor) -> Tensor:
    if attn.qkv is None:
        return torch.cat([attn.q_proj(x), attn.k_proj(x), attn.v_proj(x)], dim=1)
    if getattr(attn, "q_bias", None) is None:
        return attn.qkv(x)
    return F.linear(x, attn.qkv.weight, torch.cat([attn.q_bias, attn.k_bias, attn.v_bias]))


def _rotated(attn: Any, heads: Tensor, rope: Tensor) -> Tensor:
    prefix = attn.num_prefix_tokens
    patches = layers.apply_rot_embed_cat(heads[:, :, prefix:], rope, half=attn.rotate_half)
    return torch.cat([heads[:, :, :prefix], patches], dim=2)
