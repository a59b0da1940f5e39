"""The ways to run a model on one card, each with its predicted memory, time and longest input."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from snugfit import SnugfitError
from snugfit.internal.devices import CPU, hardware
from snugfit.internal.planning import USABLE, Trace
from snugfit.internal.text import forgotten_unit_hint, format_size, parse_size
from snugfit.plugin import ModelSource
from snugfit_cli._analysis.advice import ANY_HOST
from snugfit_cli._predict.calls import CallCosts, costs_of
from snugfit_cli._predict.card import Allowance, Component, Layout, layout_of, longest_of
from snugfit_cli._predict.growth import Growth, Unpredictable, growth_of, whole_trace
from snugfit_cli._predict.state import StateSizes, state_of
from snugfit_cli._terminal.choices import MATRICES_ONLY, quantisations
from snugfit_cli._terminal.options import Request
from snugfit_cli._terminal.output import working
from snugfit_cli._workloads.devices import Capacity
from snugfit_cli._workloads.workload import Workload, default_lengths, prepare

_RANK, _LEAN, _FOUR_BIT = 16, "adafactor", "nf4"
# A model that states no maximum is searched up to so many times the length that was asked about.
_REACH = 1024
# The longest that is traced. Masks that only long inputs have are there by then.
_LONGEST_TRACED = 1 << 15
# An axis of length 1 has no rules, and may be broadcast.
_SHORTEST_TRACED = 16
# The other trace is half as long, and a UNet may reduce one step of the size to a length of 1.
_FEWEST_STEPS = 4


@dataclass(frozen=True)
class WayToRun:
    workload: Workload
    layout: Layout | None
    """At the sizes that were asked about; None if those do not fit."""
    longest: int
    layout_at_longest: Layout | None


@dataclass(frozen=True)
class _Other:
    """One of a pipeline's models besides its denoiser."""

    workload: Workload
    trace: Trace
    state: StateSizes
    costs: CallCosts


def limits_of(capacity: Capacity, device: torch.device, host_memory: str | None) -> Allowance:
    """The host of a card that is not here is not known. On the CPU, there is none besides the device."""
    if host_memory is not None:
        size = parse_size(host_memory, what="--host-memory")
        if hint := forgotten_unit_hint(host_memory):
            raise SnugfitError(f"--host-memory {format_size(size)} is too small.{hint}")
    elif device.type == "cpu":
        size = 0
    else:
        size = hardware(CPU).free_bytes() if capacity.is_here else ANY_HOST
    return Allowance(capacity.budget_beside(0), size if size == ANY_HOST else int(size * USABLE))


class Ways:
    """`asked` is shortened. Raises `Unpredictable` where that cannot stand for the whole model."""

    def __init__(self, asked: Workload, limits: Allowance, along: Sequence[str] = ()) -> None:
        source = asked.source
        self.asked, self.limits, self.along = asked, limits, along or default_lengths(source)
        self.length = asked.sizes[self.along[0]]
        stated = [source.max_sizes[name] for name in self.along if name in source.max_sizes]
        self.stated = min(stated, default=None)
        reach = self.length * round(_REACH ** (1 / len(self.along)))
        self.most = reach if asked.request.ignore_max or not stated else min(stated)
        self._traces: dict[tuple[int, str, bool], tuple[Workload, Trace]] = {}
        if any(asked.sizes[name] != self.length for name in self.along):
            self.along = self.along[:1]

    def traced(self, request: Request) -> tuple[Workload, Trace]:
        """Optimizers that train the same weights share a trace."""
        key = request.lora, request.quantise, request.optimizer in MATRICES_ONLY
        if key not in self._traces:
            is_asked = request == self.asked.request
            workload = self.asked if is_asked else self._prepared(request, self.asked.source)
            self._traces[key] = workload, whole_trace(workload)
        workload, trace = self._traces[key]
        return replace(workload, request=request), trace

    def all(self) -> list[WayToRun]:
        """A way that was not asked for is left out if the model does not take it."""
        found = []
        for request in _requests(self.asked.request):
            with suppress(*[SnugfitError] * (request != self.asked.request)):
                found.append(self._way(request))
        return found

    def _way(self, request: Request) -> WayToRun:
        with working("Predicting"):
            workload, trace = self.traced(request)
            quantisation = workload.setup.quantisation
            is_plannable = quantisation is None or quantisation.caveat is None
            state, costs = state_of(workload, request.optimizer), costs_of(workload, trace)
            own = Component(state, costs, self._growth, workload.source.calls, is_plannable)
            parts = [own, *self._other_parts]
        longest = longest_of(parts, self.limits, self.length, self.most, self.asked.source.size_step)
        at_longest = layout_of(parts, longest, self.limits, self.length) if longest else None
        return WayToRun(
            workload, layout_of(parts, self.length, self.limits, self.length), longest, at_longest
        )

    def _prepared(self, request: Request, source: ModelSource) -> Workload:
        return prepare(request, self.asked.device, along=self.along, source=source, short=True)

    @cached_property
    def _growth(self) -> Growth:
        if self.asked.request.train and not self.asked.skipped_layers:
            raise Unpredictable("it has no list of repeated layers")
        shortest = max(_SHORTEST_TRACED, _FEWEST_STEPS * self.asked.source.size_step)
        length = max(self.length, min(self.stated or shortest, _LONGEST_TRACED))
        return growth_of(self.asked, self.along, length, self.traced(self.asked.request)[1])

    @cached_property
    def others(self) -> list[_Other]:
        """A pipeline's other models are the same in every way."""
        request = replace(self.asked.request, quantise="none", outputs=None)
        workloads = (self._prepared(request, each) for each in self.asked.source.others.values())
        traced = ((each, whole_trace(each)) for each in workloads)
        return [_Other(each, trace, state_of(each, "none"), costs_of(each, trace)) for each, trace in traced]

    @cached_property
    def _other_parts(self) -> list[Component]:
        """Their growth takes another trace of each, which a pipeline that fits as it is does without."""
        return [Component(x.state, x.costs, self._growth_of(x), x.workload.source.calls) for x in self.others]

    def _growth_of(self, other: _Other) -> Growth:
        """A VAE may loop over frames, so traces of different lengths are alike only for its own size."""
        workload, own = other.workload, default_lengths(other.workload.source)
        along = self.along if own[0] in self.along else own
        growth = growth_of(workload, along, workload.sizes[along[0]], other.trace)
        return growth if along == self.along else replace(growth, other_length=self.length)


def _requests(asked: Request) -> Iterator[Request]:
    """From the way that changes least to the one that changes most. The one that was asked is among them."""
    kinds = dict.fromkeys(["none", asked.quantise, *{_FOUR_BIT}.intersection(quantisations())])
    if not asked.train:
        yield from (replace(asked, quantise=kind) for kind in kinds)
        return
    full = replace(asked, lora=0, quantise="none")
    yield full
    if asked.optimizer not in (_LEAN, "none"):
        yield replace(full, optimizer=_LEAN)
    for kind in kinds:
        yield replace(asked, lora=asked.lora or _RANK, quantise=kind)
