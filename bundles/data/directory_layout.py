"""Finding the cases of a custom dataset directory.

The name of a file's directory, or else the file name, determines whether it is an image or a label. A label belongs to
the image whose path is equal after these role words are removed from both. A directory that is named after a subset
assigns its cases to that subset. DICOM, labelme and COCO labels identify their images by their content instead.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from bundles.data.case import Case
from bundles.data.dataset_files import DatasetFile, parse_dataset_path
from bundles.data.dicom_matching import is_exported_prediction
from bundles.data.json_matching import match_json_annotations
from bundles.data.label_matching import LabelMatches, join_channels, match_labels
from bundles.data.label_metadata import create_label_metadata_finder
from bundles.data.pairing import ImageLabelPairs, find_label_sources, pair_sources
from bundles.data.patient_groups import group_by_patient_directory
from bundles.data.sequence_channels import join_sequences
from bundles.io.case_names import get_directory_info, get_patient_id, strip_label_suffix
from bundles.io.discovery import collect_sources
from bundles.io.labels.json_annotations import is_json_file
from bundles.io.naming import ROLE_IMAGE, ROLE_SECOND_OBSERVER, ROLE_SIBLING_LABEL, Subset
from bundles.utils.errors import InputError, UserError, wrap_read_errors
from bundles.utils.files import is_dir

log = logging.getLogger(__name__)

# Previews, probability maps, ACDC's 4D cines and DRIVE's field-of-view masks are neither images nor labels.
_IGNORED_STEM = re.compile(r".*_(preview|prob)|patient\d+_4d|\d\d_(training|test)_mask")
_MAX_LOGGED_DIRECTORIES = 3


def has_paired_directories(root: Path, files: Sequence[Path]) -> bool:
    """Return whether `root` or a direct subdirectory has both an image directory and a label directory.

    Args:
        root: the dataset directory.
        files: all files below `root`.
    """
    directories = {file.parent for file in files}
    names_by_parent = defaultdict(set)
    for components in {directory.relative_to(root).parts[:2] for directory in directories}:
        for depth, name in enumerate(components):
            names_by_parent[components[:depth]].add(name)
    return any(
        names & {"images", "imagesTr"} and names & {"labels", "masks", "labelsTr"} for names in names_by_parent.values()
    )


def find_directory_cases(root: Path, files: Sequence[Path], is_2d: bool) -> list[Case]:
    """Return the labeled cases of a dataset directory, which may be none.

    Args:
        root: the dataset directory.
        files: all files below `root`.
        is_2d: whether the cases are 2D images rather than volumes.

    Raises:
        UserError: if images and labels cannot be paired, or all images have the wrong dimensionality.
    """
    image_sources = collect_sources(files, is_2d)
    files_by_source = {}
    for source in find_label_sources(files, is_2d, image_sources):
        file = parse_dataset_path(root, source)
        if not _IGNORED_STEM.fullmatch(file.stem):
            files_by_source[source] = file
    label_files = _remove_exported_predictions([file for file in files_by_source.values() if file.is_label])
    structure_sets = [file for file in label_files if file.label_modality == "RTSTRUCT"]
    labels = _select_preferred_labels([file for file in label_files if file.label_modality != "RTSTRUCT"])
    may_have_json_labels = is_2d and any(map(is_json_file, files))
    if not label_files and not may_have_json_labels:
        return []
    images = _select_images([files_by_source[source] for source in image_sources if source in files_by_source], labels)
    if not images:
        if labels and collect_sources(files, not is_2d):
            expected, actual = ("2D images", "volumes") if is_2d else ("volumes", "2D images")
            raise InputError(root, f"holds no {expected}, which this bundle needs. Use a bundle for {actual}.")
        return []
    images = join_channels(images, labels, is_2d)
    if not is_2d:
        images = join_sequences(images, labels)

    # Masks are often converted from contours and then corrected, so contours label only the images without masks.
    matches = match_labels(images, labels)
    has_unlabeled_images = not all(matches.has_ground_truth(image.name) for image in images)
    if has_unlabeled_images and structure_sets:
        matches.merge(match_labels(images, structure_sets))
    if has_unlabeled_images and may_have_json_labels:
        try:
            matches.merge(match_json_annotations(root, files, images))
        except UserError as error:
            if not matches.labels_by_image:
                raise
            log.warning("Ignoring the JSON annotations, and using only the masks. %s", error)
    return _create_cases(root, images, labels, matches)


def _select_images(candidates: Sequence[DatasetFile], labels: Sequence[DatasetFile]) -> list[DatasetFile]:
    """Return the images among `candidates`, preferring a file in an image directory to another with the same key."""
    images = [file for file in candidates if not file.is_label]
    # A file that is named like a label, such as liver_gt, is an image if a label directory has a label for it.
    label_keys = {
        (label.parent_key, stem)
        for label in labels
        if label.has_directory_role
        for stem in (label.stem, strip_label_suffix(label.stem))
    }
    for file in candidates:
        if file.is_label and not file.has_directory_role and (file.parent_key, file.stem) in label_keys:
            images.append(replace(file, role=ROLE_IMAGE))
    image_keys = {(file.parent_key, file.stem) for file in images if file.role == ROLE_IMAGE}
    return [file for file in images if file.role == ROLE_IMAGE or (file.parent_key, file.stem) not in image_keys]


def _remove_exported_predictions(labels: list[DatasetFile]) -> list[DatasetFile]:
    """Remove the DICOM outputs of `medseg segment`, which would match by UID, unless there is no other label."""
    predictions = set(filter(is_exported_prediction, labels))
    if not predictions:
        return labels
    example_path = min(file.source.path for file in predictions)
    other_labels = [file for file in labels if file not in predictions]
    if any(not file.is_prediction or file.is_dicom_label for file in other_labels):
        log.info("Ignoring %d outputs of `medseg segment`, such as %s.", len(predictions), example_path)
        return other_labels
    log.warning("Using outputs of `medseg segment` as labels, such as %s, since there are no others.", example_path)
    return labels


def _select_preferred_labels(labels: list[DatasetFile]) -> list[DatasetFile]:
    """Return the labels whose role has the highest precedence in their collection."""

    def get_rank(file: DatasetFile) -> int:
        return ROLE_SIBLING_LABEL if file.is_prediction else file.role or 0

    best_ranks: dict[tuple[str, ...], int] = {}
    for file in labels:
        best_ranks[file.collection] = min(best_ranks.get(file.collection, ROLE_SECOND_OBSERVER), get_rank(file))
    preferred = [file for file in labels if get_rank(file) == best_ranks[file.collection]]
    ignored = [file for file in labels if get_rank(file) != best_ranks[file.collection]]
    if ignored:
        log.info(
            "Using labels such as %s, and ignoring those such as %s.", preferred[0].source.path, ignored[0].source.path
        )
    return preferred


def _create_cases(
    root: Path, images: list[DatasetFile], labels: list[DatasetFile], matches: LabelMatches
) -> list[Case]:
    """Create the cases of `matches`, and assign groups, subsets and label metadata."""
    labels_by_image = matches.labels_by_image
    unmatched_labels = matches.unmatched_labels
    if not labels_by_image and not (labels and any(file.role == ROLE_IMAGE for file in images)):
        return []
    listed_subsets = _read_voc_subsets(root, {file.stem for file in images})
    required_images = _select_required_images(images, labels, matches, listed_subsets)
    pairs = _pair_files(required_images, labels_by_image, unmatched_labels)
    _log_skipped_files("images without labels", [file for file in images if file.name not in pairs])
    _log_skipped_files("labels without images", unmatched_labels)
    _warn_about_merged_dicom_labels(labels_by_image)

    images_by_name = {file.name: file for file in required_images}
    find_label_metadata = create_label_metadata_finder(root)
    cases = []
    for name, (image_source, label_sources) in pairs.items():
        file = images_by_name[name]
        subset = listed_subsets.get(file.stem, file.subset)
        label_metadata = find_label_metadata(label_sources[0].path.parent)
        cases.append(Case(name, image_source, label_sources, _get_group(file), subset, label_metadata=label_metadata))
    unassigned_names = [case.name for case in cases if not case.subset]
    if unassigned_names and any(case.subset == "train" for case in cases):
        log.warning(
            "%d cases, such as %s, are in no subset directory. Adding them to the training cases.",
            len(unassigned_names),
            unassigned_names[0],
        )
    cases.sort(key=lambda case: images_by_name[case.name].collection[1:])
    return group_by_patient_directory(cases, [PurePosixPath(case.name) for case in cases])


def _select_required_images(
    images: Sequence[DatasetFile],
    labels: Sequence[DatasetFile],
    matches: LabelMatches,
    listed_subsets: Mapping[str, Subset],
) -> list[DatasetFile]:
    """Return the images that have a label or need one, being in a labeled collection or in training or validation."""
    matched_names = matches.labels_by_image.keys()
    names_matched_by_path = matched_names - matches.referenced_names
    matched_keys = {(file.collection, file.role) for file in images if file.name in names_matched_by_path}
    label_collections = {file.collection for file in labels}

    def needs_label(file: DatasetFile) -> bool:
        if listed_subsets:
            return listed_subsets.get(file.stem) in ("train", "val")
        is_label_expected = file.collection in label_collections or file.subset in ("train", "val")
        return (file.collection, file.role) in matched_keys or (is_label_expected and file.role == ROLE_IMAGE)

    return [file for file in images if file.name in matched_names or needs_label(file)]


def _pair_files(
    images: Sequence[DatasetFile],
    labels_by_image: Mapping[str, list[DatasetFile]],
    unmatched_labels: Sequence[DatasetFile],
) -> ImageLabelPairs:
    """Call `pair_sources`, which rejects unlabeled `images` and the unmatched labels in their collections."""
    image_sources = defaultdict(list)
    for file in images:
        image_sources[file.name].append(file.source)
    label_sources = {name: [file.source for file in files] for name, files in labels_by_image.items()}
    image_collections = {file.collection for file in images}
    for file in unmatched_labels:
        if file.collection in image_collections:
            label_sources[f"/{file.name}"] = [file.source]  # no image name starts with a slash
    return pair_sources(image_sources, label_sources)


def _get_group(image: DatasetFile) -> str:
    """Return the patient ID in the name of `image`, or the entire name if it has none."""
    # train/1.png and val/1.png are two groups, but a patient ID is the same group in every subset.
    if get_patient_id(image.name) == image.name:
        return image.name
    return "/".join([*image.parent_key[1:], get_patient_id(image.stem)])


def _read_voc_subsets(root: Path, image_stems: set[str]) -> dict[str, Subset]:
    """Return the subset of each image stem in Pascal VOC's ImageSets/Segmentation lists, if `root` has them."""
    list_dir = root / "ImageSets" / "Segmentation"
    if not is_dir(list_dir):
        return {}
    subsets: dict[str, Subset] = {}
    for path in sorted(list_dir.iterdir()):
        subset = get_directory_info(path.stem).subset
        if not subset:
            continue
        with wrap_read_errors(path, "a list of image names"):
            stems = [PurePosixPath(line.strip()).name for line in path.read_text("utf-8-sig").splitlines()]
        missing_stems = [stem for stem in stems if stem and stem not in image_stems]
        if missing_stems:
            raise InputError(
                path,
                f"lists {len(missing_stems)} images that do not exist, such as {missing_stems[0]}. "
                "Add them, or remove them from the list.",
            )
        subsets |= dict.fromkeys(filter(None, stems), subset)
    return subsets


def _warn_about_merged_dicom_labels(labels_by_image: Mapping[str, list[DatasetFile]]) -> None:
    """Log the images with several DICOM labels, which may be different structures or different observers."""
    names = [name for name, labels in labels_by_image.items() if sum(label.is_dicom_label for label in labels) > 1]
    if names:
        log.warning(
            "%d images, such as %s, have several DICOM SEG or RTSTRUCT files. Using their union. To select one "
            "observer or version, list the cases in a CSV file.",
            len(names),
            names[0],
        )


def _log_skipped_files(category: str, files: Sequence[DatasetFile]) -> None:
    """Log the number of skipped `files` and their first directories."""
    if not files:
        return
    directories = list(dict.fromkeys(str(file.source.path.parent) for file in files))
    location = ", ".join(directories[:_MAX_LOGGED_DIRECTORIES])
    if len(directories) > _MAX_LOGGED_DIRECTORIES:
        location += f" and {len(directories) - _MAX_LOGGED_DIRECTORIES} more directories"
    log.warning("Skipping %d %s, in %s.", len(files), category, location)
