"""An export that `timm.create_model` loads from its folder."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from outrigger.models.architectures import Call
from outrigger.models.encoders import Encoder
from outrigger.models.pretrained.sources import EXPORT_CONFIG, EXPORT_WEIGHTS
from outrigger.models.pretrained.weight_files import OWN_KEY


def write(encoder: Encoder, config: dict[str, Any], folder: Path) -> None:
    (folder / EXPORT_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    tensors, file = encoder.module.state_dict(), folder / EXPORT_WEIGHTS["timm"]
    # safetensors refuses the tensors that a few models have under two names.
    owners = {tensor.untyped_storage().data_ptr(): key for key, tensor in tensors.items()}
    own = set(owners.values())
    apart = {
        key: t.contiguous() if key in own else t.contiguous().clone() for key, t in tensors.items()
    }
    metadata = {"format": "pt", OWN_KEY: json.dumps(config["outrigger"])}
    safetensors.torch.save_file(apart, file, metadata)
    file.chmod((folder / EXPORT_CONFIG).stat().st_mode)  # it makes the file private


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
