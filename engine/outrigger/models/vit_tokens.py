"""A ViT's class and patch tokens, with a mask token in place of chosen patches."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from outrigger.models.architectures import create, resolve
from outrigger.models.cheap_activations import mark_cheap_layers, not_keeping_cheap_outputs
from outrigger.models.encoder_spec import EncoderSpec


def patch_size(arch: str, model_args: dict[str, Any] | None = None) -> int | None:
    """Return the pixels from one patch to the next, or None if `arch` is not a ViT of timm's."""
    from timm.models import Eva, VisionTransformer

    spec = EncoderSpec(arch, 224, model_args=model_args or {})
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        module: Any = create(resolve(spec), spec)
    return module.patch_embed.feat_ratio() if isinstance(module, VisionTransformer | Eva) else None


def offer_tokens(vit: Any) -> None:
    """Let `tokens` work on `vit`. Its keys and its usual output stay as they are.

    The tokens come from the module's own call, since only that makes ZeRO-3 gather its positions.
    """
    vit.forward = partial(_forward, vit)
    vit.patch_embed.masking = None
    vit.patch_embed.register_forward_hook(_mask_patches)
    mark_cheap_layers(vit.blocks)


def tokens(
    vit: Any, pixels: Tensor, masking: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Return class tokens, `(batch, width)`, and all tokens, both after the last norm.

    `masking` is masks, `(batch, patches)`, and the token for the patches that they mark.
    """
    vit.patch_embed.masking = masking
    try:
        return vit(pixels, as_tokens=True)
    finally:
        vit.patch_embed.masking = None


def patches_at(vit: Any, all_tokens: Tensor, places: Tensor) -> Tensor:
    """Return `(places, width)`. A place counts through the patches of one image after another."""
    prefix = vit.num_prefix_tokens
    images = places // (all_tokens.shape[1] - prefix)
    return all_tokens.flatten(0, 1).index_select(0, places + prefix * (images + 1))


def _forward(vit: Any, pixels: Tensor, as_tokens: bool = False) -> Any:
    recomputes_anyway = vit.grad_checkpointing or torch.compiler.is_compiling()
    with nullcontext() if recomputes_anyway else not_keeping_cheap_outputs():
        features = vit.forward_features(pixels)
    if not as_tokens:
        return vit.forward_head(features)
    normed = vit.fc_norm(features)  # a ViT has either this or `norm`
    has_class_token = vit.cls_token is not None and vit.attn_pool is None
    return normed[:, 0].clone() if has_class_token else vit.forward_head(features), normed


def _mask_patches(embedding: nn.Module, _: Any, patches: Tensor) -> Tensor:
    masking: Any = embedding.masking
    if masking is None:
        return patches
    masks, token = masking
    return torch.where(masks.view(*patches.shape[:-1], 1), token, patches)
