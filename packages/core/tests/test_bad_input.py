import pytest
import torch
from torch.testing import assert_close

import snugfit
from snugfit._registry import manager

pytestmark = pytest.mark.usefixtures("inference")


@pytest.mark.parametrize("budget", [-1, "-3GiB", "lots", "1,500 MB", float("nan"), None, True])
def test_a_bad_budget_is_refused_at_once(wide, budget):
    with pytest.raises((snugfit.SnugfitError, TypeError, ValueError)) as caught:
        snugfit.fit(wide, budget)
    assert str(budget) in str(caught.value)


@pytest.mark.parametrize("options", [{"outputs": ()}, {"outputs": (0,)}, {"fuse": "yes"}, {"compile": None}])
def test_a_bad_option_is_named(wide, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        snugfit.fit(wide, **options)


def test_an_impossible_budget_names_a_minimum_that_works(wide, device):
    model, x = torch.nn.Sequential(wide, wide.up).to(device), torch.randn(1009, 8, device=device)
    culprit = r"float32\[1009, 512\].* in \S+ \(\S+\.py:\d+\)"
    with pytest.raises(snugfit.BudgetError, match=culprit) as caught:
        snugfit.fit(model, "100KiB")(x)
    minimum, expected = caught.value.minimum_bytes, model(x)
    with snugfit.watch(minimum, device=device):
        got = snugfit.fit(model, minimum)(x)
    assert_close(got, expected)


def test_a_forgotten_unit_is_pointed_out(wide):
    with pytest.raises(snugfit.BudgetError, match=r"3 ?GiB"):
        snugfit.fit(wide, 3)(torch.randn(1009, 8))


def test_a_refusal_says_that_gradients_are_on_and_names_a_budget_for_both_passes(wide):
    x = torch.randn(1009, 8)
    with torch.enable_grad():
        with pytest.raises(snugfit.BudgetError, match=r"torch\.no_grad") as caught:
            snugfit.fit(wide, "16KiB")(x)
        with snugfit.watch(caught.value.minimum_bytes):
            snugfit.fit(wide, caught.value.minimum_bytes)(x).sum().backward()


def test_mixed_devices_are_named(wide):
    fitted, x = snugfit.fit(wide, "1MiB"), torch.randn(1009, 8)
    with pytest.raises(snugfit.SnugfitError, match="cpu and meta"):
        fitted(x.to("meta"))
    assert_close(fitted(x), wide(x))
    wide.down.to("meta")
    with pytest.raises(snugfit.SnugfitError, match=r"down\.weight"):
        fitted(x)


@pytest.mark.gpu
def test_a_cpu_input_to_a_cuda_model_is_named(wide):
    with pytest.raises(snugfit.SnugfitError, match="cpu and cuda:0 in up"):
        snugfit.fit(wide.cuda(), "1MiB")(torch.randn(1009, 8))


@pytest.mark.parametrize("package", ["snugfit-fx-tracing", "snugfit-meta-prop", "snugfit-autochunk"])
def test_a_missing_provider_is_named(wide, package):
    fitted, x = snugfit.fit(wide, "1MiB"), torch.randn(1009, 8)
    provider = manager().unregister(name=package)
    try:
        with pytest.raises(snugfit.SnugfitError, match=f"Install {package}"):
            fitted(x)
    finally:
        manager().register(provider, name=package)
    assert_close(fitted(x), wide(x))


def test_the_models_own_error_reaches_the_caller(wide):
    fitted, x = snugfit.fit(wide, "1MiB"), torch.randn(1009, 8)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fitted(torch.randn(1009, 7))
    with pytest.warns(UserWarning), pytest.raises(TypeError, match="unexpected keyword"):
        fitted(x, flop=True)
    assert_close(fitted(x), wide(x))
