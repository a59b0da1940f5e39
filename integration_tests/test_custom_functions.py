"""Loops cross a custom `Function`, and its own gradient formula still holds."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.testing import assert_close

import snugfit
from fitted_checks import check, measured

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")


class Swish(Function):
    """Its gradient is wrong on purpose, so that autograd's own would be noticed."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, gate := x.sigmoid())
        return x * gate

    @staticmethod
    def backward(ctx, grad):
        x, gate = ctx.saved_tensors
        return grad * (gate + 0.5 * x * gate * (1 - gate))


class InItsBuffer(Function):
    """As fused losses do, the backward turns what was saved into the gradient."""

    @staticmethod
    def forward(ctx, x):
        ctx.shares = torch.exp(x, out=torch.empty_like(x))
        ctx.shares /= ctx.shares.sum(-1, keepdim=True)
        return ctx.shares * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.shares.sub_(0.25).mul_(grad)


class Optional(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(scale := x.abs())
        return x.tanh(), x.sin(), scale, "label"

    @staticmethod
    def backward(ctx, first, second, scale, label):
        assert scale is None and label is None
        return 3 * second if first is None else first if second is None else first * 5 + second


class Zeros(Function):
    @staticmethod
    def forward(x):
        return x.tanh(), x.cos()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0])

    @staticmethod
    def backward(ctx, first, second):
        return (first + 1e-3) * ctx.saved_tensors[0] + second


class Broadcast(Function):
    """It leaves the bias's gradient for autograd to sum and to cast."""

    @staticmethod
    def forward(ctx, x, bias):
        ctx.save_for_backward(bias)
        return x + bias

    @staticmethod
    def backward(ctx, grad):
        return grad, (grad * 2).float().double() if ctx.saved_tensors[0].requires_grad else None


class Recomputed(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.softmax(-1) * 9

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(x.softmax(-1) * 7, x, grad)


class Twice(Function):
    @staticmethod
    def forward(ctx, x):
        return (x.tanh(),) * 2

    @staticmethod
    def backward(ctx, first, second):
        return 3 * first + 5 * second


class InAnObject(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = [SimpleNamespace(x=x, slope=x.cos()), x.sin()]
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.kept[0].slope + ctx.kept[0].x.tanh() * ctx.kept[1])


class InAClosure(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = lambda: x.cos() * 2
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope()


class Wide(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.down, self.middle = nn.Linear(4, 384), nn.Linear(384, 4), middle
        self.bias = nn.Parameter(torch.randn(384))

    def forward(self, x):
        return self.down(self.middle(self, self.up(x))).square().mean()


MIDDLES = {
    "saves an intermediate": lambda net, x: Swish.apply(x),
    "writes into what it saved": lambda net, x: InItsBuffer.apply(x),
    "first result": lambda net, x: Optional.apply(x)[0],
    "second result": lambda net, x: torch.mul(*Optional.apply(x)[1:3]),
    "both results": lambda net, x: torch.mul(*Optional.apply(x)[:2]),
    "zeros for an unused result": lambda net, x: Zeros.apply(x)[1],
    "a broadcast gradient": lambda net, x: Broadcast.apply(x, net.bias).tanh(),
    "autograd in its backward": lambda net, x: Recomputed.apply(x),
    "a tensor returned twice": lambda net, x: torch.add(*Twice.apply(x)),
    "saves in an object": lambda net, x: InAnObject.apply(x),
    "one inside another": lambda net, x: Swish.apply(Recomputed.apply(x)),
}


def rows(count=4001, device="cpu"):
    return torch.randn(count, 4, dtype=torch.float64, device=device)


@pytest.mark.parametrize("name", MIDDLES)
def test_a_loop_crosses_it(name, device):
    net = Wide(MIDDLES[name]).double().to(device)
    check(net, [rows(40_001 if device == "cuda" else 4001, device)], net.parameters(), share=0.15)


def test_a_function_that_saves_in_a_closure_runs_its_own_code():
    net = Wide(lambda net, x: InAClosure.apply(x)).double()
    with pytest.warns(UserWarning, match="unverified: the workspace of the autograd Function InAClosure"):
        check(lambda x: sum(net(x + at) for at in range(12)), [rows(501)], [net.up.weight], share=0.6)


def test_one_plan_serves_other_sizes(asked):
    net = Wide(MIDDLES["saves an intermediate"]).double()
    fitted, weights = snugfit.fit(net, "4MiB"), [net.up.weight]
    for count in (2001, 1900, 1777, 2024):
        found, peak = measured(fitted, [x := rows(count)], weights)
        assert_close(found, measured(net, [x], weights)[0])
        assert peak <= 4 << 20
    assert len(asked.fits) == 2


def scaling(state):
    class Scaled(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.state = state
            return x.tanh()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.state["scale"] * Scaled.more * len(os.environ.get("SNUGFIT_TEST_SCALE", "x"))

    Scaled.more = 1
    return Scaled


def lengthen(variable):
    os.environ[variable] += "x"


CHANGES = {
    "a number": (lambda: 2.0, lambda state, cls: state.update(scale=state["scale"] + 1)),
    "a class attribute": (lambda: 2.0, lambda state, cls: setattr(cls, "more", cls.more + 1)),
    "another tensor": (lambda: torch.tensor(2.0), lambda state, cls: state.update(scale=state["scale"] + 1)),
    "the environment": (lambda: 2.0, lambda state, cls: lengthen("SNUGFIT_TEST_SCALE")),
    "a write": (lambda: torch.tensor(2.0), lambda state, cls: state["scale"].add_(1)),
}


@pytest.mark.parametrize("between_passes", [False, True], ids=["between steps", "between the passes"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x in ("a number", "a class attribute"))) for x in CHANGES],
)
def test_a_backward_reads_state_as_it_is_when_it_runs(name, between_passes, asked, monkeypatch):
    monkeypatch.setenv("SNUGFIT_TEST_SCALE", "x")
    first, change = CHANGES[name]
    cls = scaling(state := {"scale": first()})
    net = Wide(lambda net, x: cls.apply(x)).double()
    x, weights = rows(1001), [net.up.weight]

    def steps(x):
        return sum(net(x + at) for at in range(6))

    fitted = snugfit.fit(steps, int(measured(steps, [x], weights)[1] * 0.8))
    for _ in range(7):
        if not between_passes:
            change(state, cls)
        ours, theirs = fitted(x), steps(x)
        if between_passes:
            change(state, cls)
        assert_close(torch.autograd.grad(ours, weights), torch.autograd.grad(theirs, weights))
    if name == "the environment":  # Only the backward reads it.
        assert asked.captures <= 4, "it is traced again at every step"


def test_a_result_that_is_marked_as_constant_has_no_gradient():
    net = Wide(MIDDLES["first result"]).double()

    def both(x):
        first, _, scale, _ = Optional.apply(net.up(x))
        return first.mean(), scale.mean()

    check(both, [rows()], [net.up.weight])


@pytest.mark.gpu
def test_a_backward_that_sums_half_products_in_float32():
    class Widening(Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            total = grad.new_zeros((64, 64), dtype=torch.float32)
            return None, torch.addmm(total, ctx.saved_tensors[0].T, grad, out_dtype=torch.float32, out=total)

    x, weight = (torch.randn(rows, 64, device="cuda", dtype=torch.bfloat16) for rows in (1009, 64))
    loss, weight = (lambda x: Widening.apply(x, weight).float().mean()), weight.requires_grad_()
    fitted = snugfit.fit(loss, "1GiB", fuse=True)
    assert fitted.plan(x).verified
    assert_close(*(torch.autograd.grad(call(x), weight) for call in (fitted, loss)))
