"""Time, memory and error of the ways to run one workload on a GPU."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from workloads import Case, Way

import snugfit

MIB = 2**20
CAP_OVER_BUDGET = 1.15
_CALLS, _TRIES = 5, 20
Record = dict[str, Any]


@dataclass
class Prepared:
    """A way that has made its first call, unless it is eager, which needs the card to itself."""

    call: Callable[[], Any]
    record: Record = field(default_factory=dict)


def prepared(case: Case, name: str, way: Way, **known: Any) -> Prepared:
    def call() -> Any:
        return case.then(way(*case.args, **case.kwargs))

    for _ in range(_TRIES * (way is not case.model)):
        # Another process may have the card for a moment.
        with suppress(torch.OutOfMemoryError, torch.AcceleratorError):
            known["first_seconds"], known["first_bytes"] = _watched(call, 1)
            break
        release()
        time.sleep(1)
    release()
    return Prepared(call, {"way": name, **known})


def fitted(case: Case, budget_mib: int, compile: bool) -> Prepared:
    way, began = (
        snugfit.fit(case.model, budget_mib * MIB, outputs=case.outputs, compile=compile, host_budget=0),
        time.perf_counter(),
    )
    plan = way.plan(*case.args, **case.kwargs)
    known = {"planning_seconds": time.perf_counter() - began, "budget_mib": budget_mib, "compile": compile}
    return prepared(
        case, "snugfit", way, **known, planned_seconds=plan.seconds, planned_bytes=plan.peak_bytes
    )


def measured(ways: Sequence[Prepared], reference: Any) -> Iterator[Record]:
    for way in ways:
        pairs = zip(tensors_of(way.call()), reference, strict=True)
        error = max(_relative_error(ours, theirs) for ours, theirs in pairs)
        del pairs
        seconds, peak = _watched(way.call, _CALLS)
        record = way.record | {"seconds": seconds, "peak_bytes": max(peak, way.record.get("first_bytes", 0))}
        if "budget_mib" in record:
            record["runs_capped"] = _runs_under_cap(way.call, CAP_OVER_BUDGET * record["budget_mib"] * MIB)
        release()
        yield record | {"error": error}


def reference_of(case: Case) -> list[torch.Tensor]:
    result = case.exact() if case.exact else case.then(case.model(*case.args, **case.kwargs))
    found = [each.clone() for each in tensors_of(result)]
    del result
    release()
    return found


def floor_seconds(case: Case, dtype: torch.dtype, reference: Sequence[torch.Tensor]) -> float:
    """The model's FLOPs at the rate of a large product, or its inputs, weights and results moved once."""
    estimate = snugfit.estimate(case.model, case.args, case.kwargs)
    matrix, copied = torch.randn(8192, 8192, device="cuda", dtype=dtype), torch.randn(1 << 28, device="cuda")
    earlier, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    product = _watched(lambda: [matrix @ matrix for _ in range(4)], 3)[0] / 4
    torch.backends.cuda.matmul.fp32_precision = earlier
    # It takes three tf32 products to be as accurate as one in float32.
    flops_rate = 2 * 8192**3 / product / (3 if dtype == torch.float32 else 1)
    tensors = [*tensors_of([*case.args, *filter(torch.is_tensor, case.kwargs.values())]), *reference]
    moved = estimate.parameter_bytes + sum(each.nbytes for each in tensors)
    return max(estimate.flops / flops_rate, moved / (2 * copied.nbytes) * _watched(copied.clone, 3)[0])


def tensors_of(result: Any) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    items = result.values() if isinstance(result, dict) else result
    return [each for item in items for each in tensors_of(item)]


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _watched(call: Callable[[], Any], calls: int) -> tuple[float, int]:
    """The median seconds, and the peak."""
    times = []
    with snugfit.watch(device="cuda") as usage:
        for _ in range(calls):
            torch.cuda.synchronize()
            began = time.perf_counter()
            call()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
    return statistics.median(times), usage.peak_bytes


def _relative_error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


def _runs_under_cap(call: Callable[[], Any], room_bytes: float) -> bool:
    """The allocator may reserve no more than it holds between calls, and `room_bytes`."""
    release()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room_bytes) / total)
    try:
        for _ in range(2):
            call()
    except torch.OutOfMemoryError:
        return False
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return True
