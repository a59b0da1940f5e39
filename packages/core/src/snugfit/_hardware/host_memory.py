"""How much of the host's memory this process can still take.

Containers, Slurm and systemd limit a process through its control group. Every group above that one has a
limit too, which its other members share, so the tightest of them all counts.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil  # type: ignore[import-untyped, unused-ignore]

ROOT = Path("/")


@dataclass(frozen=True)
class _Version:
    """The names that one version of control groups uses."""

    file_system: str
    controller: str
    usual_mount: str
    limit_files: tuple[str, ...]
    usage_file: str
    idle_field: str


_VERSIONS = (
    # Past memory.high a process is not killed, but it is throttled almost to a halt.
    _Version(
        "cgroup2", "", "/sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", "inactive_file"
    ),
    _Version(
        "cgroup",
        "memory",
        "/sys/fs/cgroup/memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)
# Version 1 writes "no limit" as the largest multiple of the page size.
_NO_LIMIT = 1 << 62


def free_host_bytes() -> int | None:
    """None where the system does not say, as in a sandbox that hides `/proc`."""
    memberships, mounts = _read(ROOT / "proc/self/cgroup"), _read(ROOT / "proc/self/mountinfo")
    found = [
        free
        for version in _VERSIONS
        for folder in _groups(version, memberships, mounts)
        if (free := _free_in_group(version, folder)) is not None
    ]
    with suppress(OSError):
        found.append(psutil.virtual_memory().available)
    return min(found, default=None)


def _groups(version: _Version, memberships: str, mounts: str) -> Iterator[Path]:
    """The folders of this process's group, and of those above it that can be seen."""
    lines = (line.split(":", 2) for line in memberships.splitlines())
    paths = (path for _, controllers, path in lines if version.controller in controllers.split(","))
    own = PurePosixPath(next(paths, "/"))
    for mount, top in _mounts(version, mounts).items():
        # A container mounts only its own part of the tree, and may yet be told its path in the whole.
        below = own.relative_to(top).parts if own.is_relative_to(top) and ".." not in own.parts else ()
        for depth in range(len(below) + 1):
            yield ROOT.joinpath(mount.lstrip("/"), *below[:depth])


def _mounts(version: _Version, mounts: str) -> dict[str, str]:
    """Each place where the tree is mounted, with the group that lies at its top."""
    found = {version.usual_mount: "/"}
    for line in mounts.splitlines():
        place, is_match, options = line.partition(f" - {version.file_system} ")
        if is_match and version.controller in ("", *options.split()[-1].split(",")):
            top, mount = (_unescaped(each) for each in place.split()[3:5])
            found[mount] = top
    return found


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _free_in_group(version: _Version, folder: Path) -> int | None:
    """None if it has no limit. Files that are cached but idle are given back on demand."""
    limits = [int(text) for name in version.limit_files if (text := _read(folder / name).strip()).isdigit()]
    if not limits:
        return None
    fields = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    # Version 1 also tells the limit of the groups above, which a container cannot see.
    limit = min(*limits, int(fields.get("hierarchical_memory_limit", _NO_LIMIT)))
    used = int(_read(folder / version.usage_file) or 0) - int(fields.get(version.idle_field, 0))
    return max(limit - max(used, 0), 0) if limit < _NO_LIMIT else None


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape")
    except OSError:
        return ""
