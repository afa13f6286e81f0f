"""Map the values, colors and structure names of label files to the class indices of a bundle."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from bundles.io.labels.label_map import IGNORE_INDEX, MAX_LISTED_LABELS
from bundles.io.labels.structure_names import is_default_name, normalize_structure_name, strip_trailing_number
from bundles.utils.errors import InputError

logger = logging.getLogger(__name__)

_VALUE_OR_COLOR_KEY = re.compile(r"\d+(,\d+,\d+)?")


@dataclass(frozen=True)
class LabelMetadata:
    """The structure names that a dataset or a label file declares.

    Attributes:
        path: file that declares them.
        names: pairs of a label key, which is a value ("100") or a color ("200,30,30"), and its structure name.
        is_label_table: whether a segmentation tool wrote the file. It may then list structures that no label contains.
    """

    path: Path
    names: tuple[tuple[str, str], ...]
    is_label_table: bool = False


@dataclass(frozen=True)
class ClassMapping:
    """The classes of a bundle and their encoding in label files.

    Attributes:
        classes: class names, starting with the background.
        label_keys: class index of each value ("100"), color ("200,30,30") or name that `medseg new` recorded.
        label_metadata: metadata of the current dataset. It overrides the values and colors in `label_keys`.
    """

    classes: tuple[str, ...]
    label_keys: Mapping[str, int] = field(default_factory=dict)
    label_metadata: LabelMetadata | None = None

    @classmethod
    def from_class_count(cls, class_count: int) -> ClassMapping:
        """Create a mapping with default names for `class_count` classes, including the background."""
        return cls(("background", *(f"class {class_index}" for class_index in range(1, class_count))))

    @property
    def is_binary(self) -> bool:
        """Whether there is exactly one foreground class."""
        return len(self.classes) == 2

    @property
    def has_default_names(self) -> bool:
        """Whether the classes are identified only by their indices."""
        return not self.label_keys and all(map(is_default_name, self.classes[1:]))

    @cached_property
    def lookup_table(self) -> dict[str, int]:
        """The class index of each value and color key. It is empty if the label files store class indices."""
        table = self._match_label_metadata()
        if not table:
            table = {key: index for key, index in self.label_keys.items() if _VALUE_OR_COLOR_KEY.fullmatch(key)}
        is_identity = all(key == str(index) and index != IGNORE_INDEX for key, index in table.items())
        return {} if is_identity else {"0": 0} | table

    @property
    def has_remapped_indices(self) -> bool:
        """Whether a label value in the range of the class indices maps to a different class index."""
        return any(self.lookup_table.get(str(index), index) != index for index in range(len(self.classes)))

    @cached_property
    def unmatched_names(self) -> dict[str, str]:
        """The names in a label table that match no class, by label key. A label must not contain these keys."""
        table = self._match_label_metadata()
        if not self.label_metadata or not table:
            return {}
        return {key: name for key, name in self.label_metadata.names if key not in table}

    def find_class(self, name: str) -> int | None:
        """Return the class index for a structure name, or None if no class matches.

        Case, separators, synonyms and a trailing number are ignored. `ignore` matches `IGNORE_INDEX`.
        """
        if name in self.classes:
            return self.classes.index(name)
        for candidate in (name, strip_trailing_number(name)):
            class_index = self._indices_by_normalized_name.get(normalize_structure_name(candidate))
            if class_index is not None:
                return class_index
        return None

    def is_covered_by(self, names: Collection[str]) -> bool:
        """Return whether `names` match every foreground class. The other names then cannot be synonyms of a class."""
        return set(map(self.find_class, names)) >= set(range(1, len(self.classes)))

    def create_unknown_class_error(self, path: Path, names: Collection[str]) -> InputError:
        """Return the error for the file `path`, whose structure `names` match no class."""
        return InputError(
            path,
            f"names {', '.join(map(repr, names))}, but the bundle's classes are {', '.join(self.classes[1:])}. Use "
            "these names, rename any other structure to `background`, or create a bundle for this dataset with "
            "`medseg new`.",
        )

    @cached_property
    def _indices_by_normalized_name(self) -> dict[str, int]:
        """The class index of each normalized name. Class names override the names in `label_keys`."""
        indices = {"background": 0, "ignore": IGNORE_INDEX}
        for key, class_index in self.label_keys.items():
            if not _VALUE_OR_COLOR_KEY.fullmatch(key):
                indices[normalize_structure_name(key)] = class_index
        for class_index, name in enumerate(self.classes):
            indices[normalize_structure_name(name)] = class_index
        return indices

    def _match_label_metadata(self) -> dict[str, int]:
        """Return the class index of each key in `label_metadata`, or an empty table if names cannot be compared."""
        if not self.label_metadata:
            return {}
        names = dict(self.label_metadata.names)
        indices = {key: self.find_class(name) for key, name in names.items()}
        if indices.get("0") is None:
            indices["0"] = 0
        unmatched_names = {key: names[key] for key, index in indices.items() if index is None}
        if self.is_covered_by(names.values()):
            warn_unmapped_names(tuple(unmatched_names.values()))
            indices |= dict.fromkeys(unmatched_names, 0)
        elif self.is_binary and len(unmatched_names) == 1:
            indices |= dict.fromkeys(unmatched_names, 1)
        elif unmatched_names and self.label_metadata.is_label_table:
            # Otherwise an unmatched name is an error only when a label contains its value.
            if all(map(is_default_name, self.classes[1:])):
                return {}
        elif unmatched_names:
            foreground_names = [names[key] for key, index in indices.items() if index not in (0, IGNORE_INDEX)]
            if self.has_default_names or all(map(is_default_name, foreground_names)):
                return {}
            raise self.create_unknown_class_error(self.label_metadata.path, unmatched_names.values())
        return {key: index for key, index in indices.items() if index is not None}


@cache
def warn_unmapped_names(names: tuple[str, ...]) -> None:
    """Log that the structures `names` are treated as background. The cache prevents a warning for every case."""
    if not names:
        return
    listed_names = ", ".join(names[:MAX_LISTED_LABELS])
    if len(names) > MAX_LISTED_LABELS:
        listed_names += f" and {len(names) - MAX_LISTED_LABELS} more"
    logger.warning("Structures that match no class of this bundle are treated as background: %s.", listed_names)
