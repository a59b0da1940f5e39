"""This process's memory on one card, as NVML reports it."""

import functools
import os
from contextlib import suppress

import pynvml

from snugfit_monitor._sampler import UnknownError


def process_bytes(uuid: str) -> int:
    """What NVML charges this process on the card or MIG instance that CUDA calls `uuid`."""
    try:
        entries = [
            entry
            for handle in _handles(uuid)
            for entry in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        ]
    except pynvml.NVMLError as error:
        raise UnknownError(f"NVML cannot be read: {error}.") from error
    ours = [entry.usedGpuMemory for entry in entries if entry.pid == os.getpid()]
    if not ours:
        raise UnknownError(
            "NVML does not list this process. In a container it sees the host's process IDs: "
            "try `--pid=host`."
        )
    if not all(ours):
        raise UnknownError("NVML lists this process, but this driver gives no figure for it.")
    return int(sum(ours))


@functools.cache
def _handles(uuid: str) -> list[object]:
    """Found by UUID, because NVML's indices ignore `CUDA_VISIBLE_DEVICES` and CUDA's ordering."""
    pynvml.nvmlInit()
    for prefix in ("GPU-", "MIG-"):
        with suppress(pynvml.NVMLError_NotFound):
            handle = pynvml.nvmlDeviceGetHandleByUUID(prefix + uuid)
            return mig_instances(handle) or [handle]
    raise UnknownError(f"NVML has no device with CUDA's UUID {uuid}.")


def mig_instances(card: object) -> list[object]:
    """CUDA may give a MIG instance its card's UUID, and only root may list a whole card's processes."""
    instances = []
    with suppress(pynvml.NVMLError):  # Not a card that has MIG.
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(pynvml.NVMLError):  # An empty slot, or another tenant's.
                instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return instances
