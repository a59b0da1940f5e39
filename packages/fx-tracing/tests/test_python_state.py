"""Models that keep state, or compute, in ways that operators alone do not show."""

import collections
import itertools
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit

pytestmark = pytest.mark.filterwarnings("ignore:The budget is unverified")


def drawing_from(make, draw):
    def build():
        source = make()
        return lambda x: x + draw(source)

    return build


def counting_on(make):
    def step(holder):
        holder.calls = getattr(holder, "calls", 0) + 1
        return holder.calls

    return drawing_from(make, step)


def rotate(table):
    key = next(iter(table))
    table[key] = table.pop(key)
    return table[key]


def least_recent(table):
    table.move_to_end(key := next(iter(table)))
    return table[key]


def replace_data(weight):
    weight.data = weight.data + 1
    return weight


def recent_sum():
    recent = collections.deque(maxlen=2)
    return lambda x: recent.append(x * 2) or sum(recent)


def in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, x).result()


def slope(x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(x.sin().sum(), x)[0]


MODELS = {
    "iterator": drawing_from(itertools.count, next),
    "generator function": drawing_from(lambda: (at for at in range(9)), next),
    "random.Random": drawing_from(lambda: random.Random(0), lambda each: each.random()),
    "NumPy Generator": drawing_from(lambda: np.random.default_rng(0), lambda each: each.random()),
    "NumPy RandomState": drawing_from(lambda: np.random.RandomState(0), lambda each: each.rand()),
    "torch Generator": drawing_from(torch.Generator, lambda each: torch.rand(8, generator=each)),
    "counter on an object": counting_on(types.SimpleNamespace),
    "counter on a function": counting_on(lambda: lambda: None),
    "counter on a tensor": counting_on(lambda: torch.zeros(1)),
    "order of a dict": drawing_from(lambda: {"a": 1, "b": 2, "c": 3}, rotate),
    "order of an OrderedDict": drawing_from(lambda: collections.OrderedDict(a=1, b=2, c=3), least_recent),
    "data replaced": drawing_from(lambda: nn.Parameter(torch.zeros(8)), replace_data),
    "data written": drawing_from(lambda: nn.Parameter(torch.zeros(8)), lambda each: each.data.add_(1)),
    "deque": recent_sum,
    "constant written": lambda: lambda x: x + torch.tensor([1.0]).add_(1) + torch.Tensor([2.0]).mul_(2),
    "buffer written": lambda: lambda x: x + torch.frombuffer(bytearray(4), dtype=torch.float32).add_(1),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "thread": lambda: in_a_thread,
    "autograd.grad": lambda: slope,
    "func.grad": lambda: torch.func.grad(lambda x: x.sin().sum()),
    "vmap": lambda: torch.vmap(torch.sin),
    "compiled": lambda: torch.compile(lambda x: x.sin() + 1, backend="eager"),
    "conjugate": lambda: lambda x: torch.complex(x, 2 * x).conj().imag,
    "distribution": lambda: lambda x: torch.distributions.Normal(x, 1.0).rsample(),
}


@pytest.fixture
def wide():
    with torch.no_grad():
        yield nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8))


@pytest.mark.parametrize("budget", ["1MiB", "1GiB"], ids=["binds", "fits"])
@pytest.mark.parametrize("name", MODELS)
def test_results_match_call_after_call(wide, name, budget):
    def results(convert):
        torch.manual_seed(0)
        first = MODELS[name]()
        model = convert(lambda x: wide(first(x)))
        return [model(torch.randn(1009, 8)) for _ in range(3)]

    assert_close(results(lambda model: snugfit.fit(model, budget)), results(lambda model: model))


def test_attributes_of_tensors_are_read_and_kept(wide):
    def model(x):
        y = wide(x) * x.scale * wide[0].weight.scale
        y.unit = "metres"
        return y

    fitted = snugfit.fit(model, "1MiB")
    for scale in (2.0, 3.0):
        x, wide[0].weight = torch.randn(1009, 8), nn.Parameter(torch.randn(512, 8))
        x.scale = wide[0].weight.scale = torch.tensor(scale)
        assert_close(got := fitted(x), model(x), atol=1e-4, rtol=1e-4)
        assert got.unit == "metres"


def test_a_fitted_model_inside_a_transform_runs_as_it_is(wide):
    x = torch.randn(3, 5, 8)
    with pytest.warns(UserWarning, match=r"torch\.func"):
        assert_close(torch.vmap(snugfit.fit(wide))(x), wide(x))
