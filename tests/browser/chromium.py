"""Real Chromium, headless, whose WebGPU is its own software driver, SwiftShader."""

import contextlib
import shutil

import pytest

from tests.devices import REQUIRED

WEBGPU = "--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"


@contextlib.contextmanager
def launcher():
    """Gives a function that starts Chromium with some flags, and returns a page."""
    chromium = shutil.which("chromium")
    if "webgpu" not in REQUIRED:
        pytest.importorskip("playwright")
        if not chromium:
            pytest.skip("there is no chromium")
    assert chromium, "there is no chromium"
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, contextlib.ExitStack() as browsers:

        def launch(*flags):
            flags = [*flags, "--disable-background-networking"]
            browser = playwright.chromium.launch(executable_path=chromium, args=flags)
            page = browsers.enter_context(contextlib.closing(browser)).new_page()
            page.set_default_timeout(300_000)
            return page

        yield launch
