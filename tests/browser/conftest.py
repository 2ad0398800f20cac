"""The playground's site, built and served as a user would. That needs the package indexes."""

import os
import runpy
import threading
import types
from pathlib import Path

import pytest

from . import chromium

ROOT = Path(__file__).parents[2]
PYTEST = "pytest", "iniconfig", "packaging", "pluggy", "pygments"  # with what it needs
serve = types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples/browser/serve.py")))


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    if os.environ.get("CUBELET_TEST_NETWORK") != "1":
        pytest.skip("CUBELET_TEST_NETWORK is not 1")
    folder = tmp_path_factory.mktemp("site")
    serve.build(folder)
    (folder / "blank.html").write_text("<!doctype html>")
    with serve.server(folder, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield types.SimpleNamespace(folder=folder, url=f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()


@pytest.fixture(scope="module")
def visit(site):
    """Opens a page of the site in a new browser. It may ask for nothing from anywhere else."""
    strays = []

    def refuse(route):
        strays.append(route.request.url)
        route.abort()

    def visit(path, flags=chromium.WEBGPU):
        page = launch(*flags)
        page.context.route(lambda url: not url.startswith(site.url), refuse)
        page.goto(site.url + path)
        return page

    with chromium.launcher() as launch:
        yield visit
    assert not strays


class Python:
    """Pyodide, on a page's own thread."""

    def __init__(self, page):
        self.page = page
        page.evaluate("async () => { python = await (await import('./python.js')).startPython(); }")

    def run(self, program):
        """Gives the value of its last expression. An error fails the test, with the traceback."""
        script = """async (program) => {
            const value = await python.runPythonAsync(program, {filename: "main.py"});
            return value?.toJs?.({dict_converter: Object.fromEntries}) ?? value;
        }"""
        return self.page.evaluate(script, program)

    def install(self, site, *names):
        folder = site.folder / "-".join(names)
        serve.download_wheels(folder, *names)
        wheels = [f"{site.url}{folder.name}/{path.name}" for path in folder.iterdir()]
        self.page.evaluate("(wheels) => python.loadPackage(wheels)", wheels)
