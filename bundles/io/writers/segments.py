"""Metadata that the writers store with a mask: the name, color and SNOMED CT codes of each class, and the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from bundles.io.writers.colors import get_class_color

type SnomedCode = tuple[str, str]  # code value and code meaning

_ANATOMICAL_STRUCTURE = ("91723000", "Anatomical Structure")
_ABNORMAL_STRUCTURE = ("49755003", "Morphologically Abnormal Structure")
_TISSUE = ("85756007", "Tissue")
_KIDNEY = ("64033007", "Kidney")
# The property category, property type and optional laterality of each class of the shipped bundles.
SNOMED_CODES: dict[str, tuple[SnomedCode, ...]] = {
    "aorta": (_ANATOMICAL_STRUCTURE, ("15825003", "Aorta")),
    "gallbladder": (_ANATOMICAL_STRUCTURE, ("28231008", "Gallbladder")),
    "left kidney": (_ANATOMICAL_STRUCTURE, _KIDNEY, ("7771000", "Left")),
    "right kidney": (_ANATOMICAL_STRUCTURE, _KIDNEY, ("24028007", "Right")),
    "liver": (_ANATOMICAL_STRUCTURE, ("10200004", "Liver")),
    "pancreas": (_ANATOMICAL_STRUCTURE, ("15776009", "Pancreas")),
    "spleen": (_ANATOMICAL_STRUCTURE, ("78961009", "Spleen")),
    "stomach": (_ANATOMICAL_STRUCTURE, ("69695003", "Stomach")),
    "right ventricle": (_ANATOMICAL_STRUCTURE, ("53085002", "Right ventricle")),
    "myocardium": (_ANATOMICAL_STRUCTURE, ("49848007", "Left Ventricle Myocardium")),
    "left ventricle": (_ANATOMICAL_STRUCTURE, ("87878005", "Left ventricle")),
    "lesion": (_ABNORMAL_STRUCTURE, ("52988006", "Lesion")),
    "vessel": (_ANATOMICAL_STRUCTURE, ("59820001", "Blood vessel")),
}


@dataclass(frozen=True)
class SegmentDescriptor:
    """The metadata of one foreground class.

    Attributes:
        value: label value or segment number in the output file.
        name: class name without line breaks.
        rgb: display color, with channels from 0 to 255.
        codes: property category, property type and optional laterality.
    """

    value: int
    name: str
    rgb: tuple[int, ...]
    codes: tuple[SnomedCode, ...]


@dataclass(frozen=True)
class AlgorithmIdentification:
    """The origin of a mask, and the segments that it can contain.

    Attributes:
        bundle: bundle name.
        model_id: identifier of the model weights, which is stored as the algorithm version.
        segments: descriptor of each foreground class.
        is_corrected: whether a user edited the mask after prediction.
        label_values: value of each class in the mask file, or None if the file stores class indices.
    """

    bundle: str
    model_id: str
    segments: tuple[SegmentDescriptor, ...]
    is_corrected: bool = False
    label_values: Sequence[int] | None = None

    @property
    def algorithm_type(self) -> str:
        """The DICOM SegmentAlgorithmType."""
        return "SEMIAUTOMATIC" if self.is_corrected else "AUTOMATIC"


def create_segment_descriptors(class_names: Sequence[str]) -> tuple[SegmentDescriptor, ...]:
    """Create the descriptor of each foreground class.

    Args:
        class_names: class names, starting with the background. A name that is not in `SNOMED_CODES` is coded as tissue.
    """
    descriptors = []
    for class_index, class_name in enumerate(class_names[1:], start=1):
        descriptor = SegmentDescriptor(
            value=class_index,
            name=" ".join(class_name.split()),  # none of the formats can store a line break in a name
            rgb=tuple(bytes.fromhex(get_class_color(class_index).removeprefix("#"))),
            codes=SNOMED_CODES.get(class_name, (_TISSUE, _TISSUE)),
        )
        descriptors.append(descriptor)
    return tuple(descriptors)
