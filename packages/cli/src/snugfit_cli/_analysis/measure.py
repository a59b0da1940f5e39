"""Measures one way of running a model: its peak memory, its time and its results."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch

import snugfit
from snugfit_cli._workloads.inputs import Arguments, tensors_of
from snugfit_cli._workloads.workload import Workload

_TIMED_CALLS, _ENOUGH_SECONDS = 3, 3.0


@dataclass(frozen=True)
class Run:
    peak_bytes: int
    seconds: float
    results: Mapping[str, torch.Tensor]
    """On the CPU, where they take no room from the next run."""
    gradients: Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Step:
    """One call and, in training, its backward pass."""

    workload: Workload
    function: Callable[..., Any]
    arguments: Arguments

    def __call__(self) -> dict[str, torch.Tensor]:
        request, (args, kwargs) = self.workload.request, self.arguments
        with self.workload.grad_mode():
            result = self.function(*args, **kwargs)
            if request.outputs:
                result = {name: _field(result, name) for name in request.outputs}
            results = dict(_tensors(result, "result"))
            del result
            if request.train:
                _backward(list(results.values()))
        return results

    def reset(self) -> None:
        """Each run starts alike: with no gradients, no garbage, and the same random numbers."""
        self.workload.model.zero_grad()
        for _, each in tensors_of(self.arguments):
            each.grad = None
        torch.manual_seed(0)


def measure(step: Step) -> Run:
    """Watches the first call, which also warms up, and takes the median time of a few more."""
    try:
        step.reset()
        gc.collect()
        with snugfit.watch(device=step.workload.device) as usage:
            results = step()
        results = {name: each.detach().cpu() for name, each in results.items()}
        named = step.workload.model.named_parameters()
        gradients = {name: each.grad.cpu() for name, each in named if each.grad is not None}
        times: list[float] = []
        while len(times) < _TIMED_CALLS and sum(times) < _ENOUGH_SECONDS:
            step.reset()
            times.append(timed(step))
    finally:
        step.reset()
    return Run(usage.peak_bytes, statistics.median(times), results, gradients)


def timed(step: Step) -> float:
    device = step.workload.device
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    step()
    synchronize(device)
    return time.perf_counter() - start


def largest_error(
    ours: Mapping[str, torch.Tensor], reference: Mapping[str, torch.Tensor]
) -> tuple[float, float] | None:
    """The largest absolute difference, and the reference's largest magnitude. NaN if only one has a NaN."""
    if ours.keys() != reference.keys() or any(ours[name].shape != reference[name].shape for name in ours):
        return float("nan"), float("nan")
    found = []
    for name, tensor in reference.items():
        # In pieces: logits may take much of the memory that there is.
        pieces = (each.to_dense().reshape(-1).split(1 << 22) for each in (ours[name], tensor))
        for a, b in zip(*pieces, strict=True) if tensor.numel() else ():
            a, b = (each if each.is_complex() else each.double() for each in (a, b))
            same = (a == b) | (a.isnan() & b.isnan())
            found.append([(a - b).abs().masked_fill(same, 0).max(), b.abs().nan_to_num(0, 0).max()])
    if not found:
        return None
    error, scale = torch.tensor(found).amax(0).tolist()
    return error, scale


def _backward(results: Sequence[torch.Tensor]) -> None:
    """From the scalars; with none, from half the sum of squares, whose gradient is the results themselves."""
    learning = [each for each in results if each.requires_grad]
    if not learning:
        raise snugfit.SnugfitError("--train needs a result with a gradient, and the model gives none.")
    if scalars := [each for each in learning if each.numel() == 1]:
        torch.autograd.backward(scalars)
    else:
        torch.autograd.backward(learning, [each.detach() for each in learning])


def _field(result: Any, name: str) -> Any:
    return result[name] if isinstance(result, Mapping) else getattr(result, name)


def _tensors(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{path}.{key}")
    elif is_dataclass(value):
        for each in fields(value):
            yield from _tensors(getattr(value, each.name), f"{path}.{each.name}")
