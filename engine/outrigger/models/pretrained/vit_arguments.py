"""How to build a ViT so that it keeps its weights' whole position table, and pools as they do."""

import math
from dataclasses import replace
from typing import Any

from outrigger.models.architectures import RESAMPLED, if_accepted, outline
from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.encoders import REFUSALS
from outrigger.models.pretrained.checkpoint_layouts import backbone_of, part
from outrigger.models.pretrained.sources import Weights
from outrigger.models.vit import VitBackbone, class_token_arguments, is_vit

TABLE_ARGUMENTS = ("img_size", *RESAMPLED)
POOLING_ARGUMENTS = ("global_pool", "fc_norm", "use_fc_norm")


def with_vit_arguments(spec: EncoderSpec, weights: Weights) -> EncoderSpec:
    """Return `spec` as it is, unless it is one of timm's ViTs."""
    tensors = backbone_of(part(weights.student, "encoder."))
    if not tensors.keys() & {"pos_embed", "cls_token"}:
        return spec
    try:
        vit = outline(spec)
    except REFUSALS:  # building the encoder says why
        return spec
    if not (is_vit(vit) and type(vit).__module__.startswith("timm.")):
        return spec
    arguments: dict[str, Any] = {}
    if vit.pos_embed is not None and (table := tensors.get("pos_embed")) is not None:
        arguments |= _whole_table(vit, table.shape[1] if table.ndim == 3 else 0)
    if not weights.provenance:  # our own runs and exports have recorded it
        arguments |= _pooling(vit, spec.arch, weights, "fc_norm.weight" in tensors)
    return replace(spec, model_args=spec.model_args | if_accepted(spec, arguments))


def _whole_table(vit: Any, positions: int) -> dict[str, Any]:
    """timm then resamples the table in each forward pass, with antialiasing."""
    side = math.isqrt(positions)
    if not side or positions - side**2 > vit.num_prefix_tokens:
        return {}
    return {"img_size": side * VitBackbone(vit).patch_size, **RESAMPLED}


def _pooling(vit: Any, arch: str, weights: Weights, has_fc_norm: bool) -> dict[str, Any]:
    to_class_token = class_token_arguments(vit)
    if to_class_token and "dinov3" in arch and not weights.has_classifier:
        return to_class_token  # which its authors trained and use; timm's default is the average
    if to_class_token:  # stated, so that no method takes up a class token that was never trained
        return {"global_pool": vit.global_pool}
    if has_fc_norm and vit.global_pool == "token" and not vit.fc_norm.state_dict():
        return {"global_pool": "avg"}  # as MAE's authors fine-tune
    return {}
