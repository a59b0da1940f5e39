"""The user's optimizer, with its step and state handed to the engine. Schedulers and hooks see no change."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from snugfit import SnugfitError
from snugfit_elixir_chunk._offload.model import OffloadRuntime
from snugfit_elixir_chunk._runtime import shards
from snugfit_elixir_chunk._runtime.rules import Rule, rule_for
from snugfit_elixir_chunk._runtime.stores import Weight
from snugfit_elixir_chunk._torch_private import take_over


class _Elsewhere(dict[Any, Any]):
    def __missing__(self, key: object) -> NoReturn:
        raise SnugfitError("An offloaded optimizer's state is in chunks. Read it with state_dict().")


class OffloadedOptimizer(Optimizer):
    _runtime: OffloadRuntime
    _rule: Rule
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
        self._runtime.engine.step(self._rule, self.param_groups)
        trained = (each for group in self.param_groups for each in group["params"])
        torch.autograd.graph.increment_version([each for each in trained if each._handle.weight.has_gradient])
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        engine = self._runtime.engine
        with engine.lock:
            engine.notice_pass()
            engine.gradients.clear((weight for _, _, weight in self._weights()), set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise SnugfitError("Add every parameter group before snugfit.offload, which lays out their state.")

    def state_dict(self) -> dict[str, Any]:
        """As the plain optimizer's, with tensors on the CPU. Every rank must call it."""
        engine, state = self._runtime.engine, {}
        for parameter, group, weight in self._weights():
            if weight.steps:
                engine.meet("optimizer.state_dict()")
                rows = {name: weight.bundle.state[name] for name in self._rule.state(group)}
                state[parameter] = {
                    name: shards.gathered(weight, row, engine.ranks, row.dtype) for name, row in rows.items()
                }
                if self._rule.has_step_count:
                    state[parameter]["step"] = torch.tensor(float(weight.steps), device="cpu")
        self.state = state  # type: ignore[assignment]
        try:
            return super().state_dict()
        finally:
            self.state = _Elsewhere()  # type: ignore[assignment]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = state_dict["param_groups"]
        if [len(group["params"]) for group in groups] != list(map(len, self._members)):
            raise ValueError("The state dict's parameter groups do not match the optimizer's.")
        saved = [state_dict["state"].get(key, {}) for group in groups for key in group["params"]]
        states = {weight: state for (_, _, weight), state in zip(self._weights(), saved, strict=True)}
        self._check_states(states)
        self.load_groups(groups)
        self._load_states(states)

    def load_groups(self, groups: list[dict[str, Any]]) -> None:
        self._check_groups(
            [
                {**own, **new, "params": own["params"]}
                for own, new in zip(self.param_groups, groups, strict=True)
            ]
        )
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state = _Elsewhere()  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self._runtime.engine.__reduce__()

    def _weights(self) -> Iterator[tuple[torch.Tensor, dict[str, Any], Weight]]:
        return ((each, group, each._handle.weight) for group in self.param_groups for each in group["params"])

    def _check_groups(self, groups: list[dict[str, Any]]) -> None:
        if [list(map(id, group["params"])) for group in groups] != self._members:
            raise SnugfitError("The optimizer's parameters have changed since it was offloaded.")
        for group in groups:
            kinds = {each._handle.weight.spec.kind.state for each in group["params"]} - {None}
            if missing := [name for rows in kinds for name in self._rule.state(group) if name not in rows]:
                raise SnugfitError(
                    f"The optimizer now needs {missing[0]}, which it did not when it was offloaded. Turn "
                    "momentum or amsgrad on, or make the scheduler that does, before snugfit.offload."
                )

    def _check_states(self, states: Mapping[Weight, Mapping[str, Any]]) -> None:
        for weight, state in states.items():
            rows = weight.spec.kind.state
            for name, value in state.items() if rows is not None else ():
                if (
                    name != "step"
                    and value is not None
                    and (name not in (rows or ()) or value.shape != weight.spec.shape)
                ):
                    raise SnugfitError(
                        f"The saved {name} of {weight.spec.name!r} does not suit this optimizer."
                    )

    def _load_states(self, states: Mapping[Weight, Mapping[str, Any]]) -> None:
        self._runtime.engine.meet("optimizer.load_state_dict()")
        for weight, state in states.items():
            names = [name for name in weight.bundle.state if name != "master"]
            for name in names:
                value = state.get(name)
                shards.put(
                    weight, weight.bundle.state[name], torch.zeros(()) if value is None else value.to_dense()
                )
            weight.steps = int(state.get("step", 1)) * any(state.get(name) is not None for name in names)


@functools.cache
def _offloaded(cls: type) -> type:
    return type(cls.__name__, (OffloadedOptimizer, cls), {"__module__": __name__})


def hand_over(optimizer: Any, runtime: OffloadRuntime) -> None:
    rule, states = rule_for(optimizer), dict(optimizer.state)
    take_over(optimizer, _offloaded(optimizer.__class__))
    optimizer._runtime, optimizer._rule, optimizer.state = runtime, rule, _Elsewhere()
    optimizer._members = [list(map(id, group["params"])) for group in optimizer.param_groups]
    optimizer._load_states({each._handle.weight: state for each, state in states.items()})
