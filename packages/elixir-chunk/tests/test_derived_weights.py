"""Layers that compute with something derived from their weights: a complex view, or a reparametrisation."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import snugfit
from offload_models import offloaded
from snugfit import BudgetError, SnugfitError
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


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T

    def right_inverse(self, weight):
        return weight.triu()


def unparametrise(layer):
    parametrize.remove_parametrizations(layer, "weight")


# How each is put on a layer, and taken off.
PARAMETRISED = {
    "weight norm": (parametrizations.weight_norm, unparametrise),
    "spectral norm": (parametrizations.spectral_norm, unparametrise),
    "own": (lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()), unparametrise),
}
HOOKED = {
    "hooked weight norm": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    "hooked spectral norm": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "pruned": (
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda x: prune.remove(x, "weight"),
    ),
}
DERIVED = PARAMETRISED | HOOKED


def derived(kind, layers=3, width=16):
    torch.manual_seed(0)
    return nn.Sequential(*(DERIVED[kind][0](nn.Linear(width, width)) for _ in range(layers)))


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.slow] * (kind != "hooked weight norm"))
        for kind in DERIVED
        if kind != "pruned"
    ],
)
def test_derived_weights_do_not_all_stay_on_the_device(kind, device):
    model, plain, x = (
        derived(kind, 16, 192),
        derived(kind, 16, 192).to(device),
        torch.randn(3, 192).to(device),
    )
    optimizer, budget = sgd(model.parameters()), 16 * 192 * 192 * 4 * 9 // 10
    with snugfit.watch(budget, device=device):
        fitted = snugfit.fit(model, device_budget=budget, optimizer=optimizer)
        fitted(x).square().mean().backward()
        optimizer.step()
    plain(x).square().mean().backward()
    sgd(plain.parameters()).step()
    assert_close(fitted.state_dict(), plain.state_dict(), check_device=False)


@pytest.mark.parametrize("kind", DERIVED)
def test_a_derived_weight_can_be_read_and_made_permanent(kind):
    model, plain, x = derived(kind), derived(kind), torch.randn(5, 16)
    before = [(type(each), set(vars(each)), len(each._forward_hooks)) for each in model]
    with pytest.raises(BudgetError):
        snugfit.offload(model, None, (x,), device_budget=1)
    assert [(type(each), set(vars(each)), len(each._forward_hooks)) for each in model] == before
    fitted = assert_trains_alike(model, plain, x).eval()
    plain.eval()(x)
    assert_close(model[1].weight, plain[1].weight)
    for each in (model, plain):
        DERIVED[kind][1](each[1])
    assert_close(fitted(x), plain(x))
    assert_close(fitted.state_dict(), plain.state_dict())


@pytest.mark.parametrize("kind", PARAMETRISED)
def test_a_parametrised_weight_can_be_assigned_and_cached(kind):
    model, plain, x, new = derived(kind), derived(kind), torch.randn(5, 16), torch.randn(16, 16) / 4
    fitted, optimizer = offloaded(model, sgd, (x,))
    for each, its in ((fitted, optimizer), (plain, sgd(plain.parameters()))):
        each[0].weight = new.clone()
        for _ in range(2):
            its.zero_grad()
            with parametrize.cached():
                (each(x).mean() + each(2 * x).square().mean()).backward()
            its.step()
    assert_close(fitted.state_dict(), plain.state_dict())


@pytest.mark.parametrize("budget", [20_000, 2_000_000])
@pytest.mark.parametrize("kind", ["weight norm", "hooked weight norm"])
def test_a_meta_model_with_derived_weights_loads(kind, budget, tmp_path):
    plain, x = derived(kind, 9, 32), torch.randn(2, 32)
    save_file(plain.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = snugfit.load_safetensors(derived(kind, 9, 32), tmp_path)
    assert_close(snugfit.fit(model, device_budget=budget)(x), plain(x))
    assert_close(model[2].weight, plain[2].weight)
