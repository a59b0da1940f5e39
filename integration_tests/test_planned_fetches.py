"""A plan fetches its offloaded weights itself, computes on plain tensors, and always lets go of them."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import snugfit
from offload_models import engine_of, net, offloaded, take_steps, tight_budget, tokens
from real_ranks import on_ranks
from snugfit_autochunk._run import fetches
from snugfit_elixir_chunk._runtime.lanes import Lane, Lanes
from snugfit_elixir_chunk._runtime.stores import StoredChunk
from spoiled_blocks import dispatches, send_to_host, spoiled_blocks

AMPLE = 1 << 28


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def planned(plain, batch, blocks=2, budget=AMPLE, make=sgd, compile=False, **options):
    """A copy of `plain` whose calls have a plan, and whose weights are all on the host."""
    fitted = snugfit.fit(copy.deepcopy(plain), budget, fuse=True, compile=compile)
    model, optimizer = offloaded(fitted, make, (batch,), device_budget=AMPLE, **options)
    send_to_host(engine_of(model), blocks)
    return model, optimizer


def assert_same_gradients(model, plain, **tolerances):
    found, expected = (
        {name: x.grad.clone() for name, x in each.named_parameters()} for each in (model, plain)
    )
    assert_close(list(found.values()), list(expected.values()), **tolerances)


def is_free(engine):
    """Nothing is held, and another thread could take the lock."""

    def can_lock():
        return engine.lock.acquire(blocking=False) and not engine.lock.release()

    with ThreadPoolExecutor(1) as other:
        return other.submit(can_lock).result() and not engine.cache.holds


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_neither_pass_dispatches_on_a_weight_and_the_budget_holds(device, compile):
    plain, batch = net("tied", layers=2).to(device), tokens(rows=16, length=32, device=device)
    model, budget = copy.deepcopy(plain).cpu(), 1_000_000
    if device == "cuda":
        budget = tight_budget(model, torch.optim.AdamW(model.parameters()), (batch,), 1.2)
    plain(batch).backward()
    with snugfit.watch(budget, device=device):
        fitted = snugfit.fit(model, compile=compile)
        model, _ = offloaded(fitted, args=(batch,), device_budget=budget)
        with dispatches() as counts, spoiled_blocks():
            model(batch).backward()
    plan = model.plan(batch)
    assert "for start in" in plan.code and "fetch" in plan.code and ("compiled" in plan.code) == compile
    assert model.offload_plan.host_bytes and not counts
    assert_same_gradients(model, plain, atol=1e-5, rtol=1e-4)


@torch.inference_mode()
def test_a_compiled_call_reads_weights_from_the_host(device):
    with torch.inference_mode(False):
        plain = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()).to(device)
        model, _ = planned(plain, x := torch.randn(7, 64, device=device), 2, make=None, compile=True)
    code = model.plan(x).code
    with dispatches() as counts, spoiled_blocks():
        assert_close(model(x), plain(x), atol=1e-5, rtol=1e-4)
    assert "compiled" in code and "aten.tanh" not in code and not counts


@torch.no_grad()
def test_a_loop_keeps_its_weights_if_there_is_room_and_fetches_them_in_turn_if_not():
    plain = nn.Sequential(nn.Linear(32, 512, bias=False), nn.Tanh(), nn.Linear(512, 32, bias=False))
    model, _ = planned(plain, x := torch.randn(211, 32), budget=100_000, make=None)
    uploads = {}
    for blocks in (2, 1):
        send_to_host(engine_of(model), blocks)
        spy = patch.object(StoredChunk, "access_chunk", autospec=True, side_effect=StoredChunk.access_chunk)
        with spoiled_blocks(), spy as accesses:
            assert_close(model(x), plain(x))
        uploads[blocks] = accesses.call_count
    assert uploads[2] == 2 and uploads[1] >= 2 * 3


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight, ctx.x = weight.detach().T, x.detach()
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight * float(gradient.abs().sum() > 0), ctx.x.T @ gradient


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.randn(48, 48) / 7) for _ in range(3))
        self.table, self.recurrent = nn.Embedding(11, 48, max_norm=1.0), nn.GRU(48, 48)

    def forward(self, ids):
        top, bottom = self.a.chunk(2)
        x = Scaled.apply(self.table(ids) @ torch.cat([bottom, top]), self.b)
        x = self.recurrent(x @ self.c.T.reshape(48, 48))[0]
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * self.a.detach()[0])
        return (x @ self.b).square().mean(), self.c[3].detach()


@pytest.mark.parametrize("trains", [True, False])
def test_what_may_keep_or_write_a_weight_is_given_no_block(trains):
    torch.manual_seed(0)
    model, _ = planned(plain := Awkward(), ids := torch.arange(9), blocks=1)
    with torch.set_grad_enabled(trains), spoiled_blocks():
        assert "fetch" in model.plan(ids).code
        found, expected = model(ids), plain(ids)
        if trains:
            (found[0] + expected[0]).backward()
            assert_same_gradients(model, plain)
        assert_close([each.clone() for each in found], list(expected))
    assert_close(model.state_dict(), plain.state_dict())


def test_a_reshape_that_is_a_view_after_all_is_copied():
    weight = torch.randn(3, 5)
    row, copied = weight[:1].T.reshape(-1), weight.T.reshape(-1)
    assert fetches.unshared(copied, weight) is copied
    own, expected = fetches.unshared(row, weight), row.clone()
    weight.zero_()
    assert torch.equal(own, expected)


@contextmanager
def interrupted_transfer(at):
    """Ctrl-C lands where that one waits for its chunk's update."""
    started = []

    def on(self, lane, *fences, original=Lanes.on):
        started.append(lane)
        if len(started) - 1 == at:
            raise KeyboardInterrupt
        return original(self, lane, *fences)

    with patch.object(Lanes, "on", on):
        yield started


def test_errors_interrupts_and_abandoned_steps_leave_nothing_held():
    model, _ = planned(plain := net(layers=1), tokens())
    engine, seen = engine_of(model), []
    for grad_mode in (torch.enable_grad, torch.no_grad):
        with grad_mode(), pytest.raises(IndexError):
            model(tokens() + 1000)
        assert is_free(engine)
    send_to_host(engine, 2)
    with interrupted_transfer(None) as started:
        model(tokens()).backward()
    assert set(started) == {Lane.FETCH, Lane.REDUCE}
    for at in range(len(started)):
        send_to_host(engine, 2)
        with interrupted_transfer(at), pytest.raises(KeyboardInterrupt):
            model(tokens()).backward()
        assert is_free(engine)
        assert_close(model(tokens()), plain(tokens()))  # This step is abandoned.
        assert is_free(engine)
    gc.collect()
    model.zero_grad()
    for weight in model.parameters():
        weight.register_hook(lambda _: seen.append(is_free(engine)))
    (model(tokens()) + plain(tokens())).backward()
    assert seen and all(seen)
    assert_same_gradients(model, plain)


class Stacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256, bias=False) for _ in range(6))

    def forward(self, x, at_once=False):
        if at_once:
            return F.linear(x, torch.cat([each.weight for each in self.layers]))
        return sum(each(x) for each in self.layers)


@pytest.mark.parametrize("fuse", [None, True])
@torch.no_grad()
def test_copies_for_an_operator_that_outgrows_the_cache_are_in_the_budget(fuse):
    plain, x = Stacks(), torch.randn(3, 256)
    expected = plain(x, True)

    def call(budget):
        fitted = snugfit.fit(copy.deepcopy(plain), fuse=fuse)
        with snugfit.watch(budget):
            return offloaded(fitted, None, (x,), device_budget=budget)[0](x, True)

    with pytest.raises(snugfit.BudgetError) as refusal:
        call(tight_budget(copy.deepcopy(plain), None, (x,), 1.1))
    assert_close(call(refusal.value.minimum_bytes), expected)


def test_one_plan_serves_changing_sizes(asked):
    model, _ = planned(plain := net("tied", layers=1), tokens(length=23))
    for length in (23, 19, 17, 21):
        fits = len(asked.fits)
        with dispatches() as counts, spoiled_blocks():
            (model(tokens(length=length)) + plain(tokens(length=length))).backward()
    assert len(asked.fits) == fits and not counts
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_a_lower_precision_trains_as_it_does_with_no_plan(dtype):
    options = {"dtype": dtype, "max_grad_norm": 1.0}
    ours, theirs = planned(net(layers=1), tokens(), **options), offloaded(net(layers=1), sgd, **options)
    with spoiled_blocks():
        assert_close(take_steps(*ours, 4), take_steps(*theirs, 4), atol=2e-2, rtol=0)
    assert ours[1].grad_norm == pytest.approx(theirs[1].grad_norm, rel=2e-2)
    assert_close(ours[0].state_dict(), theirs[0].state_dict(), atol=1e-3, rtol=0)


def _on_one_of_two_ranks():
    rank, plain = torch.distributed.get_rank(), net("tied", layers=2)
    calls = [((tokens(0, rows=16, length=32),), {}), ((tokens(1),), {"skip": (1,)})]
    model, _ = planned(plain, tokens(), blocks=3, budget=700_000)
    model(*calls[rank][0], **calls[rank][1]).backward()
    for args, kwargs in calls:
        (plain(*args, **kwargs) / 2).backward()
    assert_same_gradients(model, plain)
    return engine_of(model).cache.evictions


@pytest.mark.slow
def test_ranks_may_run_different_plans():
    assert all(on_ranks(2, _on_one_of_two_ranks))
