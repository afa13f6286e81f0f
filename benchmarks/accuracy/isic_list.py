"""The datalist of ISIC 2018, split so that it agrees with the split of the earlier ISIC sample.

The two share many images, at other sizes and with other masks.
"""

from hashlib import sha256
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.sparse.csgraph import connected_components

from bundles.data.case_discovery import find_cases
from bundles.data.duplicates import read_thumbnails
from bundles.data.splits import load_split

_COPY_CORRELATION = 0.85  # of band-pass filtered thumbnails
_VALIDATION_THRESHOLD = 41  # of 256 hash values


def list_isic_2018_cases(data_dir: Path) -> dict[str, list[dict[str, str]]]:
    """Return the cases of `sites/isic2018`, and the validation cases of `isic` as a second site.

    Copies of one image form a group. A group with an image of `isic` validates only if all such images do.
    """
    split = load_split(data_dir / "isic", True, "isic", 0.99)
    earlier_cases = split.train + split.val
    cases = earlier_cases + find_cases(data_dir / "sites/isic2018", True)
    textures = _compute_textures(read_thumbnails(cases))
    _, component_ids = connected_components(textures @ textures.T > _COPY_CORRELATION)

    datalist: dict[str, list[dict[str, str]]] = {"training": [], "validation": []}
    for index, case in enumerate(cases):
        copy_indices = np.flatnonzero(component_ids == component_ids[index])
        group = cases[copy_indices[0]].name
        earlier_subsets = {cases[other].subset for other in copy_indices if other < len(earlier_cases)}
        is_hashed_to_validation = sha256(group.encode()).digest()[0] < _VALIDATION_THRESHOLD
        is_validation = earlier_subsets == {"val"} if earlier_subsets else is_hashed_to_validation
        site = "isic" if index < len(earlier_cases) else "isic2018"
        entry = {"image": str(case.image.path), "label": str(case.labels[0].path), "group": group, "site": site}
        if is_validation:
            datalist["validation"].append(entry)
        elif site == "isic2018":
            datalist["training"].append(entry)
    return datalist


def _compute_textures(thumbnails: np.ndarray) -> np.ndarray:
    """Return one unit vector for each thumbnail: its difference of Gaussians, without the border."""
    images = thumbnails.astype(np.float32)
    filtered = ndimage.gaussian_filter(images, (0, 0.7, 0.7)) - ndimage.gaussian_filter(images, (0, 2, 2))
    vectors = filtered[:, 4:-4, 4:-4].reshape(len(images), -1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
