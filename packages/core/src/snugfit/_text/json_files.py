"""Reads JSON files within limits. Python's parser takes 25 times a file's size, and recurses as it nests."""

import json
import re
from array import array
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from snugfit._text.sizes import format_size

MOST_BYTES, MOST_DEPTH = 32 << 20, 32

_BLOCK = 1 << 16
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class LimitError(ValueError):
    """Its message completes a sentence that begins with the file's name."""


def read_bytes(path: Path, most_bytes: int = MOST_BYTES) -> bytes:
    with path.open("rb") as stream:
        # One read of the limit would allocate all of it.
        data = b"".join(islice(iter(partial(stream.read, _BLOCK), b""), most_bytes // _BLOCK + 1))
    if len(data) > most_bytes:
        raise LimitError(f"is larger than the limit of {format_size(most_bytes)}")
    return data


def parse(data: bytes) -> Any:
    text = data.decode(json.detect_encoding(data))
    steps = array("b", _STRING.sub("", text).encode().translate(_STEPS, _NOT_BRACKETS))
    if MOST_DEPTH + 1 in accumulate(steps):
        raise LimitError(f"is nested deeper than the limit of {MOST_DEPTH} levels")
    return json.loads(text)
