"""The files that `medseg evaluate` writes, and the report's content."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bundles import UserError, load_model
from bundles.config.runner import run_bundle
from tests.utils.evaluation import run_evaluation, write_lesion_dataset
from tests.utils.output_capture import capture_in_directory
from tests.utils.output_directories import read_table
from tests.utils.phantoms import create_2d_phantom, create_heart_label, save_image
from tests.utils.tiny_bundles import run_cli

MARKUP_NAME = "=1+1 <img src=x onerror=alert(1)>"


def read_case_names(path):
    return [row["case"] for row in csv.DictReader(path.read_text("utf-8-sig").splitlines())]


def write_case_with_markup_name():
    image, label = create_2d_phantom()
    save_image(f"data/images/{MARKUP_NAME}.png", image)
    save_image(f"data/labels/{MARKUP_NAME}.png", label)


@pytest.fixture(scope="module")
def markup_output_dir(tiny_bundles, tmp_path_factory):
    directory = tmp_path_factory.mktemp("markup")
    with capture_in_directory(directory):
        write_case_with_markup_name()
        run_evaluation(tiny_bundles["busi"], "out")
    return directory / "out"


def test_score_table_escapes_formula_in_case_name(markup_output_dir):
    assert read_case_names(markup_output_dir / "scores.csv") == [f"'{MARKUP_NAME}"]


def test_report_escapes_html_in_case_name(markup_output_dir):
    html = (markup_output_dir / "report.html").read_text()

    assert "<img src=x" not in html
    assert "&lt;img src=x" in html


def test_report_head_references_no_url(markup_output_dir):
    assert "http" not in (markup_output_dir / "report.html").read_text().partition("<body>")[0]


def test_measurement_table_escapes_formula_once_across_reruns(tiny_bundles):
    write_case_with_markup_name()

    for input_dir in ["data", "data/images"] * 2:
        assert run_cli("segment", tiny_bundles["busi"], input_dir, "--output_dir", "out") == 0

    rows = [(row["case"], row["measure"], row["unit"]) for row in read_table("measurements.csv")]
    assert {case for case, *_ in rows} == {f"'{MARKUP_NAME}", f"images/{MARKUP_NAME}"}
    assert len(rows) == len(set(rows))


def test_existing_evaluation_is_not_overwritten(tiny_bundles, markup_output_dir, capsys):
    write_lesion_dataset("data", range(2))
    expected_files = {path: path.read_bytes() for path in markup_output_dir.iterdir()}

    assert run_cli("evaluate", tiny_bundles["isic"], "data", "--split", "all", "--output_dir", markup_output_dir) == 1

    assert "Choose another `--output_dir`" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in markup_output_dir.iterdir()} == expected_files


def test_output_directory_below_file_is_rejected(tiny_bundles):
    write_lesion_dataset("data", range(1))
    Path("file").touch()

    with pytest.raises(UserError, match="is not a writable directory"):
        run_bundle(tiny_bundles["busi"], "evaluation", dataset_dir="data", split="all", output_dir="file/out")


@pytest.mark.parametrize(
    ("dataset_type", "expected_case_count"),
    [("directory", 2), ("relative_list", 3), ("absolute_list", 3), ("sites", 5)],
)
def test_outputs_contain_no_absolute_path(dataset_type, expected_case_count, tiny_bundles, tmp_path):
    data_dir = tmp_path / "private directory/data"
    write_lesion_dataset(data_dir, range(3))
    save_image(data_dir / "labels/2.png", create_2d_phantom()[1][1:])  # its error message names a path
    prefix = "" if dataset_type == "relative_list" else f"{data_dir}/"
    cases = [{"image": f"{prefix}images/{seed}.png", "label": f"{prefix}labels/{seed}.png"} for seed in (0, 0, 1, 2)]
    list_path = data_dir / "cases.json" if dataset_type == "relative_list" else Path("lists/cases.json")
    list_path.parent.mkdir(exist_ok=True)
    list_path.write_text(json.dumps(cases))
    dataset = {"directory": data_dir, "sites": [str(data_dir), str(list_path)]}.get(dataset_type, list_path)

    with pytest.raises(UserError, match="different grid"):
        run_bundle(tiny_bundles["busi"], "evaluation", dataset_dir=dataset, split="all", output_dir="out")

    for path in Path("out").iterdir():
        assert "private directory" not in path.read_text()
        assert tmp_path.name not in path.read_text()
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["cases"] == expected_case_count
    assert "2.png: is on a" in summary["failed"][0]


@pytest.mark.parametrize(
    ("validation", "averaging_fraction", "is_selected"), [({}, 0, True), ({}, 0.2, False), (None, 0, False)]
)
def test_report_states_whether_validation_selected_model(
    validation, averaging_fraction, is_selected, tiny_bundles, capsys
):
    model = load_model(tiny_bundles["busi"] / "models")
    recipe = model.metadata.recipe.model_copy(update={"weight_averaging_fraction": averaging_fraction})
    metadata = model.metadata.model_copy(update={"validation": validation, "recipe": recipe})
    replace(model, metadata=metadata).save_to_directory(Path("run"))
    write_lesion_dataset("data", range(2))

    summary, _ = run_evaluation(tiny_bundles["busi"], "out", "--model_dir", "run")

    assert summary["chosen_by_validation"] == is_selected
    for text in (Path("out/report.html").read_text(), "".join(capsys.readouterr())):
        assert ("was selected by its score" in text) == is_selected
        assert "unseen" not in text


def test_evaluation_reports_cardiac_agreement(tiny_bundles):
    affine = np.diag([2.0, 2, 8, 1])
    predicted_systolic_radii = (8, 7, 6)
    for patient, radius in enumerate(predicted_systolic_radii):
        for frame, predicted_radius, true_radius in [("01", 11, 11), ("12", radius, 8)]:
            save_image(f"data/images/p{patient}_frame{frame}.nii.gz", create_heart_label(predicted_radius) * 60, affine)
            save_image(f"data/labels/p{patient}_frame{frame}.nii.gz", create_heart_label(true_radius), affine)

    summary, _ = run_evaluation(tiny_bundles["acdc"], "out")

    agreements = {agreement["measure"]: agreement for agreement in summary["heart"]}
    voxel_counts = {radius: np.sum(create_heart_label(radius) == 3) for radius in (11, *predicted_systolic_radii)}
    errors = [100 * (voxel_counts[8] - voxel_counts[radius]) / voxel_counts[11] for radius in predicted_systolic_radii]
    ejection_fraction = agreements["left ventricle ejection fraction"]
    assert ejection_fraction["bias"] == ejection_fraction["absolute_error"] == pytest.approx(np.mean(errors))
    assert ejection_fraction["limits"][1] == pytest.approx(np.mean(errors) + 1.96 * np.std(errors, ddof=1))
    expected_mass = 1.05 * 0.032 * np.sum(create_heart_label(11) == 2)  # g/ml times ml for each voxel
    assert agreements["myocardium mass"]["pairs"][0][1] == pytest.approx(expected_mass)
    assert Path("out/report.html").read_text().count("Bland-Altman plot of") == 7
