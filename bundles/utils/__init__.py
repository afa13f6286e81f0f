"""Errors, files, devices, distributed processes, concurrency and mask operations."""
