"""The HTML report in a real browser."""

import io
import shutil

import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import sync_playwright

from nexus_bench.analysis.metrics import estimate_metric
from nexus_bench.report.exporters.files import write_report
from tests.support.result_builder import build_full_study

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
MARKUP = "<img src=x onerror=\"document.title='changed'\"></script>" + "long" * 30
RESULTS = "section:has(> h2:text-is('Results'))"
CLAIMS = "section:has(> h2:text-is('Claims'))"
NAMES = f"{RESULTS} tbody tr:visible td.name > :first-child"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    builder = build_full_study(tmp_path_factory.mktemp("page"), 199)
    builder.records[:] = [
        record.model_copy(update={"code": f"print({MARKUP!r})"}) for record in builder.records
    ]
    return builder.add_cell(MARKUP, skipped=MARKUP).load_study()


@pytest.fixture(scope="module")
def browser_session(study, tmp_path_factory):
    """Yield the open page, and every error, console message and request that it caused."""
    out = tmp_path_factory.mktemp("report")
    write_report(study, out)
    standalone_path = (out / "report.html").rename(tmp_path_factory.mktemp("alone") / "report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True)
        events = []
        for event in ("pageerror", "console", "request"):
            page.on(event, lambda payload: events.append(payload))
        page.goto(standalone_path.as_uri())
        yield page, events


@pytest.fixture
def page(browser_session):
    return browser_session[0]


def test_page_makes_no_external_request(browser_session):
    page, events = browser_session
    assert [event.url for event in events] == [page.url]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 10


def test_markup_in_a_name_is_shown_as_it_was_written(page):
    assert MARKUP in page.locator(NAMES).all_inner_texts()
    assert page.title() == "Optimizers at three precisions"


@pytest.mark.parametrize("width", [360, 1280])
def test_page_fits_the_viewport_with_200_cells(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("Math.max(...[...document.images].map(image => image.height))") < 600


def test_every_link_leads_to_its_heading(page):
    for link in page.locator("nav a").all():
        link.click()
        assert page.locator(":target").inner_text().startswith(link.inner_text())


def test_a_column_sorts_by_value_with_empty_rows_last(page, study):
    timed = [cell for cell in study.cells if cell.timings]
    by_time = sorted(timed, key=lambda cell: estimate_metric(cell, "step_s").value)
    for expected in (by_time, by_time[::-1]):
        page.locator(RESULTS).get_by_role("button", name="Step time").click()
        assert page.locator(NAMES).all_inner_texts() == [*(c.label for c in expected), MARKUP]


@pytest.mark.parametrize("query", ["LION fsdp2", "lion, fsdp2", "lion/fsdp2"])
def test_the_filter_keeps_rows_that_match_every_word(page, study, query):
    search = page.locator(f"{RESULTS} input")
    search.fill(query)
    expected = {c.label for c in study.cells if "lion" in c.label and "fsdp2" in c.label}
    assert set(page.locator(NAMES).all_inner_texts()) == expected
    search.fill("")
    assert page.locator(NAMES).count() == 200


def test_every_fragment_has_one_target(page):
    counts = page.evaluate(
        """[...document.querySelectorAll("a[href^='#']")].map(
            link => document.querySelectorAll(`[id="${link.hash.slice(1)}"]`).length)"""
    )
    assert len(counts) > 200
    assert set(counts) == {1}


def test_claims_filter_by_verdict_and_link_to_a_hidden_row_and_its_code(page, study):
    page.locator(f"{CLAIMS} input").fill("refuted, lion-state")
    (claim_row,) = page.locator(f"{CLAIMS} tbody tr:visible").all()
    page.locator(f"{RESULTS} input").fill("nothing matches")
    claim_row.locator("a:text-is('results')").click()
    assert page.locator(":target:visible").inner_text() == study.cells[2].label
    page.locator(":target a").click()
    assert page.locator(":target summary").inner_text() == study.cells[2].label
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator(":target button").click()
    page.locator(":target button:text-is('Copied')").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == f"print({MARKUP!r})\n"
    page.locator(f"{CLAIMS} input").fill("")


@pytest.mark.parametrize("width", [360, 1280])
def test_pinned_column_hides_no_digits_and_no_focus(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    scroller = page.locator(f"{RESULTS} .scroll")
    assert scroller.locator("th").nth(1).inner_text() == "Validation loss"
    count_cut_columns = """async (scroller, offset) => {
        await new Promise(requestAnimationFrame);
        scroller.scrollLeft = offset;
        const [pinned, ...columns] = [...scroller.querySelectorAll("th")].map(
            header => header.getBoundingClientRect());
        return columns.filter(c => c.left < pinned.right - 2 && c.right > pinned.right + 2).length;
    }"""
    assert {scroller.evaluate(count_cut_columns, offset) for offset in (70, 333, 9999)} == {0}
    scroller.locator("th button").last.focus()
    for _ in range(4):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(
            """() => {
                const {left, top} = document.activeElement.getBoundingClientRect();
                return document.elementFromPoint(left + 2, top + 5) === document.activeElement;
            }"""
        )


def test_dark_theme_has_light_text_and_dark_figures(page):
    page.emulate_media(color_scheme="dark")
    screenshot = imread(io.BytesIO(page.locator("figure").first.screenshot()))
    page.emulate_media(color_scheme="light")
    assert np.median(screenshot[..., :3]) < 0.15
    assert screenshot[..., :3].max() > 0.8


def test_filter_applies_again_after_back(page):
    page.locator(f"{RESULTS} input").fill("lion fsdp2")
    expected = page.locator(f"{RESULTS} output").inner_text()
    page.goto("about:blank")
    page.go_back()
    page.wait_for_function("text => document.body.innerText.includes(text)", arg=expected)
    assert page.locator(f"{RESULTS} input").input_value() == "lion fsdp2"
    page.locator(f"{RESULTS} input").fill("")
