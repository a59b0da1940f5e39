"""Every use of autograd's private interfaces in this package."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each write. A tensor from inference mode has none, and cannot be written outside it."""
    return 0 if tensor.is_inference() else tensor._version


def retains_graph() -> bool:
    """Whether the backward pass that is running was given `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def will_run(node: Any) -> bool:
    """Whether the backward pass that is running needs this node of autograd's graph."""
    return bool(torch._C._will_engine_execute_node(node))


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    autograd: Any = torch._C._autograd
    outer = []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        outer.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(outer):
            autograd._push_saved_tensors_default_hooks(*hooks)


def hooks_of(tensor: torch.Tensor) -> dict[int, Any]:
    """The table that hooks on `tensor` will be put in. It outlives the tensor, as they do."""
    tensor.register_hook(lambda _: None).remove()
    return tensor._backward_hooks  # type: ignore[return-value]
