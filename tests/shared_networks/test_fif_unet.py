"""Tests of FIF-UNet and the plain U-Net."""

from itertools import product

import pytest
import timm
import torch
from monai.losses import DiceCELoss

from benchmarks.reference_networks import ReferenceNetwork
from bundles.utils.logits import get_primary_logits
from shared_networks import FIFUNet, MutationLoss, UNet, freeze
from shared_networks.accelerate import accelerate_training
from tests.utils.network_inputs import SMALL_FEATURES, assert_matches_reference, create_random_inputs

parametrize_ablation = pytest.mark.parametrize(
    ("network_class", "csi", "cose", "mlf"), list(product((FIFUNet, UNet), *[(False, True)] * 3))
)


def build_small_network(network_class=FIFUNet, **options):
    """Return a seeded network with one input channel and three classes."""
    torch.manual_seed(0)
    if network_class is FIFUNet:
        options["encoder"] = "test_resnet"
    return network_class(1, 3, features=SMALL_FEATURES, **options)


@pytest.mark.parametrize(
    ("options", "expected_count"), [({}, 86_905_656), ({"encoder": "maxvit_rmlp_tiny_rw_256"}, 38_303_748)]
)
def test_fif_unet_has_documented_parameter_count(options, expected_count):
    assert sum(parameter.numel() for parameter in FIFUNet(**options).parameters()) == expected_count


@pytest.mark.parametrize("training", [True, False])
def test_fif_unet_matches_reference(training):
    inputs = create_random_inputs((2, 1, 64, 64))

    assert_matches_reference(
        build_small_network(), lambda network, x: ReferenceNetwork(network).train(training)(x), inputs, training
    )


@pytest.mark.parametrize("mlf", [False, True])
def test_untrained_fif_unet_predicts_mostly_background(mlf):
    torch.manual_seed(0)
    network = FIFUNet(3, 4, encoder="test_efficientnet", features=SMALL_FEATURES, mlf=mlf)

    logits = get_primary_logits(network(torch.randn(2, 3, 64, 64)))

    assert logits.argmax(1).eq(0).float().mean() > 0.7


@parametrize_ablation
def test_ablation_variant_contains_only_enabled_modules(network_class, csi, cose, mlf):
    network = build_small_network(network_class, csi=csi, cose=cose, mlf=mlf)

    class_names = {type(module).__name__ for module in network.modules()}

    assert ("CSI" in class_names, "CoSE" in class_names, "MLF" in class_names) == (csi, cose, mlf)


@parametrize_ablation
def test_ablation_variant_has_gradient_for_every_parameter(network_class, csi, cose, mlf):
    network = build_small_network(network_class, csi=csi, cose=cose, mlf=mlf)

    MutationLoss()(network(torch.randn(2, 1, 64, 32)), torch.randint(3, (2, 1, 64, 32))).backward()

    assert all(parameter.grad is not None for parameter in network.parameters())


@parametrize_ablation
def test_ablation_variant_returns_logits_at_input_size(network_class, csi, cose, mlf):
    network = build_small_network(network_class, csi=csi, cose=cose, mlf=mlf).eval()

    assert network(torch.randn(2, 1, 64, 32)).shape == (2, 3, 64, 32)


def test_fif_unet_loads_maxvit_weights_from_file(tmp_path):
    encoder_name = "maxvit_rmlp_pico_rw_256"
    weights_path = tmp_path / "maxvit.pth"
    expected_state = timm.create_model(encoder_name).state_dict()
    expected_state["norm.weight"] += 1
    torch.save(expected_state, weights_path)

    actual_state = FIFUNet(encoder=encoder_name, pretrained=str(weights_path)).encoder.state_dict()

    assert "norm.weight" in actual_state
    assert all(torch.equal(value, expected_state[name]) for name, value in actual_state.items())


@pytest.mark.parametrize("is_accelerated", [False, True])
def test_fif_unet_without_deep_supervision_trains_with_monai_loss(is_accelerated):
    network = build_small_network(deep_supervision=False)
    if is_accelerated:
        accelerate_training(network)
    compute_loss = DiceCELoss(to_onehot_y=True, softmax=True)

    compute_loss(network(torch.randn(2, 1, 64, 32)), torch.randint(3, (2, 1, 64, 32))).backward()

    assert all(parameter.grad is not None for parameter in network.parameters())


def test_fif_unet_without_deep_supervision_returns_fused_logits_in_training_mode():
    images = torch.randn(2, 1, 64, 32, generator=torch.Generator().manual_seed(0))
    expected, *stage_logits = build_small_network()(images)

    actual = build_small_network(deep_supervision=False)(images)

    assert len(stage_logits) == 4
    assert torch.equal(actual, expected)


def test_deep_supervision_does_not_change_state_dict_keys():
    assert list(build_small_network(deep_supervision=False).state_dict()) == list(build_small_network().state_dict())


def test_fif_unet_without_deep_supervision_can_be_frozen():
    network = build_small_network(deep_supervision=False)
    images = torch.randn(2, 1, 64, 32)

    with torch.no_grad():
        torch.testing.assert_close(freeze(network)(images), network.eval()(images), atol=1e-4, rtol=1e-4)
