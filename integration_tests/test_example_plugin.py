"""`plugins/example` as a third party would ship it: built, installed apart, and shown in the manual."""

import ast
import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import entry_points
from inspect import signature
from pathlib import Path

import snugfit
from snugfit import _hookspecs

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "plugins/example"


def run(*command, cwd):
    # Its ranks are forked, which OpenMP's threads do not survive.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env |= {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_installed_from_its_wheel_its_operator_is_chunked_and_sharded(tmp_path):
    assert not entry_points(group="snugfit", name="snugfit-example"), "it must not be installed here"
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=EXAMPLE)
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", vars={"base": environment, "platbase": environment})
    borrowed = "".join(f"import site; site.addsitedir({each!r})\n" for each in site.getsitepackages())
    Path(paths["purelib"], "borrowed.pth").write_text(borrowed)
    python = Path(paths["scripts"], "python")
    run(python, "-m", "pip", "install", "--no-index", "--no-deps", *tmp_path.glob("*.whl"), cwd=tmp_path)

    listed = json.loads(run(python, "-m", "snugfit_cli", "plugins", "--json", cwd=tmp_path))["plugins"]
    assert (listed[0]["name"], listed[0]["status"]) == ("snugfit-example", "loaded")
    shutil.copytree(EXAMPLE / "tests", tmp_path / "tests")
    report = run(python, "-m", "pytest", "-v", "tests", cwd=tmp_path)
    for name in ("the_operator_is_chunked", "each_of_two_ranks_does_half_of_the_work"):
        assert re.search(rf"test_{name}\S* PASSED", report), report


def test_it_imports_only_public_names():
    public = {"snugfit": snugfit.__all__, "snugfit.plugin": snugfit.plugin.__all__}
    used = set()
    for path in EXAMPLE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                used |= {(node.module, each.name) for each in node.names}
            elif isinstance(node, ast.Import):
                used |= {(each.name, None) for each in node.names}
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "snugfit":
                used.add(("snugfit", node.attr))
    ours = [(module, name) for module, name in used if re.match("snugfit(?!_example)", module)]
    assert ours and [(m, name) for m, name in ours if m not in public or name not in (None, *public[m])] == []


def test_the_manual_shows_the_real_files():
    page = (ROOT / "docs/plugins.md").read_text("utf-8")
    shown = re.findall(r"\]\(\.\./(plugins/example/[^)]+)\):\n\n```(?:py|toml)\n(.*?)```", page, re.DOTALL)
    assert len(shown) == len(re.findall(r"```(?:py|toml)\n", page)) > 0
    assert [path for path, code in shown if code not in (ROOT / path).read_text("utf-8")] == []


def test_the_manual_lists_every_hook():
    page = (ROOT / "docs/plugins.md").read_text("utf-8")
    hooks = {name: each for name, each in vars(_hookspecs).items() if name.startswith("snugfit_")}
    expected = {f"{name}({', '.join(signature(each).parameters)})" for name, each in hooks.items()}
    assert set(re.findall(r"(?m)^\| `(snugfit_\w+\(.*?\))` \|", page)) == expected


def test_the_guide_for_contributors_shows_the_real_files():
    page = (ROOT / "docs/CONTRIBUTING.md").read_text("utf-8")
    shown = re.findall(r"\]\(\.\./([^)]+\.py)\):\n\n((?:```py\n.*?```\n\n)+)", page, re.DOTALL)
    blocks = [(path, code) for path, run in shown for code in re.findall(r"```py\n(.*?)```", run, re.DOTALL)]
    assert len(blocks) == page.count("```py\n") > 0
    assert [path for path, code in blocks if code not in (ROOT / path).read_text("utf-8")] == []
