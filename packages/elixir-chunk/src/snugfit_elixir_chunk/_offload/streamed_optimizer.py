"""Any other optimizer: whole weights come to the device with their state, and its own `step` updates them.

For that moment each parameter is a plain one again, so whatever the optimizer knows of it by its identity or
its position still holds.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from snugfit_elixir_chunk import _torch_private as private
from snugfit_elixir_chunk._layout import Place
from snugfit_elixir_chunk._offload.optimizer import OffloadedOptimizer
from snugfit_elixir_chunk._runtime import shards
from snugfit_elixir_chunk._runtime.own_state import on_device
from snugfit_elixir_chunk._runtime.own_steps import step_in_turns
from snugfit_elixir_chunk._runtime.stores import Bundle, Weight


class StreamedOptimizer(OffloadedOptimizer):
    def adopt(self, states: Mapping[Any, Any]) -> None:
        """The state of a narrow weight is widened, as its master is."""
        self.state = defaultdict(dict, states)
        for parameter, _, weight in self._weights():
            wide, weight.own_state = weight.spec.kind.state_dtype, states.get(parameter, {})
            for name, value in weight.own_state.items():
                if type(value) is Tensor and value.dtype == weight.given_dtype and value.ndim:
                    weight.own_state[name] = value.to(wide)
            weight.bundle.place_own_state(weight, weight.bundle.places.state)

    def _update(self, bundles: Sequence[Bundle], clip: float) -> None:
        weights = [weight for _, _, weight in self._weights() if weight.has_gradient and weight.spec.own_step]
        hidden = [weight for _, _, weight in self._weights() if weight.has_gradient]
        for bundle in bundles:
            self._runtime.engine.cache.discard(bundle.values)
            bundle.lanes.finish(*bundle.fences)
        room = max((weight.spec.own_step_bytes for _, _, weight in self._weights()), default=0)
        try:
            for weight in hidden:
                weight.has_gradient = False
            turns = (self._turn(each, clip) for each in _batches(weights, room))
            step_in_turns(self, type(self).__bases__[1], turns)
        finally:
            for weight in hidden:
                weight.has_gradient = True

    @contextmanager
    def _turn(self, weights: Sequence[Weight], clip: float) -> Iterator[None]:
        with ExitStack() as stack:
            for weight in weights:
                stack.enter_context(self._on_device(weight, clip))
            yield

    @contextmanager
    def _on_device(self, weight: Weight, clip: float) -> Iterator[None]:
        runtime, bundle = self._runtime, weight.bundle
        parameter, ranks, place = (
            runtime.parameters[weight.spec.name],
            runtime.engine.ranks,
            bundle.places.state,
        )
        assert bundle.gradients is not None
        plain = Parameter(shards.on_device(weight, bundle.master, ranks))
        plain.grad = shards.on_device(weight, bundle.gradients.shard, ranks).mul_(
            clip / bundle.gradient_scale
        )
        earlier = dict(state := self.state[parameter])
        try:
            state.update(on_device(state, bundle.lanes.device, runtime.state_on_cpu))
            with _as_plain(parameter, plain):
                yield
            shards.put_values(weight, ranks.from_first(plain.detach()))
        finally:
            weight.own_state = self.state[parameter]
            if place is Place.HOST:
                bundle.place_own_state(weight, place, earlier)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Torch casts and moves the state to where it finds the weights."""
        self._runtime.engine.meet("optimizer.load_state_dict()")
        with ExitStack() as stack:
            for parameter, _, weight in list(self._weights()):
                dtype = weight.spec.kind.state_dtype
                stand_in = torch.zeros((), dtype=dtype, device="cpu").expand(weight.spec.shape)
                stack.enter_context(_as_plain(parameter, Parameter(stand_in)))
            super().load_state_dict(state_dict)
        self.adopt(dict(self.state))

    def own_states(self) -> dict[str, Any]:
        saved = self.state_dict()
        keys = self._keys(saved["param_groups"])
        return {
            weight.spec.name: saved["state"][key] for weight, key in keys.items() if key in saved["state"]
        }

    def load_groups(self, groups: list[dict[str, Any]], own_states: Mapping[str, Any]) -> None:
        known = {id(each): name for name, each in self._runtime.parameters.items()}
        names = ([known[id(each)] for each in group["params"]] for group in self.param_groups)
        groups = [{**group, "params": own} for group, own in zip(groups, names, strict=True)]
        self.load_state_dict({"state": dict(own_states), "param_groups": groups})


def _batches(weights: Sequence[Weight], room_bytes: int) -> Iterator[list[Weight]]:
    """Each call of `step` looks at every weight, so small ones share a call. There is always one."""
    batch, used = list[Weight](), 0
    for weight in weights:
        if (used := used + weight.spec.own_step_bytes) > room_bytes:
            yield batch
            batch, used = [], weight.spec.own_step_bytes
        batch.append(weight)
    yield batch


@contextmanager
def _as_plain(parameter: Tensor, plain: Parameter) -> Iterator[None]:
    private.exchange(parameter, plain)
    try:
        yield
    finally:
        private.exchange(parameter, plain)
