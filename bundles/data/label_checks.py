"""Detecting label errors that are evident in a dataset, but not in a single file."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bundles.io.labels import IGNORE_INDEX
from bundles.utils.errors import InputError, UserError, unwrap_config_errors

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 7  # cases of each site that are checked for inversion before an evaluation
_MAX_LOGGED_PATHS = 5


class LabelStatistics(NamedTuple):
    """The properties of one label that `check_labels` aggregates over a site.

    Attributes:
        path: the label file.
        site: the site of its case, or "".
        is_inverted: whether its entire border is foreground, which suggests an inverted binary label.
        is_empty: whether it contains no foreground class.
        has_ignore_index: whether it contains `IGNORE_INDEX`.
    """

    path: Path
    site: str
    is_inverted: bool
    is_empty: bool = False
    has_ignore_index: bool = False

    @classmethod
    def from_item(cls, item: Mapping[str, Any]) -> LabelStatistics:
        """Collect the statistics of a data item that the case transforms have loaded."""
        case = item["case"].target
        properties = (bool(item[key]) for key in ("label_is_inverted", "label_is_empty", "label_has_ignored"))
        return cls(case.labels[0].path, case.site, *properties)


def check_labels_early(dataset: Any, is_2d: bool) -> None:
    """Raise the errors of `check_labels` before any inference, while loading few cases of a valid dataset.

    All cases of a site are loaded only if a sample of them contains an inverted label or no valid one.

    Args:
        dataset: a MONAI `Dataset` whose items `LabelStatistics.from_item` accepts.
        is_2d: whether the cases are 2D images, whose labels can be inverted.
    """
    indices_by_site = defaultdict(list)
    for index, case in enumerate(dataset.data):
        indices_by_site[getattr(case, "site", "")].append(index)
    for indices in indices_by_site.values():
        sample_size = min(_SAMPLE_SIZE if is_2d else 1, len(indices))
        sample_indices = np.random.default_rng(0).choice(indices, sample_size, replace=False).tolist()
        sample = list(_load_label_statistics(dataset, sample_indices))
        if any(label.is_inverted for label in sample) or _has_only_ignore_index(sample):
            check_labels(list(_load_label_statistics(dataset, indices)), warn=False)


def check_labels(labels: Sequence[LabelStatistics], warn: bool = True) -> None:
    """Reject a site whose labels are inverted, or contain only background and `IGNORE_INDEX`.

    A single such label can be valid: a lesion may fill its image, and a slice may contain only ignored pixels.

    Args:
        labels: the statistics of the labels of all sites.
        warn: whether to log a warning if a minority of a site's labels appears inverted.

    Raises:
        InputError: if most non-empty labels of a site are inverted, or all have `IGNORE_INDEX` and no class.
    """
    labels_by_site = defaultdict(list)
    for label in labels:
        labels_by_site[label.site].append(label)
    for site_labels in labels_by_site.values():
        _check_inversion(site_labels, warn)
        if _has_only_ignore_index(site_labels):
            raise InputError(
                site_labels[0].path,
                f"contains no class, and neither do the other labels: the value {IGNORE_INDEX} marks what to ignore. "
                "Store each structure as its class index, or name each file after its class.",
            )


def _check_inversion(labels: Sequence[LabelStatistics], warn: bool) -> None:
    """Raise `InputError` if most non-empty `labels` are inverted, and otherwise log the inverted ones if `warn`."""
    inverted_paths = [label.path for label in labels if label.is_inverted]
    nonempty_count = sum(not label.is_empty for label in labels)
    if len(inverted_paths) > nonempty_count / 2:
        raise InputError(
            inverted_paths[0],
            f"is black on white (inverted), as are {len(inverted_paths)} of the {len(labels)} labels. Expected the "
            'background value 0. Invert them, or write a dataset.json such as {"labels": {"background": 255, '
            '"lesion": 0}}.',
        )
    if inverted_paths and warn:
        log.warning(
            "%d labels have foreground along their entire border. Check that none is inverted: %s",
            len(inverted_paths),
            ", ".join(map(str, inverted_paths[:_MAX_LOGGED_PATHS])),
        )


def _has_only_ignore_index(labels: Sequence[LabelStatistics]) -> bool:
    """Return whether there are labels, and all of them contain `IGNORE_INDEX` and no class."""
    return bool(labels) and all(label.is_empty and label.has_ignore_index for label in labels)


def _load_label_statistics(dataset: Any, indices: Iterable[int]) -> Iterator[LabelStatistics]:
    """Yield the statistics of the readable cases at `indices`."""
    for index in indices:
        try:
            with unwrap_config_errors():
                item = dataset[index]
        except UserError, OSError:  # the evaluation reports it, and continues with the other cases
            continue
        yield LabelStatistics.from_item(item)
