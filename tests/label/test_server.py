"""The real MONAI Label server, called over HTTP as 3D Slicer calls it."""

import json
import os
import shutil
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from bundles import Segmenter, load_model
from bundles.config.catalog import BUNDLE_NAMES, BUNDLES_DIR, read_class_names
from bundles.io.raster import read_raster_image
from tests.utils.phantoms import create_2d_phantom, create_ct_phantom, create_mri_phantom, save_image

if not find_spec("monailabel"):
    pytest.skip("needs MONAI Label: make test-label", allow_module_level=True)

import requests

from benchmarks.monai_label import request_mask, start_server

STUDY_FILES = dict(zip(BUNDLE_NAMES, ["ct.nii.gz", "mri.nii.gz", "ultrasound.png", "skin.jpg", "eye.png"], strict=True))
REAL_STUDY_PATHS = {
    "ct.nii.gz": "formats/example_ct_sm.nii.gz",
    "mri.nii.gz": "acdc/training/patient019/patient019_frame01.nii.gz",
    "ultrasound.png": "busi/Dataset_BUSI_with_GT/benign/benign (104).png",
    "skin.jpg": "isic/ISIC2018_Task1-2_Training_Input/ISIC_0000000.jpg",
}
REAL_DATA_DIR = os.environ.get("MEDSEG_DATA")
REQUEST_TIMEOUT_SECONDS = 60
TRAINING_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Server:
    """A running server, with its working directory."""

    url: str
    directory: Path

    def send_request(self, method, endpoint, **options):
        response = requests.request(method, f"{self.url}/{endpoint}", timeout=REQUEST_TIMEOUT_SECONDS, **options)
        response.raise_for_status()
        return response

    def get_info(self):
        return self.send_request("GET", "info/").json()

    def get_study_path(self, study_file):
        return self.directory / "studies" / study_file

    def infer_mask(self, bundle_name, study_file, suffix=".nrrd"):
        """Return the mask as a SimpleITK image. Only NRRD is requested by name, and PNG is the default for 2D."""
        path = Path(f"result{suffix}")
        path.write_bytes(request_mask(self.url, bundle_name, get_study_id(study_file), as_nrrd=suffix == ".nrrd"))
        return sitk.ReadImage(path)


def get_study_id(study_file):
    return study_file.split(".")[0]


def write_studies(directory):
    """Write one image for each bundle: a real one if `MEDSEG_DATA` is set, and otherwise a phantom."""
    if REAL_DATA_DIR:
        fundus = read_raster_image(Path(REAL_DATA_DIR, "stare/stare-images/im0163.ppm.gz"))
        save_image(directory / "eye.png", fundus.array)
        for study_file, relative_path in REAL_STUDY_PATHS.items():
            shutil.copyfile(Path(REAL_DATA_DIR, relative_path), directory / study_file)
    else:
        phantoms = [
            create_ct_phantom(),
            create_mri_phantom(),
            *(create_2d_phantom(seed, (90, 120)) for seed in range(3)),
        ]
        for study_file, (image, _) in zip(STUDY_FILES.values(), phantoms, strict=True):
            save_image(directory / study_file, image)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("label")
    write_studies(directory / "studies")
    with start_server(directory / "studies", directory) as url:
        yield Server(url, directory)


def assert_mask_equals_segmenter_mask(server, bundle_name, model_dir, suffix=".nrrd"):
    """Assert that the server gives the non-empty mask of the model in `model_dir`. Skip if a phantom's is empty."""
    study_file = STUDY_FILES[bundle_name]
    expected = Segmenter(model_dir, device="cpu")(server.get_study_path(study_file))
    if not expected.any() and not REAL_DATA_DIR:
        pytest.skip("needs MEDSEG_DATA, since the model gives an empty mask for the phantom")
    mask = sitk.GetArrayFromImage(server.infer_mask(bundle_name, study_file, suffix))
    assert expected.any()
    assert np.array_equal(mask.T if mask.ndim == 3 else mask, expected)


@pytest.mark.parametrize("bundle_name", BUNDLE_NAMES)
def test_info_lists_the_foreground_classes(bundle_name, server):
    class_names = read_class_names(BUNDLES_DIR / bundle_name)
    expected = {name: index for index, name in enumerate(class_names[1:], start=1)}
    assert server.get_info()["models"][bundle_name]["labels"] == expected


@pytest.mark.parametrize(
    ("bundle_name", "suffix"),
    [(name, ".nrrd") for name in BUNDLE_NAMES] + [(name, ".png") for name in BUNDLE_NAMES if name.startswith("fm")],
)
def test_infer_gives_the_mask_of_the_segmenter(bundle_name, suffix, server):
    assert_mask_equals_segmenter_mask(server, bundle_name, BUNDLES_DIR / bundle_name, suffix)


@pytest.mark.parametrize("bundle_name", ["fif_unet_synapse", "fif_unet_acdc"])
def test_infer_gives_a_mask_on_the_grid_of_the_volume(bundle_name, server):
    image = sitk.ReadImage(server.get_study_path(STUDY_FILES[bundle_name]))
    mask = server.infer_mask(bundle_name, STUDY_FILES[bundle_name])
    assert mask.GetSize() == image.GetSize()
    np.testing.assert_allclose(mask.GetOrigin(), image.GetOrigin(), atol=1e-4)
    np.testing.assert_allclose(mask.GetSpacing(), image.GetSpacing(), atol=1e-4)
    np.testing.assert_allclose(mask.GetDirection(), image.GetDirection(), atol=1e-4)


def submit_label(server, study_file, label, class_names):
    """Submit the image `label`. With `class_names`, its values index that list from 1, as in 3D Slicer."""
    label_info = [{"name": name, "idx": index} for index, name in enumerate(class_names, start=1)]
    form = {"params": json.dumps({"label_info": label_info} if label_info else {})}
    query = {"image": get_study_id(study_file), "tag": "final"}
    sitk.WriteImage(label, "label.nii.gz")
    with Path("label.nii.gz").open("rb") as file:
        server.send_request("PUT", "datastore/label", data=form, params=query, files={"label": file})


def wait_until_trained(server):
    deadline = time.monotonic() + TRAINING_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        status = server.send_request("GET", "train/").json()
        if status["status"] not in ("SUBMITTED", "RUNNING"):
            break
        time.sleep(0.5)
    assert status["status"] == "DONE", "\n".join(status["details"])


def train_on_labels(server, bundle_name, labels, class_names):
    """Train for 2 epochs with the default options on `labels`, which maps each study file to its label image."""
    for study_file, label in labels.items():
        submit_label(server, study_file, label, class_names)
    try:
        choices = server.get_info()["trainers"][bundle_name]["config"]
        options = {key: value[0] if isinstance(value, list) else value for key, value in choices.items()}
        server.send_request("POST", f"train/{bundle_name}", json={**options, "max_epochs": 2})
        wait_until_trained(server)
    finally:
        for study_file in labels:
            server.send_request("DELETE", "datastore/label", params={"id": get_study_id(study_file), "tag": "final"})


@pytest.mark.parametrize(
    ("bundle_name", "study_files", "uses_slicer_numbering"),
    [("fif_unet_acdc", ["mri.nii.gz"], True), ("fm_unet_isic", ["skin.jpg", "eye.png"], False)],
)
def test_train_fine_tunes_the_served_model(bundle_name, study_files, uses_slicer_numbering, server):
    labels = {study_file: server.infer_mask(bundle_name, study_file) for study_file in study_files}
    for label in labels.values():
        label[10:30, 10:30] = 1
    class_names = []
    if uses_slicer_numbering:  # the cardiac classes follow the abdominal ones, whose label must be excluded
        class_names = server.get_info()["labels"]
        offset = class_names.index("right ventricle")
        labels = {study_file: label + offset * (label > 0) for study_file, label in labels.items()}
        labels["ct.nii.gz"] = server.infer_mask("fif_unet_synapse", "ct.nii.gz") * 0 + 1

    train_on_labels(server, bundle_name, labels, class_names)

    model_dir = server.directory / "label_app/model" / bundle_name / "models"
    tuned_model = load_model(model_dir)
    name, shipped_weights = next(iter(load_model(BUNDLES_DIR / bundle_name / "models").get_state_dict().items()))
    weight_changes = tuned_model.get_state_dict()[name].float() - shipped_weights.float()
    assert tuned_model.metadata.training["epochs"] == 2
    assert tuned_model.metadata.training["cases"] == len(study_files)
    assert 0 < weight_changes.abs().max() < 0.01
    assert_mask_equals_segmenter_mask(server, bundle_name, model_dir)


def test_cross_origin_access_is_not_granted(server):
    response = server.send_request("GET", "datastore/", headers={"Origin": "https://example.org"})
    assert "access-control-allow-origin" not in response.headers
