"""Inference from files to masks in a warm process, beside peers."""

import io
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from PIL import Image

from benchmarks import baselines, inputs, nnunet
from benchmarks.timing import Workload, measure_after_warmup, measure_interleaved, measure_seconds, print_results
from bundles import Segmenter, load_split
from bundles.config.catalog import BUNDLES_DIR
from bundles.config.runner import run_bundle
from bundles.models.store import Model, load_model
from bundles.utils.device import get_default_device, select_dtype

SYNAPSE = "fif_unet_synapse"
ISIC = "fm_unet_isic"

type Pipelines = dict[str, baselines.Pipeline]


def run_inference(bundle_name: str, model: Model, input_path: Path, output_dir: Path, **options: Any) -> None:
    """Run the inference config with a loaded model. Previews are off by default, since no peer draws any."""
    options = {"previews": False, "skip_finished": False, **options}
    bundle_root = BUNDLES_DIR / bundle_name
    run_bundle(bundle_root, "inference", model=model, dataset_dir=input_path, output_dir=output_dir / "ours", **options)


def benchmark_ct(data_dir: Path, work_dir: Path) -> None:
    """Time a CT through the paper-size and the compact model, and through their peers."""
    paper_model = load_model(inputs.write_untrained_model(SYNAPSE, "paper", work_dir))
    smp_model = _create_smp_model(SYNAPSE, work_dir)
    with redirect_stdout(io.StringIO()):
        cases = {str(index): inputs.write_ct_case(data_dir, 100, work_dir, index) for index in range(3)}
        nnunet_predictor = nnunet.create_predictor(cases, paper_model.metadata.classes, work_dir)
    paper_pipelines = _create_precision_pipelines("FIF-UNet Small", SYNAPSE, paper_model)
    paper_pipelines |= {
        "stock MONAI": partial(baselines.segment_with_monai, paper_model.network),
        "reference": partial(baselines.segment_reference_ct, paper_model.network),
    }
    compact_pipelines = _create_compact_pipelines(SYNAPSE)
    compact_pipelines |= {
        "smp U-Net in stock MONAI": partial(baselines.segment_with_monai, smp_model.network, channels=3),
        "nnU-Net 2D": nnunet_predictor,
    }
    warmup_path, _ = inputs.write_ct_case(data_dir, 4, work_dir)
    _measure_pipelines(paper_pipelines | compact_pipelines, warmup_path, work_dir, rounds=1)
    for slice_count, pipelines in (12, paper_pipelines), (12, compact_pipelines), (131, compact_pipelines):
        image_path, _ = inputs.write_ct_case(data_dir, slice_count, work_dir)
        print_results(f"CT 512x512x{slice_count}", _measure_pipelines(pipelines, image_path, work_dir))


def benchmark_thin_slices(data_dir: Path, work_dir: Path) -> None:
    """Time thin-slice CT with and without `max_slice_step_mm`."""
    model = load_model(BUNDLES_DIR / SYNAPSE / "models")
    recipe = model.metadata.recipe.model_copy(update={"max_slice_step_mm": None})
    unskipped_model = replace(model, metadata=model.metadata.model_copy(update={"recipe": recipe}))
    pipelines: Pipelines = {
        "compact": partial(run_inference, SYNAPSE, model),
        "every slice": partial(run_inference, SYNAPSE, unskipped_model),
    }
    warmup_path, _ = inputs.write_ct_case(data_dir, 4, work_dir)
    _measure_pipelines(pipelines, warmup_path, work_dir, rounds=1)
    for slice_count, slice_mm in (429, 1.5), (800, 0.8):
        image_path, _ = inputs.write_ct_case(data_dir, slice_count, work_dir, slice_mm=slice_mm)
        durations = _measure_pipelines(pipelines, image_path, work_dir, rounds=1)
        print_results(f"CT 512x512x{slice_count}, {slice_mm} mm", durations)


def benchmark_cine(data_dir: Path, work_dir: Path) -> None:
    """Time a cine through `Segmenter` and through the inference config."""
    path = next((data_dir / "acdc").rglob("*_4d.nii.gz"))
    model = load_model(BUNDLES_DIR / "fif_unet_acdc/models")
    segmenter = Segmenter("fif_unet_acdc")
    pipelines: Pipelines = {
        "Segmenter": lambda image_path, _: segmenter(image_path),
        "segment": partial(run_inference, "fif_unet_acdc", model, previews=True),
    }
    print_results("Cine", _measure_pipelines(pipelines, path, work_dir))


def benchmark_2d_images(data_dir: Path, work_dir: Path) -> None:
    """Time a directory of photographs through the compact model and through smp's U-Net on the same encoder."""
    segmenter = Segmenter(ISIC)
    smp_model = _create_smp_model(ISIC, work_dir)
    pipelines = _create_compact_pipelines(ISIC)
    pipelines |= {
        "predict_all, nothing written": lambda input_dir, _: list(segmenter.predict_all(input_dir)),
        "smp U-Net in stock MONAI": partial(baselines.segment_2d_with_monai, smp_model),
    }
    for image_count, size in (48, (600, 450)), (8, (6700, 4450)):
        _print_directory_results(pipelines, inputs.write_photographs(data_dir, image_count, size, work_dir), work_dir)


def benchmark_paper_2d_images(data_dir: Path, work_dir: Path) -> None:
    """Time a directory of photographs through the paper-size FM-Unet and through its reference implementation."""
    model = load_model(inputs.write_untrained_model("fm_unet_busi", "paper", work_dir))
    pipelines = _create_precision_pipelines("FM-Unet 48M", "fm_unet_busi", model)
    pipelines["reference"] = partial(baselines.segment_reference_2d, model.network)
    warmup_dir = inputs.write_photographs(data_dir, 2, (300, 200), work_dir)
    _measure_pipelines(pipelines, warmup_dir / "images", work_dir, rounds=1)
    _print_directory_results(pipelines, inputs.write_photographs(data_dir, 8, (600, 450), work_dir), work_dir)


def benchmark_single_image(data_dir: Path, _work_dir: Path) -> None:
    """Time one 2D image through `Segmenter.predict`, which includes its confidence."""
    workloads: dict[str, Workload] = {}
    for layout in ("isic", "busi", "stare"):
        paths = cycle(case.image.path for case in load_split(data_dir / layout, True, layout).val)
        results = map(Segmenter(f"fm_unet_{layout}").predict, paths)
        workloads[f"fm_unet_{layout}"] = partial(next, results)
    durations = measure_after_warmup(workloads, rounds=15)
    print_results("One 2D image", {name: 1000 * seconds for name, seconds in durations.items()}, unit="ms")


def benchmark_rerun(_data_dir: Path, work_dir: Path, image_count: int = 2000) -> None:
    """Time `segment` on a directory whose masks are all finished."""
    input_dir = work_dir / "images"
    input_dir.mkdir()
    for index in range(image_count):
        Image.new("RGB", (64, 64), (index % 256, index // 256, 0)).save(input_dir / f"{index}.png")
    tiny_recipe = {
        "network": {"name": "UNet", "features": [4, 4]},
        "preprocessing": {"modality": "picture", "size": 64},
    }
    model = load_model(inputs.write_untrained_model(ISIC, "compact", work_dir, **tiny_recipe))
    segment = partial(run_inference, ISIC, model, input_dir, work_dir, previews=True, skip_finished=True)
    print_results(f"{image_count} images", {name: measure_seconds(segment) for name in ("first run", "second run")})


def benchmark_matrix_product(_data_dir: Path, _work_dir: Path, size: int = 2048) -> None:
    """Measure the best rate of a large matrix product, which approximates the hardware's limit."""
    device = get_default_device()
    rates = {}
    for dtype in dict.fromkeys([select_dtype(device), torch.float32]):
        multiply = partial(torch.mm, *torch.randn(2, size, size, dtype=dtype, device=device))
        rates[str(dtype)] = 2 * size**3 / min(measure_seconds(multiply) for _ in range(15)) / 1e12
    print_results("Matrix product", rates, unit="TFLOP/s")


def _measure_pipelines(pipelines: Pipelines, input_path: Path, work_dir: Path, rounds: int = 3) -> dict[str, float]:
    """Return the median seconds of each pipeline. Each call writes to a new directory."""

    def run_pipeline(pipeline: baselines.Pipeline) -> None:
        pipeline(input_path, Path(mkdtemp(dir=work_dir)))

    workloads = {name: partial(run_pipeline, pipeline) for name, pipeline in pipelines.items()}
    slow_names = [name for name in pipelines if "nnU-Net" in name or "fp32" in name]
    with redirect_stdout(io.StringIO()):
        return measure_interleaved(workloads, rounds, unrepeated=slow_names)


def _print_directory_results(pipelines: Pipelines, dataset_dir: Path, work_dir: Path) -> None:
    paths = list((dataset_dir / "images").iterdir())
    width, height = Image.open(paths[0]).size
    durations = _measure_pipelines(pipelines, dataset_dir / "images", work_dir)
    milliseconds = {name: 1000 * seconds / len(paths) for name, seconds in durations.items()}
    print_results(f"{len(paths)} JPEGs of {width}x{height}", milliseconds, unit="ms each")


def _create_smp_model(bundle_name: str, work_dir: Path) -> Model:
    """Return an untrained U-Net of segmentation_models_pytorch with the encoder of the bundle's model."""
    encoder = load_model(BUNDLES_DIR / bundle_name / "models").metadata.recipe.network["encoder"]
    network = {"name": "smp.Unet", "encoder": encoder}
    return load_model(inputs.write_untrained_model(bundle_name, "compact", work_dir, network=network))


def _create_precision_pipelines(name: str, bundle_name: str, model: Model) -> Pipelines:
    pipelines: Pipelines = {name: partial(run_inference, bundle_name, model)}
    if select_dtype(get_default_device()) != torch.float32:
        pipelines[f"{name}, fp32"] = partial(run_inference, bundle_name, model, precision="fp32")
    return pipelines


def _create_compact_pipelines(bundle_name: str) -> Pipelines:
    model = load_model(BUNDLES_DIR / bundle_name / "models")
    uncalibrated_model = replace(model, metadata=model.metadata.model_copy(update={"calibration": None}))
    return {
        "compact": partial(run_inference, bundle_name, model),
        "without confidence": partial(run_inference, bundle_name, uncalibrated_model),
        "with previews": partial(run_inference, bundle_name, model, previews=True),
    }
