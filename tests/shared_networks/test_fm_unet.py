"""Tests of FM-Unet."""

from itertools import product

import pytest
import timm
import torch
from einops import rearrange

from benchmarks.reference_networks import forward_fm_unet
from shared_networks import FMUnet
from tests.utils.network_inputs import SMALL_FEATURES, assert_matches_reference, create_random_inputs


@pytest.fixture(params=list(product((None, "test_resnet"), (False, True), (False, True))), ids=str)
def network(request):
    """A small float64 network for each combination of encoder and feedback paths."""
    encoder, encoder_feedback, decoder_feedback = request.param
    torch.manual_seed(0)
    return FMUnet(
        features=SMALL_FEATURES, encoder=encoder, encoder_feedback=encoder_feedback, decoder_feedback=decoder_feedback
    ).double()


def store_batch_statistics(norm, inputs, _output):
    """Forward hook that overwrites the running statistics of a batch norm with those of its input."""
    norm.running_var, norm.running_mean = torch.var_mean(inputs[0].detach(), (0, 2, 3), correction=0)


def test_fm_unet_has_documented_parameter_count():
    assert sum(parameter.numel() for parameter in FMUnet().parameters()) == 48_260_481


@pytest.mark.parametrize("training", [True, False])
def test_fm_unet_matches_reference(training):
    inputs = create_random_inputs((2, 3, 64, 96))

    assert_matches_reference(FMUnet(features=(2, 4, 8, 16, 32)), forward_fm_unet, inputs, training)


def test_fm_unet_has_gradient_for_every_parameter(network):
    network(torch.randn(2, 3, 64, 64, dtype=torch.float64)).sum().backward()

    assert all(parameter.grad is not None for parameter in network.parameters())


@torch.no_grad()
def test_fm_unet_keeps_separate_statistics_for_weight_shared_blocks(network):
    """With one batch's statistics, eval mode reproduces training mode only if every call has separate buffers."""
    images = torch.randn(3, 3, 64, 64, dtype=torch.float64)
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    hooks = [norm.register_forward_hook(store_batch_statistics) for norm in norms]
    expected = network(images)
    for hook in hooks:
        hook.remove()

    torch.testing.assert_close(network.eval()(images), expected)


@pytest.mark.parametrize("encoder", ["resnet18", "mobilenetv3_small_100", "efficientnet_b0", "convnext_atto"])
def test_untrained_fm_unet_preserves_pretrained_features(encoder, tmp_path):
    torch.manual_seed(0)
    weights_path = str(tmp_path / "encoder.pth")
    torch.save(timm.create_model(encoder).state_dict(), weights_path)
    reference = timm.create_model(
        encoder, pretrained=True, pretrained_cfg_overlay={"file": weights_path}, features_only=True
    )
    images = torch.randn(1, 3, 64, 64)
    expected_features = reference.eval()(images)

    network = FMUnet(encoder=encoder, pretrained=weights_path, features=[8] * len(expected_features)).eval()

    assert network(images).shape == (1, 1, 64, 64)
    features = images
    feedback = None
    for level, expected in zip(network.encoder, expected_features[:-1], strict=False):
        features, feedback = level(features, feedback)
        torch.testing.assert_close(features, expected)


@torch.no_grad()
def test_stem_stride_equals_plain_network_on_pixel_blocks():
    strided = FMUnet(3, 2, features=(4, 4), stem_stride=2).eval()
    plain = FMUnet(12, 8, features=(4, 4)).eval()
    plain.load_state_dict(strided.state_dict())
    images = torch.randn(1, 3, 16, 24)

    blocks = rearrange(images, "b c (h i) (w j) -> b (c i j) h w", i=2, j=2)
    expected = rearrange(plain(blocks), "b (c i j) h w -> b c (h i) (w j)", i=2, j=2)

    torch.testing.assert_close(strided(images), expected)
    assert strided.size_multiple == 2 * plain.size_multiple


@pytest.mark.parametrize("arguments", [{"stem_stride": 0}, {"stem_stride": 2, "encoder": "test_resnet"}])
def test_invalid_stem_stride_is_rejected(arguments):
    with pytest.raises(ValueError, match="stem_stride must be"):
        FMUnet(**arguments)


def test_fm_unet_reports_padded_size_for_indivisible_input():
    network = FMUnet(features=(2,) * 5)

    with pytest.raises(ValueError, match=r"got 50x96\. Pad it to 64x96"):
        network(torch.zeros(1, 3, 50, 96))
