"""Matching labelme and COCO files to the images that they name."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bundles.data.dataset_files import DatasetFile, parse_dataset_path
from bundles.data.label_matching import LabelMatches, match_labels
from bundles.io.image import ImageSource
from bundles.io.labels.coco import CocoImage, count_common_trailing_components, is_coco, load_coco_file
from bundles.io.labels.json_annotations import is_json_file
from bundles.io.labels.labelme import is_labelme, read_labelme_image_path
from bundles.utils.errors import InputError, create_aggregate_error


def match_json_annotations(root: Path, files: Sequence[Path], images: Sequence[DatasetFile]) -> LabelMatches:
    """Match the labelme and COCO files among `files` to `images`.

    Args:
        root: the dataset directory.
        files: all files below `root`.
        images: the 2D images of the dataset.

    Raises:
        UserError: if an annotation file is corrupt, or a COCO file lists images that are missing or ambiguous.
    """
    images_by_path = {image.source.path: image for image in images}
    images_by_stem = {(image.source.path.parent, image.stem): image for image in images}
    images_by_file_name = defaultdict(list)
    for image in images:
        images_by_file_name[image.source.path.name.casefold()].append(image)

    matches = LabelMatches()
    remaining_labels = []
    for path in filter(_is_annotation_file, files):
        label = parse_dataset_path(root, ImageSource(path))
        if is_coco(path):
            for image in _find_coco_images(root, path, images_by_file_name):
                matches.add_label(image.name, label, is_referenced=True)
            continue
        # imagePath is outdated after files are renamed or moved, so an adjacent image with the same stem comes first.
        named_path = Path(os.path.normpath(path.parent / read_labelme_image_path(path)))
        annotated_image = images_by_stem.get((path.parent, path.stem)) or images_by_path.get(named_path)
        namesakes = images_by_file_name.get(named_path.name.casefold(), [])
        namesakes = [image for image in namesakes if image.stem == label.stem and label.subset in (None, image.subset)]
        if not annotated_image and len(namesakes) == 1:
            annotated_image = namesakes[0]
        if annotated_image:
            matches.add_label(annotated_image.name, label)
        else:
            remaining_labels.append(label)
    matches.merge(match_labels(images, remaining_labels))
    return matches


def _is_annotation_file(path: Path) -> bool:
    """Return whether `path` is a labelme file or a COCO file with masks, or raise `InputError` for a corrupt one."""
    if not is_json_file(path):
        return False
    try:
        return is_labelme(path) or (is_coco(path) and _is_segmentation_export(path))
    except InputError:
        content = b""
        with suppress(OSError):
            content = path.read_bytes()
        if b'"shapes"' in content or b'"categories"' in content or b'"file_name"' in content:
            raise
        return False


def _is_segmentation_export(path: Path) -> bool:
    """Return whether a COCO file has masks, or is an "instances" file of only images without findings."""
    coco_file = load_coco_file(path)
    if coco_file.has_segmentations:
        return not path.name.startswith("person_keypoints")  # it repeats the masks of the "instances" file
    has_annotations = any(image.annotations for image in coco_file.images)
    # COCO's and CVAT's other files, such as image_info_test.json, list images that nobody segmented.
    return not has_annotations and path.name.startswith("instances")


def _find_coco_images(root: Path, path: Path, images_by_file_name: dict[str, list[DatasetFile]]) -> list[DatasetFile]:
    """Return the image of each entry of the COCO file `path`."""
    images = []
    messages = []
    for entry in load_coco_file(path).images:
        candidates = images_by_file_name.get(entry.path.name.casefold(), [])
        ranks = [_rank_coco_image(root, path, entry, image.source.path) for image in candidates]
        best_rank = max(ranks, default=None)
        best_images = [image for image, rank in zip(candidates, ranks, strict=True) if rank == best_rank]
        if not best_images:
            messages.append(f"{entry.path}: does not exist in {root}. Add it, or export with the images.")
        elif len(best_images) > 1:
            first_path, second_path = (image.source.path for image in best_images[:2])
            messages.append(f"{entry.path}: could be {first_path} or {second_path}. Add its directory to file_name.")
        else:
            images.append(best_images[0])
    if len({image.source for image in images}) < len(images):
        messages.append("Several entries match the same file. Keep the directory structure of the export.")
    if messages:
        raise create_aggregate_error(f"{path}: its images cannot be identified:", messages)
    return images


def _rank_coco_image(root: Path, path: Path, entry: CocoImage, image_path: Path) -> tuple[int, ...]:
    """Return a sort key that is highest for the image that `entry` of the COCO file `path` denotes."""
    directory_names = [name.casefold() for name in image_path.relative_to(root).parts[:-1]]
    # instances_train.json describes images/train.
    is_named_by_file = any(f"_{path.stem.casefold()}".endswith(f"_{name}") for name in directory_names)
    return (
        count_common_trailing_components(entry.path, image_path),
        len(Path(os.path.commonpath([path, image_path])).parts),
        is_named_by_file,
        -len(directory_names),
    )
