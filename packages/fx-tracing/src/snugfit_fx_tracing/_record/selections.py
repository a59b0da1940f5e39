"""Spells the operators whose result has a length that depends on data, with a late symbol for it.

What is selected by constants alone is worked out at once, and needs no symbol.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import named_arguments, operators
from snugfit.internal.sizes import COUNT, NONZERO, UNIQUE, in_numbers, late_names, sizes_in
from snugfit_fx_tracing._record.nodes import RecordInfo
from snugfit_fx_tracing._record.questions import question_about
from snugfit_fx_tracing._traced import NeedsValues, traced_of

aten = torch.ops.aten

# Each count has shapes of its own to work out, at about a tenth of a second for an expert's MLP.
_MOST_COUNTS = 128
_PUTS = operators("index_put.default index_put_.default")
_MASKS = (torch.bool, torch.uint8)


class _NeedsSymbol(Exception):
    pass


class Selections:
    def __init__(self, recorder: Any, symbols: Any = None) -> None:
        self._recorder, self._symbols = recorder, symbols
        self._selections: dict[tuple[fx.Node, int], fx.Node] = {}
        self._counts = 0
        self._last_count: Any = None

    def spelled(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], last_count: Any) -> Any:
        """None if it cannot be. `last_count` is what the operator gave when the call ran in parts."""
        if self._counts >= _MOST_COUNTS:
            return None
        self._last_count = last_count
        with suppress(_NeedsSymbol):
            return _RULES[op](self, op, named_arguments(op, args, kwargs))
        return None

    def _of_constants(self, source: Tensor, function: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
        """What `function` returns if `source` is the same in every call, and otherwise nothing."""
        recorder = self._recorder
        with recorder.outside():
            question = question_about(function, (recorder.node_of(source),))
            if not question or not recorder.constants.issuperset(question.leaves):
                return []
            if sizes_in(question.operands) or not question.is_cheap(recorder.inputs):
                return []
            found = question.ask(recorder.values)
        recorder.fixed_selections += 1
        return list(map(recorder.constant, found))

    def _count(self, source: Tensor, counting: Callable[[Tensor], Any]) -> tuple[int, str]:
        """The symbol has the real count where that is cheap to find, as a model may check it."""
        if self._symbols is None:
            raise _NeedsSymbol
        recorder, node = self._recorder, self._recorder.node_of(source)
        bound = NodeInfo(node).tensor_meta.numel
        known = self._last_count if type(self._last_count) is int else in_numbers(bound)
        with recorder.outside():
            question = question_about(counting, (node,))
            is_cheap = question and question.can_ask(recorder.inputs, recorder.values)
            value = int(question.ask(recorder.values)) if question and is_cheap else known
        self._counts += 1
        return self._symbols.new_count(name := f"{COUNT}{self._counts}", value, bound), name

    def _selection(self, mask: Tensor) -> Tensor:
        """Tensors that one mask selects from have one length."""
        recorder = self._recorder
        node, memory = recorder.locate(mask)
        if (known := self._selections.get(key := (node, len(memory.writes)))) is not None:
            return recorder.again(known)  # type: ignore[no-any-return]
        if fixed := self._of_constants(mask, lambda values: [values.nonzero().T.contiguous()]):
            return fixed[0]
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
        if fixed := self._of_constants(source, partial(function, return_inverse=True, return_counts=True)):
            return tuple(fixed)
        count = self._count(source, lambda values: len(function(values)))
        found = self._recorder.record(UNIQUE, (source, is_consecutive, *count), {})
        RecordInfo(self._recorder.node_of(found[0]).all_input_nodes[0]).unrepeatable = True
        return found


def _is_late(tensor: Tensor) -> bool:
    traced = traced_of(tensor)
    return traced is not None and bool(late_names(repr(traced.metadata.shape)))


_RULES: dict[Any, Callable[[Selections, Any, dict[str, Any]], Any]] = {
    **dict.fromkeys(operators("nonzero.default argwhere.default"), Selections._nonzero),
    **dict.fromkeys(operators("nonzero_numpy.default where.default"), Selections._where),
    **dict.fromkeys([aten.index.Tensor, *_PUTS], Selections._index),
    aten.masked_select.default: Selections._masked_select,
    **dict.fromkeys(operators("_unique2.default unique_consecutive.default"), Selections._unique),
}
DEPEND_ON_DATA = frozenset(_RULES)
COUNTED = frozenset(
    op for op, rule in _RULES.items() if rule not in (Selections._index, Selections._masked_select)
)
"""The length of the first result of these is among the answers."""
