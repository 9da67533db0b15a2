"""Headless Chromium, which may talk to the given servers and to nothing else."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 120_000

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium(*servers, height=900):
    if (program := shutil.which("chromium")) is None:
        missing = "Chromium is not on PATH: apt-get install chromium"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    own = tuple(f"{server}/" for server in servers)
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        context = browser.new_context(
            viewport={"width": 1280, "height": height}, service_workers="block"
        )
        context.set_default_timeout(PATIENCE_MS)
        context.route(lambda url: not url.startswith(own), lambda route: route.abort())
        try:
            yield context.new_page()
        finally:
            browser.close()
