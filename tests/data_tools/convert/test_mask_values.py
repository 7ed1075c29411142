"""However a mask was stored and named, its classes are those that were drawn."""

import io
import re

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import outrigger
from outrigger_data.errors import UserError
from outrigger_data.images.stored_masks import decode_classes
from support.mask_samples import COLOURS, PHOTO, stripes
from support.shard_samples import encoded, put, stock_samples


def tiff(values, nodata=None, **options):
    tags = [(42113, "s", 0, str(nodata))] if nodata is not None else []
    tifffile.imwrite(buffer := io.BytesIO(), values, extratags=tags, **options)
    return buffer.getvalue()


def shard(source, out, **options):
    return outrigger.shard(source, out, kind="segmentation", progress=False, **options)


def classes(written):
    """Return each photo's class of every pixel, with None where it is ignored."""
    names = np.array([*written.classes, None])
    return {s["source"]: names[decode_classes(s["mask.png"])] for s in stock_samples(written.path)}


def read(folder, mask, **options):
    put(folder / "images/a.png", encoded(PHOTO))
    put(folder / "masks/a.tif", mask if isinstance(mask, bytes) else encoded(mask))
    return classes(shard(folder, folder / "out", overwrite=True, **options))["images/a.png"]


def coloured(*colours, dtype=np.uint8):
    return np.array(colours, dtype)[stripes(*range(len(colours)))]


def pages(*masks, format):
    first, *rest = map(Image.fromarray, masks)
    return encoded(first, format, save_all=True, append_images=rest)


def smoothed(mask, how):
    return np.asarray(Image.fromarray(mask).resize((30, 20), how))


UINT16 = stripes(0, 1, 2, 3, 5000, dtype="u2")
PALETTE = np.tile(COLOURS.T.astype("u2") * 257, 64)
DISC = (np.hypot(*(np.indices((32, 48)) - [[[16]], [[24]]])) < 11).astype(np.uint8) * 255
STORED = {
    "min-is-white": (tiff(stripes(255, 0), photometric="miniswhite"), "255 0"),
    "1 bit, min-is-white": (tiff(stripes(1, 0, dtype=bool)), "255 0"),
    "fax": (encoded(stripes(1, 0, dtype=bool), "TIFF", compression="group4"), "255 0"),
    "2 bits": (tiff(stripes(3, 2, 0), bitspersample=2), "3 2 0"),
    "nodata -9999": (tiff(stripes(-9999, 1, 0, dtype="i2"), -9999), "- 1 0"),
    "nodata 99": (tiff(stripes(99, 1, 0), 99), "- 1 0"),
    "nodata 0": (tiff(stripes(0, 1, 2), 0), "- 1 2"),
    "nodata 0 beside one value": (tiff(stripes(0, 1), 0), "0 1"),
    "nodata 255 beside levels": (tiff(stripes(255, 100, 0), 255), "- 100 0"),
    "nodata beside white": (tiff(stripes(-9999, 255, 0, dtype="i2")), "- 255 0"),
    "nodata with a palette": (tiff(stripes(3, 1, 0), 3, colormap=PALETTE), "- 1 0"),
    "float fills": (tiff(stripes(np.nan, -3.4e38, -0.5, 1, 0, dtype="f4"), -0.5), "- - - 1 0"),
    "ignore indices": (tiff(stripes(-1, -100, -(2**31), 1, 0, dtype="i4")), "- - - 1 0"),
    "-1 and 1": (tiff(stripes(-1, 1, dtype="i1")), "-1 1"),
    "int64": (tiff(stripes(2**40, -(2**63), 1, 0, dtype="i8")), f"{2**40} - 1 0"),
    "uint64": (tiff(stripes(2**64 - 1, 1, 0, dtype="u8"), byteorder=">"), "- 1 0"),
    "16-bit RGB": (imagecodecs.png_encode(np.dstack([UINT16] * 3)), "0 1 2 3 5000"),
    "16-bit red": (
        tiff(np.dstack([UINT16, UINT16 * 0, UINT16 * 0]), photometric="rgb"),
        "0 #010000 #020000 #030000 5000,0,0",
    ),
    "white among colours": (coloured((255,) * 3, (0, 0, 255), (0,) * 3), "255 #0000ff 0"),
    "black on transparent": (coloured((0, 0, 0, 255), (0, 0, 0, 0)), "255 0"),
    "black and red on transparent": (
        coloured((0, 0, 0, 255), (9, 0, 0, 255), (7, 7, 7, 0)),
        "#000000 #090000 0",
    ),
}


def test_a_mask_has_its_stored_values_and_its_nodata_is_void(tmp_path):
    for case, (mask, expected) in STORED.items():
        row = read(tmp_path, mask)[0, : len(expected.split())]
        assert " ".join(name or "-" for name in row) == expected, case


def test_nodata_stays_void_under_ignore_and_makes_no_pair(tmp_path):
    mask = tiff(stripes(99, 11, 1, 0), 99)
    assert read(tmp_path, mask, ignore=[11])[0, :4].tolist() == [None, None, "1", "0"]
    pairs = outrigger.shard(tmp_path, tmp_path / "pairs", kind="masks")
    assert pairs.facts["per class"] == "1: 1; 11: 1"
    put(names := tmp_path / "names.txt", b"0 soil\n1 crop\n11 Crop\n99 weed")
    assert read(tmp_path, mask, classes=names)[0, :4].tolist() == ["weed", "crop", "crop", "soil"]


def test_a_16_bit_colour_is_known_by_its_8_bit_one(tmp_path):
    mask = imagecodecs.png_encode(coloured((128, 64, 0), (0, 0, 0), dtype="u2") * 257)
    put(names := tmp_path / "names.txt", b"0 0 0 soil\n128 64 0 road")
    assert read(tmp_path, mask, classes=names)[0, :2].tolist() == ["road", "soil"]


def test_a_smoothed_black_and_white_mask_has_two_classes(tmp_path):
    masks = [smoothed(DISC, Image.Resampling[how]) for how in ("BILINEAR", "BICUBIC", "LANCZOS")]
    masks += [smoothed(DISC[::4, ::4], Image.Resampling.BILINEAR), np.dstack([masks[0]] * 3)]
    for mask in masks:
        grey = np.atleast_3d(mask)[..., 0]
        assert len(np.unique(grey)) > 10
        assert np.array_equal(read(tmp_path, mask), np.where(grey > 127, "255", "0"))
        pairs = outrigger.shard(tmp_path, tmp_path / "pairs", kind="masks", overwrite=True)
        assert pairs.facts["per class"] == "255: 1"


def test_a_mask_that_cannot_be_known_is_refused(tmp_path):
    layers = [stripes(1, 0), stripes(0, 1, 0), stripes(0, 0, 1, 0), stripes(0, 0, 0, 1, 0)]
    appended = io.BytesIO()
    with tifffile.TiffWriter(appended) as writer:
        for layer in layers[:3]:
            writer.write(layer)
    levels = np.where(np.arange(48) < 14, 100, DISC).astype(np.uint8)
    for mask, message in [
        *((pages(*layers[:3], format=one), "it has 3 pages") for one in ("TIFF", "PNG")),
        (appended.getvalue(), "it has 3 pages"),
        (tiff(np.dstack(layers), photometric="rgb"), "4 bands that are not colours"),
        (tiff(np.dstack(layers[:2]), planarconfig="contig"), "2 bands that are not colours"),
        (tiff(stripes(255, 0), compression="jpeg"), "lossy mask"),
        (tiff(stripes(0.5, 0, dtype="f4")), "fractions"),
        (stripes(*[255] * 5, *[127] * 15, 0), "`ignore=[]` if 255 is a class"),
        (stripes(*[255] * 4, *[170] * 8, *[85] * 8, 0), "`ignore=[]` if 255 is a class"),
        (stripes(65535, 32767, 32767, 0, dtype="u2"), "`ignore=65535` if it is void"),
        (stripes(256, 255, 254, 1, 0, dtype="u2"), "`ignore=[]` if 255 is a class"),
        (smoothed(np.eye(47, 61, dtype="u1") * 255, Image.Resampling.BILINEAR), "with smoothing"),
        (smoothed(levels, Image.Resampling.BILINEAR), "with smoothing"),
        (smoothed(COLOURS[DISC // 255], Image.Resampling.BILINEAR), "with smoothing"),
    ]:
        with pytest.raises(UserError, match=re.escape(message)):
            read(tmp_path, mask)
    assert read(tmp_path, stripes(255, 127, 0), ignore=[])[0, :3].tolist() == ["255", "127", "0"]


def test_a_palette_with_black_elsewhere_than_0_needs_ignore_for_pairs(tmp_path):
    mask = Image.fromarray(stripes(0, 0, 1))
    mask.putpalette(COLOURS[[1, 0]].tobytes())
    read(tmp_path, encoded(mask))
    with pytest.raises(UserError, match="`ignore=0` or `ignore='#000000'`"):
        outrigger.shard(tmp_path, tmp_path / "pairs", kind="masks")


def scenes(folder, photo, mask, names=("a1", "a1_2", "a10")):
    """Write masks whose first pixel tells them apart. Return that pixel's class, by photo."""
    for value, name in enumerate(names, start=1):
        put(folder / photo.format(name), encoded(PHOTO))
        put(folder / mask.format(name), encoded(stripes(value, 0)))
    return {photo.format(name): str(value) for value, name in enumerate(names, start=1)}


def first_pixels(written):
    return {source: mask[0, 0] for source, mask in classes(written).items()}


def test_masks_pair_with_their_photos_by_any_usual_name(tmp_path):
    masks = (
        "{}_mask.png {}-Label.png {}_segmentation.png {}.jpg.png mask_{}.png {}_L.png {}_1stHO.png"
    )
    forms = [("images/{}.jpg", f"masks/{mask}") for mask in masks.split()]
    forms += [("images/img_{}.jpg", "masks/seg_{}.png"), ("images/{}_sat.jpg", "masks/{}_gt.png")]
    for number, form in enumerate(forms):
        expected = scenes(tmp_path / str(number), *form)
        written = shard(tmp_path / str(number), tmp_path / f"out{number}", strict=True)
        assert first_pixels(written) == expected, form
    expected = scenes(tmp_path, "flat/{}.jpg", "flat/{}_mask.png")
    assert first_pixels(shard(tmp_path / "flat", tmp_path / "out", strict=True)) == expected


def test_a_photo_with_two_masks_or_with_anothers_is_not_paired(tmp_path):
    expected = scenes(tmp_path, "images/{}.jpg", "masks/{}_mask.png", "abcd")
    put(tmp_path / "masks/a_mask_1.png", encoded(stripes(9, 0)))
    (tmp_path / "masks/b_mask.png").rename(tmp_path / "masks/b_flipped_mask.png")
    written = shard(tmp_path, tmp_path / "out")
    assert first_pixels(written) == {name: expected[name] for name in list(expected)[2:]}
    assert written.skipped == {"ambiguous name": 1, "missing mask": 1, "missing image": 1}


@pytest.mark.parametrize("form", ["{kind}/{split}/{{}}.png", "{split}/{kind}/{{}}.png"])
def test_the_splits_of_photos_with_masks_stay_apart(tmp_path, form):
    for split, names in (("train", "ab"), ("valid", "c")):
        scenes(tmp_path, *(form.format(kind=k, split=split) for k in ("images", "masks")), names)
    for split, count in ((None, 2), ("val", 1)):
        written = shard(tmp_path, tmp_path / "out", split=split, strict=True, overwrite=True)
        assert written.samples == count
