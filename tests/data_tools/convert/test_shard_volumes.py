"""Volumes through `shard folder` and `shard segmentation`."""

import io
import logging
import shutil
import tarfile
import tracemalloc
import warnings

import numpy as np
import pydicom
import pytest
import tifffile

import outrigger
from outrigger_data.convert.pipeline import Conversion
from outrigger_data.convert.volume_patients import patient_in
from outrigger_data.convert.volume_slices import Slicing, cut_volumes
from outrigger_data.errors import UserError
from outrigger_data.images import measurements
from outrigger_data.images.stored_masks import decode_classes
from outrigger_data.shards.index import read_index
from support.shard_samples import contents, encoded, labels_by_source, put, seen, stock_samples
from support.volume_samples import PYDICOM, SERIES_AFFINE, dicom, nifti, npy, series, voxels

VOXELS = voxels()
LABELS = (VOXELS % 3).astype("u1")


def shard(folder, files, out="out", **options):
    for name, data in files.items():
        put(folder / "in" / name, data)
    return outrigger.shard(folder / "in", folder / out, **{"progress": False} | options)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def in_order(out):
    return sorted(stock_samples(out), key=lambda one: one["source"].partition("#")[::-1])


def stored(out):
    return np.stack([measurements.decode(one["tif"]).values for one in in_order(out)]).squeeze()


def appended(values):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for plane in values:
            writer.write(plane)
    return file.getvalue()


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4"])
def test_every_format_gives_the_same_slices(tmp_path, dtype):
    values = voxels(high=256, dtype=dtype)
    sources = {
        "nifti": {"a.nii.gz": nifti(values)},
        "npy": {"a.npy": npy(values)},
        "plain": {"a.tif": tiff(values)},
        "appended": {"a.tif": appended(values)},
        "imagej": {"a.tif": tiff(values, imagej=True, metadata={"axes": "ZYX"})},
        "ome": {"a.ome.tif": tiff(values, ome=True, metadata={"axes": "TYX"})},
    } | ({} if dtype == "f4" else {"dicom": series(values, "a", suffix="")})
    for name, files in sources.items():
        out = shard(tmp_path / name, files, **({"axes": "zyx"} if name == "npy" else {}))
        assert stored(out.path).dtype == dtype and np.array_equal(stored(out.path), values), name
        assert out.facts["volumes"] == "1, cut into 5 slices"


def test_a_zip_a_list_and_one_file_are_read_as_a_folder_is(tmp_path):
    folder = shard(tmp_path, series(VOXELS, ".", suffix=".7"))
    archive = shutil.make_archive(tmp_path / "in", "zip", tmp_path / "in")
    assert contents(outrigger.shard(archive, tmp_path / "zip").path) == contents(folder.path)
    put(tmp_path / "a.nii.gz", nifti(VOXELS)), put(tmp_path / "list.txt", b"a.nii.gz")
    for name in ("a.nii.gz", "list.txt"):
        assert np.array_equal(
            stored(outrigger.shard(tmp_path / name, tmp_path / name[0]).path), VOXELS
        )


def test_ct_shares_a_range_and_mr_is_scaled_by_volume(tmp_path):
    dim = VOXELS // np.arange(1, 6)[:, None, None].astype("i2")
    mr = shard(tmp_path / "mr", {"a.nii.gz": nifti(dim), "b.nii.gz": nifti(dim * np.float32(500))})
    pixels = read_index(mr.path).pixels
    means = [pixels.levels(measurements.decode(one["tif"])).mean() for one in in_order(mr.path)]
    assert means[::2] == pytest.approx(means[1::2], abs=0.1) and means[0] > 4 * means[-1]
    ct = series(VOXELS, "a", RescaleSlope=1, RescaleIntercept=-1024)
    for name, files in {"dicom": ct, "nifti": {"a.nii.gz": nifti(VOXELS - 1024)}}.items():
        ((low, high),) = read_index(shard(tmp_path / name, files).path).pixels.range
        assert -1024 < low < -1000 and 950 < high < 976


def test_an_export_of_patients_has_no_classes_and_only_its_images(tmp_path):
    for name in ("77654033/CT2", "98892001"):
        shutil.copytree(PYDICOM / "dicomdirtests" / name, tmp_path / "in" / name)
    strays = ("dicomdirtests/DICOMDIR", "rtplan.dcm", "rtdose.dcm", "test-SR.dcm")
    files = {name.rpartition("/")[2]: (PYDICOM / name).read_bytes() for name in strays}
    out = shard(tmp_path, files, strict=True)
    assert (out.samples, out.classes) == (11, []) and "--label-level" in out.facts["labels"]
    assert out.facts["volumes"] == "4, cut into 11 slices"  # the two scouts are not parallel
    forced = shard(tmp_path, {}, "forced", label_level=1)
    assert forced.classes == ["anonymous-1", "98892001"]  # the first folder is a PatientID


def test_a_patient_stays_on_one_side_with_its_class(tmp_path):
    files = {}
    for n in range(16):
        tags = {"PatientID": f"p{n // 2}", "SeriesInstanceUID": f"1.{n}", "Modality": "MR"}
        values = voxels(n)
        values[[0, -1]] = 0
        files |= series(values, f"{'ill' if n < 8 else 'well'}/s{n:02}", **tags)
    out = shard(tmp_path, files, val_share=0.25, val_out=tmp_path / "val", keep_empty=True)
    train, val = labels_by_source(out.path), labels_by_source(out.val.path)
    assert sorted(val.values()) == ["ill"] * 10 + ["well"] * 10
    patients = [{int(name.split("/")[1][1:]) // 2 for name in side} for side in (train, val)]
    assert not patients[0] & patients[1]


@pytest.mark.parametrize(
    "name",
    [
        *("sub-0{0}/{1}", "Brats_00{0}/Brats_00{0}_{1}", "b{0}_000{1}", "sub-A{0}/anat/{1}"),
        *("p{0}/T{2}w", "IXI00{0}-T{2}"),
    ],
)
def test_a_subjects_nifti_files_stay_together_and_make_no_class(tmp_path, name):
    files = {f"{name.format(n // 2, n % 2, n % 2 + 1)}.nii.gz": nifti(voxels(n)) for n in range(8)}
    out = shard(tmp_path, files, val_share=0.25, val_out=tmp_path / "val")
    held = sorted({list(files).index(x.partition("#")[0]) for x in labels_by_source(out.val.path)})
    assert out.classes == [] and len(held) == 2 and held[0] // 2 == held[1] // 2


def test_blank_slices_are_counted_and_damaged_files_skipped(tmp_path):
    values = VOXELS.copy()
    values[0], values[1] = 0, 700
    files = series(values, "a", Modality="MR") | {"b.nii.gz": nifti(VOXELS)[:-99], "c.dcm": b""}
    files["a/IM1.dcm"] = files["a/IM1.dcm"][:-30]
    out = shard(tmp_path, files)
    assert np.array_equal(stored(out.path), values[1:4])
    assert out.facts["empty slices"].startswith("1 left out")
    assert out.skipped == {"unreadable image": 2, "unreadable volume": 1}
    assert shard(tmp_path, {}, "all", keep_empty=True).samples == 4
    with pytest.raises(UserError, match=r"no image or volume was usable .*b.nii: .*NIfTI header"):
        shard(tmp_path / "none", {"b.nii": b"text"})


def test_arrays_are_images_only_alone_and_unclear_ones_stop(tmp_path):
    photo = {"a.png": encoded(LABELS[0]), "features.npy": npy(VOXELS[0])}
    assert shard(tmp_path / "photos", photo).samples == 1
    with pytest.raises(UserError, match="keep_empty is about tiles and slices"):
        shard(tmp_path / "photos", {}, "again", keep_empty=True)
    with pytest.raises(UserError, match=r"a.npy: its shape is .* if it has 5 slices"):
        shard(tmp_path, {"a.npy": npy(VOXELS)})
    assert np.array_equal(stored(shard(tmp_path, {}, axes="CYX").path), np.moveaxis(VOXELS, 0, 2))
    pages = shard(tmp_path / "pages", {"a.tif": tiff(VOXELS)}, bands=(3, 2, 1))
    assert np.array_equal(stored(pages.path), np.moveaxis(VOXELS[2::-1], 0, 2))


def test_arrays_of_one_band_each_are_one_scene(tmp_path):
    out = shard(tmp_path, {f"a_B0{n + 1}.npy": npy(band) for n, band in enumerate(VOXELS)})
    assert np.array_equal(stored(out.path), np.moveaxis(VOXELS, 0, 2))


def test_colour_frames_are_photos(tmp_path):
    out = shard(tmp_path, {"a.dcm": (file := PYDICOM / "SC_rgb_rle_2frame.dcm").read_bytes()})
    frames = [seen(out.path)[f"a.dcm#slice={n}"] for n in range(2)]
    assert out.scaling is None and np.array_equal(frames, pydicom.dcmread(file).pixel_array)


def test_no_tag_that_identifies_a_patient_gets_out(tmp_path, capfd, caplog):
    planted = {
        "PatientName": "Zebedee^Quill",
        "PatientID": "ZEBEDEE-1",
        "InstitutionName": "St Zebedee",
        "PatientBirthDate": "19170425",
        "StudyInstanceUID": "1.2.917042",
        "SeriesInstanceUID": "1.2.917042.1",
    }
    files = series(VOXELS, "a", **planted)
    good = dicom(VOXELS[0], **planted, RescaleSlope="7654321", SpecificCharacterSet="ISO_IR 192")
    # pydicom quotes each of these in a warning or in an exception.
    files["slope"] = good.replace(b"7654321", b"Zebedee")
    files["charset"] = good.replace(b"ISO_IR 192", b"Zebedee 19")
    files["colours"] = good.replace(b"MONOCHROME2", b"ZEBEDEEZEBE")
    files["syntax"] = good.replace(b"1.2.840.10008.1.2.1\0", b"1.2.917042.1008.1.12")
    files["uid"] = good.replace(b"1.2.917042.1", b"Zebedee.0001")
    files["cut"] = good[:-50]
    caplog.set_level(logging.DEBUG)
    with warnings.catch_warnings(record=True, action="always") as warned:
        out = shard(tmp_path, files, progress=True)
        with pytest.raises(UserError) as error:
            shard(tmp_path, {}, "strict", strict=True)
    assert out.samples == 7 and out.skipped == {"unreadable image": 4}
    said = f"{out} {error.value} {capfd.readouterr()} {caplog.text} {[str(x) for x in warned]}"
    everything = (said.encode() + b"".join(contents(out.path).values())).lower()
    assert not [word for word in (b"zebedee", b"quill", b"917042") if word in everything]
    named = shard(tmp_path / "named", series(VOXELS, "zebedee_q", **planted))
    assert any("name or ID in their path" in note for note in named.notes)
    assert b"zebedee" not in b"".join(contents(named.path).values()).lower()
    files = series(VOXELS, "images/Zebedee (2019)/ct", **planted)
    files |= {"masks/Zebedee (2019).nii.gz": nifti(LABELS)}
    paired = shard(tmp_path / "paired", files, kind="masks")
    stored = b"".join(contents(paired.path).values()).lower()
    assert b"anonymous-1" in stored and b"zebedee" not in stored


CASES = {
    "reoriented": {"images/a.nii.gz": nifti(VOXELS), "masks/a.nii.gz": nifti(LABELS, "PIL")},
    "nnU-Net": {"imagesTr/a_1_0000.nii.gz": nifti(VOXELS), "labelsTr/a_1.nii.gz": nifti(LABELS)},
    "scaled": {
        "images/a.nii.gz": nifti(VOXELS),
        "labels/a_seg.nii.gz": nifti(LABELS.astype("f4"), dtype="u1"),
    },
    "series": series(VOXELS, "images/a/ct", suffix="") | {"masks/a.nii.gz": nifti(LABELS)},
    "slice by slice": series(VOXELS, "images/a")
    | {f"masks/a/IM{5 - z}.png": encoded(plane) for z, plane in enumerate(LABELS)},
    "stacks": {"images/a.tif": tiff(VOXELS), "masks/a.tif": appended(LABELS)},
    "slices called channels": {
        "images/a.tif": tiff(VOXELS),
        "masks/a.tif": tiff(LABELS, imagej=True),
    },
    "stack and array": {"images/a.tif": tiff(VOXELS), "masks/a.npy": npy(LABELS.astype(int))},
}


@pytest.mark.parametrize("case", CASES)
def test_masks_are_sliced_as_their_images(tmp_path, case):
    out = shard(tmp_path, CASES[case], kind="segmentation", strict=True)
    assert out.classes == ["0", "1", "2"] and np.array_equal(stored(out.path), VOXELS)
    assert np.array_equal([decode_classes(one["mask.png"]) for one in in_order(out.path)], LABELS)


def test_a_mask_that_does_not_fit_is_skipped_with_the_cause(tmp_path, capsys):
    moved = SERIES_AFFINE + np.eye(4, k=3) * 3
    masks = [nifti(LABELS[1:]), nifti(LABELS, affine=moved), nifti(LABELS / 2), nifti(LABELS)]
    files = {f"masks/{n}.nii.gz": mask for n, mask in enumerate(masks)}
    files |= {f"images/{n}.nii.gz": nifti(VOXELS) for n in range(5)}
    assert shard(tmp_path, files, kind="segmentation", progress=True).samples == 5
    said = " ".join(capsys.readouterr().err.split())
    for cause in (
        "is 10×12×4, and its image is 10×12×5",
        "4.0 voxels",
        "fractions",
        "missing mask",
    ):
        assert cause in said


def test_segmented_volumes_split_whole_and_make_tiles_and_pairs(tmp_path):
    files = {f"images/{n}.nii.gz": nifti(voxels(n, (3, 16, 32))) for n in range(4)}
    files |= {f"masks/{n}.nii.gz": nifti(voxels(n, (3, 16, 32)) % 2) for n in range(4)}
    for n, (options, each) in enumerate([({}, 3), ({"tile": 16}, 6), ({"kind": "masks"}, 3)]):
        split = {"kind": "segmentation", "val_share": 0.25, "val_out": tmp_path / f"val{n}"}
        val = shard(tmp_path, files, f"out{n}", **split | options).val
        assert val.samples == each
        assert len({one["source"].partition("#")[0] for one in stock_samples(val.path)}) == 1


def test_slices_wait_on_disk_and_not_in_memory(tmp_path):
    def held(count):
        job, data = Conversion(tmp_path / "out"), npy(voxels(shape=(2, 256, 512)))
        tracemalloc.start()
        samples = cut_volumes(
            [f"{n}.npy" for n in range(count)], lambda _: data, job, Slicing("ZYX")
        )
        assert samples.slices == 2 * count
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    few, many = held(3)[0], held(13)[0]
    assert many < few + 1e6  # the further volumes have 5 MB


def test_the_hippocampus_folders_need_no_flag(tmp_path, shared_data):
    with tarfile.open(shared_data / "hippocampus.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    out = outrigger.shard(tmp_path / "hippocampus/val", tmp_path / "out", kind="segmentation")
    assert out.classes == ["0", "1", "2"] and not out.skipped
    pixels = read_index(out.path).pixels
    assert pixels.scale == "image"
    for one in stock_samples(out.path)[:50]:
        assert np.ptp(pixels.levels(measurements.decode(one["tif"]))) > 60


def test_a_patient_is_known_in_each_sequences_folder():
    assert patient_in("early/sub-01.nii") == patient_in("late/sub-01.nii")
    assert patient_in("t1/7.nii") == patient_in("flair/7.nii") != patient_in("t1/8.nii")


def test_a_cases_channels_stay_together_as_single_images_too(tmp_path):
    planes = enumerate(voxels(shape=(8, 12, 10), dtype="u1"))
    files = {f"imagesTr/c{n // 4}_000{n % 4}.png": encoded(plane) for n, plane in planes}
    files |= {f"labelsTr/c{n}.png": encoded(LABELS[n]) for n in range(2)}
    out = shard(tmp_path, files, kind="segmentation", val_share=0.5, val_out=tmp_path / "val")
    assert len({name.partition("_")[0] for name in labels_by_source(out.val.path)}) == 1


@pytest.mark.parametrize(
    ("folder", "tags"),
    [
        ("Lee_Ann", {"PatientName": "Lee^Ann"}),
        ("Smith_John", {"PatientName": "John Smith"}),
        ("born19170425", {"PatientBirthDate": "19170425"}),
    ],
)
def test_a_folder_named_after_a_patient_names_no_class_and_no_mask(tmp_path, folder, tags):
    files = series(VOXELS, f"images/{folder}", **tags) | {f"masks/{folder}_seg.nii": nifti(LABELS)}
    paired = shard(tmp_path / "paired", files, kind="masks")
    files = series(VOXELS, folder, **tags)
    for n, name in enumerate(["Norma", "Eve"]):
        files |= series(VOXELS, f"normal/{n}", PatientName=name, PatientID=f"q{n}")
    out = shard(tmp_path, files, label_level=1)
    assert sorted(out.classes) == ["anonymous-1", "normal"]
    for path in (paired.path, out.path):
        assert folder.encode() not in b"".join(contents(path).values())


def test_a_mask_without_an_affine_needs_slices_that_are_numbered_by_position(tmp_path):
    files = series(VOXELS, "images/a") | {"masks/a.tif": tiff(LABELS), "masks/b.tif": tiff(LABELS)}
    for z, plane in enumerate(VOXELS):
        place = {"ImagePositionPatient": [0, 0, z], "InstanceNumber": z}
        files[f"images/b/{z}.dcm"] = dicom(plane, **place)
    out = shard(tmp_path, files, kind="segmentation")
    assert out.samples == 5 and out.skipped == {"mask does not fit its volume": 1}


def test_each_position_of_an_ome_file_with_channels_is_a_sample(tmp_path):
    positions = voxels(shape=(3, 2, 12, 10))
    with tifffile.TiffWriter(file := io.BytesIO(), ome=True) as writer:
        for channels in positions:
            writer.write(channels, metadata={"axes": "CYX"})
    out = shard(tmp_path, {"a.ome.tif": file.getvalue()})
    assert np.array_equal(stored(out.path), np.moveaxis(positions, 1, 3))


@pytest.mark.parametrize(
    ("axes", "first", "other"),
    [
        ("CYX", (2, 12, 10), (2, 12, 11)),
        ("ZYX", (5, 12, 10), (6, 12, 10)),
        ("YX", (12, 10), (9, 9)),
    ],
)
def test_positions_of_unlike_shapes_are_not_dropped_in_silence(tmp_path, axes, first, other):
    def ome(*shapes):
        with tifffile.TiffWriter(file := io.BytesIO(), ome=True) as writer:
            for shape in shapes:
                writer.write(voxels(shape=shape), metadata={"axes": axes})
        return {"a.ome.tif": file.getvalue()}

    with pytest.raises(UserError, match="positions differ in shape"):
        shard(tmp_path / "unlike", ome(first, other))
    pyramid = shard(tmp_path / "pyramid", ome(first, (*first[:-2], 6, 5)))
    assert (pyramid.samples, pyramid.skipped) == (5 if axes == "ZYX" else 1, {})


def test_an_array_of_bands_in_a_plain_tiff_is_not_cut_into_slices(tmp_path):
    out = shard(tmp_path / "first", {"a.tif": tiff(VOXELS)}, rgb=(4, 3, 2))
    assert np.array_equal(stored(out.path), np.moveaxis(VOXELS, 0, 2))
    cube = voxels(shape=(6, 6, 40))
    with pytest.raises(UserError, match="if it has 40 bands"):
        shard(tmp_path, {"a.tif": tiff(cube)})
    for name, flag in {"axes": "YXC", "rgb": (30, 20, 10)}.items():
        assert np.array_equal(stored(shard(tmp_path, {}, name, **{name: flag}).path), cube)
    files = {"images/a.tif": tiff(cube), "masks/a.png": encoded(LABELS[0, :6, :6])}
    assert shard(tmp_path / "masks", files, kind="segmentation", rgb=(30, 20, 10)).samples == 1


def test_axes_replace_those_that_a_file_names(tmp_path):
    out = shard(tmp_path, {"a.tif": tiff(VOXELS, imagej=True)}, axes="ZYX")
    assert np.array_equal(stored(out.path), VOXELS)


def test_masks_among_the_images_are_noted(tmp_path):
    out = shard(tmp_path, {"a_t1.nii.gz": nifti(VOXELS), "a_seg.nii.gz": nifti(LABELS)})
    assert any("named as masks, kept as images: 1" in note for note in out.notes)


def test_fill_does_not_count_towards_a_volumes_range(tmp_path):
    values = voxels(dtype="u2")
    values[:, :2] = 65535
    out = shard(tmp_path, {"a.nii.gz": nifti(values)})
    assert all(levels.max() > 200 for levels in seen(out.path).values())
    lossy = shard(tmp_path / "ct", {"a.dcm": (PYDICOM / "693_J2KI.dcm").read_bytes()})
    assert lossy.scaling["range"][0][0] >= -1500


def test_grey_fits_among_three_bands_in_any_order(tmp_path):
    files = {f"{n}.tif": tiff(voxels(n, (8, 8, 3)), photometric="rgb") for n in range(2)}
    files["a.tif"] = tiff(VOXELS[0])
    assert len(seen(shard(tmp_path, files, rgb=(3, 2, 1)).path)) == 3
