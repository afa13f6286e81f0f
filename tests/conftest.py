"""Settings and fixtures that all tests share."""

import logging
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from bundles.config.catalog import BUNDLE_NAMES
from tests.utils.tiny_bundles import create_tiny_bundle

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    """Run each test in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    yield
    logging.getLogger().handlers.clear()  # a config's logging.conf points them at this test's captured stream


@pytest.fixture(scope="session")
def tiny_bundles(tmp_path_factory):
    """The five bundles by dataset name, with models whose masks are known. Tests must not modify them."""
    directory = tmp_path_factory.mktemp("tiny_bundles")
    return {name.split("_")[2]: create_tiny_bundle(name, directory) for name in BUNDLE_NAMES}


@pytest.fixture(scope="session")
def real_data_dir():
    """The directory of the real datasets. A test that uses it is skipped without `MEDSEG_DATA`."""
    if not os.environ.get("MEDSEG_DATA"):
        pytest.skip("MEDSEG_DATA does not name a directory with the real data")
    return Path(os.environ["MEDSEG_DATA"])
