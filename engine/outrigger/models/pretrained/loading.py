"""Starting a run from existing weights, and loading any MODEL of the command line."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from outrigger.models.architectures import base_name
from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.encoders import Encoder
from outrigger.models.network import Network
from outrigger.models.pretrained.checkpoint_layouts import part
from outrigger.models.pretrained.sources import Weights, find_weights, timm_name
from outrigger.models.pretrained.state_dict_mapping import (
    check_same_network,
    differences,
    fill_encoder,
    filled,
    put,
    restore,
    trained_as,
)
from outrigger.models.pretrained.vit_arguments import with_vit_arguments
from outrigger.models.pretrained.weight_files import Tensors
from outrigger.models.transformers_encoder import PREFIX
from outrigger.models.unfilled_weights import shared_copy
from outrigger_data.errors import UserError


def load_model(
    source: str,
    *,
    arch: str | None = None,
    output_stride: int | None = None,
    cropsize: int | None = None,
    teacher: bool | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    any_size: bool = False,
) -> Encoder:
    """Return the encoder of a run, checkpoint, export, file, URL or timm name, in eval mode."""
    weights = find_weights(source)
    return restore(
        weights,
        trained_as(weights, arch, mean, std),
        arch=arch,
        output_stride=output_stride,
        cropsize=cropsize,
        teacher=teacher,
        any_size=any_size,
    )


def architecture_for(source: str, default: str, is_given: bool) -> tuple[str, dict[str, Any]]:
    """Return the architecture that `--pretrained` names, or `default` where that may be meant.

    Also return the arguments that build it as the weights have it.
    """
    with torch.device("meta"):
        weights = _starting_weights(source, default)
        spec = weights.spec
        if spec is None or (is_given and default.startswith("torchvision:")):
            spec = EncoderSpec(default, 224)
        elif base_name(spec.arch) == base_name(default):
            spec = replace(spec, arch=default)
        elif is_given or (weights.guessed and _fits(replace(spec, arch=default), weights)):
            spec = EncoderSpec(default, spec.cropsize)
        else:
            spec = replace(spec, arch=spec.arch.partition(".")[0])
        arguments = with_vit_arguments(spec, weights).model_args
    if spec.arch.startswith(PREFIX):
        return spec.arch, arguments
    # Dropout is the new run's to choose.
    return spec.arch, {k: v for k, v in arguments.items() if not re.search("drop.*_rate", k)}


def _fits(spec: EncoderSpec, weights: Weights) -> bool:
    try:
        filled(spec, weights.result, weights.name)
    except UserError:
        return False
    return True


def copy_student(student: Network, teacher: Network) -> None:
    """Start an EMA teacher from the student's tensors of the same names."""
    copied = student.state_dict()
    for key, tensor in teacher.state_dict(keep_vars=True).items():
        tensor.data = shared_copy(copied.get(key, tensor.data))


def load_pretrained(
    source: str,
    arch: str,
    student: Network,
    teacher: Network | None,
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> str:
    """Load `--pretrained` into a new student and its EMA teacher; return a line for the log.

    The source `timm` means timm's default weights for `arch`. The user's `mean` and `std` win
    over the source's.
    """
    weights = _starting_weights(source, arch)
    fill_encoder(student.encoder, arch, weights.result, weights.name)
    # A bare file has no normalisation of its own for the flags to replace.
    stored = trained_as(weights, arch, *((mean, std) if weights.layout else ()))
    check_same_network(student.spec, stored, weights)

    loaded, fresh = _load_heads(student, weights.result)
    notes = [f"left fresh: {', '.join(fresh)}"] if fresh else []
    if teacher is not None:
        copy_student(student, teacher)
        if weights.teacher and not weights.teacher_is_result:
            fill_encoder(teacher.encoder, arch, weights.teacher, f"the teacher in {weights.name}")
            _load_heads(
                teacher, {k: t for k, t in weights.teacher.items() if k.startswith(tuple(loaded))}
            )
            loaded.append("teacher")
        else:
            notes.append("the teacher is a copy of the student")

    if mean or std:
        for name, given, own in (("mean", mean, stored.mean), ("std", std, stored.std)):
            if not given:
                notes.append(f"inputs use its {name} {own}")
            elif tuple(given) != own:
                notes.append(f"--{name} {tuple(given)} replaces its {own}")
    elif (stored.mean, stored.std) != (student.spec.mean, student.spec.std):
        notes.append(f"inputs use its mean {stored.mean} and std {stored.std}")
    for network in filter(None, (student, teacher)):
        network.spec = replace(network.spec, transformers=stored.transformers)
        network.normalise_by(mean or stored.mean, std or stored.std)
    return "; ".join(
        [f"loaded {', '.join(['encoder', *loaded])} from {weights.name} ({weights.kind})", *notes]
    )


def _starting_weights(source: str, arch: str) -> Weights:
    try:
        with torch.random.fork_rng(devices=[]):  # timm initialises a model before it loads one
            return find_weights(timm_name(arch) if source == "timm" else source)
    except UserError as error:
        raise UserError(f"{error} (--pretrained none starts from random weights)") from error


def _load_heads(network: Network, source: Tensors) -> tuple[list[str], list[str]]:
    """Load all but the encoder, where it fits. Return what was loaded, and what was not and why."""
    loaded, fresh = list[str](), list[str]()
    for name, own in network.named_parameters(recurse=False):  # others keep these in the encoder
        found = source.get(name, source.get(f"encoder.{name}"))
        if found is not None and found.shape == own.shape and found.isfinite().all():
            own.data.copy_(found)
            loaded.append(name)
    for name, head in network.named_children():
        if name == "encoder" or not head.state_dict():
            continue
        if not (tensors := part(source, f"{name}.")):
            fresh.append(f"{name} (not in the source)")
        elif (fresh and name == "predictor") or differences(
            head, tensors
        ):  # it needs its projector
            fresh.append(f"{name} (does not fit)")
        else:
            put(head, tensors)
            loaded.append(name)
    return loaded, fresh
