import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from outrigger_data.images.decoding import MAX_PIXELS, UnreadableImage, decode

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8)


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    image = Image.fromarray(PIXELS)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(image, exif=exif))))
    assert np.array_equal(decode(saved(image, format, exif=exif, lossless=True)), expected)


def test_broken_exif_does_not_spoil_the_pixels():
    assert np.array_equal(decode(saved(Image.fromarray(PIXELS), exif=b"Exif\0\0nonsense")), PIXELS)


@pytest.mark.parametrize(
    ("values", "dtype", "format"),
    [
        ([0, 13107, 65535], np.uint16, "PNG"),
        ([0, 13107, 65535], ">u2", "TIFF"),
        ([0, 819, 4095], np.uint16, "PNG"),
        ([0, 205, 1023], np.int32, "TIFF"),
        ([np.nan, 0.2, 1], np.float32, "TIFF"),
    ],
)
def test_deep_grey_is_scaled_and_not_clipped(values, dtype, format):
    pixels = decode(saved(Image.fromarray(np.array([values], dtype)), format))
    assert pixels.tolist() == [[[0] * 3, [51] * 3, [255] * 3]]


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("1", 1, "PNG", [255, 255, 255]),
        ("L", 90, "PNG", [90, 90, 90]),
        ("P", (10, 200, 30), "GIF", [10, 200, 30]),
        ("CMYK", (0, 255, 255, 0), "JPEG", [255, 0, 0]),
        ("RGBA", (9, 9, 9, 0), "PNG", [255, 255, 255]),
        ("RGBA", (0, 0, 255, 51), "PNG", [204, 204, 255]),
        ("LA", (40, 255), "PNG", [40, 40, 40]),
    ],
)
def test_every_mode_becomes_its_rgb_colour(mode, colour, format, expected):
    pixels = decode(saved(Image.new(mode, (8, 6), colour), format))
    assert (pixels.shape, pixels.dtype) == ((6, 8, 3), np.uint8)
    assert (pixels == expected).all()


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("white", [255, 4095, 65535])
def test_deep_colour_is_scaled_like_deep_grey(suffix, white):
    uint16 = np.rint(PIXELS[..., ::-1] * (white / 255)).astype(np.uint16)
    assert np.array_equal(decode(cv2.imencode(suffix, uint16)[1].tobytes()), PIXELS)


def test_deep_colour_keeps_its_transparency():
    uint16 = np.array([[[0, 819, 4095, 65535], [9, 9, 9, 0]]], np.uint16)
    assert decode(cv2.imencode(".png", uint16)[1].tobytes()).tolist() == [[[255, 51, 0], [255] * 3]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_colour_is_turned_once(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    expected = decode(saved(Image.fromarray(PIXELS), exif=exif))
    uint16 = PIXELS.astype("<u2")

    png = cv2.imencode(".png", uint16[..., ::-1])[1].tobytes()
    body = b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    assert np.array_equal(decode(png[:33] + chunk + png[33:]), expected)

    tags = {256: 56, 257: 40, 258: 16, 262: 2, 273: 8, 274: orientation, 277: 3, 279: uint16.nbytes}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    tiff = b"II*\0" + struct.pack("<I", 8 + uint16.nbytes) + uint16.tobytes() + directory
    assert np.array_equal(decode(tiff), expected)


def test_an_mpo_gives_its_first_frame():
    black, white = Image.new("RGB", (8, 8)), Image.new("RGB", (8, 8), "white")
    assert decode(saved(white, "MPO", save_all=True, append_images=[black])).min() == 255


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_a_truncated_file_is_unreadable(format):
    data = saved(Image.fromarray(PIXELS), format)
    with pytest.raises(UnreadableImage):
        decode(data[: len(data) * 2 // 3])


def test_a_jpeg_with_a_hole_in_the_middle_is_unreadable():
    data = saved(Image.fromarray(PIXELS), "JPEG")
    with pytest.raises(UnreadableImage, match="damaged"):
        decode(data[:900] + data[-2:])


@pytest.mark.parametrize("data", [b"", b"<html>404</html>", saved(Image.new("L", (4, 4)), "EPS")])
def test_what_is_not_a_raster_image_is_unreadable(data):
    with pytest.raises(UnreadableImage, match=r"empty|known format"):
        decode(data)


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(UnreadableImage, match=f"{MAX_PIXELS:,} pixels"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_real_awkward_images_are_upright_and_visible(shared_data):
    decoded = {file.name: decode(file.read_bytes()) for file in (shared_data / "awkward").iterdir()}
    assert len(decoded) == 21
    assert {(pixels.dtype.name, pixels.shape[2]) for pixels in decoded.values()} == {("uint8", 3)}
    for name in ("hopper_orientation_3.jpg", "hopper_orientation_6.jpg", "hopper.gif"):
        assert np.abs(decoded[name].astype(int) - decoded["hopper.png"]).mean() < 10
    uint16 = decoded["16bit.cropped.tif"]  # 291 to 694, of 1023
    assert (uint16.min(), uint16.max()) == (73, 173)
