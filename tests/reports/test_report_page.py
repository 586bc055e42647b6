"""The HTML page, in a real browser."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from report_samples import (
    make_concat_finding,
    make_finding,
    make_markup_report,
    make_report,
    save_report,
    use_temporary_directory,  # noqa: F401
)

from conformance.core.verdicts import Verdict
from conformance.reports import html
from conformance.reports.model import FileResult


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page()
        browser.close()


def open_report(page, report):
    save_report(report)
    page.goto(Path("out/report.html").resolve().as_uri())


def test_finding_shows_actual_and_expected_values_and_reproducer(page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    open_report(page, make_report(make_concat_finding()))
    assert page.inner_text("h1") == "Failed: 1 finding"
    assert page.locator(".actual .wrong").all_inner_texts() == ["0", "NaN"]
    assert page.locator(".expected .wrong").all_inner_texts() == ["3", "6"]
    actual, expected = (page.locator(name).bounding_box() for name in (".actual", ".expected"))
    assert actual["y"] == expected["y"] and actual["x"] + actual["width"] <= expected["x"]
    page.locator(".finding details > summary").press("Enter")
    assert page.inner_text("pre") == Path("out", page.get_attribute(".finding a", "href")).read_text().strip()
    assert requests == [page.url]


def test_the_matrix_puts_failures_first_and_tells_them_from_known_ones(page):
    open_report(
        page,
        make_report(make_concat_finding(), make_finding("Abs", known="old"), make_finding("Pad", "fallback")),
    )
    rows = page.locator("#matrix tbody tr").all()
    assert [
        (row.locator("th").inner_text(), row.locator("td").first.get_attribute("class")) for row in rows
    ] == [
        ("Concat", "bad"),
        ("Abs", "known"),
        ("Add", "good"),
        ("Pad", "idle"),
    ]
    assert page.locator("#kinds thead th").all_inner_texts() == ["Operator", "rank"]


def test_index_links_open_their_findings(page):
    open_report(page, make_report(*(make_finding(f"Op{index}") for index in range(8))))
    assert page.locator(".finding[open]").count() == 5
    page.locator("#index a").last.click()
    assert "Op7" in page.locator(".finding[open]").last.inner_text()


def test_markup_is_escaped(page):
    open_report(page, make_markup_report())
    assert page.locator("img").count() == 0
    assert all("<img" in section.text_content() for section in page.locator("section, header").all())


def test_the_page_does_not_grow_with_the_cases():
    def get_page_size(cases):
        verdicts = [Verdict.PASS, Verdict.FALLBACK] * (cases // 2)
        files = [FileResult(f"a.jsonc:{i}", "a", "Add", verdict) for i, verdict in enumerate(verdicts)]
        return len(html.render_html(make_report(files=files), Path(), {}))

    assert get_page_size(100_000) < get_page_size(1000) + 200
