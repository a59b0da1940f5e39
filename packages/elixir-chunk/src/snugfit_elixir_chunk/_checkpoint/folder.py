"""A checkpoint's folder. Each save fills a new generation, and one rename makes that the current one."""

import errno
import hashlib
import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from snugfit import SnugfitError
from snugfit.internal.text import json_files
from snugfit_elixir_chunk._checkpoint.manifest import NAME, FileEntry, Manifest, damaged, decode, encode

OBJECTS, METADATA = "objects.pt", ".metadata"
_PENDING = "manifest.tmp"
_GENERATION = re.compile(r"snugfit-[0-9a-f]{16}")
_OURS = re.compile(r"__\d+_0\.distcp|\.metadata(\.tmp)?|objects\.pt|manifest\.tmp")


def data_file(rank: int) -> str:
    """As torch.distributed.checkpoint names it."""
    return f"__{rank}_0.distcp"


def locate(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise SnugfitError("The path must be a folder of a mounted file system, not a URL.")
    return Path(path)


def read_manifest(root: Path) -> Manifest:
    try:
        manifest = decode(json_files.read_bytes(root / NAME))
    except (FileNotFoundError, NotADirectoryError):
        raise SnugfitError(f"{NAME} is missing. Give a folder that a save has finished in.") from None
    except json_files.LimitError as error:
        raise damaged(f"{NAME} {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(f"{NAME} is not a manifest ({type(error).__name__}: {error})") from error
    if not _GENERATION.fullmatch(manifest.generation) or not all(map(_OURS.fullmatch, manifest.files)):
        raise damaged(f"{NAME} names files that are no part of a checkpoint")
    return manifest


def start_generation(root: Path) -> str:
    """First frees the space that killed saves have taken, if it is certain which those are."""
    created = [each for each in (root, *root.parents) if not each.exists()]
    root.mkdir(parents=True, exist_ok=True)
    for each in created:
        _sync_folder(each.parent)
    with suppress(SnugfitError):
        remove_others(root, read_manifest(root).generation)
    (root / (name := f"snugfit-{secrets.token_hex(8)}")).mkdir()
    return name


def write(file: Path, data: bytes) -> None:
    with file.open("xb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def describe(file: Path) -> FileEntry:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
        return FileEntry(stream.tell(), digest)


def verify(root: Path, manifest: Manifest, summed: Iterable[str]) -> None:
    """Every file opens and has its length. Those in `summed` are read through."""
    folder = root / manifest.generation
    for name, entry in manifest.files.items():
        try:
            with (folder / name).open("rb") as stream:
                nbytes = stream.seek(0, os.SEEK_END)
        except FileNotFoundError:
            raise damaged(f"{folder.name}/{name} is missing") from None
        if nbytes != entry.nbytes:
            raise damaged(f"{folder.name}/{name} has {nbytes} bytes instead of {entry.nbytes}")
    for name in summed:
        if describe(folder / name) != manifest.files[name]:
            raise damaged(f"{folder.name}/{name} does not match its checksum")


def commit(root: Path, manifest: Manifest) -> None:
    """All that the manifest names is on disk before it is, and it is before anything older goes."""
    folder = root / manifest.generation
    write(folder / _PENDING, encode(manifest))
    _sync_folder(folder)
    _sync_folder(root)
    os.replace(folder / _PENDING, root / NAME)
    _sync_folder(root)
    remove_others(root, manifest.generation)


def remove_others(root: Path, current: str) -> None:
    for each in list(root.iterdir()):
        if each.name != current and _GENERATION.fullmatch(each.name) and not each.is_symlink():
            remove(each)


def remove(generation: Path) -> None:
    """Only files that a save writes. What cannot be removed now is tried again by the next save."""
    with suppress(OSError):
        for file in [each for each in generation.iterdir() if _OURS.fullmatch(each.name)]:
            file.unlink(missing_ok=True)
        generation.rmdir()


def _sync_folder(folder: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot.
            raise
    finally:
        os.close(descriptor)
