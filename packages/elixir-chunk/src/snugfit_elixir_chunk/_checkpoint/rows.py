"""The live state of a model on a mesh, whose weights are DTensors that are divided by rows.

A rank's rows are one range of the flattened weight, so the format is an offloaded model's.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from snugfit import SnugfitError
from snugfit.internal.memory import elementwise_keys
from snugfit.internal.ranks import local_of, with_local
from snugfit_elixir_chunk._checkpoint.flat import FlatPart
from snugfit_elixir_chunk._checkpoint.live import Live
from snugfit_elixir_chunk._checkpoint.manifest import ManifestContents, WeightEntry
from snugfit_elixir_chunk._checkpoint.objects import Objects

_INSTEAD = "Use torch.distributed.checkpoint, with get_state_dict."


def is_on_a_mesh(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(each, DTensor) for each in model.parameters())


class LiveRows(Live):
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(model, optimizer, {})
        self._weights: dict[str, Any] = dict(model.named_parameters())
        own = set(map(id, self._weights.values()))
        if any(id(each) not in own for group in optimizer.param_groups for each in group["params"]):
            raise SnugfitError("The optimizer must be the one that snugfit.fit was given with this model.")
        self._rows: dict[str, dict[str, Tensor]] = {}
        for name, weight in self._weights.items():
            if not isinstance(weight, DTensor) or not all(
                each.is_replicate() or each == Shard(0) for each in weight.placements
            ):
                raise SnugfitError(f"{name!r} is not divided by rows, as snugfit.fit divides. {_INSTEAD}")
            rows = {key: x for key, x in optimizer.state.get(weight, {}).items() if isinstance(x, DTensor)}
            for key, each in rows.items():
                if (each.shape, each.placements) != (weight.shape, weight.placements):
                    raise SnugfitError(f"The optimizer's {key} does not lie as {name!r} does. {_INSTEAD}")
            self._rows[name] = dict(rows)

    def contents(self) -> ManifestContents:
        weights = {}
        for name, weight in self._weights.items():
            state = self._optimizer.state.get(weight, {})
            steps = int(state.get("step", bool(self._rows[name])))
            weights[name] = WeightEntry(list(weight.shape), steps, list(self._rows[name]))
        return self._contents(weights, self._weights, None)

    def _own_states(self) -> dict[str, Any]:
        states = ((name, self._optimizer.state.get(each)) for name, each in self._weights.items())
        return {name: {k: v for k, v in x.items() if k not in self._rows[name]} for name, x in states if x}

    def _weight_parts(self, contents: ManifestContents, is_saving: bool) -> dict[str, FlatPart]:
        """A load makes the rows that the optimizer has not, but does not give them to it yet."""
        parts = {}
        for name, weight in self._weights.items():
            have, (start, is_first_copy) = self._rows[name], _place(weight)
            for row in set(contents.weights[name].rows).difference(have):
                have[row] = with_local(weight, torch.empty_like(local_of(weight)))
            rows = {f"optimizer/{row}": have[row] for row in contents.weights[name].rows}
            for prefix, each in {"weights": weight, **rows}.items() if is_first_copy or not is_saving else ():
                parts[f"{prefix}/{name}"] = FlatPart(local_of(each).detach().view(-1), start, weight.numel())
        return parts

    def before_reading(self) -> None:
        for weight in self._weights.values():
            weight.grad = None
        weights = self._weights.values()
        torch.autograd.graph.increment_version([*weights, *map(local_of, weights)])

    def after_reading(self, saved: ManifestContents, objects: Objects) -> None:
        super().after_reading(saved, objects)
        states, names = {}, {id(each): name for name, each in self._weights.items()}
        pairs = zip(self._optimizer.param_groups, objects.param_groups, strict=True)
        groups = [{**there, "params": [names[id(x)] for x in here["params"]]} for here, there in pairs]
        # An offloaded model stores some optimizers' state whole.
        whole = elementwise_keys((self._weights[name], x) for name, x in objects.own_states.items())
        for name in (name for group in groups for name in group["params"]):
            entry, weight = saved.weights[name], self._weights[name]
            # An offloaded Adam keeps its count only in the manifest.
            counted = {"step": torch.tensor(float(entry.steps))} if "exp_avg" in entry.rows else {}
            own = objects.own_states.get(name, counted)
            own = {key: _divided(x, weight) if key in whole else x for key, x in own.items()}
            if state := own | {row: self._rows[name][row] for row in entry.rows}:
                states[name] = state
        self._optimizer.load_state_dict({"state": states, "param_groups": groups})


def _place(weight: DTensor) -> tuple[int, bool]:
    """Where this rank's elements start, and whether no rank before it has the same."""
    mesh, start, length, is_first_copy = weight.device_mesh, 0, (weight.shape or [1])[0], True
    for placement, count, at in zip(weight.placements, mesh.shape, mesh.get_coordinate() or (), strict=True):
        if placement.is_replicate():
            is_first_copy &= at == 0
        else:
            skipped = min(at * (most := -(-length // count)), length)
            start, length = start + skipped, min(most, length - skipped)
    return start * weight.shape[1:].numel(), is_first_copy


def _divided(value: Any, weight: DTensor) -> Any:
    if not isinstance(value, Tensor) or value.shape != weight.shape:
        return value
    local = local_of(weight)
    own = value.reshape(-1).narrow(0, _place(weight)[0], local.numel())
    return with_local(weight, own.view(local.shape).to(local, copy=True))
