"""Opens pages in headless Chromium."""

import shutil
from contextlib import contextmanager

FLAGS = """
    --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync
"""


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")
    assert path, "No chromium on PATH. `make test-browser` installs Debian's."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS.split())


def module(page, path):
    return page.locator(f'.module[data-path="{path}"]')


def names(page):
    return page.locator(".node:visible > .head strong").all_inner_texts()
