"""Finding the cases of a MONAI Label datastore, and mapping their label values to a bundle's class indices.

A server with several bundles shows its clients one combined list of all their classes, and 3D Slicer numbers a label by
that list. A label value therefore identifies a class only through its name.
"""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bundles.config.catalog import read_class_names
from bundles.data.case import Case
from bundles.data.label_metadata import create_label_metadata_finder
from bundles.data.pairing import group_sources_by_name, pair_sources
from bundles.io.case_names import get_patient_id
from bundles.io.discovery import collect_sources
from bundles.io.image import RASTER_SUFFIXES, ImageSource, get_stem, get_suffix
from bundles.io.labels import IGNORE_INDEX
from bundles.io.reader import read_image
from bundles.utils.errors import InputError, wrap_read_errors
from bundles.utils.files import exists, is_dir, read_json

log = logging.getLogger(__name__)

_DATASTORE_FILE = "datastore_v2.json"


class OtherTaskError(InputError):
    """Raised for a case that was labeled for another bundle of the same server. Training skips the case."""


def find_datastore_cases(root: Path, files: Sequence[Path], is_2d: bool) -> list[Case]:
    """Return the cases of a datastore, which has the images at its top level and submitted labels in labels/final.

    Other tags, such as labels/original, hold unreviewed predictions and are never read. Images without a submitted
    label are skipped, because a datastore is labeled incrementally.

    Args:
        root: the dataset directory.
        files: all files below `root`.
        is_2d: whether the cases are 2D images rather than volumes.

    Returns:
        The cases, or an empty list if `root` is not a datastore.

    Raises:
        UserError: if two images have the same name.
    """
    label_dir = root / "labels" / "final"
    if not is_dir(label_dir):
        return []
    images = group_sources_by_name(collect_sources([file for file in files if file.parent == root], is_2d), "(.+)")
    label_sources = [ImageSource(file) for file in files if file.parent == label_dir and get_suffix(file)]
    labels = group_sources_by_name(label_sources, r"(.+?)(\.seg)?")
    names = images.keys() & labels.keys()
    if not names:
        return []
    if unlabeled_names := images.keys() - names:
        log.warning(
            "Skipping %d images without a label in %s, such as %s.",
            len(unlabeled_names),
            label_dir,
            min(unlabeled_names),
        )
    if orphaned_names := labels.keys() - names:
        log.warning(
            "Skipping %d labels without an image for this bundle in %s, such as %s.",
            len(orphaned_names),
            root,
            min(orphaned_names),
        )
    pairs = pair_sources({name: images[name] for name in names}, {name: labels[name] for name in names})
    label_metadata = create_label_metadata_finder(root)(label_dir)
    return [
        Case(name, image, case_labels, get_patient_id(name), label_metadata=label_metadata)
        for name, (image, case_labels) in pairs.items()
    ]


def apply_monai_label_mapping(case: Case, classes: Sequence[str], is_2d: bool) -> Case:
    """Set the `label_ids` of a case from a MONAI Label datastore.

    Args:
        case: any case.
        classes: the bundle's class names, starting with the background.
        is_2d: whether the bundle segments 2D images rather than volumes.

    Returns:
        The updated case, or `case` itself if it is not in a datastore or its label has the bundle's class indices.

    Raises:
        OtherTaskError: if the image or all labeled classes belong to another bundle.
        InputError: if a label value has no class name or is ambiguous.
    """
    label_path = case.labels[0].path
    datastore_path = _find_datastore(label_path)
    if datastore_path is None:
        return case
    if (get_suffix(case.image.path) in RASTER_SUFFIXES) != is_2d:
        expected = "a 2D image" if is_2d else "a volume"
        raise OtherTaskError(case.image.path, f"is not {expected}, which this bundle needs.")
    class_indices = {name.lower(): index for index, name in enumerate(classes) if index}
    label = read_image(case.labels[0], get_suffix(label_path) in RASTER_SUFFIXES).array
    values = set(np.unique(label).tolist()) - {0, IGNORE_INDEX}
    names = _read_segment_names(datastore_path, label_path) or _infer_segment_names(label_path, values, class_indices)
    if not names:
        return case
    if unnamed_values := values - names.keys():
        raise InputError(
            label_path, f"has the value {min(unnamed_values):g}, which has no class name. Submit it again."
        )
    if values and not any(names[value] in class_indices for value in values):
        raise OtherTaskError(label_path, f"contains {names[min(values)]}, and none of this bundle's classes.")
    label_ids = tuple(class_indices.get(names.get(value, ""), 0) for value in range(max(names) + 1))
    return replace(case, label_ids=label_ids)


def _find_datastore(label_path: Path) -> Path | None:
    """Return the datastore file for a label at STUDIES/labels/TAG/NAME, or None."""
    if len(label_path.parents) < 3 or label_path.parents[1].name != "labels":
        return None
    datastore_path = label_path.parents[2] / _DATASTORE_FILE
    return datastore_path if exists(datastore_path) else None


def _read_segment_names(datastore_path: Path, label_path: Path) -> dict[int, str]:
    """Return the name of each label value from the `label_info` that 3D Slicer and OHIF send with a label."""
    image_id = get_stem(label_path).removesuffix(".seg")
    with wrap_read_errors(datastore_path, "a MONAI Label datastore"):
        labels_by_tag = read_json(datastore_path)["objects"].get(image_id, {}).get("labels", {})
        segments = labels_by_tag.get(label_path.parent.name, {}).get("info", {}).get("label_info", [])
        return {int(segment["idx"]): str(segment["name"]).lower() for segment in segments if "idx" in segment}


def _infer_segment_names(label_path: Path, values: set[int], class_indices: Mapping[str, int]) -> dict[int, str]:
    """Return the server's class list if `values` are not all class indices of the bundle, and otherwise {}."""
    server_names = _read_server_class_names()
    if not values <= set(class_indices.values()):
        return server_names
    mapped_values = [class_indices.get(server_names.get(value, "")) for value in values]
    if all(mapped_values) and mapped_values != list(values):
        raise InputError(
            label_path,
            "was submitted without class names, and its values are valid both as this bundle's class indices and in "
            "the server's combined class list. Submit it again with `label_info`, as 3D Slicer does, or serve only "
            "this bundle.",
        )
    return {}


def _read_server_class_names() -> dict[int, str]:
    """Return the distinct foreground classes of all bundles that the server runs, numbered from 1."""
    model_names = json.loads(os.environ.get("MONAI_LABEL_APP_CONF", "{}")).get("models", "")
    class_names = []
    for model_name in filter(None, model_names.split(",")):
        bundle_dir = Path(os.environ["MONAI_LABEL_APP_DIR"], "model", model_name.strip())
        class_names += [name.lower() for name in read_class_names(bundle_dir)[1:]]
    return dict(enumerate(dict.fromkeys(class_names), start=1))
