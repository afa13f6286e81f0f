"""Tests of `accelerate_training`."""

import copy
from functools import partial

import pytest
import torch

from shared_networks import FIFUNet, FMUnet, freeze
from shared_networks.accelerate import accelerate_training
from tests.utils.network_inputs import SMALL_FEATURES, create_random_inputs
from tests.utils.networks import assert_same_values_and_gradients

NETWORK_FACTORIES = {
    "fif_unet": partial(FIFUNet, 3, 3, encoder="test_efficientnet", features=SMALL_FEATURES),
    "fm_unet": partial(FMUnet, features=(2, 4, 8)),
    "fm_unet_timm": partial(FMUnet, encoder="test_efficientnet", features=(4,) * 5, presence=True),
}


@pytest.fixture(params=NETWORK_FACTORIES)
def network(request):
    """A small float64 network in training mode."""
    torch.manual_seed(0)
    return NETWORK_FACTORIES[request.param]().double()


@pytest.fixture
def accelerated_network(network):
    """An accelerated copy of `network`."""
    return accelerate_training(copy.deepcopy(network))


@pytest.fixture
def images():
    """A batch of three RGB images."""
    return create_random_inputs((3, 3, 64, 64))[0]


def test_accelerate_training_replaces_modules(network, accelerated_network):
    assert set(map(type, accelerated_network.modules())) != set(map(type, network.modules()))


def test_accelerate_training_preserves_parameter_objects(network):
    original_parameters = list(network.parameters())

    accelerate_training(network)

    assert all(actual is expected for actual, expected in zip(network.parameters(), original_parameters, strict=True))


def test_accelerated_network_matches_original(network, accelerated_network, images):
    assert_same_values_and_gradients(accelerated_network(images), network(images), [images])


@torch.no_grad()
def test_accelerated_network_has_same_state_dict_after_forward_pass(network, accelerated_network, images):
    accelerated_network(images)
    network(images)

    assert list(accelerated_network.state_dict()) == list(network.state_dict())
    torch.testing.assert_close(accelerated_network.state_dict(), network.state_dict())


@torch.no_grad()
def test_accelerated_network_can_be_frozen(network, accelerated_network, images):
    accelerated_network(images)  # updates the running statistics
    network(images)

    frozen_network = freeze(accelerated_network, torch.float64)

    torch.testing.assert_close(frozen_network(images), network.eval()(images))
