"""The paired difference in Dice between two models, over patients or other groups of cases."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from bundles.metrics.statistics import compute_t_interval

# The Dice of one class for the baseline and for the new model. None if neither the label nor the mask has the class.
type DicePair = tuple[float | None, float | None]


@dataclass(frozen=True)
class PairedDice:
    """The Dice of two models on the same cases, averaged within each group and then over the groups.

    Attributes:
        case_count: the number of cases.
        group_count: the number of groups, which are the independent samples.
        dice_before: the Dice of the baseline.
        dice_after: the Dice of the new model.
        difference: `dice_after - dice_before`.
        interval: Student's 95% confidence interval of `difference`, or None for a single group.
    """

    case_count: int
    group_count: int
    dice_before: float
    dice_after: float
    difference: float
    interval: tuple[float, float] | None

    @property
    def outcome(self) -> str:
        """Either "better" if `interval` lies above 0, "worse" if below 0, and otherwise "inconclusive"."""
        if self.interval and self.interval[0] > 0:
            return "better"
        if self.interval and self.interval[1] < 0:
            return "worse"
        return "inconclusive"


def compare_paired_dice(cases: Iterable[tuple[str, Sequence[DicePair]]]) -> PairedDice:
    """Compare two models on at least one case.

    A class that is absent from the label counts if either model predicts it. The other model then scores 1. A case in
    which no class counts scores 1 for both.

    Args:
        cases: for each case, the name of its group and a pair of scores for each class.
    """
    pairs_by_group: dict[str, list[list[float]]] = defaultdict(list)
    case_count = 0
    for group, class_pairs in cases:
        case_count += 1
        counted_pairs = [pair for pair in class_pairs if pair != (None, None)] or [(None, None)]
        pairs_by_group[group] += ([1.0 if dice is None else dice for dice in pair] for pair in counted_pairs)
    means_before = [fmean(before for before, _ in pairs) for pairs in pairs_by_group.values()]
    means_after = [fmean(after for _, after in pairs) for pairs in pairs_by_group.values()]
    differences = [after - before for before, after in zip(means_before, means_after, strict=True)]
    return PairedDice(
        case_count=case_count,
        group_count=len(differences),
        dice_before=fmean(means_before),
        dice_after=fmean(means_after),
        difference=fmean(differences),
        interval=compute_t_interval(differences),
    )
