"""Which slices and windows of an image the network processes."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor

from bundles import BatchedSliceInferer, OrientSlicesd, Segmenter, load_model
from bundles.inferers.slice_sampling import interpolate_logits, predict_by_bisection, select_slice_indices
from bundles.inferers.windows import find_foreground_roi
from bundles.models.ensemble import load_models
from bundles.models.store import Model
from tests.utils.phantoms import AFFINE, create_mri_phantom


class ThresholdNetwork(torch.nn.Module):
    """Predicts foreground above 0.5, unless its input is wider than `max_width`. It records each input's size."""

    size_multiple = 4

    def __init__(self, sigmoid_output=False, max_width=1000):
        super().__init__()
        self.sigmoid_output = sigmoid_output
        self.max_width = max_width
        self.input_sizes = []

    def forward(self, images):
        self.input_sizes += [tuple(images.shape[2:])] * len(images)
        logits = images * (images.shape[3] <= self.max_width) - 0.5
        return logits if self.sigmoid_output else torch.cat([-logits, logits], 1)


def save_modified_model(bundle_root, model_dir, tile_size=None, **changes):
    model = load_model(bundle_root / "models")
    recipe = model.metadata.recipe
    settings = recipe.preprocessing.model_copy(update={"tile_size": tile_size or recipe.preprocessing.tile_size})
    recipe = recipe.model_copy(update={"preprocessing": settings, **changes})
    Model(model.metadata.model_copy(update={"recipe": recipe}), model.weights).save_to_directory(model_dir)
    return model_dir


def orient_frames(frames, slice_spacing=5.0):
    """Return the preprocessed image of `frames`, which is (frame, X, Y, Z)."""
    image = MetaTensor(frames, affine=torch.diag(torch.tensor([2, 2, slice_spacing, 1])))
    return OrientSlicesd("image", "ct")({"image": image})["image"]


@pytest.fixture
def predict_foreground(tiny_bundles):
    def predict(image, network, **changes):
        recipe = load_model(tiny_bundles["acdc"] / "models").metadata.recipe.model_copy(update=changes)
        logits = BatchedSliceInferer(recipe, "fp32")(image[None], network)[0]
        return logits[0] > 0 if network.sigmoid_output else logits.argmax(0) > 0

    return predict


@pytest.mark.parametrize("sigmoid_output", [False, True])
def test_fine_pass_covers_only_the_largest_component(sigmoid_output, predict_foreground):
    image = torch.zeros(1, 96, 88, 2)
    image[0, 70:80, 5:12] = 1
    expected = image[0] > 0
    image[0, 2, 80, 0] = 1
    network = ThresholdNetwork(sigmoid_output)
    assert torch.equal(predict_foreground(image, network, coarse_to_fine=True, min_component_ratio=0.2), expected)
    assert network.input_sizes == [(96, 88)] * 2 + [(32, 32)] * 8


def test_fine_pass_covers_the_whole_slice_after_an_empty_coarse_pass(predict_foreground):
    image = torch.zeros(1, 96, 88, 2)
    image[0, 70:80, 5:12] = image[0, 2:9, 70:80] = 1
    assert torch.equal(predict_foreground(image, ThresholdNetwork(max_width=32), coarse_to_fine=True), image[0] > 0)


def test_stationary_cine_has_a_single_coarse_pass(predict_foreground):
    frames = torch.zeros(5, 96, 96, 2)
    frames[:, 40:50, 40:52] = 1
    image = orient_frames(frames)
    network = ThresholdNetwork()
    assert predict_foreground(image, network, coarse_to_fine=True).sum() == frames.sum()
    assert network.input_sizes.count((96, 96)) == 2


@pytest.mark.parametrize("offset", [20, 40])
def test_cine_frames_are_complete_when_the_structure_moves(offset, tiny_bundles, tmp_path):
    image, label = create_mri_phantom()
    paddings = [((0, offset), (0, offset), (0, 0)), ((offset, 0), (offset, 0), (0, 0))]
    images, labels = (np.stack([np.pad(array, padding) for padding in paddings], -1) for array in (image, label))
    model_dir = save_modified_model(tiny_bundles["acdc"], tmp_path / "model", coarse_to_fine=True)
    np.testing.assert_array_equal(Segmenter(model_dir)(images, AFFINE), labels)


@given(st.data(), st.integers(1, 300), st.integers(1, 300), st.sampled_from([32, 128]))
def test_roi_contains_all_foreground_in_at_least_one_window(data, row_count, column_count, window_size):
    labels = np.zeros((2, row_count, column_count), np.uint8)
    for value in (1, 2):
        labels[value - 1, data.draw(st.integers(0, row_count - 1)), data.draw(st.integers(0, column_count - 1))] = value
    cropped = labels[:, *find_foreground_roi(labels, window_size, 0)]
    assert cropped.sum() == 3
    assert np.all(cropped.shape[1:] >= np.minimum(window_size, labels.shape[1:]))


@pytest.mark.parametrize(("slice_spacing", "expected_count"), [(0.5, 5), (1.5, 13), (2.5, 37), (5.0, 37)])
def test_only_thin_slices_are_skipped(slice_spacing, expected_count, predict_foreground):
    ramp = torch.linspace(0, 0.99, 37).expand(1, 32, 32, 37)
    image = orient_frames(ramp, slice_spacing)
    network = ThresholdNetwork()
    assert torch.equal(predict_foreground(image, network, max_slice_step_mm=4.5), image[0] > 0.5)
    assert len(network.input_sizes) == expected_count


def test_stable_slices_get_the_larger_step(predict_foreground):
    frames = torch.zeros(1, 32, 32, 121)
    frames[:, 2:6, 2:6] = 1
    frames[:, 10:30, 10:30, 51:74] = 1
    image = orient_frames(frames, slice_spacing=1.0)
    network = ThresholdNetwork()

    foreground = predict_foreground(image, network, max_slice_step_mm=2, max_stable_step_mm=8)

    assert len(network.input_sizes) == 16 + 2 * 2  # every eighth slice, and two bisections at each end of the block
    assert torch.equal(foreground, predict_foreground(image, ThresholdNetwork(), max_slice_step_mm=2))


@given(st.lists(st.integers(0, 2), min_size=1, max_size=150), st.integers(1, 5))
def test_bisection_leaves_no_gap_between_different_masks(classes, stride):
    logits = torch.eye(3)[classes][..., None, None]
    initial_positions = select_slice_indices(len(classes), 1, stride)

    predicted = dict(predict_by_bisection(lambda indices: [logits[indices]], range(len(classes)), initial_positions, 1))

    assert list(predicted) == sorted({*predicted, *initial_positions})
    assert all(torch.equal(value[0], logits[index]) for index, value in predicted.items())
    assert all(stop - start == 1 or classes[start] == classes[stop] for start, stop in pairwise(predicted))


@given(st.integers(1, 60), st.floats(0.3, 6))
def test_interpolated_logits_equal_numpy_interp(slice_count, slice_spacing):
    slice_indices = select_slice_indices(slice_count, slice_spacing, 4.5)
    logits = torch.randn(len(slice_indices), 1, 1, 1, generator=torch.Generator().manual_seed(0))
    interpolated = torch.cat(list(interpolate_logits(zip(slice_indices, logits.split(1), strict=True))))
    expected = np.interp(range(slice_count), slice_indices, logits.flatten())
    np.testing.assert_allclose(interpolated.flatten(), expected, atol=1e-5)


def test_models_with_different_tile_sizes_form_an_ensemble(tiny_bundles, tmp_path):
    model_dir = save_modified_model(tiny_bundles["stare"], tmp_path / "model", tile_size=80)
    assert len(load_models([model_dir, tiny_bundles["stare"] / "models"]).members) == 2
