"""The ViTs of DINO, DINOv2 and DINOv3 as their authors' code saves them."""

import math
import re

import torch

from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.pretrained.weight_files import Tensors

MARKER = r"(dino_)?head\.last_layer\.(weight_v|parametrizations)|dino_head\.last_layer\.weight$"
SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1536: "giant"}
RENAMES = {
    r"^backbone\.": "encoder.",
    r"^head\.": "dino_head.",
    r"parametrizations\.weight\.original0": "weight_g",
    r"parametrizations\.weight\.original1": "weight_v",
    r"^encoder\.blocks\.\d+\.(?=\d)": "encoder.blocks.",  # the chunks that FSDP wraps
}
DINOV3_SIZES = SIZES | {1280: "huge", 4096: "7b"}
DINOV3_RENAMES = {
    "^storage_tokens": "reg_token",
    r"ls(\d)\.gamma": r"gamma_\1",
    r"mlp\.w1\.": "mlp.fc1_g.",
    r"mlp\.w2\.": "mlp.fc1_x.",
}
ROPE_BASE = 100


def our_key(key: str, renames: dict[str, str] = RENAMES) -> str:
    for pattern, replacement in renames.items():
        key = re.sub(pattern, replacement, key)
    return key


def with_weight_norm(network: Tensors) -> Tensors:
    """DINOv3's prototypes are a plain matrix, and ours a direction and a length."""
    network = dict(network)
    for key in network.keys() & {"dino_head.last_layer.weight", "ibot_head.last_layer.weight"}:
        network[f"{key}_v"] = (weight := network.pop(key))
        network[f"{key}_g"] = weight.float().norm(dim=1, keepdim=True)
    return network


def for_timm(theirs: Tensors, ours: Tensors) -> Tensors:
    """Return an encoder's tensors in timm's form, where the model with `ours` has that form."""
    theirs = {key: t for key, t in theirs.items() if key in ours or key != "mask_token"}
    if "rope_embed.periods" in theirs.keys() - ours.keys():
        theirs = _dinov3_for_timm(theirs, ours)
    if {"register_tokens", "cls_token", "pos_embed"} <= theirs.keys() and "reg_token" in ours:
        # With registers, timm's positions are those of the patches alone.
        theirs["reg_token"] = theirs.pop("register_tokens")
        theirs["cls_token"] = theirs["cls_token"] + theirs["pos_embed"][:, :1]
        theirs["pos_embed"] = theirs["pos_embed"][:, 1:]
    return {
        key
        if key in ours
        else key.replace("mlp.w12.", "mlp.fc1.").replace("mlp.w3.", "mlp.fc2."): t
        for key, t in theirs.items()
    }


def _dinov3_for_timm(theirs: Tensors, ours: Tensors) -> Tensors:
    """What would change the features, but has no place in timm's model, stays to be refused."""
    theirs = {
        our_key(key, DINOV3_RENAMES): tensor
        for key, tensor in theirs.items()
        if not key.startswith("local_cls_norm.")  # for local crops in training alone
    }
    periods = theirs["rope_embed.periods"].float()
    usual = ROPE_BASE ** (torch.arange(len(periods), device=periods.device) / len(periods))
    if periods.is_meta or torch.allclose(periods, usual, rtol=1e-2):  # they are stored in bf16
        del theirs["rope_embed.periods"]
    for key in [key for key in theirs if key.endswith("attn.qkv.bias")]:
        biases = theirs.pop(key) * theirs.pop(f"{key}_mask", 1)
        for letter, bias in zip("qkv", biases.chunk(3), strict=True):
            name = key.replace("qkv.bias", f"{letter}_bias")
            if name in ours or (not bias.is_meta and bias.any()):
                theirs[name] = bias
    return theirs


def _dinov3_spec(encoder: Tensors, width: int) -> EncoderSpec | None:
    import timm

    has_bias = "blocks.0.attn.qkv.bias" in encoder
    plus = "_plus" * (has_bias and "blocks.0.mlp.w1.weight" in encoder)
    name = f"vit_{DINOV3_SIZES.get(width)}{plus}_patch16_dinov3{'_qkvb' * has_bias}"
    return EncoderSpec(name, 256) if timm.is_model(name) else None


def guess_spec(encoder: Tensors, has_dino_head: bool) -> EncoderSpec | None:
    import timm

    patches, positions = encoder.get("patch_embed.proj.weight"), encoder.get("pos_embed")
    if patches is not None and "rope_embed.periods" in encoder:
        return _dinov3_spec(encoder, len(patches))
    if patches is None or positions is None or positions.ndim != 3 or len(patches) not in SIZES:
        return None
    patch = patches.shape[-1]
    family, cropsize = (
        f"vit_{SIZES[len(patches)]}_patch{patch}",
        patch * math.isqrt(positions.shape[1]),
    )
    if {"mask_token", "blocks.0.ls1.gamma"} <= encoder.keys():
        registers = encoder.get("register_tokens")
        infix = "" if registers is None else f"_reg{registers.shape[1]}"
        infix += "_swiglu" * ("blocks.0.mlp.w12.weight" in encoder and "giant" not in family)
        return EncoderSpec(f"{family}{infix}_dinov2", cropsize)
    if has_dino_head and timm.is_model(name := f"{family}_224"):
        return EncoderSpec(name, cropsize)
    return None
