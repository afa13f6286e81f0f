"""Random augmentation of training batches."""

import numpy as np
import pytest
import torch

from bundles import CompressedCacheDataset, PatchDataLoader, load_model, load_split
from bundles.models.recipe import Recipe
from bundles.transforms.augmentation import augment_batch, shift_organ_intensity
from tests.utils.phantoms import create_synthetic_dataset
from tests.utils.tiny_bundles import build_case_transform

SPATIAL_AUGMENTATION = {
    "flip_and_rotate90": True,
    "rotate_degrees": 30,
    "zoom_range": (0.8, 1.3),
    "translate_fraction": 0.1,
    "elastic_magnitude": 0.04,
    "edge_cutout_prob": 0.3,
    "cutmix_prob": 0.5,
}


@pytest.mark.parametrize(
    ("layout", "transunet_policy"), [("acdc", False), ("acdc", True), ("busi", False), ("stare", False)]
)
def test_spatial_augmentation_keeps_labels_aligned_with_images(layout, transunet_policy, tiny_bundles):
    metadata = load_model(tiny_bundles[layout] / "models").metadata
    augmentation = SPATIAL_AUGMENTATION | {"transunet_policy": transunet_policy}
    recipe = Recipe(**metadata.recipe.model_dump() | {"augmentation": augmentation, "batch_size": 32})
    cases = load_split(create_synthetic_dataset(layout, "data"), recipe.preprocessing.is_2d, layout).train
    dataset = CompressedCacheDataset(cases, build_case_transform(recipe.preprocessing, metadata.classes), (0,), (1,))

    batch = PatchDataLoader(dataset, recipe, 0, "cpu").create_batch(0)

    labels = batch["label"].round()
    classes_from_intensity = (batch["image"][:, :1] * (len(metadata.classes) - 1)).round()
    agreement = (classes_from_intensity == labels).float()
    assert agreement[labels > 0].mean() > 0.8
    assert agreement.mean() > 0.95


def test_contrast_washout_dims_only_enhanced_tissue(tiny_bundles):
    values = load_model(tiny_bundles["synapse"] / "models").metadata.recipe.model_dump()
    recipe = Recipe(**values | {"augmentation": {"contrast_washout_prob": 1}})
    size = recipe.sample_size
    images = torch.tensor([0.1, 0.75, 1])[None, :, None, None].repeat(20, 1, size, size)

    augmented, _ = augment_batch(images, torch.zeros_like(images[:, :1]), recipe, np.random.default_rng(0))

    fat, organ, bone = augmented.transpose(0, 1)
    np.testing.assert_allclose(fat, 0.1, atol=1e-4)
    np.testing.assert_allclose(bone, 1, atol=1e-3)
    assert 0.4 < organ.min() < organ.max() < 0.7


def test_organ_intensity_shift_follows_the_organ_through_the_slices():
    image = torch.full((3, 32, 32), 100, dtype=torch.uint8)
    organ = torch.zeros(3, 32, 32, dtype=torch.bool)
    organ[0, 4:12, 4:12] = True
    organ[1, 10:20, 10:20] = True

    results = [shift_organ_intensity(image, organ, np.random.default_rng(seed)) for seed in range(20)]

    shifts = torch.stack(results).int() - 100
    dilated_organ = torch.max_pool2d(organ.float(), 3, 1, 1).bool()
    assert (shifts.amax(0)[organ] > 10).all()
    assert (shifts.amin(0)[organ] < 0).all()
    assert not shifts[:, ~dilated_organ].any()
