"""The README of an export: how to load it, and how it was trained."""

import json
from typing import Any

import yaml

from outrigger.models.architectures import Call
from outrigger.models.encoders import Encoder
from outrigger.models.weight_files import without_secrets

# An export is made to be passed on, and these name the user's disks or hold shell commands.
PRIVATE_SETTINGS = ("data", "val_data", "output_dir", "resume", "config", "ds_config")


def shareable(value: Any) -> Any:
    """Return a run's provenance without its locations, and without credentials in URLs."""
    if isinstance(value, dict):
        return {k: shareable(v) for k, v in value.items() if k not in PRIVATE_SETTINGS}
    if isinstance(value, list):
        return [shareable(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value


def model_card(
    encoder: Encoder, call: Call, provenance: dict[str, Any], classifier: str | None
) -> str:
    spec = encoder.spec
    if call.library == "timm":
        code = [
            "import timm",
            "",
            'model = timm.create_model("local-dir:THIS_FOLDER", pretrained=True)',
        ]
    else:
        arguments = "".join(f", {key}={value!r}" for key, value in call.arguments.items())
        code = [
            "import torch, torchvision",
            "",
            f"model = torchvision.models.get_model({json.dumps(call.name)}{arguments})",
            f'model.set_submodule("{classifier}", torch.nn.Identity())',
            'model.load_state_dict(torch.load("THIS_FOLDER/model.pth"))',
        ]
    source = provenance["source"] + (", moving teacher" if provenance["teacher"] else "")
    lines = [
        "---",
        f"library_name: {call.library}",
        "pipeline_tag: image-feature-extraction",
        "---",
        "",
        f"# {spec.arch}",
        "",
        "An image encoder without a classifier, exported by Outrigger.",
        "",
        "| | |",
        "|---|---|",
        f"| Source | {source} |",
        f"| Input | RGB in [0, 1], {spec.cropsize} × {spec.cropsize} px |",
        f"| Mean | {list(spec.mean)} |",
        f"| Standard deviation | {list(spec.std)} |",
        *([f"| Output stride | {spec.output_stride} |"] if spec.output_stride else []),
        f"| Output | {encoder.width} pooled features |",
        "",
        "```python",
        *code,
        "model.eval()",
        "```",
    ]
    if settings := provenance.get("settings"):
        recipe = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).rstrip()
        lines += ["", "## Recipe", "", "```yaml", recipe, "```"]
    return "\n".join(lines) + "\n"
