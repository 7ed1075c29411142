"""Making the table of offsets for a tar that another tool wrote, in one pass."""

import io
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from outrigger_data.errors import UserError
from outrigger_data.escaping import printable
from outrigger_data.limits import LARGEST_IMAGE, MOST_CLASSES
from outrigger_data.shards.index import NO_LABEL, offsets_dtype
from outrigger_data.shards.tar_members import OverLimit, check_image, open_members, walk
from outrigger_data.storage.stores import CHUNK
from outrigger_data.storage.tar_streams import BAD_GZIP, TarStream

IMAGE_EXTENSION = re.compile("jp(g|e|eg|2)|jfif|j2k|mpo|png|webp|tiff?|bmp|gif|p[pgbn]m|avif")
_ARRAY = re.compile(rb"\x93NUMPY.*?'shape': \(\d+, \d+(, \d+)?\)", re.DOTALL)
"""The header of a `.npy` file with two or three axes."""
_SIDES = ("anchor", "nonanchor")


class DamagedTar(UserError):
    """The message goes on from the shard's name."""


class Unusable(UserError):
    """The tar is whole, but does not show which its images are. Goes on from its name."""


class _Member(NamedTuple):
    offset: int
    size: int
    crc32: int


@dataclass
class _Sample:
    key: str
    fields: set[str] = field(default_factory=set)
    images: dict[str, _Member] = field(default_factory=dict)
    arrays: dict[str, _Member] = field(default_factory=dict)
    """They are the images of a tar that has no others. Beside those they are embeddings."""
    label: int | None = NO_LABEL
    """None if its `cls` is no class number."""


class Scan(NamedTuple):
    table: bytes
    kind: str
    samples: int
    classes: int
    """One more than the highest label."""
    imageless: int
    bad_labels: int


def key_and_field(name: str) -> tuple[str, str]:
    """Split a member's name as WebDataset does, at the first dot of its last part."""
    folder, slash, base = printable(name).removeprefix("./").rpartition("/")
    stem, _, rest = base.partition(".")
    return folder + slash + stem, rest.lower()


def members(stream: TarStream) -> Iterator[tuple[tarfile.TarInfo, tarfile.TarFile]]:
    """Walk a tar to its very end. `tarfile` alone takes a cut or a bad header for the end."""
    try:
        with open_members(stream) as tar:
            for member in walk(tar):
                yield member, tar
        at, marker = stream.tell(), stream.latest
        if len(marker) < tarfile.BLOCKSIZE:
            raise EOFError
        if any(marker) or any(rest.strip(b"\0") for rest in iter(stream.read, b"")):
            raise DamagedTar(f"is damaged near byte {at:,}")
    except (tarfile.TarError, *BAD_GZIP) as error:
        raise damage(stream, error) from None


def damage(stream: TarStream, error: Exception) -> DamagedTar:
    if isinstance(error, OverLimit):
        return DamagedTar(str(error))
    if isinstance(error, tarfile.TarError) and stream.tell() <= tarfile.BLOCKSIZE:
        return DamagedTar("is not a tar, plain or gzipped" if stream.tell() else "is empty")
    if isinstance(error, EOFError) or re.search("unexpected end|truncated|empty", str(error)):
        return DamagedTar(f"is cut short, after {stream.stored_size:,} bytes")
    return DamagedTar(f"is damaged near byte {stream.tell():,}")


def scan(stream: TarStream, image_key: str | None) -> Scan:
    wanted = re.split(r"\s*[,;]\s*", image_key.strip().lower()) if image_key else []
    wanted = [name.lstrip(".") for name in wanted]
    try:
        samples = _samples(stream, wanted)
    except (tarfile.TarError, *BAD_GZIP) as error:
        raise damage(stream, error) from None
    if not any(sample.images for sample in samples):
        samples = [replace(sample, images=sample.arrays) for sample in samples]
    usable = [(sample, images) for sample in samples if (images := _choose(sample, wanted))]
    if samples and not usable:
        fields = Counter(name or "(no extension)" for sample in samples for name in sample.fields)
        what = f"the field {image_key}" if image_key else "an image field"
        raise Unusable(
            f"has no sample with {what}. Its fields are "
            f"{', '.join(sorted(name for name, _ in fields.most_common(8)))}; if one of them "
            "holds an encoded image, name it with --image-key"
        )
    if len({len(images) for _, images in usable}) > 1:
        raise Unusable("mixes single images with pairs; choose one field with --image-key")
    kind = "pairs" if usable and len(usable[0][1]) == 2 else "images"
    labels = [NO_LABEL if sample.label is None else sample.label for sample, _ in usable]
    rows = [
        (sample.key.encode(), label, *zip(*images, strict=True))
        for (sample, images), label in zip(usable, labels, strict=True)
    ]
    table = io.BytesIO()
    longest = max((len(sample.key.encode()) for sample, _ in usable), default=1)
    np.save(table, np.array(rows, offsets_dtype(kind, longest)))
    bad_labels = sum(sample.label is None for sample, _ in usable)
    classes = max(labels, default=NO_LABEL) + 1
    return Scan(table.getvalue(), kind, len(rows), classes, len(samples) - len(rows), bad_labels)


def _samples(stream: TarStream, wanted: list[str]) -> list[_Sample]:
    """A sample's fields need not be neighbours, as they are not in the output of `tar c`."""
    samples: list[_Sample] = []
    latest: dict[str, _Sample] = {}
    repeats: Counter[str] = Counter()
    stored: dict[str, _Member] = {}
    labels: dict[str, int | None] = {}
    for member, tar in members(stream):
        key, name = key_and_field(member.name)
        hidden = not key.rpartition("/")[2] or "__MACOSX/" in key
        if hidden or member.issparse() or not (member.isfile() or member.islnk()):
            continue
        if key not in latest or name in latest[key].fields:
            repeats[key] += 1
            # No key has a dot in its last part, so this one is new.
            latest[key] = _Sample(key if repeats[key] == 1 else f"{key}.{repeats[key]}")
            samples.append(latest[key])
        sample = latest[key]
        sample.fields.add(name)
        if _place(name, wanted) is not None:
            if image := stored.get(member.linkname) if member.islnk() else _measure(member, tar):
                sample.images[name] = stored[member.name] = image
        elif not wanted and name.rpartition(".")[2] == "npy" and member.isfile():
            if member.size <= LARGEST_IMAGE and (array := _measure(member, tar, _ARRAY)):
                sample.arrays[name] = array
        elif name == "cls":
            label = labels.get(member.linkname) if member.islnk() else _label(member, tar)
            sample.label = labels[member.name] = label
    return samples


def _place(name: str, wanted: list[str]) -> int | None:
    """Return how early a field comes among those wanted, or None if it is no image of ours."""
    stem, _, extension = name.rpartition(".")
    is_image = IMAGE_EXTENSION.fullmatch(extension)
    if not wanted:
        return 0 if is_image else None
    return next((n for n, w in enumerate(wanted) if w == name or (is_image and w == stem)), None)


def _measure(
    member: tarfile.TarInfo, tar: tarfile.TarFile, start: re.Pattern[bytes] | None = None
) -> _Member | None:
    """Return None unless the file has this `start`."""
    check_image(member)
    crc32 = zlib.crc32(head := tar.fileobj.read(min(256, member.size)))
    if start and not start.match(head):
        return None
    for done in range(len(head), member.size, CHUNK):
        crc32 = zlib.crc32(tar.fileobj.read(min(CHUNK, member.size - done)), crc32)
    return _Member(member.offset_data, member.size, crc32)


def _label(member: tarfile.TarInfo, tar: tarfile.TarFile) -> int | None:
    text = tar.fileobj.read(min(member.size, 64)).decode("utf-8-sig", "replace").strip()
    if not (number := re.fullmatch(r"(-?[0-9]+)(\.0*)?", text)) or int(number[1]) >= MOST_CLASSES:
        return None
    return max(int(number[1]), NO_LABEL)


def _choose(sample: _Sample, wanted: list[str]) -> list[_Member]:
    names = list(sample.images)
    if wanted and names:
        first = min(_place(name, wanted) or 0 for name in names)
        names = [name for name in names if _place(name, wanted) == first]
    elif sides := sorted(name for name in names if name.rpartition(".")[0] in _SIDES):
        if tuple(name.rpartition(".")[0] for name in sides) == _SIDES:
            return [sample.images[name] for name in sides]
        if len(sides) == 1:
            return []  # half a pair
    if len(names) > 1:
        raise Unusable(
            f"has several images in sample {sample.key} ({', '.join(sorted(names)[:8])}); "
            "name the field to use with --image-key"
        )
    return [sample.images[name] for name in names]
