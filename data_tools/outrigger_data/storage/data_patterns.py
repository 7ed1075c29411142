"""Expanding DATA's paths, URLs, globs and brace patterns into folders and tars."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from urllib.parse import unquote

from outrigger_data.errors import TooDeep, UserError, shortened
from outrigger_data.limits import MOST_MISSING, MOST_NESTING, MOST_RECURSIVE_GLOBS, MOST_SHARDS
from outrigger_data.paths import can_be_a_name, full_path
from outrigger_data.process_pool import Item
from outrigger_data.storage.brace_expansion import expand_braces
from outrigger_data.storage.bucket_files import Bucket
from outrigger_data.storage.http_client import Http
from outrigger_data.storage.hub_files import Hub
from outrigger_data.storage.pipe_files import Pipe
from outrigger_data.storage.redaction import PIPE, without_secrets
from outrigger_data.storage.retrying import retried
from outrigger_data.storage.stores import URL, File, Local

TARS = (".tar", ".tar.gz", ".tgz")
_OTHER_TARS = re.compile(r"\.(tar\.(xz|bz2|zst|lz4)|txz|tbz2?)$", re.IGNORECASE)
TABLES = "outrigger-offsets"
"""The folder that `outrigger index` puts beside the tars."""

_MISTYPED_URL = re.compile(r"https?(:|//)|[^/:]+:[^/]*@", re.IGNORECASE)
_GLOB = re.compile(r"[*?[]")


def absolute(source: str | os.PathLike[str]) -> str:
    """Spell a source so that it means the same from any working folder."""
    text = os.fspath(source)
    if not text.strip():
        raise UserError("DATA is empty; is a shell variable unset?")
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    if not can_be_a_name(text):
        raise UserError("DATA holds a character that no file's name can; type it again")
    if re.search(r"(tar|gz)::", text) and not text.startswith(PIPE):
        raise UserError("DATA joins shards with ::; give them as separate words instead")
    # A file may have a command for a name, and reach us through the shell's `*`.
    if (text.startswith(PIPE) or URL.match(text.strip())) and not os.path.lexists(text):
        return text.strip()
    if _MISTYPED_URL.match(text.strip()) and not os.path.lexists(text):
        raise UserError("DATA looks like a URL, but does not begin as https://HOST does")
    return str(full_path(text))


def file_at(address: str, patience: float) -> File:
    """Return the file at a path or URL. Never a command: those come only from the user."""
    if not (url := URL.match(address)):
        return Local(address, patience)
    stores: dict[str, type[File]] = {"http": Http, "https": Http, "hf": Hub}
    return stores.get(url[1].lower(), Bucket)(address, patience)


def describe(sources: Sequence[object]) -> str:
    """Name the sources in a few words, though a shell may have made thousands of them."""
    shown = list(map(str, sources))
    return " ".join(shown if len(shown) <= 3 else [shown[0], "...", shown[-1]])


def expand(sources: Sequence[str], patience: float) -> list[File | list[File]]:
    """Return the data sets: each folder, and one list of all the tars, where the first one was.

    The list is sorted, so it makes no difference who expanded a pattern, or in which locale.
    """
    sets: list[File | list[File]] = []
    tars: list[File] = []
    for source in sources:
        for file in _files(absolute(source), patience):
            if file.name == TABLES:
                continue
            if _is_folder(file):
                sets.append(file)
            elif is_tar(file):
                if not tars:
                    sets.append(tars)
                tars.append(file)
            if len(tars) > MOST_SHARDS:
                raise UserError(f"DATA names more than the limit of {MOST_SHARDS:,} shards")
    if not sets:
        shown = describe([without_secrets(source) for source in sources])
        raise UserError(
            f"{shown} names no tar ({', '.join(TARS)}) and no folder; to train on "
            "other files, make shards with `outrigger shard`"
        )
    tars[:] = in_order(tars)
    return sets


def is_tar(file: File) -> bool:
    if isinstance(file, Pipe):
        return True
    if _OTHER_TARS.search(file.name):
        raise UserError(
            f"{file} is compressed with something other than gzip; unpack it, or read it through "
            "a command, as in 'pipe:zstdcat shard-{000..099}.tar.zst'"
        )
    return file.name.lower().endswith(TARS) and not file.name.startswith(".")


def in_order(files: Iterable[File]) -> list[File]:
    """Sort by name, with 9 before 10."""

    def place(file: File) -> tuple[list[str | Decimal], str]:
        text = file.address if isinstance(file, Pipe) else str(file)
        parts = re.split(r"([0-9]+)", text)
        return [Decimal(part) if n % 2 else part for n, part in enumerate(parts)], text

    return sorted(files, key=place)


def tars_in(folder: File) -> list[File]:
    files: Sequence[File] = []
    if isinstance(folder, Local):
        files = [folder.child(p.name) for p in Path(folder.address).iterdir() if not p.is_dir()]
    elif isinstance(folder, Bucket):
        files = retried(folder, folder.child("*").matches)
    return in_order(filter(is_tar, files))


def _is_folder(file: File) -> bool:
    """What does not exist counts too, and is reported when it is opened as one."""
    if isinstance(file, Local) and Path(file.address).exists():
        return Path(file.address).is_dir()
    return not is_tar(file)


def _files(source: str, patience: float) -> Iterator[File]:
    if source.startswith(PIPE):
        # ${NAME} is the shell's, and has no comma or range to expand.
        yield from (Pipe(command, patience) for command in expand_braces(source))
    elif URL.match(source):
        for url in expand_braces(source):
            yield from _remote(file_at(url, patience))
    else:
        yield from _local(Path(source), patience)


def _local(path: Path, patience: float) -> Iterator[File]:
    # As much as exists is taken as it is spelt, since a folder's name may hold [ or {.
    root = next(place for place in (path, *path.parents) if os.path.lexists(place))
    names, missing = expand_braces(str(path.relative_to(root))), []
    for name in names:
        place = root / name
        if not place.exists():
            if _GLOB.search(name):
                _check_glob(name)
                matches = _or_refuse(glob.glob(name, root_dir=root, recursive=True), place)  # noqa: PTH207
                yield from _without_strays([Local(str(root / m), patience) for m in matches])
                continue
            missing.append(str(place))
        if len(missing) > MOST_MISSING:
            raise UserError(
                f"over {MOST_MISSING:,} of the {len(names):,} shards of {path} are missing, such "
                f"as {missing[0]}; check its ranges"
            )
        yield Local(str(place), patience)


def _without_strays(files: list[File]) -> list[File]:
    """A glob also matches folders that hold no tars, and `**` those of the tars that it matched."""
    if not (tars := set(filter(is_tar, files))):
        return files

    def holds_others(file: File) -> bool:
        inside = tars_in(file) if isinstance(file, Local) and Path(file.address).is_dir() else []
        return bool(inside) and tars.isdisjoint(inside)

    return [file for file in files if file in tars or holds_others(file)]


def _remote(file: File) -> list[File]:
    if isinstance(file, Http) and "*" in str(file):
        raise UserError(f"{file}: HTTP cannot list files; give a range, as in {{0000..0099}}.tar")
    if isinstance(file, Bucket) and _GLOB.search(file.address):
        _check_glob(str(file))
        return _without_strays([*_or_refuse(retried(file, file.matches), file)])
    return [file]


def _check_glob(pattern: str) -> None:
    if pattern.count("/") > MOST_NESTING:
        raise TooDeep.of(shortened(pattern))
    if pattern.split("/").count("**") > MOST_RECURSIVE_GLOBS:
        raise UserError(
            f"{shortened(pattern)} has ** more often than the limit of {MOST_RECURSIVE_GLOBS}; "
            "one of them matches any number of folders"
        )


def _or_refuse(matches: list[Item], pattern: object) -> list[Item]:
    if not matches:
        raise UserError(f"{pattern} matches nothing")
    return sorted(matches, key=str)  # the order of folders decides the order of the samples
