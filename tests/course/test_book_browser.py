"""The built book in Chromium. `NMT_BOOK` names its directory, by default build/book."""

import os
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jupytext
import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from nmt_core.course.notebooks import INSTALL_CELL

ROOT = Path(__file__).parents[2]
BOOK_DIRECTORY = Path(os.environ.get("NMT_BOOK") or ROOT / "build" / "book").resolve()
BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER_PATH = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
PAGE_PATTERNS = ("*.html", "chapters/**/*.html", "docs/*.html", "source/**/layers/*.html")
PAGES = sorted(
    path.relative_to(BOOK_DIRECTORY).as_posix()
    for pattern in PAGE_PATTERNS
    for path in BOOK_DIRECTORY.glob(pattern)
    if path.name not in ("index.html", "genindex.html") or path.parent.name == "docs"
)
CHAPTER = "chapters/05_transformer"
PHONE = {"width": 390, "height": 844}
DESKTOP = {"width": 1440, "height": 900}
MIN_CONTRAST_RATIO = 4.5  # WCAG 2, level AA
SEARCH_TERMS = (
    "cross-entropy",
    "hidden state",
    "positional encoding",
    "KV cache",
    "BPE",
    "self-attention",
    "gradient accumulation",
    "knowledge distillation",
    "back-translation",
    "beam search",
)

pytestmark = [
    pytest.mark.book,
    pytest.mark.skipif(not BROWSER_PATH, reason=f"none of {', '.join(BROWSER_NAMES)} is on PATH"),
    pytest.mark.skipif(not PAGES, reason=f"no built book in {BOOK_DIRECTORY}; run: make book"),
]

# Returns the visible text of the page whose WCAG contrast ratio is below the argument.
FIND_LOW_CONTRAST_TEXT = """(minRatio) => {
  const context = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
  const luminances = new Map();
  function computeLuminance(layers) {  // CSS colours, composited in order
    const key = layers.join();
    if (!luminances.has(key)) {
      for (const color of ["white", ...layers]) {
        context.fillStyle = color;
        context.fillRect(0, 0, 1, 1);
      }
      const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
        .map((value) => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
      luminances.set(key, 0.2126 * r + 0.7152 * g + 0.0722 * b);
    }
    return luminances.get(key);
  }
  const failures = {};
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const element = walker.currentNode.parentElement;
    const text = walker.currentNode.data.trim();
    const isVisible = element.checkVisibility({opacityProperty: true, visibilityProperty: true});
    if (!text || !isVisible || element.closest("mjx-assistive-mml, .headerlink")) continue;
    const backgrounds = [];
    for (let ancestor = element; ancestor; ancestor = ancestor.parentElement) {
      backgrounds.unshift(getComputedStyle(ancestor).backgroundColor);
    }
    const background = computeLuminance(backgrounds) + 0.05;
    const foreground = computeLuminance([...backgrounds, getComputedStyle(element).color]) + 0.05;
    const ratio = Math.max(background / foreground, foreground / background);
    if (ratio < minRatio) {
      failures[`${element.tagName}.${element.className}`] = `${ratio.toFixed(1)}: ${text}`;
    }
  }
  return failures;
}"""


class QuietRequestHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def base_url():
    handler = partial(QuietRequestHandler, directory=BOOK_DIRECTORY)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=BROWSER_PATH, args=flags)


@pytest.fixture
def open_page(browser, base_url):
    """Open a page. The test fails on a script error, a missing file or an external request."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    errors = []

    def block_request(route):
        errors.append(f"external request: {route.request.url}")
        route.abort()

    def check_response(response):
        if response.status >= 400 and not response.url.endswith("/favicon.ico"):
            errors.append(f"status {response.status}: {response.url}")

    context.route(re.compile(f"^(?!{re.escape(base_url)})"), block_request)
    context.on("response", check_response)
    context.on("weberror", lambda error: errors.append(str(error.error)))

    def open_page(path, viewport=DESKTOP):
        page = context.new_page()
        page.set_viewport_size(viewport)
        page.goto(base_url + path)
        page.evaluate("async () => { await window.MathJax?.startup?.promise; }")
        return page

    yield open_page
    context.close()
    assert not errors


def measure_horizontal_overflow(page):
    """Return the pixels by which the page or its article is wider than its box."""
    return page.locator("html, .bd-article, .bd-search-container").evaluate_all(
        "(boxes) => Math.max(...boxes.map((box) => box.scrollWidth - box.clientWidth))"
    )


@pytest.mark.parametrize("path", PAGES)
def test_page_fits_a_phone_and_is_legible_in_both_themes(open_page, path):
    page = open_page(path, PHONE)
    page.add_style_tag(content="* { transition: none !important; }")
    page.evaluate("document.querySelectorAll('article details').forEach((d) => { d.open = true; })")
    assert measure_horizontal_overflow(page) == 0
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        expect(page.locator("html")).to_have_attribute("data-theme", theme)
        assert page.evaluate(FIND_LOW_CONTRAST_TEXT, MIN_CONTRAST_RATIO) == {}, theme
    assert page.locator("mjx-merror").all_text_contents() == []
    # Without an alt text, Sphinx writes the image's path there.
    alt_texts = page.locator("article img").evaluate_all("(images) => images.map((i) => i.alt)")
    assert [alt for alt in alt_texts if not alt or alt.endswith(".png")] == []


def test_menu_opens_and_navigates_on_a_phone(open_page):
    page = open_page(f"{CHAPTER}.html", PHONE)
    link = page.locator(".bd-docs-nav a[href='06_search.html']")
    expect(link).not_to_be_in_viewport()
    page.locator("button.primary-toggle:visible").click()
    link.click()
    expect(page.locator("article h1")).to_contain_text(re.compile(r"^6\. "))


def test_contents_button_lists_numbered_sections_on_a_phone(open_page):
    page = open_page(f"{CHAPTER}.html", PHONE)
    link = page.locator(".page-toc a").first
    expect(link).not_to_be_in_viewport()
    page.locator("button.secondary-toggle:visible").click()
    expect(link).to_be_in_viewport()
    expect(link).to_contain_text("5.1 ")


def test_menu_button_hides_the_sidebar_on_a_desktop(open_page):
    page = open_page(f"{CHAPTER}.html")
    link = page.locator(".bd-docs-nav a.current")
    expect(link).to_be_in_viewport()
    page.locator("button.primary-toggle:visible").click()
    expect(link).to_be_hidden()


def test_code_scrolls_instead_of_wrapping_on_a_phone(open_page):
    listing = open_page(f"{CHAPTER}.html", PHONE).locator(".cell_input pre:visible").first
    expect(listing).to_have_css("white-space", "pre")
    assert listing.evaluate("(element) => { element.scrollLeft = 50; return element.scrollLeft; }")


def test_figure_enlarges_on_a_phone(open_page):
    page = open_page("docs/index.html", PHONE)
    page.locator("article img").first.click()
    enlarged_image = page.locator(".figure-dialog img")
    assert enlarged_image.bounding_box()["width"] > 2 * PHONE["width"]
    page.get_by_role("button", name="Close", exact=True).click()
    expect(enlarged_image).to_have_count(0)


@pytest.mark.parametrize("name", ["04_attention", "06_search", "20_recoversat"])
def test_stepper_advances_to_the_next_frame(open_page, name):
    stepper = open_page(f"chapters/{name}.html", PHONE).locator(".stepper").first
    expect(stepper.locator(".stepper-frame").nth(0)).to_be_visible()
    stepper.get_by_role("button", name="Next").click()
    expect(stepper.locator(".stepper-frame").nth(0)).to_be_hidden()
    expect(stepper.locator(".stepper-frame").nth(1)).to_be_visible()


def list_code(notebook):
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize(
    ("path", "selector"),
    [
        (f"{CHAPTER}.html", "text=Download the notebook"),
        ("README.html", f"a[href='{CHAPTER}.ipynb']"),
    ],
)
def test_downloaded_notebook_has_the_install_cell_and_the_chapter(open_page, path, selector):
    page = open_page(path)
    with page.expect_download() as download:
        page.locator(selector).click()
    assert download.value.suggested_filename == "05_transformer.ipynb"
    notebook = nbformat.read(download.value.path(), as_version=4)
    nbformat.validate(notebook)
    assert list_code(notebook) == [INSTALL_CELL, *list_code(jupytext.read(ROOT / f"{CHAPTER}.py"))]


def test_copy_button_copies_the_cell(open_page):
    page = open_page(f"{CHAPTER}.html")
    cell = page.locator(".cell_input:visible").first
    cell.hover()
    cell.locator("button.copybtn").click()
    clipboard_text = page.evaluate("navigator.clipboard.readText()")
    assert clipboard_text.strip() in list_code(jupytext.read(ROOT / f"{CHAPTER}.py"))


def test_code_link_shows_the_code(open_page):
    page = open_page("docs/index-of-techniques.html")
    page.get_by_role("link", name="layers/attention.py").first.click()
    expect(page.locator("article")).to_contain_text("class MultiHeadAttention")


@pytest.mark.parametrize("term", SEARCH_TERMS)
def test_search_finds_a_chapter_that_uses_the_term(open_page, term):
    page = open_page("search.html")
    search_field = page.locator(".bd-search-container input[type=search]")
    search_field.fill(term)
    search_field.press("Enter")
    expect(page.locator(".search-summary")).to_contain_text("Search finished", timeout=30_000)
    urls = page.locator("ul.search > li > a").evaluate_all("(links) => links.map((a) => a.href)")
    names = re.findall(r"/chapters/(\w+)\.html", " ".join(urls))
    sources = [(ROOT / "chapters" / f"{name}.py").read_text(encoding="utf-8") for name in names]
    assert any(term.lower() in source.lower().replace("\n# ", " ") for source in sources)
