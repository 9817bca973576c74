"""A real browser for tests of pages. Import both fixtures, `browser` and `page`, into the test module."""

import shutil

import pytest

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


# Not session-wide: while Playwright is open its event loop counts as running, which breaks async tests.
@pytest.fixture(scope="module")
def browser():
    """The Chromium on PATH, headless and kept to loopback."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("There is no chromium on PATH.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=_QUIET)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    """A page in a context of its own. An exception that its scripts leave uncaught fails the test."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    page = context.new_page()
    uncaught = []
    page.on("pageerror", lambda error: uncaught.append(error))
    yield page
    context.close()
    assert not uncaught
