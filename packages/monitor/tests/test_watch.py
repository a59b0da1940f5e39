"""What `snugfit.watch` promises on every device."""

import doctest
import gc
import threading

import pytest
import torch

import snugfit
from snugfit import _watch

KIB = 1024  # Sizes here are multiples of the CUDA allocator's 512 bytes, and under its 1 MiB small pool.


@pytest.fixture(autouse=True)
def no_garbage():
    """On CUDA, another test's tensor that is collected inside a watch would lower its peak."""
    gc.collect()


def block(kib, device):
    return torch.empty(kib * KIB, dtype=torch.uint8, device=device)


def test_the_peak_is_exact_and_leaves_out_what_existed(device):
    existing = block(500, device)
    with snugfit.watch(device=device) as usage:
        first, second = block(100, device), block(200, device)
        del first, second
        block(250, device)
        existing.view(2, -1).zero_()
    assert usage.peak_bytes == 300 * KIB


def test_a_block_that_allocates_nothing_has_no_peak(device):
    with snugfit.watch(1, device=device) as usage:
        pass
    assert usage.peak_bytes == 0


def test_a_kernels_temporary_counts(device):
    flags = torch.ones(64 * KIB, dtype=torch.bool, device=device)
    with snugfit.watch(device=device) as usage:
        flags.sum()  # Copies its input to int64 first.
    assert usage.peak_bytes >= 8 * flags.numel()


def test_gradients_count(device):
    weight = torch.ones(64 * KIB, device=device, requires_grad=True)
    loss = (weight * 2).sum()
    with snugfit.watch(device=device) as usage:
        loss.backward()
    assert weight.nbytes <= usage.peak_bytes <= 2 * weight.nbytes + 2 * KIB


def test_nested_watches_each_get_their_own_peak(device):
    with snugfit.watch(device=device) as outer:
        block(900, device)
        kept = block(100, device)
        with snugfit.watch(device=device) as middle:
            block(300, device)
            with snugfit.watch(device=device) as inner:
                block(50, device)
        assert (middle.peak_bytes, inner.peak_bytes) == (300 * KIB, 50 * KIB)
        del kept
    assert outer.peak_bytes == 900 * KIB


def test_an_outer_watch_sees_what_happens_in_and_after_an_inner_one(device):
    with snugfit.watch(device=device) as outer:
        kept = [block(100, device)]
        with torch.profiler.record_function("a range"), snugfit.watch(device=device):
            kept.append(block(200, device))
        del kept[0]
        block(400, device)
    assert outer.peak_bytes == 600 * KIB


def test_the_budget_holds_to_the_byte(device):
    with snugfit.watch("64KiB", device=device):
        block(64, device)
    over = pytest.raises(snugfit.BudgetError, match=r"allocated 256 KiB .* 1 B over its budget")
    with over as caught, snugfit.watch(256 * KIB - 1, device=device) as usage:
        block(256, device)
    assert (usage.peak_bytes, caught.value.minimum_bytes) == (256 * KIB, None)


def test_a_forgotten_unit_is_pointed_out(device):
    with pytest.raises(snugfit.BudgetError, match="did you mean '3GiB'"), snugfit.watch(3, device=device):
        block(1, device)


def test_the_blocks_own_error_wins_and_nothing_is_left_running(device):
    with pytest.raises(KeyError), snugfit.watch(1, device=device) as usage:
        block(8, device)
        raise KeyError
    assert usage.peak_bytes == 8 * KIB
    assert not torch.autograd._profiler_enabled()
    assert "snugfit-monitor" not in [thread.name for thread in threading.enumerate()]


def test_figures_are_refused_until_the_block_ends_and_a_watch_can_run_again(device):
    usage = snugfit.watch(device=device)
    for kib in (8, 4):
        with usage:
            block(kib, device)
            with pytest.raises(snugfit.SnugfitError, match="no figures yet"):
                _ = usage.peak_bytes
            with pytest.raises(snugfit.SnugfitError, match="already running"), usage:
                pass
        assert usage.peak_bytes == kib * KIB


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": -1}, "budget must be positive"),
        ({"process_budget": "lots"}, "Cannot read process_budget"),
        ({"device": "gpu"}, "Cannot read device 'gpu'"),
        ({"device": "cuda:99"}, "Cannot watch cuda:99"),
        ({"device": "meta"}, "meta.*does not support it"),
    ],
)
def test_bad_options_are_refused_before_the_block(options, cause):
    with pytest.raises(snugfit.SnugfitError, match=cause), snugfit.watch(**options):
        pytest.fail("the block ran")


def test_the_default_device_is_the_gpu_if_there_is_one():
    assert snugfit.watch().device.type == ("cuda" if torch.cuda.is_available() else "cpu")


def test_docstring_examples():
    failed, attempted = doctest.testmod(_watch)
    assert attempted and not failed


def test_the_peak_is_exact_every_time(device):
    """Starting a watch on CUDA runs a backward pass, whose thread must leave nothing to free later."""
    peaks = set()
    for _ in range(300):
        with snugfit.watch(device=device) as usage:
            block(8, device)
        peaks.add(usage.peak_bytes)
    assert peaks == {8 * KIB}
