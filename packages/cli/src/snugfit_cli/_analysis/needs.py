"""Everything that a workload keeps on its device, item by item."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from snugfit.internal.memory import Use, state_bytes, with_update
from snugfit.internal.planning import Trace
from snugfit.plugin import TensorMetadata
from snugfit_cli._workloads.inputs import tensors_of
from snugfit_cli._workloads.workload import Workload


@dataclass(frozen=True)
class Optimizer:
    label: str
    make: Any
    code: str
    """`make`, as Python."""
    moments: int


OPTIMIZERS = {
    "adamw": Optimizer("AdamW", torch.optim.AdamW, "torch.optim.AdamW", 2),
    "adam": Optimizer("Adam", torch.optim.Adam, "torch.optim.Adam", 2),
    "sgd": Optimizer(
        "SGD with momentum",
        partial(torch.optim.SGD, momentum=0.9),
        "lambda weights: torch.optim.SGD(weights, momentum=0.9)",
        1,
    ),
}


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

    def data(self) -> dict[str, int]:
        return {
            name: size for name, size in asdict(self).items() if name not in ("resident_bytes", "step_bytes")
        }


def needs_of(workload: Workload, trace: Trace) -> Needs:
    model, step, optimizer = workload.model, trace.facts.step, OPTIMIZERS.get(workload.request.optimizer)
    trained = [TensorMetadata.of(each) for each in model.parameters() if each.requires_grad]
    resident = {
        Use.WEIGHTS: sum(each.nbytes for each in (*model.parameters(), *model.buffers())),
        Use.INPUTS: sum(each.nbytes for _, each in tensors_of(workload.inputs("meta"))),
        Use.OPTIMIZER_STATE: state_bytes(optimizer.make, trained) if optimizer else 0,
    }
    # Past a gap the trace sees nothing, so any weight may get a gradient.
    read, is_whole = {each.state for each in trace.inputs}, trace.capture.gap is None
    named = model.named_parameters(remove_duplicate=False) if workload.request.train else ()
    reached = {each: None for name, each in named if each.requires_grad and (name in read or not is_whole)}
    gradients = [each.nbytes for each in reached]
    call, has_temporaries = trace.timeline(), optimizer is not None and optimizer.moments > 1
    whole = with_update(call, gradients, workload.device, has_temporaries).beside(resident)
    new = step.gradient_bytes if step else 0
    return Needs(
        weight_bytes=resident[Use.WEIGHTS],
        input_bytes=resident[Use.INPUTS],
        optimizer_bytes=resident[Use.OPTIMIZER_STATE],
        gradient_bytes=whole.peak_bytes(Use.GRADIENTS),
        # A step peaks before its gradients exist or after its activations have gone, or in between.
        activation_bytes=max(call.peak_bytes() - new, step.saved_bytes if step else 0),
        call_bytes=call.peak_bytes(),
        update_bytes=whole.peak_bytes(Use.OPTIMIZER_TEMPORARIES),
        resident_bytes=whole.peak_bytes(*resident),
        step_bytes=whole.totals(Use.GRADIENTS, Use.OPTIMIZER_TEMPORARIES)[-1],
        total_bytes=whole.peak_bytes(),
    )
