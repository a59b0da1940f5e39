"""Hatchling, except that pip finds a package's siblings in the same checkout.

No snugfit package is on an index. pip resolves dependencies from `prepare_metadata_for_build_wheel`, so
only the prepared metadata names siblings by file URL; the wheel keeps plain pins and never records a path.
The paths are those of `[tool.uv.sources]`, which uv reads by itself.

A backend must lie inside the project that it builds, so each package that has siblings imports this from its
`sibling_backend.py`. A link would not do: on Windows, git checks one out as a text file.
"""

import hashlib
import re
import tempfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any

from hatchling.build import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def prepare_metadata_for_build_wheel(directory: str, config_settings: object = None) -> str:
    return _prepare_metadata(directory, sibling_urls=True)


def prepare_metadata_for_build_editable(directory: str, config_settings: object = None) -> str:
    # pip finds a conflict between a sibling's URL and the same sibling installed as editable, so packages
    # keep their pins. The root, where the backend's source is, is installed with no others named.
    return _prepare_metadata(directory, sibling_urls=Path(".packaging").is_dir())


def _prepare_metadata(directory: str, *, sibling_urls: bool) -> str:
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(Path(scratch, build_wheel(scratch))) as wheel,
    ):
        members = [name for name in wheel.namelist() if ".dist-info/" in name]
        wheel.extractall(directory, members)
    dist_info = members[0].partition("/")[0]
    if sibling_urls:
        metadata = Path(directory, dist_info, "METADATA")
        metadata.write_text(_with_sibling_urls(metadata.read_text("utf-8")), "utf-8")
    return dist_info


def _with_sibling_urls(metadata: str) -> str:
    for name, folder in _siblings(Path()).items():
        pin = rf"(?m)^Requires-Dist: {re.escape(name)}==[^;\s]+"
        metadata = re.sub(pin, f"Requires-Dist: {name} @ {_url(folder)} ", metadata)
    # pip may take a sibling's wheel from its cache, and that has only pins. So name what it needs too.
    lines = (f"Requires-Dist: {name} @ {_url(folder)}\n" for name, folder in sorted(_needed(Path()).items()))
    added = "".join(line for line in lines if line.strip() not in metadata)
    return metadata.replace("Requires-Dist: ", added + "Requires-Dist: ", 1)


def _project(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))


def _siblings(folder: Path) -> dict[str, Path]:
    """An unpacked sdist has none beside it."""
    sources = _project(folder).get("tool", {}).get("uv", {}).get("sources", {})
    folders = {name: (folder / source["path"]).resolve() for name, source in sources.items()}
    return {name: each for name, each in folders.items() if (each / "pyproject.toml").is_file()}


def _needed(folder: Path) -> dict[str, Path]:
    pinned = {each.partition("==")[0] for each in _project(folder)["project"]["dependencies"]}
    direct = {name: each for name, each in _siblings(folder).items() if name in pinned}
    return direct | {name: each for sibling in direct.values() for name, each in _needed(sibling).items()}


def _url(folder: Path) -> str:
    """pip takes a folder with a hyphen for a release, and would reuse its wheel after the code has changed.

    A query with no value is a part of the cache's key, but does not make it another place.
    """
    if "-" not in folder.name:
        return folder.as_uri()
    files = [folder / "pyproject.toml", *sorted((folder / "src").rglob("*.py"))]
    contents = [(each.relative_to(folder).as_posix(), each.read_bytes()) for each in files]
    return f"{folder.as_uri()}?{hashlib.sha256(repr(contents).encode()).hexdigest()[:16]}"
