import json
import sys

import pytest

import tilewright as tw
from tilewright.cache import cache_dir

pytestmark = pytest.mark.any_triton

PLUGIN = ("-p", "tilewright.check.pytest_plugin")
CACHE = str(cache_dir())

SUITE = """
import pytest
import tilewright as tw
from kernels import copy

def test_clean(): copy(8)
def test_buggy(): copy(4)
def test_buggy_again(): copy(4)
def test_clean_afterwards(): copy(8)

@pytest.mark.xfail(strict=True)
def test_known_bug(): copy(4)

def test_judges_for_itself():
    with tw.check() as report:
        copy(4)
    assert report.errors
"""


@pytest.fixture
def project(pytester, copy_source, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    # pytester moves $HOME, and with it the cache that holds the built virtual GPU.
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", CACHE)
    monkeypatch.delitem(sys.modules, "kernels", raising=False)  # another test's
    pytester.makepyfile(kernels=copy_source)
    pytester.syspathinsert()
    return pytester


def run_here(project, *args):
    """pytester forgets the modules that a run imports, which torch would not survive."""
    with tw.check():
        pass
    return project.runpytest_inprocess(*PLUGIN, "--tilewright", *args)


def test_a_finding_fails_its_test_under_xdist(project):
    project.makeconftest("import torch\nassert torch.cuda.is_available()")
    project.makepyfile(SUITE)
    outputs = "--tilewright-json=out/report.json", "--tilewright-sarif=out/report.sarif"
    result = project.runpytest_subprocess(
        *PLUGIN, "-pxdist.plugin", "-n2", "--tilewright", *outputs
    )

    result.assert_outcomes(passed=3, failed=2, xfailed=1)
    result.stdout.fnmatch_lines(["*_ test_buggy _*", "error?out-of-bounds?*", "*kernels.py:9*"])
    report = json.loads((project.path / "out/report.json").read_text())
    assert (report["launches"], [each["count"] for each in report["findings"]]) == (6, [3])
    assert len(json.loads((project.path / "out/report.sarif").read_text())["runs"]) == 1


def test_a_baseline_lets_a_suite_pass(project):
    project.makepyfile("from kernels import copy\ndef test_buggy(): copy(4)")
    run_here(project, "--tilewright-write-baseline=known.json").assert_outcomes(passed=1)
    result = run_here(project, "--tilewright-baseline=known.json")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*1 in the baseline*"])


def test_a_finding_at_import_fails_the_run_but_no_test(project):
    project.makepyfile("from kernels import copy\ncopy(4)\ndef test_innocent(): pass")
    result = run_here(project)
    result.assert_outcomes(passed=1)
    assert result.ret == pytest.ExitCode.TESTS_FAILED


def test_a_bad_option_is_a_usage_error(project):
    result = run_here(project, "--tilewright-target=h1000")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*unknown target*"])


def test_it_is_off_and_light_without_the_flag(project):
    project.makepyfile("import sys\ndef test_light(): assert 'torch' not in sys.modules")
    project.runpytest_subprocess(*PLUGIN).assert_outcomes(passed=1)
