"""Runs a call whole on each rank, through `snugfit.fit`'s own runtime, and gathers each weight where it is
read.

So whatever one device can run, this can: changing sizes, graph breaks, and a batch of its own on each rank.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed, standing_for_leaf
from snugfit.internal.devices import hardware
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.planning import Analysed, Budget, Chooser, FitOptions, FitRuntime, Ledger, Trace
from snugfit.internal.ranks import is_collective, local_of, with_local
from snugfit.plugin import FittedGraph
from snugfit_autoparallel._comm.courier import Courier
from snugfit_autoparallel._comm.weights import add_gradient
from snugfit_autoparallel._lower.program import Fetch
from snugfit_autoparallel._runtime.parameters import Parameters
from snugfit_autoparallel._runtime.room import MeshRoom
from snugfit_autoparallel._torch_private import has_hooks, hasten, set_parameter_table, tensor_tables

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
        self._shards: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}
        """For a weight and its `requires_grad`: its own piece, and what a call is given for that."""
        names, self._tables = {id(each): name for name, each in parameters.named.items()}, []
        for module in parameters.model.modules():
            if own := tensor_tables(module)[0]:
                table = _Table(own)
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
        self._parameters.check()
        for _, own, table in self._tables:
            table.update({key: self._shard_of(each) for key, each in own.items() if each is not None})
        with self.gathering():
            return run(self.runtime, function, args, kwargs)

    def _shard_of(self, weight: Any) -> Tensor:
        """The same in every call, as a trace knows it by its identity."""
        known = self._shards.get(key := (id(weight), weight.requires_grad))
        if known is None or known[0] is not local_of(weight):
            with torch.inference_mode(False), torch.enable_grad():
                shard = standing_for_leaf(_Shard.apply(weight, Courier.current()), weight)
            if shard.grad_fn is not None:
                hasten(shard.grad_fn)
            known = self._shards[key] = local_of(weight), shard
        return known[1]

    def available_bytes(self, source: Analysed, ledger: Ledger, need: int | None) -> int:
        return self._room.budget_bytes - self._beside_bytes(source, ledger)

    def _beside_bytes(self, source: Analysed, ledger: Ledger) -> int:
        caller = source.caller_bytes if isinstance(source, Trace) and ledger.is_whole(source) else 0
        served = self._room.serving_bytes + self._served_gradient_bytes(source)
        return self._room.held_bytes() + served + caller + ledger.used_bytes

    def _served_gradient_bytes(self, source: Analysed) -> int:
        """The new gradients that its own plan does not count, or that may come before it expects them."""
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
        own = self._own_gradient_bytes[source] * (not self._room.waiting.share_gradients)
        return max(self._room.served_gradient_bytes() - own, 0)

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


class _Shard(torch.autograd.Function):
    """A weight's own piece. Autograd comes here in every pass that asks for the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Any, courier: Courier) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.weight, ctx.courier = weight, courier
        return local_of(weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Any, None]:
        if ctx.courier.is_selective:
            raise SnugfitError(
                "With a batch for each rank, torch.autograd.grad and backward(inputs=...) cannot give a "
                "weight's gradient, as other ranks add to it in their own time. Call backward(), and read "
                ".grad. To leave weights out, call requires_grad_(False) on them."
            )
        if gradient is None:
            return None, None
        # On a single rank no collective has made it, so another tensor's gradient may share its memory.
        if has_hooks(ctx.weight) or ctx.courier.channel.size == 1:
            return with_local(ctx.weight, gradient.contiguous()), None
        add_gradient(ctx.weight, gradient.contiguous())  # Autograd would use DTensor's slower dispatch.
        return None, None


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
