"""The calibrations that `medseg train` and `medseg calibrate` fit, and their extension by fine-tuning."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bundles import Segmenter, load_model
from bundles.io.image import create_volume
from bundles.transforms.restore import convert_tensor_to_mask
from tests.utils.output_capture import capture_in_directory
from tests.utils.phantoms import AFFINE, create_2d_phantom, create_ct_phantom, create_synthetic_dataset, save_image
from tests.utils.tiny_bundles import create_tiny_bundle, run_cli


@pytest.mark.parametrize("network", [None, {"name": "monai.UNet", "channels": [4, 8], "strides": [2]}])
def test_trained_model_has_lower_confidence_on_degraded_image(network, tiny_bundles):
    dataset_dir = create_synthetic_dataset("busi", "data", range(1, 21))
    options = ["--network_args", network] if network else []
    image, _ = create_2d_phantom(50)
    noise = np.random.default_rng(0).normal(0, 120, (64, 64, 1))
    degraded_image = np.clip(image + noise, 0, 255).astype(np.uint8)

    assert run_cli("train", tiny_bundles["busi"], dataset_dir, "--output_dir", "run", "--install", False, *options) == 0

    calibration = load_model("run").metadata.calibration
    assert calibration.case_count >= 3
    assert calibration.feature_pca
    segmenter = Segmenter("run")
    assert segmenter.with_trust(degraded_image)[1].confidence < segmenter.with_trust(image)[1].confidence


def test_calibrate_fits_volume_priors_in_ml(tmp_path):
    bundle_root = create_tiny_bundle("fif_unet_synapse", tmp_path)
    for seed in range(16):
        image, label = create_ct_phantom(seed)
        save_image(f"data/images/case{seed}.nii.gz", image)
        save_image(f"data/labels/case{seed}.nii.gz", label)

    assert run_cli("calibrate", bundle_root, "data") == 0

    priors = load_model(bundle_root / "models").metadata.calibration.volume_priors
    assert [prior.median_ml for prior in priors] == pytest.approx(np.bincount(label.ravel())[1:] * 0.02)


def test_class_sizes_are_measured_on_final_mask(tiny_bundles):
    pipeline = Segmenter(tiny_bundles["synapse"])._pipeline
    image, _ = create_ct_phantom(99)
    item = pipeline.preprocess_image(create_volume(Path("array"), image, AFFINE))

    (output,) = pipeline.predict_batch([item], collect_statistics=True)

    mask = convert_tensor_to_mask(output["pred"])
    expected_counts = np.bincount(mask.ravel(), minlength=9)[1:].tolist()
    assert [size.voxel_count for size in output["statistics"].class_sizes] == expected_counts


@pytest.fixture(scope="module")
def calibrated_bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parent")
    bundle_root = create_tiny_bundle("fm_unet_busi", directory, model=False)
    dataset_dir = write_site(directory / "data", range(40), build_old_image)
    options = ["--network_args", {"features": [16, 16]}, "--epochs", 6, "--install", True]
    with capture_in_directory(directory):
        assert run_cli("train", bundle_root, dataset_dir, "--output_dir", "run", *options) == 0
        assert run_cli("calibrate", bundle_root, dataset_dir) == 0
    return bundle_root


def build_old_image(seed, noise_sigma=0):
    """A lesion image with rng gain and offset."""
    image, label = create_2d_phantom(seed)
    rng = np.random.default_rng(seed)
    values = rng.uniform(0.6, 1) * image + rng.uniform(0, 30) + rng.normal(0, noise_sigma, (64, 64, 1))
    return values.clip(0, 255).astype(np.uint8), label


def build_new_image(seed):
    return build_old_image(seed, noise_sigma=16)


def write_site(directory, seeds, build_image):
    for seed in seeds:
        image, label = build_image(seed)
        save_image(Path(directory, f"images/case{seed}.png"), image)
        save_image(Path(directory, f"labels/case{seed}.png"), label * 255)
    return directory


def write_new_site(image_count):
    return write_site("site", range(200, 200 + image_count), build_new_image)


def compute_ood_fraction(segmenter, build_image):
    """Distances scatter widely with the tiny network's 32 features, so the tests check the majority of images."""
    assessments = [segmenter.with_trust(build_image(seed)[0])[1] for seed in range(300, 310)]
    return np.mean(["unfamiliar" in assessment.flags for assessment in assessments])


@pytest.mark.parametrize("image_count", [8, 20])
def test_finetuned_model_accepts_only_known_sites(image_count, calibrated_bundle):
    site = write_new_site(image_count)
    assert compute_ood_fraction(Segmenter(calibrated_bundle), build_new_image) > 0.5

    options = ["--finetune", True, "--output_dir", "run", "--install", False]
    assert run_cli("train", calibrated_bundle, site, *options) == 0

    segmenter = Segmenter("run")
    assert compute_ood_fraction(segmenter, build_old_image) < 0.5
    assert compute_ood_fraction(segmenter, build_new_image) < 0.5
    assert segmenter.with_trust(np.tile(np.uint8([0, 255]), (64, 32)))[1].confidence == 0


def test_calibrating_on_another_site_keeps_old_site(calibrated_bundle):
    bundle_root = shutil.copytree(calibrated_bundle, Path("copy/fm_unet_busi").absolute())

    assert run_cli("calibrate", bundle_root, write_new_site(20)) == 0

    segmenter = Segmenter(bundle_root)
    assert compute_ood_fraction(segmenter, build_old_image) < 0.5
    assert compute_ood_fraction(segmenter, build_new_image) < 0.5


def test_calibration_is_not_inherited_across_class_sets(calibrated_bundle):
    model = load_model(calibrated_bundle / "models")
    metadata = model.metadata.model_copy(update={"classes": ("background", "cyst")})
    replace(model, metadata=metadata).save_to_directory(Path("other"))

    options = ["--finetune", "other", "--output_dir", "run", "--install", False]
    assert run_cli("train", calibrated_bundle, write_new_site(20), *options) == 0

    assert load_model("run").metadata.calibration.added_references == ()


def test_each_stage_after_training_has_a_progress_bar(tiny_bundles, monkeypatch):
    descriptions = []

    def record_description(items, description, *_, **__):
        descriptions.append(description)
        return items

    monkeypatch.setattr("bundles.data.case_loader.tqdm", record_description)
    bundle = shutil.copytree(tiny_bundles["isic"], Path("bundle"))
    for seed in range(15):
        for directory, array in zip(("images", "labels"), create_2d_phantom(100 + seed), strict=True):
            save_image(f"data/{directory}/{seed}.png", array)

    assert run_cli("train", bundle, "data", "--epochs", 1) == 0

    expected = ["Validating", "Calibrating", "Scoring the installed model", "Scoring the new model"]
    assert list(dict.fromkeys(descriptions)) == expected
