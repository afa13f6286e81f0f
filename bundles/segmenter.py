"""The Python API for segmenting images."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import nn

from bundles.config.catalog import find_bundle
from bundles.data.case_loader import batch_by_shape, get_case_batch_size
from bundles.data.orientation import orient_source
from bundles.engines.pipeline import InferencePipeline
from bundles.engines.result import SegmentationResult
from bundles.io.discovery import find_inputs, list_file_sources, resolve_source
from bundles.io.image import ImageSource, MedicalImage
from bundles.io.in_memory import convert_to_medical_image
from bundles.io.label_values import encode_label_values
from bundles.io.mask_writer import select_label_values
from bundles.io.orientation import parse_orientation, set_orientation
from bundles.io.reader import assign_channel_axis
from bundles.models.ensemble import ModelDirectories, is_crossval_directory
from bundles.models.store import has_model
from bundles.quality.assessment import QualityAssessment, assess_quality
from bundles.transforms.restore import convert_tensor_to_mask
from bundles.transforms.slice_orientation import SliceOrientation
from bundles.utils.concurrency import prefetch_batches
from bundles.utils.device import check_device, get_default_device
from bundles.utils.errors import InputError, UserError
from bundles.utils.files import is_dir
from bundles.utils.reference import Item

# A path, a nibabel, SimpleITK or PIL image, a `MetaTensor`, or an array.
type ImageInput = Any
type _Frame = ImageSource | MedicalImage

_MIN_STACK_THICKNESS_MM = 30  # a thinner stack cannot hold a whole heart or abdominal organ


class Segmenter:
    """Load a model once, and segment files or arrays with it.

    >>> segmenter = Segmenter("fif_unet_synapse")
    >>> mask = segmenter("ct.nii.gz")
    >>> liver = mask == segmenter.classes.index("liver")
    >>> segmenter.predict("ct.nii.gz").save("ct_seg.nii.gz")

    Args:
        bundle: a bundle's name or directory, or the directory of a training run. A list of these, or the directory of
            a cross-validation, is an ensemble.
        device: the device for the network. The default is the GPU, if there is one.
        precision: "auto" or "fp32".
        tta: average the logits over the flips that the model was trained with.
        overlay: a config file to apply after the bundle's inference config.
        orientation: the axis codes, such as "LPS", of volumes whose header has none. For CT, the default is "LAS".

    Attributes:
        classes: the class names, starting with the background.
        label_values: the value of each class in a mask. These are the indices of `classes`, unless the model was
            trained on labels with other values.
    """

    def __init__(
        self,
        bundle: ModelDirectories,
        *,
        device: str | torch.device | None = None,
        precision: str = "auto",
        tta: bool = False,
        overlay: str | Path | None = None,
        orientation: str | None = None,
    ) -> None:
        bundle_root, model_dirs = _find_models([bundle] if isinstance(bundle, str | Path) else bundle)
        overlays = [Path(overlay)] if overlay else []
        self.device = check_device(str(device)) if device else get_default_device()
        self._orientation = parse_orientation(orientation)
        self._build_pipeline = partial(
            InferencePipeline.from_config, bundle_root, model_dirs, self.device, overlays, precision=precision, tta=tta
        )
        self._pipeline = self._build_pipeline()
        self._bundle_name = bundle_root.name if bundle_root else model_dirs[0].resolve().name
        self._metadata = self._pipeline.model.metadata
        self._settings = self._metadata.recipe.preprocessing
        self._pipeline.set_weight_check(False)  # until a caller obtains `network`
        self.classes = self._metadata.classes
        self._custom_values = select_label_values(self._metadata.label_values, len(self.classes), self._settings.is_2d)
        self.label_values = tuple(self._custom_values or range(len(self.classes)))

    @property
    def network(self) -> nn.Module:
        """The model's network. A change of its weights affects all later masks."""
        self._pipeline.set_weight_check(True)
        return self._pipeline.network

    def __call__(self, image: ImageInput, affine: np.ndarray | None = None) -> np.ndarray:
        """Return the label value of each voxel or pixel, as uint8, or as uint16 if a label value exceeds 255.

        Args:
            image: a file, the directory of a DICOM series, a nibabel, SimpleITK or PIL image, a `MetaTensor` as
                `LoadImage` returns it, or an array. The array of a 2D image is (H, W) or (H, W, 3), and every 2D mask
                is (H, W). The mask of a clip is (frame, H, W). The array and the mask of a volume are (X, Y, Z) or
                (X, Y, Z, T). For a model with several channels, these are the fourth axis.
            affine: for the array of a volume, the 4x4 matrix from voxel indices to RAS coordinates in mm.
        """
        return self._combine_masks([self._pipeline.predict_mask(frame) for frame in self._list_frames(image, affine)])

    def predict(
        self, image: ImageInput, affine: np.ndarray | None = None, *, probabilities: bool = False
    ) -> SegmentationResult:
        """Return the mask of one image with its affine, confidence, flags and measurements.

        Args:
            image: as for `__call__`.
            affine: as for `__call__`.
            probabilities: also keep the probability of each class.

        Raises:
            InputError: if `image` is a clip, whose frames `predict_all` segments.
        """
        frames = self._list_frames(image, affine)
        if len(frames) > 1:
            raise InputError(image, f"is a clip of {len(frames)} frames. `predict_all` gives a result for each.")
        pipeline = self._probability_pipeline if probabilities else self._pipeline
        (result,) = self._predict_results(pipeline, [pipeline.preprocess_image(frames[0])])
        return result

    def predict_all(
        self, images: str | Path | Iterable[ImageInput], *, probabilities: bool = False
    ) -> Iterator[SegmentationResult]:
        """Yield the result of each image in order. Threads load the next images, and 2D images are batched.

        Args:
            images: a directory or file, which is searched as by `medseg segment`, or inputs of `predict`. A clip
                gives one result for each frame.
            probabilities: also keep the probability of each class.

        Raises:
            UserError: if an image cannot be segmented, after the results of all earlier images.
        """
        pipeline = self._probability_pipeline if probabilities else self._pipeline
        batch_size = get_case_batch_size(self._settings, self.device)
        errors: list[Exception] = []

        def preprocess_frame(entry: tuple[str | None, _Frame | Exception]) -> Item:
            name, frame = entry
            if isinstance(frame, Exception):
                raise frame
            return {**pipeline.preprocess_image(frame), "name": name}

        def iterate_items() -> Iterator[Item]:
            try:
                for future in prefetch_batches(preprocess_frame, self._iterate_named_frames(images), batch_size):
                    yield future.result()
            except (UserError, OSError) as error:
                errors.append(error)

        for items in batch_by_shape(iterate_items(), batch_size):
            yield from self._predict_results(pipeline, items)
        if errors:
            raise errors[0]

    def with_trust(self, image: ImageInput, affine: np.ndarray | None = None) -> tuple[np.ndarray, QualityAssessment]:
        """Return the mask, and its `confidence` and `flags`. For a clip, these are of the least confident frame.

        The arguments are those of `__call__`.
        """
        masks = []
        assessments = []
        for frame in self._list_frames(image, affine):
            (output,) = self._pipeline.predict_batch([self._pipeline.preprocess_image(frame)], collect_statistics=True)
            masks.append(convert_tensor_to_mask(output["pred"]))
            assessments.append(assess_quality(self._metadata.calibration, output.get("statistics")))
        return self._combine_masks(masks), min(assessments, key=lambda assessment: assessment.confidence or 0)

    @cached_property
    def _probability_pipeline(self) -> InferencePipeline:
        return self._build_pipeline(probabilities=True, model=self._pipeline.model, network=self._pipeline.network)

    def _predict_results(self, pipeline: InferencePipeline, items: Sequence[Item]) -> list[SegmentationResult]:
        outputs = pipeline.predict_batch(items, collect_statistics=self._metadata.calibration is not None)
        return [SegmentationResult(output, self._metadata, self._bundle_name, output.get("name")) for output in outputs]

    def _combine_masks(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        return encode_label_values(masks[0] if len(masks) == 1 else np.stack(masks), self._custom_values)

    def _iterate_named_frames(self, images: Any) -> Iterator[tuple[str | None, _Frame | Exception]]:
        """Yield each frame with its case name, if it has one. An invalid input yields its error, to keep the order."""
        if isinstance(images, str | os.PathLike):
            sources = find_inputs(Path(images), self._settings.is_2d, self._settings.file_channels)
            for name, source in sources.items():
                yield name.as_posix(), orient_source(source, self._orientation)
            return
        for image in images:
            try:
                yield from ((None, frame) for frame in self._list_frames(image, None))
            except (UserError, OSError) as error:
                yield None, error

    def _list_frames(self, image: ImageInput, affine: np.ndarray | None) -> Sequence[_Frame]:
        """Return what is segmented separately: each frame of a clip, or else the whole image."""
        if not isinstance(image, str | os.PathLike):
            return [set_orientation(self._convert_image(image, affine), self._orientation)]
        if affine is not None:
            raise UserError("A file has an affine already. Leave out `affine`.")
        if self._settings.is_2d and not is_dir(Path(image)):
            return list_file_sources(Path(image), True)
        source = resolve_source(Path(image), self._settings.is_2d, self._settings.file_channels)
        return [orient_source(source, self._orientation)]

    def _convert_image(self, image: ImageInput, affine: np.ndarray | None) -> MedicalImage:
        converted = convert_to_medical_image(image, self._settings.is_2d, affine)
        if converted.is_2d:
            return converted
        slice_count = converted.shape[SliceOrientation.from_image(converted, self._settings.modality).axes[0]]
        has_unit_spacing = np.allclose(converted.spacing, 1, atol=1e-4)
        has_no_header = affine is not None or isinstance(image, MetaTensor)
        if has_no_header and has_unit_spacing and slice_count < _MIN_STACK_THICKNESS_MM:
            raise UserError(
                f"`affine` gives a voxel size of 1 mm and a stack of {slice_count} mm, so it probably lacks the "
                "spacing, as ACDC's affines do. Pass the file's path, or the image that nibabel loaded."
            )
        return assign_channel_axis(converted, self._settings.image_channels)


def _find_models(names: Sequence[str | Path]) -> tuple[Path | None, list[Path]]:
    """Return the first bundle among `names`, if there is one, and the model directory of each name."""
    bundle_roots = []
    model_dirs = []
    for name in names:
        if has_model(Path(name)) or is_crossval_directory(Path(name)):
            model_dirs.append(Path(name))
        else:
            bundle_roots.append(find_bundle(name))
            model_dirs.append(bundle_roots[-1] / "models")
    return next(iter(bundle_roots), None), model_dirs
