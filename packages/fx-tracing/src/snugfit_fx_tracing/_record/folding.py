"""Keeps a very long graph short: a module's call becomes one node, and equal calls share a body.

A module that is called again with like arguments, as in recycling, is not even run again, provided that
the Python state that it can read has not changed.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import fx

from snugfit.internal.calls import Fetched
from snugfit.internal.graphs import NodeInfo, named
from snugfit.internal.layouts import is_dense
from snugfit.internal.operators import instances
from snugfit.internal.planning import contents_of
from snugfit.plugin import Call, TensorMetadata
from snugfit_fx_tracing._guards.frames import unwatched
from snugfit_fx_tracing._record.functions import filled, with_holes
from snugfit_fx_tracing._record.nodes import RecordInfo
from snugfit_fx_tracing._record.questions import question_about
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.spans import extract, since
from snugfit_fx_tracing._record.tensors import first_subclass, metadata_of
from snugfit_fx_tracing._traced import Storage, Untraceable

# In operators. Planning takes about a millisecond for each, and a loop cannot cross the edge of a body.
LONGEST_FLAT, _SHORTEST_FOLDED = 20_000, 100


class TooLong(Untraceable):
    """The call is to be traced again, with the calls directly inside these modules folded."""

    def __init__(self, around: frozenset[int]) -> None:
        super().__init__("the graph is long")
        self.around = around


@dataclass
class _Open:
    module: int
    first: int
    """How many nodes the graph had."""


class _Folded(NamedTuple):
    """All that it takes to make the same call again."""

    target: Callable[..., Any]
    body: fx.Graph
    sources: Sequence[fx.Node | int]
    """For each placeholder: a node, or the place of one of the call's tensors."""
    result: Any
    values: Sequence[TensorMetadata]


class State(Protocol):
    """The model's Python state, as it is traced."""

    @property
    def frames_seen(self) -> int: ...

    def as_it_is(self, module: torch.nn.Module) -> Callable[[], bool]: ...


class Folder:
    def __init__(self, recorder: Recorder, around: frozenset[int] | None, state: State) -> None:
        """With no modules `around`, nothing is folded until the graph turns out to be long."""
        self._recorder, self._around, self._state = recorder, around, state
        self._open = [_Open(0, 0)]
        self._bodies: dict[Hashable, tuple[Callable[..., Any], fx.Graph]] = {}
        self._known: dict[Hashable, tuple[_Folded, Callable[[], bool]]] = {}
        self._large: set[type] = set()
        self._may_stop, self._depth = True, 0
        self.has_folded = False

    def call(self, module: torch.nn.Module, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        recorder, around = self._recorder, self._around
        folds = around is not None and id(module) not in around and not self._depth
        if folds:
            with self._apart():
                key, given = self._key(module, args, kwargs)
                if (known := self._known.get(key)) and known[1]():
                    return self._again(known[0], given)
                holds = self._state.as_it_is(module) if key and type(module) in self._large else None
                last, before = next(iter(reversed(recorder.graph.nodes))), self._traces_left()
        with self._inside(module, folds) as entered:
            result = run()
        if len(recorder.graph.nodes) - entered.first < _SHORTEST_FOLDED:
            return result
        with self._apart():
            self._stop_if_long()
            self._large.add(type(module))
            if folds and (made := self._fold(since(last), result, given)) and holds and holds():
                is_same = before == self._traces_left() and key == self._key(module, args, kwargs)[0]
                self._known.update([(key, (made, holds))] * is_same)
        return result

    @contextmanager
    def _apart(self) -> Iterator[None]:
        with self._recorder.outside(), unwatched():
            yield

    @contextmanager
    def _inside(self, module: torch.nn.Module, folds: bool) -> Iterator[_Open]:
        self._open.append(entered := _Open(id(module), len(self._recorder.graph.nodes)))
        self._depth += folds
        try:
            yield entered
        finally:
            self._open.pop()
            self._depth -= folds

    def _stop_if_long(self) -> None:
        nodes, around = self._recorder.graph.nodes, self._around or frozenset()
        lengths = {each.module: len(nodes) - each.first for each in self._open if each.module not in around}
        if self._may_stop and max(lengths.values(), default=0) > LONGEST_FLAT:
            learns = any(NodeInfo(node).requires_grad for node in nodes if node.op != "placeholder")
            self._may_stop = not (
                learns or any(isinstance(x, Fetched) for x in self._recorder.inputs.values())
            )
            if self._may_stop:
                raise TooLong(around.union(key for key, each in lengths.items() if each > LONGEST_FLAT // 2))

    def _traces_left(self) -> Any:
        """What a call may change that no guard sees. Code that runs for the first time has no guard yet."""
        state: Any = np.random.get_state()
        return (
            self._state.frames_seen,
            len(self._recorder.answers),
            random.getstate(),
            state[1].tobytes(),
            state[2:],
        )

    def _key(self, module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Hashable, list[fx.Node]]:
        """None where the arguments hold more than a key can tell."""
        recorder, call = self._recorder, Call(module, args, kwargs)
        if first_subclass(call.tensors) or any(recorder.name_of(each) is None for each in call._foreign):
            return None, []
        nodes = [recorder.node_of(each) for each in call.tensors]
        own = [(nodes.index(x), NodeInfo(x).lazy_bits, NodeInfo(x).state) for x in nodes]
        return (id(module), call.key, *own), nodes

    def _fold(self, inner: list[fx.Node], result: Any, given: Sequence[fx.Node]) -> _Folded | None:
        """None if it stays as it is, or if the call cannot be made again from what this knows."""
        recorder, own = self._recorder, set(inner)
        returned = {id(each) for each in instances(result, torch.Tensor)}
        alive = [x for x in list(recorder.alive.values()) if recorder.record_of(x).node in own]
        # A table that the call has put into a library's cache is worked out later, from its operators.
        kept = [question_about(id, [recorder.node_of(x)]) for x in alive if id(x) not in returned]
        staying = {node for each in kept if each for node in each.steps} & own
        if not all(kept) or any(RecordInfo(node).storage_writes for node in staying):
            return None
        inner = [node for node in inner if node not in staying]
        outputs = [x for x in alive if id(x) in returned and recorder.node_of(x) not in staying]
        if not self._is_apart(inner, outputs):
            return None
        own -= staying
        sources = list(dict.fromkeys(x for node in inner for x in node.all_input_nodes if x not in own))
        body = extract(inner, [recorder.node_of(each) for each in outputs])
        target, body = self._bodies.setdefault(_contents(body), (_running(body), body))
        values = list(map(metadata_of, outputs))
        for tensor, (item, memory) in zip(outputs, self._add(target, body, sources, values), strict=True):
            traced = recorder.record_of(tensor)
            traced.node, traced.memory = item, memory
        for node in reversed(inner):
            recorder.graph.erase_node(node)
        blanks, tensors = with_holes(result, lambda _: False)
        shape = Call(id, [result], {})
        is_plain = not shape._foreign and all(
            type(each) in (tuple, list, dict) and recorder.name_of(each) is None for each in shape._containers
        )
        places = {id(each): at for at, each in enumerate(outputs)}
        if not (is_plain and all(id(each) in places and not vars(each) for each in tensors)):
            return None
        order = [places[id(each)] for each in tensors]
        return _Folded(
            target, body, [given.index(x) if x in given else x for x in sources], (blanks, order), values
        )

    def _is_apart(self, inner: Sequence[fx.Node], outputs: Sequence[torch.Tensor]) -> bool:
        """It writes into nothing from before, and each of its results is all of a memory of its own."""
        own, recorder = set(inner), self._recorder
        if any(NodeInfo(node).requires_grad or NodeInfo(node).statement for node in inner):
            return False
        sources = {each for node in inner for each in node.all_input_nodes} - own
        if not all(own.isdisjoint(RecordInfo(each).storage_writes) for each in sources):
            return False
        owners = [recorder.locate(each)[1].owner for each in outputs]
        return len(set(owners)) == len(owners) and all(
            owner in own
            and type(tensor) is torch.Tensor
            and is_dense(value := metadata_of(tensor))
            and value.nbytes == NodeInfo(owner).tensor_meta.nbytes
            and not any(NodeInfo(recorder.node_of(tensor)).lazy_bits)
            for tensor, owner in zip(outputs, owners, strict=True)
        )

    def _add(
        self, target: Any, body: fx.Graph, sources: Sequence[fx.Node], values: Sequence[TensorMetadata]
    ) -> list[tuple[fx.Node, Storage]]:
        node = self._recorder.add_node(target, sources, {}, "call")
        info = RecordInfo(node)
        info.tensor_meta, info.unrepeatable, info.draws = tuple(values), True, _draws(body)
        items = [self._recorder.item_of(node, at, each) for at, each in enumerate(values)]
        info.body, made = body, [(item, Storage(item, external=False)) for item in items]
        for item, memory in made:
            RecordInfo(item).storage_writes = memory.writes
        self.has_folded = True
        return made

    def _again(self, known: _Folded, given: Sequence[fx.Node]) -> Any:
        sources = [given[each] if isinstance(each, int) else each for each in known.sources]
        made = zip(self._add(known.target, known.body, sources, known.values), known.values, strict=True)
        tensors = [self._recorder.wrap(item, value, memory, False) for (item, memory), value in made]
        blanks, order = known.result
        return filled(blanks, [tensors[at] for at in order])


def _draws(body: fx.Graph) -> bool:
    return any(NodeInfo(node).draws for node in body.nodes)


def _contents(body: fx.Graph) -> Hashable:
    places = {node.name: at for at, node in enumerate(body.nodes)}
    return contents_of(body), tuple(places.get(NodeInfo(node).held_until or "") for node in body.nodes)


def _running(body: fx.Graph) -> Callable[..., Any]:
    module = cache(lambda: fx.GraphModule(torch.nn.Module(), body, "Body"))
    return named(lambda *tensors: module().forward(*tensors), "call")
