"""Evaluators, and the configuration, directory and calibration of a training run."""
