"""Labels with inverted or permuted values."""

import json
from pathlib import Path

import numpy as np
import pytest

from bundles import UserError
from bundles.config.runner import run_bundle
from bundles.inferers.slice_inferer import BatchedSliceInferer
from tests.utils.evaluation import run_evaluation, write_lesion_dataset
from tests.utils.phantoms import (
    create_ct_phantom,
    save_image,
)
from tests.utils.tiny_bundles import run_cli


def invert_label(label):
    return (label == 0) * np.uint8(255)


@pytest.mark.parametrize(
    "command",
    [
        "evaluate BUNDLE data --split all --output_dir out",
        "train BUNDLE data --install False",
        "new moles --like BUNDLE --dataset_dir data",
    ],
)
def test_command_rejects_inverted_labels(command, tiny_bundles, capsys):
    write_lesion_dataset("data", range(3), invert_label)
    arguments = [tiny_bundles["busi"] if argument == "BUNDLE" else argument for argument in command.split()]

    assert run_cli(*arguments) == 1

    assert capsys.readouterr().err.count("is black on white") == 1
    assert not Path("out").exists()


def test_inverted_labels_are_accepted_with_label_metadata(tiny_bundles):
    write_lesion_dataset("data", range(3), invert_label)
    Path("data/dataset.json").write_text(json.dumps({"labels": {"background": 255, "lesion": 0}}))

    summary, _ = run_evaluation(tiny_bundles["busi"], "out")

    assert summary["mean"]["dice"] == 1


def test_inverted_labels_are_rejected_before_inference(tiny_bundles, monkeypatch):
    write_lesion_dataset("data", range(10), invert_label)
    monkeypatch.setattr(BatchedSliceInferer, "__call__", lambda *_: pytest.fail("inference ran"))
    with pytest.raises(UserError, match="as are 10 of the 10 labels"):
        run_bundle(tiny_bundles["busi"], "evaluation", dataset_dir="data", split="all", output_dir="out")


def test_swapped_classes_are_reported(tiny_bundles, capsys):
    image, label = create_ct_phantom()
    save_image("data/images/a.nii", image)
    save_image("data/labels/a.nii", np.array([0, 7, 2, 3, 4, 5, 6, 1, 8], np.uint8)[label])
    summary, _ = run_evaluation(tiny_bundles["synapse"], "out")
    mapping = {"aorta": "spleen", "spleen": "aorta"}
    assert summary["class_permutations"] == [{"site": "", "mapping": mapping, "dice": 0, "permuted_dice": 1}]
    assert "aorta -> spleen" in "".join(capsys.readouterr())
    assert "aorta -&gt; spleen" in Path("out/report.html").read_text()


def test_low_scores_alone_are_not_reported_as_permutation(tiny_bundles):
    image, label = create_ct_phantom()
    save_image("data/images/a.nii", image)
    save_image("data/labels/a.nii", np.roll(label, 4, axis=1))
    summary, _ = run_evaluation(tiny_bundles["synapse"], "out")
    assert summary["mean"]["dice"] < 0.5
    assert summary["class_permutations"] == []
