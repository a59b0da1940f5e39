"""Layers that compute with something derived from their weights: a complex view, or a reparametrisation."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import snugfit
from offload_models import offloaded
from snugfit import SnugfitError
from snugfit_fx_tracing import LazyInitContext

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


def sgd(weights):
    return torch.optim.SGD(weights, 0.1)


def assert_trains_alike(model, plain, x, **options):
    model, optimizer = offloaded(model, sgd, (x,), **options)
    for each, its in ((model, optimizer), (plain, sgd(plain.parameters()))):
        for _ in range(2):
            its.zero_grad()
            each(x).abs().mean().backward()
            its.step()
    assert_close([each.grad.clone() for each in model.parameters()], [w.grad for w in plain.parameters()])
    with torch.no_grad():
        assert_close(model(x), plain(x))
    return model


COMPLEX_USES = [
    lambda x, w: nn.functional.linear(x, w),
    lambda x, w: x @ w.mH,
    lambda x, w: torch.einsum("bi,io->bo", x, w.conj()),
    lambda x, w: x * w[3].conj() + w[:, 5],
    lambda x, w: torch.complex(x.real @ w.conj().imag.T, x.imag @ w.real),
    lambda x, w: x + torch.fft.fft(w.conj()[1:3]).sum(0),
    lambda x, w: x @ w.conj().conj() + w.mH.resolve_conj()[2],
    lambda x, w: x @ torch.cat([w[:7].conj(), w[7:]]),
]


class Complex(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.odd, self.use = nn.Parameter(torch.ones(1)), use
        self.weight = nn.Parameter(torch.randn(61, 61, 2) / 11)

    def forward(self, x):
        return self.use(x, torch.view_as_complex(self.weight)) * self.odd


@pytest.mark.parametrize("budget", [800_000, 8_000_000])
def test_complex_views_conjugated_or_not(budget):
    torch.manual_seed(0)
    plain, x = nn.Sequential(*map(Complex, COMPLEX_USES * 2)), torch.randn(3, 61, dtype=torch.cfloat)
    model = assert_trains_alike(copy.deepcopy(plain), plain, x, device_budget=budget)
    assert bool(model.offload_plan.host_bytes) == (budget < 10**6)
    with torch.no_grad():
        for each in (model, plain):
            first, second, third = (torch.view_as_complex(each[at].weight).conj() for at in range(3))
            first.mul_(1 + 2j), second.copy_(first[0]), third.imag.add_(1)
            each[3].weight.copy_(third.imag[..., None])
            torch.mm(first, second, out=torch.view_as_complex(each[4].weight))
    assert_close(model.state_dict(), plain.state_dict())


class Tabled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.scale, self.tables = inner, torch.rand(8), {"shifts": [torch.arange(8.0)]}

    def forward(self, x):
        return self.inner(x) * self.scale + self.tables["shifts"][0]


@pytest.mark.parametrize(
    "derive",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: nn.utils.remove_weight_norm(nn.utils.weight_norm(layer)),
        Tabled,
    ],
)
def test_a_lazy_model_trains_as_its_materialised_twin(derive):
    twins = []
    for _ in range(2):
        torch.manual_seed(0)
        with LazyInitContext() as context:
            twins.append(nn.Sequential(derive(nn.Linear(8, 8)), nn.Linear(8, 3)))
    model, plain = twins[0], context.lazy_init_parameters(twins[1])
    assert_trains_alike(model, plain, torch.randn(5, 8))


def test_an_attribute_that_cannot_be_made_is_named():
    with LazyInitContext():
        model = Tabled(nn.Linear(8, 8))
        model.register_buffer("both", torch.ones(2, 8))
    for scale in (torch.empty(8, device="meta"), model.both[0]):
        model.scale = scale
        with pytest.raises(SnugfitError, match="'scale' is on the meta device"):
            snugfit.offload(model, None, (torch.ones(8),))
