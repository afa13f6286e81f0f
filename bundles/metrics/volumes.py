"""Volumes of the structures in a 3D or 4D image, and the checks that invalidate them."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from bundles.io.image import MedicalImage, QualityFlag
from bundles.metrics import short_axis
from bundles.metrics.abdomen import find_abdomen_errors
from bundles.metrics.cardiac import compute_cine_function
from bundles.metrics.cardiac_structures import CARDIAC_STRUCTURES, LEFT_VENTRICLE, MYOCARDIUM, RIGHT_VENTRICLE
from bundles.metrics.cine_frames import find_bad_frames
from bundles.metrics.coverage import find_truncated_classes
from bundles.metrics.hounsfield import HOUNSFIELD_MEASURES, compute_hounsfield_statistics, extract_voxels, find_clipping
from bundles.metrics.measurement_rows import (
    CUT_OFF,
    IMPLAUSIBLE,
    VOLUME,
    VOLUME_IN_VIEW,
    Measure,
    MeasurementRow,
    append_note,
    make_measurement,
)
from bundles.models.recipe import Preprocessing
from bundles.transforms.abdomen import ABDOMINAL_ORGANS, is_abdominal, restrict_to_abdomen
from bundles.transforms.modality import has_hounsfield_values
from bundles.transforms.slice_orientation import SliceOrientation
from bundles.utils.masks import compute_class_bounding_boxes

# Disease exceeds these volumes only in the rarest cases.
_MAX_VOLUMES_ML = {
    "liver": 6000,
    "spleen": 5000,
    "stomach": 4000,
    "left kidney": 2500,
    "right kidney": 2500,
    "pancreas": 500,
    "gallbladder": 600,
    "aorta": 2000,
    LEFT_VENTRICLE: 1000,
    RIGHT_VENTRICLE: 1000,
    MYOCARDIUM: 800,
}
_EXPECTED_STRUCTURES = (*ABDOMINAL_ORGANS, *CARDIAC_STRUCTURES, "aorta")
_CHUNK_COUNT = 16

_SINGLE_SLICE = QualityFlag("single_slice", "One slice gives no volume. Segment the directory with the whole series.")
_CT_FOR_MRI = QualityFlag(IMPLAUSIBLE, "The values are Hounsfield units, but this model was trained on MRI.")
_OUTLIER = QualityFlag("stray", "Voxels in the head, or far from the other organs, are not counted.")


def measure_volumes(
    mask: np.ndarray, image: MedicalImage, classes: Sequence[str], settings: Preprocessing
) -> list[MeasurementRow]:
    """Compute the rows of volumes, with the Hounsfield units of a CT and the cardiac function of a cine.

    Args:
        mask: class indices on the grid of `image`, of shape (X, Y, Z) or (X, Y, Z, T).
        image: the image, with its original intensities.
        classes: class names by index, starting with the background.
        settings: the model's preprocessing, which gives the modality.
    """
    analysis = _VolumeAnalysis(mask, image, classes, settings)
    rows: list[MeasurementRow] = []
    for class_index in range(1, len(classes)):
        rows += analysis.build_structure_rows(class_index)
    return rows + analysis.build_cardiac_rows()


class _VolumeAnalysis:
    """The intermediate results that the rows of one mask share.

    An error is a quality flag that invalidates a value. A warning is one that accompanies a valid value.

    Attributes:
        mask_frames: the mask without outliers, of shape (frame, slice, row, column). `image_frames` has the same axes.
        curves: the volume of each structure in each frame, in `unit`.
        bad_frames: the error of each frame that is excluded, by index.
        cine_error: the reason why the frames are not one cardiac cycle.
        reference_index: the usable frame with the largest left ventricle, or else the largest total volume.
    """

    def __init__(self, mask: np.ndarray, image: MedicalImage, classes: Sequence[str], settings: Preprocessing) -> None:
        self.image = image
        self.classes = classes
        self.is_ct = settings.modality == "ct"
        self.is_abdominal = is_abdominal(classes, settings)
        self.is_cardiac_mri = LEFT_VENTRICLE in classes[1:] and settings.modality == "mri"
        self.warning = next((quality_flag for quality_flag in image.quality_flags if quality_flag.flag), None)

        self.mask = restrict_to_abdomen(mask, image, classes) if self.is_abdominal else mask
        self.orientation = SliceOrientation.from_image(image, settings.modality)
        self.mask_frames = self.orientation.view_slices(self.mask)
        self.image_frames = self.orientation.view_slices(image.first_channel)

        voxel_counts = _count_voxels_by_frame(self.mask, len(classes))
        original_counts = voxel_counts if self.mask is mask else _count_voxels_by_frame(mask, len(classes))
        self.has_outliers = (voxel_counts != original_counts).any(axis=1)
        self.unit = "ml" if image.has_spacing else "voxels"
        voxel_volume = image.voxel_ml if image.has_spacing else 1.0
        self.curves = dict(zip(classes[1:], voxel_counts * voxel_volume, strict=True))

        frame_count = len(self.mask_frames)
        self.is_cine = LEFT_VENTRICLE in self.curves and frame_count > 1 and image.has_spacing
        self.bad_frames: dict[int, QualityFlag] = {}
        self.cine_error: QualityFlag | None = None
        if self.is_cine:
            self.bad_frames, self.cine_error = find_bad_frames(self.image_frames, self.curves)
        self.usable_indices = [index for index in range(frame_count) if index not in self.bad_frames] or [0]
        reference_curve = self.curves.get(LEFT_VENTRICLE, voxel_counts.sum(axis=0))
        self.reference_index = max(self.usable_indices, key=reference_curve.__getitem__)
        self.profile = self._compute_profile(self.reference_index) if self.is_cardiac_mri else None
        self.stack_note = short_axis.COVERAGE_ASSUMPTION if self.profile and self.profile.reaches_end_slice else ""

        measured_indices = range(frame_count) if self.is_ct else [self.reference_index]
        self.boxes_by_frame = {
            index: compute_class_bounding_boxes(self.mask_frames[index], len(classes) - 1) for index in measured_indices
        }

    @cached_property
    def errors(self) -> dict[str, QualityFlag]:
        """The reason why each structure has no volume. Later checks take precedence."""
        if self.mask_frames.shape[1] == 1:
            return dict.fromkeys(self.curves, _SINGLE_SLICE)
        if self.is_cardiac_mri and has_hounsfield_values(self.image):
            return dict.fromkeys(self.curves, _CT_FOR_MRI)
        errors = self._find_truncation_errors() | self._find_size_errors()
        if self.is_abdominal:
            errors |= find_abdomen_errors(self.mask, self.image, self.classes)
        return errors

    def build_structure_rows(self, class_index: int) -> Iterator[MeasurementRow]:
        """Yield the rows of one class for each frame."""
        structure = self.classes[class_index]
        curve = self.curves[structure]
        warning = self.warning
        if not warning and self.has_outliers[class_index - 1]:
            warning = _OUTLIER
        for frame_index, volume in enumerate(curve.tolist()):
            frame = self._get_frame_number(frame_index)
            error = self.bad_frames.get(frame_index) or self.errors.get(structure)
            if error:
                yield make_measurement(structure, frame, Measure(VOLUME, self.unit), None, error)
            else:
                volume_warning = append_note(warning, self.stack_note)
                yield make_measurement(structure, frame, Measure(VOLUME, self.unit), volume, volume_warning)
            if error and error.flag == CUT_OFF:
                yield make_measurement(structure, frame, Measure(VOLUME_IN_VIEW, self.unit), volume, warning or error)
            if self.is_ct:
                yield from self._build_hounsfield_rows(class_index, frame_index, error, warning)

    def build_cardiac_rows(self) -> list[MeasurementRow]:
        """Return the cardiac function of a cine, or the shape rows of a heart in a single phase."""
        if self.is_cine:
            cine_errors = {LEFT_VENTRICLE: self.cine_error} if self.cine_error else {}
            errors = cine_errors | self.errors
            return compute_cine_function(self.curves, self.bad_frames, errors, self.warning, self.stack_note)
        if self.profile and self.image.has_spacing and LEFT_VENTRICLE not in self.errors:
            return short_axis.build_shape_rows(self.profile, self.warning)
        return []

    def _build_hounsfield_rows(
        self, class_index: int, frame_index: int, volume_error: QualityFlag | None, warning: QualityFlag | None
    ) -> Iterator[MeasurementRow]:
        """Yield the mean and standard deviation of a class. An absent class has these rows only with an error."""
        structure = self.classes[class_index]
        frame = self._get_frame_number(frame_index)
        bounding_box = self.boxes_by_frame[frame_index][class_index - 1]
        error = volume_error
        # Unlike a volume, the intensities are valid for the region that is in view.
        if bounding_box and (volume_error is None or volume_error.flag in (CUT_OFF, _SINGLE_SLICE.flag)):
            image = self.image_frames[frame_index]
            voxels = extract_voxels(image, self.mask_frames[frame_index], class_index, bounding_box)
            error = find_clipping(voxels, image, structure)
            if error is None:
                for measure, value in compute_hounsfield_statistics(voxels).items():
                    yield make_measurement(structure, frame, measure, value, warning or volume_error)
        if error:
            for measure in HOUNSFIELD_MEASURES:
                yield make_measurement(structure, frame, measure, None, error)

    def _get_frame_number(self, frame_index: int) -> int | None:
        """Return the value of the column `frame`."""
        return frame_index + 1 if len(self.mask_frames) > 1 else None

    def _compute_profile(self, frame_index: int) -> short_axis.StackProfile | None:
        """Compute the short-axis profile of one frame."""
        return short_axis.compute_profile(self.mask_frames[frame_index], self.classes, self.orientation.spacing)

    def _find_truncation_errors(self) -> dict[str, QualityFlag]:
        """Find the structures that extend beyond the field of view."""
        if self.profile:
            end_systolic_profile = None
            if self.is_cine and not self.cine_error:
                end_systolic_index = min(self.usable_indices, key=self.curves[LEFT_VENTRICLE].__getitem__)
                end_systolic_profile = self._compute_profile(end_systolic_index)
            if truncation := short_axis.find_truncation(self.profile, end_systolic_profile):
                return dict.fromkeys(self.curves, truncation)
        class_indices = find_truncated_classes(
            self.mask_frames[self.reference_index],
            self.image_frames[self.reference_index],
            self.boxes_by_frame[self.reference_index],
            include_end_slices=not self.is_cardiac_mri,
        )
        structures = [self.classes[class_index] for class_index in class_indices]
        return {name: QualityFlag(CUT_OFF, f"The edge of the scan cuts off the {name}.") for name in structures}

    def _find_size_errors(self) -> dict[str, QualityFlag]:
        """Find the structures that are expected but absent, and those that are implausibly large."""
        errors = {}
        for structure, curve in self.curves.items():
            volume = curve[self.usable_indices].max()
            if not volume and structure in _EXPECTED_STRUCTURES:
                note = f"No {structure} was found. It may lie outside the scan, or be absent."
                errors[structure] = QualityFlag("not_found", note)
            elif self.image.has_spacing and volume > _MAX_VOLUMES_ML.get(structure, np.inf):
                note = f"A {structure} volume of {volume:.0f} ml is implausible. Check the mask and the voxel size."
                errors[structure] = QualityFlag(IMPLAUSIBLE, note)
        return errors


def _count_voxels_by_frame(mask: np.ndarray, class_count: int) -> np.ndarray:
    """Return the voxel counts of a 3D or 4D mask, of shape (foreground class, frame)."""
    frames = np.moveaxis(mask, 3, 0) if mask.ndim == 4 else mask[None]
    return np.array([_count_voxels(frame, class_count) for frame in frames]).T


def _count_voxels(mask: np.ndarray, class_count: int) -> list[int]:
    """Return the voxel count of each foreground class."""
    values = mask.ravel("K")
    if class_count > 2:  # in chunks, because a comparison of a whole long CT would take as much memory as its mask
        values = np.concatenate([chunk[chunk > 0] for chunk in np.array_split(values, _CHUNK_COUNT)])
    return [int(np.count_nonzero(values == class_index)) for class_index in range(1, class_count)]
