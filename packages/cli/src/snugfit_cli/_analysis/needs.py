"""Everything that a workload keeps on its device, item by item."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import pairwise

import torch

from snugfit.internal.devices import hardware
from snugfit.internal.memory import StepMemory, Timeline, Use, weight_memory
from snugfit.internal.planning import Trace
from snugfit.plugin import OptimizerSource
from snugfit_cli._analysis.stretch import eager_facts, live_before, passes_of, whole_timeline
from snugfit_cli._terminal.choices import ONE_AT_A_TIME, optimizers
from snugfit_cli._terminal.failures import blamed_on
from snugfit_cli._workloads.inputs import tensors_of
from snugfit_cli._workloads.workload import Workload


def optimizer_of(workload: Workload) -> OptimizerSource | None:
    return optimizers().get(workload.request.optimizer)


@cache
def optimizer_memory(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> StepMemory:
    if name == "none":
        return StepMemory(0, 0, 0)
    with blamed_on(f"Making --optimizer {name}"):
        optimizers()[name].make([torch.nn.Parameter(torch.empty(1, 1, device="meta"))])
    return weight_memory(optimizers()[name].make, shape, dtype)


@dataclass(frozen=True)
class Needs:
    weight_bytes: int
    """Parameters and buffers."""
    input_bytes: int
    optimizer_bytes: int
    gradient_bytes: int
    activation_bytes: int
    call_bytes: int
    """The call's peak as a budget counts it: activations, and the gradients that exist by then."""
    update_bytes: int
    """What the optimizer's step holds for a moment, beside the gradients."""

    resident_bytes: int
    step_bytes: int
    """What the optimizer's step holds beside that."""
    total_bytes: int

    def beside(self, weight_bytes: int, call_bytes: int) -> "Needs":
        """With a pipeline's other models: all of their weights, and the largest of their calls."""
        more = max(call_bytes - self.call_bytes, 0)
        added = dict.fromkeys(("weight_bytes", "resident_bytes"), weight_bytes)
        added |= {"activation_bytes": more, "call_bytes": more, "total_bytes": weight_bytes + more}
        return replace(self, **{name: getattr(self, name) + size for name, size in added.items()})

    def data(self) -> dict[str, int]:
        return {
            name: size for name, size in asdict(self).items() if name not in ("resident_bytes", "step_bytes")
        }


def needs_of(workload: Workload, trace: Trace) -> Needs:
    step, weights = trace.facts.step, list(workload.weights())
    trained = [(name, each) for name, each in weights if each.requires_grad and workload.request.train]
    memory = {
        each: optimizer_memory(workload.request.optimizer, each.shape, each.dtype) for _, each in trained
    }
    resident = {
        Use.WEIGHTS: sum(each.nbytes for _, each in (*weights, *workload.weights(buffers=True))),
        Use.INPUTS: sum(each.nbytes for _, each in tensors_of(workload.inputs("meta"))),
        Use.OPTIMIZER_STATE: sum(memory[each].state_bytes for _, each in trained),
    }
    # Past a gap the trace sees nothing, so any weight may get a gradient.
    paths, is_whole = {each.state for each in trace.inputs}, trace.capture.gap is None
    read = {each for name, each in workload.model.named_parameters(remove_duplicate=False) if name in paths}
    reached = [each for _, each in trained if each in read or not is_whole]
    update = {
        Use.GRADIENTS: sum(each.nbytes for each in reached),
        Use.OPTIMIZER_TEMPORARIES: _update_bytes(workload, reached, [memory[each] for each in reached]),
    }
    call = whole_timeline(workload, trace)
    whole = call.then(Timeline().beside(update)).beside(resident)
    new = call.peak_bytes(Use.GRADIENTS) if workload.skipped_layers else step.gradient_bytes if step else 0
    return Needs(
        weight_bytes=resident[Use.WEIGHTS],
        input_bytes=resident[Use.INPUTS],
        optimizer_bytes=resident[Use.OPTIMIZER_STATE],
        gradient_bytes=whole.peak_bytes(Use.GRADIENTS),
        # A step peaks before its gradients exist or after its activations have gone, or in between.
        activation_bytes=max(call.peak_bytes() - new, _saved_bytes(workload, trace)),
        call_bytes=call.peak_bytes(),
        update_bytes=whole.peak_bytes(Use.OPTIMIZER_TEMPORARIES),
        resident_bytes=whole.peak_bytes(*resident),
        step_bytes=whole.totals(Use.GRADIENTS, Use.OPTIMIZER_TEMPORARIES)[-1],
        total_bytes=whole.peak_bytes(),
    )


def _saved_bytes(workload: Workload, trace: Trace) -> int:
    if trace.facts.step is None:
        return 0
    live = live_before(facts := eager_facts(trace))
    forward = (each for each in passes_of(workload, facts) if not each.is_backward)
    return trace.facts.step.saved_bytes + sum(
        (x.layers - 1) * (live[x.stop] - live[x.start]) for x in forward
    )


def _update_bytes(workload: Workload, weights: Sequence[torch.Tensor], memory: Sequence[StepMemory]) -> int:
    name, temporaries = workload.request.optimizer, [each.temporary_bytes for each in memory]
    if name in ("adam", "adamw"):
        return hardware(workload.device).update_bytes([each.nbytes for each in weights])
    if workload.device.type == "cuda" and name not in ONE_AT_A_TIME:
        return sum(temporaries)
    return max(map(sum, pairwise([0, *temporaries])), default=0)
