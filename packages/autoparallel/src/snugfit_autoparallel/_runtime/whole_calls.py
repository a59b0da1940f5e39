"""Runs a call whole on each rank, through `snugfit.fit`'s own runtime, and gathers each weight where it is
read.

So whatever one device can run, this can: changing sizes, graph breaks, and a batch of its own on each rank.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed
from snugfit.internal.devices import hardware
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.planning import Analysed, Budget, Chooser, FitOptions, FitRuntime, Ledger, Trace
from snugfit.internal.ranks import is_collective, local_of
from snugfit.plugin import FittedGraph
from snugfit_autoparallel._comm.weights import add_gradient
from snugfit_autoparallel._lower.program import Fetch
from snugfit_autoparallel._runtime.parameters import Parameters
from snugfit_autoparallel._runtime.room import MeshRoom
from snugfit_autoparallel._torch_private import set_parameter_table, tensor_tables

_UNLIMITED = 1 << 62


class _Reader(Sealed):
    def __init__(self, reads: Mapping[str, Callable[[Tensor], Tensor]]) -> None:
        self.reads = reads


class _Table(dict[str, Any]):
    """Stands in for a module's table of parameters. It holds their shards, and gives their whole values."""

    reader: _Reader

    def __getitem__(self, key: str) -> Any:
        shard = super().__getitem__(key)
        return shard if shard is None else self.reader.reads[key](shard)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        return ((key, self[key]) for key in self)

    def values(self) -> Any:
        return map(self.__getitem__, self)


class WholeCalls(Sealed):
    """Implements `SharedDevice`."""

    takes_calls_back = False

    def __init__(
        self, parameters: Parameters, fetches: Mapping[str, Fetch], room: MeshRoom, options: FitOptions
    ) -> None:
        self._parameters, self._room, self._is_installed = parameters, room, False
        budget = Budget(None, _UNLIMITED, False) if options.budget.is_auto else options.budget
        chooser = Chooser(budget, options.fuse, options.compile, lambda _: room.host_bytes, only_if_sure=True)
        # Only in a plan do collectives overlap with the work, and are gathered weights dropped.
        chooser.shared_device, chooser.always_plans = self, True
        self.runtime, self._checked = FitRuntime(options, chooser), weakref.WeakSet[Analysed]()
        self._own_gradient_bytes = weakref.WeakKeyDictionary[Analysed, int]()
        self._shards = {name: _leaf_of(weight) for name, weight in parameters.named.items()}
        names, self._tables = {id(each): name for name, each in parameters.named.items()}, []
        for module in parameters.model.modules():
            if own := tensor_tables(module)[0]:
                table = _Table(
                    {key: None if x is None else self._shards[names[id(x)]] for key, x in own.items()}
                )
                table.reader = _Reader(
                    {key: fetches[names[id(x)]].read for key, x in own.items() if x is not None}
                )
                self._tables.append((module, own, table))

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """For each pass, as a backward pass may run the model's code again."""
        if self._is_installed:
            yield
            return
        try:
            self._is_installed = True
            for module, _, table in self._tables:
                set_parameter_table(module, table)
            yield
        finally:
            self._is_installed = False
            for module, own, _ in self._tables:
                set_parameter_table(module, own)

    def run(self, run: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        """A trace is shown which gradients exist, as the new ones take no memory where they are added."""
        self._parameters.check()
        pairs = [(self._shards[name], weight) for name, weight in self._parameters.named.items()]
        try:
            for shard, weight in pairs:
                shard.requires_grad_(weight.requires_grad)
                shard.grad = None if weight.grad is None else local_of(weight.grad)
            with self.gathering():
                return run(self.runtime, function, args, kwargs)
        finally:
            for shard, _ in pairs:
                shard.grad = None

    def available_bytes(self, source: Analysed, ledger: Ledger, need: int | None) -> int:
        return self._room.budget_bytes - self._beside_bytes(source, ledger)

    def _beside_bytes(self, source: Analysed, ledger: Ledger) -> int:
        caller = source.caller_bytes if isinstance(source, Trace) and ledger.is_whole(source) else 0
        served = self._room.serving_bytes + self._served_gradient_bytes(source)
        return self._room.held_bytes() + served + caller + ledger.used_bytes

    def _served_gradient_bytes(self, source: Analysed) -> int:
        """The new gradients that its own plan does not count."""
        if not source.differentiable:
            return 0
        if source not in self._own_gradient_bytes:
            device = self._parameters.device
            new = (
                x.tensor_meta
                for x in source.inputs
                if x.is_parameter and x.requires_grad and not x.has_gradient
            )
            sizes = (hardware(device).rounded(each.nbytes) for each in new if each.device == device)
            self._own_gradient_bytes[source] = sum(sizes)
        return max(self._room.served_gradient_bytes() - self._own_gradient_bytes[source], 0)

    def offer(self, source: Analysed, ledger: Ledger, wanted_bytes: int) -> None:
        self._offered = self._beside_bytes(source, ledger), ledger.is_part

    def require(self, least_bytes: int) -> None:
        beside, is_part = self._offered
        if least_bytes + beside > self._room.budget_bytes:
            raise self._room.refusal(least_bytes + beside, can_start_again=not is_part)

    def commit(self, source: Analysed, ledger: Ledger, fitted: FittedGraph | None) -> None:
        if source not in self._checked:
            _refuse_writes(source)
            self._checked.add(source)
        peak = source.peak_bytes if fitted is None else source.with_overheads(fitted.peak_bytes)
        self._room.note_call(peak, self._beside_bytes(source, ledger), source, fitted)


def _leaf_of(weight: Any) -> nn.Parameter:
    """On the shard's memory. It passes its gradient on as soon as it has one."""
    leaf = nn.Parameter(local_of(weight).detach(), weight.is_floating_point())
    if leaf.requires_grad:
        leaf.register_post_accumulate_grad_hook(partial(_pass_on, weight))
    return leaf


def _pass_on(weight: Any, leaf: Tensor) -> None:
    gradient, leaf.grad = leaf.grad, None
    if gradient is not None:
        add_gradient(weight, gradient)


def _refuse_writes(source: Analysed) -> None:
    for storage in (each for known in source.facts.nodes.values() for each in known.writes):
        inputs = storage.all_input_nodes
        if is_collective(storage.target) or (
            storage.target is torch.ops.aten.cat.default
            and is_collective(source.facts.nodes[inputs[0]].storage.target)
        ):
            name = NodeInfo(source.facts.nodes[inputs[0]].storage).state or NodeInfo(storage).module
            raise SnugfitError(
                f"The call writes into the weight {name!r}, of which it has only a gathered copy. "
                "Write into it between calls, or make it a buffer."
            )
