"""Begins and ends each pass with a meeting, so that a rank that fails in it or skips it is noticed by all."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.internal.planning import tensors_in
from snugfit_autoparallel._comm.courier import Courier, Purpose
from snugfit_autoparallel._torch_private import is_selective

Scope = Callable[[], AbstractContextManager[Any]]
_RUNNING = weakref.WeakKeyDictionary[Courier, "weakref.ref[_Backward]"]()


@contextmanager
def forward_pass(courier: Courier) -> Iterator[None]:
    """The caller holds the first meeting, inside it."""
    with courier.channel.together():
        yield
        courier.meet(Purpose.ENDING_A_CALL)


def watch_backward(courier: Courier, result: Any, key: Hashable, scope: Scope | None = None) -> None:
    """A backward pass through `result` runs inside `scope`."""
    for node in {each.grad_fn for each in tensors_in([result])} - {None}:
        node.register_prehook(partial(_begin, courier, key, scope))  # type: ignore[union-attr]


class _Backward:
    """Autograd owns it, and drops it if the pass fails."""

    def __init__(self, courier: Courier) -> None:
        self._courier, self.scopes, self.stack = courier, set[Scope](), ExitStack()
        weakref.finalize(self, self.stack.close)

    def end(self) -> None:
        del _RUNNING[self._courier]
        with self.stack:
            self._courier.meet(Purpose.ENDING_A_BACKWARD_PASS)


def _begin(courier: Courier, key: Hashable, scope: Scope | None, gradients: object) -> None:
    if torch.is_grad_enabled():
        raise SnugfitError(
            "create_graph=True is refused through a sharded model. Take the derivative inside its call."
        )
    if (running := _RUNNING.get(courier, lambda: None)()) is None:
        courier.meet(Purpose.STARTING_A_BACKWARD_PASS, ("backward", key))
        courier.is_selective = is_selective()
        _RUNNING[courier] = weakref.ref(running := _Backward(courier))
        courier.channel.after_backward(running.end)
    if scope is not None and scope not in running.scopes:
        running.scopes.add(scope)
        running.stack.enter_context(scope())
