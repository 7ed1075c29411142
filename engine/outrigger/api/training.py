"""`outrigger.train` and `outrigger.finetune`, and the run that they return."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from outrigger import plugin_loading
from outrigger.api.models import ModelOptions
from outrigger.api.python_functions import documented_by
from outrigger.api.ranks import on_ranks
from outrigger.checkpoint.records import read_records
from outrigger.methods.catalogue import FINETUNING, method_settings
from outrigger.runtime.distributed import environment
from outrigger.runtime.launch import launcher
from outrigger.runtime.launch.imports import importing
from outrigger.runtime.zero.config.placement import check_file
from outrigger.settings.checking import checked
from outrigger.settings.command_options import RanksOption
from outrigger.settings.definitions import Settings
from outrigger.settings.fields import setting
from outrigger.settings.value_types import AnyPath, LocalPath, Name, Names, OneOrMore
from outrigger.settings.yaml_files import parse_yaml
from outrigger.training import run_folder
from outrigger.training.recipes import VERSION, by_field_name, resolve
from outrigger_data.escaping import as_text
from outrigger_data.extras import require


@dataclass(frozen=True)
class Run:
    """A run folder, read anew at each access. It can be given wherever a path is taken."""

    path: Path

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`: one for each step."""
        return list(read_records(Path(self, run_folder.METRICS)))

    @property
    def scores(self) -> list[dict[str, Any]]:
        """The lines of `knn.jsonl`, if the run was scored on validation data."""
        return list(read_records(Path(self, run_folder.KNN)))

    @property
    def config(self) -> dict[str, Any]:
        """The resolved settings, as a recipe."""
        file = Path(self, run_folder.CONFIG)
        return parse_yaml(file.read_bytes(), file)


class TrainOptions(RanksOption):
    """What `train` takes besides a recipe's settings."""

    config: LocalPath | None = setting(
        "a YAML file or the name of a shipped recipe; other settings override it",
        None,
        metavar="RECIPE",
    )
    plugin: Annotated[list[LocalPath], OneOrMore] = setting(
        "files or modules that register an encoder or a method of your own", []
    )


class _Default:
    """Leaves a setting to the recipe, the pretrained weights or the method."""

    def __repr__(self) -> str:
        return "..."


DEFAULT: Any = _Default()


def _fields() -> dict[str, FieldInfo]:
    """A plug-in adds to them, so they are looked up at each use."""
    models: list[type[BaseModel]] = [TrainOptions, *method_settings().values(), Settings]
    return {name: field for model in models for name, field in model.model_fields.items()}


@documented_by(_fields)
def train(
    *,
    data: Names = DEFAULT,
    output_dir: AnyPath = DEFAULT,
    pretrained: Name | bool | None = DEFAULT,
    method: str = DEFAULT,
    arch: str = DEFAULT,
    val_data: Names | None = DEFAULT,
    batch_size: int = DEFAULT,
    epochs: int | None = DEFAULT,
    iters: int | None = DEFAULT,
    cropsize: int = DEFAULT,
    lr: float = DEFAULT,
    ds_config: Name = DEFAULT,
    resume: Name | None = DEFAULT,
    config: AnyPath | None = None,
    ranks: int | None = None,
    plugin: Names = (),
    **recipe: Any,
) -> Run:
    """Train an image encoder, as `outrigger train` does. It returns when the run ends or pauses.

        outrigger.train(pretrained="facebook/dinov2-small", data="shards", output_dir="runs/a")

    Any other flag of `outrigger train --help` is a keyword too, with underscores.
    """
    usual = {name: value for name, value in locals().items() if name in USUAL}
    recipe |= {name: value for name, value in usual.items() if value is not DEFAULT}
    return _start("train", recipe, {"config": config, "ranks": ranks, "plugin": plugin})


USUAL = [name for name in inspect.signature(train).parameters if name in Settings.model_fields]
"""What most runs need. The command's help opens with these too."""


@documented_by(lambda: _fields() | {"model": ModelOptions.model_fields["model"]})
def finetune(
    model: Name = DEFAULT,
    *,
    data: Names = DEFAULT,
    output_dir: AnyPath = DEFAULT,
    val_data: Names | None = DEFAULT,
    frozen: bool = DEFAULT,
    batch_size: int = DEFAULT,
    epochs: int | None = DEFAULT,
    iters: int | None = DEFAULT,
    cropsize: int = DEFAULT,
    lr: float = DEFAULT,
    ds_config: Name = DEFAULT,
    resume: Name | None = DEFAULT,
    config: AnyPath | None = None,
    ranks: int | None = None,
    plugin: Names = (),
    **recipe: Any,
) -> Run:
    """Train a classifier or a segmenter, as the data has labels or masks, from an encoder.

        run = outrigger.finetune("runs/a", data="labelled", output_dir="runs/b")

    `run.scores` has the validation `top1` or `miou`, and as a model the run means its best
    checkpoint. Any other flag of `outrigger finetune --help` is a keyword too, with underscores.
    """
    usual = {name: value for name, value in locals().items() if name in (*USUAL, "frozen")}
    usual["pretrained"] = model
    recipe |= {name: value for name, value in usual.items() if value is not DEFAULT}
    own = {"config": config, "ranks": ranks, "plugin": plugin}
    return _start("finetune", recipe, own, FINETUNING)


def _start(
    function: str, recipe: dict[str, Any], options: dict[str, Any], among: Sequence[str] = ()
) -> Run:
    own = checked(TrainOptions, options, str)
    file, ranks = own.config, own.ranks
    plugin_loading.load([f"{plugin_loading.FLAG}={one}" for one in own.plugin])
    if recipe.get("version") == VERSION:  # as in `Run.config`
        del recipe["version"]
    values = {k: _plain(v) for k, v in by_field_name(recipe, f"outrigger.{function}").items()}
    if isinstance(values.get("pretrained"), bool):
        values["pretrained"] = "timm" if values["pretrained"] else "none"
    settings = resolve(values, file, among)
    if file and "output_dir" not in values:
        run_folder.check_not_moved(file, settings.output_dir)
    check_before_start(settings, ranks)
    work = partial(_resolve_and_train, values, file, among)
    on_ranks(work, ranks, settings.device, settings.timeout)
    return Run(settings.output_dir)


def check_before_start(settings: Settings, ranks: int | None) -> int:
    """Refuse what can be known to fail before any rank starts, and return how many there are."""
    for tracker in settings.report_to or ():
        require(tracker, f"--report-to {tracker}")
    is_rank = environment.is_rank(ranks)
    count = (
        int(os.environ["WORLD_SIZE"]) if is_rank else launcher.count_ranks(settings.device, ranks)
    )
    if settings.was_given("batch_size") or not settings.starting_weights:  # else they choose it
        check_file(settings, count)
    return count


def train_as_rank(settings: Settings) -> None:
    with importing():
        from outrigger.training import run  # imports DeepSpeed, so the logs come first

    run.train(settings)


def _resolve_and_train(values: dict[str, Any], config: Path | None, among: Sequence[str]) -> None:
    """The values travel, and not the settings, whose class may be a plug-in's."""
    train_as_rank(resolve(values, config, among))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return as_text(value)
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers
