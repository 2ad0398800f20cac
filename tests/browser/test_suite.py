"""Runs a sample of the conformance suite, and the WebGPU driver's tests, inside the browser."""

import collections
import zipfile

import pytest

from .conftest import PYTEST, ROOT, Python

pytestmark = pytest.mark.cover(at_most=0)

# Parts of tests' names, by the reason that they are left out.
NOT_IN_A_BROWSER = {
    "they need threads or processes": "threads fork lost_device before_ml_dtypes_is_imported",
    "they need NVRTC, LLVM or wgpu": "an_intrinsic_agrees breakpoint_shows without_wgpu",
    "NumPy has 32-bit sizes": "past_two_to_the_31",
}
NOT_ON_DEVICE = {
    "sim": {
        "NumPy, the oracle, cuts a shift's count to 32 bits": "operators_on_edge literal_operands",
    },
    "webgpu": {
        "they need planes, or cubes of 1,024 units": "wherever_other_numbers positions_and_extents",
        "SwiftShader does not fuse": "fma_rounds_once",
        "SwiftShader takes minutes over them": "test_cubes test_fragments tiles backward",
    },
}
# The first two need PyTorch and SciPy, and the last is slow.
FILES_LEFT_OUT = "test_grad.py", "test_accuracy.py", "test_differential.py"


def pack_tests(path):
    with zipfile.ZipFile(path, "w") as archive:
        for file in [*ROOT.glob("tests/**/*.py"), ROOT / "pyproject.toml", *ROOT.glob("docs/*.md")]:
            if file != ROOT / "tests/conftest.py":
                archive.write(file, file.relative_to(ROOT))
        archive.write(ROOT / "tests/browser/conftest_in_pyodide.py", "tests/conftest.py")


@pytest.mark.parametrize(
    ("device", "tests", "least_share"),
    [
        ("sim", "tests/conformance --sample 200", 0.9),
        ("sim", "tests/test_checker.py --all", 1),
        ("sim:sm_90a", "tests/test_group_mma.py --all", 0.7),
        ("webgpu", "tests/conformance --sample 200", 0.65),
        ("webgpu", "tests/test_webgpu_driver.py --all", 0.9),
    ],
)
def test_in_the_browser(site, visit, device, tests, least_share):
    pack_tests(site.folder / "tests.zip")
    python = Python(visit("blank.html"))
    python.install(site, *PYTEST)
    names = " ".join((NOT_IN_A_BROWSER | NOT_ON_DEVICE.get(device, {})).values()).split()
    arguments = [*tests.split(), "--named-devices", "-k", f"not ({' or '.join(names)})"]
    arguments += [f"--ignore=tests/conformance/{name}" for name in FILES_LEFT_OUT]
    python.page.evaluate("outcomes = []")
    status = python.run(f"""
        import os, pytest, pyodide.http
        await (await pyodide.http.pyfetch("tests.zip")).unpack_archive()
        os.environ["CUBELET_TEST_DEVICES"] = {device!r}
        int(pytest.main(["--capture=sys", "--tb=short", "-p", "no:faulthandler", *{arguments!r}]))
    """)
    outcomes = python.page.evaluate("outcomes")
    python.page.context.browser.close()
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    assert not (failures := [x for x in outcomes if x.startswith("failed")]), "\n".join(failures)
    counts = collections.Counter(outcome.split()[0] for outcome in outcomes)
    print(counts)
    assert counts["passed"] >= least_share * len(outcomes) > 0
