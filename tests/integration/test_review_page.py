"""The review page in a headless Chromium, opened from disk and without a network."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bundles.io.writers.colors import get_class_color
from bundles.quality.assessment import QualityAssessment
from tests.utils.output_directories import (
    HEART_AFFINE,
    erase_half_of_mask,
    read_cases,
    read_table,
    run_segment,
    save_2d_inputs,
)
from tests.utils.phantoms import create_2d_phantom, create_ct_phantom, create_heart_label, save_image

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

BROWSER_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP_NAME = "<b>c #1 & 100%"

pytestmark = pytest.mark.skipif(BROWSER_PATH is None, reason="Chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER_PATH)


@pytest.fixture
def page(browser):
    """A page with empty storage. A script error fails the test."""
    errors = []
    with browser.new_context(offline=True) as context:
        context.on("weberror", lambda event: errors.append(event.error))
        yield context.new_page()
    assert errors == []


@pytest.fixture
def lesion_page(page, tiny_bundles):
    save_2d_inputs("a", "b", "c")
    run_segment(tiny_bundles["busi"])
    return open_review(page)


def open_review(page):
    page.goto(Path("out/review.html").absolute().as_uri())
    return page


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def write_comment(page, text):
    page.keyboard.press("c")
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def save_review_file(page):
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(Path("out", download.value.suggested_filename))


def read_canvas_color(page, row_fraction, column_fraction):
    page.wait_for_selector("#slice[aria-busy=false]")
    script = """(canvas, [y, x]) =>
        [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data.slice(0, 3)]"""
    return page.locator("#slice").evaluate(script, [row_fraction, column_fraction])


def test_three_cts_become_reviewed_table(page, tiny_bundles):
    for seed in range(3):
        save_image(f"in/ct{seed}.nii.gz", create_ct_phantom(seed)[0])
    run_segment(tiny_bundles["synapse"])
    open_review(page)
    expect(page.locator("#structures")).to_contain_text("volume in view5.4 ml")

    press_keys(page, "a")
    write_comment(page, "liver leaks")
    press_keys(page, "r", "a")
    expect(page.locator("#progress")).to_have_text("3 of 3 decided")
    save_review_file(page)
    run_segment(tiny_bundles["synapse"])

    table = pd.read_csv("out/cases.csv", index_col="case")
    assert table["review_decision"].to_dict() == {"ct0": "accept", "ct1": "reject", "ct2": "accept"}
    expected_volumes_ml = [np.sum(create_ct_phantom(seed)[1] == 5) * 0.02 for seed in range(3)]
    assert table["liver_volume_in_view_ml"].tolist() == pytest.approx(expected_volumes_ml)
    assert [row["comment"] for row in read_table("review.csv")] == ["", "liver leaks", ""]


def test_cine_scrolls_from_most_uncertain_slice(page, tiny_bundles):
    cine = np.stack([create_heart_label(radius) for radius in (11, 10, 8, 9.5)], -1) * 60
    cine[:, :, 4, 2] = np.where(cine[:, :, 4, 2], cine[:, :, 4, 2], 30)  # halfway between two classes
    run_segment(tiny_bundles["acdc"], save_image("cine.nii.gz", cine, HEART_AFFINE))
    position = open_review(page).locator("output")
    expect(position).to_have_text(["slice 5 of 10", "frame 3 of 4"])

    press_keys(page, "ArrowUp", "ArrowLeft", "ArrowLeft", "ArrowLeft")

    expect(position).to_have_text(["slice 6 of 10", "frame 1 of 4"])
    expect(page.locator("#structures")).to_contain_text("volume, frame 1")
    assert min(read_canvas_color(page, 0.5, 0.5)) > 240  # the cavity

    page.locator("#slice").hover()
    page.mouse.wheel(0, -100)
    expect(position.first).to_have_text("slice 7 of 10")
    press_keys(page, *["ArrowUp"] * 5)

    expect(position.first).to_have_text("slice 10 of 10")
    assert max(read_canvas_color(page, 0.5, 0.5)) < 15  # beyond the apex


def test_overlay_cycles_through_outline_fill_none(lesion_page):
    rows, columns = create_2d_phantom(0)[1].nonzero()
    interior = (rows.mean() / 64, columns.mean() / 64)
    boundary = (rows.mean() / 64, columns.min() / 64 + 0.0015)
    class_color = list(bytes.fromhex(get_class_color(1)[1:]))
    colors = {}
    for mode in ("outline", "fill", "none"):
        expect(lesion_page.locator("#overlay")).to_contain_text(mode)
        colors[mode] = [read_canvas_color(lesion_page, *position) for position in (boundary, interior)]
        press_keys(lesion_page, "o")

    assert [colors[mode][0] == class_color for mode in colors] == [True, True, False]
    assert [len(set(colors[mode][1])) == 1 for mode in colors] == [True, False, True]  # gray unless filled


def test_structure_shows_measures_with_confidence(page, tiny_bundles, monkeypatch):
    assessment = QualityAssessment(0.75, (), (0.75,), (None,))
    monkeypatch.setattr("bundles.reports.output_directory.assess_quality", lambda *_: assessment)
    save_2d_inputs("a")
    run_segment(tiny_bundles["busi"])

    cells = open_review(page).locator("#structures :is(th, td)").all_inner_texts()

    assert cells[:4] == ["lesion", "confidence 0.75", "area", f"{create_2d_phantom(0)[1].sum()} pixels"]


def test_decisions_survive_reload(lesion_page):
    write_comment(lesion_page, "a rare pattern")  # these letters are shortcuts outside the comment
    press_keys(lesion_page, "r", "a", "p", "u")

    lesion_page.reload()

    expect(lesion_page.locator("#progress")).to_have_text("1 of 3 decided")
    expect(lesion_page.locator("#name")).to_have_text("b")
    press_keys(lesion_page, "p")
    expect(lesion_page.locator("#reject")).to_have_attribute("aria-pressed", "true")
    expect(lesion_page.locator("#comment")).to_have_value("a rare pattern")


def test_comment_stays_text_in_file_as_well_as_other_browser(lesion_page, tiny_bundles):
    comment = '=1+1, "é" </script><b>x'
    write_comment(lesion_page, comment)
    save_review_file(lesion_page)
    run_segment(tiny_bundles["busi"])
    lesion_page.evaluate("localStorage.clear()")

    lesion_page.reload()

    assert read_table("review.csv")[0]["comment"] == f"'{comment}"
    expect(lesion_page.locator("#comment")).to_have_value(comment)


def test_decision_after_saving_overrides_file(lesion_page, tiny_bundles):
    press_keys(lesion_page, "a")
    save_review_file(lesion_page)
    press_keys(lesion_page, "p", "r")
    run_segment(tiny_bundles["busi"])

    lesion_page.reload()

    expect(lesion_page.locator("#cases li").first).to_have_attribute("data-decision", "reject")


def test_edited_file_overrides_stored_decision(lesion_page, tiny_bundles):
    press_keys(lesion_page, "a")
    save_review_file(lesion_page)
    [row] = read_table("review.csv")
    with Path("out/review.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([row, (row | {"decision": "reject"}).values()])
    run_segment(tiny_bundles["busi"])

    lesion_page.reload()

    expect(lesion_page.locator("#cases li").first).to_have_attribute("data-decision", "reject")


def test_stored_decision_lapses_when_mask_changes(lesion_page, tiny_bundles):
    write_comment(lesion_page, "too large")
    press_keys(lesion_page, "r", "a", "a")
    erase_half_of_mask("out/a_seg.png")
    run_segment(tiny_bundles["busi"])

    lesion_page.reload()

    expect(lesion_page.locator("#progress")).to_have_text("2 of 3 decided")
    expect(lesion_page.locator("#lapsed")).to_contain_text("reject, too large")
    save_review_file(lesion_page)
    run_segment(tiny_bundles["busi"])
    assert [case["review_decision"] for case in read_cases().values()] == ["", "accept", "accept"]


def test_outdated_page_disables_decision_on_changed_mask(lesion_page, tiny_bundles):
    erase_half_of_mask("out/b_seg.png")
    run_segment(tiny_bundles["busi"])

    press_keys(lesion_page, "n")

    expect(lesion_page.locator("#message")).to_contain_text("has changed")
    expect(lesion_page.locator("#accept")).to_be_disabled()


def test_only_images_of_current_case_are_loaded(lesion_page):
    urls = []
    lesion_page.on("request", lambda request: urls.append(request.url))

    lesion_page.reload()

    expect(lesion_page.locator("#slice")).to_be_visible()
    assert sorted(Path(url).suffix for url in urls if url.startswith("file:")) == [".html", ".js", ".png"]


def test_filter_hides_cases_without_tag(page, tiny_bundles):
    save_2d_inputs(MARKUP_NAME)
    Path("in/damaged.png").write_bytes(b"not an image")
    run_segment(tiny_bundles["busi"], expected_status=1)
    visible_cases = open_review(page).locator("#cases li:visible")
    expect(visible_cases).to_have_text(["damaged", MARKUP_NAME])
    expect(page.locator("#preview")).to_be_visible()

    page.locator("#filter").select_option(label="refused (1)")

    expect(visible_cases).to_have_text(["damaged"])
    expect(page.locator("#accept")).to_be_disabled()
