"""A DICOM file's stored values. imagecodecs decodes what pydicom needs further packages for."""

from typing import Any

import numpy as np

from outrigger_data.images.decoding import UnreadableImage


def stored_frames(dataset: Any) -> np.ndarray:
    """Return `(frames, rows, columns, samples)`, with signs extended, and YBR as RGB."""
    from pydicom import uid

    syntax = dataset.file_meta.TransferSyntaxUID
    shape = -1, dataset.Rows, dataset.Columns, dataset.get("SamplesPerPixel", 1)
    is_8_bit_jpeg = syntax == uid.JPEGBaseline8Bit or (
        syntax == uid.JPEGExtended12Bit and dataset.BitsStored == 8
    )
    if syntax in uid.UncompressedTransferSyntaxes + uid.RLETransferSyntaxes or is_8_bit_jpeg:
        return dataset.pixel_array.reshape(shape)
    if syntax not in (
        *uid.JPEGTransferSyntaxes,
        *uid.JPEGLSTransferSyntaxes,
        *uid.JPEG2000TransferSyntaxes,
    ):
        name = syntax.name if syntax in uid.AllTransferSyntaxes else "an unknown transfer syntax"
        raise UnreadableImage(f"it is compressed with {name}; export it uncompressed")
    from pydicom.encaps import generate_frames
    from pydicom.pixels import convert_color_space

    count = frame_count(dataset)
    encoded = generate_frames(dataset.PixelData, number_of_frames=count)
    frames = np.stack([_decoded(frame, dataset) for frame in encoded]).reshape(count, *shape[1:])
    if dataset.PhotometricInterpretation in ("YBR_FULL", "YBR_FULL_422"):
        return convert_color_space(frames, "YBR_FULL", "RGB")
    return frames  # JPEG 2000's decoder has undone YBR_ICT and YBR_RCT


def frame_count(dataset: Any) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _decoded(frame: bytes, dataset: Any) -> np.ndarray:
    import imagecodecs
    from pydicom import uid
    from pydicom.pixels.utils import get_j2k_parameters

    syntax, bits = dataset.file_meta.TransferSyntaxUID, dataset.BitsStored
    if syntax in uid.JPEG2000TransferSyntaxes:
        values = imagecodecs.jpeg2k_decode(frame, planar=False)
        bits = get_j2k_parameters(frame).get("precision", bits)
    elif syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(frame)
    else:
        space = "RGB" if dataset.SamplesPerPixel == 3 else None  # the same twice converts nothing
        values = imagecodecs.jpeg_decode(frame, colorspace=space, outcolorspace=space)
    if values.shape[:2] != (dataset.Rows, dataset.Columns):
        raise UnreadableImage("damaged DICOM file: its pixels have another size than its header")
    # The header's sign holds, whatever the codestream says.
    values = values.astype(f"{'ui'[dataset.PixelRepresentation]}{values.itemsize}")
    unused = max(0, 8 * values.itemsize - bits)
    return values << unused >> unused
