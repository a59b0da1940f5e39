"""Adam and SGD: their state lies in the chunks, and a kernel of ours updates any piece of it."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from snugfit import SnugfitError
from snugfit_elixir_chunk._offload.optimizer import OffloadedOptimizer
from snugfit_elixir_chunk._runtime import shards
from snugfit_elixir_chunk._runtime.rules import RULES, Rule
from snugfit_elixir_chunk._runtime.stores import Bundle, Weight
from snugfit_elixir_chunk._runtime.tensors import OffloadedParameter


class _Elsewhere(dict[Any, Any]):
    def __missing__(self, key: object) -> NoReturn:
        raise SnugfitError("An offloaded optimizer's state is in chunks. Read it with state_dict().")


class FusedOptimizer(OffloadedOptimizer):
    @property
    def _rule(self) -> Rule:
        return RULES[type(self).__bases__[1]]

    def adopt(self, states: Mapping[Any, Any]) -> None:
        self.state = _Elsewhere()  # type: ignore[assignment]
        self._load_states({weight: states[each] for each, _, weight in self._weights() if each in states})

    def _update(self, bundles: Sequence[Bundle], clip: float) -> None:
        self._runtime.engine.fused_update(self._rule, self.param_groups, bundles, clip)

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
        states = {weight: state_dict["state"].get(key, {}) for weight, key in self._keys(groups).items()}
        self._check_states(states)
        self.load_groups(groups, {})
        self._load_states(states)

    def load_groups(self, groups: list[dict[str, Any]], own_states: Mapping[str, Any]) -> None:
        self._check_groups(
            [
                {**own, **new, "params": own["params"]}
                for own, new in zip(self.param_groups, groups, strict=True)
            ]
        )
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state = _Elsewhere()  # type: ignore[assignment]

    def _check_groups(self, groups: list[dict[str, Any]]) -> None:
        super()._check_groups(groups)
        for group in groups:
            offloaded: Any = (each for each in group["params"] if isinstance(each, OffloadedParameter))
            kinds = {each._handle.weight.spec.kind.state for each in offloaded} - {None}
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
