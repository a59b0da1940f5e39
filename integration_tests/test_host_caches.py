"""A KV cache that is larger than the budget waits on the host."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close
from transformers import MistralConfig, MistralForCausalLM

import snugfit
from simulated_streams import Side, simulated_card
from snugfit_autochunk._run import caches

AMPLE = "1GiB"
pytestmark = pytest.mark.usefixtures("cheap_transfers", "host_of_its_own")


@pytest.fixture
def buffers(monkeypatch):
    """Weak references to all that has been pinned for caches."""
    made, host_zeros = [], caches.host_zeros

    def noted(*args):
        made.append(weakref.ref(buffer := host_zeros(*args)))
        return buffer

    monkeypatch.setattr(caches, "host_zeros", noted)
    caches._POOLS.clear()
    return made


def language_model(device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 6, "vocab_size": 31}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
    config = MistralConfig(**sizes, **heads, sliding_window=None, initializer_range=0.3)
    return MistralForCausalLM(config).to(device).eval()


def prompt(device):
    return torch.randint(3, 31, (2, 1201 if device == "cuda" else 101), device=device)


def cache_bytes(ids):
    return ids.numel() * 6 * 2 * 256 * 4


@pytest.mark.filterwarnings("ignore::snugfit._errors.SnugfitWarning")
@pytest.mark.parametrize("owns_the_device", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_generation_with_a_cache_larger_than_the_budget(device, owns_the_device, buffers):
    model, ids = language_model(device), prompt(device)
    options = {
        "max_new_tokens": 9,
        "output_logits": True,
        "return_dict_in_generate": True,
        "eos_token_id": None,
    }
    expected, budget = model.generate(ids, **options), int(0.7 * cache_bytes(ids))
    with pytest.raises(snugfit.BudgetError):
        snugfit.fit(model, budget, host_budget=0).generate(ids, **options)
    fitted = snugfit.fit(
        model, **{"device_budget" if owns_the_device else "budget": budget}, host_budget=AMPLE
    )
    with snugfit.watch(budget, device=device):
        found = fitted.generate(ids, **options)
    assert_close(found.logits, expected.logits, rtol=1e-3, atol=1e-3)
    for ours, theirs in zip(found.past_key_values.layers, expected.past_key_values.layers, strict=True):
        assert type(ours.keys) is torch.Tensor
        assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), rtol=1e-3, atol=1e-3)
    assert len(buffers) == 2 * 12, "each step takes the buffers of the step before last"
    del found, ours, fitted
    gc.collect()
    assert not any(each() is not None for each in buffers)


def layers(x, cache):
    for at in range(8):
        keys = torch.cat([*cache[at : at + 1], x.sin()])
        x, cache[at : at + 1] = x + keys.mean(0), [keys[1:] if at % 2 else keys]
    return x.sum(0)


@pytest.mark.parametrize(("tensors", "is_on_host"), [(5, True), (10.5, False)])
def test_a_cache_leaves_only_if_nothing_else_fits(device, tensors, is_on_host, buffers):
    x = torch.randn(8192 if device == "cuda" else 401, 512, device=device)
    fitted, ours, theirs = snugfit.fit(layers, int(tensors * x.nbytes), host_budget=AMPLE), [], []
    with snugfit.watch(int(tensors * x.nbytes), device=device):
        found = fitted(x, ours)
    assert_close((found, ours), (layers(x, theirs), theirs), rtol=1e-3, atol=1e-3)
    assert bool(buffers) == is_on_host
    ours[1].mul_(2)[0].zero_()
    assert_close(ours[1][1:], 2 * theirs[1][1:])


def test_the_host_budget_counts_the_earlier_cache_too():
    x = torch.randn(401, 512)
    with pytest.raises(snugfit.BudgetError) as refusal:
        snugfit.fit(layers, 5 * x.nbytes, host_budget=15 * x.nbytes)(x, [])
    assert refusal.value.minimum_bytes > 7 * x.nbytes


def test_nothing_races(buffers):
    x = torch.randn(101, 64)
    fitted = snugfit.fit(layers, 5 * x.nbytes, host_budget=AMPLE)
    assert fitted.plan(x, []).host_bytes
    with simulated_card() as card:
        card.adopt(x, Side.CARD)
        for _ in range(3):
            fitted(x, [])
        assert not card.findings
