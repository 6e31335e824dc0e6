"""The built site in Chromium: its layout, its sidebar, its search and its downloads. `.ci/docs` builds it."""

import re
import shutil
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import urlsplit

import nbformat
import pytest
from mistakes import MISTAKES, message_of
from playwright.sync_api import expect, sync_playwright
from released import public_surface

import outheads

ROOT = Path(__file__).parents[2]
SITE, WALKTHROUGH = ROOT / "_docs", ROOT / "nbs/tutorials/00_walkthrough.ipynb"
PAGES = sorted(path.relative_to(SITE).as_posix() for path in SITE.rglob("*.html"))
PHONE, LAPTOP = {"width": 390, "height": 800}, {"width": 1280, "height": 800}

pytestmark = pytest.mark.skipif(not PAGES, reason="there is no _docs/; run .ci/docs first")

# What is wider than the window, or reaches out of its column other than in a box that scrolls; and cut tables and text.
SPILLS = """() => {
    const spills = document.documentElement.scrollWidth > innerWidth ? ["the page scrolls sideways"] : [];
    for (const table of document.querySelectorAll("main table")) {
        if (table.scrollWidth > table.clientWidth + 1) spills.push(`<table> ${table.textContent.trim().slice(0, 60)}`);
    }
    for (const pre of document.querySelectorAll("main pre")) {
        if (pre.scrollWidth > pre.clientWidth + 1) spills.push(`<pre> ${pre.textContent.trim().slice(0, 60)}`);
    }
    const visit = (element, edge) => {
        const scrolls = ["auto", "scroll"].includes(getComputedStyle(element).overflowX);
        const box = element.getBoundingClientRect();
        const right = scrolls ? box.right : Math.max(box.right, box.left + element.scrollWidth);
        if (right > edge + 1) spills.push(`<${element.localName}> ${element.textContent.trim().slice(0, 60)}`);
        if (!scrolls) for (const child of element.children) visit(child, edge);
    };
    for (const column of document.querySelectorAll("main, #TOC, #quarto-sidebar")) {
        for (const child of column.children) visit(child, column.getBoundingClientRect().right);
    }
    return spills;
}"""


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def page():
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=SITE))
    Thread(target=server.serve_forever, daemon=True).start()
    with server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("google-chrome"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        address = f"http://127.0.0.1:{server.server_port}/"
        yield browser.new_page(base_url=address, viewport=LAPTOP, permissions=["clipboard-write", "clipboard-read"])
        browser.close()
        server.shutdown()


def test_no_page_spills_on_a_phone_or_a_laptop_or_logs_an_error_offline(page):
    spills = {}
    page.on("pageerror", lambda error: spills.update({page.url: error.message}))
    page.on("requestfailed", lambda request: spills.update({page.url: request.url}))
    for name in PAGES:
        page.goto(name)
        for size in (PHONE, LAPTOP):
            page.set_viewport_size(size)
            page.evaluate("dispatchEvent(new Event('resize'))")
            if found := page.evaluate(SPILLS):
                spills[name, size["width"]] = found[-1]
    assert not spills, "\n".join(map(str, spills.items()))


def test_a_heading_over_the_contents_list_would_be_noticed(page):
    page.goto("tutorials/errors.html")
    page.locator("main h2").first.evaluate("h => { h.style.whiteSpace = 'nowrap'; h.append('wide '.repeat(20)) }")
    assert any("wide" in spill for spill in page.evaluate(SPILLS))


def test_formulas_need_no_script(page):
    page.goto("api/analysis/neurons.html")
    assert page.locator("main math").count() and "\\partial" not in page.locator("main").inner_text()


@pytest.mark.parametrize("size", [PHONE, LAPTOP], ids=["phone", "laptop"])
def test_a_link_to_a_section_shows_its_heading(page, errors, size):
    page.set_viewport_size(size)
    page.goto("index.html")
    page.goto(f"tutorials/errors.html#{errors['No verdict']}")
    page.wait_for_timeout(1000)  # for the bar to settle
    bar, heading = (page.locator(each).bounding_box() for each in ("#quarto-header", "section:target > h2"))
    assert bar["y"] + bar["height"] <= heading["y"] < 250


def test_the_reference_has_every_name_and_flag(page):
    page.goto("tutorials/reference.html")
    words = set(re.findall(r"[\w-]+", page.locator("main").inner_text()))
    surface = public_surface()
    flags = {flag for name, each in surface.items() if " " in name for flag in each if flag.startswith("--")}
    assert {*outheads.__all__, *flags} - words == set(), "run the notebook again, and save it"


def test_every_notebook_is_in_the_sidebar(page):
    page.goto("index.html")
    links = page.locator("#quarto-sidebar a[href]").evaluate_all("links => links.map(link => link.pathname)")
    listed = {link.removeprefix("/") or "index.html" for link in links}
    notebooks = [path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    assert set(PAGES) - listed == set()
    assert len(PAGES) == len(notebooks), "two notebooks would have one page"


def search(page, text):
    """The first result for `text`, pasted into the search."""
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    if not page.locator(".aa-Input").is_visible():
        page.locator(".aa-DetachedSearchButton").click()
    page.locator(".aa-Input").fill("")
    expect(page.locator(".search-result-link")).to_have_count(0)
    page.keyboard.press("ControlOrMeta+V")
    return page.locator(".search-result-link").first


def test_a_search_for_install_leads_to_the_wheel_and_the_walkthrough(page):
    page.goto("index.html")
    search(page, "install").click()
    expect(page.locator("h1.title")).to_have_text("Install")
    for link in page.locator("main a[download]").all():
        with page.expect_download() as download:
            link.click()
        download.value.save_as(download.value.suggested_filename)
    [wheel] = Path().glob("outheads-*.whl")
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "outheads").rglob("*.py")}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")} == modules
    assert f'pip install "./{wheel.name}[' in page.locator("main").inner_text()
    cells = nbformat.read("walkthrough.ipynb", 4).cells
    assert [cell.source for cell in cells] == [cell.source for cell in nbformat.read(WALKTHROUGH, 4).cells]
    assert not any(cell.get("outputs") for cell in cells)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("how to install", "install.html"),
        ("load images", "data.html"),
        ("choose", "choosing.html"),
        ("choose()", "choosing.html"),
        ("DICOM", "formats.html"),
        ("offline", "backbones.html"),
        ("PlateauCallback", "learner.html"),
        ("Found no labelled images in photos", "errors.html"),
    ],
)
def test_a_search_leads_to_its_guide_first(page, text, name):
    page.goto("index.html")
    assert Path(urlsplit(search(page, text).get_attribute("href")).path).name == name


TERMS = ["data leakage", "custom head", "embeddings", "early stopping", "overfitting", "heatmap"]


@pytest.mark.parametrize("term", [*TERMS, "feature extraction", "installation", "citation"])
def test_a_search_for_a_term_of_the_field_shows_it_in_a_guide(page, term):
    page.goto("index.html")
    first = search(page, term)
    assert "api/" not in first.get_attribute("href")
    expect(page.locator(".aa-Item").first.locator("xpath=..")).to_contain_text(term[:-1], ignore_case=True)


def test_no_page_shows_the_machine_that_built_it():
    marks = re.compile(r"__main__\.[A-Z_]|site-packages/|torch\.jit\.script. is deprecated")
    assert [name for name in PAGES if marks.search((SITE / name).read_text(encoding="utf-8"))] == []


def test_the_contents_of_the_reference_list_the_main_calls(page):
    page.goto("tutorials/reference.html")
    listed = set(page.locator("#TOC a").all_text_contents())
    assert {"choose", "compare", "head_learner", "predict", "evaluate"} <= listed


def test_the_walkthrough_shows_its_outputs(page):
    stored = [cell for cell in nbformat.read(WALKTHROUGH, 4).cells if cell.get("outputs")]
    assert stored, "run .ci/walkthrough.py"
    page.goto("tutorials/walkthrough.html")
    expect(page.locator(".cell:has(.cell-output)")).to_have_count(len(stored))


@pytest.fixture(scope="module")
def errors(page):
    """The anchor of each heading of the errors page."""
    page.goto("tutorials/errors.html")
    return {each.locator("h2").inner_text(): each.get_attribute("id") for each in page.locator("section.level2").all()}


def test_every_error_that_is_explained_is_also_made(errors):
    assert set(errors) == set(MISTAKES)


@pytest.mark.parametrize("heading", MISTAKES)
def test_a_pasted_error_finds_its_entry(page, errors, heading, monkeypatch):
    for text in message_of(MISTAKES[heading], monkeypatch):
        link = urlsplit(search(page, text).get_attribute("href"))
        assert (Path(link.path).name, link.fragment) == ("errors.html", errors[heading]), text
