"""A module's present weights as a minimal export, which every command can load."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from outrigger.models.encoders import Encoder
from outrigger.models.pretrained.sources import EXPORT_CONFIG, EXPORT_WEIGHTS, export_version


def snapshot_config(encoder: Encoder) -> dict[str, Any]:
    """The run's recipe and verdict are left out, since the weights may change from here on."""
    provenance = {"source": "a module in Python", "teacher": encoder.is_teacher}
    version = export_version(encoder.spec, "timm")
    ours = {"version": version, "format": "timm", "encoder": encoder.spec.to_dict()}
    return {"architecture": encoder.spec.arch, "outrigger": ours | {"provenance": provenance}}


def write_snapshot(module: torch.nn.Module, config: dict[str, Any], folder: Path) -> None:
    """The module may be on any device, and in any precision."""
    tensors = {
        name: tensor.to("cpu", copy=True).contiguous()  # safetensors refuses shared memory
        for name, tensor in module.state_dict().items()
    }
    save_file(tensors, folder / EXPORT_WEIGHTS["timm"])
    (folder / EXPORT_CONFIG).write_text(json.dumps(config))
