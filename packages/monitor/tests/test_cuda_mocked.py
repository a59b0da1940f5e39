"""The CUDA meter's bookkeeping and its NVML paths, on a mock allocator and a mock driver."""

import os
import threading
from types import SimpleNamespace

import pynvml
import pytest
import torch

import snugfit
from snugfit_monitor import _cuda, _nvml

MIB = 2**20


class Allocator:
    def __init__(self):
        self.live = self.peak = 100 * MIB
        self.workspace_due = 0

    def change(self, *sizes_mib):
        for mib in sizes_mib:
            self.live += mib * MIB
            self.peak = max(self.peak, self.live)

    def reset(self, device):
        self.peak = self.live

    def take_workspaces(self, device):
        self.change(self.workspace_due, 1, -1)
        self.workspace_due = 0


def process(mib, pid=None):
    return SimpleNamespace(pid=pid or os.getpid(), usedGpuMemory=mib and mib * MIB)


def raiser(code):
    def call(*args):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture(autouse=True)
def allocator(monkeypatch):
    allocator = Allocator()
    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": lambda device: SimpleNamespace(uuid="ours"),
        "memory_allocated": lambda device: allocator.live,
        "max_memory_allocated": lambda device: allocator.peak,
        "max_memory_reserved": lambda device: allocator.peak + 2 * MIB,
        "reset_peak_memory_stats": allocator.reset,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(_cuda, "take_workspaces", allocator.take_workspaces)
    return allocator


@pytest.fixture(autouse=True)
def cards(monkeypatch):
    """The processes on each card, by UUID, which is also the card's handle."""
    cards = {"GPU-first": [process(999)], "GPU-ours": [process(7, pid=os.getpid() + 1), process(600)]}

    def by_uuid(uuid):
        if uuid not in cards:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", by_uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxMigDeviceCount", raiser(pynvml.NVML_ERROR_NOT_SUPPORTED))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", cards.__getitem__)
    _nvml._handles.cache_clear()
    yield cards
    _nvml._handles.cache_clear()


def measured(**options):
    with snugfit.watch(**options) as usage:
        pass
    return usage


def assert_unknown(cause):
    usage = measured(budget="1MiB")
    assert usage.nvml_bytes is None
    assert "unknown" in str(usage)
    with pytest.raises(snugfit.SnugfitError, match=f"Cannot check process_budget.*{cause}") as caught:
        measured(process_budget="1TiB")
    assert not isinstance(caught.value, snugfit.BudgetError)


def test_an_inner_watch_does_not_erase_the_outer_peak(allocator):
    with snugfit.watch() as outer:
        allocator.change(50, -40)
        with snugfit.watch() as inner:
            allocator.change(5, -5)
    assert (outer.peak_bytes, inner.peak_bytes) == (50 * MIB, 5 * MIB)
    assert (outer.reserved_bytes, inner.reserved_bytes) == (152 * MIB, 117 * MIB)


def test_workspace_is_apart_from_every_open_watchs_peak(allocator):
    allocator.workspace_due = 32
    with snugfit.watch("8MiB") as outer:
        allocator.change(3)
        allocator.workspace_due = 16
        with snugfit.watch("5MiB") as inner:
            allocator.change(5)
    assert (outer.peak_bytes, outer.workspace_bytes) == (8 * MIB, 48 * MIB)
    assert (inner.peak_bytes, inner.workspace_bytes) == (5 * MIB, 16 * MIB)
    assert "workspace" in str(outer)


def test_the_card_is_found_by_uuid_and_the_process_by_id():
    assert measured(process_budget="600MiB").nvml_bytes == 600 * MIB
    with pytest.raises(snugfit.BudgetError, match=r"NVML figure on cuda:0 reached 600 MiB"):
        measured(process_budget="599MiB")


def test_a_spike_between_start_and_end_is_sampled(monkeypatch):
    spiked = threading.Event()

    def processes(handle):
        if threading.current_thread().name != "snugfit-monitor":
            return [process(600)]
        spiked.set()
        return [process(900)]

    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", processes)
    with snugfit.watch() as usage:
        assert spiked.wait(10)
    assert usage.nvml_bytes == 900 * MIB


def test_a_mig_instance_is_found_by_its_own_uuid(cards):
    del cards["GPU-ours"]
    cards["MIG-ours"] = [process(300)]
    assert measured().nvml_bytes == 300 * MIB


def test_a_mig_instance_is_found_by_its_cards_uuid(cards, monkeypatch):
    def instance(card, index):
        if index == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return f"MIG-{index}"

    cards.update({"MIG-1": [process(7, pid=os.getpid() + 1)], "MIG-2": [process(300)]})
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxMigDeviceCount", lambda card: 3)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigDeviceHandleByIndex", instance)
    assert measured().nvml_bytes == 300 * MIB


@pytest.mark.parametrize(
    ("function", "code", "cause"),
    [
        ("nvmlInit", pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "Library Not Found"),
        ("nvmlInit", pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "Driver Not Loaded"),
        ("nvmlDeviceGetHandleByUUID", pynvml.NVML_ERROR_NOT_FOUND, "no device with CUDA's UUID ours"),
        ("nvmlDeviceGetComputeRunningProcesses", pynvml.NVML_ERROR_NO_PERMISSION, "Permissions"),
    ],
)
def test_an_nvml_failure_is_unknown(monkeypatch, function, code, cause):
    monkeypatch.setattr(pynvml, function, raiser(code))
    assert_unknown(cause)


def test_foreign_process_ids_are_unknown(cards):
    cards["GPU-ours"] = [process(600, pid=os.getpid() + 1)]
    assert_unknown("container")


@pytest.mark.parametrize("figure", [None, 0])
def test_a_driver_that_gives_no_figure_is_unknown(cards, figure):
    cards["GPU-ours"] = [process(figure)]
    assert_unknown("no figure")


def test_a_driver_that_stops_answering_is_unknown(cards):
    with snugfit.watch() as usage:
        cards["GPU-ours"] = []
    assert usage.nvml_bytes is None
