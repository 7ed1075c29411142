"""Models in the transformers library's format, from a folder or the hub.

Where timm can build the network, the weights move into that: all methods and exports then work.
"""

import json
from contextlib import ExitStack, suppress
from typing import Any

import torch

from outrigger.models.architectures import shapes_only
from outrigger.models.encoder_spec import IMAGENET_MEAN, IMAGENET_STD, EncoderSpec
from outrigger.models.encoders import REFUSALS, encoder_from_spec, first_line, same_features
from outrigger.models.pretrained.timm_twins import timm_twin
from outrigger.models.pretrained.weight_files import Tensors
from outrigger.models.pretrained.weight_pairing import copy_weights
from outrigger.models.transformers_encoder import (
    PREFIX,
    TransformersEncoder,
    quiet_transformers,
    without_pooler,
)
from outrigger_data.errors import UserError, some

_NOT_THE_NETWORK = (
    "id2label",
    "label2id",
    "architectures",
    "transformers_version",
    "outrigger",
    "dtype",
    "torch_dtype",
    "out_features",
    "out_indices",
    "stage_names",
)


def network_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a `config.json` that an export needs, to be of the same class."""
    kept = {k: v for k, v in config.items() if k not in _NOT_THE_NETWORK and k[0] != "_"}
    return json.loads(json.dumps(kept))


def read_transformers(place: str, name: str, revision: str | None) -> tuple[EncoderSpec, Tensors]:
    """`place` is a folder or a repository. Of an image and text model, this is the image tower."""
    how = {"revision": revision, "trust_remote_code": False}
    with ExitStack() as stack:
        with torch.device("cpu"):  # its modules make tensors as they are imported
            transformers = stack.enter_context(quiet_transformers(name))
            config = transformers.AutoConfig.from_pretrained(place, **how)
            config = getattr(config, "vision_config", config)
            spec = _spec(config, _inputs(transformers, place, how, config), name)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if shapes_only():
            return spec, encoder_from_spec(spec).module.state_dict()
        model, report = transformers.AutoModel.from_pretrained(
            place,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            **how,
            **without_pooler(config),
        )
        if missing := sorted(key for key in report["missing_keys"] if "mask_token" not in key):
            raise UserError(f"{name} lacks the weights {some(missing)}; fetch it again")
        theirs = ours = TransformersEncoder(model).eval()
        try:
            if spec.transformers:
                ours = encoder_from_spec(spec).module.eval()  # type: ignore[assignment]
                copy_weights(theirs, ours, spec)
            if not same_features(theirs, ours, spec):
                raise ValueError("it gives other features when it is run again")
        except (*REFUSALS, AttributeError) as error:
            raise UserError(
                f"{name} ({config.model_type}) cannot serve as an image encoder "
                f"({first_line(error)}); look for timm's copy of it"
            ) from error
        return spec, ours.state_dict()


def _inputs(transformers: Any, place: str, how: dict[str, Any], config: Any) -> dict[str, Any]:
    """Return the image processor's settings, or without one those of the model's family."""
    with suppress(OSError, ValueError):
        return transformers.AutoImageProcessor.from_pretrained(place, **how).to_dict()
    if config.model_type in ("vit", "siglip_vision_model"):
        return {"image_mean": 0.5, "image_std": 0.5}
    if config.model_type == "clip_vision_model":
        return transformers.CLIPImageProcessor().to_dict()
    return {}


def _spec(config: Any, inputs: dict[str, Any], name: str) -> EncoderSpec:
    stored = network_config(config.to_dict())
    if not (channels := stored.get("num_channels")):
        raise UserError(f"{name} ({config.model_type}) is not an encoder of images")
    mean, std = inputs.get("image_mean") or IMAGENET_MEAN, inputs.get("image_std") or IMAGENET_STD
    if not inputs.get("do_normalize", True):
        mean, std = 0.0, 1.0
    top = 255 * inputs.get("rescale_factor", 1 / 255) if inputs.get("do_rescale", True) else 255
    top = round(top, 6)  # what white is, when it is normalised
    mean, std = (
        tuple(x / top for x in (one if isinstance(one, list | tuple) else [one]))
        for one in (mean, std)
    )
    size = stored.get("image_size") or (inputs.get("size") or {}).get("shortest_edge") or 224
    twin = timm_twin(stored) if isinstance(size, int) else None
    size = size if isinstance(size, int) else size[0]
    if twin is None:
        spec = EncoderSpec(PREFIX + config.model_type, size, mean, std, model_args=stored)
    else:
        spec = EncoderSpec(twin[0], size, mean, std, model_args=twin[1], transformers=stored)
    return spec.with_channels(channels)
