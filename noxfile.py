"""Development tasks. `nox` alone runs lint, types and tests; `nox -l` lists the rest.

torch takes gigabytes, so the sessions share one environment: the active virtual environment, or else
`.venv`. Every package is installed there in editable mode, again whenever a `pyproject.toml` changes.
`oldest` and `cpu_build` need another torch, and `docs` and `build` none, so those have their own.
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
SCRIPTS = "Scripts" if os.name == "nt" else "bin"
OLDEST = ("torch==2.11.*", "torchvision==0.26.*")
# PyPI's torch for Linux is built with CUDA. conda-forge's has none, like torch on macOS.
CPU_BUILD = ("pytorch>=2.11", "pytorch=*=cpu*", "torchvision")
LIBRARIES = ("gpytorch", "mace-torch", "torchao", "einops", "einx")
IN_PARALLEL = ("--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal")


def install(session: nox.Session, environment: Path, pins: tuple[str, ...]) -> None:
    projects = [(folder, (folder / "pyproject.toml").read_bytes()) for folder in (ROOT, *PACKAGES)]
    digest = hashlib.sha256(repr([*projects, *pins]).encode()).hexdigest()
    stamp = environment / "snugfit-workspace.sha256"
    if stamp.is_file() and stamp.read_text() == digest:
        return
    if not (environment / SCRIPTS).is_dir():
        session.run(sys.executable, "-m", "venv", environment)
    pip = (environment / SCRIPTS / "python", "-m", "pip", "install")
    extras = PROJECT["project"]["optional-dependencies"]
    editable = [f"--editable={package}" for package in PACKAGES]
    # One build environment for all the packages, in place of one each.
    session.run(*pip, "--quiet", *PROJECT["build-system"]["requires"], "editables")
    wanted = [*pins, *editable, *extras["dev"], *extras["test"]]
    session.run(*pip, "--no-build-isolation", "--no-compile", *wanted)
    stamp.write_text(digest)


def run(
    session: nox.Session,
    program: str,
    *args: str | Path,
    environment: Path = ENVIRONMENT,
    pins: tuple[str, ...] = (),
) -> None:
    install(session, environment, pins)
    scripts = environment / SCRIPTS
    path = os.pathsep.join([str(scripts), os.environ.get("PATH", "")])
    # Nothing was compiled at install, so without a cache each process of the tests compiles torch anew.
    session.run(scripts / program, *args, env={"PATH": path, "PYTHONDONTWRITEBYTECODE": None})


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
    run(session, "pytest", *IN_PARALLEL, *session.posargs)


@nox.session(venv_backend="venv", reuse_venv=True)
def oldest(session: nox.Session) -> None:
    """Run the CPU tests on the oldest supported torch, in .nox/oldest. Arguments after `--` go to pytest."""
    own = {"environment": Path(session.virtualenv.location).resolve(), "pins": OLDEST}
    run(session, "python", "-c", "import torch; print('torch', torch.__version__)", **own)
    run(session, "pytest", *IN_PARALLEL, *session.posargs, **own)


@nox.session(venv_backend="micromamba|mamba|conda", python="3.12", reuse_venv=True)
def cpu_build(session: nox.Session) -> None:
    """Run the CPU tests on a torch that was built without CUDA. Arguments after `--` go to pytest."""
    session.conda_install("--override-channels", *CPU_BUILD, channel="conda-forge")
    environment = Path(session.virtualenv.location).resolve()
    check = "import torch; print('torch', torch.__version__); assert not torch.backends.cuda.is_built()"
    run(session, "python", "-c", check, environment=environment)
    run(session, "pytest", *IN_PARALLEL, *session.posargs, environment=environment)


@nox.session
def operators(session: nox.Session) -> None:
    """Hold the predicted memory of torch's operators against the measured. `-- --gpu` adds CUDA."""
    run(session, "pytest", "--slow", "packages/meta-prop/tests/test_operator_sweep.py", *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fit random programs and torch's samples of its operators, and compare them with eager."""
    kinds = ("random_programs", "random_training", "random_sizes", "random_kernels", "operator_samples")
    files = (f"packages/autochunk/tests/test_{kind}.py" for kind in kinds)
    run(session, "pytest", "--slow", *IN_PARALLEL, *files, *session.posargs)


@nox.session
def meshes(session: nox.Session) -> None:
    """Run the long tests of sharding, with every strategy, on up to four real ranks."""
    patterns = ("test_mesh*.py", "test_shard*.py", "test_rank_failures.py")
    files = sorted(path for each in patterns for path in (ROOT / "integration_tests").glob(each))
    run(session, "pytest", "--slow", "-m", "slow", *files, *session.posargs)


@nox.session
def cards(session: nox.Session) -> None:
    """Compile the kernels for each generation of GPUs, from Ampere to Blackwell. It needs none of them."""
    run(session, "python", "kernels/tests/compile_ahead.py")
    generated = "packages/autochunk/tests/test_generated_kernels_on_cards.py"
    run(session, "pytest", "--slow", *IN_PARALLEL, generated, *session.posargs)


@nox.session
def libraries(session: nox.Session) -> None:
    """Install torchao, MACE, GPyTorch and Boltz, and fit their models and those of the quick tests."""
    run(session, "python", "-m", "pip", "install", "--quiet", *LIBRARIES)
    # Boltz pins old versions of much that its layers do not use.
    run(session, "python", "-m", "pip", "install", "--quiet", "--no-deps", "boltz")
    run(session, "pytest", "--slow", "integration_tests/test_other_libraries.py", *session.posargs)


@nox.session
def architectures(session: nox.Session) -> None:
    """Fit small models of transformers, timm and diffusers. `-- --only llama` chooses some."""
    run(session, "python", "-m", "benchmarks.architectures.sweep", *session.posargs)


@nox.session
def browser(session: nox.Session) -> None:
    """Run the tests that open the memory picture in a browser. They fail where there is none."""
    run(session, "pytest", "--browser", "-m", "browser", *session.posargs)


@nox.session
def installs(session: nox.Session) -> None:
    """Install each package in each way, and run its main job. `-- --help` says how to choose some."""
    run(session, "python", ".packaging/installs.py", *session.posargs)


@nox.session
def gpu(session: nox.Session) -> None:
    """Run the CUDA tests, one at a time. They fail where there is no GPU."""
    run(session, "pytest", "--gpu", "-m", "gpu", *session.posargs)


@nox.session(venv_backend="venv", reuse_venv=True)
def build(session: nox.Session) -> None:
    """Build every package's sdist, and a wheel from it, into dist/, and check them with twine."""
    session.install("--quiet", *PROJECT["build-system"]["requires"], *PROJECT["dependency-groups"]["build"])
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    for folder in (*PACKAGES, ROOT):
        session.run("python", "-m", "build", "--no-isolation", "--outdir", ROOT / "dist", folder, silent=True)
    session.run("twine", "check", "--strict", *sorted((ROOT / "dist").iterdir()))


@nox.session(venv_backend="venv", reuse_venv=True)
def docs(session: nox.Session) -> None:
    """Build the manual into site/, and fail on a broken link. `-- serve` shows it in a browser."""
    session.install("--quiet", *PROJECT["dependency-groups"]["docs"])
    session.run("mkdocs", *(session.posargs or ["build"]), "--config-file", ROOT / ".mkdocs/mkdocs.yml")


@nox.session
def demo(session: nox.Session) -> None:
    """Run `snugfit demo`."""
    run(session, "snugfit", "demo", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Run the benchmarks. Arguments after `--` go to benchmarks/run.py."""
    run(session, "python", "-m", "pip", "install", "--quiet", "matplotlib>=3.8")
    run(session, "python", "benchmarks/run.py", *session.posargs)
