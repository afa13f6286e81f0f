"""Readers for DICOM volumes and 2D images."""
