"""Derivatives that a call takes are part of its graph, and a fitted result can be differentiated twice."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function, grad
from torch.autograd.functional import vhp
from torch.func import functional_call, jacrev, vjp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import snugfit
from fitted_checks import check, measured

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")


class Cube(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, result := x**3)
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, result = ctx.saved_tensors
        return gradient * (2 * x * x + result.tanh())


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def in_place(x):
    x = x.tanh() * 2
    x[:, :7].mul_(3)
    return x.relu_().sin()


ACTIVATIONS = {
    "SiLU": nn.SiLU,
    "tanh, which saves its result": nn.Tanh,
    "GELU": nn.GELU,
    "softplus": nn.Softplus,
    "layer norm": lambda: nn.Sequential(nn.LayerNorm(128), nn.Tanh()),
    "softmax": lambda: nn.Softmax(-1),
    "a detached factor": lambda: Lambda(lambda x: x.sin() * x.detach().cos() * x.data.tanh()),
    "writes": lambda: Lambda(in_place),
    "a custom Function": lambda: Lambda(Cube.apply),
}


def mlp(activation=nn.Tanh, device="cpu"):
    layers = nn.Linear(3, 128), activation(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 1)
    return nn.Sequential(*layers).double().to(device)


def points(device="cpu", count=3001):
    return torch.randn(count * (20 if device == "cuda" else 1), 3, dtype=torch.float64, device=device)


def derivative(net, x, order=1, trains=True):
    x = x.detach().requires_grad_()
    found = net(x)
    for at in reversed(range(order)):
        (found,) = grad(found.sum(), x, create_graph=trains or at > 0)
    return found


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_training_on_a_gradient(name, device):
    net = mlp(ACTIVATIONS[name], device)
    check(lambda x: derivative(net, x).square().mean(), [points(device)], net.parameters())


@pytest.mark.parametrize("order", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_training_on_a_higher_derivative(order):
    net = mlp()
    check(lambda x: derivative(net, x, order).square().mean(), [points()], net.parameters())


@pytest.mark.parametrize("order", [1, 2])
def test_a_derivative_in_inference(order, device):
    net = mlp(device=device)
    check(torch.enable_grad()(lambda x: derivative(net, x, order, trains=False)), [points(device)])


def per_sample(net, x):
    weights = dict(net.named_parameters())
    each = vmap(torch.func.grad(lambda w, row: functional_call(net, w, (row,)).square().sum()), (None, 0))
    return sum(part.flatten(1).square().sum(1) for part in each(weights, x[:203]).values())


def pulled_back(net, x):
    result, pull = vjp(net, x)
    return pull(result.cos())[0]


TRANSFORMS = {
    "grad": lambda net, x: torch.func.grad(lambda y: net(y).sum())(x),
    "vjp": pulled_back,
    "jacrev in vmap": lambda net, x: vmap(jacrev(net))(x),
    "jacrev of jacrev": lambda net, x: vmap(jacrev(jacrev(net)))(x[:1001]),
    "gradients of each sample": per_sample,
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "jacrev of jacrev")) for x in TRANSFORMS]
)
def test_torch_func(name, trains):
    net = mlp()
    check(lambda x: TRANSFORMS[name](net, x), [points()], net.parameters() if trains else (), share=0.3)


@pytest.mark.slow
def test_a_gradient_penalty_through_convolutions_and_batch_norm(device):
    def critic():
        torch.manual_seed(0)
        block = lambda a: (nn.Conv2d(a, 16, 3, padding=1), nn.BatchNorm2d(16), nn.LeakyReLU(0.2))  # noqa: E731
        return nn.Sequential(*block(3), *block(16), *block(16), *block(16)).double().to(device)

    def loss(net):
        return lambda x: (derivative(net, x).flatten(1).norm(dim=1) - 1).square().mean()

    ours, theirs = critic(), critic()
    x = torch.randn(24 * (8 if device == "cuda" else 1), 3, 32, 32, dtype=torch.float64, device=device)
    expected, plain = measured(loss(theirs), [x], [*theirs.parameters()])
    found, peak = measured(snugfit.fit(loss(ours), int(plain * 0.7)), [x], [*ours.parameters()])
    assert_close(found, expected, rtol=1e-6, atol=1e-6)
    assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))
    assert peak <= plain * 0.7


def test_dropout_draws_as_in_eager():
    net = mlp(lambda: nn.Sequential(nn.Tanh(), nn.Dropout(0.3)))
    check(lambda x: derivative(net, x).square().mean(), [points()], net.parameters(), share=0.5)


def adapted_by_a_step(net, x):
    weights = dict(net.named_parameters())
    steps = grad(net(x).square().mean(), [*weights.values()], create_graph=True)
    return functional_call(
        net, {k: w - g / 9 for (k, w), g in zip(weights.items(), steps, strict=True)}, (x,)
    )


def of_an_activation(net, x):
    return grad(net[1:](hidden := net[0](x)).sum(), hidden, create_graph=True)[0].mean(1)


OTHERS = {
    "meta-learning": adapted_by_a_step,
    "of an activation": of_an_activation,
    "through a checkpoint": lambda net, x: derivative(partial(checkpoint, net, use_reentrant=False), x),
    "a product with the Hessian": lambda net, x: vhp(lambda y: net(y).sum(), x, x, create_graph=True)[1],
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_uses(name):
    net = mlp()
    check(lambda x: OTHERS[name](net, x).square().mean(), [points()], net.parameters(), share=0.4)


def test_the_call_makes_its_input_require_a_gradient():
    net, first = mlp(), points()

    def loss(x):
        before = x.sum()
        energy = net(x.requires_grad_()).sum()
        return grad(energy, x, create_graph=True)[0].square().mean() + energy * before

    theirs = first.clone()
    expected, plain = measured(loss, [theirs], [net[0].weight, theirs])
    fitted = snugfit.fit(loss, plain // 4)
    fitted.plan(first)
    assert not first.requires_grad
    for ours in (first.clone(), first.clone()):
        found, peak = measured(fitted, [ours], [net[0].weight, ours])
        assert_close(found, expected)
        assert peak <= plain // 4


def test_a_gradient_that_leads_out_of_the_call_is_right():
    """Its input stems from the weight whose gradient it takes."""
    net, x = mlp(), points(count=101)

    def penalty(y):
        return grad(net(y).sum(), net[0].bias, create_graph=True)[0].square().sum()

    fitted = snugfit.fit(penalty, "min")
    with pytest.warns(UserWarning, match="unverified"):
        for _ in range(2):
            assert_close(fitted(x * net[0].bias[:3]), penalty(x * net[0].bias[:3]))


def test_one_plan_serves_other_sizes(asked):
    net = mlp()

    def loss(x):
        return derivative(net, x).square().mean()

    fitted, weights = snugfit.fit(loss, "6MiB"), [net[0].weight]
    for count in (2001, 1900, 1777, 2024):
        found, peak = measured(fitted, [x := points(count=count)], weights)
        assert_close(found, measured(loss, [x], weights)[0])
        assert peak <= 6 << 20
    assert len(asked.fits) == 2


@pytest.mark.parametrize(
    "name",
    [
        "SiLU",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("layer norm", "writes")),
        "a custom Function",
    ],
)
def test_create_graph_on_a_fitted_result(name, device):
    net, x = mlp(ACTIVATIONS[name], device), points(device)

    def penalised(model):
        def loss(x):
            x = x.detach().requires_grad_()
            scores = model(x)
            return scores.mean() + grad(F.softplus(scores).sum(), x, create_graph=True)[0].square().mean()

        return measured(loss, [x], [*net.parameters()])

    penalised(net)
    expected, plain = penalised(net)
    fitted = snugfit.fit(net, plain // 6)
    assert "yield" in fitted.plan(x.detach().requires_grad_()).code
    for _ in range(2):
        found, peak = penalised(fitted)
        assert_close(found, expected)
        # The loss and its own small tensors are the caller's.
        assert peak <= plain // 6 + 8 * x.nbytes


def test_create_graph_on_a_result_of_a_plan_for_many_sizes():
    net = mlp()

    def model(x):
        scores = net(x).repeat(1, 4)
        scores.view(-1).unfold(0, 2, 4).mul_(len(x) / 1000)
        return scores

    def penalty(call, x):
        slope = grad(call(x).sin().sum(), x, create_graph=True)[0]
        return grad(slope.square().mean(), net[0].weight)

    fitted = snugfit.fit(model, "6MiB")
    for count in (2001, 1900, 1777):
        x = points(count=count).requires_grad_()
        assert_close(penalty(fitted, x), penalty(model, x))
    assert "range of sizes" in str(fitted.plan(x))
