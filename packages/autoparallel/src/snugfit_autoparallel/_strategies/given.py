"""Reads and checks what the user gives the planner."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.internal.memory import state_bytes
from snugfit.internal.planning import unfitted
from snugfit.plugin import Call, TensorMetadata
from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._plan import check_placement
from snugfit_autoparallel._spec import ShardingSpec


def mesh_from(mesh: Any) -> Mesh:
    return mesh if isinstance(mesh, Mesh) else Mesh((mesh,) if isinstance(mesh, int) else mesh)


def pins_from(
    placements: Mapping[str, Any], call: Call, mesh: Mesh
) -> tuple[dict[str, ShardingSpec], dict[int, ShardingSpec]]:
    """Of parameters, by name; and of the call's tensors, by position."""
    from torch.distributed.tensor import DTensor

    for path, each in zip(call._paths, call.tensors, strict=True):
        if isinstance(each, DTensor):
            name = call._name_of(path)
            raise TypeError(
                f"The example's {name!r} is a DTensor. Pass a plain tensor of its whole shape, which may be "
                f"on the meta device, and placements={ {name: list(each.placements)} }."
            )
    model: Any = call.function
    names, pinned, given = names_of(model), dict[str, ShardingSpec](), dict[int, ShardingSpec]()
    for name, each in placements.items():
        places = [at for at, path in enumerate(call._paths) if call._name_of(path) == name]
        if name in names:
            pinned[names[name]] = _pin(name, each, model.get_parameter(name).ndim, mesh)
        elif places:
            given |= {at: _pin(name, each, call.tensors[at].ndim, mesh) for at in places}
        else:
            raise ValueError(
                f"placements names {name!r}, which is no parameter, and no argument with a tensor. "
                "Parameters have the names that named_parameters() gives."
            )
    return pinned, given


def plain_model(model: Any) -> nn.Module:
    inner, options = unfitted(model)
    if options is not None:
        raise SnugfitError(
            "Shard the plain model, not a fitted one: a sharded model chunks by itself if it must."
        )
    for name, each in inner.named_parameters():
        if type(each) is not nn.Parameter:
            raise SnugfitError(f"{name!r} is a {type(each).__name__}. Only plain parameters can be sharded.")
    return inner  # type: ignore[no-any-return]


def names_of(model: nn.Module) -> dict[str, str]:
    """For each path to a parameter, its one name."""
    names = {id(each): name for name, each in model.named_parameters()}
    return {path: names[id(each)] for path, each in model.named_parameters(remove_duplicate=False)}


def _pin(name: str, placements: Any, ndim: int, mesh: Mesh) -> ShardingSpec:
    from torch.distributed.tensor import Shard

    given = placements if isinstance(placements, tuple | list) else [placements]
    given = [Shard(each.dim + ndim) if type(each) is Shard and each.dim < 0 else each for each in given]
    check_placement(name, spec := ShardingSpec.from_dtensor(given), ndim, mesh)
    return spec


def state_factors(optimizer: Any, parameters: Mapping[str, nn.Parameter]) -> dict[str, float]:
    if optimizer is None:
        return {}
    if isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError("optimizer must be a class or a function of the parameters: sharding replaces them.")
    trained = {name: TensorMetadata.of(each) for name, each in parameters.items() if each.requires_grad}
    sizes = {value: state_bytes(optimizer, [value]) for value in set(trained.values())}
    return {name: sizes[value] / max(value.nbytes, 1) for name, value in trained.items()}
