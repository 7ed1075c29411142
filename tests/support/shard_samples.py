"""Small images to shard, and reading back what was sharded."""

import io
import json

import numpy as np
import webdataset
from PIL import Image

from outrigger_data.images import measurements
from outrigger_data.images.decoding import EXTENSIONS, decode
from outrigger_data.shards.index import read_index
from outrigger_data.shards.writer import Sample


def noise(seed, size=(12, 8)):
    """Pixels that are never 0, so that black in a pair can only mean removed."""
    return np.random.default_rng(seed).integers(1, 256, (size[1], size[0], 3), dtype=np.uint8)


def encoded(pixels, format="PNG", **options):
    buffer = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer, format, **options)
    return buffer.getvalue()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def stock_samples(folder):
    """Read a data set with stock webdataset, and add each sample's `source`."""
    tars = [str(folder / shard.name) for shard in read_index(folder).shards]
    samples = webdataset.WebDataset(tars, shardshuffle=False)
    return [{**sample, **json.loads(sample["json"])} for sample in samples]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def samples(count, first=0):
    for n in range(first, first + count):
        yield Sample((encoded(noise(n, (12 + n, 30))),), ("png",), n % 3 or None, f"a.{n}.png")


def seen(folder):
    """Return each sample's pixels as the encoder's loader decodes them, by source."""
    images, format = {}, read_index(folder).pixels
    for sample in stock_samples(folder):
        field = next(name for name in EXTENSIONS.values() if name in sample)
        images[sample["source"]] = shown_in(format, sample[field])
    return images


def shown_in(format, data):
    """Return a stored image as uint8 `(height, width, channels)`."""
    if not (image := format and measurements.decode(data)):
        return decode(data)
    levels = np.rint(format.levels(image, format.bands)).astype(np.uint8)
    return np.broadcast_to(levels, (*levels.shape[:2], format.channels))


def labels_by_source(folder):
    classes = read_index(folder).classes
    return {s["source"]: "cls" in s and classes[int(s["cls"])] for s in stock_samples(folder)}
