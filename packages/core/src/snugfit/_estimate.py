"""`snugfit.estimate`: what a call needs, found without making it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from snugfit._call.call import example_call
from snugfit._errors import SnugfitError
from snugfit._graph.facts import GraphFacts, describe_tensor
from snugfit._graph.nodes import place_of
from snugfit._hardware.cards import assuming, assumption, card_named, is_real
from snugfit._memory.optimizers import OptimizerLike, state_bytes
from snugfit._operators.values import TensorMetadata
from snugfit._picture import Picture, fragment
from snugfit._plan.picture import picture_of
from snugfit._plan.traces import Trace
from snugfit._text.sizes import format_size
from snugfit._text.tables import format_seconds, table
from snugfit._text.warning import warn

_TENSORS_SHOWN = 5
_ITEMS = ("  saved for backward", "  new gradients", "  backward's temporaries")


@dataclass(frozen=True, repr=False)
class Estimate:
    peak_bytes: int
    """Beyond the weights and inputs, as a budget counts it."""
    parameter_bytes: int
    flops: int
    verified: bool
    """False if a part of the call could not be traced: the figures then leave that part out."""
    saved_bytes: int
    """With gradients on: what autograd keeps from the forward pass for the backward pass."""
    gradient_bytes: int
    """The new gradients of weights and inputs. One that is added to an existing `.grad` is not new."""
    backward_bytes: int
    """The most that the backward pass holds besides those two: activations' gradients, and temporaries."""
    optimizer_bytes: int | None
    """The optimizer's state, which `peak_bytes` leaves out; None if no optimizer was given."""
    _report: str = field(compare=False)
    _picture: Picture = field(compare=False)

    def __repr__(self) -> str:
        return self._report

    def _repr_html_(self) -> str:
        return fragment(self._picture, "Estimate")


def estimate(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: torch.device | str | None = None,
    optimizer: OptimizerLike | None = None,
    card: str | None = None,
) -> Estimate:
    """The memory and work of `model(*args, **kwargs)`. It allocates no activations and changes nothing.

    Weights and inputs may be on the meta device. `device` asks about another device, which need not be here.
    With gradients on, the figures cover the backward pass too. `optimizer` is an instance or a class.
    `card` names a GPU, such as "T4", whose kernels are priced in place of those of the one that is here.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or another callable, but got {type(model).__name__}.")
    named = None if card is None else card_named(card)
    target = torch.device(device) if device is not None else torch.device("cuda") if named else None
    if target is not None and named and target.type != "cuda":
        raise SnugfitError(f"card={card!r} is a CUDA device, but device is {target}. Leave out one of them.")
    if target is not None and not named and target.type == "cuda" and torch.cuda.is_available():
        torch.cuda.init()
    with assuming(named):
        return _estimate(model, Trace(example_call(model, args, kwargs), target), optimizer)


def _estimate(model: Callable[..., Any], trace: Trace, optimizer: OptimizerLike | None) -> Estimate:
    gap, step = trace.capture.gap, trace.facts.step
    facts = step.eager if step else trace.facts
    if gap is not None and not gap.resumable:
        raise SnugfitError(f"The call cannot be estimated: {gap}.")
    notes = trace.unverified
    if notes:
        rest = "what follows that graph break" if gap else "that temporary memory"
        warn(
            f"The estimate is incomplete: {'; '.join(notes)}. It leaves out {rest}. "
            "For the true peak, measure a real call with snugfit.watch."
        )
    weights, picture = _parameter_bytes(model, trace), picture_of(trace)
    items = (step.saved_bytes, step.gradient_bytes, step.backward_bytes) if step else (0, 0, 0)
    trained = [each.tensor_meta for each in trace.inputs if each.is_parameter and each.requires_grad]
    state = None if optimizer is None else state_bytes(optimizer, trained)
    rows = [
        ("peak, beyond weights and inputs", format_size(picture.eager.peak_bytes)),
        *zip(_ITEMS if step else (), map(format_size, items), strict=False),
        ("parameters", format_size(weights)),
        *[("optimizer state", format_size(state or 0))] * (state is not None),
        ("work", f"{facts.flops / 1e9:,.1f} GFLOP"),
        ("predicted time", format_seconds(picture.eager.seconds)),
    ]
    lines = [
        f"Estimate on {facts.device}",
        *table(rows, "<>"),
        "Largest tensors at the peak",
        *_largest(facts),
    ]
    incomplete = tuple(f"Incomplete: {note}." for note in notes)
    lines += incomplete
    if facts.device.type == "cuda" and not is_real(facts.device):
        lines.append(assumption(facts.device))
    if step:
        lines.append("Gradients are on: the figures are for the forward and backward passes together.")
    figures = [("parameters", weights)]
    figures += [("saved for backward", step.saved_bytes), ("gradients", step.gradient_bytes)] if step else []
    figures += [] if state is None else [("optimizer state", state)]
    picture = replace(picture, figures=tuple(figures), notes=incomplete)
    return Estimate(
        trace.peak_bytes, weights, facts.flops, not notes, *items, state, "\n".join(lines), picture
    )


def _parameter_bytes(model: Callable[..., Any], trace: Trace) -> int:
    """Of a module, all its parameters; of a function, those that the call uses."""
    if isinstance(model, torch.nn.Module):
        return sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    return sum(each.tensor_meta.nbytes for each in trace.inputs if each.is_parameter)


def _largest(facts: GraphFacts) -> list[str]:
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
