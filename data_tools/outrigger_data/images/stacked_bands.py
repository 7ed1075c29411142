"""A scene that is saved as one file a band, read by the window as one raster."""

from collections.abc import Sequence
from typing import IO

import numpy as np

from outrigger_data.images import decoding
from outrigger_data.images.decoding import MAX_PIXELS, UnreadableImage
from outrigger_data.images.rasters import BandStreams, Box, InMemory, Raster, open_raster


class StackedBands(Raster):
    """Coarser bands are enlarged to the finest grid by nearest neighbour, so values stay exact."""

    def __init__(self, scene: BandStreams, most_pixels: int = MAX_PIXELS) -> None:
        self._bands = [_open_band(*named, most_pixels) for named in scene.streams.items()]
        finest = max(self._bands, key=lambda band: band.height * band.width)
        for name, band in zip(scene.streams, self._bands, strict=True):
            if not _covers(band, finest):
                raise UnreadableImage(
                    f"its band {name} is {band.width} x {band.height}, which does not fit "
                    f"{finest.width} x {finest.height}"
                )
        is_shared = len({str(band.nodata) for band in self._bands}) == 1
        super().__init__(
            height=finest.height,
            width=finest.width,
            bands=len(self._bands),
            dtype=np.result_type(*(band.dtype for band in self._bands)),
            is_rgb=[name.lower() for name in scene.streams][:3] == ["red", "green", "blue"],
            inverted=finest.inverted,
            lossy=all(band.lossy for band in self._bands),
            nodata=finest.nodata if is_shared else None,
            turn=finest.turn,
        )

    @property
    def is_ordinary(self) -> bool:
        return False  # there is no one file that Pillow could read

    @property
    def segment(self) -> tuple[int, int]:
        return (
            max(band.segment[0] * self.height // band.height for band in self._bands),
            max(band.segment[1] * self.width // band.width for band in self._bands),
        )

    def read(self, box: Box, bands: Sequence[int]) -> np.ndarray:
        return self.read_valid(box, bands)[0]

    def read_valid(self, box: Box, bands: Sequence[int]) -> tuple[np.ndarray, np.ndarray | None]:
        out, valid = np.empty((box.height, box.width, len(bands)), self.dtype), None
        for place, band in enumerate(self._bands[number] for number in bands):
            rows = _nearest(box.top, box.height, band.height, self.height)
            columns = _nearest(box.left, box.width, band.width, self.width)
            top, left = int(rows[0]), int(columns[0])
            own = Box(top, left, int(rows[-1]) + 1 - top, int(columns[-1]) + 1 - left)
            values, known = band.read_valid(own, [0])
            marks = [] if known is None else [known]
            if band.mask:
                marks.append(band.mask.read(own, [0]) != 0)
            if band.nodata is not None and self.nodata is None:
                marks.append(values != band.nodata)
            out[..., place] = values[rows - top, :, 0][:, columns - left]
            for mark in marks:
                valid = np.ones(out.shape, bool) if valid is None else valid
                valid[..., place] &= mark[rows - top, :, 0][:, columns - left]
        return out, valid


def _open_band(name: str, stream: IO[bytes], most_pixels: int) -> Raster:
    try:
        if (raster := open_raster(stream, most_pixels=most_pixels)) is None:
            stream.seek(0)
            image = decoding.load(stream.read())
            values = np.asarray(image.convert("RGB") if image.mode == "P" else image)
            raster = InMemory(values, turn=decoding.upright_turn(image))
    except UnreadableImage as error:
        raise UnreadableImage(f"its band {name}: {error}") from error
    if raster.bands > 1 or raster.frames > 1:
        raise UnreadableImage(f"the file of its band {name} has several bands or pages")
    return raster


def _covers(band: Raster, finest: Raster) -> bool:
    """Whether its pixels are 1, 1.5, 2, 2.5 ... times as large, to within one of them."""
    sides = (band.height, finest.height), (band.width, finest.width)
    factor = round(2 * finest.height / band.height) / 2
    slack = factor if factor > 1 else 0
    return band.turn == finest.turn and all(abs(own * factor - n) <= slack for own, n in sides)


def _nearest(start: int, count: int, coarse: int, fine: int) -> np.ndarray:
    """Return the coarse pixel under the middle of each of these fine ones."""
    return (2 * np.arange(start, start + count) + 1) * coarse // (2 * fine)
