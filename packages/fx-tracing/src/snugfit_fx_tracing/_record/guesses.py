"""Keeps in the graph what depends on data: the length of a selection, and a number that Python reads.

Each becomes a late symbol. What the model's Python then asks of it is a guess, which is checked as the graph
runs. Guesses about a number come from `answers`, which the model got in an earlier call.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.sizes import READ, READING, Symbols, late_names, sizes_in, to_torch
from snugfit_fx_tracing._record.nodes import RecordInfo
from snugfit_fx_tracing._record.selections import COUNTED, DEPEND_ON_DATA, Selections
from snugfit_fx_tracing._traced import NeedsValues

aten = torch.ops.aten

READS_VALUES = "Python code reads the values of a tensor"
WITH_ERROR_CODES = {
    aten.inverse.default: aten.linalg_inv_ex.default,
    aten.linalg_inv.default: aten.linalg_inv_ex.default,
    aten.linalg_cholesky.default: aten.linalg_cholesky_ex.default,
    aten.linalg_lu_factor.default: aten.linalg_lu_factor_ex.default,
    aten.linalg_solve.default: aten.linalg_solve_ex.default,
}
_MOST_READINGS = 512
_USUAL: dict[Any, bool] = {aten.any.default: False, aten.all.default: True}
"""Before any call has given an answer. A model asks these to find that nothing is amiss."""


class _Read(NamedTuple):
    tensor: Tensor
    writes: int
    """How often it had been written into."""


class _Copy(NamedTuple):
    """It stands for a view. Each of these is the node that owns the memory."""

    base: fx.Node
    base_writes: int
    copy: fx.Node


def has_changed(earlier: Any, now: Any) -> bool:
    """A truth or a list chooses a path. A number may only be passed on."""
    return type(now) in (int, float) and type(earlier) is type(now) and earlier != now


class Guesses:
    """`exact` has the places, among the answers, of cheap numbers that stay guards even if they change."""

    def __init__(self, symbols: Symbols, answers: Sequence[Any] | None, exact: Collection[int]) -> None:
        self._symbols, self._earlier, self._exact = symbols, iter(answers or ()), exact
        self.answers: list[Any] = []
        """The earlier ones, but for those that were cheap to find again. None where there is none."""
        self._readings = 0
        self._made_up: set[str] = set()
        self._integers: dict[int, _Read] = {}
        self._copies: list[_Copy] = []
        self.loosened: dict[str, int] = {}
        """The readings that would have been guards, with their places."""

    def start(self, recorder: Any) -> None:
        self._recorder, self._selections = recorder, Selections(recorder, self._symbols)
        self._symbols.on_condition = self._on_condition

    def _on_condition(self, source: str) -> None:
        """Before Python acts on a number that was made up."""
        if self._made_up & late_names(source):
            raise NeedsValues(READS_VALUES)

    def next_answer(self) -> Any:
        """Each question that the model asks takes one, be it cheap or not."""
        self.answers.append(next(self._earlier, None))
        return self.answers[-1]

    def instead_of_guard(self, tensor: Tensor, earlier: Any, now: Any) -> Any:
        """A cheap number that changes from call to call, as a count of tokens does. None for any other."""
        self.answers[place := len(self.answers) - 1] = now
        if place in self._exact or not has_changed(earlier, now):
            return None
        if (found := self.reading(tensor, "item", now)) is not None:
            self.loosened[f"{READING}{self._readings}"] = place
        return found

    def reading(self, tensor: Tensor, kind: str, answer: Any) -> Any:
        """None if there is nothing to go on."""
        is_number = kind == "item" and tensor.dtype is not torch.bool and not tensor.is_complex()
        name = f"{READING}{self._readings + 1}"
        if is_number and answer is None:
            answer = 0.5 if tensor.is_floating_point() else 2
            self._made_up.add(name)
        if answer is None and kind == "bool":
            answer = _USUAL.get(self._recorder.node_of(tensor).target)
        if answer is None or self._readings == _MOST_READINGS or tensor.is_complex():
            return None
        if is_number and (
            isinstance(answer, float) != tensor.is_floating_point() or not math.isfinite(answer)
        ):
            return None
        self._readings += 1
        self._recorder.record(READ, (tensor, kind if is_number or kind == "bool" else "list", name), {})
        if not is_number:
            self._symbols.assume(f"{name} == {repr(answer)!r}")
            return answer
        number = self._symbols.new_reading(name, answer)
        if tensor.dtype in (torch.int32, torch.int64):
            self._integers[id(number)] = _Read(tensor, len(self._recorder.locate(tensor)[1].writes))
        return to_torch(number)

    def spelled(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call that depends on data; None for any other."""
        if op is aten.select.int:
            return self._selected(*args)
        if op not in DEPEND_ON_DATA:
            return None
        return self._selections.spelled(op, args, kwargs, self.next_answer() if op in COUNTED else None)

    def succeeding(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an operator that may raise, on the guess that it does not."""
        *results, codes = self._recorder.record(WITH_ERROR_CODES[op], args, kwargs)
        if self.reading(self._recorder.record(aten.any.default, (codes,), {}), "bool", False) is None:
            raise NeedsValues(READS_VALUES)
        return results[0] if len(results) == 1 else tuple(results)

    def _selected(self, source: Tensor, dim: int, index: Any) -> Any:
        """`x[scores.argmax()]` reads a number only to take a view. A copy needs no number."""
        recorder, read = self._recorder, self._integers.get(id(self._symbols.from_torch(index)))
        if read is None or len(recorder.locate(read.tensor)[1].writes) != read.writes:
            return None
        if read.tensor.device != source.device:
            return None
        indices = [
            *[None] * (dim % source.ndim),
            recorder.record(aten.reshape.default, (read.tensor, []), {}),
        ]
        copy, base = recorder.record(aten.index.Tensor, (source, indices), {}), recorder.locate(source)[1]
        self._copies.append(_Copy(base.owner, len(base.writes), recorder.locate(copy)[1].owner))
        return copy

    def settle(self, graph: fx.Graph) -> None:
        """After the trace. A plan has no bound for a number that was read, so one in the graph is pinned."""
        self._integers.clear()
        sizes = sizes_in([(node.args, node.kwargs, NodeInfo(node).tensor_meta) for node in graph.nodes])
        for name in {name for size in set(sizes) for name in late_names(repr(size))}:
            if name.startswith(READING):
                float(self._symbols.named[name])
        pins = self._symbols.pins
        if self.loosened.keys() & pins or any(isinstance(self._symbols.values[name], float) for name in pins):
            raise NeedsValues(READS_VALUES)
        if any(map(self._differs_from_view, self._copies)):
            raise NeedsValues("a view is taken at an index that depends on data")

    def _differs_from_view(self, made: _Copy) -> bool:
        """It does if either is written into, or if the caller could do that."""
        if (
            RecordInfo(made.copy).storage_writes
            or len(RecordInfo(made.base).storage_writes) > made.base_writes
        ):
            return True
        records = map(self._recorder.record_of, list(self._recorder.alive.values()))
        kept = {each.memory.owner for each in records}
        return made.copy in kept and (made.base in kept or made.base.op == "placeholder")
