"""The wording of the manual, and its agreement with the code."""

import json
import re

import pytest

import shared_networks
from bundles import __version__
from bundles.cli import medseg
from bundles.config.catalog import BUNDLES_DIR
from bundles.models.metadata import ModelMetadata
from bundles.models.recipe import Augmentation, Preprocessing, Recipe
from tests.docs.pages import DOCS_DIR, PAGE_PATHS, read_code_blocks, read_prose

# Informal words for which the field has a term, and British spellings.
NONSTANDARD_WORDS = re.compile(
    r"\b(pictures?|folders?|pieces?|stray|refus\w+|(dis)?trust\w*|familiar|doubt\w*|verdicts?|flatter\w*|afresh|anew"
    r"|second look|passed over|stand-ins?|upright|grey|colours?|neighbour\w*|labelled|optimiser)\b",
    re.IGNORECASE,
)
PAST_VERSION = re.compile(r"\b(version 0\.\d|0\.[1-3]\.\d)\b", re.IGNORECASE)


def get_page_name(path):
    return path.relative_to(BUNDLES_DIR).as_posix()


@pytest.mark.parametrize("path", PAGE_PATHS, ids=get_page_name)
def test_page_uses_standard_terms(path):
    assert NONSTANDARD_WORDS.findall(read_prose(path)) == []


@pytest.mark.parametrize("path", PAGE_PATHS, ids=get_page_name)
def test_page_mentions_no_past_version(path):
    assert PAST_VERSION.findall(path.read_text("utf-8")) == []


@pytest.mark.parametrize("settings_class", [Recipe, Preprocessing, Augmentation, ModelMetadata])
def test_config_reference_names_every_key(settings_class):
    text = (DOCS_DIR / "configs.md").read_text("utf-8")
    assert [key for key in settings_class.model_fields if f"`{key}`" not in text] == []


@pytest.mark.parametrize("name", medseg.commands)
def test_command_reference_names_the_command_and_its_options(name):
    text = (DOCS_DIR / "commands.md").read_text("utf-8")
    flags = [flag for parameter in medseg.commands[name].params for flag in parameter.opts if flag.startswith("--")]
    assert [term for term in (f"medseg {name}", *flags) if f"`{term}" not in text] == []


def test_api_reference_names_every_network_export():
    text = (DOCS_DIR / "api.md").read_text("utf-8")
    assert set(re.findall(r"`shared_networks\.(\w+)`", text)) == set(shared_networks.__all__)


def test_customization_page_shows_the_overlay_files():
    shown = [json.loads(code) for language, code in read_code_blocks(DOCS_DIR / "changing.md") if language == "json"]
    stored = [json.loads(path.read_text("utf-8")) for path in (DOCS_DIR / "overlays").iterdir()]
    assert sorted(map(json.dumps, shown)) == sorted(map(json.dumps, stored))


@pytest.mark.parametrize(("file_name", "line"), [("CITATION.cff", "version: {}"), ("CHANGELOG.md", "## {}")])
def test_release_file_names_the_package_version(file_name, line):
    assert line.format(__version__) in (BUNDLES_DIR / file_name).read_text("utf-8").splitlines()
