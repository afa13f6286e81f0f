"""Check and time inference and training on CUDA against the CPU. The exit status is 1 if a check fails.

    python -m benchmarks.gpu DATA [DEVICE]

The device `cpu` only tests this script.
"""

import logging
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.agreement import compute_pooled_dice
from benchmarks.timing import measure_seconds
from bundles import Segmenter, load_model, load_split
from bundles.config.catalog import BUNDLE_NAMES, BUNDLES_DIR
from bundles.config.runner import run_bundle
from bundles.metrics.statistics import format_table
from bundles.utils.device import check_device, describe_device, select_dtype

_CASE_COUNTS = {"synapse": 1, "acdc": 4, "busi": 32, "isic": 32, "stare": 2}
_MIN_AGREEMENT_DICE = 0.995
_MIN_VALIDATION_DICE = {"fif_unet_acdc": 0.88, "fm_unet_isic": 0.9}


@dataclass(frozen=True)
class CheckResult:
    """The result of one check.

    Attributes:
        name: what was checked.
        dice: the measured Dice.
        min_dice: the lowest Dice that passes.
        timing: the measured speed, as text.
    """

    name: str
    dice: float
    min_dice: float
    timing: str

    @property
    def is_passed(self) -> bool:
        """Whether `dice` reaches `min_dice`."""
        return self.dice >= self.min_dice


def check_inference(data_dir: Path, device: torch.device) -> Iterator[CheckResult]:
    """Yield for each bundle the agreement of its masks on `device` with those on the CPU in float32."""
    for bundle_name in BUNDLE_NAMES:
        layout = bundle_name.split("_")[2]
        cases = load_split(data_dir / layout, bundle_name.startswith("fm"), layout).val
        paths = [case.image.path for case in cases[: _CASE_COUNTS[layout]]]
        segmenter = Segmenter(bundle_name, device=device)
        reference = Segmenter(bundle_name, device="cpu", precision="fp32")
        # This also warms up both segmenters for the timing.
        dice = compute_pooled_dice(((segmenter(path), reference(path)) for path in paths), len(segmenter.classes))
        device_seconds = measure_seconds(partial(segmenter, paths[0]))
        cpu_seconds = measure_seconds(partial(reference, paths[0]))
        timing = f"{device_seconds:.3f} s a case, and {cpu_seconds:.3f} s on the CPU"
        yield CheckResult(f"{bundle_name}: masks against the CPU's", dice, _MIN_AGREEMENT_DICE, timing)


def check_training(data_dir: Path, device: torch.device, work_dir: Path, minutes: float = 0.1) -> Iterator[CheckResult]:
    """Yield the validation Dice after fine-tuning for `minutes`, and after resuming for as long again.

    A faulty training step, or weights that are not restored, would lower the Dice. A stage without steps scores 0.
    """
    for bundle_name, min_dice in _MIN_VALIDATION_DICE.items():
        dataset_dir = data_dir / bundle_name.split("_")[2]
        run_dir = work_dir / bundle_name
        stages: dict[str, dict[str, Any]] = {
            "training": {"output_dir": run_dir, "minutes": minutes, "finetune": True},
            "resuming": {"resume": run_dir, "minutes": 2 * minutes},
        }
        previous_step_count = 0
        for stage_name, options in stages.items():
            run_bundle(
                BUNDLES_DIR / bundle_name, "training", dataset_dir=dataset_dir, device=device, install=False, **options
            )
            metadata = load_model(run_dir).metadata
            assert metadata.validation
            step_count = metadata.training["steps"] - previous_step_count
            previous_step_count = metadata.training["steps"]
            dice = metadata.validation["dice"] if step_count > 0 else 0
            throughput = step_count * metadata.recipe.batch_size / (60 * minutes)
            yield CheckResult(f"{bundle_name}: {stage_name}", dice, min_dice, f"{throughput:.0f} samples a second")


def main(data_dir: Path, device: torch.device) -> int:
    """Run all checks, print their table, and return the exit status."""
    print(f"{describe_device(device)}, {select_dtype(device)}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as work_dir:
        results = [*check_inference(data_dir, device), *check_training(data_dir, device, Path(work_dir))]
    rows = [["check", "Dice", "result", "time"]]
    for result in results:
        rows.append([result.name, f"{result.dice:.4f}", "passed" if result.is_passed else "FAILED", result.timing])
    print(format_table(rows))
    return 0 if all(result.is_passed for result in results) else 1


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    sys.exit(main(Path(sys.argv[1]).resolve(), check_device(sys.argv[2] if sys.argv[2:] else "cuda")))
