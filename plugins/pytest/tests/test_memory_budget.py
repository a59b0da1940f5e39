"""The marker and the fixture, in a user's own test files."""

import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import snugfit

HEADER = (
    "import pytest, torch, snugfit, unittest\ndef mib(n): return torch.empty(n << 20, dtype=torch.uint8)\n"
)
ONLY_OURS = ("--disable-plugin-autoload", "-p", "pytest_snugfit", "--strict-markers")
MIXED = """
@pytest.mark.memory_budget("3MiB", device="cpu")
@pytest.mark.parametrize("size", [3, 4])
def test_marked(size):
    mib(size)

@pytest.mark.parametrize("size", [1, 2])
def test_block(memory_budget, size):
    kept = mib(9)
    with memory_budget("1MiB", device="cpu") as usage:
        mib(size)
    assert usage.peak_bytes == 2**20
"""


@pytest.fixture
def run(pytester):
    with snugfit.watch(device="cpu"):  # pytester unloads what a run imports, and torch cannot load twice.
        torch.empty(1)

    def run(source, *options):
        pytester.makepyfile(HEADER + source)
        return pytester.runpytest_inprocess(*ONLY_OURS, *options)

    return run


def test_over_budget_fails_with_the_figures(run):
    result = run(MIXED)
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*test_marked[[]4[]]*",
            "The block allocated 4 MiB on cpu at its peak, 1 MiB over its budget of 3 MiB.",
            "*test_block[[]2[]]*",
            '>*with memory_budget("1MiB", device="cpu") as usage:',
            "*allocated 2 MiB on cpu*",
        ]
    )


def test_the_closest_marker_covers_the_body_alone(run):
    run("""
pytestmark = pytest.mark.memory_budget("1MiB", device="cpu")

@pytest.fixture
def large():
    yield mib(9)
    mib(9)

def test_fixtures_are_free(large): mib(1)

@pytest.mark.memory_budget("5MiB", device="cpu")
def test_own_marker_and_a_block(memory_budget):
    with memory_budget("2MiB", device="cpu"): mib(2)
    mib(5)

class TestOld(unittest.TestCase):
    def test_over(self): mib(2)

@pytest.mark.memory_budget(process_budget="2MiB", device="cpu")
def test_whole_process(): pass
""").assert_outcomes(passed=2, failed=2)


def test_a_tests_own_outcome_comes_first(run):
    result = run("""
pytestmark = pytest.mark.memory_budget("1MiB", device="cpu")
def test_fails(): mib(2); raise snugfit.BudgetError("its own")
def test_skips(): mib(2); pytest.skip()

@pytest.fixture
def card(): pytest.skip()

@pytest.mark.memory_budget("1MiB", device="cuda:99")
def test_skipped_by_a_fixture(card): pass
""")
    result.assert_outcomes(failed=1, skipped=2)
    result.stdout.fnmatch_lines(["E*BudgetError: its own"])
    result.stdout.no_fnmatch_line("*over its budget*")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ('("lots")', "Cannot read budget 'lots' as a size"),
        ('("1,500 MB")', "ambiguous"),
        ("", "needs a size"),
        ('("1MiB", devise="cpu")', "unexpected keyword argument 'devise'"),
        ('("1MiB", device="gpu")', "Cannot read device 'gpu'"),
    ],
)
def test_a_bad_marker_is_that_tests_error(run, arguments, message):
    result = run(f"@pytest.mark.memory_budget{arguments}\ndef test_bad(): pass\ndef test_other(): pass")
    result.assert_outcomes(errors=1, passed=1)
    assert message in result.stdout.str() and "During handling" not in result.stdout.str()


def test_the_readmes_example_passes(run):
    readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    run(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]).assert_outcomes(passed=2)


def test_it_loads_by_itself_and_without_torch(pytester):
    pytester.makepyfile("import sys\ndef test_it(memory_budget): assert 'torch' not in sys.modules")
    pytester.runpytest_subprocess("-p", "no:hypothesispytest", timeout=120).assert_outcomes(passed=1)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_under_xdist(run, pytester, workers):
    where = f"\ndef test_in_a_worker(): import os; assert os.getpid() != {os.getpid()}"
    result = run(MIXED + where, "-p", "xdist", f"-n{workers}", "--junitxml=out.xml", "-ojunit_family=xunit1")
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(["*1 MiB over its budget of 3 MiB*"])
    properties = ElementTree.parse(pytester.path / "out.xml").iterfind(
        ".//property[@name='memory_peak_bytes']"
    )
    assert sorted(int(each.get("value")) >> 20 for each in properties) == [1, 2, 3, 4]
