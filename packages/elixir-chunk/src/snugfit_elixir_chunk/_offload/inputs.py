"""Gives a call's inputs the device and the dtype that the model now computes in."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from snugfit.internal.operators import instances
from snugfit.internal.planning import Trace
from snugfit.plugin import Call
from snugfit_elixir_chunk._runtime.scaling import unmarked


class Inputs:
    def __init__(self, casts: Mapping[torch.dtype, torch.dtype], device: torch.device) -> None:
        self._device = device
        self._casts = {old: new for old, new in casts.items() if old != new}
        self._kept: set[str | int] = set()
        """The arguments that are not cast."""

    def cast(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """They move only if none is on the device, as some, such as lengths, may be meant for the CPU."""
        names = _names(function, len(args)) if self._kept else range(len(args))
        devices = {each.device for each in instances((args, kwargs), torch.Tensor)}
        convert = partial(self._cast, None if self._device in devices else self._device)
        cast = [convert(value, name) for name, value in zip(names, args, strict=True)]
        return tuple(cast), {name: convert(value, name) for name, value in kwargs.items()}

    def keep_what_is_widened(self, example: Call, trace: Trace) -> bool:
        """An argument that the model only ever widens, such as a timestep, needs its precision."""
        names, widened = _names(example.function, len(example.args)), defaultdict(list)
        nodes = trace.graph.find_nodes(op="placeholder")
        for tensor, path, node in zip(example.tensors, example._paths, nodes, strict=False):
            if tensor.dtype in self._casts and node.users:
                name = names[path] if isinstance(path, int) else path
                widened[name].append(_is_only_widened(node, trace, self._casts[tensor.dtype]))
        self._kept = {name for name, flags in widened.items() if all(flags)}
        return bool(self._kept)

    def _cast(self, device: torch.device | None, value: Any, name: str | int) -> Any:
        """A container is rebuilt only if it has to be, as the model may write into it."""
        if isinstance(value, torch.Tensor):
            is_cast = value.dtype in self._casts and name not in self._kept
            moves = device is not None and value.is_cpu
            return (
                unmarked(value).to(device if moves else None, self._casts[value.dtype] if is_cast else None)
                if is_cast or moves
                else unmarked(value)
            )
        if type(value) not in (tuple, list, dict):
            return value
        old = list(value.values()) if isinstance(value, dict) else value
        new = [self._cast(device, each, name) for each in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


def _names(function: Any, count: int) -> list[str | int]:
    """Of the first positional arguments, so that one may be passed either way."""
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    names: list[str | int] = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return [*names, *range(len(names), count)][:count]


def _is_only_widened(node: fx.Node, trace: Trace, dtype: torch.dtype) -> bool:
    facts = trace.facts.nodes
    readers = [user for each in facts if facts[each].storage is node for user in each.users]
    results = [
        getattr(facts[each].value, "dtype", dtype) for each in readers if facts[each].storage is not node
    ]
    return bool(results) and all(
        each.is_floating_point and each.itemsize > dtype.itemsize for each in results
    )
