"""A large scene in the model's pixel format, read a strip at a time and one strip ahead."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial

import numpy as np

from outrigger.evaluation.prediction.decoding import model_pixels, skip_if_unfit
from outrigger.evaluation.prediction.inputs import Files
from outrigger.evaluation.preprocessing import read_as_trained
from outrigger.evaluation.segmenting import ReadRows
from outrigger.models.encoder_spec import EncoderSpec
from outrigger_data.convert.image_files import open_file
from outrigger_data.convert.pixel_sampling import scene_range
from outrigger_data.convert.tiling import with_range
from outrigger_data.images.measurements import upright
from outrigger_data.images.pixel_format import PixelChoices
from outrigger_data.images.rasters import Box
from outrigger_data.images.source_images import open_source
from outrigger_data.limits import LARGEST_WHOLE_SCENE

LEAST_ROWS, MOST_ROWS = 256, 1024
"""Of a strip, which is otherwise a whole number of the file's own strips or tiles."""


@contextmanager
def open_scene(
    file: Files, spec: EncoderSpec, is_georeferenced: bool
) -> Iterator[tuple[tuple[int, int], ReadRows]]:
    """Give its upright height and width, and what reads its rows. Both may raise `Skip`.

    Georeferencing describes the pixels as they are stored, so such a scene is not turned.
    """
    format = spec.pixel_format
    with ExitStack() as stack:
        with skip_if_unfit(file.paths[0]):
            stream = stack.enter_context(open_file(file.contents[0]))
            opened = lru_cache(1)(partial(open_source, stream, most_pixels=LARGEST_WHOLE_SCENE))
            _, reading, bands = read_as_trained(
                lambda how: opened(how).read(Box(0, 0, 1, 1)), spec.trained_on, PixelChoices()
            )
            source = opened(reading)
            has_range = format and format.range and format.dtype != "uint8"
            own_range = (
                None if has_range else scene_range(source, format.nodata if format else None)
            )
        if is_georeferenced:
            source.raster.turn = None
        raster = source.raster
        grid = np.broadcast_arrays(np.arange(raster.height)[:, None], np.arange(raster.width))
        stored_rows, stored_columns = (upright(one, raster.turn) for one in grid)
        height, width = stored_rows.shape
        step = min(-(-LEAST_ROWS // raster.segment[0]) * raster.segment[0], MOST_ROWS)

        def read_strip(top: int) -> np.ndarray:
            corners = [top, min(top + step, height) - 1], [0, -1]
            (y, bottom), (x, right) = (
                sorted(one[corners].tolist()) for one in (stored_rows, stored_columns)
            )
            with skip_if_unfit(file.paths[0]):
                picture = source.read(Box(y, x, bottom + 1 - y, right + 1 - x))
                return model_pixels(with_range(picture, own_range), bands, spec)

        thread = stack.enter_context(ThreadPoolExecutor(1))
        coming, held = thread.submit(read_strip, 0), dict[int, np.ndarray]()

        def read(top: int, bottom: int) -> np.ndarray:
            nonlocal coming, held
            held = {start: strip for start, strip in held.items() if start + step > top}
            for start in range(top - top % step, bottom, step):
                if start not in held:
                    held[start] = coming.result()
                    if start + step < height:
                        coming = thread.submit(read_strip, start + step)
            return np.concatenate(
                [strip[max(top - n, 0) : bottom - n] for n, strip in held.items()]
            )

        yield (height, width), read
