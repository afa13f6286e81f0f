"""Assertions about network outputs."""

import torch


def flatten_outputs(outputs):
    """Return a tensor, or a list of tensors, as one vector."""
    tensors = outputs if isinstance(outputs, list) else [outputs]
    return torch.cat([tensor.flatten() for tensor in tensors])


def assert_same_values_and_gradients(actual_outputs, expected_outputs, leaves):
    """Assert that two outputs agree, and so do their gradients with respect to the tensors `leaves`."""
    actual = flatten_outputs(actual_outputs)
    expected = flatten_outputs(expected_outputs)
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn_like(actual)
    actual_gradients = torch.autograd.grad(actual, leaves, output_gradient)
    expected_gradients = torch.autograd.grad(expected, leaves, output_gradient)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-6, rtol=1e-6)
