"""Pages, opened in a real browser."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def opened(file, width=None):
    """Give the page. It must raise no error and fetch nothing."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    errors, requests = [], []
    with playwright.sync_playwright() as session:
        # Without a GPU, 3D plots need WebGL in software.
        launched = session.chromium.launch(executable_path=browser, args=["--enable-unsafe-swiftshader"])
        page = launched.new_page(offline=True, viewport={"width": width or 1200, "height": 800 if width else 3000})
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        yield page
    assert errors == []
    assert {url for url in requests if not url.startswith(("data:", "blob:"))} == {file.as_uri()}


def assert_fits_the_screen(page):
    """Neither the page, nor its list or its panel, scrolls sideways."""
    too_wide = "all => all.filter(part => part.scrollWidth > part.clientWidth).map(part => part.id)"
    assert page.locator("html, #rows, #side").evaluate_all(too_wide) == []
