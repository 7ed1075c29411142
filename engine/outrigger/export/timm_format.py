"""An export that `timm.create_model` loads from its folder."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from outrigger.models.architectures import Call
from outrigger.models.encoders import Encoder
from outrigger.models.pretrained.sources import EXPORT_CONFIG, EXPORT_WEIGHTS
from outrigger.models.pretrained.weight_files import OWN_KEY, Tensors


def write(
    encoder: Encoder, config: dict[str, Any], folder: Path, classifier: Tensors | None = None
) -> None:
    (folder / EXPORT_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    tensors = encoder.module.state_dict() | (classifier or {})
    file = folder / EXPORT_WEIGHTS["timm"]
    # safetensors refuses the tensors that a few models have under two names.
    owners = {tensor.untyped_storage().data_ptr(): key for key, tensor in tensors.items()}
    own = set(owners.values())
    apart = {
        key: t.contiguous() if key in own else t.contiguous().clone() for key, t in tensors.items()
    }
    metadata = {"format": "pt", OWN_KEY: json.dumps(config["outrigger"])}
    safetensors.torch.save_file(apart, file, metadata)
    file.chmod((folder / EXPORT_CONFIG).stat().st_mode)  # it makes the file private


def classifier_tensors(encoder: Encoder, call: Call, head: nn.Module) -> Tensors:
    """Return a linear head under timm's keys. A distilled model has it twice, and averages."""
    import timm

    own, present = head.state_dict(), encoder.module.state_dict()
    with torch.device("meta"):
        whole = timm.create_model(call.name, **call.arguments | {"num_classes": len(own["bias"])})
    missing = {key: like for key, like in whole.state_dict().items() if key not in present}
    if {key.rpartition(".")[2] for key in missing} != own.keys():
        raise ValueError(f"its {call.name} has another classifier than a linear layer")
    return {key: own[key.rpartition(".")[2]].view_as(like) for key, like in missing.items()}


def load(folder: Path, call: Call) -> tuple[nn.Module, list[str]]:
    """Load the export as a user would. Also return the lines of Python that do so."""
    import timm

    module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    is_dilated = "output_stride" in call.arguments
    return module, [
        "import timm",
        "",
        'model = timm.create_model("local-dir:THIS_FOLDER", pretrained=True)',
        *["# For the same weights without dilation, add output_stride=32."] * is_dilated,
    ]
