"""Normalize structure names, so that different spellings of one structure compare equal."""

import re
import unicodedata
from pathlib import Path

from bundles.io.image import get_stem
from bundles.io.naming import CHANNEL_SUFFIX, LABEL_SUFFIX

_LATERALITY_BY_TOKEN = {
    **dict.fromkeys(("left", "l", "lt", "sinister", "links", "gauche", "izquierdo"), "left"),
    **dict.fromkeys(("right", "r", "rt", "dexter", "rechts", "droit", "droite", "derecho"), "right"),
}
# Each canonical name, and a pattern for its normalized synonyms.
_SYNONYM_PATTERNS = {
    "background": "bg|clearlabel",
    "ignore": "ignored|ignorelabel|void",
    "left ventricle": "lv(c|cavity|bloodpool)?|left (heartventricle|ventriclecavity|ventricularcavity)",
    "right ventricle": "rv(c|cavity|bloodpool)?|right (heartventricle|ventriclecavity|ventricularcavity)",
    "myocardium": "myo|mlv|lvm|lvmyo(cardium)?|heartmyocardium|left (ventricle|ventricular)myocardium",
}
_DEFAULT_NAME = re.compile(
    "(segment|segmentation|seg|label|labelmap|mask|gt|class|roi|manual|rater|observer|reader|expert|annotator)*"
)


def tokenize_name(name: str) -> list[str]:
    """Split `name` into lowercase words and numbers at separators, digits and camel-case boundaries."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"\d+|[^\W\d_]+", spaced_name.casefold())


def normalize_structure_name(name: str) -> str:
    """Return the canonical form of `name`, such as `left kidney` for `Left kidney`, `kidney_left` and `Kidney_L`."""
    tokens = tokenize_name(name)
    word_count = sum(not token.isdigit() for token in tokens)
    lateralities = []
    if word_count > 1:  # the L of the vertebra L1 is not a laterality
        lateralities = [_LATERALITY_BY_TOKEN[token] for token in tokens if token in _LATERALITY_BY_TOKEN]
        tokens = [token for token in tokens if token not in _LATERALITY_BY_TOKEN]
    normalized_name = " ".join([*lateralities, "".join(tokens)])
    for canonical_name, pattern in _SYNONYM_PATTERNS.items():
        if re.fullmatch(pattern, normalized_name):
            return canonical_name
    return normalized_name or name


def strip_trailing_number(name: str) -> str:
    """Remove an instance number from the end of `name`, as in `lesion 2`."""
    return re.sub(r"[\W_]*\d+\W*$", "", name)


def has_laterality(name: str) -> bool:
    """Return whether `name` denotes a left or a right structure."""
    return normalize_structure_name(name).startswith(("left", "right")) or "左" in name or "右" in name


def is_default_name(name: str) -> bool:
    """Return whether `name` identifies no structure, like the `Segment_1` that a tool assigns to a new segment."""
    words = [token for token in tokenize_name(name) if not token.isdigit()]
    return bool(_DEFAULT_NAME.fullmatch("".join(words)))


def extract_structure_name(label_path: Path, image_path: Path) -> str:
    """Return the structure name in the name of a label file, or "" if it has none.

    Args:
        label_path: label file, such as `case1_liver_mask.nii.gz` or `liver.nii.gz`.
        image_path: its image, such as `case1_0000.nii.gz`. The case name is removed from the label's name.
    """
    name = LABEL_SUFFIX.sub("", get_stem(label_path))
    case_names = [get_stem(image_path)]
    channel_match = CHANNEL_SUFFIX.fullmatch(case_names[0])
    if channel_match and int(channel_match[2]) == 0:  # a case is named by its first channel, so 0012 is a case number
        case_names.append(channel_match[1])
    for case_name in case_names:
        if name == case_name or re.match(rf"{re.escape(case_name)}[\W_]", name):
            name = name[len(case_name) + 1 :]
            break
    return "" if is_default_name(name) else name
