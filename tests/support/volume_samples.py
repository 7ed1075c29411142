"""Small DICOM series and NIfTI files, and the samples that pydicom and nibabel ship."""

import gzip
import io
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom import uid

PYDICOM = Path(pydicom.__file__).parent / "data/test_files"
NIBABEL = Path(nibabel.__file__).parent / "tests/data"


def voxels(seed=0, shape=(5, 12, 10), high=2000, dtype="i2"):
    """`(slices, rows, columns)`, as a radiologist sees them, from the feet to the head."""
    return np.random.default_rng(seed).integers(1, high, shape).astype(dtype)


def dicom(stored, **tags):
    """An axial CT slice, unless the tags say otherwise. None leaves a tag out."""
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.FileMetaDataset()
    usual = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "PatientID": "p1",
        "SeriesInstanceUID": "1.2.3",
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "ImagePositionPatient": [0, 0, 0],
        "PixelSpacing": [0.5, 0.75],
    }
    dataset.set_pixel_data(stored, "MONOCHROME2", 8 * stored.itemsize)
    for name, value in (usual | tags).items():
        if isinstance(value, tuple):
            dataset.add_new(name, *value)
        elif value is not None:
            setattr(dataset, name, value)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def series(stored, folder, suffix=".dcm", **tags):
    """Its files by name. Names and instance numbers both run against the slices' positions."""
    return {
        f"{folder}/IM{len(stored) - z}{suffix}": dicom(
            plane, ImagePositionPatient=[-4, -3, 2.5 * z], InstanceNumber=len(stored) - z, **tags
        )
        for z, plane in enumerate(stored)
    }


SERIES_AFFINE = np.array([[0, 0, -0.75, 4], [0, -0.5, 0, 3], [2.5, 0, 0, 0], [0, 0, 0, 1]])
"""From the indices of `series` to RAS."""


def nifti(values, codes="RAS", affine=SERIES_AFFINE, dtype=None):
    """A `.nii.gz` of `voxels`, stored with its axes towards `codes`."""
    image = nibabel.Nifti1Image(values, affine, dtype=dtype)
    turn = nibabel.orientations.ornt_transform(
        nibabel.io_orientation(affine), nibabel.orientations.axcodes2ornt(codes)
    )
    return gzip.compress(image.as_reoriented(turn).to_bytes(), 1)


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()
