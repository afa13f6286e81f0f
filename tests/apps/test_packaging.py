"""`medseg pack`, and downloading its archives with MONAI."""

import hashlib
import json
import os
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import monai.bundle
import numpy as np
import pytest

from bundles import Segmenter, load_model
from bundles.config.catalog import copy_bundle
from tests.utils.phantoms import create_2d_phantom, create_synthetic_dataset
from tests.utils.tiny_bundles import run_cli

ARCHIVE_NAME = "fm_unet_busi_v0.1.0.zip"


@pytest.fixture
def bundle_root(tiny_bundles):
    """A copy of a bundle, which has been packed into `release`."""
    assert run_cli("pack", "release", tiny_bundles["busi"], "--url", "https://example.org") == 0
    return copy_bundle(tiny_bundles["busi"], Path("fm_unet_busi"))


def test_archive_is_reproducible(bundle_root):
    os.utime(bundle_root / "LICENSE", (0, 0))

    assert run_cli("pack", "second", bundle_root) == 0

    assert Path("second", ARCHIVE_NAME).read_bytes() == Path("release", ARCHIVE_NAME).read_bytes()


def test_checksums_match_archive(bundle_root):
    checksum = hashlib.sha256(Path("release", ARCHIVE_NAME).read_bytes()).hexdigest()

    assert Path("release/SHA256SUMS").read_text() == f"{checksum}  {ARCHIVE_NAME}\n"
    assert json.loads(Path("release/model_info.json").read_text())["fm_unet_busi_v0.1.0"]["checksum"] == checksum


def test_huggingface_repository_contains_model(bundle_root):
    assert run_cli("pack", "release", bundle_root, "--huggingface") == 0

    assert load_model("release/huggingface/fm_unet_busi/models") == load_model(bundle_root / "models")


def test_bundle_downloaded_over_http_segments(bundle_root):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="release")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{ARCHIVE_NAME}"
        monai.bundle.download("fm_unet_busi", url=url, bundle_dir="zoo", progress=False)
        server.shutdown()

    image, label = create_2d_phantom()
    assert np.array_equal(Segmenter("zoo/fm_unet_busi")(image), label)


def test_bundle_downloaded_from_file_trains(bundle_root):
    url = Path("release", ARCHIVE_NAME).absolute().as_uri()
    monai.bundle.download("fm_unet_busi", url=url, bundle_dir="zoo", progress=False)

    assert run_cli("train", "zoo/fm_unet_busi", create_synthetic_dataset("busi", "data"), "--install", True) == 0

    assert load_model("zoo/fm_unet_busi/models").metadata.training["epochs"] == 2


def test_pack_preserves_index_entries(bundle_root, tiny_bundles):
    assert run_cli("pack", "release", tiny_bundles["acdc"]) == 0

    sources = [entry["source"] for entry in json.loads(Path("release/model_info.json").read_text()).values()]
    assert sources == [f"https://example.org/{ARCHIVE_NAME}", "fif_unet_acdc_v0.1.0.zip"]
    assert Path("release/SHA256SUMS").read_text().count("\n") == 2


def test_pack_rejects_changed_content_under_same_version(bundle_root, capsys):
    original_content = Path("release", ARCHIVE_NAME).read_bytes()
    (bundle_root / "docs/README.md").write_text("Another card.")

    assert run_cli("pack", "release", bundle_root) == 1

    assert "Raise the version" in capsys.readouterr().err
    assert Path("release", ARCHIVE_NAME).read_bytes() == original_content


@pytest.mark.parametrize(
    ("metadata_overrides", "card"),
    [
        ({}, "A new card."),
        ({"version": "9.0.0"}, None),
        ({"version": "0.1.0", "changelog": {"0.1.0": "First release"}}, "A card from 0.2.1."),
    ],
)
def test_pack_rejects_documentation_of_other_weights(metadata_overrides, card, tiny_bundles, capsys):
    assert run_cli("copy", "fm_unet_busi", "copy") == 0
    assert run_cli("pack", "unchanged", "copy") == 0
    assert run_cli("install", "copy", tiny_bundles["busi"] / "models") == 0
    metadata_path = Path("copy/configs/metadata.json")
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | metadata_overrides))
    if card:
        Path("copy/docs/README.md").write_text(card)

    assert run_cli("pack", "out", "copy") == 1

    assert "Give it a new version" in capsys.readouterr().err
    assert not Path("out").exists()
