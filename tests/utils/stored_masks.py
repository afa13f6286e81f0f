"""Comparison with the masks that a released version stored in `tests/fixtures`."""

from pathlib import Path

import numpy as np

from tests.utils.phantoms import load_array

FIXTURES_DIR = Path(__file__).parents[1] / "fixtures" / "0.3.0"
# As a fraction of the foreground. Another processor can round a near tie between two classes the other way.
MAX_MISMATCH_FRACTION = 0.003


def assert_matches_stored_mask(mask, name):
    """Assert that `mask` equals the file `expected/<name>`, up to `MAX_MISMATCH_FRACTION`."""
    (path,) = (FIXTURES_DIR / "expected").glob(f"{name}.*")
    expected = load_array(path)
    assert len(np.unique(expected)) > 1
    assert mask.shape == expected.shape
    assert np.count_nonzero(mask != expected) <= MAX_MISMATCH_FRACTION * np.count_nonzero(expected)
