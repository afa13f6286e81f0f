"""`medseg evaluate --masks`."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.utils.evaluation import run_evaluation, write_lesion_dataset
from tests.utils.phantoms import create_2d_phantom, create_ct_phantom, create_synthetic_dataset, save_image
from tests.utils.tiny_bundles import create_tiny_bundle, run_cli


def read_mean_dice(directory):
    return json.loads(Path(directory, "summary.json").read_text())["mean"]["dice"]


def test_missing_mask_scores_zero(tmp_path, capsys):
    bundle_root = create_tiny_bundle("fm_unet_busi", tmp_path, model=False)
    write_lesion_dataset("data", range(4))
    save_image("data/labels/3.png", np.zeros((64, 64), np.uint8))
    save_image("external/0.png", create_2d_phantom(0)[1])
    save_image("external/nested/1_mask.png", create_2d_phantom(1)[1] * (np.arange(64) % 2 * 255).astype(np.uint8))

    summary, rows = run_evaluation(bundle_root, "out", "--masks", "external")

    scores = {row["case"]: float(row["dice"]) for row in rows}
    assert scores == pytest.approx({"0": 1, "1": 2 / 3, "2": 0, "3": 0}, abs=1e-4)
    assert summary["missing"] == ["2", "3"]
    assert "2, 3" in "".join(capsys.readouterr())


def test_ambiguous_masks_are_rejected(tiny_bundles, capsys):
    write_lesion_dataset("data", [0])
    for name in ("0", "0_seg", "0_gt"):
        save_image(f"external/{name}.png", create_2d_phantom(0)[1])

    assert run_cli("evaluate", tiny_bundles["busi"], "data", "--split", "all", "--masks", "external") == 1
    assert "could both be the mask" in capsys.readouterr().err


@pytest.mark.parametrize("mask_dir", ["class_indices", "data/RawData/Training/label"])
def test_synapse_masks_may_use_either_numbering(mask_dir, tiny_bundles):
    create_synthetic_dataset("synapse", "data", (5, 7))
    save_image("class_indices/img0007.nii.gz", create_ct_phantom(7)[1])

    assert run_cli("evaluate", tiny_bundles["synapse"], "data", "--masks", mask_dir, "--output_dir", "out") == 0
    assert read_mean_dice("out") == 1


def test_stare_interobserver_dice_matches_reference(real_data_dir):
    dataset_dir = real_data_dir / "stare"
    mask_dir = next(dataset_dir.rglob("*.vk.*")).parent

    assert run_cli("evaluate", "fm_unet_stare", dataset_dir, "--split", "all", "--masks", mask_dir, "-o", "out") == 0
    assert read_mean_dice("out") == pytest.approx(0.740, abs=5e-4)
