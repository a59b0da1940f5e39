"""Which of fitting, offloading and sharding would make a workload fit, each as a line to paste."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

import snugfit
from snugfit.internal.devices import hardware
from snugfit.internal.planning import Plan, Trace, plan_of
from snugfit.internal.plugins import manager
from snugfit.internal.text import Placement, format_size
from snugfit_cli._analysis.needs import Needs, optimizer_memory, optimizer_of
from snugfit_cli._analysis.planning import fit_call, trace_of
from snugfit_cli._terminal.output import working
from snugfit_cli._workloads.devices import Capacity, as_typed
from snugfit_cli._workloads.workload import Workload

# Unasked, a sharding is planned only for graphs up to this size: GPT-2's has about 500 operators.
_QUICK_NODES, _MESHES_TRIED, _MOST_DEVICES = 800, 2, 1024
# Offloading keeps the weight in use and its gradient on the device, and as much again for copies under way.
_LARGEST_WEIGHTS_HELD = 4
# The host of a card that is not here is not known, so a plan takes what it needs, and says how much.
ANY_HOST = 1 << 50
_UNCHECKED = "Not checked by planning"


@dataclass(frozen=True)
class Advice:
    lever: str
    helps: bool | None
    """None where it cannot be told."""
    checked: bool
    """A plan bears it out, or refutes it."""
    reason: str
    line: str | None = None
    plan: Plan | None = None
    placements: Sequence[Placement] = ()
    """What would live where."""


@dataclass(frozen=True)
class Adviser:
    workload: Workload
    trace: Trace
    needs: Needs
    capacity: Capacity
    check: bool | None

    def advise(self) -> list[Advice]:
        """The simplest lever first. The others are looked at only if that will not do."""
        fit = self._fit()
        return [fit] if fit.helps else [fit, self._offload(), self._shard()]

    @property
    def _can_plan(self) -> bool:
        return self.check is not False and self.trace.capture.gap is None

    @property
    def _host_budget(self) -> int | str:
        """For activations, as `fit` has it by default."""
        return "auto" if self.capacity.is_here or self.workload.device.type == "cpu" else ANY_HOST

    def _fit(self) -> Advice:
        needs, spare = self.needs, self.capacity.budget_beside(self.needs.resident_bytes)
        if spare <= needs.step_bytes:
            state = "weights and inputs"
            if self.workload.request.train:
                state = (
                    "weights, gradients and optimizer" if needs.optimizer_bytes else "weights and gradients"
                )
            size = format_size(needs.resident_bytes + needs.step_bytes)
            return Advice("fit", False, False, f"It lowers only activations, and the {state} take {size}.")
        line = f"model = {fit_call(as_typed(spare), self.workload.advised_outputs)}"
        if not self._can_plan:
            return Advice("fit", None, False, f"{_UNCHECKED}.", line)
        try:
            with working("Checking snugfit.fit by planning"):
                is_same = self.workload.advised_outputs == self.workload.request.outputs
                trace = self.trace if is_same else trace_of(self.workload, self.workload.advised_outputs)
                plan = plan_of(trace, spare, self._host_budget)
        except snugfit.BudgetError as error:
            least = format_size(error.minimum_bytes or 0)
            reason = f"Its smallest plan needs {least}, and there is room for {format_size(spare)}."
            if self.workload.advised_outputs is None and self.workload.source.make_labels:
                reason += " Results must exist whole: if only the loss is needed, try --outputs loss."
            return Advice("fit", False, True, reason)
        slowdown = plan.seconds / self.trace.timeline().wall_seconds
        reason = (
            f"Checked by planning: the call's {format_size(needs.call_bytes)} become "
            f"{format_size(plan.peak_bytes)}, in a predicted {slowdown:.2f}× the time."
        )
        call = "activations, gradients" if self.workload.request.train else "activations"
        placements = [
            Placement("weights", needs.weight_bytes),
            *[Placement("optimizer state", needs.optimizer_bytes)] * bool(needs.optimizer_bytes),
            Placement("inputs", needs.input_bytes),
            Placement(call, plan.peak_bytes, plan.host_bytes),
        ]
        return Advice("fit", True, True, reason, line, plan, placements)

    def _offload(self) -> Advice:
        workload, train = self.workload, self.workload.request.train
        if workload.device.type == "cpu":
            return Advice("offload", False, False, "On the CPU there is no other memory to move weights to.")
        budget, host = self.capacity.budget_beside(0), self._host_bytes()
        if self.capacity.is_here and host > (free := hardware(torch.device("cpu")).free_bytes()) + budget:
            reason = (
                f"The model's state takes {format_size(host)}, and the host has {format_size(free)} free."
            )
            return Advice("offload", False, False, reason)
        largest = max((each.nbytes for each in workload.model.parameters()), default=0)
        buffers = sum(each.nbytes for each in workload.model.buffers())
        held = _LARGEST_WEIGHTS_HELD * largest + buffers + self.needs.input_bytes
        options = [f'device_budget="{as_typed(budget)}"', *["optimizer=optimizer"] * train]
        line = f"model = {fit_call(None, self.workload.advised_outputs, *options)}"
        if held >= budget:
            reason = f"Its largest weight takes {format_size(largest)}"
            if largest + self.needs.input_bytes >= budget:
                return Advice(
                    "offload", False, False, f"{reason}, which leaves too little beside the inputs."
                )
            reason += f" of the {format_size(budget)} that it could use. Only a try on the card can tell."
            return Advice("offload", None, False, reason, line)
        missing = _if_missing("offload", "elixir-chunk")
        more = f"The state takes up to {format_size(host)} of host memory.{missing}"
        if not self._can_plan:
            return Advice("offload", None, False, f"{_UNCHECKED}. {more}", line)
        try:
            plan, results = self._plan_beside_state(budget - held)
        except snugfit.BudgetError as error:
            short = format_size((error.minimum_bytes or 0) - (budget - held))
            reason = f"Even with the weights on the host, the activations are about {short} over."
            return Advice("offload", False, False, reason)
        staying = min(budget - held - results - plan.peak_bytes, host)
        placements = [
            Placement("weights, gradients, optimizer state" if train else "weights", staying, host - staying),
            Placement("weights in use", _LARGEST_WEIGHTS_HELD * largest),
            Placement("inputs, buffers, results", buffers + self.needs.input_bytes + results),
            Placement("activations", plan.peak_bytes, plan.host_bytes),
        ]
        reason = (
            "The activations fit by planning; the state's share is a guess, as its layout needs the card."
        )
        return Advice("offload", True, False, f"{reason} {more}", line, plan, placements)

    def _host_bytes(self) -> int:
        """A trained weight has its gradient, and float32 moments. A narrow one has a float32 master too."""

        def size(weight: torch.Tensor) -> int:
            if not (self.workload.request.train and weight.requires_grad):
                return weight.nbytes
            wide = torch.promote_types(weight.dtype, torch.float32)
            state = optimizer_memory(self.workload.request.optimizer, weight.shape, wide).state_bytes
            return 2 * weight.nbytes + state + 4 * weight.numel() * (weight.itemsize < 4)

        return sum(size(each) for _, each in self.workload.weights())

    def _plan_beside_state(self, spare: int) -> tuple[Plan, int]:
        """With the gradients kept elsewhere, and the room for results. Raises `BudgetError`.

        The state keeps the link busy, so activations go to the host only if they must.
        """
        with working("Checking offloading by planning"), with_gradients(self.workload):
            trace = trace_of(self.workload, self.workload.advised_outputs)
            limit = max(spare - trace.caller_bytes, 1)
            with suppress(snugfit.BudgetError):
                return plan_of(trace, limit), trace.caller_bytes
            try:
                return plan_of(trace, limit, self._host_budget), trace.caller_bytes
            except snugfit.BudgetError as error:
                least = (error.minimum_bytes or 0) + trace.caller_bytes
                raise snugfit.BudgetError(str(error), minimum_bytes=least) from None

    def _shard(self) -> Advice:
        budget, needs = self.capacity.budget_beside(0), self.needs
        if self.trace.capture.gap is not None:
            return Advice("plan_sharding", False, False, "It needs a call that can be traced whole.")
        whole = needs.input_bytes + self.trace.result_bytes + self.trace.caller_bytes
        if whole >= budget:
            reason = (
                f"Each device keeps room for the whole inputs and results, which is {format_size(whole)}."
            )
            return Advice("plan_sharding", False, False, reason)
        # No plan beats an even share of the state. The activations' share is a guess, as they can be fitted.
        state = needs.weight_bytes + needs.optimizer_bytes + needs.step_bytes
        shared = state + needs.activation_bytes // 4
        counts = [2**n for n in range(1, _MOST_DEVICES.bit_length()) if whole + shared / 2**n < budget]
        if not counts:
            return Advice("plan_sharding", False, False, f"It would take over {_MOST_DEVICES} such devices.")
        missing = _if_missing("plan_sharding", "autoparallel")
        if missing or not (
            self.check or (self.check is None and len(self.trace.graph.nodes) <= _QUICK_NODES)
        ):
            how = missing or " --check does that, and may take minutes."
            reason = f"It takes about {counts[0]} such devices, or more. {_UNCHECKED}.{how}"
            return Advice("plan_sharding", None, False, reason, self._shard_line(counts[0], budget))
        for count in counts[:_MESHES_TRIED]:
            try:
                with working(f"Checking snugfit.plan_sharding on {count} devices"):
                    plan = sharding_of(self.workload, _mesh(count), budget)
            except snugfit.BudgetError as error:
                reason = f"On {count} such devices each still needs {format_size(error.minimum_bytes or 0)}."
            except snugfit.SnugfitError as error:
                return Advice("plan_sharding", False, True, str(error))
            else:
                reason = (
                    f"Checked by planning: {count} such devices, with {format_size(plan.peak_bytes)} on each."
                )
                return Advice("plan_sharding", True, True, reason, self._shard_line(count, budget))
        return Advice("plan_sharding", None, True, f"{reason} `snugfit shard` can try a larger mesh.")

    def _shard_line(self, count: int, budget: int) -> str:
        optimizer = optimizer_of(self.workload)
        options = [f"mesh={_mesh(count)}", f'device_budget="{as_typed(budget)}"']
        options += [f"optimizer={_as_a_function(optimizer.code)}"] if optimizer else []
        options += ['device="cuda"'] if self.workload.device.type == "cuda" else []
        return f"plan = snugfit.plan_sharding(model, args, kwargs, {', '.join(options)})"


def sharding_of(workload: Workload, mesh: tuple[int, ...], budget: int | str | None) -> Any:
    optimizer = optimizer_of(workload)
    with workload.grad_mode():
        return snugfit.plan_sharding(
            workload.model,
            *workload.stand_ins(),
            mesh=mesh,
            device_budget=budget,
            optimizer=optimizer.make if optimizer else None,
            device=workload.device,
        )


def _as_a_function(code: str) -> str:
    return code.removesuffix("({})") if code.endswith("({})") else f"lambda weights: {code.format('weights')}"


def _mesh(count: int) -> tuple[int, ...]:
    return (count,) if count <= 8 else (count // 8, 8)


def _if_missing(lever: str, package: str) -> str:
    if getattr(manager().hook, f"snugfit_{lever}").get_hookimpls():
        return ""
    return f" It needs snugfit-{package}: run `pip install ./packages/{package}` in a clone of snugfit."


@contextmanager
def with_gradients(workload: Workload) -> Iterator[None]:
    """A gradient that is added to an existing one does not stay in a call's budget."""
    for each in workload.model.parameters():
        if workload.request.train and each.requires_grad:
            each.grad = each.new_zeros(()).expand_as(each)
    try:
        yield
    finally:
        workload.model.zero_grad()
