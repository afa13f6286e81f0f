"""Resolving the BUNDLE argument of a command, and running that bundle's configs."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bundles.config import catalog
from bundles.config.migration.configs import upgrade_bundle
from bundles.utils.errors import UserError
from bundles.utils.files import exists


def resolve_bundle(bundle: str) -> Path:
    """Return the directory of `bundle`, a name or a path, after upgrading its configs if they are outdated."""
    bundle_root = catalog.find_bundle(bundle)
    if message := upgrade_bundle(bundle_root):
        print(message, file=sys.stderr)
    return bundle_root


def resolve_bundles(bundles: Sequence[str]) -> list[Path]:
    """Return the directory of each of `bundles`, or of each shipped bundle if `bundles` is empty."""
    return [resolve_bundle(bundle) for bundle in bundles or catalog.BUNDLE_NAMES]


def resolve_writable_bundle(bundle: str) -> Path:
    """Return the directory of `bundle`. A bundle of the installed package is copied to the working directory.

    Raises:
        UserError: if the path of that copy exists.
    """
    bundle_root = resolve_bundle(bundle)
    if not catalog.is_installed(bundle_root):
        return bundle_root
    name = bundle_root.name
    if exists(Path(name)):
        raise UserError(f"Cannot copy the installed bundle to ./{name}, which exists. Use that bundle, or move it.")
    print(f"Working on a copy in ./{name}. In this directory, the name {name} now refers to the copy.")
    return catalog.copy_bundle(bundle_root, Path(name).absolute())


def run_config(bundle_root: Path, run_id: str, **overrides: Any) -> None:
    """Call `bundles.config.runner.run_bundle`, which is imported only now because it imports torch."""
    from bundles.config.runner import run_bundle

    run_bundle(bundle_root, run_id, **overrides)
