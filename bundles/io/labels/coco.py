"""Read COCO instance annotations: polygons, and compressed or uncompressed run-length encodings (RLE)."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from bundles.io.image import MedicalImage
from bundles.io.labels.json_annotations import (
    FileVersion,
    check_annotated_shape,
    get_file_version,
    has_json_keys,
    orient_mask,
    parse_image_path,
    parse_points,
)
from bundles.io.labels.label_map import LabelSegment
from bundles.utils.errors import InputError, wrap_read_errors
from bundles.utils.files import read_json

_FORMAT_NAME = "COCO annotations"
_MIN_VERTEX_COUNT = 3


class CocoImage(NamedTuple):
    """An entry of "images", with its annotations. A size that the entry omits is 0."""

    path: PurePosixPath
    height: int
    width: int
    annotations: list[Mapping[str, Any]]


@dataclass(frozen=True)
class CocoFile:
    """The content of a COCO file.

    Attributes:
        categories: the name of each category ID, in ascending order.
        images_by_name: the images by case-folded file name without directory.
    """

    categories: dict[int, str]
    images_by_name: dict[str, list[CocoImage]]

    @property
    def images(self) -> list[CocoImage]:
        """All images."""
        return [image for images in self.images_by_name.values() for image in images]

    @property
    def has_segmentations(self) -> bool:
        """Whether any annotation has a polygon or an RLE, as opposed to only a box, key points or a caption."""
        return any(annotation.get("segmentation") for image in self.images for annotation in image.annotations)


def is_coco(path: Path) -> bool:
    """Return whether `path` is a JSON file with COCO's lists of images, annotations and categories."""
    return has_json_keys(path, "images", "annotations", "categories")


def load_coco_file(path: Path) -> CocoFile:
    """Parse a COCO file. The result is cached, because all cases of a dataset share the file.

    Raises:
        InputError: if the file is malformed.
    """
    return _parse_coco_file(path, get_file_version(path))


def count_common_trailing_components(first_path: PurePath, second_path: PurePath) -> int:
    """Return the number of trailing path components that are equal, ignoring case."""
    component_pairs = zip(reversed(first_path.parts), reversed(second_path.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0].casefold() == pair[1].casefold(), component_pairs)))


def read_coco(path: Path, image: MedicalImage) -> list[LabelSegment]:
    """Rasterize the annotations of `image` with pycocotools.

    Args:
        path: COCO file.
        image: 2D image whose path ends in the `file_name` of an entry of "images".

    Returns:
        One segment for each category, which is the union of its annotations and may be empty.

    Raises:
        InputError: if the file is malformed, does not list `image` exactly once, declares another size for it, or
            has an annotation of it without a segmentation.
    """
    coco_file = load_coco_file(path)
    entry = _find_entry(path, coco_file, image)
    shape = (entry.height or image.shape[0], entry.width or image.shape[1])
    check_annotated_shape(path, shape, image)
    value_offset = 1 if 0 in coco_file.categories else 0  # the value 0 is the background
    segments = []
    with wrap_read_errors(path, _FORMAT_NAME):
        for category_id, name in coco_file.categories.items():
            mask = np.zeros(shape, bool)
            for annotation in entry.annotations:
                if int(annotation["category_id"]) == category_id:
                    mask |= _decode_annotation(path, annotation, entry, shape)
            segments.append(
                LabelSegment.from_mask(path, name, category_id + value_offset, orient_mask(path, mask, image))
            )
    return segments


@lru_cache(8)
def _parse_coco_file(path: Path, version: FileVersion) -> CocoFile:
    """Return the result of `load_coco_file`. `version` only invalidates the cache."""
    with wrap_read_errors(path, _FORMAT_NAME):
        content = read_json(path)
        images_by_id: dict[Any, Any] = {}
        images_by_name = defaultdict(list)
        for entry in content["images"]:
            image_path = parse_image_path(entry["file_name"])
            image = CocoImage(image_path, int(entry.get("height") or 0), int(entry.get("width") or 0), [])
            if images_by_id.setdefault(str(entry["id"]), image) is not image:
                raise InputError(path, f"gives several images the id {entry['id']!r}. Export it again.")
            images_by_name[image_path.name.casefold()].append(image)

        categories = {int(category["id"]): str(category["name"]).strip() for category in content["categories"]}
        used_category_ids = set()
        for annotation in content["annotations"]:
            if str(annotation["image_id"]) not in images_by_id or int(annotation["category_id"]) not in categories:
                raise InputError(
                    path,
                    f"has an annotation with the image_id {annotation['image_id']!r} and the category_id "
                    f"{annotation['category_id']!r}, but does not define both. Export it again.",
                )
            images_by_id[str(annotation["image_id"])].annotations.append(annotation)
            used_category_ids.add(int(annotation["category_id"]))
        # Roboflow lists the supercategory of all classes as a category without annotations.
        supercategories = {category.get("supercategory") for category in content["categories"]}
    class_categories = {
        category_id: name
        for category_id, name in sorted(categories.items())
        if category_id in used_category_ids or name not in supercategories
    }
    return CocoFile(class_categories, dict(images_by_name))


def _find_entry(path: Path, coco_file: CocoFile, image: MedicalImage) -> CocoImage:
    """Return the entry whose `file_name` has the most trailing components in common with the path of `image`."""
    entries = coco_file.images_by_name.get(image.path.name.casefold())
    if not entries:
        raise InputError(path, f'has no entry in "images" with the file_name {image.path.name!r}.')

    def compute_rank(entry: CocoImage) -> tuple[int, bool]:
        component_count = count_common_trailing_components(entry.path, image.path.absolute())
        return component_count, component_count == len(entry.path.parts)

    best_rank = max(map(compute_rank, entries))
    best_entries = [entry for entry in entries if compute_rank(entry) == best_rank]
    if len(best_entries) > 1:
        raise InputError(
            path,
            f"lists both {best_entries[0].path} and {best_entries[1].path}, and either could be {image.path}. "
            "Keep the directory structure of the export, and list each image once.",
        )
    return best_entries[0]


def _decode_annotation(
    path: Path, annotation: Mapping[str, Any], entry: CocoImage, shape: tuple[int, int]
) -> np.ndarray:
    """Return the boolean mask of one annotation of the image `entry`."""
    from pycocotools import mask as coco_mask

    description = f"the annotation {annotation.get('id')} of {entry.path}"
    segmentation = annotation.get("segmentation")
    if not segmentation:
        raise InputError(
            path,
            f'has no "segmentation" in {description}. A bounding box is not a mask: draw a polygon or a mask, or '
            "delete the annotation.",
        )
    if not isinstance(segmentation, Mapping):
        is_flat = not isinstance(segmentation[0], list)
        polygons = map(parse_points, [segmentation] if is_flat else segmentation)
        # pycocotools would interpret a polygon with two vertices as a bounding box.
        coordinates = [polygon.ravel().tolist() for polygon in polygons if len(polygon) >= _MIN_VERTEX_COUNT]
        if not coordinates:
            return np.zeros(shape, bool)
        rle = coco_mask.merge(coco_mask.frPyObjects(coordinates, *shape))
    elif tuple(segmentation["size"]) != shape:
        raise InputError(path, f"has the RLE size {segmentation['size']} in {description}, expected {list(shape)}.")
    elif isinstance(segmentation["counts"], str):
        rle = dict(segmentation)
    elif sum(segmentation["counts"]) == shape[0] * shape[1]:
        rle = coco_mask.frPyObjects(dict(segmentation), *shape)
    else:
        raise InputError(path, f"has run lengths in {description} that do not sum to the image size. Export it again.")
    return coco_mask.decode(rle).astype(bool)
