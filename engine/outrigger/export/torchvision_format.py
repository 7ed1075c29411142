"""An export that is a state dict of a torchvision model without its classifier."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from outrigger.models.architectures import Call, classifier_name
from outrigger.models.encoders import Encoder
from outrigger.models.pretrained.sources import EXPORT_CONFIG, EXPORT_WEIGHTS, read_config
from outrigger.models.pretrained.weight_files import OWN_KEY
from outrigger.models.stems import RGB, stems, with_input_channels


def write(encoder: Encoder, config: dict[str, Any], folder: Path) -> None:
    (folder / EXPORT_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    tensors, file = encoder.module.state_dict(), folder / EXPORT_WEIGHTS["torchvision"]
    # PyTorch saves a state dict's metadata with it, and a strict load sees no such key.
    vars(tensors)["_metadata"][OWN_KEY] = json.dumps(config["outrigger"])
    with file.open("wb") as stream:  # given a path, it would not say why a write failed
        torch.save(tensors, stream)


def load(folder: Path, call: Call) -> tuple[nn.Module, list[str]]:
    """Load the export as a user would. Also return the lines of Python that do so."""
    import torchvision

    weights = folder / EXPORT_WEIGHTS["torchvision"]
    channels = read_config(folder)["pretrained_cfg"]["input_size"][0]
    module = torchvision.models.get_model(call.name, **call.arguments)
    widened = stems(with_input_channels(module, channels)) if channels != RGB else {}
    classifier = classifier_name(module)
    module.set_submodule(classifier, nn.Identity())
    module.load_state_dict(torch.load(weights))
    arguments = "".join(f", {key}={value!r}" for key, value in call.arguments.items())
    return module, [
        "import torch, torchvision",
        "",
        f"model = torchvision.models.get_model({json.dumps(call.name)}{arguments})",
        *[f'model.set_submodule("{name}", torch.nn.{stem})' for name, stem in widened.items()],
        f'model.set_submodule("{classifier}", torch.nn.Identity())',
        f'model.load_state_dict(torch.load("THIS_FOLDER/{weights.name}"))',
    ]
