"""Volumes, a file for each format: DICOM, NIfTI, NumPy arrays and TIFF stacks."""
