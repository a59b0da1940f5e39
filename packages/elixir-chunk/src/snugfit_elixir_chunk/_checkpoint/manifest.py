"""The manifest: what a checkpoint holds, and in which files. It carries a checksum of itself."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass

from snugfit import SnugfitError
from snugfit.internal.text import json_files

NAME = "snugfit-training-state.json"
VERSION = 2
# Every version has this envelope, so that any release can tell a newer checkpoint from a damaged one.
# Git and editors on Windows may add the byte order mark and the carriage return.
_ENVELOPE = re.compile(rb'(?:\xef\xbb\xbf)?\{"sha256": "([0-9a-f]{64})", "content": (.*)\}\r?\n', re.DOTALL)


@dataclass(frozen=True)
class FileEntry:
    nbytes: int
    sha256: str


@dataclass(frozen=True)
class WeightEntry:
    shape: list[int]
    steps: int
    rows: list[str]
    """Of optimizer state. A weight that has had no step has none."""


@dataclass(frozen=True)
class ScaleEntry:
    value: float
    good_steps: int


@dataclass(frozen=True)
class ManifestContents:
    weights: dict[str, WeightEntry]
    buffers: dict[str, list[int]]
    """Their shapes."""
    optimizer: str
    groups: list[list[str]]
    """The names of the weights in each."""
    loss_scale: ScaleEntry | None


@dataclass(frozen=True)
class Manifest:
    """The names of its fields, and of theirs, are the format."""

    generation: str
    files: dict[str, FileEntry]
    state: ManifestContents


def encode(manifest: Manifest) -> bytes:
    content = json.dumps({"version": VERSION, **asdict(manifest)}).encode()
    return b'{"sha256": "%s", "content": %s}\n' % (hashlib.sha256(content).hexdigest().encode(), content)


def decode(data: bytes) -> Manifest:
    match = _ENVELOPE.fullmatch(data)
    if match is None or hashlib.sha256(match[2]).hexdigest().encode() != match[1]:
        raise damaged(f"{NAME} does not match its checksum")
    content = json_files.parse(match[2])
    if content["version"] > VERSION:
        raise SnugfitError(
            f"It has format version {content['version']}, and this release reads versions up to {VERSION}. "
            "Upgrade snugfit."
        )
    state = content["state"]
    return Manifest(
        content["generation"],
        {name: FileEntry(**each) for name, each in content["files"].items()},
        ManifestContents(
            {name: WeightEntry(**each) for name, each in state["weights"].items()},
            state["buffers"],
            state["optimizer"],
            state["groups"],
            state["loss_scale"] and ScaleEntry(**state["loss_scale"]),
        ),
    )


def damaged(finding: str) -> SnugfitError:
    return SnugfitError(f"It is damaged: {finding}. Copy it again, or load an earlier one.")
