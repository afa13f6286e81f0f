"""Helpers that write small dataset directories and datalists, and summarize their splits."""

import json
from pathlib import Path

from bundles import load_split


def create_placeholder_files(*relative_paths):
    """Create files below data/ for tests that depend only on file names."""
    for relative_path in relative_paths:
        path = Path("data", relative_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(relative_path)


def create_entry(name, **fields):
    """Return a datalist entry for NAME.png and NAME_mask.png."""
    return {"image": f"{name}.png", "label": f"{name}_mask.png", **fields}


def load_datalist_split(content, **options):
    """Write `content` to data/cases.json and return its split."""
    Path("data").mkdir(exist_ok=True)
    Path("data/cases.json").write_text(json.dumps(content))
    return load_split("data/cases.json", True, **options)


def get_names(cases):
    """Return the names of `cases`."""
    return [case.name for case in cases]


def get_groups(cases):
    """Return the distinct groups of `cases`."""
    return {case.group for case in cases}


def get_subset_names(split):
    """Return the case names of the training, validation and test subsets."""
    return [get_names(cases) for cases in (split.train, split.val, split.test)]


def get_subset_sizes(split):
    """Return the case counts of the training, validation and test subsets."""
    return [len(names) for names in get_subset_names(split)]
