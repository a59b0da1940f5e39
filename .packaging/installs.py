"""Installs each package in each way into a fresh environment, and runs its main job there.

It works on a copy of the working tree, in a temporary folder. torch takes gigabytes, so the environments
borrow third-party packages from the one that runs this, through links: all of them while pip resolves,
and then, for the job, only those that the installed packages declare. They never see its snugfit.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
from collections.abc import Iterable
from functools import cache
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1].resolve()
SOURCES = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["uv"]["sources"]
FOLDERS = {"snugfit-all": ".", **{name: source["path"] for name, source in SOURCES.items()}}
WAYS = ("path", "git", "wheel", "sdist")

# What each install may pull in. It is written out, so that a new dependency is a decision.
_ANALYSIS = {"snugfit", "snugfit-fx-tracing", "snugfit-kernels", "snugfit-meta-prop"}
_WHOLE_DEVICE = _ANALYSIS | {"snugfit-autochunk", "snugfit-elixir-chunk"}
NEEDS = {
    "snugfit-all": set(SOURCES),
    "snugfit": set(),
    "snugfit-accelerate": _WHOLE_DEVICE,
    "snugfit-autochunk": _ANALYSIS,
    "snugfit-autoparallel": _ANALYSIS,
    "snugfit-bitsandbytes": {"snugfit"},
    "snugfit-cli": _ANALYSIS | {"snugfit-autochunk", "snugfit-models", "snugfit-monitor"},
    "snugfit-diffusers": _WHOLE_DEVICE,
    "snugfit-elixir-chunk": _ANALYSIS | {"snugfit-autochunk"},
    "snugfit-fx-tracing": {"snugfit"},
    "snugfit-kernels": set(),
    "snugfit-lightning": _WHOLE_DEVICE,
    "snugfit-meta-prop": {"snugfit", "snugfit-kernels"},
    "snugfit-models": {"snugfit"},
    "snugfit-monitor": {"snugfit"},
    "snugfit-transformers": _WHOLE_DEVICE,
    "pytest-snugfit": {"snugfit", "snugfit-monitor"},
}
# What the user of a package has already.
BROUGHT = {
    "snugfit-accelerate": ["accelerate"],
    "snugfit-bitsandbytes": ["bitsandbytes"],
    "snugfit-diffusers": ["diffusers"],
    "snugfit-lightning": ["lightning"],
    "snugfit-transformers": ["accelerate"],  # Its Trainer needs that.
    "pytest-snugfit": ["pytest"],
}


class Failure(Exception):
    pass


def run(*command: str | Path, cwd: Path) -> None:
    hidden = ("PYTHONPATH", "VIRTUAL_ENV", "SNUGFIT_DISABLE_PLUGINS")
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    env["SNUGFIT_CACHE_DIR"] = str(cwd / "cache")
    done = subprocess.run(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode:
        raise Failure(f"{' '.join(map(str, command))} exited with {done.returncode}:\n{done.stdout[-6000:]}")


def by_name(found: Iterable[Distribution]) -> dict[str, Distribution]:
    return {canonicalize_name(each.name): each for each in reversed(list(found))}


@cache
def third_parties() -> dict[str, Distribution]:
    return {name: each for name, each in by_name(distributions()).items() if "snugfit" not in name}


@cache
def top_level(name: str) -> dict[str, Path]:
    """The files and folders that a distribution put in site-packages."""
    distribution = third_parties()[name]
    entries = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
    return {entry: Path(str(distribution.locate_file(entry))) for entry in entries}


def lend(names: Iterable[str], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for entry, target in {key: path for name in names for key, path in top_level(name).items()}.items():
        (folder / entry).symlink_to(target)


def declared(requirements: Iterable[str], installed: dict[str, Distribution]) -> set[str]:
    """Every distribution that the requirements lead to."""
    known = third_parties() | installed
    seen: set[tuple[str, str]] = set()
    waiting = [Requirement(each) for each in requirements]
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                further = map(Requirement, known[name].requires or ())
                waiting += [r for r in further if r.marker is None or r.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def copy_of_the_checkout(scratch: Path) -> Path:
    """A repository whose one commit is the working tree, so that all ways install the same files.

    It is checked out as on Windows, with no links and with CRLF line ends.
    """
    origin, clone = scratch / "origin", scratch / "clone"
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in filter(None, subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")):
        if (ROOT / name).is_file():
            (origin / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, origin / name, follow_symlinks=False)
    git = ("git", "-c", "user.name=installs", "-c", "user.email=installs@invalid", "-c", "commit.gpgsign=no")
    for arguments in (["init"], ["add", "."], ["commit", "--message=Working tree"]):
        run(*git, *arguments, cwd=origin)
    run("git", "clone", "-c", "core.symlinks=false", "-c", "core.autocrlf=true", origin, clone, cwd=scratch)
    return clone


@cache
def wheelhouse(clone: Path) -> Path:
    """As `nox -s build` makes them: each wheel from its sdist."""
    wheels = clone.with_name("wheels")
    for folder in FOLDERS.values():
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", wheels, folder, cwd=clone)
    return wheels


def request(package: str, way: str, clone: Path) -> list[str]:
    """What a user types after `pip install`."""
    folder = FOLDERS[package]
    if way == "path":
        return [str(clone / folder)]
    if way == "git":
        return [f"git+{clone.as_uri()}" + (f"#subdirectory={folder}" if folder != "." else "")]
    # With no index, an sdist is built by the hatchling that the environment borrows.
    kind = ["--only-binary=:all:"] if way == "wheel" else ["--no-binary=:all:", "--no-build-isolation"]
    return ["--no-index", *kind, f"--find-links={wheelhouse(clone)}", package]


def check_what_came(package: str, way: str, installed: dict[str, Distribution]) -> None:
    ours = {name: each for name, each in installed.items() if "snugfit" in name}
    if set(ours) != (expected := NEEDS[package] | {package}):
        raise Failure(f"It installed {sorted(ours)}, and should have installed {sorted(expected)}.")
    for name, each in ours.items():
        if way in ("path", "git") and each.read_text("direct_url.json") is None:
            raise Failure(f"{name} came from an index, and not from the checkout.")
        if paths := [line for line in each.requires or () if Requirement(line).url]:
            raise Failure(f"{name} requires {paths}, which will be gone once the clone is.")
    if package == "snugfit-all" and "pytest" in declared([package], installed):
        raise Failure("It requires pytest.")


def install_and_work(package: str, way: str, clone: Path, folder: Path) -> None:
    environment, borrowed = folder / "venv", folder / "borrowed"
    venv.create(environment, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", vars={"base": environment, "platbase": environment})
    python, packages = Path(paths["scripts"], "python"), Path(paths["purelib"])
    (packages / "borrowed.pth").write_text(f"{borrowed}\n")

    lend(third_parties(), borrowed)
    run(python, "-m", "pip", "install", "--no-compile", *request(package, way, clone), cwd=folder)
    installed = by_name(distributions(path=[str(packages)]))
    check_what_came(package, way, installed)

    lend(declared([package, *BROUGHT.get(package, ())], installed) - set(installed), borrowed)
    jobs = shutil.copy(Path(__file__).with_name("install_jobs.py"), folder)
    away = clone.rename(clone.with_name("away"))  # An install must outlive its source.
    try:
        run(python, jobs, package, cwd=folder)
    finally:
        away.rename(clone)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--package", nargs="+", choices=FOLDERS, default=list(FOLDERS), help="default: all")
    parser.add_argument("--way", nargs="+", choices=WAYS, default=list(WAYS), help="default: all")
    options = parser.parse_args()
    if unlisted := set(FOLDERS) - set(NEEDS):
        parser.error(f"add {sorted(unlisted)} to NEEDS, and a job for each to install_jobs.py")
    failed = []
    with tempfile.TemporaryDirectory(prefix="snugfit-installs-") as scratch:
        clone = copy_of_the_checkout(Path(scratch).resolve())
        for package, way in ((package, way) for way in options.way for package in options.package):
            start, outcome = time.monotonic(), "ok"
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                try:
                    install_and_work(package, way, clone, Path(folder))
                except Failure as failure:
                    failed.append(f"{package} by {way}")
                    outcome = f"FAILED\n{failure}"
            print(f"{package:22}{way:6}{time.monotonic() - start:5.0f} s  {outcome}", flush=True)
    print(f"Failed: {', '.join(failed)}" if failed else "Every install works.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
