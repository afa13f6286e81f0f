"""Sphinx configuration. The source directory is the repository root, so that relative links also work on a git host.

Build the site with `make docs`.
"""

import posixpath
import re
import sys
from pathlib import Path

from sphinx.application import Sphinx

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(REPOSITORY_ROOT))

from bundles import __version__  # noqa: E402

project = "medseg-bundles"
author = "The medseg-bundles maintainers"
release = __version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "*/docs/README.md"]
exclude_patterns = [".*", "build", "tests"]
autodoc_inherit_docstrings = False
myst_heading_anchors = 4
default_role = "literal"
autodoc_member_order = "bysource"
napoleon_use_ivar = True

html_theme = "furo"
html_show_copyright = False
html_copy_source = False

_INDEX_ENTRY = re.compile(r"- \[(?P<title>.+)\]\((?P<path>.+)\.md\)")
_API_ENTRY = re.compile(r"^\| `(?P<name>(?:bundles|shared_networks)\.[\w.]+)` \|", re.MULTILINE)


def convert_lists_to_toctrees(markdown: str) -> str:
    """Return the index page with each section's list of links as a toctree, which also builds the sidebar."""
    introduction, *sections = markdown.split("\n## ")
    blocks = [introduction, "```{toctree}\n:hidden:\n\nOverview </README>\n```"]
    for section in sections:
        caption = section.splitlines()[0]
        entries = [
            f"{entry['title']} </{posixpath.normpath(f'docs/{entry["path"]}')}>"
            for entry in _INDEX_ENTRY.finditer(section)
        ]
        blocks.append("\n".join(["```{toctree}", f":caption: {caption}", ":maxdepth: 1", "", *entries, "```"]))
    return "\n\n".join(blocks)


def append_docstrings(markdown: str) -> str:
    """Return the API page with the docstring of each name in its tables after the table's section."""
    sections = []
    for section in markdown.split("\n## "):
        directives = [format_autodoc_directive(entry["name"]) for entry in _API_ENTRY.finditer(section)]
        sections.append("\n\n".join([section, *directives]))
    return "\n\n## ".join(sections)


def format_autodoc_directive(name: str) -> str:
    """Return the autodoc directive for the class or function with the dotted `name`."""
    is_class = name.rpartition(".")[2][0].isupper()
    if is_class:
        return f"```{{eval-rst}}\n.. autoclass:: {name}\n   :members:\n   :special-members: __call__\n```"
    return f"```{{eval-rst}}\n.. autofunction:: {name}\n```"


def expand_page(app: Sphinx, docname: str, source: list[str]) -> None:
    """Add the Sphinx directives, which a git host would display as code, to the page in `source[0]`."""
    if docname == "docs/index":
        source[0] = convert_lists_to_toctrees(source[0])
    elif docname == "docs/api":
        source[0] = append_docstrings(source[0])


def write_redirect_page(app: Sphinx, exception: Exception | None) -> None:
    """Write an `index.html` at the root of the site that redirects to the index page."""
    if exception is None:
        redirect = '<!doctype html><meta http-equiv="refresh" content="0; url=docs/index.html">\n'
        (Path(app.outdir) / "index.html").write_text(redirect, "utf-8")


def setup(app: Sphinx) -> None:
    """Register the event handlers. Sphinx calls this function."""
    app.connect("source-read", expand_page)
    app.connect("build-finished", write_redirect_page)
