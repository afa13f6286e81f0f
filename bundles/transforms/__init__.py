"""Preprocessing, augmentation and postprocessing."""
