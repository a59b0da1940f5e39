"""The parts of torch that are private, or that differ between its versions."""

from typing import Any

import torch
import torch.distributed as dist

FUNCTIONAL: Any = torch.ops._c10d_functional


def process_group(name: str) -> dist.ProcessGroup:
    c10d: Any = dist.distributed_c10d
    group: dist.ProcessGroup = c10d._resolve_process_group(name)
    return group


def tensor_tables(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters and buffers. Writing here goes past its hooks."""
    return module._parameters, module._buffers


def set_parameter_table(module: Any, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def become(tensor: Any, other: Any) -> None:
    """Both are DTensors. The first keeps its identity, by which an optimizer knows it, and its hooks."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(tensor, other)
    tensor._local_tensor, other._local_tensor = other._local_tensor, tensor._local_tensor
    for name, table in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks, strict=True):
        if table is not None:
            setattr(tensor, name, table)


def hasten(node: Any) -> None:
    """Autograd runs the youngest node that is ready. This one then comes first, as a leaf's own does."""
    node._set_sequence_nr(2**63 - 1)


def backward_pass_number() -> int:
    return torch._C._current_graph_task_id()


def is_selective() -> bool:
    """This backward pass is one of `torch.autograd.grad`, or was given `inputs`."""
    autograd: Any = torch.autograd
    return not autograd._is_checkpoint_valid()


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def relist_weights(module: Any) -> None:
    """A recurrent layer keeps a list of its weights, and renews it in a trace. That must not be replayed."""
    if isinstance(module, torch.nn.RNNBase):
        module._init_flat_weights()
        lists = {name: vars(module)[name] for name in ("_flat_weights", "_flat_weight_refs")}
        module.register_forward_hook(lambda layer, *_: layer.__dict__.update(lists))
