"""Hatchling, except that pip finds a package's siblings in the same checkout.

No snugfit package is on an index. pip resolves dependencies from `prepare_metadata_for_build_wheel`, so
only the prepared metadata names siblings by file URL; the wheel keeps plain pins and never records a path.
The paths are those of `[tool.uv.sources]`, which uv reads by itself.

The source is `.packaging/sibling_backend.py`. Each package that has siblings links to it, because a
backend must lie inside the project that it builds.
"""

import re
import tempfile
import tomllib
import zipfile
from pathlib import Path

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
    sources = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["tool"]["uv"]["sources"]
    for name, source in sources.items():
        folder = Path(source["path"]).resolve()
        if (folder / "pyproject.toml").is_file():  # An unpacked sdist has no siblings beside it.
            pin = rf"(?m)^Requires-Dist: {re.escape(name)}==[^;\s]+"
            metadata = re.sub(pin, f"Requires-Dist: {name} @ {folder.as_uri()} ", metadata)
    return metadata
