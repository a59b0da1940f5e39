"""Asks cuDNN what workspace a convolution will take on the card that is here. Nothing is allocated or run.

With `cudnn.benchmark` off, torch runs the first engine of cuDNN's ranking that its settings allow. No formula
foresees which: with TF32 off it may be an FFT that takes a thousand times the images. Torch does not show the
ranking, so it is read through cuDNN's backend API, whose numbers are those of `cudnn_graph.h`.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from ctypes import byref, c_double, c_float, c_int, c_int64, c_void_p
from enum import Enum
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from snugfit.internal.devices import Settings
from snugfit.plugin import TensorMetadata


class Product(Enum):
    """What a kernel computes. Each value is the kind of its operation, and the first attribute of that."""

    OUTPUT = 10, 700
    IMAGE_GRADIENT = 12, 706
    WEIGHT_GRADIENT = 11, 712


class Convolution(NamedTuple):
    """A plain convolution of a batch, with dense tensors. A transposed one computes its `IMAGE_GRADIENT`."""

    image: TensorMetadata
    weight: TensorMetadata
    output: TensorMetadata
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


class _Type(NamedTuple):
    code: int
    in_c: Any


_HANDLE, _DESCRIPTOR, _INTEGER = _Type(0, c_void_p), _Type(15, c_void_p), _Type(3, c_int64)
_FLOAT, _DOUBLE, _DTYPE = _Type(4, c_float), _Type(5, c_double), _Type(1, c_int)
_CONVOLUTION_MODE, _HEURISTIC_MODE, _NOTE = _Type(7, c_int), _Type(8, c_int), _Type(11, c_int)
_DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 9}
# Kinds of descriptor.
_GEOMETRY, _ENGINE, _CONFIGURATION, _RANKING, _GRAPH, _TENSOR = 1, 2, 3, 4, 15, 17
# Attributes, by the kind that has them.
_COMPUTE_TYPE, _MODE, _DILATION, _STRIDE, _PADDING_AFTER, _PADDING_BEFORE, _RANK = range(100, 107)
_RANKING_MODE, _RANKED_GRAPH, _RESULTS = range(200, 203)
_ITS_ENGINE, _WORKSPACE, _NOTES = 300, 303, 1303
_GRAPH_HANDLE, _OPERATIONS = 800, 801
_ALIGNMENT, _TENSOR_DTYPE, _SHAPE, _STRIDES, _UNIQUE_ID = 900, 901, 902, 903, 906
# Values of attributes.
_CROSS_CORRELATION = 1
_INSTANT, _MODE_B, _FALLBACK = range(3)
_TENSOR_CORES, _NARROWS_INPUTS, _NONDETERMINISTIC, _MOST_NOTES = 0, 1, 4, 32

_lock = threading.Lock()  # A handle serves one thread at a time.


class _Refused(Exception):
    """cuDNN returned an error."""


def asked_workspace(convolution: Convolution, product: Product, alignments: tuple[int, ...]) -> int | None:
    """`alignments` are those of the three tensors' addresses. None if cuDNN cannot say."""
    if convolution.image.dtype not in _DTYPES or _library() is None:
        return None
    return _asked(convolution, product, alignments, Settings.now())


@lru_cache(maxsize=1 << 14)
def _asked(
    convolution: Convolution, product: Product, alignments: tuple[int, ...], settings: Settings
) -> int | None:
    """It takes about 2 ms."""
    forbidden = {_NARROWS_INPUTS}
    if settings.deterministic or settings.cudnn_deterministic:
        forbidden.add(_NONDETERMINISTIC)
    if convolution.image.dtype is torch.float32 and not settings.convolution_tf32:
        forbidden.add(_TENSOR_CORES)
    with _lock, torch.cuda.device(convolution.image.device), _Descriptors() as made:
        try:
            for configuration in _ranked(made, _graph(made, convolution, product, alignments)):
                (engine,) = made.read(configuration, _ITS_ENGINE, _DESCRIPTOR, [made.empty(_ENGINE)])
                if forbidden.isdisjoint(made.read(engine, _NOTES, _NOTE, [0] * _MOST_NOTES)):
                    return made.read(configuration, _WORKSPACE, _INTEGER, [0])[0]
        except _Refused:
            return None
    return None


def _graph(made: _Descriptors, convolution: Convolution, product: Product, alignments: Sequence[int]) -> int:
    dtype = convolution.image.dtype
    image, weight, output = (
        made.finished(
            _TENSOR,
            (_TENSOR_DTYPE, _DTYPE, [_DTYPES[dtype]]),
            (_SHAPE, _INTEGER, tensor.shape),
            (_STRIDES, _INTEGER, tensor.stride),
            (_UNIQUE_ID, _INTEGER, [ord(name)]),
            (_ALIGNMENT, _INTEGER, [alignment]),
        )
        for name, tensor, alignment in zip("xwy", convolution[:3], alignments, strict=True)
    )
    geometry = made.finished(
        _GEOMETRY,
        (_COMPUTE_TYPE, _DTYPE, [_DTYPES[torch.promote_types(dtype, torch.float32)]]),
        (_MODE, _CONVOLUTION_MODE, [_CROSS_CORRELATION]),
        (_RANK, _INTEGER, [len(convolution.stride)]),
        (_PADDING_BEFORE, _INTEGER, convolution.padding),
        (_PADDING_AFTER, _INTEGER, convolution.padding),
        (_DILATION, _INTEGER, convolution.dilation),
        (_STRIDE, _INTEGER, convolution.stride),
    )
    (kind, first), number = product.value, _DOUBLE if dtype is torch.float64 else _FLOAT
    # Every kind has the same six attributes in a row: alpha, beta, and then these.
    operands = enumerate((geometry, weight, image, output), first + 2)
    operation = made.finished(
        kind,
        (first, number, [1]),
        (first + 1, number, [0]),
        *((attribute, _DESCRIPTOR, [each]) for attribute, each in operands),
    )
    handle = _handle(convolution.image.device)
    return made.finished(_GRAPH, (_OPERATIONS, _DESCRIPTOR, [operation]), (_GRAPH_HANDLE, _HANDLE, [handle]))


def _ranked(made: _Descriptors, graph: int) -> Iterator[int]:
    """Engine configurations, in the order in which torch tries them."""
    first = _MODE_B if os.environ.get("TORCH_CUDNN_USE_HEURISTIC_MODE_B") == "1" else _INSTANT
    for mode in (first, _FALLBACK):
        ranking = made.finished(
            _RANKING, (_RANKED_GRAPH, _DESCRIPTOR, [graph]), (_RANKING_MODE, _HEURISTIC_MODE, [mode])
        )
        if count := made.count(ranking, _RESULTS, _DESCRIPTOR):
            slots = [made.empty(_CONFIGURATION) for _ in range(count)]
            yield from made.read(ranking, _RESULTS, _DESCRIPTOR, slots)


class _Descriptors(ExitStack):
    """Makes and reads cuDNN's descriptors, and destroys them at the end of the block."""

    def empty(self, kind: int) -> int:
        found = c_void_p()
        _call("cudnnBackendCreateDescriptor", kind, byref(found))
        self.callback(_library().cudnnBackendDestroyDescriptor, found)
        return found.value or 0

    def finished(self, kind: int, *attributes: tuple[int, _Type, Sequence[int]]) -> int:
        found = self.empty(kind)
        for name, (code, in_c), values in attributes:
            array = (in_c * len(values))(*values)
            _call("cudnnBackendSetAttribute", c_void_p(found), name, code, c_int64(len(values)), array)
        _call("cudnnBackendFinalize", c_void_p(found))
        return found

    def count(self, descriptor: int, name: int, type_: _Type, array: Any = None) -> int:
        """How many values the attribute has. Those that `array` has room for are written to it."""
        found, room = c_int64(), c_int64(len(array or ()))
        _call("cudnnBackendGetAttribute", c_void_p(descriptor), name, type_.code, room, byref(found), array)
        return found.value

    def read(self, descriptor: int, name: int, type_: _Type, slots: Sequence[int]) -> list[int]:
        array = (type_.in_c * len(slots))(*slots)
        return list(array[: self.count(descriptor, name, type_, array)])


@cache
def _library() -> Any:
    """The copy that torch has loaded, which the system finds by its name. None in a build for ROCm."""
    version = None if torch.version.hip else torch.backends.cudnn.version()
    if not version:
        return None
    major = version // 10000
    try:
        return ctypes.CDLL(f"cudnn64_{major}.dll" if sys.platform == "win32" else f"libcudnn.so.{major}")
    except OSError:  # It is linked into torch.
        return None


@cache
def _handle(device: torch.device) -> int:
    """`device` is the current one."""
    found = c_void_p()
    _call("cudnnCreate", byref(found))
    return found.value or 0


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise _Refused(f"{name} returned {status}")
