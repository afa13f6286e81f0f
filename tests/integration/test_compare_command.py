"""`medseg compare` on the output of `medseg evaluate`."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.utils.evaluation import run_evaluation, write_lesion_dataset
from tests.utils.output_capture import capture_in_directory
from tests.utils.phantoms import create_2d_phantom, save_image
from tests.utils.tiny_bundles import run_cli

CASE_COUNT = 3


@pytest.fixture(scope="module")
def baseline_dir(tiny_bundles, tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline")
    with capture_in_directory(directory):
        write_lesion_dataset("data", range(CASE_COUNT))
        run_evaluation(tiny_bundles["busi"], "a")
    return directory


@pytest.fixture(autouse=True)
def copy_baseline(baseline_dir, tmp_path):
    """Provide the dataset `data` and its evaluation `a`, in which every Dice is 1."""
    shutil.copytree(baseline_dir, tmp_path, dirs_exist_ok=True)


def evaluate_modified_labels(bundle_root, modify_label):
    """Evaluate into `b`, after replacing each label by `modify_label(index, label)`."""
    for index in range(CASE_COUNT):
        save_image(f"data/labels/{index}.png", modify_label(index, create_2d_phantom(index)[1]))
    run_evaluation(bundle_root, "b")


def test_compare_prints_paired_difference(tiny_bundles, capsys):
    for index in range(CASE_COUNT):
        save_image(f"data/images/{index}.png", 255 - create_2d_phantom(index)[0])
    run_evaluation(tiny_bundles["busi"], "b")

    assert run_cli("compare", "a", "b") == 0

    output = " ".join(capsys.readouterr().out.split())
    assert "| lesion | dice | 100.00 | 0.00 | -100.00 (-100.00 to -100.00) |" in output


def test_compare_reads_scores_saved_by_spreadsheet(capsys):
    assert run_cli("compare", "a", "a") == 0
    expected_output = capsys.readouterr().out
    path = Path("a/scores.csv")
    text = path.read_text("utf-8-sig").replace(",", ";").replace(".", ",").replace("False", "FALSE")
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")

    assert run_cli("compare", "a", "a") == 0

    assert capsys.readouterr().out == expected_output


def test_compare_rejects_different_protocols(tiny_bundles, capsys):
    run_evaluation(tiny_bundles["busi"], "b", "--protocol", "paper")

    assert run_cli("compare", "a", "b") == 1
    assert "Use one `--protocol`" in capsys.readouterr().err


def test_compare_rejects_different_labels_of_equal_size(tiny_bundles, capsys):
    evaluate_modified_labels(tiny_bundles["busi"], lambda _, label: np.roll(label, 1, axis=0))

    assert run_cli("compare", "a", "b") == 1
    assert "have different labels" in capsys.readouterr().err


def test_compare_excludes_case_with_modified_label(tiny_bundles, capsys):
    evaluate_modified_labels(tiny_bundles["busi"], lambda index, label: np.roll(label, index == 1, axis=0))

    assert run_cli("compare", "a", "b") == 0

    output = capsys.readouterr().out
    assert "2 cases in common" in output
    assert "whose labels differ between A and B: 1." in output


def test_compare_uses_label_sizes_without_digests(tiny_bundles, capsys):
    evaluate_modified_labels(tiny_bundles["busi"], lambda index, label: label * (index != 1))
    rows = list(csv.DictReader(Path("a/scores.csv").read_text("utf-8-sig").splitlines()))
    with Path("a/scores.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [name for name in rows[0] if name != "label_digest"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)

    assert run_cli("compare", "a", "b") == 0
    assert "2 cases in common" in capsys.readouterr().out
