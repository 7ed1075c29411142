"""`outrigger inspect`: count, verify and preview a sharded data set."""

import argparse
import json
from pathlib import Path

from outrigger.cli.parser import Parser
from outrigger_data import arguments
from outrigger_data.conversion import printable
from outrigger_data.errors import UserError
from outrigger_data.index import NO_LABEL, Index, read_index
from outrigger_data.inspection import Findings, inspect
from outrigger_data.terminal import TerminalObserver, plain_console, print_dataset


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    if not args.preview and (args.method or args.cropsize):
        raise UserError("--method and --cropsize choose a preview's views; add --preview FILE.png")
    index = read_index(args.data)
    if args.preview:
        from outrigger.data import preview  # imports torch

        views = preview.choose_views(index.kind, args.method, args.cropsize)
        preview.check_file(args.preview)
    with TerminalObserver() as observer:
        findings = inspect(index, verify=args.verify, workers=args.workers, observer=observer)
    drawn = None
    if args.preview and not findings.problems:
        preview.write_preview(args.data, args.preview, views, args.samples, args.seed)
        drawn = printable(args.preview)

    if args.json:
        print(json.dumps(_report(index, findings, args.verify, drawn)))
    else:
        print_dataset(index, _rows(index, findings, args.verify, drawn))
    if findings.problems:
        for problem in findings.problems:
            plain_console(stderr=True).print(printable(problem))
        raise UserError(
            f"{args.data} is damaged (problems: {len(findings.problems):,}); "
            "copy those files again, or shard the source again"
        )


def _report(index: Index, findings: Findings, verify: bool, preview: str | None) -> dict:
    return {
        "kind": index.kind,
        "samples": index.samples,
        "shards": len(index.shards),
        "bytes": sum(shard.bytes for shard in index.shards),
        "classes": index.classes,
        "class_counts": [findings.labels[label] for label in range(len(index.classes))],
        "unlabelled": findings.labels[NO_LABEL],
        "verified": verify and not findings.problems,
        "problems": [printable(problem) for problem in findings.problems],
        "preview": preview,
    }


def _rows(
    index: Index, findings: Findings, verify: bool, preview: str | None
) -> list[tuple[str, str]]:
    rows = []
    if counts := [findings.labels[label] for label in range(len(index.classes))]:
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
    add("data", type=Path, metavar="DATA", help="a folder that `outrigger shard` wrote")
    add("--verify", action=switch, default=False, help="checksum and decode every image")
    add("--json", action=switch, default=False, help="print one JSON object")
    add(
        "-j",
        "--workers",
        type=arguments.integer(0),
        default=arguments.default_workers(),
        metavar="N",
        help="shards verified at a time (default: %(default)s)",
    )
    add = parser.add_argument_group("preview").add_argument
    add("--preview", type=Path, metavar="FILE.png", help="draw a sheet of augmented views")
    add("--method", metavar="M", help="whose views (default: mocov3 for images, semcl for pairs)")
    add("--cropsize", type=arguments.integer(8, 1024), metavar="PX", help="default: the method's")
    add("--samples", type=arguments.integer(1, 256), default=8, metavar="N", help="default: 8")
    add("--seed", type=arguments.seed, default=0, help="picks samples and views (default: 0)")
    return parser
