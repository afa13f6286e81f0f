"""The records of the cases in an output directory, from which its tables are generated."""

import json
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import file_digest, sha256
from itertools import chain, count
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from bundles.utils.errors import InputError
from bundles.utils.files import exists, read_json, write_bytes, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_UNSEGMENTED_FILE = "unsegmented.json"
_ROW_KEYS = frozenset(("structure", "frame", "measure", "value", "unit", "flag", "note"))

type SidecarDigests = dict[str, dict[str, str]]  # format name -> file name suffix -> file digest


@dataclass(frozen=True)
class CaseRecord:
    """One bundle's result for one case. The attribute names are the keys of the stored JSON file.

    Attributes:
        case: the input's path below the input directory, without its suffix.
        stem: the common prefix of the case's files, relative to the output directory.
        bundle: the bundle's name. Empty for a result of a version before 0.3.0, which did not store it.
        structures: the names of the foreground classes.
        mask: the mask's path, relative to the output directory.
        mask_digest: the digest of that file when it was measured.
        image_digests: each of these identifies the image. Empty for a record that was rebuilt from a table.
        corrected: whether the user edited the mask.
        rows: the measurements.
        confidence: the estimated Dice of the case.
        caveats: the flag and note of each quality flag that applies to the whole case.
        extras: the digests of the sidecar files.
        format_version: the version of this format.
        model: the first 12 hex digits of the weights' checksum. Version 0.3.0 stored no field from here on.
        class_confidence: the estimated Dice of each structure. Empty without an estimate.
        class_caveats: the flag and note of each structure, or None. Empty without an estimate.
        label_values: the value of each class in the mask's file, or None for class indices.
        directory_digest: identifies the directory of the input, whose path could name a patient.
        shape: the shape of the input volume.
        affine: the 16 elements of its affine, in mm.
        content_digest: identifies the image and the class of each voxel, whichever weights produced them.
        input_signature: the result of `compute_input_signature` before the image was read.
    """

    case: str
    stem: str
    bundle: str
    structures: Sequence[str]
    mask: str
    mask_digest: str
    image_digests: Sequence[str] = ()
    corrected: bool = False
    rows: Sequence[dict[str, Any]] = ()
    confidence: float | None = None
    caveats: Sequence[tuple[str, str]] = ()
    extras: SidecarDigests = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    model: str = ""
    class_confidence: Sequence[float | None] = ()
    class_caveats: Sequence[tuple[str, str] | None] = ()
    label_values: Sequence[int] | None = None
    directory_digest: str = ""
    shape: Sequence[int] = ()
    affine: Sequence[float] = ()
    content_digest: str = ""
    input_signature: str = ""


@dataclass(frozen=True)
class UnsegmentedCase:
    """A case for which a bundle's last run wrote no mask.

    Attributes:
        case: the name of the case.
        bundle: the bundle's name.
        status: "refused" if the input was rejected, or "kept" if an external mask was preserved.
        note: the error message or the reason.
    """

    case: str
    bundle: str
    status: str
    note: str


_RECORD_ADAPTER = TypeAdapter(CaseRecord)
_UNSEGMENTED_ADAPTER = TypeAdapter(list[UnsegmentedCase])


class Manifest:
    """The case records of an output directory, each a JSON file in its subdirectory `.medseg`.

    A damaged file is treated as missing.

    Args:
        output_dir: the output directory.
    """

    def __init__(self, output_dir: Path) -> None:
        self.output_dir = output_dir
        self.directory = output_dir / ".medseg"
        # Other processes replace records, so each cached one is stored with the status of its file.
        self._cache: dict[str, tuple[tuple[int, ...], CaseRecord | None]] = {}

    def get_record(self, stem: str) -> CaseRecord | None:
        """Return the record of `stem`, or None if there is none or its mask was deleted."""
        record = self.get_last_record(stem)
        return record if record and self._has_mask(record) else None

    def get_last_record(self, stem: str) -> CaseRecord | None:
        """Return the record of `stem`, even if its mask was deleted."""
        return self._load_record(_get_record_name(stem) + ".json")

    def list_records(self) -> list[CaseRecord]:
        """Return the valid records whose masks exist, sorted by case."""
        records = [record for record in map(self._load_record, self._list_record_files()) if record]
        return sorted(filter(self._has_mask, records), key=lambda record: (record.case, record.stem))

    def is_mask_unchanged(self, record: CaseRecord) -> bool:
        """Return whether the mask's file is the one that `record` describes."""
        return compute_file_digest(self.output_dir / record.mask) == record.mask_digest

    def quarantine_damaged_files(self) -> int:
        """Rename each damaged record to `*.damaged`, and return their number. The caller must hold the lock."""
        damaged_names = [name for name in self._list_record_files() if self._load_record(name) is None]
        if self._read_unsegmented() is None:
            damaged_names.append(_UNSEGMENTED_FILE)
        for name in damaged_names:
            path = self.directory / name
            new_path = path.rename(find_unused_path(path.with_suffix(".damaged")))
            log.warning("The record %s is empty or damaged. It is kept as %s.", path, new_path.name)
        return len(damaged_names)

    def write_record(self, record: CaseRecord) -> None:
        """Store `record` atomically. The caller must hold the lock."""
        write_bytes(self.directory / f"{_get_record_name(record.stem)}.json", json.dumps(vars(record)).encode())

    def list_unsegmented(self) -> list[UnsegmentedCase]:
        """Return the cases of all bundles that have no mask from their last run."""
        return self._read_unsegmented() or []

    def update_unsegmented(self, bundle: str, cases: Collection[str], unsegmented: Sequence[UnsegmentedCase]) -> None:
        """Store `unsegmented` instead of what was stored for the `cases` that a run of `bundle` processed."""
        stored = self.list_unsegmented()
        updated = [item for item in stored if item.bundle != bundle or item.case not in cases] + list(unsegmented)
        if updated != stored:
            write_json(self.directory / _UNSEGMENTED_FILE, list(map(vars, updated)))

    def get_preview_path(self, stem: str) -> Path:
        """Return the path of the preview image."""
        return self.output_dir / f"{stem}_preview.png"

    def get_slice_stack_path(self, stem: str) -> Path:
        """Return the path of the script that provides the case's slices to the review page."""
        return self.directory / f"{_get_record_name(stem)}.js"

    def resolve_stem(self, case: str, bundle: str, structures: Sequence[str]) -> str:
        """Return the stem of a case's files: `case`, or `case` and `bundle` if another result uses that stem."""

        def is_same_result(record: CaseRecord | None) -> bool:
            if record is None or record.bundle not in (bundle, ""):
                return False
            return record.case == case and set(record.structures) == set(structures)

        qualified_stem = f"{case}_{bundle}"
        if is_same_result(self.get_record(qualified_stem)):
            return qualified_stem
        stems = chain([case, qualified_stem], (f"{qualified_stem}_{number}" for number in count(2)))
        return next(stem for stem in stems if (record := self.get_record(stem)) is None or is_same_result(record))

    def _list_record_files(self) -> list[str]:
        """Return the file names of the records."""
        names = os.listdir(self.directory) if exists(self.directory) else []
        return [name for name in names if name.startswith("case-") and name.endswith(".json")]

    def _load_record(self, file_name: str) -> CaseRecord | None:
        """Return a record from the cache, or read it if its file has changed."""
        try:
            file_status = read_file_status(os.path.join(self.directory, file_name))
        except FileNotFoundError, NotADirectoryError:
            return None
        cached_status, record = self._cache.get(file_name, (None, None))
        if cached_status != file_status:
            record = _read_record(self.directory / file_name)
            self._cache[file_name] = (file_status, record)
        return record

    def _read_unsegmented(self) -> list[UnsegmentedCase] | None:
        """Return the content of `unsegmented.json`, or None if it is damaged."""
        path = self.directory / _UNSEGMENTED_FILE
        try:
            return _UNSEGMENTED_ADAPTER.validate_python(read_json(path)) if exists(path) else []
        except ValueError:
            return None

    def _has_mask(self, record: CaseRecord) -> bool:
        return exists(self.output_dir / record.mask)


def generate_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, and then the same path with -2, -3 and so on appended to its stem."""
    return chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2)))


def find_unused_path(path: Path) -> Path:
    """Return the first of the numbered variants of `path` that does not exist."""
    return next(candidate for candidate in generate_numbered_paths(path) if not exists(candidate))


def compute_file_digest(path: Path) -> str:
    """Return the first 20 hex digits of a file's SHA-256."""
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()[:20]


def read_file_status(path: Path | str) -> tuple[int, ...]:
    """Return values of which at least one changes when a file is written or replaced, even with its earlier mtime."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _get_record_name(stem: str) -> str:
    """Return the name, without a suffix, of a case's files in `.medseg`."""
    return f"case-{sha256(os.fsencode(stem)).hexdigest()[:20]}"


def _read_record(path: Path) -> CaseRecord | None:
    """Read and validate a record. Return None if it is missing or damaged."""
    try:
        record = _RECORD_ADAPTER.validate_python(read_json(path))
    except FileNotFoundError, ValueError:
        return None
    if record.format_version > FORMAT_VERSION:
        raise InputError(
            path,
            f"has format version {record.format_version}, but this release reads {FORMAT_VERSION}. "
            "Upgrade it, or choose another `--output_dir`.",
        )
    return record if all(row.keys() >= _ROW_KEYS for row in record.rows) else None
