"""Writing archives for `monai.bundle download`, and repositories for Hugging Face."""

import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from bundles.config.catalog import BUNDLE_NAMES, BUNDLES_DIR, list_bundle_files, read_bundle_metadata
from bundles.models.store import load_model
from bundles.utils.errors import InputError, UserError, wrap_read_errors
from bundles.utils.files import exists, read_json, write_bytes, write_json, write_text

_METADATA_PATH = "configs/metadata.json"
_WEIGHTS_REFERENCE = re.compile(r"[Ww]eights `?([0-9a-f]{12})\b")
_ZIP_UNIX_SYSTEM = 3
_ZIP_FILE_ATTRIBUTES = 0o100644 << 16
_CARD_FRONT_MATTER = """---
library_name: monai
pipeline_tag: image-segmentation
license: other
license_name: terms-of-the-training-data
license_link: docs/data_license.txt
---

"""


def pack_bundles(
    bundle_roots: Sequence[Path], output_dir: Path, url: str | None = None, huggingface: bool = False
) -> list[Path]:
    """Write `NAME_vX.Y.Z.zip` for each bundle, their checksums, and the index from which MONAI reads the versions.

    Existing archives and their index entries are preserved.

    Args:
        bundle_roots: the directories of the bundles.
        output_dir: the directory for the files.
        url: the base URL at which the archives will be served, for the index.
        huggingface: also write one repository for each bundle, under `huggingface/`.

    Returns:
        The paths of the archives.

    Raises:
        UserError: if a name is invalid or repeated, or a version already stands for other content.
    """
    names = [bundle_root.name for bundle_root in bundle_roots]
    for bundle_root in bundle_roots:
        if names.count(bundle_root.name) > 1:
            raise UserError(f"Two bundles have the same name, {bundle_root.name}. Rename one, or pack them separately.")
        if "_v" in bundle_root.name:
            raise InputError(bundle_root, "has '_v' in its name, MONAI's version separator. Rename the directory.")
        _check_documented_weights(bundle_root)
    index_path = output_dir / "model_info.json"
    with wrap_read_errors(index_path, "an index of archives"):
        index = dict(read_json(index_path)) if exists(index_path) else {}
    paths = {root: output_dir / f"{root.name}_v{read_bundle_metadata(root)['version']}.zip" for root in bundle_roots}
    contents = {root: _create_archive(root) for root in bundle_roots}
    for bundle_root, path in paths.items():
        if exists(path) and path.read_bytes() != contents[bundle_root]:
            raise InputError(path, f"exists with other content. Raise the version in {bundle_root / _METADATA_PATH}.")

    for bundle_root, path in paths.items():
        write_bytes(path, contents[bundle_root])
        previous_source = index.get(path.stem, {}).get("source", path.name)
        index[path.stem] = {
            "checksum": sha256(contents[bundle_root]).hexdigest(),
            "hash_type": "sha256",
            "source": f"{url.rstrip('/')}/{path.name}" if url else previous_source,
        }
        if huggingface:
            _write_repository(bundle_root, output_dir / "huggingface" / bundle_root.name)
    write_json(index_path, index)
    checksum_lines = [f"{entry['checksum']}  {name}.zip\n" for name, entry in index.items()]
    write_text(output_dir / "SHA256SUMS", "".join(checksum_lines))
    return list(paths.values())


def _check_documented_weights(bundle_root: Path) -> None:
    """Raise `InputError` if the model card or the version's changelog entry gives the checksum of other weights."""
    checksum = load_model(bundle_root / "models").metadata.sha256[:12]
    metadata = read_bundle_metadata(bundle_root)
    card_path = bundle_root / "docs" / "README.md"
    card = card_path.read_text("utf-8", "replace") if exists(card_path) else ""
    for text in (_get_changelog_entry(metadata), card):
        documented_checksums = _WEIGHTS_REFERENCE.findall(text)
        if documented_checksums and checksum not in documented_checksums:
            raise InputError(
                bundle_root,
                f"has the weights {checksum}, but its version {metadata['version']} or its card describes the weights "
                f"{documented_checksums[0]}. Give it a new version in {_METADATA_PATH}, and put the new scores and "
                "checksum into docs/README.md.",
            )


def _get_changelog_entry(metadata: Mapping[str, Any]) -> str:
    """Return the changelog entry of the bundle's version.

    In a copy of a shipped bundle from before 0.3.0, the entry lacks the checksum, so the shipped entry is returned.
    """
    version = metadata["version"]
    entry = metadata.get("changelog", {}).get(version, "")
    if metadata.get("name") not in BUNDLE_NAMES:
        return entry
    shipped_entry = read_bundle_metadata(BUNDLES_DIR / metadata["name"])["changelog"].get(version, "")
    return shipped_entry if shipped_entry.startswith(entry) else entry


def _create_archive(bundle_root: Path) -> bytes:
    """Return a reproducible ZIP archive, without timestamps, owners or compression."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for relative_path, source_path in list_bundle_files(bundle_root).items():
            entry = zipfile.ZipInfo(f"{bundle_root.name}/{relative_path.as_posix()}")
            entry.create_system = _ZIP_UNIX_SYSTEM
            entry.external_attr = _ZIP_FILE_ATTRIBUTES
            archive.writestr(entry, source_path.read_bytes())
    return buffer.getvalue()


def _write_repository(bundle_root: Path, repository_dir: Path) -> None:
    """Write the bundle's files, with the model card and Git LFS settings that Hugging Face expects."""
    for relative_path, source_path in list_bundle_files(bundle_root).items():
        write_bytes(repository_dir / relative_path, source_path.read_bytes())
    card = (bundle_root / "docs" / "README.md").read_bytes()
    write_bytes(repository_dir / "README.md", _CARD_FRONT_MATTER.encode() + card)
    write_text(repository_dir / ".gitattributes", "*.pt filter=lfs diff=lfs merge=lfs -text\n")
