"""The peak of torch's CUDA allocator, with NVML's figure beside it.

The allocator keeps one peak a device. A meter resets it when it starts, after giving the peak so far to
every meter that is open on that device.
"""

import threading
from collections import defaultdict
from functools import partial

import torch

from snugfit.plugin import Reading
from snugfit_monitor._nvml import process_bytes
from snugfit_monitor._sampler import Sampler
from snugfit_monitor._workspace import take_workspaces

_lock = threading.RLock()
_open: defaultdict[torch.device, list["CudaMeter"]] = defaultdict(list)


class CudaMeter:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._baseline_bytes = self._peak_bytes = self._reserved_bytes = self._workspace_bytes = 0
        self._nvml = Sampler(partial(process_bytes, str(torch.cuda.get_device_properties(device).uuid)))

    def start(self) -> None:
        with _lock:
            meters = _open[self._device]
            for meter in meters:
                meter._read_peaks()
            before_bytes = torch.cuda.memory_allocated(self._device)
            take_workspaces(self._device)
            self._baseline_bytes = torch.cuda.memory_allocated(self._device)
            self._workspace_bytes = max(0, self._baseline_bytes - before_bytes)
            for meter in meters:
                meter._baseline_bytes += self._workspace_bytes
                meter._workspace_bytes += self._workspace_bytes
            torch.cuda.reset_peak_memory_stats(self._device)
            meters.append(self)
        self._nvml.start()

    def stop(self) -> Reading:
        nvml_bytes, notes = self._nvml.stop()
        with _lock:
            _open[self._device].remove(self)
            self._read_peaks()
        return Reading(
            peak_bytes=self._peak_bytes,
            workspace_bytes=self._workspace_bytes,
            reserved_bytes=self._reserved_bytes,
            nvml_bytes=nvml_bytes,
            notes=notes,
        )

    def _read_peaks(self) -> None:
        peak_bytes = torch.cuda.max_memory_allocated(self._device) - self._baseline_bytes
        self._peak_bytes = max(self._peak_bytes, peak_bytes)
        self._reserved_bytes = max(self._reserved_bytes, torch.cuda.max_memory_reserved(self._device))
