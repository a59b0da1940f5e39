"""The comparison that `estimate`, `plan` and `limit` print, and the one call that it leads to."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from snugfit import BudgetError
from snugfit.internal.devices import hardware
from snugfit.internal.planning import Plan, plan_of
from snugfit.internal.text import Placement, format_seconds, format_size, table
from snugfit_cli._analysis.advice import ANY_HOST, with_gradients
from snugfit_cli._analysis.needs import optimizer_of
from snugfit_cli._analysis.planning import fit_call, trace_of
from snugfit_cli._predict.card import Layout
from snugfit_cli._predict.ways import Ways, WayToRun
from snugfit_cli._terminal.choices import MATRICES_ONLY
from snugfit_cli._terminal.output import working
from snugfit_cli._workloads.devices import as_typed
from snugfit_cli._workloads.workload import Workload, prepare

_FAR_SLOWER = 2


@dataclass(frozen=True)
class Comparison:
    found: Ways
    ways: Sequence[WayToRun]
    chosen: WayToRun | None

    @classmethod
    def of(cls, found: Ways, *, by_longest: bool = False) -> "Comparison":
        """Unless the user has named a way: the first that fits, and is not far slower than another.

        `by_longest`: a way also fits if only a shorter input does.
        """
        ways, asked = found.all(), found.asked.request
        allowed = [x for x in ways if x.workload.request == asked or not asked.names_a_way]
        fitting = [(x, x.layout.seconds) for x in allowed if x.layout]
        fitting = [each for each in fitting if not _caveat(each[0].workload)] or fitting
        quick = [way for way, seconds in fitting if seconds <= _FAR_SLOWER * min(x for _, x in fitting)]
        shorter = [x for x in allowed if x.longest and by_longest]
        return cls(found, ways, quick[0] if quick else max(shorter, key=lambda x: x.longest, default=None))

    @property
    def asked(self) -> WayToRun:
        return next(each for each in self.ways if each.workload.request == self.found.asked.request)

    def lines(self) -> list[str]:
        found, host = self.found, self.found.limits.host_bytes
        limits = f"{format_size(found.limits.device_bytes)} of the device"
        limits += f" and {format_size(host)} of the host" * (0 < host < ANY_HOST)
        unit = "a run" if found.asked.source.others else "a step" if found.asked.request.train else "a call"
        along = " = ".join(found.along)
        rows = [("", "option", "device", "host", unit, f"most {along}", "host then")]
        return [
            f"The ways to run it with snugfit.fit, in {limits}. All figures are predictions.",
            *table([*rows, *map(self._row, self.ways)], "<<>>>>>"),
            *self._notes(),
        ]

    def _row(self, way: WayToRun) -> tuple[str, ...]:
        now, then = way.layout, way.layout_at_longest
        figures = ("too large", "", "")
        if now is not None:
            figures = (
                format_size(now.device_bytes),
                format_size(now.host_bytes),
                format_seconds(now.seconds),
            )
        longest = f"{way.longest:,}" + "*" * (way.longest == self.found.most) if then else "none"
        label, option = name_of(way.workload), _option(way.workload)
        return (label, option, *figures, longest, format_size(then.host_bytes) if then else "")

    def _notes(self) -> list[str]:
        found, notes = self.found, []
        if any(each.longest == found.most for each in self.ways):
            limit = (
                "the most that the model says it takes" if found.most == found.stated else "the search's end"
            )
            notes.append(f"* That is {limit}.")
        if any(x and x.host_bytes for way in self.ways for x in (way.layout, way.layout_at_longest)):
            link = format_size(int(hardware(found.asked.device).link_bytes_per_second))
            any_host = " --host-memory gives its size." * (found.limits.host_bytes == ANY_HOST)
            notes.append(
                f"The host is taken to copy {link}/s. fit uses more of it if that is faster.{any_host}"
            )
        may_generate = "tokens" in found.along and not found.asked.request.train
        if may_generate and any(x.layout and x.layout.state_host_bytes for x in self.ways):
            notes.append("A call is one forward pass. Generating copies the host's weights for each token.")
        caveats = dict.fromkeys(_caveat(each.workload) for each in self.ways)
        return notes + [f"{each}: their figures are those of the plain call." for each in caveats if each]

    def conclusion(self) -> list[str]:
        if (way := self.chosen) is None:
            others = (
                "Another of these ways does." if any(x.layout for x in self.ways) else "Try smaller sizes."
            )
            return [f"With {name_of(self.asked.workload)}, it is not predicted to fit. {others}"]
        workload, reason = way.workload, ""
        if workload.request != self.found.asked.request:
            reason = (
                " Those above it do not fit, or take over twice as long as another. It changes the results."
            )
        reason += " A row's option gives that row's call."
        note = workload.source.training_note if workload.request.train else None
        code = (f"  {each}" if each else "" for each in self.code)
        return [f"The call for {name_of(workload)}.{reason}", "", *code, *["", note or ""] * bool(note)]

    @cached_property
    def code(self) -> list[str]:
        """A whole program, up to the training loop."""
        if self.chosen is None or (workload := self.chosen.workload).source.code is None:
            return []
        lines, options = list(workload.source.code(workload.setup)), []
        if workload.request.optimizer in MATRICES_ONLY and not workload.request.lora:
            lines += ["for p in model.parameters():", "    p.requires_grad_(p.requires_grad and p.ndim == 2)"]
        if optimizer := optimizer_of(workload):
            weights = "[p for p in model.parameters() if p.requires_grad]"
            lines.append(f"optimizer = {optimizer.code.format(weights)}")
            options.append("optimizer=optimizer")
        budget = (
            f'device="{workload.device.type}", device_budget="{as_typed(self.found.limits.device_bytes)}"'
        )
        name = "pipe" if workload.source.others else "model"
        lines.append(f"{name} = {fit_call(None, workload.advised_outputs, budget, *options, of=name)}")
        modules = set(re.findall(r"[= ]([a-z]+)\.[A-Za-z]", re.sub(r'"[^"]*"', "", " ".join(lines))))
        return [f"import {', '.join(sorted(modules - {'model', 'pipe', 'p'}))}", *lines]

    def data(self) -> dict[str, Any]:
        host = self.found.limits.host_bytes
        return {
            "ways": [self._way_data(each) for each in self.ways],
            "along": list(self.found.along),
            "device_budget_bytes": self.found.limits.device_bytes,
            "host_budget_bytes": None if host == ANY_HOST else host,
            "call": "\n".join(self.code) or None,
        }

    def _way_data(self, way: WayToRun) -> dict[str, Any]:
        request, now, then = way.workload.request, way.layout, way.layout_at_longest
        return {
            "name": name_of(way.workload),
            "lora": request.lora,
            "quantise": request.quantise,
            "optimizer": request.optimizer,
            "chosen": way is self.chosen,
            "fits": now is not None,
            "resident": now and now.is_resident,
            "device_bytes": now and now.device_bytes,
            "host_bytes": now and now.host_bytes,
            "seconds": now and now.seconds,
            "placements": [asdict(each) for each in placements_of(way)],
            "longest": way.longest,
            "host_bytes_at_longest": then and then.host_bytes,
        }

    def plan(self) -> Plan:
        """The planner's own, for the chosen way's activations in the whole model. Raises `BudgetError`."""
        if self.chosen is None or (layout := self.chosen.layout) is None:
            raise BudgetError(self.conclusion()[0])
        short = self.chosen.workload
        with working("Planning the whole model"):
            workload = prepare(short.request, short.device, source=short.source, along=self.found.along)
            with with_gradients(workload):
                trace = trace_of(workload, workload.advised_outputs, short.sizes)
                return plan_of(
                    trace, _room(self, layout), layout.call.host_bytes and self.found.limits.host_bytes
                )


def _room(comparison: Comparison, layout: Layout) -> int:
    return comparison.found.limits.device_bytes - layout.state_device_bytes - layout.outside_bytes


def placements_of(way: WayToRun) -> list[Placement]:
    if (layout := way.layout) is None:
        return []
    state = "weights, gradients, optimizer state" if way.workload.request.train else "weights"
    return [
        Placement(state, layout.state_device_bytes, layout.state_host_bytes),
        Placement("inputs, results", layout.outside_bytes),
        Placement("activations", layout.call.device_bytes, layout.call.host_bytes),
    ]


def name_of(workload: Workload) -> str:
    request, quantisation, optimizer = workload.request, workload.setup.quantisation, optimizer_of(workload)
    if not request.train:
        return f"{quantisation.label} weights" if quantisation else "its own weights"
    kind = (
        f"QLoRA in {quantisation.label}" if quantisation else "LoRA" if request.lora else "full fine-tuning"
    )
    return f"{kind}, {optimizer.label}" if optimizer else kind


def _option(workload: Workload) -> str:
    request = workload.request
    options = [f"--lora {request.lora}"] * bool(request.lora)
    options += [f"--quantise {request.quantise}"] * (request.quantise != "none" or not request.train)
    options += [f"--optimizer {request.optimizer}"] * (
        request.train and (request.optimizer != "adamw" or not options)
    )
    return " ".join(options)


def _caveat(workload: Workload) -> str | None:
    return workload.setup.quantisation.caveat if workload.setup.quantisation else None
