"""Peak memory and time of sharding a 20,000 px square TIFF and 2 GB of Parquet.

    python -m benchmarks.memory.large_files FOLDER

FOLDER needs 12 GB. Memory is the resident size of the command and its two workers together.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import simplejpeg
import tifffile
from pyarrow import parquet

from benchmarks.support.commands import peak_memory

SIDE, TILE = 20_000, 512
RANDOM = np.random.default_rng(0)


def write_scene(file: Path) -> None:
    ramp = np.arange(TILE, dtype=np.uint16)[:, None, None] * 6
    tile = ramp + RANDOM.integers(0, 200, (TILE, TILE, 3), np.uint16)
    tiles = (tile + np.uint16(n % 500) for n in range((-(-SIDE // TILE)) ** 2))
    tifffile.imwrite(file, tiles, shape=(SIDE, SIDE, 3), dtype=np.uint16, tile=(TILE, TILE))


def write_table(file: Path) -> None:
    """One row group, which is the hardest case."""
    photo = simplejpeg.encode_jpeg(RANDOM.integers(0, 256, (375, 500, 3), np.uint8), 70)
    rows = 2_000_000_000 // len(photo)
    images = [{"bytes": photo + n.to_bytes(4), "path": f"{n}.jpg"} for n in range(rows)]
    table = pa.table({"image": images, "label": np.arange(rows) % 10})
    parquet.write_table(table, file, row_group_size=rows, compression="none")


def measure(*arguments: object) -> str:
    return peak_memory("shard", *arguments, "-j", 2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        folder = Path(name)
        write_scene(scene := folder / "scene.tif")
        print("TIFF:", measure("folder", scene, folder / "tiles", "--tile", TILE), flush=True)
        write_table(table := folder / "train.parquet")
        print("Parquet:", measure("parquet", table, folder / "rows"))
