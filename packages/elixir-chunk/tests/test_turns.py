"""Models that take turns on one device: `snugfit.fit` of a dict."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit

MIB = 1 << 20


def stack(layers):
    """A quarter of a MiB a layer."""
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(layers)), nn.BatchNorm1d(256)).eval()


def pair(device, budget, **layers):
    torch.manual_seed(0)
    models = {name: stack(count) for name, count in layers.items()}
    plain = {name: copy.deepcopy(each).to(device).requires_grad_(False) for name, each in models.items()}
    return plain, snugfit.fit(models, device_budget=budget, device=device)


def job(models, x):
    x = models["small"](x)
    for _ in range(3):
        x = x + models["large"](x)
    return models["small"](x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_resident_and_offloaded_models_share_a_budget(device, mode):
    plain, models = pair(device, 2 * MIB, small=6, large=16)
    expected = job(plain, x := torch.randn(7, 256, device=device))
    with mode(), snugfit.watch(2 * MIB, device=device):
        found = job(models, x)
        with models:
            again = job(models, x)
    assert_close((found, again), (expected, expected))
    assert "All of the state stays" in str(models["small"].offload_plan)
    assert {type(each) for model in models.values() for each in model.parameters()} == {nn.Parameter}


@pytest.mark.parametrize("name", ["small", "large"])
def test_any_change_between_turns_is_seen(device, name):
    def replace_values(model):
        kept = model[1].weight.data
        model[1].weight.data = kept * 2
        return kept

    plain, models = pair(device, 2 * MIB, small=6, large=16)
    x, kept = torch.randn(7, 256, device=device), []
    changes = [
        lambda model: None,
        lambda model: model[0].weight.data.mul_(3),
        replace_values,
        lambda model: None,
        lambda model: model[-1].running_mean.add_(1),
        lambda model: model.append(nn.LayerNorm(256, device=model[0].weight.device)),
        lambda model: model.load_state_dict(
            {k: -v.abs() if "bias" in k else v for k, v in model.state_dict().items()}
        ),
    ]
    for change in changes:
        kept.append([change(each[name]) for each in (plain, models)])
        with models:
            found = job(models, x)
        assert_close(found, job(plain, x))
    assert_close(*kept[2], check_device=False)


@pytest.mark.parametrize("name", ["small", "large"])
def test_a_write_during_a_turn_is_kept_and_the_host_memory_is_reused(device, name):
    plain, models = pair(device, 2 * MIB, small=6, large=16)
    x, places = torch.randn(7, 256, device=device), []
    for _ in range(3):
        with models:
            for each in (plain, models):
                each[name](x)
                for layer in each[name]:
                    layer.weight.data.mul_(1.2)
            found = job(models, x)
        assert_close(found, job(plain, x))
        places.append([each.detach() for each in models[name].cpu().parameters()])
    assert [each.data_ptr() for each in places[1]] == [each.data_ptr() for each in places[2]]


def test_models_leave_for_the_callers_own_tensors(device):
    plain, models = pair(device, 4 * MIB, small=6, large=6)
    expected = job(plain, x := torch.randn(7, 256, device=device))
    with snugfit.watch(4 * MIB, device=device), models:
        job(models, x)
        held = [torch.ones(MIB // 16, device=device) for _ in range(12)]
        found = job(models, x)
        with pytest.raises(snugfit.BudgetError, match="cannot hold the tensors between the calls"):
            torch.cat(held)
    assert_close(found, expected)


def test_check_names_a_budget_for_all_the_calls(device):
    def run():
        return torch.stack([job(models, x)] * 300).sum(0)

    plain, models = pair(device, "16KiB", small=2, large=3)
    x, state = torch.randn(7, 256, device=device), torch.get_rng_state()
    with pytest.raises(snugfit.BudgetError, match="for the tensors between the calls") as refusal:
        models.check(run)
    assert torch.equal(state, torch.get_rng_state())
    least = refusal.value.minimum_bytes
    models = snugfit.fit(
        {name: copy.deepcopy(x) for name, x in plain.items()}, device_budget=least, device=device
    )
    expected = 300 * job(plain, x)
    models.check(run)
    with snugfit.watch(least, device=device), models:
        found = run()
    assert_close(found, expected)


def test_models_that_cannot_take_turns_are_refused():
    one, other = stack(1), stack(1)
    with pytest.raises(TypeError, match="b: int"):
        snugfit.fit({"a": one, "b": 3}, device_budget="1GiB")
    with pytest.raises(ValueError, match="take no optimizer"):
        snugfit.fit({"a": one}, device_budget="1GiB", optimizer=torch.optim.SGD(one.parameters()))
    with pytest.raises(snugfit.SnugfitError, match=r"'b' shares its '0\.weight' with 'a'"):
        snugfit.fit({"a": one, "b": nn.Sequential(one[0])}, device_budget="1GiB")
    models = snugfit.fit({"a": one, "b": other, "c": one}, device_budget="1GiB", device="cpu")
    assert models["a"] is models["c"]
    one.register_forward_hook(lambda module, args, result: models["b"](result))
    with pytest.raises(snugfit.SnugfitError, match=r"cannot be called from inside|cannot take turns"):
        models["a"](torch.randn(2, 256))
