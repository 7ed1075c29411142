"""A module's present weights as a minimal export, which every command can load."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from outrigger.export.task_model import TaskModel
from outrigger.models.encoders import Encoder
from outrigger.models.pretrained.sources import EXPORT_CONFIG, EXPORT_WEIGHTS, export_version
from outrigger.models.task_spec import TaskSpec


def snapshot_config(encoder: Encoder, task: TaskSpec | None) -> dict[str, Any]:
    """The run's recipe and verdict are left out, since the weights may change from here on."""
    provenance = {"source": "a module in Python", "teacher": encoder.is_teacher}
    version = export_version(encoder.spec, "timm", task)
    ours = {"version": version, "format": "timm", "encoder": encoder.spec.to_dict()}
    ours |= {"task": task.to_dict()} if task else {}
    return {"architecture": encoder.spec.arch, "outrigger": ours | {"provenance": provenance}}


def write_snapshot(module: torch.nn.Module, config: dict[str, Any], folder: Path) -> None:
    """The module may be on any device, and in any precision."""
    if isinstance(module, TaskModel):
        own = module.encoder.state_dict() | module.head_tensors()
    else:
        own = module.state_dict()
    tensors = {
        name: tensor.to("cpu", copy=True).contiguous()  # safetensors refuses shared memory
        for name, tensor in own.items()
    }
    save_file(tensors, folder / EXPORT_WEIGHTS["timm"])
    (folder / EXPORT_CONFIG).write_text(json.dumps(config))
