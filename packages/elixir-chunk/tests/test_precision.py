"""bfloat16 and float16 over float32 masters."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import snugfit
from offload_models import net, offloaded, take_steps, tokens
from snugfit import SnugfitError

# The workspace of a narrow product on the CPU takes most of it.
ROOM = {"device_budget": "1.4MB"}


def adamw(weights):
    return torch.optim.AdamW(weights, 1e-3, eps=1e-5)


def sgd(weights):
    return torch.optim.SGD(weights, 1.0)


def test_bfloat16_is_a_rounded_copy_of_masters_that_adamw_updates(device):
    model, optimizer = offloaded(net(), adamw, device=device, dtype=torch.bfloat16, **ROOM)
    masters = net().to(device)
    reference = adamw(masters.parameters())
    assert model.offload_plan.host_bytes and model.head.weight.dtype is torch.bfloat16
    for step in range(5):
        rounded = copy.deepcopy(masters).bfloat16()
        rounded.load_state_dict(model.state_dict())
        rounded.zero_grad()
        for each in (model, rounded):
            each(tokens(step, device=device)).backward()
        for master, ours, theirs in zip(*(m.parameters() for m in (masters, model, rounded)), strict=True):
            assert torch.equal(ours, theirs)
            master.grad = ours.grad.float()
            assert (master.grad - theirs.grad).norm() <= 0.03 * theirs.grad.norm()
        optimizer.step(), reference.step(), optimizer.zero_grad()
    assert_close(model.state_dict(), masters.state_dict(), atol=1e-7, rtol=1e-6, check_device=False)


def test_a_write_keeps_the_precision_of_what_it_does_not_change():
    (model, _), other = offloaded(net(), dtype=torch.bfloat16, **ROOM), net(seed=1)
    model.load_state_dict(other.state_dict())
    for each in (model, other):
        each.embed.weight.data[3].zero_()
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


class Mixed(nn.Module):
    def __init__(self, table_is_added):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)
        self.register_buffer("table", torch.linspace(0, 1, 16))
        self.table_is_added = table_is_added

    def forward(self, x):
        x = self.norm(self.first(x))
        return self.last(x + (self.table if self.table_is_added else self.table.cos().to(x.dtype)))


@pytest.mark.parametrize("table_is_added", [False, True])
def test_inputs_are_cast_and_buffers_only_if_they_must_be(table_is_added):
    plain, x = Mixed(table_is_added), torch.randn(9, 8)
    model, _ = offloaded(copy.deepcopy(plain), args=(x,), dtype=torch.bfloat16, **ROOM)
    assert model.table.dtype is (torch.bfloat16 if table_is_added else torch.float32)
    assert_close(model(x).float(), plain(x), atol=0.05, rtol=0)
    assert_close(model.norm.running_mean, plain.norm.running_mean, atol=1e-2, rtol=0)


class WithAuxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        hidden = self.first(x)
        self.auxiliary = hidden.float().square().mean()
        return self.last(hidden)


@pytest.mark.parametrize("backward", [torch.Tensor.backward, torch.autograd.backward])
def test_float16_gradients_that_would_underflow_arrive_by_every_path(backward):
    torch.manual_seed(1)
    data, found = torch.randn(9, 8), []
    for is_offloaded in (True, False):
        model, x, outer = WithAuxiliary(), data.clone().requires_grad_(), torch.ones((), requires_grad=True)
        before, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 1e7)
        if is_offloaded:
            model, optimizer = snugfit.offload(model, optimizer, x, dtype=torch.float16)
        loss = model(x).float().square().mean() * outer + model.auxiliary + model.last.bias.float().sum()
        backward(loss * 1e-7)
        optimizer.step()
        found.append([x.grad * 1e7, outer.grad * 1e7, *(model.state_dict()[k] - before[k] for k in before)])
    assert_close(*found, atol=3e-3, rtol=1e-2)


def test_an_overflow_skips_the_step_and_halves_the_scale():
    (model, optimizer), plain = offloaded(net(), sgd, dtype=torch.float16, max_grad_norm=1.0, **ROOM), net()
    scale = optimizer.loss_scale
    (model(tokens()) * 1e4).backward()
    optimizer.step()
    assert optimizer.loss_scale == scale / 2
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    with pytest.raises(SnugfitError, match="max_grad_norm"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    model.zero_grad()
    while take_steps(model, optimizer, 1) and not optimizer.grad_norm < float("inf"):
        pass
    plain(tokens()).backward()
    assert optimizer.grad_norm == pytest.approx(
        nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item(), 1e-2
    )
    sgd(plain.parameters()).step()
    assert_close(model.state_dict(), plain.state_dict(), atol=1e-3, rtol=0)


def test_the_scale_grows_again(monkeypatch):
    monkeypatch.setattr("snugfit_elixir_chunk._runtime.scaling._STEPS_TO_GROW", 2)
    monkeypatch.setattr("snugfit_elixir_chunk._runtime.scaling._FIRST_SCALE", 4.0)
    (model, optimizer), plain = offloaded(net(), adamw, dtype=torch.float16, **ROOM), net()
    expected = take_steps(plain, adamw(plain.parameters()), 5)
    assert take_steps(model, optimizer, 5) == pytest.approx(expected, abs=1e-2)
    assert optimizer.loss_scale == 16


def test_torchs_own_autocast_and_scaler_work():
    found = []
    for wrap in (partial(offloaded, **ROOM), lambda model, make: (model, make(model.parameters()))):
        model, optimizer = wrap(net(), lambda weights: torch.optim.SGD(weights, 0.1, fused=True))
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
        for step in range(5):
            with torch.autocast("cpu", torch.float16):
                loss = model(tokens(step))
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        found.append((model.state_dict(), scaler.get_scale()))
    assert 2**14 < found[0][1] < 2**19
    assert_close(*found, atol=1e-3, rtol=0)


def test_a_decay_too_small_for_bfloat16_reaches_the_master():
    (model, _), plain = offloaded(net(), dtype=torch.bfloat16, **ROOM), net()
    for each in (model, plain):
        for _ in range(5):
            each.head.weight.data[2:].mul_(0.999)
            torch._foreach_lerp_([each.embed.weight.data], [torch.ones(101, 48).to(each.head.weight)], 1e-4)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


class Conditioned(nn.Linear):
    def forward(self, x, time):
        return super().forward(x).float() * time.float().sin()[:, None]


def test_an_input_that_the_model_widens_is_not_rounded():
    plain, x, time = Conditioned(8, 4), torch.randn(2, 8), torch.tensor([997.0, 999.0])
    model, _ = offloaded(copy.deepcopy(plain), args=(x, time), dtype=torch.bfloat16, **ROOM)
    assert_close([model(x, time), model(x, time=time)], [plain(x, time)] * 2, atol=0.03, rtol=0)


def test_a_float16_loss_is_an_ordinary_tensor_and_refuses_foreign_weights():
    model, optimizer = offloaded(WithAuxiliary(), sgd, torch.ones(8), dtype=torch.float16, **ROOM)
    loss, head, file = model(torch.ones(8)).float().sum(), nn.Linear(4, 1), io.BytesIO()
    torch.save(loss, file)
    assert f"{loss:.2f}" == f"{torch.load(io.BytesIO(file.getvalue())).item():.2f}"
    for outer in (head, partial(checkpoint, head, use_reentrant=True)):
        with pytest.raises(SnugfitError, match="outside the offloaded model"):
            (outer(result := model(torch.ones(8)).float()) + result.sum()).backward()
    before = model.state_dict()["last.bias"]
    (model.last.bias.float().sum() / 8).backward()  # This is not scaled.
    optimizer.step()
    assert_close(model.state_dict()["last.bias"], before - 1 / 8)
