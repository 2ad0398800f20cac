"""Builds the playground, and serves it on this machine. It needs `npm` and `pip`.

    python examples/browser/serve.py

The folder that it builds has all that the page loads, so any static host can serve a copy.
"""

import argparse
import contextlib
import functools
import json
import shutil
import subprocess
import sys
import tempfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]

# A release of Pyodide takes the wheels of one platform, so these three change together.
PYODIDE, PYTHON_VERSION, PLATFORM = "pyodide@314.0.8", "3.14", "pyemscripten_2026_0_wasm32"
EDITOR = "codemirror@5.65.20"
DEPENDENCIES = "numpy", "platformdirs"  # Cubelet's in a browser; pip would pick this machine's


def build(site: Path) -> None:
    """Only the first time fetches anything. Cubelet's wheel is built again if its source is new."""
    site.mkdir(parents=True, exist_ok=True)
    fetched, wanted = site / "fetched.txt", " ".join([PYODIDE, EDITOR, *DEPENDENCIES])
    if not fetched.exists() or fetched.read_text() != wanted:
        print(f"Fetching {wanted}", flush=True)
        npm = shutil.which("npm") or sys.exit("serve.py needs `npm`, which comes with Node.js")
        options = "--no-save", "--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"
        run(npm, "install", "--prefix", site, *options, PYODIDE, EDITOR)
        shutil.rmtree(site / "wheels", ignore_errors=True)
        download_wheels(site / "wheels", *DEPENDENCIES)
        fetched.write_text(wanted)
    build_cubelet(site / "wheels")
    not_for_the_page = shutil.ignore_patterns("exported", "serve.py", "__pycache__")
    shutil.copytree(HERE, site, ignore=not_for_the_page, dirs_exist_ok=True)
    contents = {
        "wheels": sorted(f"wheels/{path.name}" for path in site.glob("wheels/*.whl")),
        "samples": {x.stem: x.read_text("utf-8") for x in sorted(HERE.glob("samples/*.py"))},
    }
    (site / "contents.json").write_text(json.dumps(contents))


def download_wheels(folder: Path, *names: str) -> None:
    platform = "--only-binary=:all:", "--platform", PLATFORM, "--python-version", PYTHON_VERSION
    pip("download", "--no-deps", *platform, "--dest", folder, *names)


def build_cubelet(folder: Path) -> None:
    sources = [x for x in PROJECT.glob("src/cubelet/**/*.*") if x.suffix != ".pyc"]
    changed = max(path.stat().st_mtime for path in [*sources, PROJECT / "pyproject.toml"])
    for wheel in folder.glob("cubelet-*.whl"):
        if wheel.stat().st_mtime > changed:
            return
        wheel.unlink()
    print("Building Cubelet's wheel", flush=True)
    with tempfile.TemporaryDirectory() as copy:  # setuptools would pack what older builds left
        left_out = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(PROJECT / "src", Path(copy, "src"), ignore=left_out)
        for name in "pyproject.toml", "README.md", "LICENSE":
            shutil.copy(PROJECT / name, copy)
        pip("wheel", "--no-deps", "--wheel-dir", folder, copy)


def pip(*arguments: str | Path) -> None:
    run(sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments)


def run(*command: str | Path) -> None:
    if subprocess.run(command, check=False).returncode:
        sys.exit(f"This command failed: {' '.join(map(str, command))}")


class Handler(SimpleHTTPRequestHandler):
    # Browsers insist on these types, and Windows may have others on record.
    extensions_map: ClassVar = {
        ".js": "text/javascript",
        ".mjs": "text/javascript",
        ".wasm": "application/wasm",
    }

    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-cache")  # a new wheel has the old one's name
        super().end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def server(site: Path, port: int) -> ThreadingHTTPServer:
    return ThreadingHTTPServer(("127.0.0.1", port), functools.partial(Handler, directory=site))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    parser.add_argument("--site", type=Path, default=PROJECT / "build" / "playground")
    options = parser.parse_args()
    try:
        opened = server(options.site, options.port)
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot serve on port {options.port} ({error}); choose another with --port")
    with opened, contextlib.suppress(KeyboardInterrupt):
        build(options.site)
        print(f"The playground is at http://localhost:{opened.server_port}/", flush=True)
        opened.serve_forever()


if __name__ == "__main__":
    main()
