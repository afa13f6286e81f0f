"""Finding the cases in the downloads of five public datasets. Files are matched by name, at any directory depth."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from bundles.data.case import Case
from bundles.data.pairing import group_sources_by_name, pair_sources
from bundles.io.case_names import get_patient_id
from bundles.io.image import ImageSource, get_stem, get_suffix
from bundles.io.naming import Subset
from bundles.utils.errors import InputError

log = logging.getLogger(__name__)

# TransUNet's split of the 30 volumes. It has no validation set, so three of its 18 training volumes form one.
SYNAPSE_TEST = (1, 2, 3, 4, 8, 22, 25, 29, 32, 35, 36, 38)
SYNAPSE_VAL = (7, 28, 34)
SYNAPSE_ALL = (*range(1, 11), *range(21, 41))
# The headers of the download have no orientation.
SYNAPSE_ORIENTATION = "LAS"
_SYNAPSE_IMAGE_PATH = re.compile(r"(^|/)(Training|Testing)/img/img\d{4}\.nii(\.gz)?$")
# The class index for each of BTCV's 14 label values. Esophagus, veins and adrenal glands become background.
BTCV_IDS = (0, 7, 4, 3, 2, 0, 5, 8, 1, 0, 0, 6, 0, 0)

# The 70/10/20 split published with AgileFormer.
ACDC_VAL = (19, 21, 29, 33, 41, 50, 61, 71, 76, 80)
ACDC_TEST = (2, 3, 8, 9, 12, 14, 17, 24, 42, 48, 49, 53, 55, 64, 67, 79, 81, 88, 92, 95)
_ACDC_TRAINING_PATIENTS = range(1, 101)
_ACDC_CHALLENGE_TEST_PATIENTS = range(101, 151)
_ACDC_PATIENTS_PER_DIAGNOSIS = 20  # patients are numbered in order of diagnosis

_BUSI_IMAGE_COUNT = 780
_ISIC_TRAINING_IMAGE_COUNT = 2594
_STARE_LABELED_IMAGE_COUNT = 20


def find_synapse_cases(sources: Sequence[ImageSource]) -> list[Case]:
    """Return the cases of the Synapse (BTCV) download or of TransUNet's preprocessed files, with TransUNet's split."""
    # The download also contains unlabeled test volumes, and warped copies for the registration task.
    training_sources = [
        source
        for source in sources
        if not re.fullmatch(r"Testing|.*-(Testing|Training)", source.path.parent.parent.name)
    ]
    images = group_sources_by_name(training_sources, r"img(\d{4})")
    labels = group_sources_by_name(training_sources, r"label(\d{4})")
    pairs = pair_sources(images, labels)
    label_ids = BTCV_IDS if pairs else None
    if not pairs:  # each of TransUNet's files contains both the image and the label
        volumes = _find_transunet_volumes(sources)
        pairs = {get_stem(volume.path).removeprefix("case"): (volume, (volume,)) for volume in volumes}
    _log_missing_ids("Synapse volumes", [int(digits) for digits in pairs], SYNAPSE_ALL)
    cases = []
    for digits, (image, label_sources) in pairs.items():
        name = get_stem(image.path)
        subset = _get_subset(int(digits), SYNAPSE_VAL, SYNAPSE_TEST)
        oriented_image = replace(image, orientation=SYNAPSE_ORIENTATION)
        cases.append(Case(name, oriented_image, label_sources, name, subset, (f"synapse/{int(digits)}",), label_ids))
    return cases


def get_layout_orientation(image_path: Path) -> str | None:
    """Return the axis codes of an image whose path is that of a Synapse download, and None for any other."""
    return SYNAPSE_ORIENTATION if _SYNAPSE_IMAGE_PATH.search(image_path.absolute().as_posix()) else None


def _find_transunet_volumes(sources: Sequence[ImageSource]) -> list[ImageSource]:
    """Return TransUNet's HDF5 volumes, and one source for each series of its `.npz` slices."""
    volumes = [
        source
        for source in sources
        if get_suffix(source.path).endswith(".h5") and re.fullmatch(r"case\d+", get_stem(source.path))
    ]
    slices_by_volume = defaultdict(list)
    for source in sources:
        if match := re.fullmatch(r"(case\d+)_slice(\d+)\.npz", source.path.name):
            slices_by_volume[source.path.with_name(match[1])].append((int(match[2]), source.path))
    for volume_path, slices in slices_by_volume.items():
        indices, paths = zip(*sorted(slices), strict=True)
        missing_indices = set(range(indices[0], indices[-1])) - set(indices)
        if missing_indices:
            raise InputError(
                volume_path,
                f"is missing {len(missing_indices)} slices, starting at index {min(missing_indices)}. "
                "Complete the download.",
            )
        volumes.append(ImageSource(volume_path, paths))
    return volumes


def find_acdc_cases(sources: Sequence[ImageSource]) -> list[Case]:
    """Return the labeled frames of the ACDC download, grouped by patient, with AgileFormer's split."""
    frame_pattern = r"(patient\d{3}_frame\d+)"
    images = group_sources_by_name(sources, frame_pattern)
    labels = group_sources_by_name(sources, f"{frame_pattern}_gt")
    # The images of the challenge's test patients were published years before their labels.
    last_training_patient = _ACDC_TRAINING_PATIENTS[-1]
    if labels and max(map(_parse_acdc_patient_number, labels)) <= last_training_patient:
        test_names = [name for name in images if _parse_acdc_patient_number(name) > last_training_patient]
        if test_names:
            log.warning("Skipping %d images of ACDC's test patients, which have no labels.", len(test_names))
        for name in test_names:
            del images[name]
    pairs = pair_sources(images, labels)
    _log_missing_ids("ACDC patients", [_parse_acdc_patient_number(name) for name in pairs], _ACDC_TRAINING_PATIENTS)
    test_patients = (*ACDC_TEST, *_ACDC_CHALLENGE_TEST_PATIENTS)
    cases = []
    for name, (image, label_sources) in pairs.items():
        patient_number = _parse_acdc_patient_number(name)
        case = Case(
            name=name,
            image=image,
            labels=label_sources,
            group=get_patient_id(name),
            subset=_get_subset(patient_number, ACDC_VAL, test_patients),
            public_ids=(f"acdc/{patient_number}",),
            diagnosis=str((patient_number - 1) // _ACDC_PATIENTS_PER_DIAGNOSIS),
        )
        cases.append(case)
    return cases


def _parse_acdc_patient_number(name: str) -> int:
    """Return the patient number in a name such as `patient019_frame01`."""
    return int(name.partition("_")[0][-3:])


def find_busi_cases(sources: Sequence[ImageSource]) -> list[Case]:
    """Return the cases of the BUSI download, each with its diagnosis and all of its mask files."""
    name_pattern = r"((?:benign|malignant|normal) \(\d+\))"
    images = group_sources_by_name(sources, name_pattern)
    labels = group_sources_by_name(sources, rf"{name_pattern}_mask(_\d+)?")
    pairs = pair_sources(images, labels)
    _log_missing_count("BUSI images", len(pairs), _BUSI_IMAGE_COUNT)
    return [
        Case(name, image, label_sources, group=name, public_ids=(f"busi/{name}",), diagnosis=name.split()[0])
        for name, (image, label_sources) in pairs.items()
    ]


def find_isic_cases(sources: Sequence[ImageSource]) -> list[Case]:
    """Return the cases of the ISIC 2018 download, with the challenge's validation and test subsets."""
    images = group_sources_by_name(sources, r"(ISIC_\d+)")
    labels = group_sources_by_name(sources, r"(ISIC_\d+)_segmentation")
    if labels:
        # The test images were published years before their labels, so many copies have an unlabeled directory.
        labeled_directories = {images[name][0].path.parent for name in images.keys() & labels.keys()}
        images = {name: files for name, files in images.items() if files[0].path.parent in labeled_directories}
    cases = []
    for name, (image, label_sources) in pair_sources(images, labels).items():
        subset = _parse_isic_subset(image.path.parent.name)
        cases.append(Case(name, image, label_sources, group=name, subset=subset, public_ids=(f"isic/{name}",)))
    training_count = sum(case.subset is None for case in cases)
    _log_missing_count("ISIC 2018 training images", training_count, _ISIC_TRAINING_IMAGE_COUNT)
    return cases


def _parse_isic_subset(directory_name: str) -> Subset | None:
    """Return the subset of an ISIC validation or test directory, and None for any other."""
    if "_Validation" in directory_name:
        return "val"
    if "_Test" in directory_name:
        return "test"
    return None


def find_stare_cases(sources: Sequence[ImageSource]) -> list[Case]:
    """Return the cases of the STARE download, with the labels of the first observer (`.ah`)."""
    images = group_sources_by_name(sources, r"(im\d{4})")
    labels = group_sources_by_name(sources, r"(im\d{4})\.ah")
    if len(images) > _STARE_LABELED_IMAGE_COUNT:  # the complete collection, most of which is unlabeled
        images = {name: files for name, files in images.items() if name in labels}
    pairs = pair_sources(images, labels)
    _log_missing_count("STARE images", len(pairs), _STARE_LABELED_IMAGE_COUNT)
    return [
        Case(name, image, label_sources, group=name, public_ids=(f"stare/{name}",))
        for name, (image, label_sources) in pairs.items()
    ]


# Each function takes all image files below the dataset directory, and raises `UserError` for unpaired files.
LAYOUTS: dict[str, Callable[[Sequence[ImageSource]], list[Case]]] = {
    "synapse": find_synapse_cases,
    "acdc": find_acdc_cases,
    "busi": find_busi_cases,
    "isic": find_isic_cases,
    "stare": find_stare_cases,
}


def _get_subset(subject_id: int, validation_ids: Collection[int], test_ids: Collection[int]) -> Subset:
    """Return the subset of `subject_id` in a published split."""
    if subject_id in validation_ids:
        return "val"
    return "test" if subject_id in test_ids else "train"


def _log_missing_ids(category: str, actual_ids: Collection[int], expected_ids: Collection[int]) -> None:
    """Log the expected IDs that an incomplete, non-empty download lacks."""
    missing_ids = sorted(set(expected_ids) - set(actual_ids))
    if actual_ids and missing_ids:
        id_list = ", ".join(map(str, missing_ids))
        log.warning("%d of %d %s are missing: %s.", len(missing_ids), len(expected_ids), category, id_list)


def _log_missing_count(category: str, actual_count: int, expected_count: int) -> None:
    """Log how many cases an incomplete, non-empty download lacks."""
    if 0 < actual_count < expected_count:
        log.warning("%d of %d %s are missing.", expected_count - actual_count, expected_count, category)
