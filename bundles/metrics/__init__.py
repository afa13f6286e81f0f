"""Segmentation scores, statistics, measurements and cardiac function."""
