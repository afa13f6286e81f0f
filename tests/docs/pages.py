"""The pages of the manual, and their code blocks."""

import re

from bundles.config.catalog import BUNDLES_DIR

DOCS_DIR = BUNDLES_DIR / "docs"
# Every page except the changelog.
PAGE_PATHS = [
    BUNDLES_DIR / "README.md",
    BUNDLES_DIR / "CONTRIBUTING.md",
    *sorted(DOCS_DIR.glob("*.md")),
    *sorted(BUNDLES_DIR.glob("*/docs/README.md")),
]
_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read_code_blocks(path):
    """Return the language and the text of each fenced code block of a page."""
    return _CODE_BLOCK.findall(path.read_text("utf-8"))


def read_prose(path):
    """Return the text of a page without its code blocks and inline code."""
    return re.sub(r"`[^`]*`", "", _CODE_BLOCK.sub("", path.read_text("utf-8")))
