"""Reusing an output directory with other images, bundles and weights, and after corrections."""

import errno
import fcntl
import os
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image, PngImagePlugin

from bundles import load_model
from bundles.io.image import QualityFlag
from bundles.io.reader import read_image
from bundles.models.store import Model
from bundles.quality.assessment import QualityAssessment
from tests.utils.output_directories import (
    erase_half_of_mask,
    list_backups,
    read_cases,
    read_output_files,
    read_review_cases,
    read_table,
    run_segment,
    save_2d_inputs,
    save_heart_phase,
)
from tests.utils.phantoms import (
    AFFINE,
    create_2d_phantom,
    create_ct_phantom,
    create_heart_label,
    load_array,
    save_image,
)

INPUT_TYPES = {"busi": (".png", create_2d_phantom), "synapse": (".nii.gz", create_ct_phantom)}
BACKUP_NAMES = ["cases-earlier.csv", "measurements-earlier.csv"]
CLASS_FLAG = QualityFlag("failed", "The mask of the left ventricle probably failed.")
CLASS_NOTE = QualityFlag("", "The right ventricle is small.")
CASE_NOTE = QualityFlag("", "The orientation is assumed.")


def read_areas():
    rows = read_table("measurements.csv")
    return {(row["case"], row["bundle"]): row["value"] for row in rows if row["measure"] == "area"}


@pytest.mark.parametrize("is_corrected", [False, True])
@pytest.mark.parametrize("layout", INPUT_TYPES)
def test_different_image_at_same_path_is_rejected_until_mask_is_deleted(layout, is_corrected, tiny_bundles, capsys):
    suffix, create_phantom = INPUT_TYPES[layout]
    mask_path = Path(f"out/IM0001_seg{suffix}")
    image_path = save_image(f"IM0001{suffix}", create_phantom(0)[0])
    run_segment(tiny_bundles[layout], image_path)
    if is_corrected:
        erase_half_of_mask(mask_path)
        run_segment(tiny_bundles[layout], image_path)
    earlier_files = read_output_files()
    save_image(image_path, create_phantom(1)[0])

    run_segment(tiny_bundles[layout], image_path, "--skip_finished", False, expected_status=1)

    assert "or delete that mask" in capsys.readouterr().err
    assert {name for name, _ in read_output_files().items() ^ earlier_files.items()} == {"cases.csv", "review.html"}
    assert read_cases()["IM0001"]["status"] == "refused"

    mask_path.unlink()
    run_segment(tiny_bundles[layout], image_path)

    assert np.array_equal(load_array(mask_path) > 0, create_phantom(1)[1] > 0)


def test_image_with_same_name_in_other_directory_is_rejected(tiny_bundles, capsys):
    run_segment(tiny_bundles["busi"], save_image("a/x.png", create_2d_phantom(0)[0]))
    run_segment(tiny_bundles["busi"], save_image("b/x.png", create_2d_phantom(1)[0]), expected_status=1)

    assert "the mask of another image" in capsys.readouterr().err
    assert np.array_equal(load_array("out/x_seg.png"), create_2d_phantom(0)[1] * 255)


@pytest.mark.parametrize("layout", INPUT_TYPES)
def test_rerun_never_replaces_correction_that_keeps_provenance_tag(layout, tiny_bundles):
    suffix, create_phantom = INPUT_TYPES[layout]
    for name in ("finished", "corrected"):
        save_image(f"in/{name}{suffix}", create_phantom()[0])
    run_segment(tiny_bundles[layout])
    corrected_path = Path(f"out/corrected_seg{suffix}")
    correction = load_array(corrected_path)[::-1]
    if layout == "busi":
        text_chunks = PngImagePlugin.PngInfo()
        text_chunks.add_text("medseg", Image.open(corrected_path).info["medseg"])
        save_image(corrected_path, correction, pnginfo=text_chunks)
    else:
        nib.save(nib.Nifti1Image(correction, AFFINE, nib.load(corrected_path).header), corrected_path)
    content = corrected_path.read_bytes()
    finished_path = Path(f"out/finished_seg{suffix}")
    inode = finished_path.stat().st_ino

    for skip_finished in (True, False):
        run_segment(tiny_bundles[layout], "in", "--skip_finished", skip_finished)

        assert (finished_path.stat().st_ino == inode) == skip_finished
        assert corrected_path.read_bytes() == content


def test_rerun_does_not_read_unchanged_images(tiny_bundles, monkeypatch, capsys):
    save_2d_inputs("a", "b", "c")
    run_segment(tiny_bundles["busi"])
    earlier_files = read_output_files()
    save_image("in/new.png", create_2d_phantom(3)[0])
    read_names = []

    def record_read(source, *arguments):
        read_names.append(source.path.name)
        return read_image(source, *arguments)

    monkeypatch.setattr("bundles.transforms.io.read_image", record_read)
    run_segment(tiny_bundles["busi"])

    assert read_names == ["new.png"]
    assert "1 written, 3 already finished" in "".join(capsys.readouterr())
    assert read_output_files()["a_seg.png"] == earlier_files["a_seg.png"]


def test_rerun_detects_changed_image_with_same_size_and_mtime(tiny_bundles, capsys):
    for name in "ab":
        save_image(f"in/{name}.bmp", create_2d_phantom(0)[0])
    run_segment(tiny_bundles["busi"])
    status = os.stat("in/a.bmp")
    save_image("in/a.bmp", create_2d_phantom(1)[0])
    os.utime("in/a.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))

    run_segment(tiny_bundles["busi"], expected_status=1)

    assert "1 of 2 cases failed" in capsys.readouterr().err
    assert read_cases()["a"]["status"] == "refused"


def test_rerun_detects_change_in_detached_data_file(tiny_bundles):
    Path("in").mkdir()
    for name in "ab":
        sitk.WriteImage(sitk.GetImageFromArray(create_ct_phantom(0)[0].T), f"in/{name}.mhd")
    run_segment(tiny_bundles["synapse"])
    Path("in/a.raw").write_bytes(create_ct_phantom(1)[0].T.tobytes())

    run_segment(tiny_bundles["synapse"], expected_status=1)

    assert read_cases()["a"]["status"] == "refused"


def test_rerun_adds_newly_requested_files(tiny_bundles):
    save_2d_inputs("a", "b")
    run_segment(tiny_bundles["busi"], "in", "--previews", False)

    for options, name in [([], "a_preview.png"), (["--formats", "seg_nrrd"], "a.seg.nrrd")]:
        run_segment(tiny_bundles["busi"], "in", *options)

        assert Path("out", name).exists()


def test_rerun_replaces_images_of_earlier_mask_after_interruption(tiny_bundles):
    save_2d_inputs("a", "b")
    run_segment(tiny_bundles["busi"])
    cases = read_review_cases()
    paths = {name: [Path("out", cases[name][key]) for key in ("previewUrl", "stackUrl")] for name in "ab"}
    expected_preview = paths["a"][0].read_bytes()
    for source, destination in zip(paths["b"], paths["a"], strict=True):
        shutil.copy(source, destination)

    run_segment(tiny_bundles["busi"])

    assert paths["a"][0].read_bytes() == expected_preview
    assert cases["a"]["digest"] in paths["a"][1].read_text()


@pytest.mark.parametrize("previews", [True, False])
def test_corrected_mask_has_no_values_until_it_is_measured_again(previews, tiny_bundles):
    save_2d_inputs("x", "y")
    run_segment(tiny_bundles["busi"], "in/x.png")
    preview = load_array("out/x_preview.png")
    mask = erase_half_of_mask("out/x_seg.png")

    run_segment(tiny_bundles["busi"], "in/y.png")

    assert read_areas()["x", "fm_unet_busi"] == ""
    assert read_table("measurements.csv")[0]["flag"] == "changed"

    run_segment(tiny_bundles["busi"], "in", "--previews", previews)

    assert read_areas()["x", "fm_unet_busi"] == str(np.count_nonzero(mask))
    assert read_table("measurements.csv")[0]["corrected"] == "True"
    assert np.array_equal(load_array("out/x_seg.png"), mask)
    assert not np.array_equal(load_array("out/x_preview.png"), preview)


def test_second_bundle_preserves_results_of_first_bundle(tiny_bundles):
    run_segment(tiny_bundles["busi"], save_image("x.png", create_2d_phantom()[0]))
    earlier_files = read_output_files()
    earlier_rows = read_table("measurements.csv")
    save_image("x.nii.gz", create_ct_phantom()[0])

    for _ in range(2):
        run_segment(tiny_bundles["isic"], "x.png")
        run_segment(tiny_bundles["synapse"], "x.nii.gz")
        run_segment(tiny_bundles["busi"], "x.png")

    files = read_output_files()
    assert files.keys() - earlier_files.keys() == {
        *("x_fm_unet_isic_seg.png", "x_fm_unet_isic_preview.png"),
        *("x_fif_unet_synapse_seg.nii.gz", "x_fif_unet_synapse_preview.png"),
    }
    assert all(files[name] == earlier_files[name] for name in ("x_seg.png", "x_preview.png"))
    rows = read_table("measurements.csv")
    assert rows[: len(earlier_rows)] == earlier_rows
    assert len({(row["bundle"], row["structure"]) for row in rows}) == 1 + 1 + 8


def test_user_files_with_output_names_are_preserved(tiny_bundles):
    names = ("x", "x_seg", "x_preview", "y", "y_preview")
    paths = [save_image(f"out/{name}.png", create_2d_phantom()[0]) for name in names]
    paths.append(Path("out/measurements.csv"))
    paths[-1].write_text("patient;weight\n1;70\n")
    contents = [path.read_bytes() for path in paths]

    run_segment(tiny_bundles["busi"], "out")

    assert [path.read_bytes() for path in paths] == contents
    assert Path("out/y_seg.png").exists()


def test_other_weights_are_reported_with_backup_of_tables(tiny_bundles, capsys):
    first_model = load_model(tiny_bundles["busi"] / "models")
    first_model.network.decoder.head.conv.bias.data += 10
    second_model = Model.from_network(first_model.network, first_model.metadata)
    second_model.save_to_directory(Path("second"))
    save_2d_inputs("a", "b")
    run_segment(tiny_bundles["busi"])
    tables = {name: read_table(f"{name}.csv") for name in ("cases", "measurements")}

    for _ in range(2):
        run_segment(tiny_bundles["busi"], "in", "--model_dir", "second")

    output = "".join(capsys.readouterr())
    assert output.count(f"Replaced 2 mask(s) made by the weights {first_model.metadata.sha256[:12]}") == 1
    assert list_backups() == BACKUP_NAMES
    for name, rows in tables.items():
        assert read_table(f"{name}-earlier.csv") == rows
        assert {row["model"] for row in rows} == {first_model.metadata.sha256[:12]}
        assert {row["model"] for row in read_table(f"{name}.csv")} == {second_model.metadata.sha256[:12]}


def test_other_options_are_reported(tiny_bundles, capsys):
    save_2d_inputs("a", "b")
    run_segment(tiny_bundles["busi"])
    run_segment(tiny_bundles["busi"], "in", "--tta")

    assert "Replaced 2 mask(s) made by the same weights" in "".join(capsys.readouterr())
    assert list_backups() == BACKUP_NAMES


@pytest.fixture
def assessed_heart(tiny_bundles, monkeypatch):
    assessment = QualityAssessment(0.8, (CASE_NOTE,), (0.7, None, 0.2), (CLASS_NOTE, None, CLASS_FLAG))
    with monkeypatch.context() as patch:
        patch.setattr("bundles.reports.output_directory.assess_quality", lambda *_: assessment)
        run_segment(tiny_bundles["acdc"], save_heart_phase("in/a.nii.gz", 11))


def test_class_assessment_is_reported(assessed_heart):
    case = read_cases()["a"]
    names = ("right_ventricle", "myocardium", "left_ventricle")
    assert [case[f"{name}_confidence"] for name in names] == ["0.7", "", "0.2"]
    assert case["flags"] == "failed"
    assert [case["note"].count(flag.note) for flag in (CLASS_FLAG, CLASS_NOTE, CASE_NOTE)] == [1, 1, 1]
    volumes = {row["structure"]: row for row in read_table("measurements.csv") if row["measure"] == "volume"}
    assert [row["flag"] for row in volumes.values()] == ["", "", "failed"]
    assert CLASS_NOTE.note in volumes["right ventricle"]["note"]
    expected_volume_ml = np.sum(create_heart_label(11) == 3) * 0.032
    assert float(volumes["left ventricle"]["value"]) == pytest.approx(expected_volume_ml, rel=1e-3)
    review_case = read_review_cases()["a"]
    assert CLASS_FLAG.note in review_case["notes"]
    assert review_case["structures"][2].items() >= {"confidence": 0.2, "flag": "failed"}.items()


def test_class_assessment_survives_rerun(assessed_heart, tiny_bundles):
    earlier_files = read_output_files()

    run_segment(tiny_bundles["acdc"])

    assert read_output_files() == earlier_files


def test_directory_of_release_0_2_1_keeps_rows_with_corrections(tiny_bundles):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/0.2.1/segmentations", "out")
    earlier_rows = read_table("measurements.csv")
    mask = erase_half_of_mask("out/b_seg.png")

    run_segment(tiny_bundles["synapse"], save_image("a.nii.gz", create_ct_phantom()[0]))

    legacy_rows = [row for row in read_table("measurements.csv") if not row["bundle"]]
    assert [{column: row[column] for column in earlier_rows[0]} for row in legacy_rows] == earlier_rows

    run_segment(tiny_bundles["busi"], save_image("b.png", create_2d_phantom(1)[0]))

    assert read_areas()["b", "fm_unet_busi"] == str(np.count_nonzero(mask))

    run_segment(tiny_bundles["busi"], save_image("a.png", create_2d_phantom(2)[0]), expected_status=1)
    run_segment(tiny_bundles["busi"], save_image("a.png", create_2d_phantom(0)[0]))

    assert sorted(read_areas()) == [("a", "fm_unet_busi"), ("b", "fm_unet_busi")]


@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_file_system_without_locks_is_reported_before_inference(error_code, tiny_bundles, monkeypatch, capsys):
    def raise_lock_error(*_):
        raise OSError(error_code, "No locks")

    monkeypatch.setattr(fcntl, "flock", raise_lock_error)
    run_segment(tiny_bundles["busi"], save_image("x.png", create_2d_phantom()[0]), expected_status=1)

    assert "without file locks" in capsys.readouterr().err
    assert not read_output_files()
