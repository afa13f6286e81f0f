"""Deriving the classes of a dataset from the encodings in all of its labels."""

from collections.abc import Sequence
from pathlib import Path

from bundles.apps.label_analysis import CaseEncodings, LabelEncoding
from bundles.apps.unnamed_classes import infer_unnamed_classes
from bundles.io.labels import IGNORE_INDEX, ClassMapping
from bundles.io.labels.class_mapping import LabelMetadata
from bundles.io.labels.label_map import MIN_GRAY_VALUE, create_label_value_error
from bundles.io.labels.raster import VOID_COLOR, format_color_key
from bundles.io.labels.structure_names import normalize_structure_name, strip_trailing_number
from bundles.utils.errors import InputError, UserError

_RESERVED_NAMES = {"background": 0, "ignore": IGNORE_INDEX}


def find_classes(
    cases: Sequence[CaseEncodings], label_metadata: Sequence[LabelMetadata], dataset_dir: Path, is_2d: bool
) -> tuple[ClassMapping, dict[LabelEncoding, int]]:
    """Derive the classes from the label metadata, or else from segment and file names, or else from the values.

    Args:
        cases: the encodings of each case.
        label_metadata: the distinct label metadata of the cases.
        dataset_dir: the dataset's directory, for error messages.
        is_2d: whether the cases are 2D images rather than volumes.

    Returns:
        The class mapping of a new bundle, and the class index of each encoding.

    Raises:
        InputError: if there is no foreground class or there are too many, or an encoding matches no class.
    """
    encodings = list(dict.fromkeys(encoding for case in cases for encoding in case.samples))
    use_file_names = any(case.has_file_per_structure for case in cases)
    named_encodings = [
        encoding for encoding in encodings if encoding.name and (use_file_names or not encoding.is_named_by_file)
    ]
    label_keys: dict[str, int] = {}
    if label_metadata:
        class_names, label_keys = _merge_declared_classes(label_metadata)
    elif named_encodings:
        class_names = _collect_structure_names(named_encodings)
    else:
        class_names, label_keys = infer_unnamed_classes(cases, encodings, is_2d)
    if len(class_names) < 2:
        raise InputError(dataset_dir, "has only empty labels, expected at least one foreground class.")
    if len(class_names) > IGNORE_INDEX:
        raise InputError(dataset_dir, f"has {len(class_names) - 1} classes, expected at most {IGNORE_INDEX - 1}.")

    is_identity = all(key == str(index) and index != IGNORE_INDEX for key, index in label_keys.items())
    if is_identity or (is_2d and label_keys == {"255": 1}):
        label_keys = {}
    if label_metadata or named_encodings:
        # With these keys, the dataset's names still match after the bundle's classes have been renamed.
        indices_by_name = {normalize_structure_name(name): index for index, name in enumerate(class_names) if index}
        label_keys |= {name: index for name, index in indices_by_name.items() if name[:1].isalpha()}
    mapping = ClassMapping(class_names, label_keys)

    class_indices: dict[LabelEncoding, int] = {}
    for case in cases:
        for encoding in case.samples:
            if encoding not in class_indices:
                find_index = _find_index_by_name if encoding in named_encodings else _find_index_by_key
                class_indices[encoding] = find_index(encoding, mapping, case.path)
    return mapping, class_indices


def rename_classes(mapping: ClassMapping, class_names: Sequence[str]) -> tuple[str, ...]:
    """Return the classes of `mapping`, including the background, with the names of `--class_names`.

    Args:
        mapping: the classes that were derived from the dataset.
        class_names: a name for each foreground class, optionally preceded by "background".

    Raises:
        UserError: if the number of names is wrong, or a name is empty, repeated, reserved or another class's.
    """
    names = list(class_names)
    if names and normalize_structure_name(names[0]) == "background":
        names.pop(0)
    dataset_names = mapping.classes[1:]
    if len(names) != len(dataset_names):
        raise UserError(
            f"`--class_names` has {len(names)} names, expected {len(dataset_names)}: one for each class in the labels "
            f"({', '.join(dataset_names)}), in that order."
        )
    used_keys = {"", *_RESERVED_NAMES}
    for class_index, name in enumerate(names, start=1):
        key = normalize_structure_name(name)
        if key in used_keys:
            raise UserError(
                f"`--class_names` has {name!r}. Expected distinct, non-empty names other than background and ignore."
            )
        used_keys.add(key)
        if mapping.find_class(name) not in (None, class_index):
            raise UserError(
                f"`--class_names` gives the name {name!r} to the class {dataset_names[class_index - 1]!r}, but the "
                f"dataset uses it for another class. List the names in this order: {', '.join(dataset_names)}."
            )
    return ("background", *names)


def _merge_declared_classes(label_metadata: Sequence[LabelMetadata]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return all declared class names, and the label keys of the first metadata, since subsets may differ in them."""
    class_names = ["background"]
    label_keys = {}
    for metadata in label_metadata:
        names_by_key = dict(metadata.names)
        if len(set(names_by_key.values())) < len(names_by_key):
            raise InputError(metadata.path, "gives several classes the same name, expected distinct names.")
        declares_background = "background" in map(normalize_structure_name, names_by_key.values())
        for key, name in names_by_key.items():
            class_index = _RESERVED_NAMES.get(normalize_structure_name(name))
            if class_index is None and key == "0" and not declares_background:
                class_index = 0
            if class_index is None:
                if name not in class_names:
                    class_names.append(name)
                class_index = class_names.index(name)
            if metadata is label_metadata[0] and (key, class_index) != ("0", 0):
                label_keys[key] = class_index
    return tuple(class_names), label_keys


def _collect_structure_names(encodings: Sequence[LabelEncoding]) -> tuple[str, ...]:
    """Return the class names. "lesion" and "lesion 2" are one class, but "rib 1" and "rib 2" are two."""
    keys = {normalize_structure_name(encoding.name) for encoding in encodings}
    names_by_key: dict[str, str] = {}
    for encoding in encodings:
        key = normalize_structure_name(encoding.name)
        base_key = normalize_structure_name(strip_trailing_number(encoding.name))
        is_numbered_instance = key != base_key and base_key in keys
        if key not in _RESERVED_NAMES and not is_numbered_instance:
            names_by_key.setdefault(key, encoding.name)
    return ("background", *names_by_key.values())


def _find_index_by_name(encoding: LabelEncoding, mapping: ClassMapping, path: Path) -> int:
    """Return the class index for the name of `encoding`, which occurs in the file `path`."""
    class_index = mapping.find_class(encoding.name)
    if class_index is not None:
        return class_index
    if mapping.is_binary:
        return 1
    raise mapping.create_unknown_class_error(path, [encoding.name])


def _find_index_by_key(encoding: LabelEncoding, mapping: ClassMapping, path: Path) -> int:
    """Return the class index for the value, color or palette index of `encoding`, which occurs in the file `path`."""
    keys = (encoding.label_key, str(encoding.palette_index))
    for key in keys:
        if key in mapping.lookup_table:
            return mapping.lookup_table[key]
        if key.isdigit() and int(key) < len(mapping.classes) and not mapping.has_remapped_indices:
            return int(key)
    if encoding.label_key == format_color_key(*VOID_COLOR) or (not mapping.is_binary and str(IGNORE_INDEX) in keys):
        return IGNORE_INDEX
    is_class_number = encoding.label_key.isdigit() and int(encoding.label_key) < MIN_GRAY_VALUE
    if mapping.is_binary and not is_class_number:
        return 1
    raise create_label_value_error(path, [encoding.label_key], f"only those of {', '.join(mapping.classes[1:])}")
