"""`medseg new`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from bundles import Segmenter, load_model
from bundles.apps.runs import resolve_training_keys
from bundles.config.catalog import BUNDLES_DIR, read_bundle_metadata, read_class_names
from tests.utils.label_files import write_seg_nrrd
from tests.utils.phantoms import (
    AFFINE,
    create_2d_phantom,
    create_block_label,
    create_mri_phantom,
    load_array,
    save_image,
)
from tests.utils.tiny_bundles import get_original_label, run_cli

BUNDLE = Path("custom")
COLORS = np.array([(0, 0, 0), (10, 90, 200), (200, 30, 30)], np.uint8)
LABEL_ENCODERS = {
    "colors": lambda label: COLORS[label],
    "gray levels": lambda label: np.array([0, 128, 255], np.uint8)[label],
    "palette": lambda label: create_palette_image(label, COLORS),
    "palette per file": lambda label: create_palette_image(label > 0, COLORS[[0, label.max()]]),
    "palette without black": lambda label: create_palette_image(label, [(68, 1, 84), (33, 145, 140), (253, 231, 37)]),
    "colors on white": lambda label: np.array([(255, 255, 255), *COLORS[1:]], np.uint8)[label],
    "alpha channel": lambda label: np.dstack([COLORS[label], (label > 0) * np.uint8(200)]),
}


def create_palette_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colors, np.uint8).tobytes())
    return image


def run_new(source_bundle, *options):
    return run_cli("new", BUNDLE, "--like", source_bundle, "--dataset_dir", "data", *options)


def read_labels(dataset_dir):
    """Return the class indices of each case, as the training config of the new bundle reads them."""
    split, transform = resolve_training_keys(
        BUNDLE.absolute(), "cases", "validate#preprocessing", dataset_dir=dataset_dir
    )
    return {case.name: get_original_label(transform(case)) for case in split.select_cases("all")}


def write_mri_dataset(values=(0, 1, 2, 3), names=None, dataset_dir="data"):
    for seed in range(3):
        image, label = create_mri_phantom(seed)
        save_image(f"{dataset_dir}/images/{seed}.nii", image)
        save_image(f"{dataset_dir}/labels/{seed}.nii", np.array(values, np.int16)[label])
    if names:
        Path(dataset_dir, "dataset.json").write_text(json.dumps({"labels": dict(zip(names, values, strict=True))}))


def assert_encoder_is_inherited(model, parent_name):
    key = "encoder.conv_stem.weight"
    parent = load_model(BUNDLES_DIR / parent_name / "models")
    torch.testing.assert_close(model.get_state_dict()[key], parent.get_state_dict()[key], atol=0.01, rtol=0)


def write_hip_dataset(suffix, labels):
    for seed in range(4):
        label = create_block_label(3, seed=seed)
        save_image(f"data/imagesTr/hip_{seed}{suffix}.nii.gz", np.array([-1000, 900, 400], np.int16)[label])
        save_image(f"data/labelsTr/hip_{seed}.nii.gz", label)
    save_image(f"data/imagesTs/hip_9{suffix}.nii.gz", label)
    Path("data/dataset.json").write_text(json.dumps({"labels": labels}))
    return label


@pytest.mark.parametrize(
    ("suffix", "labels"),
    [("", {"0": "background", "1": "bone", "2": "marrow"}), ("_0000", {"background": 0, "bone": 1, "marrow": 2})],
    ids=["decathlon", "nnunet"],
)
def test_new_derives_settings_from_dataset(suffix, labels):
    write_hip_dataset(suffix, labels)

    assert run_new("fif_unet_synapse") == 0

    settings, split = resolve_training_keys(BUNDLE.absolute(), "settings", "cases", dataset_dir="data")
    assert read_class_names(BUNDLE) == ("background", "bone", "marrow")
    assert (settings.spacing, settings.window) == (2, (350, 950))
    assert len(split.select_cases("all")) == 4


def test_bundle_with_inherited_weights_supports_whole_workflow():
    label = write_hip_dataset("_0000", {"background": 0, "bone": 1, "marrow": 2})
    assert run_new("fif_unet_synapse", "--weights") == 0

    assert run_cli("train", BUNDLE, "data", "--epochs", 1, "--learning_rate", 1e-5) == 0

    model = load_model(BUNDLE / "models")
    assert model.metadata.classes == ("background", "bone", "marrow")
    assert (model.preprocessing.spacing, model.preprocessing.window) == (2, (350, 950))
    assert_encoder_is_inherited(model, "fif_unet_synapse")
    assert run_cli("evaluate", BUNDLE, "data") == 0
    assert run_cli("pack", "release", BUNDLE) == 0
    assert Segmenter(BUNDLE)(np.where(label, 900, -1000), AFFINE).shape == label.shape


@pytest.mark.parametrize(("values", "class_count"), [((255, 255), 2), ((1, 2), 3)])
def test_classes_are_read_from_labels(values, class_count, tiny_bundles):
    for seed in range(4):
        image, label = create_2d_phantom(seed)
        save_image(f"data/images/{seed}.jpg", image)
        save_image(f"data/labels/{seed}.png", label * values[seed % 2])

    assert run_new(tiny_bundles["isic"]) == 0

    assert read_class_names(BUNDLE) == ("background", "class 1", "class 2")[:class_count]
    assert run_cli("train", BUNDLE, "data") == 0
    assert run_cli("evaluate", BUNDLE, "data") == 0


def test_new_rejects_existing_directory(tiny_bundles, capsys):
    write_mri_dataset()
    BUNDLE.mkdir()

    assert run_new(tiny_bundles["acdc"]) == 1
    assert "exists already" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", LABEL_ENCODERS)
def test_class_mapping_applies_to_subset_of_dataset(encoding, tiny_bundles):
    labels = {str(seed): create_2d_phantom(seed)[1] * np.uint8(1 + seed % 2) for seed in range(4)}
    for dataset_dir, names in {"data": labels, "subset": ["1"]}.items():
        for name in names:
            save_image(f"{dataset_dir}/images/{name}.png", create_2d_phantom(int(name))[0])
            save_image(f"{dataset_dir}/labels/{name}.png", LABEL_ENCODERS[encoding](labels[name]))

    assert run_new(tiny_bundles["busi"]) == 0

    assert len(read_class_names(BUNDLE)) == 3
    np.testing.assert_equal(read_labels("data"), labels)
    np.testing.assert_equal(read_labels("subset"), {"1": labels["1"]})


def test_new_rejects_antialiased_multiclass_labels(tiny_bundles, capsys):
    for seed in range(2):
        image, label = create_2d_phantom(seed)
        save_image(f"data/images/{seed}.png", image)
        save_image(f"data/labels/{seed}.jpg", COLORS[label * (seed + 1)], quality=95)

    assert run_new(tiny_bundles["busi"]) == 1

    assert "Save the labels as PNG" in capsys.readouterr().err
    assert not BUNDLE.exists()


@pytest.mark.parametrize(
    ("values", "names", "expected_indices"),
    [
        ((0, 2, 3, 600), None, (0, 1, 2, 3)),
        ((0, 1, 255, 2), None, (0, 1, 255, 2)),
        ((0, 7, 9, 4), ("background", "a", "ignore", "b"), (0, 2, 255, 1)),
    ],
)
def test_sparse_label_values_map_to_class_indices(values, names, expected_indices, tiny_bundles):
    write_mri_dataset(values, names)
    write_mri_dataset(values, dataset_dir="without_metadata")

    assert run_new(tiny_bundles["acdc"]) == 0

    expected_label = np.array(expected_indices)[create_mri_phantom(0)[1]]
    assert len(read_class_names(BUNDLE)) == len(set(expected_indices) - {255})
    assert np.array_equal(read_labels("data")["0"], expected_label)
    assert np.array_equal(read_labels("without_metadata")["0"], expected_label)


@pytest.mark.parametrize("name_source", ["segments", "files"])
def test_classes_are_named_after_structures(name_source, tiny_bundles):
    names = ["bone", "cartilage", "Größe"]
    for seed, values in enumerate([(1, 2, 3), (3, 1, 2)]):
        image, label = create_mri_phantom(seed)
        save_image(f"data/images/{seed}.nii", image)
        if name_source == "segments":
            segments = [(name, value, 0) for name, value in zip(names, values, strict=True)]
            write_seg_nrrd(f"data/labels/{seed}.seg.nrrd", [np.array([0, *values])[label]], segments)
        else:
            for value, name in enumerate(names, start=1):
                save_image(f"data/labels/{seed}/{name}.nii", (label == value).astype(np.uint8))

    assert run_new(tiny_bundles["acdc"]) == 0

    classes = read_class_names(BUNDLE)
    metadata_path = BUNDLE / "configs/metadata.json"
    metadata_path.write_text(metadata_path.read_text().replace("cartilage", "renamed"))
    assert sorted(classes[1:]) == sorted(names)
    assert np.array_equal(read_labels("data")["1"], np.array([0, *map(classes.index, names)])[label])


@pytest.mark.parametrize("dataset_names", [None, ("background", "a", "b", "c")])
@pytest.mark.parametrize("argument", ["bone, fat,Größe", "background,bone,fat,Größe", "['bone','fat','Größe']"])
def test_class_names_option_renames_classes(argument, dataset_names, tiny_bundles):
    write_mri_dataset((0, 2, 3, 600), dataset_names)

    assert run_new(tiny_bundles["acdc"], "--class_names", argument) == 0

    assert read_class_names(BUNDLE) == ("background", "bone", "fat", "Größe")
    assert "- 3: fat\n" in (BUNDLE / "docs/README.md").read_text()
    assert np.array_equal(read_labels("data")["0"], create_mri_phantom(0)[1])


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("x,y", "has 2 names, expected 3"),
        ("x,X,y", "Expected distinct"),
        ("x,,y", "non-empty"),
        ("x,ignore,y", "'ignore'"),
        ("fat,bone,skin", "in this order: bone, fat, skin"),
    ],
)
def test_new_rejects_invalid_class_names(argument, expected_message, tiny_bundles, capsys):
    write_mri_dataset(names=("background", "bone", "fat", "skin"))

    assert run_new(tiny_bundles["acdc"], "--class_names", argument) == 1

    assert expected_message in capsys.readouterr().err
    assert not BUNDLE.exists()


def test_class_names_are_not_parsed_as_config_syntax(tiny_bundles):
    names = ("background", "%fat", "$1/0", "@bone #2 %########")
    write_mri_dataset(names=names)

    assert run_new(tiny_bundles["acdc"]) == 0

    assert "|".join(read_class_names(BUNDLE)).replace(" ", "") == "|".join(names).replace(" ", "")
    assert run_cli("train", BUNDLE, "data", "--epochs", 1) == 0
    assert run_cli("evaluate", BUNDLE, "data") == 0
    assert run_cli("segment", BUNDLE, "data/images/0.nii") == 0


@pytest.mark.parametrize(
    ("values", "names", "options", "expect_mirroring"),
    [
        ((0, 1, 2, 3), ("background", "a", "hip_L", "hip_R"), (), False),
        ((0, 1, 2, 3), ("background", "right ventricle", "myocardium", "left ventricle"), (), False),
        ((0, 1, 2, 0), None, (), False),
        ((0, 1, 2, 2), None, ("--class_names", "left lung,right lung"), False),
        ((0, 1, 2, 2), None, (), True),
    ],
)
def test_laterality_disables_mirroring(values, names, options, expect_mirroring, tiny_bundles):
    write_mri_dataset(values, names)

    assert run_new(tiny_bundles["acdc"], "--weights", *options) == 0

    presets = json.loads((BUNDLE / "configs/train.json").read_text())["presets"]
    assert {bool(preset["augmentation"].get("flip_and_rotate90")) for preset in presets.values()} == {expect_mirroring}
    assert load_model(BUNDLE / "start").metadata.recipe.augmentation.flip_and_rotate90 == expect_mirroring


def write_multichannel_dataset(has_file_per_channel):
    for seed in range(3):
        image, label = create_mri_phantom(seed)
        channels = [image, label * np.int16(-40)]
        save_image(f"data/labelsTr/{seed}.nii", label)
        if has_file_per_channel:
            for index, channel in enumerate(channels):
                save_image(f"data/imagesTr/{seed}_{index:04}.nii", channel)
        else:
            save_image(f"data/imagesTr/{seed}.nii", np.stack(channels, 3))
    metadata = {"channel_names": {"0": "T1", "1": "T2"}, "labels": {"a": 1, "b": 2, "c": 3}}
    Path("data/dataset.json").write_text(json.dumps(metadata))
    return label


@pytest.mark.parametrize("has_file_per_channel", [True, False])
def test_multichannel_bundle_supports_whole_workflow(has_file_per_channel, tiny_bundles):
    label = write_multichannel_dataset(has_file_per_channel)

    assert run_new(tiny_bundles["acdc"], "--weights") == 0

    image_format = read_bundle_metadata(BUNDLE)["network_data_format"]["inputs"]["image"]
    assert (image_format["num_channels"], image_format["channel_def"]) == (2, {"0": "T1", "1": "T2"})
    assert run_cli("train", BUNDLE, "data", "--epochs", 1) == 0
    assert run_cli("evaluate", BUNDLE, "data") == 0
    assert run_cli("segment", BUNDLE, "data/imagesTr", "--output_dir", "out") == 0
    assert load_model(BUNDLE / "models").preprocessing.channels == 2
    assert load_array("out/0_seg.nii.gz").shape == label.shape


def test_bundle_from_sequence_files_reads_only_its_sequences(tiny_bundles, capsys):
    for seed in range(3):
        image, label = create_mri_phantom(seed)
        for suffix, array in {"t1": image, "t2": label * np.int16(-40), "seg": label}.items():
            save_image(f"data/{seed}/{seed}_{suffix}.nii", array)
        for suffix, array in {"t1": image, "flair": image, "seg": label}.items():
            save_image(f"other/{seed}/{seed}_{suffix}.nii", array)

    assert run_new(tiny_bundles["acdc"]) == 0
    assert run_cli("train", BUNDLE, "data", "--epochs", 1) == 0
    assert load_model(BUNDLE / "models").preprocessing.sequences == ("t1", "t2")
    assert run_cli("segment", BUNDLE, "data/0", "-o", "masks") == 0
    assert [path.name for path in Path("masks").glob("*_seg.nii.gz")] == ["0_seg.nii.gz"]
    for command in ("segment", "evaluate", "train"):
        assert run_cli(command, BUNDLE, "other") != 0
        assert "has the sequences t1, flair, but this model takes t1, t2" in "".join(capsys.readouterr())


def test_multichannel_bundle_inherits_encoder_weights():
    write_multichannel_dataset(has_file_per_channel=True)

    assert run_new("fif_unet_acdc", "--weights") == 0

    assert_encoder_is_inherited(load_model(BUNDLE / "start"), "fif_unet_acdc")
