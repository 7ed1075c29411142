"""`outrigger shard`: a folder, Parquet, a TSV, photos with masks or pairs to WebDataset shards."""

from outrigger.api.sharding import AnySource, write_shards
from outrigger.cli.flags import parse_kind
from outrigger.settings.command_options import default_workers
from outrigger_data.escaping import escaped
from outrigger_data.shards.index import read_index
from outrigger_data.terminal import plain_console, print_dataset


def main(argv: list[str]) -> None:
    options = parse_kind("shard", AnySource, argv, "source", "out", workers=default_workers())
    written = write_shards(options)
    skipped = [("skipped", f"{n:,}: {cause}") for cause, n in written.skipped.items()]
    print_dataset(read_index(written.path), [*written.facts.items(), *skipped])
    if written.val:
        print_dataset(read_index(written.val.path))
    for note in written.notes:
        plain_console().print(escaped(f"note: {note}"))
