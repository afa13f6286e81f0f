"""Handling 4D labels, in which often only some time frames are annotated."""

from collections.abc import Iterator

import numpy as np

from bundles.io.labels import IGNORE_INDEX


def ignore_unlabeled_frames(label: np.ndarray) -> np.ndarray:
    """Return `label` with `IGNORE_INDEX` throughout the frames that contain no class, if another frame contains one.

    Args:
        label: class indices. Only a label of shape (X, Y, Z, T) is affected. It is not modified.
    """
    if label.ndim < 4:
        return label
    is_labeled = np.array([((frame != 0) & (frame != IGNORE_INDEX)).any() for frame in np.moveaxis(label, 3, 0)])
    if is_labeled.all() or not is_labeled.any():
        return label
    result = label.copy("K")
    result[..., ~is_labeled] = IGNORE_INDEX
    return result


def iterate_labeled_frames(mask: np.ndarray, label: np.ndarray) -> Iterator[tuple[int | None, np.ndarray, np.ndarray]]:
    """Yield the index, the mask and the label of each frame whose label is not entirely `IGNORE_INDEX`.

    Args:
        mask: predicted class indices, with the shape of `label`.
        label: class indices. Without a fourth axis, it is yielded once with the index None.
    """
    if label.ndim < 4:
        yield None, mask, label
        return
    for frame_index in range(label.shape[3]):
        if label[..., frame_index].min() != IGNORE_INDEX:
            yield frame_index, mask[..., frame_index], label[..., frame_index]
