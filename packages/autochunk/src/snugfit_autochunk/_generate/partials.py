"""Reductions that programs share: what each program keeps, and the kernel that merges their results.

For each kind, `triton_parts` has a `_step` that takes in a tile, and a `_fold` that gives one row of results.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from snugfit_autochunk._generate.lowering import Lowered

_MERGING_TILE = 4096


class ReductionKind(NamedTuple):
    starts: Sequence[str]
    """Of its states, given the tile's `rows` and `columns`, and how many `counts` a row needs."""
    planes: int
    """The numbers that a program leaves for each result."""
    join: str
    """The function that takes in a tile of those."""
    finish: str = ""
    """A statement that turns the folded states into `result_0` and so on, where they differ."""


def _full(value: str, columns: str = "{columns}", dtype: str = "tl.float32") -> str:
    return f"tl.full([{{rows}}, {columns}], {value}, {dtype})"


_ZEROS, _LOWEST, _HIGHEST = _full("0"), _full('float("-inf")'), _full('float("inf")')
_NOWHERE = _full("2147483647", dtype="tl.int32")
_VARIANCE = "result_0 = tl.div_rn(result_2, tl.maximum(result_0 - {correction}, 0.0))"
_PLACE = "result_1 = result_1.to(tl.int32, bitcast=True)"
KINDS = {
    "sum": ReductionKind([_ZEROS], 1, "sum_step"),
    "max": ReductionKind([_LOWEST], 1, "max_step"),
    "min": ReductionKind([_HIGHEST], 1, "min_step"),
    "logsumexp": ReductionKind([_LOWEST, _ZEROS], 1, "logsumexp_step"),
    "moments": ReductionKind([_full("0", "{counts}"), _ZEROS, _ZEROS], 3, "moments_join", _VARIANCE),
    "argmax": ReductionKind([_LOWEST, _NOWHERE], 2, "argmax_join", _PLACE),
    "argmin": ReductionKind([_HIGHEST, _NOWHERE], 2, "argmin_join", _PLACE),
}


class Merging(NamedTuple):
    text: str
    """Of a function that takes each reduction's partial results, the outputs in order, and the numbers."""
    numbers: dict[str, int]
    programs: int


def merging(kernel: Lowered, partials: Sequence[tuple[int, ...]]) -> Merging:
    """One launch serves all of a kernel's reductions. A program has a few results of one of them."""
    reductions, outputs = [sink.reduced for sink in kernel.sinks if sink.reduced], sorted(kernel.shared)
    lines, numbers, programs = ["program = tl.program_id(0).to(tl.int64)"], dict[str, int](), 0
    for at, (reduced, (_, parts, *shape)) in enumerate(zip(reductions, partials, strict=True)):
        count = math.prod(shape)
        columns = 1 if count < 8 else 8 if count < 2048 else 256
        numbers |= {f"first_{at}": programs, f"parts_{at}": parts, f"count_{at}": count}
        programs += -(-count // columns)
        own = [(outputs.index(x), item) for x, (its, item) in kernel.shared.items() if its is reduced]
        body = [
            *_folding(reduced.kind, at, columns),
            KINDS[reduced.kind].finish.format(correction=float(reduced.correction)),
            *(f"tl.store(output_{x} + column, result_{item}, column < count_{at})" for x, item in own),
        ]
        lines.append(f"if (program >= first_{at}) & ((program - first_{at}) * {columns} < count_{at}):")
        lines += [f"    {line}" for line in body if line]
    tensors = [
        *(f"partials_{at}" for at in range(len(partials))),
        *(f"output_{at}" for at in range(len(outputs))),
    ]
    header = f"def merge({', '.join([*tensors, *numbers])}):"
    return Merging("\n    ".join([header, *lines]) + "\n", numbers, programs)


def _folding(name: str, at: int, columns: int) -> Iterator[str]:
    kind, rows = KINDS[name], _MERGING_TILE // columns
    states = [f"state_{each}" for each in range(len(kind.starts))]
    yield f"column = (program - first_{at}) * {columns} + tl.arange(0, {columns})[None, :]"
    for state, start in zip(states, kind.starts, strict=True):
        yield f"{state} = {start.format(rows=rows, columns=columns, counts=columns)}"
    yield f"for start in range(0, parts_{at}, {rows}):"
    yield f"    part = start + tl.arange(0, {rows})[:, None].to(tl.int64)"
    yield f"    inside = (part < parts_{at}) & (column < count_{at})"
    loads = (
        f"tl.load(partials_{at} + (part + {plane} * parts_{at}) * count_{at} + column, inside, 0.0)"
        for plane in range(kind.planes)
    )
    yield f"    {', '.join(states)} = {kind.join}({', '.join([*states, *loads])}, inside)"
    yield f"{', '.join(f'result_{each}' for each in range(kind.planes))} = {name}_fold({', '.join(states)})"
