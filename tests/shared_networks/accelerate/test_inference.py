"""Tests of `freeze` on complete networks."""

import copy

import pytest
import torch

from shared_networks import FIFUNet, FMUnet, freeze

FIF_ENCODERS = [
    "maxvit_rmlp_pico_rw_256",
    "maxxvit_rmlp_nano_rw_256",
    "mobilenetv3_large_100",
    "resnet18",
    "convnext_atto",
    "test_convnext",
    "convnextv2_atto",
]


@pytest.fixture(scope="module", params=[*FIF_ENCODERS, "fm_unet"])
def network(request):
    """A network whose batch norms and layer scales are not the identity."""
    torch.manual_seed(0)
    if request.param == "fm_unet":
        network = FMUnet(features=(8, 16, 32, 256, 256))
    else:
        network = FIFUNet(3, 4, encoder=request.param, features=(8,) * 5)
    size = max(network.size_multiple, 64)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if name.endswith("gamma"):  # the initial layer scales are too small to affect the output
                parameter.uniform_(0.2, 0.6)
        network(torch.randn(2, 3, size, size))
    return network


@torch.no_grad()
def test_freeze_preserves_eval_output(network):
    torch.manual_seed(0)
    images = torch.randn(2, 3, max(network.size_multiple, 64), 256)

    frozen_network = freeze(network.train())

    torch.testing.assert_close(frozen_network(images), network.eval()(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_freeze_does_not_modify_original(network, dtype):
    expected_state = copy.deepcopy(network.state_dict())

    freeze(network.train(), dtype)

    assert network.training
    torch.testing.assert_close(network.state_dict(), expected_state, atol=0, rtol=0)
