"""Gives a call's inputs, and the model's buffers, the device and the dtype that the model now computes in."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from snugfit._call.call import Call
from snugfit._graph.nodes import NodeInfo
from snugfit._operators.values import instances
from snugfit._plan.traces import Trace
from snugfit._torch_private import buffers_of, has_running_statistics


class Inputs:
    def __init__(
        self,
        casts: Mapping[torch.dtype, torch.dtype],
        device: torch.device,
        plain: Callable[[Any], Any] = lambda x: x,
    ) -> None:
        """`plain` takes off a tensor what the runtime had put on it."""
        self._device, self._plain = device, plain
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

    def suited_trace(
        self, model: torch.nn.Module, example: Call, dtype: torch.dtype | None, traced: Callable[[], Trace]
    ) -> Trace:
        """Buffers keep their precision, which rotary frequencies need, unless the model cannot run so."""
        trace = traced()
        if dtype is not None and _mixes_precisions(trace, dtype):
            _cast_buffers(model, dtype)
            trace = traced()
        return traced() if self._keep_what_is_widened(example, trace) else trace

    def _keep_what_is_widened(self, example: Call, trace: Trace) -> bool:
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
                self._plain(value).to(
                    device if moves else None, self._casts[value.dtype] if is_cast else None
                )
                if is_cast or moves
                else self._plain(value)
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


def _mixes_precisions(trace: Trace, dtype: torch.dtype) -> bool:
    """Whether a wider tensor, such as one that a buffer promoted, meets a weight where that would fail."""
    if trace.capture.gap is not None and "dtype" in trace.capture.gap.reason:
        return True
    facts = trace.facts.nodes

    def is_weight(node: fx.Node) -> bool:
        return bool(NodeInfo(facts[node].storage).is_parameter) and facts[node].value.dtype == dtype

    def is_wider(node: fx.Node) -> bool:
        other = getattr(facts[node].value, "dtype", dtype)
        return other.is_floating_point and other.itemsize > dtype.itemsize and facts[node].value.ndim > 0

    strict = (
        n
        for n in trace.graph.nodes
        if torch.Tag.pointwise not in getattr(n.target, "tags", [torch.Tag.pointwise])
    )
    inputs = (node.all_input_nodes for node in strict if facts[node].cost.flops)
    return any(any(map(is_weight, each)) and any(map(is_wider, each)) for each in inputs)


def _cast_buffers(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """The floating ones, other than running statistics."""
    cast: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for table in (buffers_of(each) for each in model.modules() if not has_running_statistics(each)):
        for name, buffer in table.items():
            if buffer is not None and buffer.is_floating_point():
                table[name] = cast.setdefault(id(buffer), (buffer, buffer.to(dtype)))[1]
