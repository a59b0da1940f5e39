"""A running model and optimizer, seen as a checkpoint sees them: by name, whatever the layout."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from snugfit import SnugfitError
from snugfit_elixir_chunk._checkpoint import torch_private as private
from snugfit_elixir_chunk._checkpoint.flat import FlatPart
from snugfit_elixir_chunk._checkpoint.manifest import ManifestContents, ScaleEntry, WeightEntry
from snugfit_elixir_chunk._checkpoint.objects import Objects
from snugfit_elixir_chunk._offload.holdings import is_wrapper
from snugfit_elixir_chunk._offload.model import OffloadRuntime
from snugfit_elixir_chunk._offload.optimizer import OffloadedOptimizer
from snugfit_elixir_chunk._runtime import shards
from snugfit_elixir_chunk._runtime.scaling import LossScale
from snugfit_elixir_chunk._runtime.stores import Weight

_MEMBERS = ("params", "param_names")


class Live:
    """The ranks have met, and the caller holds the engine's lock."""

    def __init__(self, runtime: OffloadRuntime, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, OffloadedOptimizer) or optimizer._runtime is not runtime:
            raise SnugfitError(
                "The optimizer must be the one that snugfit.fit or snugfit.offload was given with this model."
            )
        runtime.check_weights()
        optimizer._check_groups(optimizer.param_groups)
        self._runtime, self._engine, self._optimizer = runtime, runtime.engine, optimizer
        weights = runtime.engine.weights
        self._weights = {
            name: weights[name] for name in (*runtime.parameters, *sorted(weights)) if name in weights
        }
        for bundle in runtime.engine.bundles:
            bundle.lanes.finish(*bundle.fences)
        modules = dict(runtime.model.named_modules())
        self._stateful = {
            path: module
            for path, module in modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        buffers = {
            f"{path}.{name}".lstrip("."): buffer
            for path, module in modules.items()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if private.is_persistent(module, name)
        }
        buffers |= {
            name: each
            for name, each in runtime.parameters.items()
            if name not in weights and not is_wrapper(each)
        }
        self._shapes = {name: list(each.shape) for name, each in buffers.items()}
        self._sparse = {name: each for name, each in buffers.items() if each.layout is not torch.strided}
        self._dense = {name: each.detach() for name, each in buffers.items() if name not in self._sparse}
        self._copies = {
            name: torch.empty(each.shape, dtype=each.dtype, device="cpu").copy_(each)
            for name, each in self._dense.items()
            if not each.is_contiguous()
        }

    def contents(self) -> ManifestContents:
        names = {id(each): name for name, each in self._runtime.parameters.items()}
        scale = self._engine.scale
        return ManifestContents(
            {
                name: WeightEntry(list(each.spec.shape), each.steps, _rows(each) if each.steps else [])
                for name, each in self._weights.items()
            },
            self._shapes,
            type(self._optimizer).__name__,
            [[names[id(each)] for each in group["params"]] for group in self._optimizer.param_groups],
            ScaleEntry(scale.value, scale.good_steps) if scale.is_dynamic else None,
        )

    def objects(self, extra: Any) -> Objects:
        groups = [
            {name: _plain(value) for name, value in group.items() if name not in _MEMBERS}
            for group in self._optimizer.param_groups
        ]
        return Objects(groups, self._extra_states(), self._sparse, extra, self._optimizer.own_states())

    def parts(self, contents: ManifestContents, *, with_buffers: bool) -> dict[str, FlatPart]:
        """Views of the shards and the buffers. Their keys are the format."""
        parts = {}
        for name, weight in self._weights.items():
            owned, stored = weight.owned_by(self._engine.ranks.rank)
            rows = {f"optimizer/{row}": weight.bundle.state[row] for row in contents.weights[name].rows}
            for prefix, shard in {"weights": weight.bundle.master, **rows}.items():
                parts[f"{prefix}/{name}"] = FlatPart(shard[stored], owned.start, weight.numel)
        for name, buffer in (self._dense | self._copies).items() if with_buffers else ():
            parts[f"buffers/{name}"] = FlatPart(buffer.view(-1), 0, buffer.numel())
        return parts

    def check(self, saved: ManifestContents, objects: Objects) -> None:
        """Refuses the state of another model or optimizer."""
        own = self.contents()
        _check_same("weight", *({k: v.shape for k, v in each.weights.items()} for each in (saved, own)))
        _check_same("buffer", saved.buffers, own.buffers)
        _check_same("sparse buffer", dict.fromkeys(objects.sparse_buffers), dict.fromkeys(self._sparse))
        _check_same("extra state of module", *map(dict.fromkeys, (objects.extra_states, self._stateful)))
        if saved.optimizer != own.optimizer:
            raise SnugfitError(f"It is of another optimizer: {saved.optimizer} there, {own.optimizer} here.")
        if len(saved.groups) != len(own.groups):
            raise SnugfitError(
                f"It is of another optimizer: {len(saved.groups)} parameter groups there, "
                f"{len(own.groups)} here."
            )
        for at, (there, here) in enumerate(zip(saved.groups, own.groups, strict=True)):
            if odd := set(there) ^ set(here):
                raise SnugfitError(
                    f"It is of another optimizer: {min(odd)!r} is in parameter group {at} only "
                    f"{'there' if min(odd) in there else 'here'}."
                )
        for name, weight in self._weights.items():
            if lacking := [row for row in saved.weights[name].rows if row not in _rows(weight)]:
                raise SnugfitError(
                    f"It has {lacking[0]} for {name!r}, and this optimizer has no room for that. Unfreeze "
                    "the weight, or turn momentum or amsgrad on, before snugfit.offload."
                )
        pairs = zip(self._optimizer.param_groups, objects.param_groups, strict=True)
        self._optimizer._check_groups([here | there for here, there in pairs])

    def extra_state_undo(self) -> Callable[[], None]:
        before = copy.deepcopy(self._extra_states())
        return lambda: self.set_extra_states(before)

    def set_extra_states(self, states: Mapping[str, Any]) -> None:
        for path, module in self._stateful.items():
            module.set_extra_state(states[path])

    def before_reading(self) -> None:
        """Ends all that was computed from the old weights."""
        for parameter in self._runtime.parameters.values():
            parameter.grad = None
        for bundle in self._engine.bundles:
            self._engine.cache.discard(bundle.values)
            bundle.lanes.finish(*bundle.fences)
        torch.autograd.graph.increment_version(list(self._runtime.parameters.values()))
        self._engine.grad_norm = None

    def after_reading(self, saved: ManifestContents, objects: Objects) -> None:
        """Sets all that is not in `parts`."""
        for name, weight in self._weights.items():
            bundle, stored = weight.bundle, weight.owned_by(self._engine.ranks.rank)[1]
            weight.steps = saved.weights[name].steps
            for row in set(_rows(weight)).difference(saved.weights[name].rows):
                bundle.state[row][stored].zero_()
            if bundle.spec.kind.has_master:
                shards.copy(bundle.values.shard[stored], bundle.master[stored])
        for name, values in self._copies.items():
            # An expanded axis has one element to write.
            once = tuple(slice(None if stride else 1) for stride in self._dense[name].stride())
            self._dense[name][once].copy_(values[once])
        for name, buffer in self._sparse.items():
            path, _, attribute = name.rpartition(".")
            value = objects.sparse_buffers[name].to(buffer.device, buffer.dtype)
            setattr(self._runtime.model.get_submodule(path), attribute, value)
        if (scale := self._engine.scale).is_dynamic:
            source = saved.loss_scale or LossScale(is_dynamic=True)
            scale.value, scale.good_steps = source.value, source.good_steps
        pairs = zip(objects.param_groups, saved.groups, strict=True)
        self._optimizer.load_groups(
            [{**settings, "params": names} for settings, names in pairs], objects.own_states
        )

    def _extra_states(self) -> dict[str, Any]:
        return {path: module.get_extra_state() for path, module in self._stateful.items()}


def _rows(weight: Weight) -> list[str]:
    return [name for name in weight.bundle.state if name != "master"]


def _plain(setting: Any) -> Any:
    """A schedule that is computed with NumPy leaves NumPy's scalars in the groups."""
    if type(setting) in (tuple, list):
        return type(setting)(map(_plain, setting))
    return setting.item() if isinstance(setting, np.generic) else setting


def _check_same(what: str, there: Mapping[str, Any], here: Mapping[str, Any]) -> None:
    for name in (*there, *here):
        if name not in there or name not in here:
            finding = f"only {'there' if name in there else 'here'}"
        elif there[name] != here[name]:
            finding = f"{there[name]} there, and {here[name]} here"
        else:
            continue
        raise SnugfitError(
            f"It is of another model: {what} {name!r} is {finding}. Build the model as it was."
        )
