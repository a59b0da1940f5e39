"""Keeps in the graph what depends on data: the length of a selection, and a number that Python reads.

Each becomes a late symbol. What the model's Python then asks of it is a guess, which is checked as the graph
runs. Guesses about a number come from `answers`, which the model got when it last ran in parts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import named_arguments, operators
from snugfit.internal.sizes import (
    COUNT,
    NONZERO,
    READ,
    READING,
    UNIQUE,
    in_numbers,
    late_names,
    sizes_in,
    to_torch,
)
from snugfit_fx_tracing._record.nodes import RecordInfo
from snugfit_fx_tracing._record.questions import question_about
from snugfit_fx_tracing._traced import NeedsValues, traced_of

aten = torch.ops.aten

# Each count has shapes of its own to work out, at about a tenth of a second for an expert's MLP.
_MOST_COUNTS, _MOST_READINGS = 128, 512
_PUTS = operators("index_put.default index_put_.default")
_MASKS = (torch.bool, torch.uint8)


class Guesses:
    def __init__(self, recorder: Any, symbols: Any, answers: Sequence[Any] | None) -> None:
        self._recorder, self._symbols = recorder, symbols
        self._answers = None if answers is None else iter(answers)
        self._selections: dict[tuple[fx.Node, int], fx.Node] = {}
        self._counts = self._readings = 0
        self._last_count: Any = None
        """What the operator that is being spelled gave when the call ran in parts."""
        symbols.on_condition = self._on_condition

    def _on_condition(self, source: str) -> None:
        """Before Python acts on a number that was made up."""
        if self._answers is None and any(name.startswith(READING) for name in late_names(source)):
            raise NeedsValues("Python code reads the values of a tensor")

    def next_answer(self) -> Any:
        """Each question that the model asks takes one, be it cheap or not."""
        return None if self._answers is None else next(self._answers, None)

    def reading(self, tensor: Tensor, kind: str, answer: Any) -> Any:
        """None if there is nothing to go on."""
        is_number = kind == "item" and tensor.dtype is not torch.bool and not tensor.is_complex()
        if is_number and self._answers is None:
            answer = 0.5 if tensor.is_floating_point() else 2
        if answer is None or self._readings == _MOST_READINGS or tensor.is_complex():
            return None
        if is_number and (
            isinstance(answer, float) != tensor.is_floating_point() or not math.isfinite(answer)
        ):
            return None
        self._readings += 1
        name = f"{READING}{self._readings}"
        self._recorder.record(READ, (tensor, kind if is_number or kind == "bool" else "list", name), {})
        if is_number:
            return to_torch(self._symbols.new_reading(name, answer))
        self._symbols.assume(f"{name} == {repr(answer)!r}")
        return answer

    def settle(self, graph: fx.Graph) -> None:
        """After the trace. A plan has no bound for a number that was read, so one in the graph is pinned."""
        sizes = sizes_in([(node.args, node.kwargs, NodeInfo(node).tensor_meta) for node in graph.nodes])
        for name in {name for size in set(sizes) for name in late_names(repr(size))}:
            if name.startswith(READING):
                float(self._symbols.named[name])
        pinned = (self._symbols.values[name] for name in self._symbols.pins)
        if any(isinstance(value, float) for value in pinned):
            raise NeedsValues("Python code reads the values of a tensor")

    def spelled(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call whose shape depends on data; None for any other."""
        rule, self._last_count = _RULES.get(op), self.next_answer() if op in COUNTED else None
        return (
            rule(self, op, named_arguments(op, args, kwargs))
            if rule and self._counts < _MOST_COUNTS
            else None
        )

    def _count(self, source: Tensor, counting: Callable[[Tensor], Any]) -> tuple[int, str]:
        """The symbol has the real count where that is cheap to find, as a model may check it."""
        recorder, node = self._recorder, self._recorder.node_of(source)
        bound = NodeInfo(node).tensor_meta.numel
        known = self._last_count if type(self._last_count) is int else in_numbers(bound)
        with recorder.outside():
            question = question_about(counting, (node,))
            is_cheap = question and recorder.can_ask(question)
            value = int(question.ask(recorder.values)) if question and is_cheap else known
        self._counts += 1
        return self._symbols.new_count(name := f"{COUNT}{self._counts}", value, bound), name

    def _selection(self, mask: Tensor) -> Tensor:
        """Tensors that one mask selects from have one length."""
        recorder = self._recorder
        node, memory = recorder.locate(mask)
        if (known := self._selections.get(key := (node, len(memory.writes)))) is not None:
            return recorder.again(known)  # type: ignore[no-any-return]
        found = recorder.record(NONZERO, (mask, *self._count(mask, torch.count_nonzero)), {})
        self._selections[key] = recorder.node_of(found)
        RecordInfo(self._selections[key]).unrepeatable = True
        return found  # type: ignore[no-any-return]

    def _columns(self, mask: Tensor) -> list[Tensor]:
        return self._recorder.record(aten.unbind.int, (self._selection(mask), 0), {})  # type: ignore[no-any-return]

    def _own(self, tensor: Tensor) -> Tensor:
        """The model may write into what it is given."""
        return self._recorder.record(aten.clone.default, (tensor,), {})  # type: ignore[no-any-return]

    def _nonzero(self, op: Any, named: dict[str, Any]) -> Any:
        if not named["self"].ndim:
            return None
        rows = self._recorder.record(aten.permute.default, (self._selection(named["self"]), [1, 0]), {})
        return self._own(rows)

    def _where(self, op: Any, named: dict[str, Any]) -> Any:
        (mask,) = named.values()
        return list(map(self._own, self._columns(mask))) if mask.ndim else None

    def _index(self, op: Any, named: dict[str, Any]) -> Any:
        source, given, indices = named["self"], named["indices"], list[Any]()
        masks = [each for each in given if each is not None and each.dtype in _MASKS]
        if not masks or not all(each.ndim for each in masks):
            return None
        if op in _PUTS and not _is_late(named["values"]):
            return None
        for each in given:
            if each is None or each.dtype not in _MASKS:
                indices.append(each)
            elif each.shape == source.shape[len(indices) : len(indices) + each.ndim]:
                indices += self._columns(each)
            else:
                raise NeedsValues("a mask does not match the tensor that it selects from")
        return self._recorder.record(op, tuple({**named, "indices": indices}.values()), {})

    def _masked_select(self, op: Any, named: dict[str, Any]) -> Any:
        source, mask = named["self"], named["mask"]
        if source.shape != mask.shape:
            source, mask = self._recorder.record(aten.broadcast_tensors.default, ([source, mask],), {})
        return self._index(aten.index.Tensor, {"self": source, "indices": [mask]})

    def _unique(self, op: Any, named: dict[str, Any]) -> Any:
        source, is_consecutive = named["self"], op is aten.unique_consecutive.default
        if (
            named.get("dim") is not None
            or not source.ndim
            or (source.requires_grad and torch.is_grad_enabled())
        ):
            return None
        function = torch.unique_consecutive if is_consecutive else torch.unique
        count = self._count(source, lambda values: len(function(values)))
        found = self._recorder.record(UNIQUE, (source, is_consecutive, *count), {})
        RecordInfo(self._recorder.node_of(found[0]).all_input_nodes[0]).unrepeatable = True
        return found  # type: ignore[no-any-return]


def _is_late(tensor: Tensor) -> bool:
    traced = traced_of(tensor)
    return traced is not None and bool(late_names(repr(traced.metadata.shape)))


_RULES: dict[Any, Callable[[Guesses, Any, dict[str, Any]], Any]] = {
    **dict.fromkeys(operators("nonzero.default argwhere.default"), Guesses._nonzero),
    **dict.fromkeys(operators("nonzero_numpy.default where.default"), Guesses._where),
    **dict.fromkeys([aten.index.Tensor, *_PUTS], Guesses._index),
    aten.masked_select.default: Guesses._masked_select,
    **dict.fromkeys(operators("_unique2.default unique_consecutive.default"), Guesses._unique),
}
DEPEND_ON_DATA = frozenset(_RULES)
COUNTED = frozenset(op for op, rule in _RULES.items() if rule not in (Guesses._index, Guesses._masked_select))
"""The length of the first result of these is among the answers."""
