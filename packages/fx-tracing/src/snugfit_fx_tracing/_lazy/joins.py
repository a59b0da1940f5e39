"""Follows ranges of files through `stack` and `cat`, so that a mixture's joined experts can be mapped too."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from snugfit.internal.calls import FileRange
from snugfit_fx_tracing._lazy import _torch_private as private

# Each range is a copy of its own in every fetch. It allows for three tensors each of 1,024 experts.
_MOST_RANGES = 3072


class Joins(TorchFunctionMode):
    """Any other operator's result has no ranges."""

    def __init__(self, given: Sequence[torch.Tensor], ranges: Sequence[Sequence[FileRange]]) -> None:
        super().__init__()
        self._known = {id(tensor): (tensor, own) for tensor, own in zip(given, ranges, strict=True)}

    def ranges_of(self, tensor: torch.Tensor) -> Sequence[FileRange]:
        is_known = id(tensor) in self._known and not private.version(tensor) and tensor.is_contiguous()
        return self._known[id(tensor)][1] if is_known else ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.stack, torch.cat) and args and result.numel():
            parts, dim = args[0], args[1] if args[1:] else (kwargs or {}).get("dim")
            rows = math.prod(result.shape[:dim])
            are_known = all(each.dtype == result.dtype and self.ranges_of(each) for each in parts)
            if dim is not None and are_known and rows * len(parts) <= _MOST_RANGES:
                cut = [_in_rows(self.ranges_of(each), each.numel() // rows) for each in parts]
                ranges = [where for row in zip(*cut, strict=True) for part in row for where in part]
                self._known[id(result)] = result, ranges
        return result


def _in_rows(ranges: Sequence[FileRange], length: int) -> Iterator[list[FileRange]]:
    row, room = [], length
    for where in ranges:
        done = 0
        while done < where.numel:
            count = min(room, where.numel - done)
            row.append(replace(where, start_byte=where.start_byte + done * where.dtype.itemsize, numel=count))
            done, room = done + count, room - count
            if not room:
                yield row
                row, room = [], length
