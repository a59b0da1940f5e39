"""Development tasks. `nox` alone runs lint, types and tests; `nox -l` lists the rest.

torch takes gigabytes, so the sessions share one environment: the active virtual environment, or else
`.venv`. Every package is installed there in editable mode, again whenever a `pyproject.toml` changes.
"""

import hashlib
import os
import shutil
import sys
import tomllib
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "none"

ROOT = Path(__file__).parent.resolve()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PACKAGES = [ROOT / source["path"] for source in PROJECT["tool"]["uv"]["sources"].values()]
ENVIRONMENT = Path(os.environ.get("VIRTUAL_ENV") or ROOT / ".venv")
SCRIPTS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")


def install(session: nox.Session) -> None:
    projects = [(folder, (folder / "pyproject.toml").read_bytes()) for folder in (ROOT, *PACKAGES)]
    digest = hashlib.sha256(repr(projects).encode()).hexdigest()
    stamp = ENVIRONMENT / "snugfit-workspace.sha256"
    if stamp.is_file() and stamp.read_text() == digest:
        return
    if not SCRIPTS.is_dir():
        session.run(sys.executable, "-m", "venv", ENVIRONMENT)
    pip = (SCRIPTS / "python", "-m", "pip", "install")
    extras = PROJECT["project"]["optional-dependencies"]
    editable = [f"--editable={package}" for package in PACKAGES]
    # One build environment for all the packages, in place of one each.
    session.run(*pip, "--quiet", *PROJECT["build-system"]["requires"], "editables")
    session.run(*pip, "--no-build-isolation", "--no-compile", *editable, *extras["dev"], *extras["test"])
    stamp.write_text(digest)


def run(session: nox.Session, program: str, *args: str | Path) -> None:
    install(session)
    path = os.pathsep.join([str(SCRIPTS), os.environ.get("PATH", "")])
    # Nothing was compiled at install, so without a cache each process of the tests compiles torch anew.
    session.run(SCRIPTS / program, *args, env={"PATH": path, "PYTHONDONTWRITEBYTECODE": None})


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting and which package imports which."""
    run(session, "ruff", "check", ".")
    run(session, "ruff", "format", "--check", ".")
    run(session, "lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Run strict mypy on the source."""
    run(session, "mypy", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the CPU tests in parallel. Arguments after `--` go to pytest."""
    run(session, "pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal", *session.posargs)


@nox.session
def gpu(session: nox.Session) -> None:
    """Run the CUDA tests, one at a time. They fail where there is no GPU."""
    run(session, "pytest", "--gpu", "-m", "gpu", *session.posargs)


@nox.session
def build(session: nox.Session) -> None:
    """Build every package's sdist, and a wheel from it, into dist/."""
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    for folder in (*PACKAGES, ROOT):
        run(session, "python", "-m", "build", "--no-isolation", "--outdir", ROOT / "dist", folder)


@nox.session
def demo(session: nox.Session) -> None:
    """Run `snugfit demo`."""
    run(session, "snugfit", "demo", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Run the benchmarks. Arguments after `--` go to benchmarks/run.py."""
    run(session, "python", "benchmarks/run.py", *session.posargs)
