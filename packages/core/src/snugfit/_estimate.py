"""`snugfit.estimate`: what a call needs, found without making it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from snugfit._call.call import Call
from snugfit._errors import SnugfitError, SnugfitWarning
from snugfit._fit.traces import Trace
from snugfit._graph.facts import describe_tensor, place_of
from snugfit._graph.values import TensorMetadata
from snugfit._sizes import format_size
from snugfit._tables import format_seconds, table

_TENSORS_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Estimate:
    peak_bytes: int
    """Beyond the weights and inputs, as a budget counts it."""
    parameter_bytes: int
    flops: int
    verified: bool
    """False if a part of the call could not be traced: the figures then leave that part out."""
    _report: str = field(compare=False)

    def __repr__(self) -> str:
        return self._report


def estimate(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: torch.device | str | None = None,
) -> Estimate:
    """The memory and work of `model(*args, **kwargs)`. It allocates no activations and changes nothing.

    Weights and inputs may be on the meta device. `device` asks about another device, which need not be here.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or another callable, but got {type(model).__name__}.")
    if not isinstance(args, tuple | list):
        if isinstance(args, Mapping):
            raise TypeError("args takes the positional arguments; pass a dict of named ones as kwargs.")
        args = (args,)
    trace = Trace(Call(model, args, kwargs or {}), None if device is None else torch.device(device))
    gap, facts = trace.capture.gap, trace.facts
    if gap is not None and not gap.resumable:
        raise SnugfitError(f"The call cannot be estimated: {gap}.")
    notes = trace.unverified
    for note in notes:
        warnings.warn(f"The estimate is incomplete: {note}.", SnugfitWarning, stacklevel=2)
    weights = _parameter_bytes(model, trace)
    rows = [
        ("peak, beyond weights and inputs", format_size(trace.peak_bytes)),
        ("parameters", format_size(weights)),
        ("work", f"{facts.flops / 1e9:,.1f} GFLOP"),
        ("predicted time", format_seconds(facts.seconds)),
    ]
    lines = [
        f"Estimate on {facts.device}",
        *table(rows, "<>"),
        "Largest tensors at the peak",
        *_largest(trace),
    ]
    lines += [f"Incomplete: {note}." for note in notes]
    if trace.differentiable:
        lines.append("Gradients are on: the peak is an upper bound for forward and backward together.")
    return Estimate(trace.peak_bytes, weights, facts.flops, not notes, "\n".join(lines))


def _parameter_bytes(model: Callable[..., Any], trace: Trace) -> int:
    """Of a module, all its parameters; of a function, those that the call uses."""
    if isinstance(model, torch.nn.Module):
        return sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    used = (node.meta for node in trace.capture.graph.find_nodes(op="placeholder"))
    return sum(meta["tensor_meta"].nbytes for meta in used if meta.get("is_parameter"))


def _largest(trace: Trace) -> list[str]:
    facts = trace.facts
    tensors = [node for node in facts.at_peak if isinstance(facts.nodes[node].value, TensorMetadata)]
    tensors.sort(key=lambda node: -facts.nodes[node].allocated_bytes)
    rows = [
        (
            format_size(facts.nodes[node].allocated_bytes),
            describe_tensor(node, facts.nodes[node]),
            place_of(node),
        )
        for node in tensors[:_TENSORS_SHOWN]
        if facts.nodes[node].allocated_bytes
    ]
    return table(rows, "><<") if rows else ["  none"]
