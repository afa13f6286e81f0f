"""CT volumes and labels whose header has no orientation."""

import json
import shutil
from functools import partial
from itertools import permutations, product
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from bundles import Segmenter, UserError, load_model, load_split
from bundles.data.fingerprints import compute_fingerprints
from bundles.io.image import ImageSource
from bundles.io.labels import read_label
from bundles.io.orientation import parse_orientation
from bundles.io.reader import read_image
from bundles.transforms.slice_orientation import SliceOrientation
from tests.utils.phantoms import AFFINE, create_ct_phantom, create_synthetic_dataset, load_array, save_image
from tests.utils.stored_masks import FIXTURES_DIR
from tests.utils.tiny_bundles import have_equal_weights, run_cli
from tests.utils.training_runs import read_csv_rows
from tests.utils.volumes import assert_same_grid

IMAGE, LABEL = create_ct_phantom()
TRAINED_MODEL_DIR = FIXTURES_DIR / "models/ct"  # unlike the tiny models, this one is not invariant to flips
ALL_CODES = ["".join(codes) for axes in permutations(("LR", "AP", "SI")) for codes in product(*axes)]


def reorient_volume(array, codes):
    """Return the RAS `array` as a NIfTI image with the axes `codes`."""
    orientations = nib.orientations
    transform = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), orientations.axcodes2ornt(codes))
    return nib.Nifti1Image(array, AFFINE).as_reoriented(transform)


def save_unoriented(path, array, codes="LAS"):
    """Save the RAS `array` with the axes `codes`, and with only the spacing in its header."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = reorient_volume(array, codes)
    voxels = np.asanyarray(image.dataobj)
    spacing = " ".join(map(str, image.header.get_zooms()))
    sizes = " ".join(map(str, voxels.shape))
    headers = {
        ".nrrd": f"NRRD0004\ntype: short\ndimension: 3\nsizes: {sizes}\nspacings: {spacing}\n"
        "endian: little\nencoding: raw\n\n",
        ".mha": f"NDims = 3\nDimSize = {sizes}\nElementSpacing = {spacing}\nElementType = MET_SHORT\n"
        "ElementDataFile = LOCAL\n",
    }
    if path.suffix in headers:
        path.write_bytes(headers[path.suffix].encode() + voxels.astype("<i2").tobytes("F"))
    else:
        unoriented = nib.Nifti1Image(voxels, None)
        unoriented.header.set_zooms(image.header.get_zooms())
        nib.save(unoriented, path)
    return path


def create_unoriented_synapse(directory):
    for path in create_synthetic_dataset("synapse", directory).rglob("*.nii.gz"):
        save_unoriented(path, load_array(path))
    return Path(directory)


def read_case_row(output_directory):
    return read_csv_rows(Path(output_directory, "cases.csv"))[0]


def read_mean_dice(output_directory):
    return np.mean([float(row["dice"]) for row in read_csv_rows(Path(output_directory, "scores.csv"))])


def write_paired_datalists(case_count):
    """Write the same cases with oriented headers and with unoriented SPR axes. All but the first are for validation."""
    for name, save_volume in {"oriented": save_image, "unoriented": partial(save_unoriented, codes="SPR")}.items():
        cases = []
        for index in range(case_count):
            image, label = create_ct_phantom(seed=500 + index)
            image_path = save_volume(f"{name}/images/{index}.nii", image)
            label_path = save_volume(f"{name}/labels/{index}.nii", label)
            cases.append({"image": str(image_path), "label": str(label_path)})
        Path(f"{name}.json").write_text(json.dumps({"training": cases[:1], "validation": cases[1:]}))


@given(st.sampled_from(ALL_CODES))
def test_orientation_option_yields_the_slices_of_an_oriented_header(codes):
    image = read_image(ImageSource(save_unoriented("ct.nii", IMAGE, codes), orientation=codes), is_2d=False)
    slice_orientation = SliceOrientation.from_image(image, "ct")
    assert np.array_equal(slice_orientation.view_slices(image.array)[0], IMAGE[::-1, ::-1].T)
    assert slice_orientation.spacing == (5, 2, 2)


@pytest.mark.parametrize("codes", ["", "LA", "LRS", "LASS", "XYZ", True])
def test_invalid_orientation_is_rejected(codes):
    with pytest.raises(UserError, match="three axis codes"):
        parse_orientation(codes)


@pytest.mark.parametrize("name", ["ct.nii.gz", "ct.nrrd", "ct.mha"])
def test_outputs_keep_the_header_geometry(name, tiny_bundles):
    path = save_unoriented(name, IMAGE, "SPR")
    options = ("--orientation", "spr", "--formats", "seg_nrrd", "--output_dir", "out")
    assert run_cli("segment", tiny_bundles["synapse"], path, *options) == 0
    assert np.array_equal(load_array("out/ct_seg.nii.gz"), reorient_volume(LABEL, "SPR").dataobj)
    assert_same_grid("out/ct_seg.nii.gz", path)
    assert_same_grid("out/ct.seg.nrrd", path)
    assert "assumed" not in read_case_row("out")["note"]


def test_default_orientation_is_noted(tiny_bundles):
    assert run_cli("segment", tiny_bundles["synapse"], save_unoriented("ct.nii", IMAGE), "--output_dir", "out") == 0
    assert "LAS was assumed" in read_case_row("out")["note"]
    assert np.array_equal(nib.load("out/ct_seg.nii.gz").affine, nib.load("ct.nii").affine)


def test_segmenter_accepts_an_unoriented_nibabel_image(tiny_bundles):
    image = nib.load(save_unoriented("ct.nii", IMAGE))
    assert np.array_equal(Segmenter(tiny_bundles["synapse"])(image), LABEL[::-1])


def test_header_orientation_is_not_overridden():
    image = read_image(ImageSource(save_image("ct.nii", IMAGE), orientation="LPI"), is_2d=False)
    assert np.array_equal(SliceOrientation.from_image(image, "ct").view_slices(image.array)[0], IMAGE[::-1, ::-1].T)


def test_other_orientation_is_segmented_again(tiny_bundles):
    arguments = ("segment", tiny_bundles["synapse"], save_unoriented("ct.nii", IMAGE), "--output_dir", "out")
    run_cli(*arguments)
    first_provenance_tag = nib.load("out/ct_seg.nii.gz").header["descrip"]
    assert run_cli(*arguments, "--orientation", "RAS") == 0
    assert nib.load("out/ct_seg.nii.gz").header["descrip"] != first_provenance_tag


@pytest.mark.parametrize("image_name", ["ct.nii", "ct.nrrd"])
@pytest.mark.parametrize("label_name", ["label.nii", "label.mha"])
def test_unoriented_label_aligns_by_index(image_name, label_name):
    image = read_image(ImageSource(save_unoriented(image_name, IMAGE, "RAS"), orientation="RAS"), is_2d=False)
    assert np.array_equal(read_label([ImageSource(save_unoriented(label_name, LABEL, "RAS"))], image, 9), LABEL)


def test_unoriented_label_aligns_with_an_oriented_image():
    image = read_image(ImageSource(save_image("ct.nii", IMAGE)), is_2d=False)
    assert np.array_equal(read_label([ImageSource(save_unoriented("label.nii", LABEL, "RAS"))], image, 9), LABEL)


def test_label_written_by_itk_aligns_with_an_unoriented_image():
    image = read_image(ImageSource(save_unoriented("ct.nii", IMAGE)), is_2d=False)
    sitk.WriteImage(sitk.ReadImage(str(save_unoriented("label.nii", LABEL))), "label.nrrd")
    assert np.array_equal(read_label([ImageSource(Path("label.nrrd"))], image, 9), LABEL[::-1])


def test_oriented_label_aligns_with_an_unoriented_image_of_the_same_axes():
    image = read_image(ImageSource(save_unoriented("ct.nii", IMAGE, "RAS"), orientation="RAS"), is_2d=False)
    assert np.array_equal(read_label([ImageSource(save_image("label.nii", LABEL))], image, 9), LABEL)


def test_synapse_download_has_the_fingerprints_of_oriented_files():
    digests = []
    for directory in (create_synthetic_dataset("synapse", "oriented"), create_unoriented_synapse("unoriented")):
        cases = load_split(directory, False, "synapse").select_cases("all")
        digests.append([compute_fingerprints(case, read_image(case.image, is_2d=False), "ct") for case in cases])
    assert digests[0] == digests[1]


def test_synapse_download_is_segmented_without_a_note(tiny_bundles):
    path = create_unoriented_synapse("data") / "RawData/Training/img/img0007.nii.gz"
    assert run_cli("segment", tiny_bundles["synapse"], path, "--output_dir", "out") == 0
    assert "assumed" not in read_case_row("out")["note"]


def test_synapse_download_is_evaluated_without_options(tiny_bundles):
    assert run_cli("evaluate", tiny_bundles["synapse"], create_unoriented_synapse("data"), "--output_dir", "out") == 0
    assert read_mean_dice("out") == pytest.approx(1)


def test_synapse_download_is_trained_without_options(tiny_bundles):
    options = ("--epochs", 1, "--install", False, "--output_dir", "run")
    assert run_cli("train", tiny_bundles["synapse"], create_unoriented_synapse("data"), *options) == 0
    assert json.loads(Path("run/model.json").read_text())["trained_on"]


def test_external_masks_without_orientation_are_scored(tiny_bundles):
    save_unoriented("data/images/a.nii.gz", IMAGE, "LPS")
    save_unoriented("data/labels/a.nii.gz", LABEL, "LPS")
    save_unoriented("masks/a.nrrd", LABEL, "LPS")
    options = ("--masks", "masks", "--split", "all", "--orientation", "LPS", "--output_dir", "out")
    assert run_cli("evaluate", tiny_bundles["synapse"], "data", *options) == 0
    assert read_mean_dice("out") == pytest.approx(1)


def test_invalid_orientation_option_gives_an_error_message(tiny_bundles, capsys):
    assert run_cli("segment", tiny_bundles["synapse"], save_image("ct.nii", IMAGE), "--orientation", "LRS") == 1
    assert "three axis codes" in capsys.readouterr().err


@pytest.mark.parametrize("load_volume", [str, nib.load], ids=["path", "nibabel"])
def test_segmenter_orientation_gives_the_mask_of_an_oriented_header(load_volume):
    default_segmenter = Segmenter(TRAINED_MODEL_DIR, precision="fp32")
    expected = reorient_volume(default_segmenter(save_image("oriented.nii", IMAGE)), "RPI").dataobj
    volume = load_volume(save_unoriented("ct.nii", IMAGE, "RPI"))
    assert np.array_equal(Segmenter(TRAINED_MODEL_DIR, precision="fp32", orientation="RPI")(volume), expected)
    assert not np.array_equal(default_segmenter(volume), expected)


def test_segmenter_rejects_an_invalid_orientation(tiny_bundles):
    with pytest.raises(UserError, match="three axis codes"):
        Segmenter(tiny_bundles["synapse"], orientation="LRS")


def test_crossval_orientation_gives_the_results_of_oriented_headers(tiny_bundles):
    write_paired_datalists(case_count=2)
    training_options = ("--folds", 2, "--epochs", 1, "--finetune", TRAINED_MODEL_DIR, "--device", "cpu")
    for name, options in {"oriented": (), "unoriented": ("--orientation", "SPR")}.items():
        arguments = (name, "--output_dir", f"{name}_folds", *training_options, *options)
        assert run_cli("crossval", tiny_bundles["synapse"], *arguments) == 0

    for fold in range(2):
        assert have_equal_weights(f"oriented_folds/fold_{fold}/model.pt", f"unoriented_folds/fold_{fold}/model.pt")
    (oriented_mask,) = map(load_array, Path("oriented_folds").rglob("0_seg.nii.gz"))
    (unoriented_mask,) = map(load_array, Path("unoriented_folds").rglob("0_seg.nii.gz"))
    assert len(np.unique(oriented_mask)) > 1
    assert np.array_equal(unoriented_mask, reorient_volume(oriented_mask, "SPR").dataobj)


def calibrate_model_copy(bundle_root, datalist, *options):
    """Calibrate a copy of the bundle's model, and return its calibration."""
    model_dir = shutil.copytree(bundle_root / "models", Path("model"), dirs_exist_ok=True)
    assert run_cli("calibrate", bundle_root, datalist, "--model_dir", model_dir, "--device", "cpu", *options) == 0
    return load_model(model_dir).metadata.calibration


def test_calibrate_orientation_gives_the_calibration_of_oriented_headers(tiny_bundles):
    write_paired_datalists(case_count=4)
    expected = calibrate_model_copy(tiny_bundles["synapse"], "oriented.json")
    assert calibrate_model_copy(tiny_bundles["synapse"], "unoriented.json", "--orientation", "SPR") == expected
    assert calibrate_model_copy(tiny_bundles["synapse"], "unoriented.json", "--orientation", "IPR") != expected
