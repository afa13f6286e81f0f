"""Exporting a model's network as a torch.export program and as ONNX."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.nn.attention import SDPBackend, sdpa_kernel

from bundles.apps.pipeline_description import describe_pipeline
from bundles.models.factory import get_size_multiple
from bundles.models.store import Model
from bundles.utils.errors import InputError, UserError, wrap_read_errors
from bundles.utils.files import exists, open_atomic, read_json, write_bytes, write_json

log = logging.getLogger(__name__)

_RELATIVE_TOLERANCE = 0.01  # of the largest logit
_SPATIAL_AXES = {2: "height", 3: "width"}


def export_model(model: Model, output_dir: Path, name: str) -> list[Path]:
    """Write `NAME.pt2`, `NAME.onnx` and `NAME.onnx.json`, which describes the steps before and after the network.

    Args:
        model: the model to export.
        output_dir: the directory for the files.
        name: the stem of the file names.

    Returns:
        The paths of the three files.

    Raises:
        InputError: if one of the files exists and was not exported from `model`.
        UserError: if the exporter is not installed, or the ONNX model's logits differ from PyTorch's.
    """
    if not find_spec("onnxscript"):
        raise UserError('Export needs the extra `export`: run `pip install ".[export]"` in the checkout.')
    paths = [output_dir / f"{name}.{suffix}" for suffix in ("pt2", "onnx", "onnx.json")]
    program_path, onnx_path, description_path = paths
    with wrap_read_errors(description_path, "the description of an export"):
        exported_checksum = read_json(description_path).get("weights_sha256") if exists(description_path) else None
    for path in paths:
        if exported_checksum != model.metadata.sha256 and exists(path):
            raise InputError(path, "exists, and is not from this model. Choose another `--output_dir`, or move it.")

    settings = model.preprocessing
    size_multiple = get_size_multiple(model.network)
    size = settings.size or settings.tile_size
    size += -size % size_multiple
    example = torch.randn(2, settings.channels, size, size, generator=torch.Generator().manual_seed(0))
    dynamic_axes = {} if settings.size else _SPATIAL_AXES
    program = _export_program(model.network, example, dynamic_axes, size_multiple)
    onnx_content = _convert_to_onnx(program, dynamic_axes)
    _check_onnx(onnx_content, model.network, example[:1])

    # The description is written first, because it tells a later export which model the files belong to.
    write_json(description_path, _describe_export(model, size, size_multiple))
    write_bytes(onnx_path, onnx_content)
    program.example_inputs = None
    with open_atomic(program_path) as file:
        torch.export.save(program, file)
    return paths


def _export_program(
    network: nn.Module, example: Tensor, dynamic_axes: dict[int, str], size_multiple: int
) -> ExportedProgram:
    """Trace `network` with a dynamic batch size and dynamic lengths of `dynamic_axes`."""
    # The lengths are declared as multiples, because the exporter cannot always infer that from the network.
    lengths = {axis: size_multiple * Dim(f"{name}_blocks", min=2) for axis, name in dynamic_axes.items()}
    program = torch.export.export(network, (example,), dynamic_shapes=({0: Dim.AUTO, **lengths},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which contains local paths
    return program


def _convert_to_onnx(program: ExportedProgram, dynamic_axes: dict[int, str]) -> bytes:
    """Return the serialized ONNX model of `program`."""
    with sdpa_kernel(SDPBackend.MATH):  # the converter gets the strides of fused attention's output wrong
        onnx_program = torch.onnx.export(
            program,
            input_names=["image"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch", **dynamic_axes},),
            verbose=False,
        )
    assert onnx_program is not None
    return onnx_program.model_proto.SerializeToString()


def _check_onnx(onnx_content: bytes, network: nn.Module, images: Tensor) -> None:
    """Raise `UserError` if the ONNX model and `network` give different logits for `images`."""
    if not find_spec("onnxruntime"):
        log.warning("The ONNX file is not checked: that needs onnxruntime, which has no build for Python 3.15 yet.")
        return
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    (actual,) = onnxruntime.InferenceSession(onnx_content).run(None, {"image": images.numpy()})
    with torch.no_grad():
        expected = network(images).numpy()
    max_error = np.abs(actual - expected).max()
    tolerance = _RELATIVE_TOLERANCE * np.abs(expected).max()
    if max_error > tolerance:
        raise UserError(
            f"This network does not convert to ONNX: its logits change by up to {max_error:.3g}, "
            f"expected at most {tolerance:.3g}."
        )


def _describe_export(model: Model, size: int, size_multiple: int) -> dict[str, Any]:
    """Return the content of `NAME.onnx.json`."""
    settings = model.preprocessing
    length = size if settings.size else f"a multiple of {size_multiple}, at least {2 * size_multiple}"
    steps_before, steps_after = describe_pipeline(model.metadata)
    return {
        "input": {"name": "image", "dtype": "float32", "shape": ["batch", settings.channels, length, length]},
        "output": {"name": "logits"},
        "classes": model.metadata.classes,
        "preprocessing": settings.model_dump(exclude_none=True),
        "before": steps_before,
        "after": steps_after,
        "weights_sha256": model.metadata.sha256,
    }
