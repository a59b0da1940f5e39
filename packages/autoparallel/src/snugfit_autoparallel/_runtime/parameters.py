"""Gives a model DTensors for parameters, and shows a trace their whole shapes."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed, take_lazy_values
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.layouts import dense_strides
from snugfit.internal.ranks import Channel, local_of, with_local, wrapper_like
from snugfit_autoparallel._comm.rank import Rank
from snugfit_autoparallel._runtime.agreement import first_ranks_value
from snugfit_autoparallel._spec import ShardingSpec
from snugfit_autoparallel._torch_private import hasten, relist_weights, tensor_tables

_REPLACED = "_snugfit_replaced"


def distributed(local: torch.Tensor, shape: tuple[int, ...], spec: ShardingSpec, device_mesh: Any) -> DTensor:
    whole = {"shape": torch.Size(shape), "stride": dense_strides(shape)}
    return DTensor.from_local(local.contiguous(), device_mesh, spec.to_dtensor(), run_check=False, **whole)  # type: ignore[arg-type]


def local_part(tensor: DTensor) -> torch.Tensor:
    """Its gradient is passed on as soon as it is made, as a plan expects."""
    result: torch.Tensor = _LocalPart.apply(tensor) if tensor.requires_grad else tensor.to_local()
    if result.grad_fn is not None:
        hasten(result.grad_fn)
    return result


class _LocalPart(torch.autograd.Function):
    """`to_local` guesses the gradient's whole strides from its shard's. Where they are not the weight's,
    autograd copies the gradient, and for uneven shards DTensor then gathers it on every rank."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.wrapped = wrapper_like(tensor)
        return local_of(tensor).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if gradient is None else ctx.wrapped(gradient.contiguous())


def check_that_ranks_agree(model: nn.Module, *options: object) -> None:
    tensors = [(name, t.shape, t.dtype) for name, t in (*model.named_parameters(), *model.named_buffers())]
    first, *others = Channel.current().collect([*tensors, *options])
    for rank, other in enumerate(others, 1):
        if other != first:
            odd = next((x for x in (*other, *first) if x not in other or x not in first), "another order")
            raise SnugfitError(f"Ranks 0 and {rank} have different models or options: only one has {odd}.")


class Parameters(Sealed):
    """Every rank takes rank 0's values, one tensor at a time. Ties survive."""

    def __init__(self, model: nn.Module, device_mesh: Any, rank: Rank, device: torch.device) -> None:
        self.model, self.device_mesh, self.rank, self.device = model, device_mesh, rank, device
        self.named: dict[str, Any] = {}
        self.behind: dict[int, Any] = {}
        """The DTensor for each stand-in, by its id."""
        self.slots: list[tuple[nn.Module, str, Any]] = []
        self._stand_ins: dict[int, nn.Parameter] = {}
        self._dtypes: dict[int, torch.dtype] = {}
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], torch.UntypedStorage]] = {}
        """Each DTensor's shard, and the empty storage that the DTensor had with it."""

    def spread(
        self, whole: torch.Tensor, spec: ShardingSpec, dtype: torch.dtype, device: torch.device
    ) -> Any:
        local = _piece_of(whole, spec, self.rank.mesh_shape, self.rank.coordinate)
        local = local.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        return with_local(distributed(local.to("meta"), tuple(whole.shape), spec, self.device_mesh), local)

    def take_over(self, layouts: Mapping[str, tuple[ShardingSpec, torch.dtype, torch.device]]) -> None:
        model, lazy, placed = self.model, take_lazy_values(self.model), dict[int, torch.Tensor]()
        places = defaultdict[int, list[tuple[nn.Module, str]]](list)
        for module in model.modules():
            for key, old in tensor_tables(module)[0].items():
                places[id(old)].append((module, key))
        for name, layout in layouts.items():
            old = model.get_parameter(name)
            values = self.spread(first_ranks_value(old, lazy.get(name, old.detach), self.device), *layout)
            new = self.named[name] = nn.Parameter(values, old.requires_grad)
            self._dtypes[id(new)], vars(old)[_REPLACED] = new.dtype, True
            for module, key in places[id(old)]:
                tensor_tables(module)[0][key] = new
                self.slots.append((module, key, new))
            self._has_new_data(new)
        for module in dict.fromkeys(module for module, _, _ in self.slots):
            module.register_load_state_dict_pre_hook(_take_own_shards)
        for name, buffer in model.named_buffers():
            placed[id(buffer)] = first_ranks_value(buffer, lazy.get(name, buffer.detach), self.device).to(
                self.device
            )
        for buffers in (tensor_tables(module)[1] for module in model.modules()):
            buffers.update({key: placed.get(id(each), each) for key, each in buffers.items()})
        _guard_optimizers()

    def show_as(self, dtypes: Mapping[str, torch.dtype]) -> None:
        for name, real in self.named.items():
            blank = torch.empty(real.shape, dtype=dtypes.get(name, real.dtype), device="meta")
            self._stand_ins[id(real)] = stand_in = nn.Parameter(blank, real.requires_grad)
            self.behind[id(stand_in)] = real
        with self.as_whole():
            for module in self.model.modules():
                relist_weights(module)

    def check(self) -> None:
        for module, key, real in self.slots:
            if real.dtype != self._dtypes[id(real)] or tensor_tables(module)[0].get(key) is not real:
                raise SnugfitError(
                    f"A parameter {key!r} was replaced or converted after the model was sharded."
                )
            if self._has_new_data(real):
                raise SnugfitError(
                    f"The .data of a parameter {key!r} was assigned to, which does not change a DTensor's "
                    "values. Write into it with .data.copy_()."
                )

    def _has_new_data(self, real: Any) -> bool:
        """Since it was last asked. `Module.to` also gives it another storage, but with another shard."""
        before, shard, storage = self._seen.get(id(real)), local_of(real), real.untyped_storage()
        self._seen[id(real)] = weakref.ref(shard), storage
        return before is not None and before[0]() is shard and before[1] is not storage

    def refuse_added(self) -> None:
        for name, each in self.model.named_parameters():
            if each.requires_grad and id(each) not in self._dtypes:
                raise SnugfitError(
                    f"The parameter {name!r} is new since the model was sharded, so the ranks would not "
                    "train it together. Change the model before snugfit.fit."
                )

    @contextmanager
    def as_whole(self) -> Iterator[None]:
        """The model has plain parameters on the meta device meanwhile."""
        self.check()
        try:
            for module, key, real in self.slots:
                tensor_tables(module)[0][key] = self._stand_ins[id(real)].requires_grad_(real.requires_grad)
            yield
        finally:
            for module, key, real in self.slots:
                tensor_tables(module)[0][key] = real


def _take_own_shards(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook, so that `load_state_dict` takes whole tensors too. Every rank is given the same."""
    for key, weight in tensor_tables(module)[0].items():
        given: Any = state.get(prefix + key)
        is_whole = isinstance(given, torch.Tensor) and not isinstance(given, DTensor)
        if is_whole and isinstance(weight, DTensor) and given.shape == weight.shape:
            rank = tuple(weight.device_mesh.shape), tuple(weight.device_mesh.get_coordinate() or ())
            own = _piece_of(given.detach(), ShardingSpec.from_dtensor(weight.placements), *rank)
            state[prefix + key] = with_local(weight, own.to(local_of(weight)))


def _piece_of(
    whole: torch.Tensor, spec: ShardingSpec, mesh_shape: tuple[int, ...], coordinate: tuple[int, ...]
) -> torch.Tensor:
    own = spec.ranges(tuple(whole.shape), mesh_shape, coordinate)
    return whole[tuple(slice(each.start, each.stop) for each in own)]


def refuse_replaced(graph: fx.Graph, inputs: Sequence[torch.Tensor]) -> None:
    for node, each in zip(graph.find_nodes(op="placeholder"), inputs, strict=False):
        if node.users and hasattr(each, _REPLACED):
            raise SnugfitError(
                f"{NodeInfo(node).state!r} is a parameter from before the model was sharded. It would no "
                "longer be trained. Read it from its module, or keep it in an nn.ParameterList."
            )


@functools.cache
def _guard_optimizers() -> None:
    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if any(hasattr(each, _REPLACED) for group in optimizer.param_groups for each in group["params"][:1]):
            raise SnugfitError(
                "The optimizer holds parameters that sharding has replaced. Make it afterwards."
            )

    register_optimizer_step_pre_hook(check)
