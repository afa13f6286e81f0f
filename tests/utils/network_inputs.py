"""Seeded inputs for the tests of `shared_networks`, and the comparison of a module with its reference."""

import torch

from tests.utils.networks import assert_same_values_and_gradients

SMALL_FEATURES = (4, 4, 8, 8, 8)


def create_random_inputs(*shapes):
    """Seed torch, and return one float64 tensor that requires a gradient for each shape."""
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_matches_reference(module, forward_reference, inputs, training):
    """Assert that `module(*inputs)` and `forward_reference(module, *inputs)` agree in value and gradient."""
    module.double()
    module(*inputs)  # updates the running statistics, so that batch normalization is not the identity in eval mode
    module.train(training)
    expected = forward_reference(module, *inputs)
    assert_same_values_and_gradients(module(*inputs), expected, [*inputs, *module.parameters()])
