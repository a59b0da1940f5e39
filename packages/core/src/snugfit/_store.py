"""Keeps JSON in the user's cache folder. Any entry may be lost, so no failure here is an error.

Each entry is one file, which is renamed into place, so processes share the folder with no lock.
"""

import hashlib
import json
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

FOLDER_VARIABLE, OFF_VARIABLE = "SNUGFIT_CACHE_DIR", "SNUGFIT_DISABLE_CACHE"
MOST_BYTES, _MOST_FILES = 64 << 20, 2000
_VERSION = 1
# The folder may hold the user's own files too. A draft is what a killed process leaves.
_OURS = re.compile(r"[0-9a-f]{64}(\.json|\.[0-9a-f]{32}\.draft)")


def is_on() -> bool:
    return os.environ.get(OFF_VARIABLE, "") in ("", "0")


def folder() -> Path:
    if given := os.environ.get(FOLDER_VARIABLE):
        return Path(os.path.expanduser(given), "plans")
    from platformdirs import user_cache_path

    return user_cache_path("snugfit", appauthor=False) / "plans"


def read(key: str) -> dict[str, Any] | None:
    """What was written under `key`, which is a SHA-256 in hexadecimal; None if that is not there whole."""
    path = folder() / f"{key}.json"
    with suppress(OSError, ValueError, RecursionError):
        if is_on() and path.is_file() and path.stat().st_size <= MOST_BYTES:
            entry = json.loads(path.read_bytes())
            if isinstance(entry, dict) and entry == _entry(key, data := entry.get("data")):
                with suppress(OSError):
                    path.touch()
                return data
    return None


def write(key: str, data: dict[str, Any]) -> None:
    if not is_on():
        return
    draft = folder() / f"{key}.{uuid.uuid4().hex}.draft"
    with suppress(OSError):
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(_compact(_entry(key, data)), "ascii")
            draft.replace(draft.with_name(f"{key}.json"))
        finally:
            draft.unlink(missing_ok=True)
        total = 0
        for count, (path, size) in enumerate(files(), 1):
            if (total := total + size) > MOST_BYTES or count > _MOST_FILES:
                path.unlink(missing_ok=True)


def files() -> list[tuple[Path, int]]:
    """Ours, each with its size, from the one that was used last."""
    found = []
    for path in folder().glob("*"):
        with suppress(FileNotFoundError):  # Another process has just removed it.
            found += [(path, path.stat())] if _OURS.fullmatch(path.name) else []
    return [(path, about.st_size) for path, about in sorted(found, key=lambda each: -each[1].st_mtime_ns)]


def _entry(key: str, data: Any) -> dict[str, Any]:
    """The checksum covers the key, so an entry does not pass under another's name."""
    checksum = hashlib.sha256(_compact([key, data]).encode()).hexdigest()
    return {"version": _VERSION, "checksum": checksum, "data": data}


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
