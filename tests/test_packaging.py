"""What HEAD installs as, in a fresh environment. It needs the package index."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
EXTRAS = re.compile("torch|cuda|nvidia|wgpu|hip|matplotlib", re.IGNORECASE)
LIST_INSTALLED = "import importlib.metadata as m; print(*(d.name for d in m.distributions()))"

pytestmark = pytest.mark.skipif(
    os.environ.get("CUBELET_TEST_NETWORK") != "1", reason="CUBELET_TEST_NETWORK is not 1"
)


def run(*command, cwd):
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(*arguments, cwd):
    run(sys.executable, "-m", "pip", *arguments, cwd=cwd)


def check_install(requirement, tmp_path):
    environment, elsewhere = tmp_path / "environment", tmp_path / "elsewhere"
    elsewhere.mkdir()
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=elsewhere)
    scripts = environment / ("Scripts" if os.name == "nt" else "bin")
    pip("--python", environment, "install", "--no-compile", requirement, cwd=elsewhere)

    installed = run(scripts / "python", "-c", LIST_INSTALLED, cwd=elsewhere).split()
    assert "cubelet" in installed and not list(filter(EXTRAS.match, installed))
    home = run(scripts / "python", "-c", "import cubelet; print(cubelet.__file__)", cwd=elsewhere)
    assert Path(home.strip()).is_relative_to(environment)
    assert run(scripts / "cubelet", "demo", cwd=elsewhere).count("matches NumPy") == 2


@pytest.mark.cover(at_most=0)
def test_a_wheel(tmp_path):
    run("git", "archive", "--output", tmp_path / "head.zip", "HEAD", cwd=ROOT)
    with zipfile.ZipFile(tmp_path / "head.zip") as archive:
        archive.extractall(tmp_path / "source")
        names = [x.filename for x in archive.infolist() if not x.is_dir()]
    pip("wheel", "--no-deps", tmp_path / "source", cwd=tmp_path)
    (wheel,) = tmp_path.glob("cubelet-*-py3-none-any.whl")

    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {name.removeprefix("src/") for name in names if name.startswith("src/")}
    assert {".csv", ".ll"} <= {Path(name).suffix for name in packed}
    assert "cubelet/py.typed" in packed
    check_install(wheel, tmp_path)


@pytest.mark.cover(at_most=0)
def test_a_git_url(tmp_path):
    check_install(f"git+{ROOT.as_uri()}", tmp_path)
