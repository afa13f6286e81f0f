"""The time and memory of training steps, of the loss, and of everything else in a run.

    python -m benchmarks.training BUNDLE ours|literal

measures one step of the bundle's `paper` preset, and prints the result as JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from monai.engines import SupervisedTrainer
from torch import Tensor, nn

from benchmarks import inputs, reference_networks
from benchmarks.timing import measure_after_warmup, measure_process, print_results
from bundles import AutocastInferer, build_loss, build_optimizer
from bundles.config.catalog import BUNDLE_NAMES, BUNDLES_DIR, read_class_names
from bundles.config.runner import run_bundle
from bundles.models.factory import build_network
from bundles.models.recipe import Recipe
from bundles.utils.device import get_default_device
from bundles.utils.files import read_json, write_json
from bundles.utils.process import keep_freed_memory
from shared_networks.accelerate import FastMutationLoss, accelerate_training

DEVICE = get_default_device()

_IMAGE_SHAPE = (256, 256)
_WARMUP_STEP_COUNT = 3
_ISIC_CASE_COUNT = 2594


def benchmark_steps(_data_dir: Path, _work_dir: Path) -> None:
    """Measure one step of each `paper` network at its batch size. Each has its own process, for its peak memory."""
    for bundle_name in ("fif_unet_synapse", "fm_unet_busi"):
        results = {
            implementation: json.loads(measure_process("benchmarks.training", bundle_name, implementation).output)
            for implementation in ("ours", "literal")
        }
        print_results(f"Step of {bundle_name}, paper", {name: result["seconds"] for name, result in results.items()})
        peak_gib = {name: result["gib"] for name, result in results.items()}
        print_results("Its memory, with weights and optimizer", peak_gib, unit="GiB")


def benchmark_loss(_data_dir: Path, _work_dir: Path) -> None:
    """Time the forward and backward pass of the 16-term loss on 9 classes at 256 x 256, in float32."""
    implementations: dict[str, tuple[Callable[..., Tensor], torch.memory_format]] = {
        "ours": (FastMutationLoss(), torch.channels_last),
        "literal": (reference_networks.compute_mutation_loss, torch.contiguous_format),
    }
    for batch_size in (2, 16):
        outputs = [torch.randn(batch_size, 9, *_IMAGE_SHAPE, device=DEVICE) for _ in range(5)]
        labels = torch.randint(9, (batch_size, *_IMAGE_SHAPE), device=DEVICE)
        workloads = {}
        for name, (loss_function, memory_format) in implementations.items():
            leaves = [logits.clone(memory_format=memory_format).requires_grad_() for logits in outputs]
            workloads[name] = partial(_compute_gradients, loss_function, leaves, labels)
        seconds = measure_after_warmup(workloads, 9)
        milliseconds = {name: 1000 * value / batch_size for name, value in seconds.items()}
        print_results(f"16-term loss, batch {batch_size}", milliseconds, unit="ms a slice")


def _compute_gradients(loss_function: Callable[..., Tensor], outputs: list[Tensor], labels: Tensor) -> None:
    """Run the loss forward and backward."""
    torch.autograd.grad(loss_function(outputs, labels), outputs)


def benchmark_overhead(data_dir: Path, work_dir: Path) -> None:
    """Measure the fraction of training time outside the step: sampling, augmentation and logging."""
    percentages = {}
    for bundle_name in BUNDLE_NAMES:
        intervals = _record_step_intervals(bundle_name, data_dir, work_dir / f"run-{bundle_name}")
        step_seconds = sum(end - start for start, end in intervals[_WARMUP_STEP_COUNT:])
        total_seconds = intervals[-1][1] - intervals[_WARMUP_STEP_COUNT - 1][1]
        percentages[bundle_name] = 100 * (1 - step_seconds / total_seconds)
    print_results("Outside the step, compact", percentages, unit="%")


def _record_step_intervals(bundle_name: str, data_dir: Path, run_dir: Path) -> list[tuple[float, float]]:
    """Train for 9 seconds, and return the start and end time of each step."""
    intervals = []
    run_iteration = SupervisedTrainer._iteration

    def run_timed_iteration(*arguments: Any) -> Any:
        start_time = time.perf_counter()
        output = run_iteration(*arguments)
        output["loss"].item()  # waits for the GPU
        intervals.append((start_time, time.perf_counter()))
        return output

    with patch.object(SupervisedTrainer, "_iteration", run_timed_iteration):
        run_bundle(
            BUNDLES_DIR / bundle_name,
            "training",
            dataset_dir=data_dir / bundle_name.split("_")[2],
            output_dir=run_dir,
            minutes=0.15,
            pretrained=False,
            install=False,
        )
    return intervals


def benchmark_memory(data_dir: Path, work_dir: Path, presets: tuple[str, ...] = ("compact", "paper")) -> None:
    """Measure the peak memory of training on as many photographs as ISIC 2018 has, of which 5% have 30 megapixels."""
    small_paths = sorted(inputs.write_photographs(data_dir, 20, (1024, 768), work_dir).glob("images/*"))
    large_paths = sorted(inputs.write_photographs(data_dir, 20, (6700, 4450), work_dir).glob("images/*"))
    cases = []
    for index in range(_ISIC_CASE_COUNT):
        cycle_index, position = divmod(index, 20)
        image_path = large_paths[cycle_index % 20] if position == 0 else small_paths[position]
        label_path = image_path.parents[1] / f"labels/{image_path.stem}.png"
        cases.append({"image": str(image_path), "label": str(label_path), "group": index})
    datalist_path = work_dir / "isic.json"
    write_json(datalist_path, cases)
    options = ("--dataset_dir", datalist_path, "--duplicates", 2, "--minutes", 1.5, "--install", False)
    command = ("monai.bundle", "run", "--config_file", BUNDLES_DIR / "fm_unet_isic/configs/train.json", *options)
    peak_gib = {
        preset: measure_process(*command, "--preset", preset, "--output_dir", work_dir / preset).peak_gib
        for preset in presets
    }
    print_results(f"Peak memory of training on {_ISIC_CASE_COUNT:,} photographs", peak_gib, unit="GiB")


def measure_step(bundle_name: str, implementation: str) -> dict[str, float]:
    """Return the "seconds" and the peak "gib" of a training step of the `paper` preset.

    Args:
        bundle_name: a shipped bundle.
        implementation: "ours", or "literal" for the paper's equations in float32.
    """
    bundle_root = BUNDLES_DIR / bundle_name
    recipe = Recipe(**read_json(bundle_root / "configs/train.json")["presets"]["paper"])
    class_count = len(read_class_names(bundle_root))
    baseline_gib = _read_memory_gib("VmRSS")
    network = build_network(recipe, class_count).to(DEVICE)
    images = torch.rand(recipe.batch_size, recipe.preprocessing.channels, *_IMAGE_SHAPE, device=DEVICE)
    labels = torch.randint(class_count, (recipe.batch_size, 1, *_IMAGE_SHAPE), device=DEVICE)
    prepare_step = {"ours": _prepare_accelerated_step, "literal": _prepare_reference_step}[implementation]
    optimizer, compute_loss = prepare_step(recipe, network, images, labels)

    def run_step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    seconds = measure_after_warmup({implementation: run_step})[implementation]
    if DEVICE.type == "cuda":
        return {"seconds": seconds, "gib": torch.cuda.max_memory_allocated() / 2**30}
    return {"seconds": seconds, "gib": _read_memory_gib("VmHWM") - baseline_gib}


def _prepare_accelerated_step(
    recipe: Recipe, network: nn.Module, images: Tensor, labels: Tensor
) -> tuple[torch.optim.Optimizer, Callable[[], Tensor]]:
    """Return the optimizer and the forward pass that `train.json` uses."""
    keep_freed_memory()
    network = accelerate_training(network)
    images = images.contiguous(memory_format=torch.channels_last)
    inferer = AutocastInferer(DEVICE)
    loss_function = build_loss(recipe)
    return build_optimizer(recipe, network), lambda: loss_function(inferer(images, network), labels)


def _prepare_reference_step(
    recipe: Recipe, network: nn.Module, images: Tensor, labels: Tensor
) -> tuple[torch.optim.Optimizer, Callable[[], Tensor]]:
    """Return the optimizer and the forward pass as the network's paper states them."""
    reference = reference_networks.ReferenceNetwork(network)
    if recipe.sigmoid_output:
        sgd = torch.optim.SGD(reference.parameters(), 1e-3, 0.9)
        return sgd, lambda: reference_networks.compute_bce_dice_loss(reference(images), labels.float())
    adamw = torch.optim.AdamW(reference.parameters(), 1e-4)
    return adamw, lambda: reference_networks.compute_mutation_loss(reference(images), labels[:, 0])


def _read_memory_gib(key: str) -> float:
    """Return the entry `key` of /proc/self/status, which is stated in KiB."""
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) / 2**20


if __name__ == "__main__":
    print(json.dumps(measure_step(*sys.argv[1:])))
