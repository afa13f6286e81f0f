"""Explaining why a dataset directory has no labeled cases."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bundles.data.csv_datalist import CSV_SUFFIXES
from bundles.data.datalist import read_datalist
from bundles.data.dataset_files import DatasetFile, parse_dataset_path
from bundles.data.pairing import find_label_sources
from bundles.io.discovery import collect_sources
from bundles.io.image import get_suffix
from bundles.io.labels.coco import is_coco
from bundles.io.labels.dicom_labels import read_dicom_reference
from bundles.io.labels.json_annotations import is_json_file
from bundles.io.labels.labelme import is_labelme
from bundles.io.unsupported_files import has_extension
from bundles.utils.errors import InputError, UserError

_MAX_LISTED_GROUPS = 6
_MAX_EXAMINED_FILES = 20
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".7z", ".rar")
_DATALIST_ADVICE = "list the files in a CSV file with the columns image and label"


def create_no_cases_error(root: Path, files: Sequence[Path], is_2d: bool, layout: str | None) -> InputError:
    """Return an error that lists the contents of a dataset directory, and the nearest supported layout.

    Args:
        root: the dataset directory, in which no case was found.
        files: all files below `root`.
        is_2d: whether the cases must be 2D images rather than volumes.
        layout: the public dataset that was also looked for, if any.
    """
    lines = [
        "contains no labeled cases.",
        f"Found: {_summarize_files(root, files)}.",
        _suggest_layout(root, files, is_2d),
    ]
    if layout:
        lines.append(f"This bundle also reads the {layout.upper()} download as it is.")
    return InputError(root, "\n  ".join(lines))


def _summarize_files(root: Path, files: Sequence[Path]) -> str:
    """Return the count and an example of the files of each extension in each top-level directory."""
    paths_by_group = defaultdict(list)
    for file in files:
        path = file.relative_to(root)
        suffix = get_suffix(path) or (path.suffix.lower() if has_extension(path) else "extensionless")
        paths_by_group[path.parts[:-1][:1], suffix].append(path)
    if len(paths_by_group) > _MAX_LISTED_GROUPS:  # for example, one directory for each case
        ungrouped_items = paths_by_group.items()
        paths_by_group = defaultdict(list)
        for (_, suffix), paths in ungrouped_items:
            paths_by_group[(), suffix] += paths
    groups = sorted(paths_by_group.items(), key=lambda group: -len(group[1]))
    descriptions = [
        f"{len(paths)} {suffix} files such as {paths[0].as_posix()}" if len(paths) > 1 else paths[0].as_posix()
        for (_, suffix), paths in groups[:_MAX_LISTED_GROUPS]
    ]
    if other_count := sum(len(paths) for _, paths in groups[_MAX_LISTED_GROUPS:]):
        descriptions.append(f"{other_count} other files")
    return "; ".join(descriptions) or "no files"


def _suggest_layout(root: Path, files: Sequence[Path], is_2d: bool) -> str:
    """Return the advice that requires the smallest change to the directory."""
    if datalist_path := _find_datalist(files, is_2d):
        return f"{datalist_path} is a list of cases. Pass that file instead of the directory."
    if advice := _describe_json_annotations(files, is_2d):
        return advice
    image_sources = collect_sources(files, is_2d)
    dataset_files = [parse_dataset_path(root, source) for source in find_label_sources(files, is_2d, image_sources)]
    labels = [file for file in dataset_files if file.is_label]
    image_paths = {source.path for source in image_sources}
    images = [file for file in dataset_files if not file.is_label and file.source.path in image_paths]
    suffix = ".png" if is_2d else ".nii.gz"
    if images and labels:
        return _describe_unmatched_label(images[0], labels[0], suffix)
    if images:
        return _describe_missing_labels(images, is_2d, suffix)
    if labels:
        return f"All files are named like labels. Expected images/NAME{suffix} and labels/NAME{suffix}."
    if collect_sources(files, not is_2d):
        expected, actual = ("2D images", "volumes") if is_2d else ("volumes", "2D images")
        return f"These are {actual}, but this bundle needs {expected}. Use a bundle for {actual}."
    if archives := [file for file in files if file.name.lower().endswith(_ARCHIVE_SUFFIXES)]:
        return f"Extract {archives[0].name}, and pass the extracted directory."
    return f"No file is an image in a supported format. Expected images/NAME{suffix} and labels/NAME{suffix}."


def _find_datalist(files: Sequence[Path], is_2d: bool) -> Path | None:
    """Return a JSON or CSV file among `files` that lists cases."""
    candidates = [file for file in files if is_json_file(file) or file.suffix.lower() in CSV_SUFFIXES]
    for path in sorted(candidates, key=lambda path: len(path.parts))[:_MAX_EXAMINED_FILES]:
        with suppress(UserError, OSError):
            if read_datalist(path, is_2d):
                return path
    return None


def _describe_json_annotations(files: Sequence[Path], is_2d: bool) -> str:
    """Return why the labelme or COCO files among `files` yield no case, or "" if there are none."""
    for path in list(filter(is_json_file, files))[:_MAX_EXAMINED_FILES]:
        with suppress(InputError):
            if not is_2d and (is_labelme(path) or is_coco(path)):
                return f"{path.name} annotates 2D images, but this bundle needs volumes. Use a bundle for 2D images."
            if is_labelme(path):
                return f"{path.name} is a labelme file without an image. Save its image next to it, with the same stem."
            if is_coco(path):
                return f"{path.name} is a COCO file. It needs its images, and polygons or masks rather than boxes."
    return ""


def _describe_unmatched_label(image: DatasetFile, label: DatasetFile, suffix: str) -> str:
    """Return the advice for a directory with images and labels, of which none match."""
    if label.is_dicom_label and (series_uids := read_dicom_reference(label.source.path).series_uids):
        return (
            f"{label.source.path} references the series {min(series_uids)}, which matches no single image here. "
            f"Add that series, or {_DATALIST_ADVICE}."
        )
    if label.source.path.parent.parts[-2:] == ("labels", "original"):
        return "MONAI Label keeps unreviewed predictions in labels/original. Submit labels, which go to labels/final."
    return (
        f"No label matches an image by name, for example {label.source.path.name} and {image.source.path.name}. "
        f"Name that image's label {image.stem}_mask{suffix}, use images/ and labels/ with equal names, "
        f"or {_DATALIST_ADVICE}."
    )


def _describe_missing_labels(images: Sequence[DatasetFile], is_2d: bool, suffix: str) -> str:
    """Return the advice for a directory in which every file was taken for an image."""
    first_images: dict[str, DatasetFile] = {}
    for image in images:
        namesake = first_images.setdefault(image.stem, image)
        directories = (namesake.source.path.parent, image.source.path.parent)
        if directories[0] != directories[1] and directories[0].parent == directories[1].parent:
            return (
                f"{directories[0].name}/ and {directories[1].name}/ have equal file names. If they hold images and "
                f"their labels, rename them to images/ and labels/. Otherwise {_DATALIST_ADVICE}."
            )
    stem = images[0].stem
    annotation_formats = "labelme or COCO JSON files" if is_2d else "DICOM SEG or RTSTRUCT files"
    return (
        f"No file is named like a label. The label of {images[0].source.path.name} can be {stem}_mask{suffix} next to "
        f"it, or labels/{stem}{suffix} if the images are in images/. Alternatively, add {annotation_formats}, "
        f"or {_DATALIST_ADVICE}."
    )
