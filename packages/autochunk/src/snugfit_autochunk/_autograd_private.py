"""Every use of autograd's private interfaces in this package."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from snugfit.internal.calls import between


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each write. A tensor from inference mode has none, and cannot be written outside it."""
    return 0 if tensor.is_inference() else tensor._version


def retains_graph() -> bool:
    """Whether the backward pass that is running was given `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def will_run(node: Any) -> bool:
    """Whether the backward pass that is running needs this node of autograd's graph."""
    return bool(torch._C._will_engine_execute_node(node))


def is_asked_for(tensor: torch.Tensor) -> bool:
    """Whether the backward pass that is running needs its gradient."""
    try:
        return will_run(torch.autograd.graph.get_gradient_edge(tensor).node)
    except RuntimeError:  # Torch will not say so of a leaf whose gradient `autograd.grad` returns.
        return tensor.requires_grad


def with_gradients(enabled: bool, function: Callable[[], Any]) -> Any:
    set_to = torch._C._set_grad_enabled
    return between(partial(set_to, enabled), function, partial(set_to, torch.is_grad_enabled()))


def plainly(function: Callable[[], Any]) -> Any:
    """Under `plain_dispatch`, for the caller's own thread. These two guards have no Python to interrupt."""
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        return with_gradients(False, function)


def without_saved_tensor_hooks(function: Callable[[], Any]) -> Any:
    """Only the innermost hooks apply, but there is no pair that stands for none."""
    autograd: Any = torch._C._autograd
    top = partial(autograd._top_saved_tensors_default_hooks, True)
    outer: list[Any] = []

    def take_off() -> None:
        while hooks := top():
            outer.append(hooks)
            autograd._pop_saved_tensors_default_hooks()

    def put_back() -> None:
        while outer:
            if top() != outer[-1]:
                autograd._push_saved_tensors_default_hooks(*outer[-1])
            outer.pop()

    return between(take_off, function, put_back)


def hooks_of(tensor: torch.Tensor) -> dict[int, Any]:
    """The table that hooks on `tensor` will be put in. It outlives the tensor, as they do."""
    tensor.register_hook(lambda _: None).remove()
    return tensor._backward_hooks  # type: ignore[return-value]
