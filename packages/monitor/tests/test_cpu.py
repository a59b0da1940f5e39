import mmap
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import snugfit
from snugfit_monitor import _resident


def watch(**options):
    return snugfit.watch(device="cpu", **options)


def block(size_bytes):
    return torch.empty(size_bytes, dtype=torch.uint8)


def new_pages(size_bytes):
    """Memory straight from the system. `malloc` may hand out pages that an earlier test left resident."""
    pages = mmap.mmap(-1, size_bytes)
    pages[:: mmap.PAGESIZE] = b"x" * (size_bytes // mmap.PAGESIZE)
    return pages


def test_freeing_older_blocks_never_lowers_the_figure():
    unseen = block(5000)
    with watch():
        seen_by_an_earlier_watch = block(5000)
    with watch() as usage:
        kept = block(5000)
        del unseen, seen_by_an_earlier_watch
        block(3000)
    assert usage.peak_bytes == kept.nbytes + 3000


def test_a_stale_size_at_a_reused_address_never_lowers_the_figure():
    with watch():
        blocks = [block(4096) for _ in range(50)]
    blocks.clear()  # Freed unrecorded, so torch still has sizes for these addresses.
    blocks = [block(4096) for _ in range(50)]
    with watch() as usage:
        blocks.clear()
        block(1000)
    assert usage.peak_bytes == 1000


def test_a_watch_prints_nothing_and_leaves_the_environment_alone():
    script = """
import os, torch, snugfit
old, environment = [torch.ones(9) for _ in range(2000)], dict(os.environ)
with snugfit.watch(device="cpu"), snugfit.watch(device="cpu"):
    del old
assert dict(os.environ) == environment
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_running_profiler_is_refused_and_keeps_its_events():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        with pytest.raises(snugfit.SnugfitError, match="profiler is running"), watch():
            pass
        torch.ones(3)
    assert "aten::ones" in [event.name for event in profile.events()]


def test_a_profiler_inside_the_block_gives_an_error_and_not_a_low_figure():
    # Some torch releases refuse the second profiler, and others let it take over.
    with (
        pytest.raises((snugfit.SnugfitError, RuntimeError), match=r"peak is unknown|already enabled"),
        watch(),
    ):
        block(1000)
        with torch.autograd.profiler.profile():
            block(10)
        with watch():
            block(10)
    with watch() as usage:
        block(1000)
    assert usage.peak_bytes == 1000


def test_another_thread_is_not_counted_and_may_not_watch_at_the_same_time():
    def watch_a_block():
        with watch() as usage:
            block(700)
        return usage.peak_bytes

    with ThreadPoolExecutor(1) as pool:
        with watch() as usage:
            pool.submit(block, 5000).result()
            with pytest.raises(snugfit.SnugfitError, match="two threads"):
                pool.submit(watch_a_block).result()
            block(100)
        assert (usage.peak_bytes, pool.submit(watch_a_block).result()) == (100, 700)


def test_nesting_inside_backward_is_refused():
    leaf = torch.ones(3, requires_grad=True)
    leaf.register_hook(lambda _: watch().__enter__())
    with watch(), pytest.raises(snugfit.SnugfitError, match="backward"):
        leaf.sum().backward()


def test_resident_memory_sees_a_passing_allocation_that_torch_does_not():
    with watch() as before:
        pass
    with watch(process_budget="1TiB") as usage, new_pages(2**27):
        time.sleep(0.2)
    assert usage.resident_bytes > before.resident_bytes + 2**26
    assert (usage.peak_bytes, usage.nvml_bytes, usage.reserved_bytes) == (0, None, None)


def test_process_budget_bounds_resident_memory():
    with pytest.raises(snugfit.BudgetError, match="resident memory"), watch(process_budget="1MiB"):
        pass


def test_resident_memory_is_known_on_a_system_with_no_proc(monkeypatch, tmp_path):
    monkeypatch.setattr(_resident, "_STATUS", tmp_path / "missing")
    monkeypatch.setattr(_resident, "sys", SimpleNamespace(platform="darwin"))
    read = _resident.resident_reader()
    before = read()
    with new_pages(2**26):
        assert read() - before == pytest.approx(2**26, rel=0.2)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's figure is read from /proc")
def test_unreadable_resident_memory_is_unknown(monkeypatch, tmp_path):
    monkeypatch.setattr(_resident, "_STATUS", tmp_path / "missing")
    unknown = pytest.raises(snugfit.SnugfitError, match="Cannot check process_budget")
    with unknown, watch(process_budget="1TiB") as usage:
        pass
    assert usage.resident_bytes is None
    assert "unknown" in str(usage)
