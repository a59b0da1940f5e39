"""Time, memory and error of one way to run a workload on a GPU."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import snugfit

MIB = 2**20
CAP_OVER_BUDGET = 1.15


@dataclass(frozen=True)
class Result:
    seconds: float
    peak_bytes: int
    """The larger of the first call's and the later calls'."""


def tensors_of(result: Any) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    return [
        each
        for item in (result.values() if isinstance(result, dict) else result)
        for each in tensors_of(item)
    ]


class Table:
    """Prints a line for each way. The first is the reference for speed, and for error unless one is given."""

    shows_plans = False

    def __init__(self, title: str, runs: int = 5, reference: Any = ()) -> None:
        print(f"\n{title}", flush=True)
        self._runs, self._eager_seconds = runs, 0.0
        self._reference: Sequence[torch.Tensor] = [each.cpu() for each in tensors_of(reference)]

    def measure(self, name: str, call: Callable[[], Any]) -> Result:
        _release()
        began = time.perf_counter()
        with snugfit.watch() as first:
            outputs = tensors_of(call())
            torch.cuda.synchronize()
        first_seconds = time.perf_counter() - began
        self._reference = self._reference or [each.to("cpu", copy=True) for each in outputs]
        error = max(_relative_error(a, b) for a, b in zip(outputs, self._reference, strict=True))
        del outputs
        times = []
        with snugfit.watch() as later:
            for _ in range(self._runs):
                began = time.perf_counter()
                call()
                torch.cuda.synchronize()
                times.append(time.perf_counter() - began)
        seconds = statistics.median(times)
        self._eager_seconds = self._eager_seconds or seconds
        print(
            f"  {name:36}{seconds * 1e3:8.1f} ms {self._eager_seconds / seconds:5.2f}×"
            f"{later.peak_bytes / MIB:8.0f} MiB"
            f"  first call {first_seconds:5.1f} s {first.peak_bytes / MIB:6.0f} MiB  error {error:.1e}",
            flush=True,
        )
        return Result(seconds, max(first.peak_bytes, later.peak_bytes))

    def fitted(
        self,
        model: Any,
        budget_mib: int,
        args: Sequence[Any],
        kwargs: Any = None,
        then: Callable[[Any], Any] = lambda result: result,
        **options: Any,
    ) -> None:
        """Measures snugfit, then holds its plan against the measurement, and runs it under a hard cap.

        `then` is given each call's result, and may run its backward pass.
        """
        fitted, kwargs = snugfit.fit(model, budget_mib * MIB, **options), kwargs or {}

        def call() -> Any:
            return then(fitted(*args, **kwargs))

        began = time.perf_counter()
        plan = fitted.plan(*args, **kwargs)
        planning = time.perf_counter() - began
        name = f"snugfit, {budget_mib} MiB" + ", compile=True" * options.get("compile", False)
        result = self.measure(name, call)
        _release()
        with snugfit.watch() as usage:
            before = torch.cuda.memory_reserved()
            used = torch.cuda.device_memory_used()
            for _ in range(3):
                call()
            torch.cuda.synchronize()
            growth = torch.cuda.device_memory_used() - used
        capped = _runs_under_cap(call, int(CAP_OVER_BUDGET * budget_mib * MIB))
        print(
            f"    planned in {planning:.1f} s; predicted {plan.seconds / result.seconds:.2f}× the time and "
            f"{plan.peak_bytes / result.peak_bytes:.3f}× the peak; from an empty cache "
            f"the allocator reserves {(usage.reserved_bytes - before) / MIB / budget_mib:.2f}× the budget "
            f"and NVML grows {growth / MIB / budget_mib:.2f}×; under a cap: {capped}",
            flush=True,
        )
        if self.shows_plans:
            print(plan)


def _relative_error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    theirs = theirs.to(ours.device).float()
    return float((ours.float() - theirs).norm() / theirs.norm())


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _runs_under_cap(call: Callable[[], Any], room_bytes: int) -> str:
    """The allocator may reserve no more than the weights, the inputs and `room_bytes`."""
    _release()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_allocated() + room_bytes) / total)
    try:
        for _ in range(3):
            call()
    except torch.OutOfMemoryError:
        return "OUT OF MEMORY"
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return "runs"
