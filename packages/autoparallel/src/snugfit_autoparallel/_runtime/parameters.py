"""Gives a model DTensors for parameters, and shows a trace their whole shapes."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from snugfit import SnugfitError
from snugfit.internal.calls import take_lazy_values
from snugfit.internal.layouts import dense_strides
from snugfit_autoparallel._lower.collectives import Rank
from snugfit_autoparallel._runtime.agreement import first_ranks_value
from snugfit_autoparallel._spec import ShardingSpec
from snugfit_autoparallel._torch_private import relist_weights, tensor_tables

_REPLACED = "_snugfit_replaced"


def is_replaced(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, _REPLACED)


def distributed(local: torch.Tensor, shape: tuple[int, ...], spec: ShardingSpec, device_mesh: Any) -> DTensor:
    whole = {"shape": torch.Size(shape), "stride": dense_strides(shape)}
    return DTensor.from_local(local.contiguous(), device_mesh, spec.to_dtensor(), run_check=False, **whole)  # type: ignore[arg-type]


def local_part(tensor: DTensor) -> torch.Tensor:
    result: torch.Tensor = _LocalPart.apply(tensor) if tensor.requires_grad else tensor.to_local()
    return result


class _LocalPart(torch.autograd.Function):
    """`to_local` guesses the gradient's whole strides from its shard's. Where they are not the weight's,
    autograd copies the gradient, and for uneven shards DTensor then gathers it on every rank."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.layout = tuple(tensor.shape), ShardingSpec.from_dtensor(tensor.placements), tensor.device_mesh
        return tensor.to_local().view(tensor.to_local().shape)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> DTensor | None:
        return None if gradient is None else distributed(gradient, *ctx.layout)


class Parameters:
    """Every rank takes rank 0's values, one tensor at a time. Ties survive."""

    def __init__(
        self,
        model: nn.Module,
        specs: Mapping[str, ShardingSpec],
        device_mesh: Any,
        rank: Rank,
        device: torch.device,
    ) -> None:
        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        lazy = take_lazy_values(model)
        tables = [table for module in model.modules() for table in tensor_tables(module)]
        made: dict[int, Any] = {}
        for name, old in tensors.items():
            whole = first_ranks_value(old, lazy.get(name, old.detach), device)
            if name not in specs:
                made[id(old)] = whole.to(device)
                continue
            own = specs[name].ranges(tuple(old.shape), rank.mesh_shape, rank.coordinate)
            local = whole[tuple(slice(each.start, each.stop) for each in own)]
            local = local.to(device, copy=True, memory_format=torch.contiguous_format)
            made[id(old)] = nn.Parameter(
                distributed(local, tuple(old.shape), specs[name], device_mesh), old.requires_grad
            )
            del whole
        self._slots: list[tuple[dict[str, Any], str, nn.Parameter, nn.Parameter]] = []
        stand_ins: dict[int, nn.Parameter] = {}
        for table in tables:
            for key, old in [item for item in table.items() if item[1] is not None]:
                table[key] = new = made[id(old)]
                if isinstance(old, nn.Parameter):
                    setattr(old, _REPLACED, True)
                    blank = nn.Parameter(
                        torch.empty(old.shape, dtype=old.dtype, device="meta"), old.requires_grad
                    )
                    self._slots.append((table, key, new, stand_ins.setdefault(id(new), blank)))
        self.behind = {id(blank): real for _, _, real, blank in self._slots}
        """The DTensor for each stand-in, by its id."""
        with self.as_whole():
            for module in model.modules():
                relist_weights(module)
        _guard_optimizers()

    @contextmanager
    def as_whole(self) -> Iterator[None]:
        """The model has plain parameters on the meta device meanwhile."""
        for table, key, real, blank in self._slots:
            if table.get(key) is not real or real.dtype != blank.dtype:
                raise SnugfitError(
                    f"A parameter {key!r} was replaced or converted after the model was sharded."
                )
        try:
            for table, key, real, blank in self._slots:
                table[key] = blank.requires_grad_(real.requires_grad)
            yield
        finally:
            for table, key, real, _ in self._slots:
                table[key] = real


@functools.cache
def _guard_optimizers() -> None:
    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if any(is_replaced(each) for group in optimizer.param_groups for each in group["params"][:1]):
            raise SnugfitError(
                "The optimizer holds parameters that snugfit.shard has replaced. Make it afterwards."
            )

    register_optimizer_step_pre_hook(check)
