"""The scores of `medseg evaluate` under the default protocol and under the papers' protocols."""

import numpy as np
import pytest

from tests.utils.evaluation import run_evaluation
from tests.utils.phantoms import create_2d_phantom, create_ct_phantom, save_image

_, LESION_LABEL = create_2d_phantom()
LESION_FRACTION = LESION_LABEL.mean()  # of the image, for any seed


def write_ct_with_detection_errors():
    """Class 1 is a false positive, class 2 a false negative, class 3 a true negative, and the others are exact."""
    image, label = create_ct_phantom()
    save_image("data/images/a.nii", np.where(np.isin(label, (2, 3)), -1000, image))
    save_image("data/labels/a.nii", np.where(np.isin(label, (1, 3)), 0, label))


def write_lesions_with_label_errors():
    """Two labels are exact, one covers the entire image, and one is empty."""
    for seed in range(4):
        image, label = create_2d_phantom(seed)
        save_image(f"data/images/{seed}.png", image)
        save_image(f"data/labels/{seed}.png", [label, label, np.ones_like(label), np.zeros_like(label)][seed])


def test_default_protocol_penalizes_detection_errors(tiny_bundles):
    write_ct_with_detection_errors()

    summary, rows = run_evaluation(tiny_bundles["synapse"], "out")

    diagonal_mm = str(round(float(np.linalg.norm([88, 72, 30])), 6))
    expected_scores = [("0.0", diagonal_mm), ("0.0", diagonal_mm), ("", ""), ("1.0", "0.0")]
    assert [(row["dice"], row["hd95"]) for row in rows[:4]] == expected_scores
    assert summary["mean"]["dice"] == pytest.approx(5 / 7)
    assert summary["per_class"]["aorta"]["false"] == 1
    assert summary["per_class"]["gallbladder"]["missed"] == 1


def test_transunet_protocol_rewards_false_positive(tiny_bundles):
    write_ct_with_detection_errors()

    summary, rows = run_evaluation(tiny_bundles["synapse"], "out", "--protocol", "paper")

    assert [(row["dice"], row["hd95"]) for row in rows[:3]] == [("1.0", "0.0"), ("0.0", "0.0"), ("0.0", "0.0")]
    assert summary["protocol"] == "paper"
    assert summary["mean"]["dice"] == 6 / 8


def test_default_protocol_averages_iou_over_images(tiny_bundles):
    write_lesions_with_label_errors()

    summary, _ = run_evaluation(tiny_bundles["busi"], "out")

    assert summary["mean"]["iou"] == pytest.approx((2 + LESION_FRACTION) / 4)
    assert summary["where_present"]["mean"]["iou"] == pytest.approx((2 + LESION_FRACTION) / 3)


def test_fm_unet_protocol_pools_iou_over_batch(tiny_bundles):
    write_lesions_with_label_errors()

    summary, _ = run_evaluation(tiny_bundles["busi"], "out", "--protocol", "paper")

    iou = 3 * LESION_FRACTION / (2 * LESION_FRACTION + 1)
    assert summary["mean"] == pytest.approx({"iou": iou, "dice": 2 * iou / (1 + iou)})
