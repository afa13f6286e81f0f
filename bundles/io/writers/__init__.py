"""Writers for DICOM SEG, RTSTRUCT, NRRD segmentations and probabilities."""
