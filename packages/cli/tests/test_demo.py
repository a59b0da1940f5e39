import json
import re
import subprocess
import sys
from importlib.metadata import entry_points

import pytest
from typer.testing import CliRunner

from snugfit._text.sizes import parse_size
from snugfit_cli._app import app, main

SMALL = ("--sequences", "32", "--residues", "64")


def demo(*options):
    return CliRunner().invoke(app, ["demo", *options], catch_exceptions=False)


def figures(result):
    """Eager's peak, the fitted peak and the error, as printed."""
    assert result.exit_code == 0, result.output
    table = result.stdout[result.stdout.rindex("fitted / eager") :]
    eager, fitted = re.search(r"peak memory +([\d.]+ \w+) +([\d.]+ \w+)", table).groups()
    assert re.search(r"time +[\d.e+]+ m?s +[\d.e+]+ m?s", table)
    return parse_size(eager), parse_size(fitted), float(re.search(r"largest error +(\S+)", table)[1])


def test_the_default_demo_needs_a_third_of_the_memory_for_the_same_results(device):
    eager, fitted, error = figures(demo("--device", device))
    assert 0 < fitted <= eager / 3 * 1.02  # Printed sizes are rounded.
    assert error < 1e-4


def test_a_chosen_budget_holds_and_the_code_has_loops(device):
    result = demo("--device", device, "--budget", "20 MiB", "--code", *SMALL)
    eager, fitted, error = figures(result)
    assert fitted <= 20 * 2**20 < eager
    assert error < 1e-4
    assert re.search(r"for \w+ in ", result.stdout)


@pytest.mark.slow
def test_the_default_budget_works_for_tiny_sizes():
    data = json.loads(demo("--device", "cpu", "--sequences", "1", "--residues", "2", "--json").stdout)
    assert data["sizes"] == {"sequences": 1, "residues": 2}
    assert data["results"]["largest_error"] < 1e-4


def test_an_impossible_budget_is_refused_with_a_hint():
    result = demo("--device", "cpu", "--budget", "20", *SMALL)
    assert result.exit_code == 1
    assert "did you mean" in result.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--budget", "lots"], "Cannot read --budget 'lots'"),
        (["--budget", "1,500 MB"], "ambiguous"),
        (["--budget=-1GB"], "must be positive"),
        (["--device", "gpu"], "Cannot read device 'gpu'"),
        (["--device", "cuda:99"], "Cannot watch cuda:99"),
        (["--device", "meta"], "does not support"),
        (["--residues", "0"], "--residues"),
        (["--device", "cpu", "--sequences", "1000000000", "--residues", "1000000"], "out of memory"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(options, cause):
    result = demo(*options)
    assert result.exit_code == 2
    assert cause in result.stderr


@pytest.mark.parametrize("command", [[], ["estimate"]])
def test_help_imports_nothing_slow(command):
    python = [sys.executable, "-X", "importtime", "-m", "snugfit_cli"]
    result = subprocess.run([*python, *command, "--help"], capture_output=True, text=True, check=True)
    assert "evoformer" in result.stdout.lower()
    assert not re.search(r"(?m)\| +(torch|numpy|transformers|rich.markdown)$", result.stderr)


def test_the_installed_command_is_this_one():
    assert entry_points(group="console_scripts")["snugfit"].load() is main
