"""The repository as git checks it out on Windows and macOS. `nox -s installs` installs from such a clone."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECTS = [ROOT / "pyproject.toml", *ROOT.glob("[kp]*/pyproject.toml"), *ROOT.glob("p*/*/pyproject.toml")]
NOT_OURS = re.compile(r"\.git|\.venv|\.nox|\..*_cache|\.hypothesis|__pycache__|dist")


def paths():
    for top in ("packages", "plugins", "kernels", "integration_tests", "benchmarks", "docs", ".packaging"):
        for folder, folders, files in os.walk(ROOT / top):
            folders[:] = [each for each in folders if not NOT_OURS.fullmatch(each)]
            yield from (Path(folder, each) for each in (*folders, *files))


def test_every_file_survives_a_checkout_on_windows():
    found = list(paths())
    assert ROOT / "packages/monitor/sibling_backend.py" in found
    assert [each for each in found if each.is_symlink()] == []
    assert [each for each in found if re.search(r'[<>:"|?*\\]|^(aux|con|nul|prn)(\.|$)', each.name)] == []
    assert len({str(each).lower() for each in found}) == len(found)


def test_each_package_reaches_the_one_backend(tmp_path):
    stubs = sorted(ROOT.glob("p*/*/sibling_backend.py"))
    assert len({each.read_text("utf-8") for each in stubs}) == 1
    program = (
        "import sys, sibling_backend; print(sibling_backend.prepare_metadata_for_build_wheel(sys.argv[1]))"
    )
    name = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=stubs[0].parent, text=True)
    metadata = (tmp_path / name.strip() / "METADATA").read_text("utf-8")
    assert f"Requires-Dist: snugfit @ {(ROOT / 'packages/core').resolve().as_uri()}" in metadata


@pytest.mark.parametrize("project", PROJECTS, ids=lambda each: each.parent.relative_to(ROOT).as_posix())
def test_no_package_downgrades_torch(project):
    needs = map(Requirement, tomllib.loads(project.read_text("utf-8"))["project"]["dependencies"])
    assert all("99.0" in each.specifier for each in needs if each.name == "torch")
