"""The README of an export: how to load it, and how it was trained."""

from pathlib import PurePath
from typing import Any

from outrigger.checkpoint.verdicts import in_words
from outrigger.models.encoders import Encoder
from outrigger.models.pretrained.sources import HUB_NAME
from outrigger.settings.definitions import Settings
from outrigger.settings.fields import declared
from outrigger.settings.yaml_files import as_yaml
from outrigger_data.images.scaling import Scaling
from outrigger_data.storage.redaction import without_url_paths

# What a resume may change says where and how a job ran, and is no part of the recipe, bar these.
RECIPE_TOO = {"pretrained", "batch_size", "grad_accum", "precision"}
LEFT_OUT = {n for n in Settings.model_fields if declared(Settings, n).may_change} - RECIPE_TOO
SOURCES = ("pretrained", "distill")


def shareable(value: Any, key: str = "") -> Any:
    """Return a run's provenance fit to be passed on: its recipe, without folders or URLs' paths."""
    if isinstance(value, dict):
        return {k: shareable(v, k) for k, v in value.items() if k not in LEFT_OUT}
    if isinstance(value, list):
        return [shareable(item) for item in value]
    if not isinstance(value, str):
        return value
    if key in SOURCES and (on_hub := HUB_NAME.fullmatch(value)):  # a local path is absolute
        return on_hub[1]
    if key in SOURCES and "://" not in value and not value.startswith("hf-hub:"):
        return PurePath(value.removeprefix("local-dir:")).name
    return without_url_paths(value)


def model_card(encoder: Encoder, format: str, provenance: dict[str, Any], code: list[str]) -> str:
    """`code` is the lines of Python that load the export."""
    spec = encoder.spec
    source = provenance["source"] + (", EMA teacher" if provenance["teacher"] else "")
    lines = [
        "---",
        f"library_name: {format}",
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
        *([f"| Verdict | {in_words(provenance['verdict'])} |"] if "verdict" in provenance else []),
        f"| Input | RGB in [0, 1], {spec.cropsize} × {spec.cropsize} px |",
        *([f"| Scaling to 8 bits | {Scaling.from_dict(spec.scaling)} |"] if spec.scaling else []),
        f"| Mean | {list(spec.mean)} |",
        f"| Standard deviation | {list(spec.std)} |",
        *([f"| Output stride | {spec.output_stride} |"] if spec.output_stride else []),
        f"| Output | {encoder.width} pooled features |",
        "",
        "```python",
        *code,
        "```",
    ]
    if spec.scaling:
        lines += [
            "",
            "Bands count from 1. Each band's range maps linearly to 0 and 1, and values beyond it "
            "are clipped. Nodata is 0. Complex values are first taken as `20 * log10(abs(value))`.",
        ]
    if settings := provenance.get("settings"):
        recipe = as_yaml(settings).rstrip()
        lines += ["", "## Recipe", "", "```yaml", recipe, "```"]
    return "\n".join(lines) + "\n"
