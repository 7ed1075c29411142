"""Opening DATA: our own data sets and other people's tars, here or remote."""

import os
from collections.abc import Sequence

from outrigger_data.errors import UserError
from outrigger_data.shards.foreign_indexing import as_set, index_foreign_tars
from outrigger_data.shards.shard_sets import ShardSet
from outrigger_data.shards.tar_listing import Found, ImageFolder, Listing, list_folder, list_tars
from outrigger_data.shards.work_sharing import RankGroup, log
from outrigger_data.storage.access import Access
from outrigger_data.storage.cache import key_of
from outrigger_data.storage.data_patterns import expand
from outrigger_data.storage.hub_client import commits
from outrigger_data.storage.hub_files import Hub
from outrigger_data.storage.retrying import retried
from outrigger_data.storage.stores import File

Sources = Sequence[str | os.PathLike[str]]


def open_sets(
    sources: Sources | ShardSet, access: Access, group: RankGroup, reread: bool = False
) -> list[ShardSet | ImageFolder]:
    """Return the data sets, indexed if they were not, and the folders to shard. A collective."""
    if isinstance(sources, ShardSet):
        return [sources]
    found = _listed_at_one_commit(sources, access, group)
    names = [[file.name for file in s.files] if isinstance(s, Listing) else [] for s in found]
    are_folders = [isinstance(one, ImageFolder) for one in found]
    seen = group.gather((key_of(names, are_folders), sum(map(len, names))))
    if other := next((rank for rank, theirs in enumerate(seen) if theirs != seen[0]), None):
        raise UserError(
            f"rank {other} finds other shards in the data than rank 0 does ({seen[other][1]:,} "
            f"tars to index against {seen[0][1]:,}); every machine must see the same files"
        )
    return [
        as_set(one, index_foreign_tars(one, access, group, reread))
        if isinstance(one, Listing)
        else one
        for one in found
    ]


def _listed_at_one_commit(sources: Sources, access: Access, group: RankGroup) -> list[Found]:
    """Of each repository on the Hub, all ranks read the commit that rank 0 has found."""

    def list_and_pin() -> list[Found]:
        found = list_sets(sources, access)
        files = (file for one in found if isinstance(one, Listing) for file in one.files)
        for file in {f.address.rpartition("/")[0]: f for f in files if isinstance(f, Hub)}.values():
            retried(file, file.pin)
        return found

    found = group.each(list_and_pin, "ranks that have listed the data")
    first, *others = group.gather(dict(commits))
    if any(theirs != first for theirs in others):
        commits.update(first)
        found = group.each(list_and_pin, "ranks that have listed the data again")
    for typed, at_commit in first.items():
        log.info("hf://%s is read as hf://%s", typed, at_commit)
    return found


def list_sets(sources: Sources, access: Access, anew: bool = False) -> list[Found]:
    found = [
        list_folder(one, access, anew) if isinstance(one, File) else list_tars(one, access)
        for one in expand([os.fspath(source) for source in sources], access.patience)
    ]
    seen: set[str] = set()
    for one in found:
        for file in _identifying(one):
            if (identity := file.identity()) in seen:
                raise UserError(f"{file if isinstance(one, Listing) else one.name} is listed twice")
            seen.add(identity)
    return found


def _identifying(one: Found) -> list[File]:
    if isinstance(one, ImageFolder):
        return [one.folder]
    return one.files if isinstance(one, Listing) else [one.tars[0].file]
