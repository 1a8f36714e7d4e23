import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.report.page.reader import Reader

WAIT_MS = 15_000
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="package")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("TRACEKIT_REQUIRE_BROWSER") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture(scope="package")
def written():
    """The page of each command that has been run, since writing one takes longer than testing it."""
    return {}


@pytest.fixture
def report(browser, written, tmp_path, cli):
    """Opens a command's page. Any message on the console, or any request for another file, fails the test."""
    pages, troubles = [], []

    def opened(*arguments, address="", **window):
        if arguments not in written:
            path = tmp_path / f"report{len(written)}.html"
            assert cli(*arguments, "--html", path, "--jobs", 1).exit_code == 0
            written[arguments] = path.as_uri()
        page, own = browser.new_page(offline=True, **window), (written[arguments], "data:")
        page.set_default_timeout(WAIT_MS)
        pages.append(page)
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(error.stack))
        page.on("request", lambda sent: sent.url.startswith(own) or troubles.append(sent.url))
        page.goto(f"{written[arguments]}#{address}")
        page.wait_for_selector("body[data-ready]")
        return Reader(page)

    yield opened
    for page in pages:
        page.close()
    assert troubles == []
