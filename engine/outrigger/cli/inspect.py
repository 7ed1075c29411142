"""`outrigger inspect`: count, verify and preview a sharded data set."""

import argparse
import json
from pathlib import Path

from outrigger.cli.parser import Parser
from outrigger.data.dataset import Dataset
from outrigger.settings.augmentation import AugmentationSettings
from outrigger.settings.definitions import Settings
from outrigger.settings.fields import declared, flag
from outrigger_data import flag_types
from outrigger_data.errors import UserError
from outrigger_data.escaping import escaped, printable
from outrigger_data.shards.index import NO_LABEL
from outrigger_data.shards.inspection import Findings, inspect
from outrigger_data.shards.shard_sets import ShardSet, renumbering, union, warn_of_mismatches
from outrigger_data.shards.work_sharing import RankGroup
from outrigger_data.terminal import TerminalObserver, narrating, plain_console, print_dataset

_VIEW_FLAGS = (
    "method",
    *(name for name in AugmentationSettings.model_fields if name != "augment_on"),
)


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    flags = {name: value for name in _VIEW_FLAGS if (value := getattr(args, name)) is not None}
    if not args.preview and (given := [*flags, *["config"] * bool(args.config)]):
        raise UserError(f"{flag(given[0])} chooses a preview's views; add --preview FILE.png")
    with narrating():
        data = Dataset(
            args.data, flag_types.access(args), RankGroup(cores=args.workers), reread=True
        )
        warn_of_mismatches(data.sets)
    index = union(data.sets)
    if args.preview:
        from outrigger.data import preview  # imports torch
        from outrigger.training.preview_views import choose_views

        views = choose_views(data.kind, flags, args.config)
        preview.check_file(args.preview)
    findings = Findings()
    with TerminalObserver() as observer:
        for one in data.sets:
            found = inspect(one, verify=args.verify, workers=args.workers, observer=observer)
            findings.problems += found.problems
            numbers = dict(enumerate(renumbering(one, index.classes)))
            for label, count in found.labels.items():
                findings.labels[numbers.get(label, NO_LABEL)] += count
    drawn = None
    if args.preview and not findings.problems:
        preview.write_preview(data, args.preview, views, args.samples, args.seed)
        drawn = printable(args.preview)

    if args.json:
        print(json.dumps(_report(index, findings, args.verify, drawn)))
    else:
        print_dataset(index, _rows(index, findings, args.verify, drawn))
    if findings.problems:
        for problem in findings.problems:
            plain_console(stderr=True).print(escaped(problem))
        raise UserError(
            f"{data} is damaged (problems: {len(findings.problems):,}); "
            "copy those files again, or shard the source again"
        )


def _report(index: ShardSet, findings: Findings, verify: bool, preview: str | None) -> dict:
    return {
        "kind": index.kind,
        "samples": index.samples,
        "shards": len(index.shards),
        "bytes": sum(shard.bytes for shard in index.shards),
        "classes": index.classes,
        "scaling": index.scaling and index.scaling.to_dict(),
        "class_counts": [findings.labels[label] for label in range(len(index.classes))],
        "unlabelled": findings.labels[NO_LABEL],
        "verified": verify and not findings.problems,
        "problems": [printable(problem) for problem in findings.problems],
        "preview": preview,
    }


def _rows(
    index: ShardSet, findings: Findings, verify: bool, preview: str | None
) -> list[tuple[str, str]]:
    rows = []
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


def _parser() -> Parser:
    parser = Parser(prog="outrigger inspect", description="Count, verify and preview a data set.")
    switch = argparse.BooleanOptionalAction
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help=flag_types.DATA_HELP)
    add("--verify", action=switch, default=False, help="checksum and decode every image")
    add("--json", action=switch, default=False, help="print one JSON object")
    flag_types.add_workers(parser, "shards indexed or verified at a time")
    flag_types.add_access(parser)
    add = parser.add_argument_group("preview").add_argument
    add("--preview", type=Path, metavar="FILE.png", help="draw a sheet of augmented views")
    add("--method", metavar="M", help="whose views (default: the first that takes such data)")
    add("--cropsize", type=flag_types.integer(8, 1024), metavar="PX", help="default: the method's")
    add("--samples", type=flag_types.integer(1, 256), default=8, metavar="N", help="default: 8")
    add("--seed", type=flag_types.seed, default=0, help="picks samples and views (default: 0)")
    add("--config", type=Path, metavar="RECIPE.yaml", help="draw the views of a recipe or a run")
    add = parser.add_argument_group("the preview's augmentations, as in `train`").add_argument
    add("--blur", action=switch, help=Settings.model_fields["blur"].description)
    for name in (name for name in _VIEW_FLAGS if name not in ("method", "cropsize", "blur")):
        several = declared(Settings, name).several
        add(
            flag(name),
            nargs="+" if several else None,
            metavar=several or "X",
            help=Settings.model_fields[name].description,
        )
    return parser
