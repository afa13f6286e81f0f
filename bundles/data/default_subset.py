"""Choosing the subset that an evaluation scores by default."""

import logging

from bundles.data.case import Case
from bundles.data.fingerprints import compute_fingerprints
from bundles.data.splits import Split
from bundles.models.store import Model
from bundles.transforms.io import LoadMedicalImaged, get_source_image
from bundles.utils.errors import UserError

log = logging.getLogger(__name__)


def resolve_subset(subset: str | None, split: Split, model: Model | None) -> str:
    """Return the name of the subset to evaluate.

    The default is "val" if the dataset defines its split or is a public one, or if the model may have been trained on
    it. Otherwise, and if there are no validation cases, it is "all".

    Args:
        subset: the requested subset, or None for the default.
        split: the cases of the dataset.
        model: the evaluated model, or None for external masks, whose training data is unknown.
    """
    if subset is not None:
        return subset
    if not split.val:
        return "all"
    cases = split.select_cases("all")
    has_fixed_split = split.is_validation_explicit or split.test or any(case.public_ids for case in cases)
    if has_fixed_split or model is None or _is_trained_on_any(model, cases):
        return "val"
    log.info("The model was trained on none of these %d cases, so all of them are scored.", len(cases))
    return "all"


def _is_trained_on_any(model: Model, cases: list[Case]) -> bool:
    """Read the images of `cases` until one has a fingerprint that the model's metadata lists."""
    trained_on = set(model.metadata.trained_on)
    settings = model.preprocessing
    load_image = LoadMedicalImaged(
        "image", settings.modality, channel_count=settings.image_channels, min_decode_size=settings.min_decode_size
    )
    for case in cases if trained_on else ():
        try:
            image = get_source_image(load_image({"image": case.image}))
        except UserError, OSError:
            continue  # the evaluation reports an unreadable case
        if trained_on & compute_fingerprints(case, image, settings.modality):
            return True
    return False
