"""The colour changes, blur and solarization of the loader, for a whole batch on its device.

The amounts are drawn on the host, so no step here waits for the device.
"""

import torch
from torch import Tensor

from outrigger.data.async_copies import upload
from outrigger.data.augmentations import LUMA, Adjustment
from outrigger.data.views import Draw, View


def augment(crops: Tensor, view: View, draws: list[Draw]) -> Tensor:
    """Return `(rows, H, W, channels)` views of such crops, each as its draw says.

    Crops of levels have their gain and contrast already, and are changed in place.
    """
    is_photos = crops.dtype == torch.uint8
    if not any(drawn.jitter or drawn.grey or drawn.sigma or drawn.solarize for drawn in draws):
        return crops if is_photos else crops.clamp_(0, 255)
    x = _jitter(crops.float(), view, draws) if is_photos else crops
    if not is_photos and x.shape[3] == 3 and any(drawn.changes_colours for drawn in draws):
        x = recolour(x, view, draws)
    if sigmas := {row: drawn.sigma for row, drawn in enumerate(draws) if drawn.sigma}:
        rows = upload(torch.tensor(list(sigmas)), x.device)
        x.index_copy_(0, rows, _blur(x.index_select(0, rows), torch.tensor([*sigmas.values()])))
    x = x.round_() if is_photos else x.clamp_(0, 255)
    if any(drawn.solarize for drawn in draws):
        thresholds = _each_row([view.solarize_threshold if d.solarize else 256 for d in draws], x)
        x = torch.where(x >= thresholds, 255 - x, x)
    return x.to(crops.dtype)


def recolour(x: Tensor, view: View, draws: list[Draw]) -> Tensor:
    """Apply saturation, hue and greyscale to RGB levels, without clipping.

    The host calls it too, so it uses no operation whose rounding depends on the threads.
    """

    def towards_grey(x: Tensor, kept: list[float]) -> Tensor:
        red, green, blue = (x[..., n, None] * weight for n, weight in enumerate(LUMA))
        grey = red + green + blue
        return grey + (x - grey) * _each_row(kept, x)

    steps = [{} if drawn.grey and view.grey_first else dict(drawn.jitter) for drawn in draws]
    x = towards_grey(x, [step.get("saturation", 1) for step in steps])
    return towards_grey(_turn_hues(x, steps), [not drawn.grey for drawn in draws])


def _jitter(x: Tensor, view: View, draws: list[Draw]) -> Tensor:
    """The colour jitter and greyscale of photos, as `augmentations.py` has them."""
    luma = upload(torch.tensor(LUMA), x.device)

    def grey(x: Tensor) -> Tensor:
        return x.lerp((x @ luma)[..., None], _each_row([drawn.grey for drawn in draws], x))

    x = grey(x) if view.grey_first else x
    for turn in range(max(len(drawn.jitter) for drawn in draws)):
        steps = [dict(drawn.jitter[turn : turn + 1]) for drawn in draws]
        brightness, contrast, saturation = (
            _each_row([step.get(name, 1.0) for step in steps], x)
            for name in ("brightness", "contrast", "saturation")
        )
        levels = (x @ luma)[..., None]
        rest = (1 - saturation) * levels + (1 - contrast) * levels.mean((1, 2), keepdim=True)
        x = torch.addcmul(rest, x, brightness * contrast * saturation).clamp_(0, 255)
        x = _turn_hues(x, steps)
    return x if view.grey_first else grey(x)


def _each_row(values: list[float], x: Tensor) -> Tensor:
    return upload(torch.tensor(values, dtype=torch.float32), x.device).view(-1, 1, 1, 1)


def _turn_hues(x: Tensor, steps: list[dict[Adjustment, float]]) -> Tensor:
    if turns := {row: step["hue"] for row, step in enumerate(steps) if "hue" in step}:
        rows = upload(torch.tensor(list(turns)), x.device)
        x.index_copy_(0, rows, _turn_hue(x.index_select(0, rows), _each_row([*turns.values()], x)))
    return x


def _turn_hue(x: Tensor, turns: Tensor) -> Tensor:
    """Through HSV, with the hue in sixths of a turn."""
    highest = x.amax(dim=3, keepdim=True)
    chroma = highest - x.amin(dim=3, keepdim=True)
    red, green, blue = (x / chroma.clamp(min=1e-6)).split(1, dim=3)
    is_red, is_green, _ = (x == highest).split(1, dim=3)
    hue = torch.where(is_red, green - blue, torch.where(is_green, 2 + blue - red, 4 + red - green))
    places = (hue + 6 * turns + torch.arange(5, 0, -2, device=x.device)) % 6
    return highest - chroma * torch.minimum(places, 4 - places).clamp_(0, 1)


def _blur(x: Tensor, sigmas: Tensor) -> Tensor:
    """As two products with band matrices: a convolution would be tuned anew for each row count."""
    radii = (3 * sigmas).round()
    offsets = torch.arange(-int(radii.max()), int(radii.max()) + 1)
    taps = (-0.5 * (offsets / sigmas[:, None]) ** 2).exp() * (offsets.abs() <= radii[:, None])
    taps = upload(taps / taps.sum(dim=1, keepdim=True), x.device)
    for _ in range(2):  # down the columns, and then along the rows
        side = x.shape[1]
        period = max(2 * side - 2, 1)
        sources = (torch.arange(side)[:, None] + offsets) % period
        sources = upload(torch.minimum(sources, period - sources), x.device)  # reflected
        shape = len(x), side, len(offsets)
        band = x.new_zeros(len(x), side, side)
        band.scatter_add_(2, sources.expand(shape), taps[:, None].expand(shape))
        x = (band @ x.flatten(2)).view(x.shape).transpose(1, 2).contiguous()
    return x
