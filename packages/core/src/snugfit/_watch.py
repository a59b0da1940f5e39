"""`snugfit.watch`: measures a block's memory and holds it against a budget."""

from __future__ import annotations

from types import TracebackType
from typing import TYPE_CHECKING

from snugfit._errors import BudgetError, SnugfitError
from snugfit._meter import RUNNING, Meter, Reading, WindowedMeter
from snugfit._registry import ask
from snugfit._text.sizes import forgotten_unit_hint, format_size, parse_size

if TYPE_CHECKING:
    import torch


def watch(
    budget: float | str | None = None,
    *,
    process_budget: float | str | None = None,
    device: torch.device | str | int | None = None,
) -> Usage:
    """Measures the memory of a `with` block, and raises `BudgetError` at its end if it went over.

    Args:
        budget: Bounds `peak_bytes`, the most that the block allocates on the device beyond what existed
            before it. None only measures.
        process_budget: Bounds the whole process: NVML's figure on CUDA, resident memory on CPU.
            If that cannot be read, the end of the block raises `SnugfitError`.
        device: The device to watch. None is the current CUDA device if there is one, else the CPU.

    >>> import torch
    >>> with watch("1MiB", device="cpu") as usage:
    ...     _ = torch.ones(1000)
    >>> usage.peak_bytes
    4000
    """
    return Usage(budget, process_budget, _resolve(device))


class Usage:
    """One watch. Its figures can be read once the block has ended; None means unknown."""

    def __init__(
        self, budget: float | str | None, process_budget: float | str | None, device: torch.device
    ) -> None:
        self.device = device
        self._budget, self._process_budget = budget, process_budget
        self._budget_bytes = None if budget is None else parse_size(budget)
        self._process_budget_bytes = (
            None if process_budget is None else parse_size(process_budget, what="process_budget")
        )
        self._meter: Meter | None = None
        self._reading: Reading | None = None

    @property
    def peak_bytes(self) -> int:
        """The peak of live bytes that the block allocated, without `workspace_bytes`."""
        return self._finished().peak_bytes

    @property
    def workspace_bytes(self) -> int:
        """One-time library workspace (cuBLAS) that the block caused. `budget` does not count it."""
        return self._finished().workspace_bytes

    @property
    def reserved_bytes(self) -> int | None:
        """The peak of what the CUDA caching allocator held, for the whole process."""
        return self._finished().reserved_bytes

    @property
    def nvml_bytes(self) -> int | None:
        """The highest sample of NVML's figure for this process, CUDA context included."""
        return self._finished().nvml_bytes

    @property
    def resident_bytes(self) -> int | None:
        """The highest sample of this process's resident memory, when watching the CPU."""
        return self._finished().resident_bytes

    def __enter__(self) -> Usage:
        if self._meter is not None:
            raise SnugfitError("This watch is already running. Call snugfit.watch() again to nest another.")
        meter: Meter = ask("snugfit_meter", device=self.device)
        meter.start()
        self._meter, self._reading = meter, None
        if isinstance(meter, WindowedMeter):
            RUNNING[meter] = self.device
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        meter, self._meter = self._meter, None
        if meter is None:
            raise SnugfitError("This watch was never started. Use it as `with snugfit.watch() as usage:`.")
        if isinstance(meter, WindowedMeter):
            RUNNING.pop(meter, None)
        try:
            self._reading = meter.stop()
        except SnugfitError:
            if error is None:  # The block's own exception matters more than anything that we have to say.
                raise
        if error is None:
            self._check_budget()
            self._check_process_budget()

    def __repr__(self) -> str:
        if self._reading is None:
            return f"Memory on {self.device}: not measured"
        rows: dict[str, int | None] = {"allocated peak, this block": self.peak_bytes}
        if self.workspace_bytes:
            rows["one-time library workspace"] = self.workspace_bytes
        if self.device.type == "cpu":
            rows["resident, whole process (sampled)"] = self.resident_bytes
        else:
            rows["reserved peak, whole process"] = self.reserved_bytes
            rows["NVML, whole process (sampled)"] = self.nvml_bytes
        lines = [f"{label:<35}{'unknown' if n is None else format_size(n):>10}" for label, n in rows.items()]
        return "\n  ".join([f"Memory on {self.device}", *lines, *self._reading.notes])

    def _finished(self) -> Reading:
        if self._reading is None:
            raise SnugfitError("This watch has no figures yet. Read them after its `with` block has ended.")
        return self._reading

    def _check_budget(self) -> None:
        if self._budget_bytes is not None and self.peak_bytes > self._budget_bytes:
            raise BudgetError(
                f"The block allocated {format_size(self.peak_bytes)} on {self.device} at its peak, "
                f"{format_size(self.peak_bytes - self._budget_bytes)} over its budget of "
                f"{format_size(self._budget_bytes)}.{forgotten_unit_hint(self._budget)}"
            )

    def _check_process_budget(self) -> None:
        if self._process_budget_bytes is None:
            return
        on_cpu = self.device.type == "cpu"
        source, used = (
            ("resident memory", self.resident_bytes) if on_cpu else ("NVML figure", self.nvml_bytes)
        )
        if used is None:
            unknown = f"Cannot check process_budget: this process's {source} on {self.device} is unknown."
            advice = "`budget` bounds the allocator's bytes and does not need it."
            raise SnugfitError(" ".join([unknown, *self._finished().notes, advice]))
        if used > self._process_budget_bytes:
            raise BudgetError(
                f"This process's {source} on {self.device} reached {format_size(used)}, "
                f"{format_size(used - self._process_budget_bytes)} over its process_budget of "
                f"{format_size(self._process_budget_bytes)}.{forgotten_unit_hint(self._process_budget)}"
            )


def _resolve(device: torch.device | str | int | None) -> torch.device:
    import torch

    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise SnugfitError(f"Cannot read device {device!r}. Try 'cpu', 'cuda' or 'cuda:1'.") from error
    if resolved.type != "cuda":
        return resolved
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (resolved.index or 0) >= count:
        raise SnugfitError(f"Cannot watch {resolved}: torch finds {count} CUDA devices. Try device='cpu'.")
    return torch.device("cuda", torch.cuda.current_device()) if resolved.index is None else resolved
