"""Finding duplicate and near-duplicate images, which must not be in different splits.

Correlations are computed in blocks, so memory grows linearly with the number of images.
"""

import filecmp
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bundles.data.case import Case
from bundles.io.reader import read_image
from bundles.utils.concurrency import prefetch_items
from bundles.utils.errors import UserError
from bundles.utils.files import is_file

log = logging.getLogger(__name__)

_THUMBNAIL_SIZE = 48
_BLOCK_SIZE = 512  # images along each axis of a block of the correlation matrix
_BORDER_WIDTH = 4  # thumbnail pixels
_COPY_INTENSITY_CORRELATION = 0.9995  # a copy in another size or format. Two eyes can reach 0.999.
_COPY_TEXTURE_CORRELATION = 0.7  # resampled ISIC copies exceed 0.75. Two eyes from one camera reach 0.56.

type IndexPairs = tuple[np.ndarray, np.ndarray]


def read_thumbnails(cases: Sequence[Case]) -> np.ndarray:
    """Return a grayscale thumbnail of each 2D image, as uint8 of shape (case, 48, 48). It is 0 if unreadable."""
    thumbnails = np.empty((len(cases), _THUMBNAIL_SIZE, _THUMBNAIL_SIZE), np.uint8)
    for index, future in enumerate(prefetch_items(_read_thumbnail, cases, prefetch_count=4)):
        thumbnails[index] = future.result()
    return thumbnails


def group_duplicates(cases: Sequence[Case], thumbnails: np.ndarray, threshold: float) -> list[Case]:
    """Merge the groups of similar images, unless the dataset assigns them to different splits.

    Args:
        cases: the cases of one site.
        thumbnails: their `read_thumbnails`.
        threshold: the correlation of two thumbnails above which the images are similar.

    Returns:
        The cases in the same order. Those of a merged group have the same `group` and `public_ids`.
    """
    component_ids = np.unique([case.group for case in cases], return_inverse=True)[1]
    splits = np.array([case.subset or "" for case in cases])
    conflict_count = 0
    conflict_examples = []
    for first, second in _find_correlated_pairs(
        lambda block: _normalize_images(thumbnails[block]), len(cases), threshold
    ):
        is_conflict = (splits[first] != splits[second]) & (splits[first] != "") & (splits[second] != "")
        if is_conflict.any():
            conflict_count += int(is_conflict.sum())
            conflict_examples.append((int(first[is_conflict][0]), int(second[is_conflict][0])))
        edges = component_ids[first[~is_conflict]], component_ids[second[~is_conflict]]
        graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(cases), len(cases)))
        component_ids = connected_components(graph, directed=False)[1][component_ids]
    if conflict_count:
        message = "%d image pairs in different subsets are near-duplicates, such as %s and %s. Preserving the split."
        log.warning(message, conflict_count, *(cases[index].name for index in min(conflict_examples)))
    return _merge_groups(cases, component_ids.tolist())


def find_copies(cases: Sequence[Case], sites: Sequence[int], thumbnails: np.ndarray | None) -> list[tuple[int, int]]:
    """Return the index pairs of the cases at different sites that have the same image.

    Args:
        cases: the cases of all sites.
        sites: the site index of each case, in ascending order.
        thumbnails: their `read_thumbnails`, which reveal resampled copies. With None, only equal files are found.
    """
    pairs = list(_find_equal_files(cases, sites))
    if thumbnails is not None:
        pairs += _find_resampled_copies(thumbnails, np.array(sites))
    return list(dict.fromkeys(pairs))


def _merge_groups(cases: Sequence[Case], component_ids: Sequence[int]) -> list[Case]:
    """Give all cases of a connected component its lowest group name and all of its public IDs."""
    cases_by_component = defaultdict(list)
    for case, component_id in zip(cases, component_ids, strict=True):
        cases_by_component[component_id].append(case)
    groups = {key: min(case.group for case in component) for key, component in cases_by_component.items()}
    public_ids = {
        key: tuple(name for case in component for name in case.public_ids)
        for key, component in cases_by_component.items()
    }
    return [
        replace(case, group=groups[key], public_ids=public_ids[key])
        for case, key in zip(cases, component_ids, strict=True)
    ]


def _find_equal_files(cases: Sequence[Case], sites: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of the cases at different sites whose first image files are byte-identical."""
    indices_by_key: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, case in enumerate(cases):
        path = case.image.files[0]
        if not is_file(path):
            continue
        size = path.stat().st_size
        with path.open("rb") as file:
            file.seek(size // 2)
            candidates = indices_by_key[size, hash(file.read(4096))]
        for other_index in candidates:
            if sites[other_index] != sites[index] and filecmp.cmp(
                cases[other_index].image.files[0], path, shallow=False
            ):
                yield other_index, index
        candidates.append(index)


def _find_resampled_copies(thumbnails: np.ndarray, sites: np.ndarray) -> list[tuple[int, int]]:
    """Return the index pairs at different sites whose intensities or textures correlate as those of copies do."""
    textures = np.empty((len(thumbnails), (_THUMBNAIL_SIZE - 2 * _BORDER_WIDTH) ** 2), np.float16)
    for block in _split_into_blocks(len(thumbnails)):
        textures[block] = _normalize_images(_extract_texture(thumbnails[block]))
    criteria: list[tuple[Callable[[slice], np.ndarray], float]] = [
        (lambda block: _normalize_images(thumbnails[block]), _COPY_INTENSITY_CORRELATION),
        (lambda block: textures[block].astype(np.float32), _COPY_TEXTURE_CORRELATION),
    ]
    pairs: set[tuple[int, int]] = set()
    for get_features, threshold in criteria:
        for first, second in _find_correlated_pairs(get_features, len(thumbnails), threshold):
            is_cross_site = sites[first] != sites[second]
            pairs.update(zip(first[is_cross_site].tolist(), second[is_cross_site].tolist(), strict=True))
    return sorted(pairs)


def _extract_texture(thumbnails: np.ndarray) -> np.ndarray:
    """Apply a band-pass filter and local contrast normalization to thumbnails of shape (case, row, column).

    Without the normalization, an edge common to different images, such as a fundus camera's aperture, would dominate.
    """
    values = thumbnails.astype(np.float32)
    band = gaussian_filter(values, 0.7, axes=(1, 2)) - gaussian_filter(values, 1.4, axes=(1, 2))
    contrast = np.sqrt(gaussian_filter(band**2, 1.5, axes=(1, 2)))
    noise_floor = 0.2 * np.median(contrast, axis=(1, 2), keepdims=True) + 0.01
    texture = band / (contrast + noise_floor)
    return texture[:, _BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH]


def _normalize_images(images: np.ndarray) -> np.ndarray:
    """Return a float64 row for each image, such that the product of two rows is their correlation."""
    rows = images.reshape(len(images), -1).astype(np.float64)
    rows -= rows.mean(axis=1, keepdims=True)
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    rows /= np.where(norms > 0, norms, 1)[:, None]
    return rows


def _find_correlated_pairs(
    get_features: Callable[[slice], np.ndarray], count: int, threshold: float
) -> Iterator[IndexPairs]:
    """For each block, yield the indices `first < second` of the feature rows whose product exceeds `threshold`."""
    blocks = _split_into_blocks(count)
    for block_index, row_block in enumerate(blocks):
        row_features = get_features(row_block)
        for column_block in blocks[block_index:]:
            first, second = np.nonzero(row_features @ get_features(column_block).T > threshold)
            first += row_block.start
            second += column_block.start
            is_ordered = first < second
            if is_ordered.any():
                yield first[is_ordered], second[is_ordered]


def _split_into_blocks(count: int) -> list[slice]:
    """Split `count` indices into consecutive ranges of `_BLOCK_SIZE`."""
    return [slice(start, start + _BLOCK_SIZE) for start in range(0, count, _BLOCK_SIZE)]


def _read_thumbnail(case: Case) -> np.ndarray:
    """Return the grayscale thumbnail of a 2D case, or zeros if its image is unreadable."""
    size = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    try:
        image = Image.fromarray(read_image(case.image, is_2d=True, min_size=_THUMBNAIL_SIZE).array)
    except UserError:  # reported when the case is loaded, together with the other invalid files
        return np.zeros(size, np.uint8)
    return np.array(image.resize(size, Image.Resampling.BOX).convert("L"))
