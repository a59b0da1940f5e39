"""The rule that needs no solver: linear, element-wise operators, linear become a column and a row shard."""

import warnings

from torch import fx, nn
from torch.distributed.device_mesh import DeviceMesh

from snugfit.internal.text import SnugfitWarning
from snugfit_autoparallel._mlp.layers import ColumnLinear, RowLinear, ShardDropout
from snugfit_autoparallel._mlp.match import Mlp, find_mlps


def transformer_mlp_pass(graph_module: fx.GraphModule, device_mesh: DeviceMesh) -> fx.GraphModule:
    """Shards the hidden features of each MLP over a 1-D mesh, in place, and returns `graph_module`.

    `graph_module` comes from `symbolic_trace(model)` with no examples. It shares its layers with the model,
    so the model is sharded too. Their parameters are replaced by DTensors: make the optimizer afterwards.
    Every rank makes this call, and then runs the same inputs from the same seed.

    A pair of linears stays dense unless its hidden value meets only element-wise operators and goes nowhere
    else, and both are plain `nn.Linear`s that are called once, with no hooks and no tied weights. It also
    stays dense inside a layer that is not traced into, such as `nn.TransformerEncoderLayer`, with a hidden
    dropout that is functional or shared, and if a rank's shard would be empty. Only what the trace saw is
    checked. A hidden `nn.Dropout` draws its full-width mask for a moment.
    """
    _check(graph_module, device_mesh)
    if not any(isinstance(module, nn.Linear) for module in graph_module.modules()):
        warnings.warn(
            "transformer_mlp_pass found no nn.Linear in the graph, and sharded nothing. It needs a "
            "module-level graph: call symbolic_trace(model) with no meta_args.",
            SnugfitWarning,
            stacklevel=2,
        )
    for mlp in find_mlps(graph_module, device_mesh.size()):
        _shard(mlp, device_mesh)
    return graph_module


def _check(graph_module: object, mesh: object) -> None:
    if not isinstance(graph_module, fx.GraphModule):
        raise TypeError(
            f"graph_module must be a torch.fx.GraphModule, but got {type(graph_module).__name__}. "
            "Pass symbolic_trace(model)."
        )
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"device_mesh must be a DeviceMesh, but got {type(mesh).__name__}.")
    if mesh.ndim != 1:
        raise ValueError(
            f"device_mesh must be 1-D, but has shape {tuple(mesh.shape)}. "
            "Pass the axis to shard over, as in mesh['tp']."
        )
    if mesh.get_coordinate() is None:
        raise ValueError(f"device_mesh must hold this rank, but holds {mesh.mesh.tolist()}.")


def _shard(mlp: Mlp, mesh: DeviceMesh) -> None:
    """The modules stay the same objects, which is how the change reaches the model."""
    for column in mlp.columns:
        _distribute(column, mesh, weight=0, bias=0)
        column.__class__ = ColumnLinear
    _distribute(mlp.row, mesh, weight=1, bias=None)
    mlp.row.__class__ = RowLinear
    width = mlp.row.in_features
    for dropout in mlp.dropouts:
        dropout.__class__ = ShardDropout
        vars(dropout).update(width=width, start=_span(width, mesh)[0])


def _distribute(linear: nn.Linear, mesh: DeviceMesh, **axes: int | None) -> None:
    """Cuts each parameter along its axis, or replicates it."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor  # Slow to import.

    for name, axis in axes.items():
        if (parameter := getattr(linear, name)) is None:
            continue
        whole, placements = parameter.detach(), [Replicate() if axis is None else Shard(axis)]
        if whole.untyped_storage().device.type == "meta":
            # A view, because lazy initialisation knows a shard by the storage that it lies in.
            local = whole if axis is None else whole.narrow(axis, *_span(whole.size(axis), mesh))
            sharded = DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
        else:
            sharded = distribute_tensor(whole.contiguous(), mesh, placements)
        setattr(linear, name, nn.Parameter(sharded, parameter.requires_grad))


def _span(width: int, mesh: DeviceMesh) -> tuple[int, int]:
    """The start and the length of this rank's shard."""
    each = -(-width // mesh.size())
    start = each * mesh.get_local_rank()
    return start, min(each, width - start)
