"""The bfloat16 paths, which are emulated on a processor that lacks the type."""

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from bundles import Segmenter
from tests.utils.phantoms import compute_dice
from tests.utils.stored_masks import FIXTURES_DIR
from tests.utils.training_runs import create_recorder_overlay, train_with_overlays


@pytest.fixture(autouse=True)
def force_bfloat16(monkeypatch):
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)


@pytest.mark.parametrize(("model_name", "image_name"), [("mri", "mri_small.nii.gz"), ("lesion", "lesion.png")])
def test_bfloat16_mask_agrees_with_float32(model_name, image_name):
    model_dir = FIXTURES_DIR / "models" / model_name
    image_path = FIXTURES_DIR / "images" / image_name
    expected = Segmenter(model_dir, device="cpu", precision="fp32")(image_path)
    dtypes = set()

    with register_module_forward_hook(lambda _module, _inputs, output: dtypes.add(getattr(output, "dtype", None))):
        mask = Segmenter(model_dir, device="cpu")(image_path)

    assert torch.bfloat16 in dtypes
    assert compute_dice(mask, expected) > 0.97


def test_bfloat16_training_step_agrees_with_float32(tiny_bundles, tmp_path, monkeypatch):
    steps = {}
    for precision in ("auto", "fp32"):
        (tmp_path / precision).mkdir()
        monkeypatch.chdir(tmp_path / precision)
        train_with_overlays(tiny_bundles["busi"], create_recorder_overlay(), device="cpu", precision=precision)
        steps[precision] = torch.load("steps.pt")[-1]
    assert steps["auto"]["pred"].dtype == torch.bfloat16
    assert steps["auto"]["loss"].item() == pytest.approx(steps["fp32"]["loss"].item(), rel=0.02)
