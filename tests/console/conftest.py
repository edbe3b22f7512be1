"""Each file has a cluster of its own, and each test a browser."""

import shutil
import tempfile
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import SHOTS, Cluster

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def cluster(request):
    """A file may give it FLAGS, in which {} is a directory."""
    SHOTS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SHOTS) as directory, ExitStack() as cleanup:
        flags = [it.format(directory) for it in getattr(request.module, "FLAGS", [])]
        yield Cluster(directory, cleanup, *flags)


@pytest.fixture
def page(cluster, request):
    """It fails on a script's error, a dialog, or a request to anywhere else. A file may give it a LOGIN."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        login = getattr(request.module, "LOGIN", None)
        page, trouble = browser.new_page(viewport={"width": 1200, "height": 800}, http_credentials=login), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: trouble.append(dialog))
        page.on("request", lambda request: request.url.startswith(cluster.console) or trouble.append(request))
        page.goto(cluster.console)
        yield page
        browser.close()
    assert trouble == []
