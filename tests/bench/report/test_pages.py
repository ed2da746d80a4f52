"""The pages in a real browser."""

import shutil

import pytest

from tests import ROOT

REPORTS = ROOT / "reports"


def test_pages_fit_a_phone_and_their_tables_sort():
    playwright = pytest.importorskip("playwright.sync_api")
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("neither Chromium nor Chrome is installed")
    with playwright.sync_playwright() as driver:
        page, errors = driver.chromium.launch(executable_path=program).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        for report in ("peers", "survey", "cpu"):
            page.goto((REPORTS / report / "index.html").as_uri())
            for width in (360, 1400):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
            if report == "survey":
                page.locator("a.block").nth(3).click()
                page.locator("details[open] code", has_text="scripts/").wait_for(timeout=5000)
        heading = page.locator("th", has_text="peak MiB")
        cells = page.locator(f"td:nth-child({heading.evaluate('e => e.cellIndex') + 1})")
        for is_descending in (False, True):
            heading.click()
            shown = [float(text.replace(",", "")) for text in cells.all_inner_texts() if text]
            assert shown == sorted(shown, reverse=is_descending)
            assert len(set(shown)) > 2
    assert errors == []
