"""Confidence estimation and out-of-distribution detection."""
