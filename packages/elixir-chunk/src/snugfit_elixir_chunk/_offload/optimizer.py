"""The user's optimizer, with its step and state handed to the engine. Schedulers and hooks see no change."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from snugfit import SnugfitError
from snugfit_elixir_chunk._offload.model import OffloadRuntime
from snugfit_elixir_chunk._runtime.stores import Bundle, Weight
from snugfit_elixir_chunk._runtime.tensors import OffloadedParameter
from snugfit_elixir_chunk._torch_private import take_over


class OffloadedOptimizer(Optimizer):
    """A subclass of it is mixed into the optimizer's own class, and says how weights are updated."""

    _runtime: OffloadRuntime
    _members: list[list[int]]

    @property
    def grad_norm(self) -> float | None:
        """The last step's global norm before clipping. None without `max_grad_norm` or float16."""
        return self._runtime.engine.grad_norm

    @property
    def loss_scale(self) -> float:
        return self._runtime.engine.scale.value

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._runtime.check_weights()
        self._check_groups(self.param_groups)
        self._runtime.engine.step(self._update)
        torch.autograd.graph.increment_version(
            [each for each, _, weight in self._weights() if weight.has_gradient]
        )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        engine = self._runtime.engine
        with engine.lock:
            engine.notice_pass()
            engine.gradients.clear((weight for _, _, weight in self._weights()), set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise SnugfitError("Add every parameter group before the model is offloaded.")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self._runtime.engine.__reduce__()

    def _weights(self) -> Iterator[tuple[torch.Tensor, dict[str, Any], Weight]]:
        """A group may also list a frozen wrapper, or a bias that stays on the device."""
        members = ((each, group) for group in self.param_groups for each in group["params"])
        return (
            (each, group, each._handle.weight)
            for each, group in members
            if isinstance(each, OffloadedParameter)
        )

    def _keys(self, groups: Sequence[Mapping[str, Any]]) -> dict[Weight, Any]:
        """What the groups of a state dict call each weight."""
        own = (id(each) for group in self.param_groups for each in group["params"])
        keys = dict(zip(own, (key for group in groups for key in group["params"]), strict=True))
        return {weight: keys[id(each)] for each, _, weight in self._weights()}

    def _check_groups(self, groups: list[dict[str, Any]]) -> None:
        if [list(map(id, group["params"])) for group in groups] != self._members:
            raise SnugfitError("The optimizer's parameters have changed since it was offloaded.")
        for name, each in self._runtime.parameters.items():
            if not isinstance(each, OffloadedParameter) and each.requires_grad:
                raise SnugfitError(
                    f"{name!r} was frozen when the model was offloaded, and cannot be trained."
                )

    def adopt(self, states: Mapping[Any, Any]) -> None:
        """Takes in what the plain optimizer had in its `state`."""
        raise NotImplementedError

    def _update(self, bundles: Sequence[Bundle], clip: float) -> None:
        raise NotImplementedError

    def own_states(self) -> dict[str, Any]:
        """For a checkpoint: the state that is not in the chunks' rows, by the names of the weights."""
        return {}

    def load_groups(self, groups: list[dict[str, Any]], own_states: Mapping[str, Any]) -> None:
        """From a checkpoint, whose groups have the names of the weights."""
        raise NotImplementedError


@functools.cache
def _mixed(kind: type, cls: type) -> type:
    return type(cls.__name__, (kind, cls), {"__module__": __name__})


def hand_over(optimizer: Any, kind: type, runtime: OffloadRuntime) -> None:
    states = dict(optimizer.state)
    take_over(optimizer, _mixed(kind, optimizer.__class__))
    optimizer._runtime = runtime
    optimizer._members = [list(map(id, group["params"])) for group in optimizer.param_groups]
    optimizer.adopt(states)
