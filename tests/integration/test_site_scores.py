"""Evaluation and training on a dataset with several sites."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from bundles import load_model
from bundles.config.runner import run_bundle
from tests.utils.evaluation import write_lesion_dataset
from tests.utils.output_capture import capture_in_directory


def invert_label(label):
    return 1 - label


def test_evaluation_scores_each_site(tiny_bundles, capsys):
    write_lesion_dataset("exact", range(10))
    write_lesion_dataset("inverted", range(20, 23), invert_label)

    run_bundle(tiny_bundles["busi"], "evaluation", dataset_dir=["exact", "inverted"], split="all", output_dir="out")

    summary = json.loads(Path("out/summary.json").read_text())
    site_scores = {
        site: (scores["cases"], scores["mean"]["dice"], scores["interval"]["dice"])
        for site, scores in summary["per_site"].items()
    }
    assert site_scores == {"exact": (10, 1, [1, 1]), "inverted": (3, 0, [0, 0])}
    assert summary["mean"]["dice"] == pytest.approx(10 / 13)
    rows = csv.DictReader(Path("out/scores.csv").read_text("utf-8-sig").splitlines())
    assert [row["site"] for row in rows] == ["exact"] * 10 + ["inverted"] * 3
    assert "<td>inverted</td><td>3</td>" in Path("out/report.html").read_text()
    output = "".join(capsys.readouterr())
    assert "| inverted | 3 " in output
    assert "missed" not in output


def test_detection_table_counts_false_positives_by_site(tiny_bundles, capsys):
    write_lesion_dataset("exact", range(4))
    write_lesion_dataset("mixed", [10])
    write_lesion_dataset("mixed", [11, 12], np.zeros_like)

    run_bundle(tiny_bundles["busi"], "evaluation", dataset_dir=["exact", "mixed"], split="all", output_dir="out")

    lines = "".join(capsys.readouterr()).partition("Where the label shows the class:\n")[2].splitlines()[2:5]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    assert [(site, dice[:6], negatives, positives) for site, dice, *_, negatives, positives in rows] == [
        ("exact", "100.00", "0 of 4", "0 of 0"),
        ("mixed", "100.00", "0 of 1", "2 of 2"),
        ("all", "100.00", "0 of 5", "2 of 2"),
    ]
    assert "<td>0 of 1</td><td>2 of 2</td>" in Path("out/report.html").read_text()


@pytest.fixture(scope="module")
def two_site_metadata(tiny_bundles, tmp_path_factory):
    """The metadata after one epoch on sites with 16 and 4 training cases."""
    with capture_in_directory(tmp_path_factory.mktemp("sites")):
        write_lesion_dataset("exact", range(20))
        write_lesion_dataset("inverted", range(30, 35), invert_label)
        options = {"finetune": True, "learning_rate": 1e-9, "epochs": 1, "install": False, "output_dir": "run"}
        run_bundle(tiny_bundles["busi"], "training", dataset_dir=["exact", "inverted"], **options)
        return load_model("run").metadata


def test_training_weights_sites_by_square_root_of_size(two_site_metadata):
    assert two_site_metadata.training["steps"] == (16 + 2 * 4) / two_site_metadata.recipe.batch_size


def test_validation_weights_sites_equally(two_site_metadata):
    site_dice = two_site_metadata.validation["per_site"]

    assert site_dice["exact"] > site_dice["inverted"] + 0.3
    assert two_site_metadata.validation["dice"] == pytest.approx((site_dice["exact"] + site_dice["inverted"]) / 2)
