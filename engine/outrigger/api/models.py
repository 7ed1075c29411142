"""`outrigger.load` and `outrigger.export`, and the options that choose a model."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from outrigger.api.python_functions import takes
from outrigger.checkpoint.best import best_checkpoint
from outrigger.settings import value_types
from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.pixels import PixelSettings
from outrigger.settings.value_types import AnyPath, CropSize, FromDigits, Name
from outrigger_data.errors import UserError
from outrigger_data.storage.redaction import without_secrets

_ORIGIN = "outrigger_config"
"""The attribute in which a loaded module has what an export's config says of it."""


def _name_or_module(model: Any) -> Any:
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model)
    if _ORIGIN not in getattr(model, "__dict__", ()):
        raise UserError(
            f"model is a {type(model).__name__}; give a path, a timm or hub name, or the module "
            "that outrigger.load returned, without a wrapper"
        )
    return model


if TYPE_CHECKING:  # torch is imported only when it is needed
    import torch

    from outrigger.evaluation.preprocessing import Preprocessing
    from outrigger.models.encoders import Encoder
    from outrigger.models.task_networks import TaskNetwork

    class Module(torch.nn.Module):
        preprocess: Preprocessing
        pretrained_cfg: dict[str, Any]
        classes: list[str]
        """Of a fine-tuned model."""

    Model = Name | torch.nn.Module
    Device = str | torch.device
    Mean = float | Sequence[float]
    Deviation = Mean
else:
    Model = Annotated[Any, BeforeValidator(_name_or_module)]
    Device = Annotated[str, BeforeValidator(str)]
    Mean, Deviation = value_types.Mean, value_types.Deviation


class ModelOverrides(SettingsGroup):
    """What a model's own files may not say, or what to change about it."""

    help_heading = "the model"

    best: bool = setting("a run's checkpoint with the best validation score, not its latest", False)
    teacher: bool | None = setting(
        "a run's EMA teacher, or its student (default: the one that its method is run for)", None
    )
    arch: str | None = setting(
        "the architecture, where a file's keys do not show it", None, also=("-a",)
    )
    output_stride: Annotated[Literal[8, 16, 32], FromDigits] | None = setting(
        "the dilation of a ResNet (default: the run's, or that in a file's saved arguments; "
        "else 32)",
        None,
    )
    cropsize: CropSize | None = setting(
        "the input resolution (default: the model's own)", None, metavar="PX"
    )
    mean: Mean | None = setting(
        "the mean that inputs are normalised by, from 0 to 1: one value, or one for each channel "
        "(default: the model's own)",
        None,
        several="X",
    )
    std: Deviation | None = setting(
        "the standard deviation that goes with --mean", None, several="X"
    )


class ModelOptions(ModelOverrides):
    model: Model = Field(
        description="a run folder, checkpoint, export, weight file, or a timm or hub name",
        kw_only=False,
    )
    _module_name: str | None = None

    @property
    def name(self) -> str:
        """For results and messages."""
        return self._module_name or without_secrets(str(self.model))

    @property
    def source(self) -> str:
        """Where the weights are."""
        return best_checkpoint(str(self.model)) if self.best else str(self.model)

    @property
    def overrides(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in _OVERRIDES}

    def load(self) -> "Encoder":
        from outrigger.models.pretrained.loading import load_model

        return load_model(self.source, **self.overrides)

    def load_whole(self) -> tuple["Encoder", "TaskNetwork | None"]:
        """Return the encoder, for any size, and the model around it if it is fine-tuned."""
        from outrigger.models.pretrained.loading import with_task_head
        from outrigger.models.pretrained.sources import find_weights
        from outrigger.models.pretrained.state_dict_mapping import restore, trained_as

        weights, how = find_weights(self.source), self.overrides
        stored = trained_as(weights, self.arch, how.pop("mean"), how.pop("std"))
        encoder = restore(weights, stored, any_size=True, **how)
        return encoder, with_task_head(encoder, weights) if weights.task else None

    @contextmanager
    def on_disk(self) -> Iterator[Self]:
        """Give these options with a module replaced by a temporary export of its present weights.

        So every rank can load it as it does any other model, and the module is left as it is.
        """
        if isinstance(module := self.model, str | os.PathLike):
            yield self
            return
        from outrigger.export.snapshot import write_snapshot

        with tempfile.TemporaryDirectory(prefix="outrigger-") as folder:
            write_snapshot(module, vars(module)[_ORIGIN], Path(folder))
            stored = self.model_copy(update={"model": folder})
            stored._module_name = f"a {type(module).__name__} module"
            try:
                yield stored
            except UserError as error:
                raise UserError(str(error).replace(folder, "the module")) from None


_OVERRIDES = ModelOverrides.model_fields.keys() - {"best"}


class LoadOptions(PixelSettings, ModelOptions):
    device: Device = setting(
        "where to put it: any of PyTorch's devices, or 'auto' for a GPU if there is one", "cpu"
    )


class ExportOptions(ModelOptions):
    """Write an encoder, or a whole fine-tuned model, so that it loads with no Outrigger.

    outrigger export runs/a exported/
    outrigger export runs/a model.onnx
    """

    out: AnyPath = Field(
        description="a new folder, FILE.onnx, or FILE.pth for torchvision", kw_only=False
    )
    format: Literal["timm", "torchvision", "transformers", "onnx"] | None = setting(
        "the library that will load it (default: by the suffix, else timm)", None
    )
    feature_maps: bool = setting("onnx: also output the last feature map", False)
    overwrite: bool = setting("replace an earlier export", False)


@takes(LoadOptions)
def load(options: LoadOptions) -> "Module":
    """Return an encoder as an `nn.Module` in eval mode: from `(batch, C, H, W)` to pooled features.

        encoder = outrigger.load("runs/a")
        features = encoder(encoder.preprocess("cat.jpg")[None])

    Its `preprocess` does to an image what `shard` and then `embed` do; `bands`, `range` and their
    like are for that, where the model has none of its own. Its `pretrained_cfg` has the `mean`,
    `std` and `input_size`, as in timm. `evaluate`, `embed` and `export` take the module, with
    whatever weights it has by then.

    A fine-tuned model comes whole. It gives logits, which its `classes` name, and has an `encoder`.
    """
    from outrigger.evaluation.preprocessing import Preprocessing
    from outrigger.evaluation.segmenting import to_view
    from outrigger.export.snapshot import snapshot_config
    from outrigger.export.task_model import TaskModel
    from outrigger.export.writer import input_config

    device = _usable_device(str(options.device))
    with options.on_disk() as stored:
        encoder, network = stored.load_whole()
    task = network.task if network else None
    module: Any = (TaskModel(network) if network else encoder.module).to(device)
    inputs = input_config(encoder.spec, task)
    module.pretrained_cfg = vars(module).get("pretrained_cfg", {}) | inputs
    whole = to_view(network) if network and network.task.kind == "segmentation" else None
    choices = options.pixel_choices()
    module.preprocess = Preprocessing(encoder.spec, inputs["crop_pct"], choices, whole)
    setattr(module, _ORIGIN, snapshot_config(encoder, task))
    return module


def _usable_device(asked: str) -> "torch.device":
    import torch

    from outrigger.models.encoders import first_line
    from outrigger.runtime.distributed import devices

    if (name := asked.strip().lower()) in ("auto", "cuda", "gpu"):
        name = devices.GPU if devices.count_gpus("auto" if name == "auto" else "cuda") else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # by how PyTorch was built
        raise UserError(f"device {asked!r} cannot be used ({first_line(error)})") from None


@takes(ExportOptions)
def export(options: ExportOptions) -> Path:
    """Write a model for timm, torchvision, transformers or ONNX, and return `out`.

        outrigger.export("runs/a", "model.onnx")

    `model` may be a module that `load` returned.
    """
    with options.on_disk() as stored:
        return write_export(stored)


def write_export(options: ExportOptions) -> Path:
    from outrigger.export import writer

    return writer.export(
        options.source,
        Path(options.out),
        format=options.format,
        feature_maps=options.feature_maps,
        overwrite=options.overwrite,
        **options.overrides,
    )
