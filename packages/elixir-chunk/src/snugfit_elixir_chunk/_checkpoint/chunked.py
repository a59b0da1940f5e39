"""The live state of an offloaded model, whose weights lie in chunks."""

from typing import Any

import torch

from snugfit import SnugfitError
from snugfit_elixir_chunk._checkpoint.flat import FlatPart
from snugfit_elixir_chunk._checkpoint.live import Live
from snugfit_elixir_chunk._checkpoint.manifest import ManifestContents, ScaleEntry, WeightEntry
from snugfit_elixir_chunk._checkpoint.objects import Objects
from snugfit_elixir_chunk._offload.holdings import is_wrapper
from snugfit_elixir_chunk._offload.model import OffloadRuntime
from snugfit_elixir_chunk._offload.optimizer import OffloadedOptimizer
from snugfit_elixir_chunk._runtime import shards
from snugfit_elixir_chunk._runtime.scaling import LossScale
from snugfit_elixir_chunk._runtime.stores import Weight


class LiveChunks(Live):
    """The ranks have met, and the caller holds the engine's lock."""

    _optimizer: OffloadedOptimizer

    def __init__(self, runtime: OffloadRuntime, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, OffloadedOptimizer) or optimizer._runtime is not runtime:
            raise SnugfitError(
                "The optimizer must be the one that snugfit.fit or snugfit.offload was given with this model."
            )
        runtime.check_weights()
        optimizer._check_groups(optimizer.param_groups)
        self._runtime, self._engine, weights = runtime, runtime.engine, runtime.engine.weights
        self._weights = {
            name: weights[name] for name in (*runtime.parameters, *sorted(weights)) if name in weights
        }
        for bundle in runtime.engine.bundles:
            bundle.lanes.finish(*bundle.fences)
        others = {
            name: x for name, x in runtime.parameters.items() if name not in weights and not is_wrapper(x)
        }
        super().__init__(runtime.model, optimizer, others)

    def contents(self) -> ManifestContents:
        weights = {
            name: WeightEntry(list(each.spec.shape), each.steps, _rows(each) if each.steps else [])
            for name, each in self._weights.items()
        }
        scale = self._engine.scale
        entry = ScaleEntry(scale.value, scale.good_steps) if scale.is_dynamic else None
        return self._contents(weights, self._runtime.parameters, entry)

    def _own_states(self) -> dict[str, Any]:
        return self._optimizer.own_states()

    def _weight_parts(self, contents: ManifestContents, is_saving: bool) -> dict[str, FlatPart]:
        parts = {}
        for name, weight in self._weights.items():
            owned, stored = weight.owned_by(self._engine.ranks.rank)
            rows = {f"optimizer/{row}": weight.bundle.state[row] for row in contents.weights[name].rows}
            for prefix, shard in {"weights": weight.bundle.master, **rows}.items():
                parts[f"{prefix}/{name}"] = FlatPart(shard[stored], owned.start, weight.numel)
        return parts

    def check(self, saved: ManifestContents, objects: Objects) -> None:
        super().check(saved, objects)
        for name, weight in self._weights.items():
            if lacking := [row for row in saved.weights[name].rows if row not in _rows(weight)]:
                raise SnugfitError(
                    f"It has {lacking[0]} for {name!r}, and this optimizer has no room for that. Unfreeze "
                    "the weight, or turn momentum or amsgrad on, before snugfit.offload."
                )
        pairs = zip(self._optimizer.param_groups, objects.param_groups, strict=True)
        self._optimizer._check_groups([here | there for here, there in pairs])

    def before_reading(self) -> None:
        for parameter in self._runtime.parameters.values():
            parameter.grad = None
        for bundle in self._engine.bundles:
            self._engine.cache.discard(bundle.values)
            bundle.lanes.finish(*bundle.fences)
        torch.autograd.graph.increment_version(list(self._runtime.parameters.values()))
        self._engine.grad_norm = None

    def after_reading(self, saved: ManifestContents, objects: Objects) -> None:
        super().after_reading(saved, objects)
        for name, weight in self._weights.items():
            bundle, stored = weight.bundle, weight.owned_by(self._engine.ranks.rank)[1]
            weight.steps = saved.weights[name].steps
            for row in set(_rows(weight)).difference(saved.weights[name].rows):
                bundle.state[row][stored].zero_()
            if bundle.spec.kind.has_master:
                shards.copy(bundle.values.shard[stored], bundle.master[stored])
        if (scale := self._engine.scale).is_dynamic:
            source = saved.loss_scale or LossScale(is_dynamic=True)
            scale.value, scale.good_steps = source.value, source.good_steps
        pairs = zip(objects.param_groups, saved.groups, strict=True)
        self._optimizer.load_groups(
            [{**settings, "params": names} for settings, names in pairs], objects.own_states
        )


def _rows(weight: Weight) -> list[str]:
    return [name for name in weight.bundle.state if name != "master"]
