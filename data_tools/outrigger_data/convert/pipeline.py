"""What every source shares: shuffle, read in parallel, count what is left out, and write."""

from array import array
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypedDict

import numpy as np

from outrigger_data.convert.image_files import MEASURED, OTHER_BANDS, Preparation, Probe
from outrigger_data.convert.pixel_sampling import MOST_PIECES, PHOTO, format_of, sample_pixels
from outrigger_data.convert.pseudonyms import Pseudonyms
from outrigger_data.convert.spool import Spool
from outrigger_data.convert.validation_split import digest, fingerprint, groups_of, held_out
from outrigger_data.errors import UserError, some
from outrigger_data.images import measurements
from outrigger_data.images.measurements import Measurement
from outrigger_data.images.pixel_format import PixelChoices, PixelFormat
from outrigger_data.images.pixel_survey import FIRST_LOOK, IMAGES, sampled, survey
from outrigger_data.images.source_images import Measured, Reading
from outrigger_data.process_pool import Item, Result, ordered_map
from outrigger_data.progress import Observer, Skip
from outrigger_data.shards.index import KINDS, NO_LABEL, Index, MaskValue
from outrigger_data.shards.staging import check_output, staged
from outrigger_data.shards.writer import MAX_BYTES, MAX_SAMPLES, Sample, write_index, write_shards

MOST_MISFITS = 20
"""So many files with other bands are a part of the data set, if they are also 1% of those read."""


@dataclass(frozen=True)
class Summary:
    index: Index
    skipped: Counter[str]
    """How many inputs were left out, by cause."""
    notes: list[str]
    facts: list[tuple[str, str]]
    """Further rows of the table that describes the data set."""
    val_index: Index | None = None


class Options(TypedDict, total=False):
    """The keywords of every `shard_*` function; `Conversion` has the defaults."""

    max_samples: int
    max_bytes: int
    resize: int | None
    pixels: PixelChoices
    val_share: float | None
    val_out: Path | None
    seed: int
    workers: int
    overwrite: bool
    strict: bool
    observer: Observer


@dataclass(frozen=True)
class Inputs(Generic[Item]):
    """What a source holds. `item` and `probe` run in this process, and make work for others."""

    item: Callable[[int], Item]
    total: int
    probe: Callable[[Item], Probe]
    """Names the item's image, for the survey of pixels and the search for copies."""
    labels: Sequence[int] | None = None
    groups: Sequence[int] | None = None
    """Items of one group show one scene, and must not be split between the two sets."""


@dataclass
class Conversion:
    out: Path
    max_samples: int = MAX_SAMPLES
    max_bytes: int = MAX_BYTES
    resize: int | None = None
    pixels: PixelChoices = field(default_factory=PixelChoices)
    val_share: float | None = None
    val_out: Path | None = None
    seed: int = 0
    workers: int = 0
    overwrite: bool = False
    strict: bool = False
    observer: Observer = field(default_factory=Observer)
    notes: list[str] = field(default_factory=list, init=False)
    facts: list[tuple[str, str]] = field(default_factory=list, init=False)
    skipped: Counter[str] = field(default_factory=Counter, init=False)
    mask_values: list[MaskValue] | None = field(default=None, init=False)
    source_prefix: str = field(default="", init=False)

    def __post_init__(self) -> None:
        if (self.val_share is None) != (self.val_out is None):
            raise UserError("--val-share and --val-out go together; give both")
        if len({out.resolve() for out in self.outs}) < len(self.outs):
            raise UserError(
                f"--val-out is {self.out} itself; give the validation set its own folder"
            )
        for out in self.outs:
            check_output(out, self.overwrite)  # now, and not after a long scan of the source
        self.first_skip: Skip | None = None
        self._remarks: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self.pseudonyms = Pseudonyms()
        self._preparation: Preparation | None = None
        self._among_photos: list[Measurement] = []

    @property
    def outs(self) -> list[Path]:
        return [self.out, self.val_out] if self.val_out else [self.out]

    def skip(self, skip: Skip) -> None:
        if self.strict:
            raise UserError(f"{skip}; fix it, or leave out --strict to skip it")
        self.first_skip = self.first_skip or skip
        self.skipped[skip.cause] += 1
        self.observer.skipped(skip)

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item], total: int, stage: str
    ) -> Generator[Result, None, None]:
        """Yield the results in order, less those for which `function` raised `Skip`."""
        with closing(self._numbered(function, items, total, stage)) as results:
            yield from (result for _, result in results)

    def preparation(self, inputs: Inputs[Item]) -> Preparation:
        """Survey the first of the shuffled inputs, once. A set of photos costs a few headers."""
        if self._preparation is None:
            format = self._survey(inputs)
            if not format and self.pixels.measured not in (None, 1, 3):
                raise UserError(
                    f"--range-from is for images of {self.pixels.measured} bands, and most of "
                    "these lack them; name data from the same instrument, or leave it out"
                )
            reading = Reading(self.pixels, format.measured if format else 3)
            self._preparation = Preparation(self.resize, reading, format)
        return self._preparation

    def write(
        self,
        read: Callable[[Preparation, Item], Sample],
        inputs: Inputs[Item],
        *,
        kind: str = "images",
        classes: Sequence[str] = (),
    ) -> Summary:
        """Write a sample for each input, shuffled. Workers run only `read`."""
        is_grouped = inputs.groups and len(set(inputs.groups)) < inputs.total
        shared = inputs.groups if is_grouped and KINDS[kind].serves_as == "images" else None

        def samples(order: np.ndarray) -> Generator[Sample, None, None]:
            for number, sample in self._prepared(read, inputs, order, "writing shards"):
                yield replace(sample, group=int(shared[number])) if shared else sample

        self.preparation(inputs)  # a mistake in the flags shows before the search for copies
        groups = self._with_copies(inputs) if self.val_share else range(inputs.total)
        return self._write(samples, inputs.labels, groups, kind, classes)

    def write_tiles(
        self,
        cut: Callable[[Preparation, Item], tuple[list[Sample], int]],
        inputs: Inputs[Item],
        *,
        kind: str = "images",
        classes: Sequence[str] = (),
    ) -> Summary:
        """Write the tiles of all inputs, shuffled. `cut` also counts the empty ones."""
        labels, groups, empty = array("q"), array("q"), 0
        contents = Counter[int]()  # the same for two copies of a scene
        with Spool[Sample](self.out) as spool:
            order = np.arange(inputs.total)
            for number, (tiles, none) in self._prepared(cut, inputs, order, "cutting tiles"):
                empty += none
                for tile in tiles:
                    groups.append(inputs.groups[number] if inputs.groups else number)
                    spool.append(replace(tile, group=groups[-1]))
                    labels.append(NO_LABEL if tile.label is None else tile.label)
                    contents[groups[-1]] += digest(tile.images[0])
            if empty and not groups:
                raise UserError(
                    f"all {empty:,} tiles are empty; check --range, or pass --keep-empty"
                )
            self.facts.append(("empty tiles", f"{empty:,} left out"))

            def samples(order: np.ndarray) -> Generator[Sample, None, None]:
                return (spool[n] for n in self.observer.track(order, len(order), "writing shards"))

            return self._write(samples, labels, groups_of(map(contents.get, groups)), kind, classes)

    def _with_copies(self, inputs: Inputs[Item]) -> list[int]:
        """Return each item's group, where groups that show the same image have become one."""
        groups = inputs.groups or range(inputs.total)
        own, counts = np.unique(groups, return_counts=True)
        # A volume's first and last slices are often blank.
        middles = np.argsort(groups, kind="stable")[counts.cumsum() - 1 - counts // 2]
        members = dict(zip(own.tolist(), middles.tolist(), strict=True))
        probes = (inputs.probe(inputs.item(number)) for number in members.values())
        found = self.map(partial(fingerprint, self.pixels), probes, len(members), "finding copies")
        contents = {g: -1 - g if x is None else x for g, x in zip(members, found, strict=True)}
        return groups_of(map(contents.get, groups))

    def _write(
        self,
        samples: Callable[[np.ndarray], Generator[Sample, None, None]],
        labels: Sequence[int] | None,
        groups: Sequence[int],
        kind: str,
        classes: Sequence[str],
    ) -> Summary:
        """Neither set appears until both are complete."""
        classes = list(map(self.pseudonyms.for_class, classes))
        orders = [order := self._shuffled(total := len(groups))]
        if self.val_share is not None and total:
            own = np.full(total, NO_LABEL) if labels is None else np.asarray(labels)
            is_val = held_out(self.val_share, own, np.asarray(groups), self.seed)
            if not is_val.any():
                raise UserError(
                    f"--val-share {self.val_share:g} of {len(set(groups)):,} images leaves none "
                    "for validation, as each class keeps one for training, and an image's copies "
                    "and tiles stay together; raise the share, or shard other images as the "
                    "validation set"
                )
            orders = [order[~is_val[order]], order[is_val[order]]]
            if rare := [classes[n] for n in np.setdiff1d(own, [*own[is_val], NO_LABEL])]:
                self.notes.append(f"classes too small to have a validation image: {some(rare)}")
        with ExitStack() as stack:
            written = []
            for out, part in zip(self.outs, orders, strict=False):
                folder = stack.enter_context(staged(out, self.overwrite))
                with closing(samples(part)) as stream:
                    noted = map(self._noted, stream)
                    shards = write_shards(noted, folder, kind, self.max_samples, self.max_bytes)
                if not shards:
                    why = f" ({self.first_skip})" if self.first_skip else ""
                    raise UserError(f"no sample was usable{why}, so nothing was written to {out}")
                written.append((out, folder, shards))
            pixels = self._format_stored()
            indexes = [
                Index(out, kind, list(classes), shards, None, pixels, not pixels, self.mask_values)
                for out, _, shards in written
            ]
            for index, (_, folder, _) in zip(indexes, written, strict=True):
                write_index(index, folder)
        self.notes += [
            f"{text}: {n:,}, first {self._examples[text]}" for text, n in self._remarks.items()
        ]
        return Summary(indexes[0], self.skipped, self.notes, self.facts, *indexes[1:])

    def _noted(self, sample: Sample) -> Sample:
        sample = replace(sample, source=self.pseudonyms.applied(self.source_prefix + sample.source))
        for remark in sample.remarks:
            self._remarks[remark] += 1
            self._examples.setdefault(remark, sample.source)
        assert self._preparation
        if not self._preparation.format and len(self._among_photos) < IMAGES:
            is_measured = any(remark.startswith(MEASURED) for remark in sample.remarks)
            found = map(measurements.decode, sample.images) if is_measured else ()
            self._among_photos += [sampled(image) for image in found if image]
        return sample

    def _survey(self, inputs: Inputs[Item]) -> PixelFormat | None:
        """Return None unless most of the images are measured."""
        order = self._shuffled(inputs.total)[:IMAGES].tolist()
        pieces = min(MOST_PIECES, IMAGES // max(1, len(order)))
        sample = partial(sample_pixels, Reading(self.pixels), pieces)

        def probes(numbers: list[int]) -> Iterable[Probe]:
            return (inputs.probe(inputs.item(number)) for number in numbers)

        glance = partial(sample_pixels, Reading(self.pixels), 1)
        if all(glance(probe) == PHOTO for probe in probes(order[:FIRST_LOOK])):
            return None
        seen = list(self.map(sample, probes(order), len(order), "surveying the images"))
        found = [one for one in seen if isinstance(one, Measured)]
        if len(found) <= sum(isinstance(one, str) for one in seen):
            return None
        return format_of(found, self.pixels)

    def _format_stored(self) -> PixelFormat | None:
        types = sum(remark.startswith(MEASURED) for remark in self._remarks)
        assert self._preparation
        format = self._preparation.format or survey(
            self._among_photos, self.pixels, among_photos=True
        )
        if types > 1 and format and format.range:
            self.notes.append(
                "images of several types share one range; shard them apart if their units differ"
            )
        if self.pixels.range and not types:
            self.notes.append("no image has more than 8 bits, so the range changed nothing")
        if format and format.nodata is not None and self.pixels.nodata is None:
            self.notes.append(f"took {format.nodata:.0f} as an untagged fill value; see --nodata")
        return format

    def _shuffled(self, total: int) -> np.ndarray:
        # RandomState, because NumPy promises that its stream will never change.
        return np.random.RandomState(self.seed).permutation(total)

    def _prepared(
        self,
        read: Callable[[Preparation, Item], Result],
        inputs: Inputs[Item],
        order: np.ndarray,
        stage: str,
    ) -> Generator[tuple[int, Result], None, None]:
        work = partial(read, self.preparation(inputs))
        items = (inputs.item(int(number)) for number in order)
        with closing(self._numbered(work, items, len(order), stage)) as results:
            yield from ((int(order[place]), result) for place, result in results)

    def _numbered(
        self, function: Callable[[Item], Result], items: Iterable[Item], total: int, stage: str
    ) -> Generator[tuple[int, Result], None, None]:
        workers = min(self.workers, total // 16)  # a worker takes a moment to start
        with closing(ordered_map(partial(_attempt, function), items, workers)) as results:
            for place, result in enumerate(self.observer.track(results, total, stage)):
                if not isinstance(result, Skip):
                    yield place, result
                    continue
                if result.cause == OTHER_BANDS and self._are_many_misfits(place, total):
                    raise UserError(str(result))
                self.skip(result)

    def _are_many_misfits(self, done: int, total: int) -> bool:
        """Where `--bands` fits some images, it has said which belong to the data set."""
        if self.pixels.bands and self._preparation and self._preparation.format:
            return False
        return self.skipped[OTHER_BANDS] + 1 >= max(min(MOST_MISFITS, total / 2), done / 100)


def _attempt(function: Callable[[Item], Result], item: Item) -> Result | Skip:
    try:
        return function(item)
    except Skip as error:
        return Skip(*error.args)  # a copy, without the traceback that keeps the pixels alive
