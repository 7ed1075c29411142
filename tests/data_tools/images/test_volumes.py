"""The readers of DICOM, NIfTI, NumPy arrays and TIFF stacks."""

import gzip
import io

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.volumes.dicom import read_frames, stacked
from outrigger_data.images.volumes.nifti import read_nifti
from outrigger_data.images.volumes.numpy_arrays import UnclearAxes, read_npy
from outrigger_data.images.volumes.tiff_stacks import read_stack
from support.volume_samples import NIBABEL, PYDICOM, SERIES_AFFINE, dicom, nifti, npy, voxels

VOXELS = voxels()


def from_dicom(*files):
    return stacked([frame for data in files for frame in read_frames(io.BytesIO(data))])[0]


def sample(name):
    return from_dicom((PYDICOM / f"{name}.dcm").read_bytes())


def cut(volume):
    return np.stack([one.values for one in volume.slices()]).squeeze()


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


MR_SMALL = "", "_implicit", "_bigendian", "_RLE", "_jp2klossless", "_jpeg_ls_lossless", "_padded"


@pytest.mark.parametrize(
    ("name", "shape", "ends", "mean"),
    [
        ("CT_small", (128, 128), (-896, 1167), -119.074),
        *((f"MR_small{syntax}", (64, 64), (127, 2145), 518.881) for syntax in MR_SMALL),
        ("JPGExtended", (1024, 256), (0, 264), None),
        ("SC_rgb_jpeg_gdcm", (100, 100, 3), (0, 255), 127.7),
        ("J2K_pixelrep_mismatch", (512, 512), (-2000, 1896), -658.437),
        ("examples_ybr_color", (30, 240, 320, 3), None, None),
        ("examples_palette", (350, 800, 3), None, None),
        ("rtdose", (15, 10, 10), None, None),
    ],
)
def test_pydicoms_samples_have_their_known_values(name, shape, ends, mean):
    values = cut(sample(name))
    assert values.shape == shape and values.dtype.isnative and values.dtype.kind in "iu"
    assert ends is None or (values.min(), values.max()) == ends
    assert mean is None or values.mean() == pytest.approx(mean, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        *((f"SC_rgb_{name}", 0) for name in ("jpeg_gdcm", "rle", "gdcm_KY")),
        *((f"SC_rgb_jls_lossy_{name}", 3) for name in ("line", "sample")),
        *((f"SC_rgb_dcmtk_+eb+{name}", 8) for name in ("cr", "cy+n1", "cy+s4")),
        ("SC_ybr_full_422_uncompressed", 8),
    ],
)
def test_colours_are_converted_once(name, tolerance):
    stripes = cut(sample(name))[5:60:20, 50].astype(int)
    assert np.abs(stripes - 255 * np.eye(3)).max() <= tolerance


def test_padding_is_nodata_with_a_tag_or_without():
    assert sample("693_J2KI").nodata == -3024
    assert sample("J2K_pixelrep_mismatch").nodata == -2000
    stored = VOXELS[0].copy()
    stored[0, :3] = -2000, -1990, -1900
    tags = {"PixelPaddingValue": ("US", 63536), "PixelPaddingRangeLimit": ("SS", -1950)}
    volume = from_dicom(
        dicom(stored, **tags, RescaleSlope=1, RescaleIntercept=-1024),
        dicom(stored, **tags, RescaleSlope=1, RescaleIntercept=0, ImagePositionPatient=[0, 0, 1]),
    )
    for one in volume.slices():
        assert np.argwhere(np.isnan(one.floats()))[:, 1].tolist() == [0, 1]


def test_each_slice_has_its_own_rescale_and_the_smallest_exact_type():
    def rescaled(*slopes):
        tags = (
            {"RescaleSlope": slope, "RescaleIntercept": -1024, "ImagePositionPatient": [0, 0, z]}
            for z, slope in enumerate(slopes)
        )
        return cut(from_dicom(*(dicom(VOXELS[0].astype("u2"), **own) for own in tags)))

    for slopes, dtype in [((1, 2), "i2"), ((1, 100), "i4"), ((1, 0.25), "f4")]:
        values = rescaled(*slopes)
        assert values.dtype == dtype
        assert np.array_equal(values, [VOXELS[0] * float(slope) - 1024 for slope in slopes])


def test_a_modality_lut_and_monochrome1():
    table = np.arange(4096, dtype="<u2") * 16
    lut = item(LUTDescriptor=[4096, 0, 16])
    lut[0].add_new("LUTData", "OW", table.tobytes())
    lut[0]["LUTDescriptor"].VR = "US"
    tags = {"Modality": "CR", "PhotometricInterpretation": "MONOCHROME1"}
    (image,) = from_dicom(dicom(VOXELS[0], ModalityLUTSequence=lut, **tags)).slices()
    assert np.array_equal(image.values[..., 0], VOXELS[0].astype(int) * 16)
    assert image.inverted and image.scale == "image"


def test_an_enhanced_file_has_its_rescale_and_positions_in_functional_groups():
    def frame(z):
        return item(
            PlanePositionSequence=item(ImagePositionPatient=[0, 0, -z]),
            PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=-z),
        )[0]

    data = dicom(
        VOXELS,
        ImageOrientationPatient=None,
        ImagePositionPatient=None,
        PerFrameFunctionalGroupsSequence=[frame(z) for z in range(5)],
        SharedFunctionalGroupsSequence=item(
            PlaneOrientationSequence=item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])
        ),
    )
    assert np.array_equal(cut(from_dicom(data)), (VOXELS - np.arange(5)[:, None, None])[::-1])


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (
            uid.JPEGLosslessSV1,
            lambda x: imagecodecs.jpeg8_encode(x, lossless=True, bitspersample=12),
        ),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.HTJ2KLossless, lambda x: imagecodecs.htj2k_encode(x.view("i2") << 4 >> 4)),
    ],
    ids=["lossless JPEG", "JPEG-LS", "HTJ2K"],
)
def test_compressed_values_get_their_sign(syntax, encode):
    signed = VOXELS[0] - 1000
    dataset = pydicom.dcmread(io.BytesIO(dicom(signed, BitsStored=12, HighBit=11)))
    dataset.PixelData = encapsulate([bytes(encode(signed.view("u2") & 0xFFF))])
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(file := io.BytesIO())
    assert np.array_equal(cut(from_dicom(file.getvalue())), signed)


def test_a_series_is_sorted_by_position_and_turned_upright():
    files = [file.read_bytes() for file in sorted(PYDICOM.glob("dicomdirtests/98892001/CT5N/*"))]
    by_instance = sorted(
        map(pydicom.dcmread, map(io.BytesIO, files)), key=lambda x: x.InstanceNumber
    )
    expected = [one.pixel_array + int(one.RescaleIntercept) for one in by_instance[::-1]]
    assert np.array_equal(cut(from_dicom(*files)), expected)
    prone = dicom(VOXELS[0, ::-1, ::-1], ImageOrientationPatient=[-1, 0, 0, 0, -1, 0])
    assert np.array_equal(cut(from_dicom(prone)), VOXELS[0])
    for usual in ([0, 1, 0, 0, 0, -1], [1, 0, 0, 0, 0, -1]):  # sagittal and coronal
        data = dicom(VOXELS[0], ImageOrientationPatient=usual)
        assert np.array_equal(cut(from_dicom(data)), VOXELS[0])


@pytest.mark.parametrize(
    ("name", "shape", "mean"),
    [
        ("anatomical.nii", (25, 41, 33), 8401.067),
        ("functional.nii", (60, 21, 17), 3637.409),
        ("example4d.nii.gz", (48, 96, 128), 172.908),
    ],
)
def test_nibabels_samples_have_their_known_values(name, shape, mean):
    with (NIBABEL / name).open("rb") as stream:
        volume = read_nifti(stream)
    values, source = cut(volume), nibabel.load(NIBABEL / name).get_fdata()
    assert values.shape == shape and values.dtype.isnative and volume.scale == "image"
    assert values.mean(dtype=float) == pytest.approx(mean, abs=1e-3)
    assert np.array_equal(values, source.T[..., ::-1, :].reshape(shape).astype(values.dtype))


def test_nan_stays_out_of_a_volumes_range():
    volume = read_nifti(io.BytesIO((NIBABEL / "resampled_anat_moved.nii").read_bytes()))
    assert np.isnan(cut(volume)).sum() == 153
    (((low, high),),) = {one.volume_range for one in volume.slices()}
    assert np.nanmin(volume.values) <= low + 1 < high - 1 <= np.nanmax(volume.values)


@pytest.mark.parametrize("codes", ["RAS", "LPI", "SLA", "PIR"])
def test_a_nifti_file_gives_the_same_slices_however_it_is_stored(codes):
    assert np.array_equal(cut(read_nifti(io.BytesIO(nifti(VOXELS, codes)))), VOXELS)
    thick_rows = SERIES_AFFINE * [1, 20, 1, 1]
    coronal = read_nifti(io.BytesIO(nifti(VOXELS, codes, thick_rows)))
    assert np.array_equal(cut(coronal), VOXELS[::-1].transpose(1, 0, 2))


def test_hounsfield_units_tell_ct():
    padded = np.where(VOXELS < 400, -3024, VOXELS - 1424).astype("i2")
    found = [read_nifti(io.BytesIO(nifti(x))) for x in (padded, VOXELS, VOXELS * 4 - 4000)]
    assert [(x.scale, x.nodata) for x in found] == [("set", -3024), *[("image", None)] * 2]


@pytest.mark.parametrize(
    ("shape", "flags", "expected"),
    [
        ((20, 24), {}, (1, 20, 24, 1)),
        ((20, 24, 13), {}, (1, 20, 24, 13)),
        ((2, 20, 24), {}, (1, 20, 24, 2)),
        ((17, 20, 24), {}, (17, 20, 24, 1)),
        ((6, 20, 24, 3), {}, (6, 20, 24, 3)),
        ((13, 20, 24), {"has_bands": True}, (1, 20, 24, 13)),
        ((13, 20, 24), {"axes": "ZYX"}, (13, 20, 24, 1)),
        ((20, 20, 30), {"axes": "YXZ"}, (30, 20, 20, 1)),
        ((13, 20, 24), {}, "`--axes ZYX` if it has 13 slices, or `--axes CYX`"),
        ((20, 20, 30), {}, "`--axes YXZ` if it has 30 slices, or `--axes YXC`"),
    ],
)
def test_an_arrays_shape_tells_its_axes(shape, flags, expected):
    file = io.BytesIO(npy(voxels(shape=shape, dtype=">i2")))
    if isinstance(expected, str):
        with pytest.raises(UnclearAxes, match=expected):
            read_npy(file, **flags)
    else:
        assert np.stack([one.values for one in read_npy(file, **flags).slices()]).shape == expected


def test_a_stacks_channels_are_bands_and_its_other_axes_slices():
    values = voxels(shape=(2, 3, 5, 12, 10), high=255, dtype="u1")
    lookup = np.tile(np.arange(256, dtype="u2") * 257, (3, 1))
    for stored, options in [
        (values, {"imagej": True, "colormap": lookup, "metadata": {"axes": "TZCYX"}}),
        (values, {"imagej": True, "truncate": True, "metadata": {"axes": "TZCYX"}}),
        (values.transpose(2, 0, 1, 3, 4), {"ome": True, "metadata": {"axes": "CTZYX"}}),
    ]:
        tifffile.imwrite(file := io.BytesIO(), stored, **options)
        expected = values.reshape(6, 5, 12, 10).transpose(0, 2, 3, 1)
        assert np.array_equal(cut(read_stack(file)), expected)


def test_a_stack_is_turned_upright_and_loses_its_alpha():
    rgb = voxels(shape=(5, 12, 10, 3), dtype="u2")
    rgba = np.concatenate([rgb, np.full_like(rgb[..., :1], 65535)], axis=3)
    tifffile.imwrite(file := io.BytesIO(), rgba, photometric="rgb", extratags=[(274, "H", 1, 6)])
    assert np.array_equal(cut(read_stack(file, "ZYX")), np.rot90(rgb, -1, (1, 2)))


def test_damage_and_excess_are_refused_with_their_cause():
    whole = nifti(VOXELS)
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    for read, data, cause in [
        (read_frames, (PYDICOM / "MR_truncated.dcm").read_bytes(), "cut short"),
        (read_frames, dicom(VOXELS, NumberOfFrames=10**8), "over the limit of 4 GiB"),
        (read_nifti, whole[:-200], "damaged"),
        (read_nifti, whole[:-8] + bytes(4) + whole[-4:], "CRC"),
        (read_nifti, b"<html>", "no NIfTI header"),
        (read_nifti, gzip.compress(header.binaryblock + bytes(300)), "over the limit of 4 GiB"),
        (read_npy, npy(np.array([[{}, {}]] * 2)), "holds object"),
        (read_npy, npy(VOXELS[0])[:-9], "damaged"),
    ]:
        with pytest.raises(UnreadableImage, match=cause):
            read(io.BytesIO(data))
