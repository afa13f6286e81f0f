"""Out-of-distribution detection by the PCA residual of encoder features.

A feature PCA is stored in `model.json` as a base64 string of little-endian float32 rows with one value for each
channel: the mean, the standard deviation, and then the orthonormal components.
"""

from base64 import b64decode, b64encode
from functools import lru_cache

import numpy as np

_MAX_PRINCIPAL_COMPONENTS = 16
_MAX_ADDED_COMPONENTS = 4


def fit_feature_pca(features: np.ndarray) -> str:
    """Return the encoded PCA of the standardized `features`, which have shape (sample, channel)."""
    mean = features.mean(0)
    std = features.std(0)
    std += 0.1 * np.median(std) + 1e-6  # a channel that is constant in training must not dominate the distance
    components = np.linalg.svd((features - mean) / std, full_matrices=False)[2]
    component_count = min(_MAX_PRINCIPAL_COMPONENTS, min(features.shape) // 4)
    return _encode_pca(mean, std, components[:component_count])


def shift_pca_mean(feature_pca: str, offset: np.ndarray) -> str:
    """Return `feature_pca` with `offset`, of shape (channel,), added to its mean."""
    mean, std, components = _decode_pca(feature_pca, len(offset))
    return _encode_pca(mean + offset, std, components)


def add_pca_component(feature_pca: str, offset: np.ndarray) -> str:
    """Return `feature_pca` with a component along `offset`, so that this direction adds nothing to the distance.

    Beyond `_MAX_ADDED_COMPONENTS`, the oldest added component is dropped. The components never span more than half of
    the channels.

    Args:
        feature_pca: an encoded PCA.
        offset: a vector of shape (channel,), in the units of the features.
    """
    mean, std, components = _decode_pca(feature_pca, len(offset))
    if len(components) >= _MAX_PRINCIPAL_COMPONENTS + _MAX_ADDED_COMPONENTS:
        components = np.delete(components, _MAX_PRINCIPAL_COMPONENTS, axis=0)
    residual = _compute_residual(offset / std, components)
    norm = np.linalg.norm(residual)
    if norm < 1e-2 or len(components) >= len(offset) // 2:
        return feature_pca
    return _encode_pca(mean, std, np.vstack([components, residual / norm]))


def get_feature_mean(feature_pca: str, channel_count: int) -> np.ndarray:
    """Return the mean of an encoded PCA, with shape (channel,)."""
    return _decode_pca(feature_pca, channel_count)[0]


def compute_ood_distance(feature_pca: str, features: np.ndarray, quantile: float = 0.5) -> float:
    """Return the RMS residual of a case's standardized features after removing the PCA's components.

    Images from other sites differ mostly along the components, whereas other types of image differ orthogonally.

    Args:
        feature_pca: an encoded PCA.
        features: shape (sample, channel), with one sample for each slice or window.
        quantile: quantile over the samples.
    """
    mean, std, components = _decode_pca(feature_pca, features.shape[1])
    residuals = _compute_residual((features - mean) / std, components)
    distances = np.sqrt(np.square(residuals).mean(1))
    return float(np.quantile(distances, quantile)) + 1e-9


def _compute_residual(vectors: np.ndarray, components: np.ndarray) -> np.ndarray:
    """Subtract from `vectors` their projection onto the orthonormal rows of `components`."""
    return vectors - vectors @ components.T @ components


def _encode_pca(mean: np.ndarray, std: np.ndarray, components: np.ndarray) -> str:
    """Serialize a PCA in the format that the module docstring describes."""
    return b64encode(np.vstack([mean, std, components]).astype("<f4").tobytes()).decode()


@lru_cache(16)
def _decode_pca(feature_pca: str, channel_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean, the standard deviation and the components as read-only arrays."""
    rows = np.frombuffer(b64decode(feature_pca), "<f4").reshape(-1, channel_count)
    return rows[0], rows[1], rows[2:]
