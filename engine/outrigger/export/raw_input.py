"""A model's pixel format outside Outrigger: as layers for ONNX, and as Python for the card."""

import textwrap

import numpy as np
import torch
from torch import Tensor, nn

from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.encoders import noise
from outrigger_data.images.measurements import USUAL_NODATA
from outrigger_data.images.pixel_format import PixelFormat
from outrigger_data.images.robust_ranges import PERCENTILES


def measured_format(spec: EncoderSpec) -> PixelFormat | None:
    """None for a model that takes 8-bit RGB photos as they are."""
    format = spec.pixel_format
    is_plain = format and format.is_photos and format.bands in ((1,), (1, 2, 3))
    return None if is_plain else format


def _fills(format: PixelFormat) -> list[float]:
    if format.nodata is None:
        return list(USUAL_NODATA)
    with np.errstate(over="ignore"):  # the card compares in float64, where -999.9 is another number
        stored = float(np.float32(format.nodata))
    is_rounded = format.dtype == "float32" and abs(stored) < 1e38
    return [stored if is_rounded else format.nodata]


class RawInput(nn.Module):
    """An encoder behind `PixelFormat.levels` and the normalisation."""

    places: Tensor
    mean: Tensor
    std: Tensor
    ranges: Tensor

    def __init__(self, encoder: nn.Module, spec: EncoderSpec, format: PixelFormat) -> None:
        super().__init__()
        self.encoder, self.format = encoder, format
        self.register_buffer("places", torch.tensor(format.bands) - 1)
        self.register_buffer("mean", torch.tensor(spec.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(spec.std).view(-1, 1, 1))
        unknown = [(torch.nan, torch.nan)] * len(format.bands)
        self.register_buffer("ranges", torch.tensor(format.range or unknown, dtype=torch.float32))

    def example(self, size: int, images: int) -> Tensor:
        """Return noise that covers each band's range."""
        values = noise(self.format.measured, size, images)
        if self.format.range:
            low, high = self.ranges.T[..., None, None]
            values[:, self.places] = low + (high - low) * (0.5 + values[:, self.places] / 4)
        return values

    def forward(self, values: Tensor, ranges: Tensor | None = None) -> Tensor:
        """`values` is `(batch, measured, H, W)`. `ranges`, `(bands, 2)`, replace each image's."""
        values = values.index_select(1, self.places)
        missing = ~(values.abs() < 1e38)
        filled = torch.stack([values == fill for fill in _fills(self.format)]).any(dim=0)
        missing = missing | (filled.all(1, True) if self.format.dtype == "uint8" else filled)
        low, high = (self.ranges if ranges is None else ranges).T[..., None]
        if self.format.scale == "image":
            own_low, own_high = _own_ranges(values.flatten(2), missing.flatten(2))
            low, high = own_low.where(low.isnan(), low), own_high.where(high.isnan(), high)
        levels = ((values - low[..., None]) / (high - low)[..., None]).clamp(0, 1)
        return self.encoder((levels.masked_fill(missing, 0) - self.mean) / self.std)


def _own_ranges(values: Tensor, missing: Tensor) -> tuple[Tensor, Tensor]:
    """`robust_range` of all pixels: from `(batch, bands, pixels)` to two `(batch, bands, 1)`."""
    ordered = values.masked_fill(missing, torch.inf).sort(dim=2).values
    last = ((~missing).sum(dim=2, keepdim=True) - 1).clamp(min=0)
    low, high, least, most = (
        ordered.gather(2, (last * (percent / 100)).round().long())
        for percent in (*PERCENTILES, 0, 100)
    )
    for wider in ((least, most), ((2 * least).clamp(max=0), (2 * least).clamp(min=0))):
        low, high = low.where(low < high, wider[0]), high.where(low < high, wider[1])
    return low, high.where(low < high, low + 1)


def preparing_code(spec: EncoderSpec, format: PixelFormat, crop_pct: float) -> list[str]:
    """Return a function that does to an image's values what `outrigger embed` does."""

    def array(values: object) -> str:
        return "\n    ".join(textwrap.wrap(f"np.array({values})", 88, subsequent_indent="    "))

    if format.range:
        arguments, ends = "values", f"{array([list(pair) for pair in format.range])}.T"
    else:
        arguments = "values, volume=None"
        whole = "values if volume is None else bands_of(volume)"
        how = f'{list(PERCENTILES)}, (0, 1), method="nearest"'
        ends = f"np.nanpercentile(\n        {whole}, {how}\n    )"
    filled = f"np.isin(values, {_fills(format)})"
    filled += ".all(axis=2, keepdims=True)" * (format.dtype == "uint8")
    return f'''
import numpy as np, torch
from torchvision.transforms.functional import center_crop, resize


def bands_of(values):
    values = np.asarray(values, float).reshape(*values.shape[:2], {format.measured})
    values = values[..., {array(list(format.bands))} - 1]
    return np.where(~(abs(values) < 1e38) | {filled}, np.nan, values)


def prepare({arguments}):
    """From an image's values, (height, width, {format.measured}), to the model's input."""
    values = bands_of(values)
    low, high = {ends}
    levels = np.nan_to_num(((values - low) / (high - low)).clip(0, 1))
    pixels = resize(torch.from_numpy(levels).permute(2, 0, 1), {int(spec.cropsize / crop_pct)})
    mean = torch.tensor({array(list(spec.mean))})
    std = torch.tensor({array(list(spec.std))})
    pixels = (center_crop(pixels, {spec.cropsize}) - mean[:, None, None]) / std[:, None, None]
    return pixels[None].float()
'''.splitlines()
