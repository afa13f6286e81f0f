"""Parse the label tables of segmentation tools: NIfTI header extensions, ITK-SNAP and 3D Slicer."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree import ElementTree

import nibabel as nib

from bundles.io.image import NIFTI_SUFFIXES, get_stem, get_suffix
from bundles.io.labels.class_mapping import LabelMetadata
from bundles.io.labels.structure_names import is_default_name, normalize_structure_name
from bundles.utils.errors import InputError, wrap_read_errors
from bundles.utils.files import is_file

_TABLE_SUFFIXES = (".txt", ".ctbl", ".csv", ".label", ".labels", ".lbl", ".lut")
_SLICER_STEM_SUFFIX = "_ColorTable"
_MAX_TABLE_BYTES = 2**22
# Value, red, green, blue, opacity, visibility, mesh visibility and quoted name.
_ITK_SNAP_ROW = re.compile(r'(?P<value>\d+)(\s+\d+){3}\s+[\d.]+(\s+[01]){2}\s+"(?P<name>.*)"')
# Value, name, red, green, blue and alpha.
_SLICER_ROW = re.compile(r"(?P<value>\d+)\s+(?P<name>\S.*?)(\s+\d{1,3}){3}\s+(?P<alpha>\d{1,3})")

type TableEntry = tuple[int, str]  # label value and structure name


def read_attached_table(label_path: Path) -> LabelMetadata | None:
    """Read the label table of one label file, from a sidecar file with its stem or else its NIfTI header extension.

    Returns:
        The table, or None if there is none or it names no structure.

    Raises:
        InputError: if the table is malformed.
    """
    stem = get_stem(label_path)
    for stem_suffix in (_SLICER_STEM_SUFFIX, ""):
        for suffix in _TABLE_SUFFIXES:
            sidecar_path = label_path.parent / f"{stem}{stem_suffix}{suffix}"
            if is_file(sidecar_path) and (table := _read_table_file(sidecar_path)):
                return table
    if get_suffix(label_path) in NIFTI_SUFFIXES and is_file(label_path):
        return _read_header_table(label_path)
    return None


def find_directory_table(directory: Path) -> LabelMetadata | None:
    """Return the ITK-SNAP label description or 3D Slicer color table in `directory`, recognized by its content.

    Sidecar tables that differ from each other apply only to the label files with their stems.

    Returns:
        The table, or None if there is none.

    Raises:
        InputError: if several tables differ and are not sidecar files.
    """
    try:
        paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except OSError:  # a missing or unreadable label is reported when its case is loaded
        return None
    tables = [table for path in paths if _is_table_name(path) and (table := _read_table_file(path))]
    if len({table.names for table in tables}) > 1:
        label_stems = {get_stem(path) for path in paths if get_suffix(path)}
        tables = [table for table in tables if table.path.stem.removesuffix(_SLICER_STEM_SUFFIX) not in label_stems]
    for table in tables[1:]:
        if table.names != tables[0].names:
            raise InputError(
                tables[0].path,
                f"and {table.path.name} are different label tables, expected one table for the directory. Remove one, "
                f"or name each after its label file, as in NAME{_SLICER_STEM_SUFFIX}.ctbl.",
            )
    return tables[0] if tables else None


def _is_table_name(path: Path) -> bool:
    """Return whether the file name of `path` is plausible for a label table."""
    if path.suffix:
        return path.suffix.lower() in _TABLE_SUFFIXES
    return bool(re.search("label|color", path.name, re.IGNORECASE))


def _read_table_file(path: Path) -> LabelMetadata | None:
    """Parse an ITK-SNAP or 3D Slicer table, or return None for a file with any other content."""
    if not is_file(path) or path.stat().st_size > _MAX_TABLE_BYTES:
        return None
    with wrap_read_errors(path, "a label table"):
        lines = [line.strip() for line in _decode_text(path.read_bytes()).splitlines()]
        rows = [line for line in lines if line and not line.startswith("#")]
        if not rows:
            return None
        comments = " ".join(line for line in lines if line.startswith("#")).lower()
        if "itk-snap label description" in comments or _ITK_SNAP_ROW.fullmatch(rows[0]):
            return _build_table(path, _parse_rows(path, rows, _ITK_SNAP_ROW))
        if rows[0].replace('"', "").startswith("LabelValue,"):
            entries = [(int(row["LabelValue"]), row.get("Name") or "") for row in csv.DictReader(rows)]
            return _build_table(path, entries)
        if path.suffix.lower() == ".ctbl" or "color table file" in comments or all(map(_is_slicer_row, rows)):
            return _build_table(path, _parse_rows(path, rows, _SLICER_ROW))
    return None


def _decode_text(content: bytes) -> str:
    """Decode UTF-16 with a byte order mark, UTF-8, or else Latin-1."""
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("latin-1")


def _is_slicer_row(row: str) -> bool:
    """Return whether `row` is an entry of a 3D Slicer color table."""
    # A list of bounding boxes has the same columns, but its last one is not an alpha of 0 or 255.
    match = _SLICER_ROW.fullmatch(row)
    return match is not None and match["alpha"] in ("0", "255") and any(map(str.isalpha, match["name"]))


def _parse_rows(path: Path, rows: Sequence[str], pattern: re.Pattern[str]) -> list[TableEntry]:
    """Parse `rows` with the groups `value` and `name` of `pattern`, or raise `InputError`."""
    entries = []
    for row in rows:
        match = pattern.fullmatch(row)
        if match is None:
            raise InputError(path, f"has the row {row!r:.80}, expected a value, a color and a name. Export it again.")
        entries.append((int(match["value"]), match["name"]))
    return entries


def _read_header_table(path: Path) -> LabelMetadata | None:
    """Read the Caret XML that TotalSegmentator and Connectome Workbench write. The voxels are not decompressed."""
    with wrap_read_errors(path, "NIfTI"), nib.openers.ImageOpener(str(path)) as file:
        is_nifti2 = nib.Nifti2Header.may_contain_header(file.read(nib.Nifti2Header.sizeof_hdr))
        file.seek(0)
        header_class = nib.Nifti2Header if is_nifti2 else nib.Nifti1Header
        try:
            extensions = header_class.from_fileobj(file, check=False).extensions
        except nib.spatialimages.HeaderDataError, ValueError:  # the voxels may still be valid
            return None
    for extension in extensions:
        if b"<LabelTable" in extension.content:
            with wrap_read_errors(path, "NIfTI with a label table in its header extension"):
                labels = ElementTree.fromstring(extension.content.strip(b"\0 \r\n")).iterfind(".//LabelTable/Label")
                entries = [(int(label.get("Key") or label.attrib["Index"]), label.text or "") for label in labels]
            return _build_table(path, entries)
    return None


def _build_table(path: Path, entries: Iterable[TableEntry]) -> LabelMetadata | None:
    """Build a table without the value 0 and default names such as `Label 4`, or return None if it would be empty."""
    names: dict[int, str] = {}
    for value, name in entries:
        if value <= 0 or is_default_name(name):
            continue
        if names.setdefault(value, name.strip()) != name.strip():
            raise InputError(path, f"gives the value {value} to both {names[value]!r} and {name!r}. Keep one.")
    if all(normalize_structure_name(name) == "background" for name in names.values()):
        return None
    return LabelMetadata(path, tuple((str(value), names[value]) for value in sorted(names)), is_label_table=True)
