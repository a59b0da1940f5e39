"""A running model and optimizer, seen as a checkpoint sees them: by name, whatever the layout."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugfit import SnugfitError
from snugfit_elixir_chunk._checkpoint import torch_private as private
from snugfit_elixir_chunk._checkpoint.flat import FlatPart
from snugfit_elixir_chunk._checkpoint.manifest import ManifestContents, ScaleEntry, WeightEntry
from snugfit_elixir_chunk._checkpoint.objects import Objects

_MEMBERS = ("params", "param_names")


class Live(ABC):
    """All but the weights and their optimizer state, which a subclass knows the layout of."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, others: Mapping[str, Tensor]
    ) -> None:
        """`others` are parameters that are stored as buffers are."""
        self._model, self._optimizer, modules = model, optimizer, dict(model.named_modules())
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
        buffers |= others
        self._shapes = {name: list(each.shape) for name, each in buffers.items()}
        self._sparse = {name: each for name, each in buffers.items() if each.layout is not torch.strided}
        self._dense = {name: each.detach() for name, each in buffers.items() if name not in self._sparse}
        self._copies = {
            name: torch.empty(each.shape, dtype=each.dtype, device="cpu").copy_(each)
            for name, each in self._dense.items()
            if not each.is_contiguous()
        }

    @abstractmethod
    def contents(self) -> ManifestContents: ...

    @abstractmethod
    def _own_states(self) -> dict[str, Any]: ...

    @abstractmethod
    def _weight_parts(self, contents: ManifestContents, is_saving: bool) -> dict[str, FlatPart]: ...

    def _contents(
        self, weights: dict[str, WeightEntry], parameters: Mapping[str, Tensor], scale: ScaleEntry | None
    ) -> ManifestContents:
        names = {id(each): name for name, each in parameters.items()}
        groups = [[names[id(each)] for each in group["params"]] for group in self._optimizer.param_groups]
        return ManifestContents(weights, self._shapes, type(self._optimizer).__name__, groups, scale)

    def objects(self, extra: Any) -> Objects:
        groups = [
            {name: _plain(value) for name, value in group.items() if name not in _MEMBERS}
            for group in self._optimizer.param_groups
        ]
        return Objects(groups, self._extra_states(), self._sparse, extra, self._own_states())

    def parts(
        self, contents: ManifestContents, *, is_saving: bool, with_buffers: bool
    ) -> dict[str, FlatPart]:
        """Views of the shards and the buffers. Their keys are the format."""
        parts = self._weight_parts(contents, is_saving)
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

    def extra_state_undo(self) -> Callable[[], None]:
        before = copy.deepcopy(self._extra_states())
        return lambda: self.set_extra_states(before)

    def set_extra_states(self, states: Mapping[str, Any]) -> None:
        for path, module in self._stateful.items():
            module.set_extra_state(states[path])

    @abstractmethod
    def before_reading(self) -> None:
        """Ends all that was computed from the old weights."""

    def after_reading(self, saved: ManifestContents, objects: Objects) -> None:
        """Sets all that is not in `parts`."""
        for name, values in self._copies.items():
            # An expanded axis has one element to write.
            once = tuple(slice(None if stride else 1) for stride in self._dense[name].stride())
            self._dense[name][once].copy_(values[once])
        for name, buffer in self._sparse.items():
            path, _, attribute = name.rpartition(".")
            value = objects.sparse_buffers[name].to(buffer.device, buffer.dtype)
            setattr(self._model.get_submodule(path), attribute, value)

    def _extra_states(self) -> dict[str, Any]:
        return {path: module.get_extra_state() for path, module in self._stateful.items()}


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
