"""Loading whole cases for an evaluator."""

import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, groupby
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from bundles.inferers.slice_inferer import get_slice_batch_size
from bundles.models.recipe import Preprocessing
from bundles.utils import distributed
from bundles.utils.concurrency import prefetch_batches
from bundles.utils.errors import UserError, create_aggregate_error, unwrap_config_errors
from bundles.utils.reference import Item

log = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 16  # each image is held at full size until its mask is written


class Failure(NamedTuple):
    """A case that could not be processed: its entry in the dataset, and the error message."""

    case: Any
    message: str


class FailureLog:
    """Collects the cases that fail, so that the others can finish before an error is raised.

    Args:
        case_count: the number of cases in the dataset.
    """

    def __init__(self, case_count: int) -> None:
        self.case_count = case_count
        self.failures: list[Failure] = []

    def add_failure(self, case: Any, error: Exception) -> None:
        """Record and log that `case` failed with `error`."""
        if self.case_count > 1:
            log.error("%s", error)
        self.failures.append(Failure(case, str(error)))

    def raise_failures(self) -> None:
        """Raise a `UserError` that lists the failures of all processes, if there are any. Call it on every rank."""
        messages = distributed.all_gather_items([failure.message for failure in self.failures])
        if messages and self.case_count == 1:
            raise UserError(messages[0])
        if messages:
            raise create_aggregate_error(f"{len(messages)} of {self.case_count} cases failed:", messages)


class CaseDataLoader:
    """Yield this rank's shard of a dataset as lists of items, while threads load the next ones.

    With MONAI's `DataLoader`, one invalid file ends the run. Here it is recorded in `failure_log`. The loader has no
    length for that reason, since an engine would repeat cases to reach it.

    Args:
        dataset: a MONAI dataset.
        batch_size: the maximum number of items in a list. The images in a list have one shape.
        show_progress: show a progress bar.
        select: receives each loaded item, and returns it, or None to skip it.
        description: names the stage of a longer task in the progress bar, which is then removed when it is complete.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        show_progress: bool = True,
        select: Callable[[Item], Item | None] = dict,
        description: str | None = None,
    ) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.show_progress = show_progress
        self.select = select
        self.description = description
        self.failure_log = FailureLog(len(dataset))

    def __iter__(self) -> Iterator[list[Item]]:
        self.failure_log.failures.clear()
        yield from batch_by_shape(self._iterate_items(), self.batch_size)

    def _iterate_items(self) -> Iterator[Item]:
        indices = distributed.get_shard(range(len(self.dataset)))
        has_progress_bar = self.show_progress and distributed.is_main_process() and len(indices) > 1
        futures = prefetch_batches(lambda index: self.select(self.dataset[index]), indices, self.batch_size)
        progress_bar = tqdm(
            futures,
            self.description,
            len(indices),
            leave=not self.description,
            unit="case",
            disable=None if has_progress_bar else True,
        )
        for future, index in zip(progress_bar, indices, strict=True):
            try:
                with unwrap_config_errors():
                    item = future.result()
            except (UserError, OSError) as error:
                self.failure_log.add_failure(self.dataset.data[index], error)
                continue
            if item is not None:
                yield item


def batch_by_shape(items: Iterable[Item], batch_size: int) -> Iterator[list[Item]]:
    """Yield `items` in order, in lists of up to `batch_size` whose images have one shape."""
    for batch in batched(items, batch_size, strict=False):
        for _, same_shape in groupby(batch, lambda item: item["image"].shape):
            yield list(same_shape)


def get_failure_log(loader: Any) -> FailureLog:
    """Return the failure log of a `CaseDataLoader`, or a new one for any other loader."""
    return loader.failure_log if isinstance(loader, CaseDataLoader) else FailureLog(len(loader.dataset))


def get_case_batch_size(settings: Preprocessing, device: torch.device | str) -> int:
    """Return the number of cases in a batch. Only resized 2D images all have one shape, so any other batch has one."""
    if not (settings.is_2d and settings.size):
        return 1
    return min(get_slice_batch_size(torch.device(device), settings.size**2), _MAX_BATCH_SIZE)
