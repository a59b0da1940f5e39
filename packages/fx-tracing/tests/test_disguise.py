"""A model cannot tell that it is traced, and tensors that are not plain are never taken for plain ones."""

import collections
import re
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import snugfit

BUDGET = 2 << 20


@pytest.fixture
def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8))


def step(function, weights, *inputs):
    for weight in weights:
        weight.grad = None
    result = function(*inputs)
    (result.square().mean() + 1e-3 * sum(weight.square().sum() for weight in weights)).backward()
    return result, [weight.grad.as_subclass(torch.Tensor) for weight in weights]


def complex_of(h):
    return torch.complex(h, 2 * h)


QUESTIONS = {
    "type": lambda h: (type(h), h.__class__, type(h[0]), type(h.detach())),
    "attributes": lambda h: (dict(vars(h)), hasattr(h, "node"), getattr(h, "metadata", None)),
    "leaf": lambda h: (
        h.is_leaf,
        h.detach().is_leaf,
        h.detach().requires_grad_().is_leaf,
        h.detach().grad_fn,
    ),
    "view": lambda h: (h[0]._is_view(), (h + 1)._is_view(), (h + 1)._base),
    "conjugate": lambda h: (complex_of(h).is_conj(), complex_of(h).mH[0].is_conj(), h.conj().is_conj()),
    "negative": lambda h: (complex_of(h).conj().imag.is_neg(), complex_of(h).conj().real.is_neg()),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_an_activation_answers_as_a_real_one(wide, name):
    def model(x):
        h = wide(x)
        return h.sum(), QUESTIONS[name](h)

    x = torch.randn(1009, 8)
    with warnings.catch_warnings(action="error"), snugfit.watch(BUDGET):
        loss, answer = snugfit.fit(model, BUDGET)(x)
        loss.backward()
    assert answer == model(x)[1]


def test_what_only_a_real_tensor_knows_is_a_gap(wide):
    def model(x):
        h = wide(x)
        return h.grad_fn is None, h[0]._base is None

    with pytest.warns(UserWarning, match="grad_fn is read"):
        assert snugfit.fit(model, "1GiB")(torch.randn(9, 8)) == (False, False)


def test_small_tensors_serve_as_numbers(wide):
    def model(x, sizes):
        a, b = sizes + 1
        return wide(x)[:b][[a, b - 1], :] * torch.Tensor([a, b]).sum() * float(a) + len(range(b))

    inputs = torch.randn(1009, 8), torch.tensor([2, 6])
    with torch.no_grad(), warnings.catch_warnings(action="error"):
        assert_close(snugfit.fit(model, BUDGET)(*inputs), model(*inputs))


@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag], ids=["conjugate", "negative"])
def test_a_lazy_view_gets_a_plan_of_its_own(wide, view):
    def model(z):
        resolved = z.resolve_conj().resolve_neg()
        return wide(torch.view_as_real(resolved)[..., 1] if z.is_complex() else resolved) + (resolved is z)

    lazy = view(torch.randn(1009, 8, dtype=torch.cfloat))
    plain = torch.empty_strided(lazy.shape, lazy.stride(), dtype=lazy.dtype).normal_()
    fitted = torch.no_grad()(snugfit.fit(model, BUDGET))
    for z in (plain, lazy, plain):
        assert_close(fitted(z), model(z))


class Inherits(torch.Tensor):
    pass


class Tagged(torch.Tensor):
    """Carries metadata through each function, as MONAI's MetaTensor does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        if isinstance(result, cls):
            result.tag = "kept"
        return result


class Halved(torch.Tensor):
    """Stores twice its values, as a quantised weight stores something other than its values."""

    @staticmethod
    def __new__(cls, doubled):
        return torch.Tensor._make_wrapper_subclass(cls, doubled.shape, dtype=doubled.dtype)

    def __init__(self, doubled):
        self.doubled = doubled

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to:
            return args[0].doubled.to(*args[1:]) / 2
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default:
            return args[0]
        return func(*tree_map(lambda each: each.doubled / 2 if type(each) is cls else each, args))


class Dequantised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x @ weight.to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight.to(gradient.dtype).T, None


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def tag_of(h):
    return h * (2 if isinstance(h, Tagged) and h.tag == "kept" else 3)


WEIGHT = Halved(torch.linspace(-1, 1, 64).view(8, 8))
SUBCLASSES = {
    "inherited": lambda wide, x: wide(x.as_subclass(Inherits)),
    "metadata": lambda wide, x: tag_of(wide(x.as_subclass(Tagged))),
    "made of an activation": lambda wide, x: wide(x).as_subclass(Tagged).sin(),
    "through a Function": lambda wide, x: tag_of(Doubles.apply(wide(x).as_subclass(Tagged))),
    "added in place": lambda wide, x: (x * 1).add_(wide(x).as_subclass(Tagged)),
    "parameter": lambda wide, x: wide(x) * nn.Parameter(wide(x).detach()),
    "weight": lambda wide, x: wide(wide(x) @ WEIGHT),
    "weight of a Function": lambda wide, x: wide(Dequantised.apply(wide(x), WEIGHT)),
    "wrapping an activation": lambda wide, x: wide(x) @ Halved(wide(x)[:8].detach()),
    "under autocast": lambda wide, x: torch.autocast("cpu")(wide)(x.as_subclass(Tagged)).float(),
}
FITTED = {"inherited", "metadata", "made of an activation", "added in place", "under autocast"}


@pytest.mark.parametrize("budget", ["min", "1GiB"])
@pytest.mark.parametrize("name", SUBCLASSES)
def test_a_subclass_keeps_its_meaning_and_is_fitted_or_named(wide, name, budget):
    def model(x):
        return SUBCLASSES[name](wide, x)

    x, weights = torch.randn(61, 8), list(wide.parameters())
    expected = step(model, weights, x)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        got = step(snugfit.fit(model, budget), weights, x)
    assert any(re.search("Tagged|Halved|Parameter", str(each.message)) for each in said) == (
        name not in FITTED
    )
    assert type(got[0]) is type(expected[0])
    assert vars(got[0]) == vars(expected[0])
    assert_close(got, expected)


Sizes = collections.namedtuple("Sizes", "scale shift")


class Branches(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, mask, sizes):
        ctx.factor = sizes.scale if torch.equal(mask * 2, mask + 1) else 3.0
        return h * ctx.factor + sizes.shift

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None, None


@pytest.mark.filterwarnings("ignore:The budget is unverified")
def test_a_function_branches_on_a_cheap_value_and_takes_a_named_tuple(wide):
    def model(x, mask):
        return Branches.apply(wide(x), mask, Sizes(2.0, 1.0))

    fitted, x, weights = snugfit.fit(model, BUDGET), torch.randn(1009, 8), list(wide.parameters())
    for mask in (torch.ones(3), torch.zeros(3), torch.ones(3)):
        assert_close(step(fitted, weights, x, mask), step(model, weights, x, mask))


def forces(wide, x, **options):
    x.requires_grad_(True)
    return torch.autograd.grad(wide(x).square().sum(), x, **options)[0]


def in_a_thread(wide, x):
    h, results = wide(x), []
    (thread := threading.Thread(target=lambda: results.append(h.sin()))).start()
    thread.join()
    return results[0]


def tangent(wide, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(wide(x), torch.ones_like(x))
        return torch.autograd.forward_ad.unpack_dual(dual.sin()).tangent


AFTER_A_GAP = {
    "forces": lambda wide, x: wide(forces(wide, x)),
    "trained forces": lambda wide, x: forces(wide, x, create_graph=True),
    "forces of an activation": lambda wide, x: wide(forces(wide, x.sin())),
    "func.grad": lambda wide, x: torch.func.grad(lambda h: h.sin().sum())(wide(x)),
    "func.jvp": lambda wide, x: torch.func.jvp(torch.sin, (wide(x),), (x,))[1],
    "dual level": tangent,
    "thread": in_a_thread,
}


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("budget", ["min", "1GiB"])
@pytest.mark.parametrize("name", AFTER_A_GAP)
def test_derivatives_and_threads_after_a_gap(wide, name, budget):
    def model(x):
        return AFTER_A_GAP[name](wide, x[x[:, 0] > 0])

    x, weights = torch.randn(61, 8), list(wide.parameters())
    assert_close(step(snugfit.fit(model, budget), weights, x), step(model, weights, x))


def test_a_checkpoint_after_a_dropout_is_no_gap(wide):
    def model(x):
        return checkpoint(wide, nn.functional.dropout(x, 0.1), use_reentrant=False).sum()

    x = torch.randn(1009, 8)
    with snugfit.watch() as usage:
        model(x).backward()
    estimate = snugfit.estimate(model, (x,))
    assert estimate.verified
    assert estimate.peak_bytes == pytest.approx(usage.peak_bytes, rel=0.1)
