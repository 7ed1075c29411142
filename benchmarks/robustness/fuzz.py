"""Fuzz one of the parsers that we wrote, guided by coverage. Needs `pip install atheris`.

    python -m benchmarks.robustness.fuzz tars|patterns|indexes|recipes FOLDER [--seconds 600]

An input may be read, or refused with one line. Any other exception is a finding, as is an input
that takes over 2 s of CPU time or 1 GB of memory. The first input of each kind is kept in FOLDER.
No URL is contacted, no command is run, and no file outside a scratch folder is read as data.
"""

import argparse
import glob
import gzip
import io
import logging
import os
import random
import re
import resource
import shutil
import signal
import sys
import tarfile
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import atheris
import numpy as np
import psutil
import torch  # noqa: F401  (imported first, so that it is not instrumented)

PARSERS = ["outrigger_data", "outrigger.settings", "outrigger.training.recipes"]
del sys.modules["tarfile"]
with atheris.instrument_imports(
    include=[*PARSERS, "braceexpand", "tarfile"], enable_loader_override=False
):
    from outrigger.data.dataset import Dataset
    from outrigger.evaluation.labels import read_labels
    from outrigger.training import recipes
    from outrigger_data import terminal
    from outrigger_data.errors import UserError
    from outrigger_data.images.decoding import UnreadableImage
    from outrigger_data.shards import inspection, tar_scanning
    from outrigger_data.storage import brace_expansion, data_patterns, stores, tar_streams
    from outrigger_data.storage.access import Access

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests/stored/v1"
SECONDS_AN_INPUT, BYTES_AN_INPUT = 2, 1 << 30

NUMBERS = ["0", "-1", "1", "7", "1.5", "1e400", "2000000000", "-2000000000", "9" * 20, "9" * 5000]
VALUES = [*NUMBERS, "null", "true", "[]", "{}", '""', '"x"', "[1]", "[[]]", '{"a": 1}', "NaN"]
STRINGS = ['"\\u0000"', '"\\ud800"', '"\\u001b[2J"', '"."', '"\\n"', '"s3://b/k"', "[" * 101]
YAML = [
    *("&a ", "*a", "&a [*a]", "<<: ", "? ", "- ", "\n", ": ", "---\n", "%YAML 1.1\n---\n", "~x"),
    *(f"!!{tag} " for tag in ("int", "float", "bool", "binary", "set", "omap", "pairs", "map")),
    *("!!timestamp ", "2024-13-45", "0x", "0o9", "1:30:00", ".inf", "1_", "x" * 300, "pipe:"),
]
PATTERN = [*"{},*?[]/\0\n@#~", "..", "**", "{0..999}", "{a..z}", "{,}", "://", "{" * 400, "}" * 400]
GLOBS = ["*/" * 1500, "**/" * 40]
HEADER = [
    *("77777777777", "\x80\0\0\0\0\0\0\x19\0\0\0\0", "\xff" * 10 + "\xfe\0", "-1000", *"xgLKS125"),
    *("size", "path", "linkpath", "GNU.sparse.map", "GNU.sparse.size", "hdrcharset", "cls"),
]


class TooSlow(BaseException):
    pass


def tar_of(members: dict[str, bytes], format: int) -> bytes:
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=format) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.pax_headers = len(content), {"size": str(len(content))}
            tar.addfile(member, io.BytesIO(content))
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.LNKTYPE, next(iter(members))
        tar.addfile(link)
        return data.getvalue() + bytes(2 * tarfile.BLOCKSIZE)


def with_checksums(data: bytes) -> bytes:
    """Or nearly every change to a header would be refused for its checksum alone."""
    blocks = [data[start : start + 512] for start in range(0, len(data), 512)]
    return b"".join(
        b[:148] + b"%06o\0 " % (256 + sum(b[:148] + b[156:])) + b[156:] if b"ustar" in b else b
        for b in blocks
    )


def scan_tar(data: bytes) -> None:
    """Each row of the table must lie within the tar."""
    data = with_checksums(data)
    stored = gzip.compress(data, 1) if len(data) % 2 else data
    found = tar_scanning.scan(tar_streams.TarStream(iter([stored])), None)
    table = np.load(io.BytesIO(found.table))
    assert (table["offset"] + table["size"] <= len(data)).all()
    assert len(found.table) <= 1000 * len(data)


def expand_pattern(data: bytes) -> None:
    data_patterns.expand([os.fsdecode(data)], 0)


def open_index(data: bytes) -> None:
    """An index that is accepted must lead to every sample that it counts."""
    folder = Path("adopted" if b"adopted" in data else "shards")
    (folder / "index.json").write_bytes(data)
    dataset = Dataset([folder], Access(cache_dir=Path("cache").absolute()))
    inspection.inspect(dataset.sets[0])
    with redirect_stdout(io.StringIO()):
        terminal.print_dataset(dataset.sets[0])
    dataset.check_files()
    dataset.fingerprint()
    assert len(read_labels(dataset).values) == len(dataset)
    for position in (0, len(dataset) - 1):
        dataset.read(position)


def resolve_recipe(data: bytes) -> None:
    """Settings that are accepted must come back from their own `config.yaml`."""
    (file := Path("recipe.yaml")).write_bytes(data)
    settings = recipes.resolve({"output_dir": "run"}, file)
    assert settings.scaled_lr >= 0
    file.write_text(recipes.to_yaml(settings), "utf-8")
    try:
        recipes.resolve({}, file)
    except UserError as error:
        raise AssertionError("config.yaml cannot be read") from error


def targets() -> dict[str, tuple[Callable[[bytes], None], list[bytes], list[str]]]:
    """Each parser, with sound inputs to start from and words to put into them."""
    images = {"a.png": b"png", "a.cls": b"3", "é" * 60 + "/b.jpg": b"jpg", "b.json": b"{}"}
    pairs = {"0.anchor.png": b"a", "0.nonanchor.png": b"n"}
    formats = tarfile.GNU_FORMAT, tarfile.PAX_FORMAT
    sources = [
        *("shards/{0..1}.tar", "{shards,adopted}/*.t[ag]?", "**/{00..10..2}.tar", "shards"),
        *("https://u:p@host.invalid/{a,b{1..3}}.tar?x=1", "s3://b/*.tar", "pipe:cat {0..3}.tar"),
    ]
    texts = [(STORED / "run/config.yaml").read_bytes()] + [
        file.read_bytes() + b"data: [d]\n" + b"distill: t\n" * file.name.startswith("seed")
        for file in ROOT.glob("launch/recipes/*.yaml")
    ]
    return {
        "tars": (scan_tar, [tar_of(m, f) for m in (images, pairs) for f in formats], HEADER),
        "patterns": (expand_pattern, [source.encode() for source in sources], PATTERN + GLOBS),
        "indexes": (
            open_index,
            [(STORED / name / "index.json").read_bytes() for name in ("shards", "adopted")],
            [*VALUES, *STRINGS, "[" * 3000],
        ),
        "recipes": (resolve_recipe, texts, VALUES + STRINGS + YAML),
    }


def mutator(words: list[str], in_place: bool) -> Callable[[bytes, int, int], bytes]:
    """Half of the changes are libFuzzer's, and half put an awkward word in place of a value."""

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        draw = random.Random(seed)
        found = re.finditer(rb'(?:\[[^][{]*\]|"[^"]*"|[\w.-]+)(:?)', data)
        values = [match for match in found if not match[1]]
        if draw.random() < 0.5 or not values:
            return atheris.Mutate(data, most)
        start, end = draw.choice(values).span()
        word = draw.choice(draw.choice([words, words, NUMBERS])).encode("latin-1")
        end = start + len(word) if in_place else draw.choice([start, end, end])
        return (data[:start] + word + data[end:])[:most]

    return mutate


def confine(scratch: Path) -> None:
    """Make everything outside `scratch` missing, and cap the memory."""

    def missing(file: stores.File, *_: object) -> NoReturn:
        raise stores.Missing(f"{file} is missing")

    def inside(path: object) -> bool:
        return Path(os.path.abspath(str(path))).is_relative_to(scratch)  # noqa: PTH100

    def matches(pattern: str, root_dir: Path, **options: Any) -> list[str]:
        within = inside(root_dir / pattern) and ".." not in pattern
        return glob.glob(pattern, root_dir=root_dir, **options) if within else []  # noqa: PTH207

    def refuse(event: str, _: object) -> None:
        if event.startswith(("socket.", "subprocess.", "os.system")):
            raise RuntimeError(f"the fuzzer must not reach {event}")

    opened = stores.Local.opened
    data_patterns.glob = SimpleNamespace(glob=matches)
    stores.Local.opened = lambda file: opened(file) if inside(file) else missing(file)
    data_patterns.Http.stat = data_patterns.Http.pieces = missing
    data_patterns.Bucket._call = data_patterns.Pipe.pieces = missing
    sys.addaudithook(refuse)
    os.environ["HOME"] = str(scratch)
    os.chdir(scratch)
    cap = psutil.Process().memory_info().data + BYTES_AN_INPUT
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))


def too_slow(*_: object) -> NoReturn:
    raise TooSlow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parser", choices=targets())
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--seconds", type=int, default=600)
    args = parser.parse_args()
    read, seeds, words = targets()[args.parser]
    (corpus := args.folder / f"{args.parser}-corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    scratch = Path(tempfile.mkdtemp(prefix="scratch-", dir=args.folder))
    for name in ("shards", "adopted"):
        shutil.copytree(STORED / name, scratch / name)
    brace_expansion.MOST_SHARDS = 1000  # a million names are allowed, and rightly take longer
    logging.disable()
    confine(scratch)
    read(seeds[0])  # if even this is refused, nothing would be tested
    signal.signal(signal.SIGPROF, too_slow)
    seen: set[tuple[object, ...]] = set()

    def attempt(data: bytes) -> None:
        try:
            signal.setitimer(signal.ITIMER_PROF, SECONDS_AN_INPUT)
            try:
                read(data)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except (UserError, OSError, UnreadableImage):
            pass
        except (Exception, TooSlow) as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if frame.filename.startswith(str(ROOT))][-2:]
            if (kind := (type(error), *(frame.lineno for frame in last))) not in seen:
                seen.add(kind)
                file = args.folder / f"{args.parser}-{time.time_ns()}"
                file.write_bytes(data)
                where = ", ".join(f"{frame.name}:{frame.lineno}" for frame in last)
                print(f"FOUND {file.name} in {where}: {error!a:.200}", flush=True)

    flags = f"-max_total_time={args.seconds} -max_len=16384 -len_control=0 -rss_limit_mb=0"
    mutate = mutator(words, in_place=read is scan_tar)
    atheris.Setup([sys.argv[0], str(corpus), *flags.split()], attempt, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
