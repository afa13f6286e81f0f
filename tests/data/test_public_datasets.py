"""Tests for finding and splitting the cases of the public datasets."""

import gzip
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from bundles import CompressedCacheDataset, UserError, load_split
from bundles.data.public_datasets import SYNAPSE_ALL
from bundles.models.recipe import Preprocessing
from bundles.transforms.io import get_source_image
from tests.utils.dataset_layouts import get_groups, get_names, get_subset_names, get_subset_sizes
from tests.utils.phantoms import (
    create_2d_phantom,
    create_ct_phantom,
    create_mri_phantom,
    create_synthetic_dataset,
    save_image,
)
from tests.utils.tiny_bundles import PREPROCESSING, build_case_transform, get_original_label


@pytest.fixture(scope="module")
def load_ct_case():
    return build_case_transform(Preprocessing(**PREPROCESSING["synapse"]), "123456789")


@pytest.fixture(scope="module")
def synapse_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("synapse")
    create_synthetic_dataset("synapse", directory)
    save_image(directory / "RawData/Testing/img/img0061.nii.gz", create_ct_phantom()[0])
    return directory


@pytest.mark.parametrize("subdirectory", ["", "RawData", "RawData/Training"])
def test_synapse_uses_transunet_split(subdirectory, synapse_dir):
    split = load_split(synapse_dir / subdirectory, False, "synapse")
    assert get_subset_names(split) == [["img0005", "img0006"], ["img0007"], ["img0001"]]


@pytest.mark.parametrize("subdirectory", ["", "RawData", "RawData/Training"])
def test_synapse_maps_btcv_values_to_classes(subdirectory, synapse_dir, load_ct_case):
    (case,) = load_split(synapse_dir / subdirectory, False, "synapse").val
    assert np.array_equal(get_original_label(load_ct_case(case)), create_ct_phantom(7)[1])


def test_synapse_logs_missing_volumes(synapse_dir, caplog):
    load_split(synapse_dir, False, "synapse")
    assert "26 of 30 Synapse volumes are missing: 2, 3, 4, 8" in caplog.text


def test_synapse_has_standard_subset_sizes():
    split = load_split(create_synthetic_dataset("synapse", "data", SYNAPSE_ALL), False, "synapse")
    assert get_subset_sizes(split) == [15, 3, 12]


def test_synapse_error_lists_all_unpaired_files():
    directory = create_synthetic_dataset("synapse", "data") / "RawData/Training"
    (directory / "img/img0005.nii.gz").unlink()
    (directory / "label/label0006.nii.gz").unlink()
    with pytest.raises(UserError, match=r"(?s)img0006.nii.gz: has no label.*label0005.nii.gz: has no image"):
        load_split("data", False, "synapse")


def test_synapse_error_lists_all_invalid_labels(load_ct_case):
    directory = create_synthetic_dataset("synapse", "data") / "RawData/Training"
    save_image(directory / "label/label0005.nii.gz", create_ct_phantom()[1] + 20)
    save_image(directory / "label/label0006.nii.gz", create_ct_phantom()[1][1:])
    cases = load_split("data", False, "synapse").train
    with pytest.raises(UserError, match=r"(?s)label0005.nii.gz: has label values.*label0006.nii.gz: is on a different"):
        CompressedCacheDataset(cases, load_ct_case, mean=(0,), std=(1,))


def test_transunet_files_restore_original_volume(load_ct_case):
    image, label = (array[::-1, ::-1] for array in create_ct_phantom())
    arrays = {"image": np.clip((image + 125) / 400, 0, 1), "label": label.astype(np.float32)}
    Path("data/train_npz").mkdir(parents=True)
    for index in range(6):
        slices = {key: array[..., index] for key, array in arrays.items()}
        np.savez(f"data/train_npz/case0005_slice{index:03}.npz", **slices)
    with h5py.File("data/case0001.npy.h5", "w") as file:
        file.update({key: np.moveaxis(array, -1, 0) for key, array in arrays.items()})

    split = load_split("data", False, "synapse")

    assert get_subset_names(split) == [["case0005"], [], ["case0001"]]
    for item in map(load_ct_case, split.select_cases("all")):
        assert np.array_equal(get_original_label(item), label)
        np.testing.assert_allclose(get_source_image(item).array, np.maximum(image, -125), atol=1e-3)


def test_acdc_splits_by_patient():
    split = load_split(create_synthetic_dataset("acdc", "data") / "training", False, "acdc")
    assert get_groups(split.train) == {"patient001", "patient004"}
    assert get_names(split.val) == ["patient019_frame01", "patient019_frame12"]
    assert get_groups(split.test) == {"patient002"}


def test_acdc_subset_directories_override_standard_split():
    for subset, patient_numbers in {"train": (19, 2), "val": (1,), "test": (4,)}.items():
        create_synthetic_dataset("acdc", f"data/{subset}", patient_numbers)
        for patient_dir in list(Path(f"data/{subset}/training").iterdir()):
            patient_dir.rename(Path("data", subset, patient_dir.name))

    split = load_split("data", False, "acdc")

    assert get_groups(split.train) == {"patient002", "patient019"}
    assert get_groups(split.val) == {"patient001"}
    assert get_groups(split.test) == {"patient004"}


def test_acdc_skips_unlabeled_test_patients(caplog):
    create_synthetic_dataset("acdc", "data")
    save_image("data/testing/patient101/patient101_frame01.nii.gz", create_mri_phantom()[0])
    assert len(load_split("data", False, "acdc").select_cases("all")) == 8
    assert "Skipping 1 images of ACDC's test patients" in caplog.text


@pytest.fixture(scope="module")
def busi_split(tmp_path_factory):
    """The split of a download with macOS metadata, in which each malignant image duplicates a benign one."""
    root = tmp_path_factory.mktemp("busi")
    directory = create_synthetic_dataset("busi", root, range(1, 11)) / "Dataset_BUSI_with_GT"
    save_image(directory / "benign/benign (1)_mask_1.png", create_2d_phantom(2)[1] > 0)
    for number in range(1, 11):
        image, label = create_2d_phantom(number)
        save_image(directory / f"malignant/malignant ({number}).png", image - 10)
        save_image(directory / f"malignant/malignant ({number})_mask.png", label)
    shutil.copytree(directory, root / "__MACOSX/Dataset_BUSI_with_GT")
    (directory / "benign/._benign (1).png").write_bytes(bytes(10))
    return load_split(root, True, "busi", 0.99)


def test_busi_keeps_near_duplicates_in_one_subset(busi_split):
    names = get_names(busi_split.val)
    benign_names = [name for name in names if "benign" in name]
    assert len(benign_names) == 2
    assert names == benign_names + [name.replace("benign", "malignant") for name in benign_names]


def test_busi_collects_all_mask_files(busi_split):
    (case,) = (case for case in busi_split.select_cases("all") if case.name == "benign (1)")
    assert len(case.labels) == 2


def test_stare_uses_extracted_labels_of_first_observer():
    for path in list(create_synthetic_dataset("stare", "data").rglob("*.gz")):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    shutil.copy("data/labels-ah/im0001.ah.ppm", "data/im0001.vk.ppm")

    cases = load_split("data", True, "stare").select_cases("all")

    assert len(cases) == 5
    for case in cases:
        assert [source.path.name for source in case.labels] == [f"{case.name}.ah.ppm"]
