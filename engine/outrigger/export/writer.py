"""Writing an encoder or a fine-tuned model so that another library loads it, with no Outrigger."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from outrigger.checkpoint.verdicts import announce
from outrigger.export import onnx_format, timm_format, torchvision_format, transformers_format
from outrigger.export.model_card import model_card, shareable
from outrigger.export.raw_input import measured_format, preparing_code
from outrigger.export.task_model import TaskModel
from outrigger.models.architectures import (
    SWAV_WIDTHS,
    Call,
    any_size_arguments,
    resolve,
    set_norm_epsilon,
)
from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.encoders import REFUSALS, Encoder, agree, first_line, noise
from outrigger.models.pretrained import checkpoint_layouts
from outrigger.models.pretrained.loading import with_task_head
from outrigger.models.pretrained.sources import (
    EXPORT_CONFIG,
    EXPORT_HEAD,
    EXPORT_WEIGHTS,
    export_version,
    find_weights,
    read_config,
)
from outrigger.models.pretrained.state_dict_mapping import restore, trained_as
from outrigger.models.task_spec import TaskSpec
from outrigger_data.durable_files import NO_ROOM
from outrigger_data.errors import UserError
from outrigger_data.extras import require
from outrigger_data.paths import is_url, with_home

FORMATS = {
    "timm": timm_format,
    "torchvision": torchvision_format,
    "transformers": transformers_format,
}
CARD = "README.md"
FILE_SUFFIXES = {".pth": "torchvision", ".pt": "torchvision", ".onnx": "onnx"}
OWN_FILES = {
    EXPORT_CONFIG,
    EXPORT_HEAD,
    CARD,
    *EXPORT_WEIGHTS.values(),
    transformers_format.PROCESSOR,
    onnx_format.FILE,
    f"{onnx_format.FILE}.data",
}
CROP_PCT = 0.875
SCRATCH = ".outrigger-export-"

# The same networks, with the same keys, in both libraries.
IN_BOTH = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d"),
    *("wide_resnet50_2", "wide_resnet101_2"),
)


def export(
    model: str | Path,
    out: str | Path,
    *,
    format: str | None = None,
    feature_maps: bool = False,
    teacher: bool | None = None,
    arch: str | None = None,
    output_stride: int | None = None,
    cropsize: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write MODEL as the folder `out`; for torchvision and ONNX, `out` may be a file.

    The export appears only once the library has loaded it and given the model's outputs.
    """
    out = with_home(out)
    local = str(model).removeprefix("local-dir:")
    source = None if is_url(local) else with_home(local)
    by_suffix = None if out.is_dir() else FILE_SUFFIXES.get(out.suffix)
    format = format or by_suffix or "timm"
    single_file = format == by_suffix
    if by_suffix == "torchvision" and not single_file:
        raise UserError(
            f"a {format} export is a folder; drop {out.suffix}, or use --format torchvision"
        )
    if feature_maps and format != "onnx":
        raise UserError("--feature-maps is for ONNX; the other formats' libraries give them anyway")
    if format in ("transformers", "onnx"):
        require(format, f"--format {format}")
    check_destination(out, source, overwrite)

    weights = find_weights(str(model))
    how: dict[str, Any] = {"output_stride": output_stride, "cropsize": cropsize, "teacher": teacher}
    stored = trained_as(weights, arch, mean, std)
    encoder = restore(weights, stored, arch=arch, any_size=format == "onnx", **how)
    call = library_call(encoder, format)
    task = None if single_file and format == "torchvision" else weights.task
    if task and feature_maps:
        raise UserError(f"{weights.name} is fine-tuned, and outputs logits; drop --feature-maps")
    whole = TaskModel(with_task_head(encoder, weights)) if task else None
    provenance = {"source": weights.kind, "teacher": encoder.is_teacher}
    provenance |= shareable(weights.provenance)
    if verdict := weights.provenance.get("verdict"):
        announce(verdict)
    config = describe(encoder, call, format, provenance, task)
    del weights

    target = out.resolve()
    with _scratch_folder(out) as folder:
        try:
            if format == "onnx":
                name = target.name if single_file else onnx_format.FILE
                code = _write_onnx(encoder, whole, config, folder / name, feature_maps)
            else:
                name, code = EXPORT_WEIGHTS[format], _write(encoder, whole, call, config, folder)
        except REFUSALS as error:
            if _system_error(error):
                raise
            raise UserError(
                f"{format} cannot hold this encoder ({first_line(error)}), so nothing was written; "
                "try another --format"
            ) from error
        card = model_card(encoder, format, provenance, code, task, "label_names" in config)
        (folder / CARD).write_text(card, encoding="utf-8")
        check_destination(out, source, overwrite)  # loading may have taken minutes
        if single_file:
            with suppress(FileNotFoundError):  # a large ONNX model's weights
                (folder / f"{name}.data").replace(f"{target}.data")
            (folder / name).replace(target)
        elif target.is_dir():
            names = {file.name for file in folder.iterdir()}
            for name in sorted(names, key=EXPORT_CONFIG.__eq__):
                (folder / name).replace(target / name)
            for name in OWN_FILES - names:
                (target / name).unlink(missing_ok=True)
        else:
            folder.replace(target)
    return out


@contextmanager
def _scratch_folder(out: Path) -> Iterator[Path]:
    """Give a new folder on `out`'s disk. If a write fails, name `out` and the cause."""
    target = out.resolve()
    # A folder that exists stays: it may be a mount point, or somebody's working directory.
    home = target if target.is_dir() else target.parent
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home, prefix=SCRATCH) as scratch:
            (folder := Path(scratch) / "new").mkdir()  # `scratch` itself is private to this user
            yield folder
    except Exception as error:
        if not (number := _system_error(error)):
            raise
        advice = "make room there, or choose" if number in NO_ROOM else "choose"
        raise UserError(
            f"cannot write {out}: {os.strerror(number)}; {advice} another place"
        ) from error


def _system_error(error: BaseException | None) -> int | None:
    """Return the errno behind `error`. PyTorch and safetensors raise errors of their own."""
    if isinstance(error, OSError):
        return error.errno
    if found := re.search(r"\(os error (\d+)\)", str(error)):
        return int(found[1])
    return _system_error(error.__context__) if isinstance(error, RuntimeError) else None


@torch.no_grad()
def _write(
    encoder: Encoder, whole: TaskModel | None, call: Call, config: dict[str, Any], folder: Path
) -> list[str]:
    """Write and check the files, and return the lines of Python that load them."""
    writer = FORMATS[config["outrigger"]["format"]]
    written, outputs = encoder.module, "features"
    if whole and "label_names" in config:
        written, outputs = whole, "logits"
        classifier = timm_format.classifier_tensors(encoder, call, whole.head)
        config["outrigger"]["classifier"] = list(classifier)
        timm_format.write(encoder, config, folder, classifier)
    else:
        writer.write(encoder, config, folder)
        if whole:
            head = {key: value.contiguous() for key, value in whole.head_tensors().items()}
            (folder / EXPORT_HEAD).write_bytes(save(head))
    expected = written(pixels := noise(encoder.spec.channels, encoder.spec.cropsize))
    encoder.module.to("meta")  # so that memory holds one copy of the weights at a time
    reloaded, code = writer.load(folder, call)
    if not agree(expected, reloaded.eval()(pixels)):
        if writer is timm_format:
            code += _with_own_epsilon(reloaded, encoder.spec)
        if not agree(expected, reloaded(pixels)):
            raise ValueError(f"its {call.name} gives other {outputs}")
    code.append("model.eval()")
    if format := measured_format(encoder.spec):
        code += preparing_code(encoder.spec, format, config["pretrained_cfg"]["crop_pct"])
        output = ".pooler_output" * (writer is transformers_format)
        code += ["", "", f"# {outputs} = model(prepare(values)){output}"]
    return code


def _with_own_epsilon(module: nn.Module, spec: EncoderSpec) -> list[str]:
    """timm's config cannot hold a transformers model's. Where that shows, the card sets it."""
    norms = {n: layer for n, layer in module.named_modules() if isinstance(layer, nn.LayerNorm)}
    before = {name: layer.eps for name, layer in norms.items()}
    set_norm_epsilon(module, spec)
    if not (changed := [name for name, layer in norms.items() if layer.eps != before[name]]):
        return []
    return [
        f"for name in {changed}:",
        f"    model.get_submodule(name).eps = {norms[changed[0]].eps}",
    ]


def _write_onnx(
    encoder: Encoder, whole: TaskModel | None, config: dict[str, Any], file: Path, maps: bool
) -> list[str]:
    any_size = onnx_format.write(encoder, whole, config, file, maps)
    (file.parent / EXPORT_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    names = onnx_format.output_names(maps, bool(whole))
    return onnx_format.code(file.name, names, any_size, measured_format(encoder.spec))


def check_destination(out: Path, model: Path | None, overwrite: bool) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        if model and out.resolve() == model.resolve():
            raise UserError(f"{out} is the model being exported; choose another place")
        kind = FILE_SUFFIXES.get(out.suffix)
        replaceable = kind == "onnx" or (kind is not None and is_bare_state_dict(out))
    else:
        names = {e.name for e in out.iterdir() if not e.name.startswith((SCRATCH, "lost+found"))}
        if not names:
            return
        replaceable = names <= OWN_FILES and "outrigger" in read_config(out)
    if not replaceable:
        raise UserError(f"{out} exists and holds more than an export; choose another place")
    if not overwrite:
        raise UserError(f"{out} exists; choose another place, or add --overwrite")


def is_bare_state_dict(file: Path) -> bool:
    """Whether `file` holds one model's tensors, with no training state or method's heads."""
    try:
        stored = torch.load(file, "meta", weights_only=True)
        only_tensors = all(isinstance(value, torch.Tensor) for value in stored.values())
        return (
            only_tensors
            and checkpoint_layouts.split(stored, file.name)[0] is checkpoint_layouts.PLAIN
        )
    except Exception:  # another program's file can raise nearly anything
        return False


def library_call(encoder: Encoder, format: str) -> Call:
    """Return the call that builds this encoder in the library `format`."""
    spec = encoder.spec
    if spec.arch in SWAV_WIDTHS:
        raise UserError(
            f"neither timm nor torchvision can build SwAV's {spec.arch}; pass its checkpoint to "
            "other commands as it is"
        )
    call = resolve(spec)
    name = call.name.partition(".")[0]
    if format == "onnx" or call.library == format == "transformers":
        return call
    format = "timm" if format == "transformers" else format  # which it wraps
    if call.library != format:
        if name not in IN_BOTH:
            raise UserError(f"{spec.arch} is {call.library}'s model; use --format {call.library}")
        if name in checkpoint_layouts.BASIC_RESNETS.values() and spec.output_stride in (8, 16):
            raise UserError(
                f"torchvision cannot dilate {name} to output stride {spec.output_stride}; use "
                "--format timm with a folder as OUT, or --output-stride 32 for the same weights "
                "without dilation"
            )
        call = resolve(replace(spec, arch=name if format == "timm" else f"torchvision:{name}"))
    # How the first weights were drawn is of no use to a model that loads its own.
    arguments = {k: v for k, v in call.arguments.items() if not k.startswith("zero_init")}
    return Call(call.library, name, arguments | any_size_arguments(spec))


def input_config(spec: EncoderSpec, task: TaskSpec | None = None) -> dict[str, Any]:
    """Return how to prepare an image, in the words of timm's `pretrained_cfg`."""
    is_whole = task and task.kind == "segmentation"
    width = task.head.get("cropwidth") if task else None
    return {
        "input_size": [spec.channels, spec.cropsize, width or spec.cropsize],
        "interpolation": "bilinear",
        "crop_pct": 1.0 if is_whole else CROP_PCT,
        "crop_mode": "squash" if is_whole else "center",
        "mean": spec.mean,
        "std": spec.std,
        "num_classes": 0,
    }


def describe(
    encoder: Encoder, call: Call, format: str, provenance: dict[str, Any], task: TaskSpec | None
) -> dict[str, Any]:
    """Return `config.json`: timm's fields, and ours under `outrigger`.

    It has `label_names` if the library's model has the head.
    """
    has_head = task and (format == "onnx" or (format, task.kind) == ("timm", "classification"))
    spec, inputs = encoder.spec, input_config(encoder.spec, task if has_head else None)
    usual = getattr(encoder.module, "pretrained_cfg", {"first_conv": "conv1", "classifier": "fc"})
    if call.library == "timm":
        kept = ("fixed_input_size", "first_conv", "classifier")
        inputs |= {key: usual[key] for key in kept if key in usual}
    names = task.classes if task and has_head else []
    return {
        "architecture": call.name,
        "num_classes": len(names),
        **({"label_names": names} if names else {}),
        "num_features": encoder.width,
        "model_args": call.arguments,
        "pretrained_cfg": inputs | {"num_classes": len(names)},
        "outrigger": {
            "version": export_version(spec, format, task),
            "format": format,
            "encoder": spec.to_dict(),
            **({"task": task.to_dict()} if task else {}),
            "provenance": provenance,
        },
    }
