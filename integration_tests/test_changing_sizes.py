"""Real models on inputs whose size changes at each call: eager's results, within the budget, on few plans."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import snugfit
from changing_models import JOBS, build
from model_suite import DECODER, tokens, transformer
from snugfit._run import attention

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
QUICK = {False: {"Llama, padded batches", "BERT", "ResNet", "contrastive loss"}, True: {"Llama"}}


def step(function, model, arguments, device):
    model.zero_grad()
    with snugfit.watch(device=device) as usage:
        result = function(*arguments)
        if result.requires_grad:
            result.backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return [result.detach(), *([torch.cat(gradients)] if gradients else [])], usage.peak_bytes


@pytest.mark.parametrize(
    ("name", "trains"),
    [pytest.param(n, t, marks=[pytest.mark.slow] * (n not in QUICK[t])) for n in JOBS for t in (False, True)],
)
def test_each_size_matches_eager_within_the_budget(name, trains, device, asked):
    job = build(name, device)
    function = (lambda *arguments: job.function(*arguments).square().mean()) if trains else job.function
    calls = [[each.to(device) for each in job.arguments(*sizes)] for sizes in job.sizes]
    with torch.set_grad_enabled(trains):
        step(function, job.model, calls[0], device)  # Libraries take their workspaces once.
        budget = int(0.6 * step(function, job.model, calls[0], device)[1])
        if device == "cuda":  # There each of these small tensors may count a megabyte more.
            budget = max(budget, 2 * snugfit.fit(function, "min").plan(*calls[0]).peak_bytes)
        asked.fits, fitted = [], snugfit.fit(function, budget)
        for arguments in calls:
            expected, _ = step(function, job.model, arguments, device)
            found, peak = step(fitted, job.model, arguments, device)
            assert peak <= budget
            for ours, theirs in zip(found, expected, strict=True):
                assert (ours - theirs).norm() <= (3e-3 if device == "cuda" else 2e-4) * theirs.norm()
    assert len(asked.fits) <= 2


@torch.no_grad()
def test_generate_is_traced_a_few_times_over_prompts_and_a_growing_cache(device, asked):
    torch.manual_seed(0)
    model = transformer("LlamaForCausalLM", "eager", **DECODER).to(device).eval()
    budget, options = 6 << 20 if device == "cpu" else 40 << 20, {"max_new_tokens": 12, "do_sample": False}
    fitted, counts = snugfit.fit(model, budget), []
    warnings.filterwarnings("ignore", "The budget is unverified: what generate")
    for length in (700, 600, 650, 555):
        ids = tokens(1, length * (1 if device == "cpu" else 3)).to(device)
        expected = model.generate(ids, **options)
        with snugfit.watch(budget, device=device):
            assert torch.equal(fitted.generate(ids, **options), expected)
        counts.append((asked.captures, len(asked.fits)))
    assert counts[1] == counts[-1] and counts[-1][0] <= 6 and counts[-1][1] == 2


@pytest.mark.slow
def test_offloaded_training_on_changing_lengths(device, asked):
    torch.manual_seed(0)
    plain = transformer("LlamaForCausalLM", "sdpa", **DECODER)
    model, budget = copy.deepcopy(plain), 10 << 20 if device == "cpu" else 24 << 20
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-3) for each in (plain.to(device), model)]
    example = {"input_ids": tokens(2, 400).to(device), "use_cache": False}
    model, optimizers[1] = snugfit.offload(
        snugfit.fit(model, outputs=("loss",)),
        optimizers[1],
        (),
        example | {"labels": example["input_ids"]},
        device_budget=budget,
    )
    counts = []
    for length in (400, 310, 333, 390, 256):
        ids, losses = tokens(2, length).to(device), []
        for each, optimizer in zip((plain, model), optimizers, strict=True):
            losses.append(each(input_ids=ids, labels=ids, use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_close(*losses, rtol=1e-4, atol=1e-4)
        counts.append(len(asked.fits))
    assert counts[1] == counts[-1] > 0


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.up, self.down = nn.Linear(256, 768), nn.Linear(256, 16384), nn.Linear(16384, 256)

    def forward(self, x, is_masked):
        heads = (each.unflatten(-1, (4, 64)).transpose(1, 2) for each in self.project(x).chunk(3, -1))
        mask = (x[:, None, None, :, 0] > -1) if is_masked else None
        x = F.scaled_dot_product_attention(*heads, mask, is_causal=not is_masked).transpose(1, 2).flatten(2)
        return self.down(self.up(x).tanh()).float().square().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(("trains", "compiles"), [(False, False), (True, False), (False, True)])
def test_cudnn_attention_is_set_up_only_for_a_length_that_keeps_coming(
    trains, compiles, is_masked, monkeypatch
):
    monkeypatch.setattr(attention, "_PAYS_OFF_FLOPS", dict.fromkeys(["flash", "efficient"], (8e10, 8e10)))
    attention._shape.cache_clear()
    model, budget = Attending().to("cuda", torch.bfloat16), (96 if trains else 48) << 20
    fitted = snugfit.fit(model, budget, compile=compiles)

    def uses_cudnn(length):
        arguments = torch.randn(2, length, 256, device="cuda", dtype=torch.bfloat16), is_masked
        wanted = step(model, model, arguments, "cuda")[0]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            found, peak = step(fitted, model, arguments, "cuda")
        for mine, expected in zip(found, wanted, strict=True):
            assert (mine - expected).norm() < 0.03 * expected.norm()
        assert peak <= budget and torch.backends.cuda.cudnn_sdp_enabled()
        return any("cudnn_attention" in event.name for event in profile.events())

    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with torch.set_grad_enabled(trains), sdpa_kernel(order, set_priority=True):
        assert [uses_cudnn(length) for length in (2100, 2001, 1777, 2222)] == [True, False, False, False]
        assert any(uses_cudnn(1999) for _ in range(25))


def test_positions_that_start_at_a_length_share_a_plan(asked):
    def waves(x):
        return (x[:, None] * x).sin().sum(1) + torch.arange(len(x), 2 * len(x))[:4].sum()

    fitted = snugfit.fit(waves, "1MiB")
    for length in (1000, 1100, 900, 1051, 977):
        assert_close(fitted(x := torch.randn(length, dtype=torch.float64)), waves(x))
    assert len(asked.fits) == 2
