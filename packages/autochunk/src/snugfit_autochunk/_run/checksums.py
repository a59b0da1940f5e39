"""Finds the writes between the two passes that a tensor's version does not count.

Those go through `.data`, a NumPy array or a raw pointer. A plan makes activations again from its inputs, so
after one it would give gradients that are neither eager's nor those of the forward pass.

A tensor's memory is read as integers, folded into a prime number of columns, and summed down each. Such sums
are exact in any order, so nothing but a write changes them. They read the tensor once, and copy none of it.
On a GPU, one kernel hashes all the tensors that have no gaps instead.
"""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.internal.calls import has_storage
from snugfit.internal.layouts import is_dense, memory_order
from snugfit.plugin import GraphFacts, OpCall, TensorMetadata
from snugfit_kernels.internal import ALIGNMENT_BYTES, BYTES_EACH, checksums, uses_triton

aten = torch.ops.aten

# Reordering values moves them to other columns, unless by a multiple of this.
_COLUMNS = 31
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class _Reading(NamedTuple):
    """Some of a tensor's memory as integers, and the reduction to take of them, if any."""

    start_bytes: int
    words: TensorMetadata
    op: Any = None
    dims: Sequence[int] = ()

    @property
    def options(self) -> dict[str, Any]:
        """Left to itself, a sum would make a copy in int64."""
        return {"dtype": self.words.dtype} if self.op is aten.sum.dim_IntList else {}

    def take(self, words: Tensor) -> Tensor:
        """As bytes, so that all can be joined."""
        if self.op is None:
            return words
        result: Tensor = self.op(words, list(self.dims), **self.options)
        return result.view(-1).view(torch.uint8)

    @property
    def result_bytes(self) -> int:
        kept = (size for dim, size in enumerate(self.words.shape) if dim not in self.dims)
        return math.prod(kept) * self.words.dtype.itemsize


@lru_cache(maxsize=1 << 12)
def _readings(value: TensorMetadata, alignment: int) -> list[_Reading]:
    if not value.numel:
        return []
    dims = [dim for dim in memory_order(value) if value.shape[dim] > 1 and value.stride[dim]]
    shape, stride = (tuple(each[dim] for dim in dims) for each in (value.shape, value.stride))
    distinct = value._replace(shape=shape, stride=stride)
    return _of_dense(distinct, alignment) if is_dense(distinct) else _of_strided(distinct)


def _of_dense(value: TensorMetadata, alignment: int) -> list[_Reading]:
    """Two changes of a sign bit cancel, so the number of rows is odd. What is left over is taken as it is."""
    size = math.gcd(value.nbytes, alignment)
    rows = value.nbytes // size // _COLUMNS
    rows = rows - 1 + rows % 2 if rows > 2 else 0
    folded = TensorMetadata((rows, _COLUMNS), (_COLUMNS, 1), _WORDS[size], value.device)
    rest = TensorMetadata((value.nbytes - folded.nbytes,), (1,), torch.uint8, value.device)
    readings = _Reading(0, folded, aten.sum.dim_IntList, [0]), _Reading(folded.nbytes, rest)
    return [each for each in readings if each.words.numel]


def _of_strided(value: TensorMetadata) -> list[_Reading]:
    """Its gaps are another tensor's. Each dimension is folded in turn, and a maximum shows the signs."""
    size = min(value.dtype.itemsize, max(_WORDS))
    parts = value.dtype.itemsize // size
    shape, stride = (*value.shape, parts), (*(step * parts for step in value.stride), 1)
    words = TensorMetadata(shape, stride, _WORDS[size], value.device)
    readings, others = [_Reading(0, words, aten.amax.default, range(words.ndim))], range(1, words.ndim + 1)
    for dim, (length, step) in enumerate(zip(value.shape, stride, strict=False)):
        rows, rest = divmod(length, _COLUMNS)
        for first, count, columns in ((0, rows, _COLUMNS), (rows * _COLUMNS, 1, rest)):
            folded = words._replace(
                shape=(columns, *shape[:dim], count, *shape[dim + 1 :]),
                stride=(step, *stride[:dim], step * _COLUMNS, *stride[dim + 1 :]),
            )
            if folded.numel:
                readings.append(_Reading(first * step * size, folded, aten.sum.dim_IntList, others))
    return readings


def checksum_bytes(values: Iterable[TensorMetadata], facts: GraphFacts) -> int:
    """The most that the checksums of both passes take on the device."""
    own = [each for each in values if each.device == facts.device]
    readings = [each for value in own for each in _readings(value, max(_WORDS))]
    reduced = [each for each in readings if each.op is not None]
    calls = {OpCall(each.op, (each.words, list(each.dims)), each.options) for each in reduced}
    temporary = max((facts.price(call).temporary_bytes for call in calls), default=0)
    joined = facts.rounded(sum(each.result_bytes for each in readings))
    hashing = 2 * facts.rounded(BYTES_EACH * len(own)) * uses_triton(facts.device.type)
    return (
        sum(facts.rounded(each.result_bytes) for each in reduced) + max(temporary, joined) + joined + hashing
    )


def unevenness_bytes(value: TensorMetadata) -> int:
    """How much more the checksums of a shorter tensor may take, by what is left over after folding."""
    return 3 * 3 * _COLUMNS * max(_WORDS) * value.ndim


class _Watched:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._place = tensor, _place(tensor)
        run = self._place[0], tensor.nbytes
        is_aligned = not (run[0] | run[1]) % ALIGNMENT_BYTES
        self.run = (
            run if is_aligned and (tensor.is_contiguous() or is_dense(TensorMetadata.of(tensor))) else None
        )
        """Its address and size, if one kernel can read it together with others."""

    @cached_property
    def _views(self) -> list[tuple[_Reading, Tensor]]:
        tensor, views = self._tensor, []
        storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.element_size()
        for reading in _readings(TensorMetadata.of(tensor), math.gcd(start, max(_WORDS))):
            shape, stride, dtype, device = reading.words
            offset = (start + reading.start_bytes) // dtype.itemsize
            views.append(
                (reading, torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, stride))
            )
        return views

    @property
    def nbytes(self) -> int:
        return sum(reading.result_bytes for reading, _ in self._views)

    def has_moved(self) -> bool:
        """As after `tensor.data = other`. Its old memory may have been freed, and must not be read."""
        return _place(self._tensor) != self._place

    def sums(self) -> list[Tensor]:
        return [reading.take(view) for reading, view in self._views]


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _Sums:
    """Of tensors on one device. They go to the host without waiting for it."""

    def __init__(self, watched: Mapping[int, _Watched], device: torch.device) -> None:
        runs = {key: each.run for key, each in watched.items() if each.run}
        hashed = checksums(list(runs.values()), device) if runs else None
        self.hashed = set() if hashed is None else set(runs)
        others = {key: each for key, each in watched.items() if key not in self.hashed}
        self._sizes = {key: 8 for key in runs if key in self.hashed} | {
            k: x.nbytes for k, x in others.items()
        }
        parts = [] if hashed is None else [hashed.view(torch.uint8)]
        joined = torch.cat([*parts, *(part for each in others.values() for part in each.sums())])
        is_cuda = device.type == "cuda"
        self._host = joined.to("cpu", non_blocking=is_cuda)
        self._copied = torch.cuda.current_stream(device).record_event() if is_cuda else None

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def read(self) -> dict[int, bytes]:
        if self._copied is not None:
            self._copied.synchronize()
        data = io.BytesIO(self._host.numpy().tobytes())
        return {key: data.read(size) for key, size in self._sizes.items()}


class Checksums:
    """Of tensors as they are now, each under a key of the caller's."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        # The host cannot wait for a stream while a CUDA graph is captured from it.
        is_capturing = (
            any(each.is_cuda for each in tensors.values()) and torch.cuda.is_current_stream_capturing()
        )
        self._watched = {key: _Watched(x) for key, x in tensors.items() if _can_be_read(x, is_capturing)}
        self._devices = {key: tensors[key].device for key in self._watched}
        self._before = self._sums(self._watched)

    def _sums(self, keys: Iterable[int]) -> list[_Sums]:
        groups: dict[torch.device, dict[int, _Watched]] = defaultdict(dict)
        for key in keys:
            groups[self._devices[key]][key] = self._watched[key]
        return [_Sums(group, device) for device, group in groups.items()]

    def compare(self, keys: Iterable[int]) -> tuple[bool, Callable[[], list[int]]]:
        """Whether the device is still at work on the answer; and a function that waits for it, and gives
        the keys whose tensors have changed."""
        known = [key for key in keys if key in self._watched]
        moved = [key for key in known if self._watched[key].has_moved()]
        after = [] if moved else self._sums(known)

        def changed() -> list[int]:
            then = {key: data for each in self._before for key, data in each.read().items()}
            now = {key: data for each in after for key, data in each.read().items()}
            # Sums that were taken in two ways, as after the kernels were turned off, say nothing.
            first, second = (set[int]().union(*(x.hashed for x in sums)) for sums in (self._before, after))
            return moved or [x for x in now if now[x] != then[x] and (x in first) == (x in second)]

        return not all(each.is_ready() for each in after), changed


def _can_be_read(tensor: Tensor, is_capturing: bool) -> bool:
    return (
        has_storage(tensor)
        and tensor.numel() > 0
        and not (tensor.is_meta or (is_capturing and tensor.is_cuda))
    )
