"""Installing a model is atomic."""

import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from bundles import load_model


@pytest.fixture(scope="module")
def models(tiny_bundles):
    return [load_model(tiny_bundles[name] / "models") for name in ("busi", "acdc", "synapse")]


def inject_disk_error(function, failing_call_index):
    """Return a wrapper of `function` that raises ENOSPC at one call."""
    call_indices = count()

    def call_or_raise(*arguments):
        if next(call_indices) == failing_call_index:
            raise OSError(errno.ENOSPC, "No space left on device")
        return function(*arguments)

    return call_or_raise


@pytest.mark.parametrize(("owner", "function_name"), [(os, "fsync"), (Path, "replace")])
def test_failed_installation_leaves_a_complete_model(owner, function_name, models, tmp_path, monkeypatch):
    model_dir = tmp_path / "models"
    models[0].save_to_directory(model_dir)
    for seed in range(40):
        generator = random.Random(seed)
        old_model = load_model(model_dir)
        new_model = generator.choice(models)
        failing_function = inject_disk_error(getattr(owner, function_name), generator.randrange(6))
        with monkeypatch.context() as patch:
            patch.setattr(owner, function_name, failing_function)
            try:
                new_model.install_in_directory(model_dir)
            except OSError:
                assert load_model(model_dir) in (old_model, new_model)
            else:
                assert load_model(model_dir) == new_model


def test_concurrent_installations_lose_no_model(models, tmp_path):
    with ThreadPoolExecutor(len(models)) as executor:
        list(executor.map(lambda model: model.install_in_directory(tmp_path / "models"), models))
    stored_weights = [load_model(path.parent).weights for path in tmp_path.glob("models/**/model.pt")]
    assert sorted(stored_weights) == sorted(model.weights for model in models)
