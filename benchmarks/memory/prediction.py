"""Peak memory and time of segmenting a scene of 10,000 px square.

    python -m benchmarks.memory.prediction FOLDER [ARCH]

FOLDER needs 2 GB. The scene is a tiled 16-bit GeoTIFF of four bands. The segmenter has 12 classes,
and trains for one step on tiles of 256 px. Memory is the proportional size of the command and its
worker together, so that the pages which they share count once.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile

from benchmarks.support.commands import peak_memory, run_outrigger

SIDE, TILE, BANDS, CLASSES = 10_000, 256, 4, 12
HOW = {"photometric": "minisblack", "planarconfig": "contig"}


def tile(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 4000, (TILE, TILE, BANDS), np.uint16)


def train(folder: Path, arch: str) -> Path:
    stripes = (np.indices((TILE, TILE))[0] * CLASSES // TILE).astype(np.uint8)
    for name in ("images", "masks"):
        (folder / "set" / name).mkdir(parents=True)
    for number in range(10):
        tifffile.imwrite(folder / f"set/images/{number}.tif", tile(number), **HOW)
        tifffile.imwrite(folder / f"set/masks/{number}.tif", stripes)
    flags = "-a", arch, "--cropsize", TILE, "--iters", 1, "-b", 2, "--cache-dir", folder / "cache"
    run = folder / "run"
    run_outrigger("finetune", "none", "--data", folder / "set", "--output-dir", run, *flags)
    return run


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        folder = Path(name)
        run = train(folder, sys.argv[2] if len(sys.argv) > 2 else "test_resnet")
        tiles = map(tile, range((-(-SIDE // TILE)) ** 2))
        shape, place = (SIDE, SIDE, BANDS), [(33550, "d", 3, (10, 10, 0), True)]
        scene = folder / "scene.tif"
        tifffile.imwrite(
            scene, tiles, shape=shape, dtype=np.uint16, tile=(TILE, TILE), extratags=place, **HOW
        )
        print(peak_memory("predict", run, scene, "--output", folder / "masks", forks=True))
        assert tifffile.imread(folder / "masks/scene.tif").shape == (SIDE, SIDE)
