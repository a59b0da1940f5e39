"""Finds the conditions that a model's Python puts on its sizes, along one line of calls.

The model is traced at the far end of the line. Each size that it reads, and that differs in two earlier
traces, is given to it as a symbol of torch's, which notes every branch that is taken on it. Operators get
plain numbers again, so the graph is an ordinary one.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from snugfit.internal.calls import Line
from snugfit.internal.graphs import NodeInfo
from snugfit.plugin import TensorMetadata
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._provenance import Author, author_of
from snugfit_fx_tracing._record.recorder import Recorder, metadata_of
from snugfit_fx_tracing._traced import Untraceable

_Tensor: Any = torch.Tensor
_SHAPES = {_Tensor.shape.__get__, _Tensor.size}
_COUNTS = {_Tensor.numel, _Tensor.nelement, torch.numel}
_READERS = {*_SHAPES, *_COUNTS, _Tensor.stride, _Tensor.__len__, _Tensor.nbytes.__get__}
# Torch takes a symbol to be at least 2.
_OFFSET = 2


class SizeConditions(TorchFunctionMode):
    """`graphs` are those of the two earlier traces, by their positions on the line."""

    def __init__(self, line: Line, graphs: Mapping[int, fx.Graph], end: int) -> None:
        super().__init__()
        self._line, self._positions = line, [*sorted(graphs), end]
        self._earlier = [{n.name: NodeInfo(n).tensor_meta for n in graphs[at].nodes} for at in sorted(graphs)]
        self._symbols = private.SizeSymbols()
        self._position = self._symbols.new(end + _OFFSET)
        self._sizes: dict[tuple[int, ...], Any] = {}

    def of(self, recorder: Recorder) -> SizeConditions:
        self._recorder = recorder
        return self

    def arguments(self) -> list[Any]:
        """The call's own sizes."""
        return [self._size(each) for each in zip(*map(self._line.at, self._positions), strict=True)]

    def holds_at(self) -> Callable[[int], bool] | None:
        """After the trace. None if the model branches on a size whose growth is not known."""
        test = self._symbols.conditions_on(self._position)
        if test is None or not all(test(at + _OFFSET) for at in self._positions):
            return None
        return lambda position: test(position + _OFFSET)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").lstrip("_").startswith("sym_"):  # Arithmetic on symbols.
            return func(*args, **kwargs or {})
        args, kwargs = self._plain(args), {name: self._plain(each) for name, each in (kwargs or {}).items()}
        result, caller = func(*args, **kwargs), sys._getframe(1)
        if func not in _READERS or author_of(caller.f_code, caller.f_globals) is Author.SNUGFIT:
            return result
        tensor = args[0] if args else kwargs["input"]
        values = self._at_each_position(tensor)
        if func in _COUNTS or func == _Tensor.nbytes.__get__:
            unit = 1 if func in _COUNTS else tensor.element_size()
            return unit * math.prod(map(self._size, zip(*(each.shape for each in values), strict=True)))
        rows = (each.stride if func is _Tensor.stride else each.shape for each in values)
        sizes = tuple(map(self._size, zip(*rows, strict=True)))
        if isinstance(result, tuple):
            return type(result)(sizes)
        return sizes[args[1] if len(args) > 1 else kwargs.get("dim", 0)]

    def _at_each_position(self, tensor: torch.Tensor) -> list[TensorMetadata]:
        with self._recorder.outside():
            now, name = metadata_of(tensor), self._recorder.name_in_graph(tensor)
        values = [now if name is None else known.get(name) for known in self._earlier]
        if not all(isinstance(each, TensorMetadata) and len(each.shape) == len(now.shape) for each in values):
            raise Untraceable("the call takes another path at this size")
        return [*values, now]  # type: ignore[list-item]

    def _size(self, values: tuple[int, ...]) -> Any:
        if len(set(values)) == 1:
            return values[0]
        if values not in self._sizes:
            end = self._positions[-1]
            slope = (values[-1] - values[0]) // end
            if values == tuple(values[0] + slope * at for at in self._positions):
                self._sizes[values] = values[0] + slope * (self._position - _OFFSET)
            elif min(values) >= _OFFSET:
                self._sizes[values] = self._symbols.new(values[-1])
            else:
                raise Untraceable("a size comes and goes")
        return self._sizes[values]

    def _plain(self, value: Any) -> Any:
        if type(value) in (tuple, list, torch.Size):
            return type(value)([self._plain(each) for each in value])
        if type(value) is slice:
            return slice(*map(self._plain, (value.start, value.stop, value.step)))
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        if isinstance(value, torch.SymBool):
            return bool(value)
        # A tensor of `-length % 512` rows could be larger in the middle of the line than at its end.
        if isinstance(value, torch.SymInt) and private.is_periodic(value):
            raise Untraceable("a size is a remainder")
        return private.value_of_symbol(value)
