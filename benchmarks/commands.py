"""The time and memory of whole commands, from process start to exit."""

from functools import partial
from itertools import count
from pathlib import Path

from PIL import Image

from benchmarks import inputs
from benchmarks.inference import SYNAPSE
from benchmarks.timing import Workload, measure_interleaved, measure_process, print_results
from bundles.config.catalog import BUNDLES_DIR, copy_bundle

CLI_MODULE = "bundles.cli"


def benchmark_processes(data_dir: Path, work_dir: Path) -> None:
    """Time the commands that segment one CT, and those that only print."""
    image_path, _ = inputs.write_ct_case(data_dir, 131, work_dir)
    model_dir = inputs.write_untrained_model(SYNAPSE, "paper", work_dir)
    output_dir = work_dir / "processes"
    config_file = BUNDLES_DIR / SYNAPSE / "configs/inference.json"
    segment_command = (CLI_MODULE, "segment", SYNAPSE, image_path, "--output_dir", output_dir)
    monai_command = ("monai.bundle", "run", "--config_file", config_file, "--dataset_dir", image_path)
    commands = {
        "medseg segment, paper": (*segment_command, "--model_dir", model_dir),
        "monai.bundle run, paper": (*monai_command, "--output_dir", output_dir, "--model_dir", model_dir),
        "literal": ("benchmarks.baselines", model_dir, image_path, output_dir),
        "medseg segment, compact": segment_command,
        "medseg --help": (CLI_MODULE, "--help"),
        "medseg list": (CLI_MODULE, "list"),
    }

    def run_command(arguments: tuple[object, ...]) -> None:
        measure_process(*arguments)
        for mask_path in output_dir.glob("*.nii.gz"):  # the next command would otherwise spend time checking it
            mask_path.unlink()

    seconds = measure_interleaved({name: partial(run_command, arguments) for name, arguments in commands.items()})
    print_results("Whole process, CT 512x512x131", seconds)


def benchmark_startup(_data_dir: Path, work_dir: Path) -> None:
    """Time `medseg segment` on one small image, beside a process that only imports the libraries."""
    Image.new("RGB", (64, 64)).save(work_dir / "image.png")
    output_dirs = (work_dir / f"output{index}" for index in count())
    workloads: dict[str, Workload] = {
        "import torch, MONAI and timm": partial(measure_process, "benchmarks.library_imports"),
        "medseg segment": lambda: measure_process(
            CLI_MODULE, "segment", "fm_unet_busi", work_dir / "image.png", "-o", next(output_dirs)
        ),
    }
    print_results("Start-up", measure_interleaved(workloads))


def benchmark_short_training(data_dir: Path, work_dir: Path, minutes: float = 3) -> None:
    """Time a whole fine-tuning command, beside its training budget."""
    options = ("--finetune", True, "--minutes", minutes, "-o", work_dir / "run")
    bundle_root = work_dir / "bundle"  # a copy, since the run may install its model
    copy_bundle(BUNDLES_DIR / "fm_unet_busi", bundle_root, weights=True)
    process = measure_process(CLI_MODULE, "train", bundle_root, data_dir / "busi", *options)
    print_results("medseg train --minutes", {"budget": 60 * minutes, "whole process": process.seconds})


def benchmark_long_ct(data_dir: Path, work_dir: Path) -> None:
    """Measure the time and the peak memory of `medseg segment` for increasing slice counts."""
    results = {}
    for slice_count in (250, 500, 1000):
        image_path, _ = inputs.write_ct_case(data_dir, slice_count, work_dir)
        command = (CLI_MODULE, "segment", SYNAPSE, image_path)
        results[f"{slice_count} slices"] = measure_process(*command, "-o", work_dir / "masks")
    results["with probabilities"] = measure_process(*command, "-o", work_dir / "probabilities", "--probabilities")
    print_results("medseg segment, compact", {name: result.seconds for name, result in results.items()})
    print_results("Its peak memory", {name: result.peak_gib for name, result in results.items()}, unit="GiB")


def benchmark_tools(data_dir: Path, work_dir: Path) -> None:
    """Time each of the other `medseg` commands once."""
    dataset_dir = inputs.write_photographs(data_dir, 100, (1024, 768), work_dir)
    ct_scores_dir = work_dir / "ct"
    ablation_options = ("--rows", "fm,fm+encoder+decoder", "--minutes", 0.1, "--pretrained", False)
    commands = {
        "demo": ("demo", "-o", work_dir),
        "evaluate, 3 CTs": ("evaluate", SYNAPSE, data_dir / "synapse", "-o", ct_scores_dir),
        "evaluate, 100 photographs": ("evaluate", "fm_unet_isic", dataset_dir, "--split", "all", "-o", work_dir / "2d"),
        "compare": ("compare", ct_scores_dir, ct_scores_dir),
        "new, 100 photographs": ("new", work_dir / "moles", "--like", "fm_unet_isic", "--dataset_dir", dataset_dir),
        "pack": ("pack", work_dir),
        "export": ("export", "fm_unet_isic", "-o", work_dir),
        "ablate, 4 runs of 6 s": (
            "ablate",
            "fm_unet_busi",
            data_dir / "busi",
            *ablation_options,
            "-o",
            work_dir / "runs",
        ),
    }
    seconds = {name: measure_process(CLI_MODULE, *arguments).seconds for name, arguments in commands.items()}
    print_results("medseg", seconds)
