"""`outrigger inspect`: count, verify and preview a data set."""

import json
from typing import Annotated, Any

from outrigger.cli.flags import Command, add_flag, given_in
from outrigger.data.dataset import Dataset
from outrigger.data.dataset_format import data_format
from outrigger.data.webdataset_check import webdataset_problems
from outrigger.settings.augmentation import AugmentationSettings
from outrigger.settings.checking import checked
from outrigger.settings.command_options import JsonOption, default_workers
from outrigger.settings.data import DATA_HELP, AccessSettings
from outrigger.settings.fields import SettingsGroup, flag, setting
from outrigger.settings.pixels import PixelSettings
from outrigger.settings.value_types import Count, LocalPath, Seed, Workers, up_to
from outrigger_data.errors import UserError
from outrigger_data.escaping import escaped, printable
from outrigger_data.images.pixel_format import PixelChoices, PixelFormat
from outrigger_data.shards.index import NO_LABEL
from outrigger_data.shards.inspection import Findings, inspect
from outrigger_data.shards.shard_sets import ShardSet, renumbering, union
from outrigger_data.shards.work_sharing import RankGroup, log
from outrigger_data.terminal import TerminalObserver, narrating, plain_console, print_dataset


class Preview(SettingsGroup):
    help_heading = "preview"

    preview: LocalPath | None = setting("draw a sheet of augmented views", None, metavar="FILE.png")
    method: str | None = setting("whose views (default: the first that takes such data)", None)
    cropsize: Annotated[int, up_to(1024)] | None = setting(
        "the views' side (default: the method's)", None, ge=8, metavar="PX"
    )
    samples: Annotated[Count, up_to(256)] = setting("rows of the sheet", 8)
    seed: Seed = setting("picks the samples and their views", 0)
    config: LocalPath | None = setting(
        "draw the views of a recipe or a run", None, metavar="RECIPE.yaml"
    )


class InspectOptions(Preview, PixelSettings, JsonOption, AccessSettings):
    """Count, verify and preview a data set.

    outrigger inspect shards/train --verify --preview views.png
    """

    data: list[str] = setting(DATA_HELP)
    verify: bool = setting(
        "checksum and decode every image, and read the shards with the webdataset library", False
    )
    workers: Workers = setting(
        "shards indexed or verified at a time", default_workers(), also=("-j",)
    )


def parse(argv: list[str]) -> tuple[InspectOptions, dict[str, Any]]:
    """Also return the settings of `train` that choose a preview's views. `train` checks those."""
    command = Command("inspect", InspectOptions, "data")
    views = command.group("the preview's augmentations, as in `train`")
    fields = AugmentationSettings.model_fields
    borrowed = [name for name in fields if name not in ("cropsize", "augment_on")]
    for name in borrowed:
        add_flag(views, name, fields[name])
    given = given_in(command, argv)
    flags = {name: given.pop(name) for name in borrowed if name in given}
    options = checked(InspectOptions, given, command.spelled)
    return options, options.model_dump(include={"method", "cropsize"}, exclude_none=True) | flags


def main(argv: list[str]) -> None:
    options, flags = parse(argv)
    if not options.preview and (given := [*flags, *["config"] * bool(options.config)]):
        raise UserError(f"{flag(given[0])} chooses a preview's views; add --preview FILE.png")
    with narrating():
        data = Dataset(options.data, options.access, RankGroup(cores=options.workers), reread=True)
    index = union(data.sets)
    chosen = options.model_dump(include=set(PixelSettings.model_fields), exclude_none=True)
    if chosen and not (options.preview or all(tar.origin for tar in data.tars)):
        raise UserError(f"{flag(next(iter(chosen)))} is for a folder of images, or for a --preview")
    if options.preview:
        from outrigger.data import preview  # imports torch
        from outrigger.training.preview_views import preview_settings, preview_views

        settings = preview_settings(data.kind, flags | chosen, options.config)
        preview.check_file(options.preview)
    findings = Findings()
    with TerminalObserver() as observer:
        for one in data.sets:
            found = inspect(one, verify=options.verify, workers=options.workers, observer=observer)
            findings.problems += found.problems
            if found.sound_shards:
                findings.problems += webdataset_problems(
                    found.sound_shards, options.workers, observer
                )
            numbers = dict(enumerate(renumbering(one, index.classes)))
            for label, count in found.labels.items():
                findings.labels[numbers.get(label, NO_LABEL)] += count
    drawn, pixels = None, index.pixels
    if options.preview and not findings.problems:
        settled, views = preview_views(data, settings)
        preview.write_preview(settled, options.preview, views, options.samples, options.seed)
        drawn = printable(options.preview)
    elif not findings.problems:
        pixels = _bands_and_type(data) or pixels

    if options.as_json:
        print(json.dumps(_report(index, pixels, findings, options.verify, drawn)))
    else:
        print_dataset(index, _rows(index, pixels, findings, options.verify, drawn))
    if findings.problems:
        for problem in findings.problems:
            plain_console(stderr=True).print(escaped(problem))
        raise UserError(
            f"{data} is damaged (problems: {len(findings.problems):,}); "
            "copy those files again, or shard the source again"
        )


def _bands_and_type(data: Dataset) -> PixelFormat | None:
    """Sets that no run would take together can still be counted and verified."""
    is_surveyed = not any(one.pixels for one in data.sets)
    with narrating():
        try:
            return data_format(data, PixelChoices(scale="set" if is_surveyed else None))
        except UserError as error:
            log.warning("%s", error)
            return None


def _report(
    index: ShardSet,
    pixels: PixelFormat | None,
    findings: Findings,
    verify: bool,
    preview: str | None,
) -> dict:
    return {
        "kind": index.kind,
        "samples": index.samples,
        "shards": len(index.shards),
        "bytes": sum(shard.bytes for shard in index.shards),
        "classes": index.classes,
        "channels": len(pixels.bands) if pixels else 3,
        "dtype": pixels.dtype if pixels else "uint8",
        "scaling": index.pixels.scaling()
        if index.pixels
        else index.scaling and index.scaling.to_dict(),
        "class_counts": [findings.labels[label] for label in range(len(index.classes))],
        "unlabelled": findings.labels[NO_LABEL],
        "verified": verify and not findings.problems,
        "problems": [printable(problem) for problem in findings.problems],
        "preview": preview,
    }


def _rows(
    index: ShardSet,
    pixels: PixelFormat | None,
    findings: Findings,
    verify: bool,
    preview: str | None,
) -> list[tuple[str, str]]:
    rows = []
    if pixels and not index.pixels:
        rows.append(("pixels", f"{pixels.describe_bands()} of {pixels.dtype}"))
    counts = [findings.labels[label] for label in range(len(index.classes))]
    if counts and index.kind != "segmentation":
        rows.append(("per class", f"{min(counts):,} to {max(counts):,}"))
        if findings.labels[NO_LABEL]:
            rows.append(("unlabelled", f"{findings.labels[NO_LABEL]:,}"))
    if verify and not findings.problems:
        rows.append(("verified", "every image matches its checksum and decodes"))
    if preview:
        rows.append(("preview", preview))
    return rows
