"""The learning rate schedule and weight averaging."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.engines import IterationEvents

from bundles import WarmupCosineScheduleHandler, load_model
from bundles.config.runner import run_bundle
from tests.utils.phantoms import create_synthetic_dataset
from tests.utils.tiny_bundles import load_weights
from tests.utils.training_runs import create_recorder_overlay, prepend_handler, train_with_overlays

WARMUP_FRACTION = 0.1
PROGRESS_AFTER_WARMUP = st.floats(WARMUP_FRACTION, 1)


def create_schedule(learning_rate, final_learning_rate):
    optimizer = torch.optim.SGD([torch.zeros(1)], learning_rate)
    return WarmupCosineScheduleHandler(optimizer, learning_rate, final_learning_rate, WARMUP_FRACTION)


@given(PROGRESS_AFTER_WARMUP, PROGRESS_AFTER_WARMUP)
def test_learning_rate_decreases_to_its_final_value(first_progress, second_progress):
    schedule = create_schedule(learning_rate=2e-3, final_learning_rate=2e-4)
    earlier, later = map(schedule.compute_learning_rate, sorted([first_progress, second_progress]))
    assert 2e-3 >= earlier >= later >= schedule.compute_learning_rate(1)
    assert schedule.compute_learning_rate(1) == pytest.approx(2e-4)


@given(PROGRESS_AFTER_WARMUP)
def test_learning_rate_below_the_final_value_is_never_exceeded(progress):
    schedule = create_schedule(learning_rate=1e-4, final_learning_rate=2e-4)
    assert schedule.compute_learning_rate(progress) <= 1e-4
    assert schedule.compute_learning_rate(1) == 1e-4


def test_schedule_scales_each_parameter_group_from_its_base_rate(tiny_bundles):
    groups = "$[{'params': @network.encoder.parameters(), 'lr': 0.01}, {'params': @network.decoder.parameters()}]"
    optimizer = {"_target_": "torch.optim.Adam", "params": groups, "lr": 0.1}
    train_with_overlays(tiny_bundles["acdc"], {"optimizer": optimizer}, create_recorder_overlay())

    encoder_rates, decoder_rates = np.transpose([step["learning_rates"] for step in torch.load("steps.pt")])
    np.testing.assert_allclose(decoder_rates, 10 * encoder_rates)
    assert 0.09 < decoder_rates.max() <= 0.1
    assert 0.01 <= decoder_rates[-1] < 0.012  # the preset ends at a tenth of the base rate


class HeadBiasRecorder:
    """Records the bias of the network's head after each optimizer step."""

    def __init__(self):
        self.biases = []

    def attach(self, trainer):
        trainer.add_event_handler(IterationEvents.MODEL_COMPLETED, self.record_bias)

    def record_bias(self, trainer):
        self.biases.append(trainer.network.decoder.head.conv.bias.item())


def test_weight_averaging_saves_the_mean_of_the_last_weights(tiny_bundles):
    recorder = HeadBiasRecorder()
    options = {"presets#compact#weight_averaging_fraction": 0.5, **prepend_handler(tiny_bundles["isic"], recorder)}
    dataset_dir = create_synthetic_dataset("isic", "data")
    run_bundle(
        tiny_bundles["isic"], "training", dataset_dir=dataset_dir, output_dir="run", epochs=16, install=False, **options
    )

    expected = np.mean([recorder.biases[step - 1] for step in (8, 12, 16)])
    assert load_weights("run/model.pt")["decoder.head.conv.bias"].item() == pytest.approx(expected, abs=1e-6)
    assert load_model("run").metadata.training["epochs"] == 16
