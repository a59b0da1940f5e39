"""Everything that a workload keeps on its device, item by item."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from snugfit._fit.traces import Trace
from snugfit._graph.values import TensorMetadata
from snugfit._optimizers import state_bytes
from snugfit_cli._inputs import tensors_of
from snugfit_cli._workload import Workload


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

    @property
    def resident_bytes(self) -> int:
        return self.weight_bytes + self.input_bytes + self.optimizer_bytes

    @property
    def step_bytes(self) -> int:
        return self.gradient_bytes + self.update_bytes

    @property
    def passing_bytes(self) -> int:
        return max(self.call_bytes, self.step_bytes)

    @property
    def total_bytes(self) -> int:
        return self.resident_bytes + self.passing_bytes


def needs_of(workload: Workload, trace: Trace) -> Needs:
    model, step = workload.model, trace.facts.step
    trained = [each for each in model.parameters() if each.requires_grad]
    state = update = 0
    if optimizer := OPTIMIZERS.get(workload.request.optimizer):
        state = state_bytes(optimizer.make, [TensorMetadata.of(each) for each in trained])
        update = _update_bytes([each.nbytes for each in trained], workload.device) * (optimizer.moments > 1)
    # Past a gap the trace sees no gradients, but each trained weight will get one.
    is_whole = step is not None and trace.capture.gap is None
    unseen = sum(each.nbytes for each in trained) * workload.request.train
    return Needs(
        weight_bytes=sum(each.nbytes for each in (*model.parameters(), *model.buffers())),
        input_bytes=sum(each.nbytes for _, each in tensors_of(workload.inputs("meta"))),
        optimizer_bytes=state,
        gradient_bytes=step.gradient_bytes if step and is_whole else unseen,
        # A step peaks before its gradients exist or after its activations have gone, or in between.
        activation_bytes=max(trace.peak_bytes - step.gradient_bytes, step.saved_bytes)
        if step
        else trace.peak_bytes,
        call_bytes=trace.peak_bytes,
        update_bytes=update,
    )


def _update_bytes(sizes: list[int], device: torch.device) -> int:
    """Adam's denominator. On CUDA torch makes it for all weights at once; on the CPU, for one at a time, in
    two steps, while the previous weight's is still alive."""
    if device.type == "cuda":
        return sum(sizes)
    return max((before + 2 * size for before, size in zip([0, *sizes], sizes, strict=False)), default=0)
