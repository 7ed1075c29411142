"""`outrigger index`: index tars that another tool wrote, ahead of a run."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from outrigger.cli.flags import Command
from outrigger.data.dataset import Dataset
from outrigger.data.dataset_format import data_format
from outrigger.settings.command_options import default_workers
from outrigger.settings.data import DATA_HELP, AccessSettings
from outrigger.settings.fields import setting
from outrigger.settings.pixels import PixelSettings
from outrigger.settings.value_types import LocalPath, Workers
from outrigger_data.errors import UserError
from outrigger_data.escaping import escaped
from outrigger_data.images.pixel_format import PixelChoices
from outrigger_data.shards.foreign_indexing import as_set, index_foreign_tars
from outrigger_data.shards.index import INDEX
from outrigger_data.shards.opening import list_sets
from outrigger_data.shards.tar_listing import (
    ImageFolder,
    Listing,
    check_destination,
    check_no_deeper_tars,
    holds_foreign_index,
    write_index,
)
from outrigger_data.shards.work_sharing import RankGroup
from outrigger_data.storage.data_patterns import describe, in_order, tars_in
from outrigger_data.storage.stores import Local
from outrigger_data.terminal import narrating, plain_console, print_dataset


class IndexOptions(PixelSettings, AccessSettings):
    """Index tars that another tool wrote, unchanged, so that a run starts at once.

    outrigger index 'laion/{00000..00999}.tar'
    """

    shards: list[str] = setting(DATA_HELP)
    output: LocalPath | None = setting(
        "a folder for the index, which then serves as DATA (default: the tars' own folder "
        "if it can be written to, else the cache)",
        None,
        metavar="DIR",
    )
    workers: Workers = setting("shards indexed at a time", default_workers(), also=("-j",))


def main(argv: list[str]) -> None:
    options = Command("index", IndexOptions, "shards").parse(argv)
    access, group = options.access, RankGroup(cores=options.workers)
    choices = options.pixel_choices()
    has_choices = choices != PixelChoices()
    with narrating():
        found = list_sets(options.shards, access, anew=True)
        if images := next((one for one in found if isinstance(one, ImageFolder)), None):
            check_no_deeper_tars(Path(images.name), larger_than=0)
            raise UserError(
                f"{images.name} has no tars to index; a folder of images is DATA as it is"
            )
        if options.output and len(found) > 1:
            found = [_together(found)]
        for listing in found:
            assert not isinstance(listing, ImageFolder)
            if not isinstance(listing, Listing):
                if options.output or has_choices:
                    raise _needs_no_index(listing.name)
                print_dataset(listing, [("index", "`outrigger shard` wrote it already")])
                continue
            if out := options.output or _own_folder(listing):
                check_destination(out, listing)
            elif has_choices:
                raise UserError(
                    f"the index of {listing.name} would stay in the cache, which keeps no bands or "
                    "ranges; add --output DIR, or give those flags to `outrigger train`"
                )
            tars = index_foreign_tars(listing, access, group, reread=True)
            indexed = as_set(listing, tars)
            if out:
                if has_choices or not indexed.pixels:  # else the earlier flags still hold
                    data = Dataset(replace(indexed, pixels=None), access, group)
                    indexed = replace(indexed, pixels=data_format(data, choices))
                write_index(out, tars, listing.image_key, indexed.pixels)
            print_dataset(indexed, [("index", str(out / INDEX) if out else f"in {access.indexes}")])
            # Outside the table, which would break a long path over lines.
            how = f"--data {shlex.quote(str(out))}" if out else "the same SHARDS as --data"
            plain_console().print(escaped(f"train with {how}"))


def _together(found: list) -> Listing:
    if own := next((one for one in found if not isinstance(one, Listing)), None):
        raise _needs_no_index(own.name)
    if len({one.image_key for one in found}) > 1:
        raise UserError("these shards were indexed by different fields; name them in --image-key")
    files = in_order(file for one in found for file in one.files)
    indexed = {file: tar for one in found for file, tar in one.indexed.items()}
    return Listing(describe([one.name for one in found]), files, found[0].image_key, indexed)


def _needs_no_index(name: str) -> UserError:
    return UserError(
        f"{name} has the index that `outrigger shard` wrote; give it to --data as it is"
    )


def _own_folder(listing: Listing) -> Path | None:
    """Return the folder that these are all the tars of, or that has their index, if it is free."""
    folder = Path(listing.name)
    if not (folder.is_absolute() and holds_foreign_index(folder)):
        if not isinstance(first := listing.files[0], Local):
            return None
        folder = Path(first.address).parent
        if not folder.is_dir() or tars_in(Local(str(folder), first.patience)) != listing.files:
            return None
        if (folder / INDEX).exists() and not holds_foreign_index(folder):
            return None
    return folder if os.access(folder, os.W_OK) and folder.stat().st_mode & 0o222 else None
