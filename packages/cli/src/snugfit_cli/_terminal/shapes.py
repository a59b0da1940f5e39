"""Shapes and sizes, read as people type them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from snugfit import SnugfitError

_DTYPES = {
    "float32": ("fp32", "f32", "float"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float64": ("fp64", "f64", "double"),
    "int64": ("i64", "long"),
    "int32": ("i32", "int"),
    "int16": ("i16", "short"),
    "int8": ("i8",),
    "uint8": ("u8",),
    "bool": (),
}
_SPELLINGS = {each: name for name, others in _DTYPES.items() for each in (name, *others)}
_DTYPE = rf"(?:torch\.)?(?i:{'|'.join(sorted(_SPELLINGS, key=len, reverse=True))})"
_INPUT = re.compile(
    rf"(?:(?P<name>[A-Za-z_]\w*)\s*=\s*)?(?:(?P<before>{_DTYPE})(?:\s*:\s*|\s+|(?=[\[(])))?"
    rf"(?P<shape>[^:=]*?)(?:\s*:\s*(?P<after>[\w.]+)|[\s,]+(?P<spaced>{_DTYPE}))?"
)
_BRACKETS = re.compile(r"(?:torch\.Size)?\(\[(.*)\]\)|\((.*)\)|\[(.*)\]")
_NUMBER = re.compile(r"\d+(_\d+)*")
_EXAMPLES = "Write it as 1x3x224x224, 1,3,224,224 or '(1, 3, 224, 224)', or in full as input_ids=1x512:int64."

Dims = tuple[int | str, ...]
"""A shape, in which a name stands for a size that is chosen later."""


@dataclass(frozen=True)
class Input:
    name: str | None
    dims: Dims
    dtype: str | None


def parse_input(text: str) -> Input:
    """
    >>> parse_input("ids=1xNx3:long")
    Input(name='ids', dims=(1, 'N', 3), dtype='int64')
    """
    if (match := _INPUT.fullmatch(text.strip())) is None:
        raise SnugfitError(f"Cannot read --input {text!r} as a shape. {_EXAMPLES}")
    dtype = match["before"] or match["after"] or match["spaced"]
    return Input(match["name"], _dims(match["shape"].strip(), text), dtype and parse_dtype(dtype, "--input"))


def _dims(shape: str, text: str) -> Dims:
    if bracketed := _BRACKETS.fullmatch(shape):
        shape = "".join(bracketed.groups("")).strip()
        if not shape:
            return ()
    # A name may hold an x only where the x is not the separator.
    has_others = re.search(r"[,×*]", shape) or (" " in shape and not re.search(r"(?i)(\d|\s)x", shape))
    parts = re.split(r"\s*[,×*]\s*|\s+" if has_others else r"\s*[xX]\s*", shape.removesuffix(","))
    if not all(_NUMBER.fullmatch(part) or part.isidentifier() for part in parts):
        raise SnugfitError(f"Cannot read --input {text!r} as a shape. {_EXAMPLES}")
    dims = tuple(part if part.isidentifier() else int(part) for part in parts)
    if 0 in dims:
        raise SnugfitError(f"--input {text!r} has an axis of length 0. Each must be at least 1.")
    return dims


def parse_dtype(text: str, option: str) -> str:
    """Its name in torch."""
    if (name := _SPELLINGS.get(text.strip().lower().removeprefix("torch."))) is None:
        raise SnugfitError(f"{option} has the unknown dtype {text!r}. Choose from {', '.join(_DTYPES)}.")
    return name


def parse_sizes(texts: Sequence[str]) -> dict[str, int]:
    """Each text is `name=number`, or several of them with commas between."""
    sizes = {}
    for text in texts:
        for pair in re.split(r",\s*(?=[A-Za-z_])", text):
            name, _, value = (part.strip() for part in pair.partition("="))
            if re.fullmatch(r"\d{1,3}(,\d{3})+", value):
                value = value.replace(",", "")
            if not name.isidentifier() or not _NUMBER.fullmatch(value) or not int(value):
                raise SnugfitError(
                    f"Cannot read --size {text!r}. Give a name and a positive whole number, as in "
                    "tokens=4096. A whole shape goes in --input."
                )
            sizes[name] = int(value)
    return sizes


def parse_mesh(text: str) -> tuple[int, ...]:
    try:
        dims = _dims(text.strip(), text)
    except SnugfitError:
        dims = ()
    if not dims or any(isinstance(each, str) for each in dims):
        raise SnugfitError(f"Cannot read --mesh {text!r}. Give the devices along each axis, as in 8 or 2x4.")
    return tuple(map(int, dims))
