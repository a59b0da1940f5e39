"""One fitted model over many sizes and threads, and when memory runs out."""

import gc
import io
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import snugfit
from snugfit._plan.traces import Trace
from snugfit._text import progress as _progress

pytestmark = pytest.mark.usefixtures("inference")


def test_the_cache_is_bounded(wide):
    def alive():
        gc.collect()
        return sum(type(each) is Trace for each in gc.get_objects())

    fitted, x, before = snugfit.fit(lambda x, scale: wide(x) * scale), torch.randn(9, 8), alive()
    for scale in range(120):
        fitted(x, scale / 7)
    assert 0 < alive() - before <= 40


def test_growing_calls_that_fit_are_not_traced_each_time(wide, asked):
    fitted = snugfit.fit(wide, "1GiB")
    for rows in range(20, 200):
        x = torch.randn(rows, 8)
        assert torch.equal(fitted(x), wide(x))
    assert asked.captures <= 3


def test_lengths_in_any_order_are_seldom_traced(wide, asked):
    fitted = snugfit.fit(wide, "1GiB")
    for rows in (torch.randperm(200) + 20).tolist():
        fitted(torch.randn(rows, 8))
    assert asked.captures <= 15


def test_growing_calls_hold_the_budget_once_they_outgrow_it(wide):
    fitted = snugfit.fit(wide, "1MiB")
    for rows in range(20, 420, 19):
        x = torch.randn(rows, 8)
        with snugfit.watch("1MiB"):
            fitted(x)


def test_threads_share_one_fitted_model(wide):
    inputs = [torch.randn(rows, 8) for rows in (1009, 13, 701, 1009) * 6]
    expected, seen = [wide(x) for x in inputs], []
    fitted = torch.no_grad()(snugfit.fit(wide, "1MiB").__call__)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(fitted, inputs)), expected)
        wide.register_forward_hook(lambda module, args, out: seen.append(len(out)))
        assert_close(list(pool.map(fitted, inputs)), expected)
    assert sorted(seen) == sorted(map(len, inputs))


class Scarce(TorchDispatchMode):
    """A device on which no tensor above a size can be had."""

    def __init__(self, most_bytes):
        super().__init__()
        self.most_bytes, self.refusals = most_bytes, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = not (func.is_view or func._schema.is_mutable)
        if is_new and isinstance(result, torch.Tensor) and result.nbytes > self.most_bytes:
            self.refusals += 1
            raise torch.OutOfMemoryError("out of memory")
        return result


def test_out_of_memory_under_auto_plans_tighter_and_remembers(wide):
    fitted, x = snugfit.fit(wide), torch.randn(1009, 8)
    with Scarce(1 << 20) as scarce:
        first, refusals = fitted(x), scarce.refusals
        second = fitted(x)
    assert scarce.refusals == refusals > 0
    assert_close([first, second], [wide(x)] * 2)


def test_the_model_works_again_once_memory_is_back(wide):
    fitted, x = snugfit.fit(wide), torch.randn(1009, 8)
    for _ in range(3):
        with Scarce(1 << 10), pytest.raises(torch.OutOfMemoryError):
            fitted(x)
    assert_close(fitted(x), wide(x))


def test_a_retry_does_not_repeat_a_write(wide):
    x = torch.zeros(1009, 8)
    with Scarce(1 << 20) as scarce:
        got = snugfit.fit(lambda x: wide(x.add_(1)))(x)
    assert scarce.refusals and x.unique().tolist() == [1]
    assert_close(got, wide(x))


def test_out_of_memory_is_raised_where_a_write_is_too_large_to_take_back(wide):
    x = torch.zeros(1009, 2048)
    with Scarce(1 << 20), pytest.raises(torch.OutOfMemoryError):
        snugfit.fit(lambda x: wide(x.add_(1)[:, :8]))(x)
    assert x.unique().tolist() == [1]


@pytest.mark.gpu
def test_a_neighbour_that_takes_memory_after_planning(wide, monkeypatch):
    wide, x = wide.cuda(), torch.randn(1 << 19, 8, device="cuda")
    expected, total = wide(x[:1009]), torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    # The cap is hidden from "auto", as a neighbour's next allocation is.
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device=None: 1.0)
    before = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (900 << 20)) / total)
    try:
        got = snugfit.fit(wide)(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > before
    assert_close(got[:1009], expected)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_planning_shows_progress_on_a_terminal(wide, monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    snugfit.fit(wide, "1MiB").plan(torch.randn(1009, 8))
    assert ("snugfit: planning" in stream.getvalue()) == is_terminal
