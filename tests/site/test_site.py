"""The site that `mkdocs build` wrote, in headless Chromium. `.ci/docs` runs both."""

import shutil
from pathlib import Path

import pytest

from tests.site.browser import faults_of, served, visitor

pytestmark = pytest.mark.site
SITE = Path(__file__).parents[2] / "build/site"
# Playwright turns off Chromium's updates and sync. Nor may it look up any host.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SVG = "<svg xmlns='http://www.w3.org/2000/svg' width='1' height='1'/>"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def tab(browser):
    faults = []
    with served(SITE) as address, visitor(browser, address, faults) as tab:
        tab.goto(address)
        yield tab
    assert faults == []


def test_no_page_has_a_fault(browser):
    assert (SITE / "index.html").exists(), "run `mkdocs build` first"
    faults = faults_of(browser, SITE)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("typed", "target"),
    [("genie", "glossary.html"), ("smoothed_bound", "#advmimo.certify.smoothed_bound")],
)
def test_search_finds(tab, typed, target):
    tab.get_by_role("textbox", name="Search").press_sequentially(typed)
    tab.locator(f".md-search-result a[href*='{target}']").first.wait_for(state="attached")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        pytest.param("attacks.pgd", ["steps=40", "Examples:"], id="function"),
        pytest.param("experiments.AttackRun", ["seed=0", "Seeds what is random"], id="option"),
        pytest.param("tasks.beam.BeamTask", ["scenario='street'", "conference_room"], id="setting"),
    ],
)
def test_reference_shows_what_only_running_code_knows(tab, name, shown):
    tab.goto(f"{tab.url}reference/advmimo.{name.rpartition('.')[0]}.html")
    entry = tab.locator(f"[id='advmimo.{name}']").locator("..").inner_text().replace('"', "'")
    assert [text for text in shown if text not in entry] == []


def test_each_kind_of_fault_is_seen(browser, tmp_path):
    # If the outside request were sent, this would add a script error to its page.
    (tmp_path / "script.js").write_text("absent()")
    with served(tmp_path) as elsewhere:
        bodies = {
            "sound": '<a href="sound.html#a" id="a">a</a><pre style="overflow: auto">' + "`" * 500,
            "link": '<a href="absent.html">a</a>',
            "anchor": '<a href="sound.html#absent">a</a>',
            "figure": '<img src="sound.html">',
            "style": '<link rel="stylesheet" href="absent.css">',
            "wide": f"<p>{'m' * 60}</p>",
            "picture": '<img width="500" height="1" src="data:image/svg+xml,' + SVG + '">',
            "formula": "<p>$x^2$</p>",
            "outside": f'<script src="{elsewhere}script.js"></script>',
            "hint": f'<link rel="preconnect" href="{elsewhere}">',
            "script": "<script>absent()</script>",
        }
        for name, body in bodies.items():
            page = f'<link rel="icon" href="data:,"><article>{body}</article>'
            (tmp_path / f"{name}.html").write_text(page)
        faults = faults_of(browser, tmp_path)
    assert {" ".join(fault.split()[:2]) for fault in faults} == {
        "link.html: broken",
        "anchor.html: broken",
        "figure.html: broken",
        "style.html: missing",
        "wide.html: overflow",
        "picture.html: overflow",
        "formula.html: unrendered",
        "outside.html: outside",
        "hint.html: outside",
        "script.html: script",
    }
