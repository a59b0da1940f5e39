"""`fit` with a `device_budget`, a `device` or an `optimizer`: one call answers for all of the device."""

from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn, optim
from torch.testing import assert_close

import snugfit
from offload_models import engine_of, net, take_steps, tokens
from real_ranks import on_ranks
from snugfit import BudgetError, SnugfitError
from snugfit.internal.devices import CPU, addressable, host_zeros
from snugfit_elixir_chunk import load_training_state, save_training_state
from snugfit_fx_tracing import LazyInitContext
from whole_device import CLOSE, adamw, is_plain

TIGHT, ROOMY = 700_000, 50_000_000


class Sorting(nn.Module):
    """No loop gets past a sort of everything, so its minimum is high, and quick to find."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(101, 48)

    def forward(self, tokens):
        return self.embed(tokens).flatten().sort().values.sin().mean()


def state_on_host(model):
    return sum(not each.places.state for each in engine_of(model).bundles)


def steps(model, optimizer, batches, max_grad_norm=None):
    for batch in batches:
        model(batch).backward()
        norm = max_grad_norm and nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm).item()
        optimizer.step()
        optimizer.zero_grad()
    return norm


@pytest.mark.parametrize(
    ("budget", "kind"), [(TIGHT, optim.AdamW), (1_000_000, optim.RMSprop), (ROOMY, optim.AdamW)]
)
def test_a_released_model_goes_on_plainly(budget, kind, device):
    model, plain, batches = net(), net(), [tokens(at) for at in range(4)]
    optimizer, reference = (kind(each.parameters(), 1e-3, eps=1e-4) for each in (model, plain))
    fitted = snugfit.fit(model, device_budget=budget, device=device, optimizer=optimizer)
    steps(fitted, optimizer, batches[:2])
    fitted(batches[2]).backward()
    assert is_plain(model) == (budget == ROOMY)
    fitted.release_device()
    assert is_plain(model) and type(optimizer) is kind and all(each.is_cpu for each in model.parameters())
    steps(model, optimizer, batches[3:])
    steps(fitted, optimizer, batches[:1])
    steps(plain, reference, batches[:2])
    plain(batches[2]).backward()
    steps(plain, reference, [batches[3], batches[0]])
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)


@pytest.mark.parametrize("budget", [TIGHT, ROOMY])
def test_a_model_that_was_frozen_for_inference_trains_once_it_is_released(budget):
    fitted = snugfit.fit(model := net(), device_budget=budget // 3)
    fitted(tokens(0))
    assert not any(each.requires_grad for each in model.parameters())
    fitted.release_device()
    assert is_plain(model) and all(each.requires_grad for each in model.parameters())


@pytest.mark.parametrize("budget", [TIGHT, ROOMY])
def test_the_first_call_may_come_from_the_closure_of_a_step_that_was_kept(budget):
    def closure_of(model, optimizer, at):
        optimizer.zero_grad()
        (loss := model(tokens(at))).backward()
        if model is plain:
            nn.utils.clip_grad_norm_(plain.parameters(), 1e-3)
        return loss

    model, plain = net(), net()
    optimizer, reference = adamw(model), adamw(plain)
    fitted = snugfit.fit(model, device_budget=budget, optimizer=optimizer, max_grad_norm=1e-3)
    step = optimizer.step
    for at in range(2):
        found = step(partial(closure_of, fitted, optimizer, at))
        assert_close(found, reference.step(partial(closure_of, plain, reference, at)), **CLOSE)
    assert is_plain(model) == (budget == ROOMY)
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)


@pytest.mark.parametrize("budget", [TIGHT, 2_800_000, ROOMY])
def test_the_loop_stays_as_it_is(budget, device):
    model, plain, batches = net(), net().to(device), [tokens(at, device=device) for at in range(4)]
    optimizer = adamw(model)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    with snugfit.watch(budget, device=device) as usage:
        model = snugfit.fit(model, device_budget=budget, optimizer=optimizer, max_grad_norm=0.5)
        steps(model, optimizer, batches)
        scheduler.step()
    assert steps(plain, adamw(plain), batches, 0.5) == pytest.approx(optimizer.grad_norm, rel=1e-3)
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)
    assert usage.peak_bytes <= model.offload_plan.device_bytes <= budget
    assert is_plain(model) == (budget > TIGHT) == (model.offload_plan.host_bytes == 0)
    assert "optimizer state" in repr(model.plan(batches[0]))


@pytest.mark.parametrize("make", [adamw, lambda model: optim.Adafactor(model.parameters())])
def test_what_all_fits_is_left_alone(make, device):
    model, plain = net(), net().to(device)
    fitted = snugfit.fit(model, device=device, optimizer=(optimizer := make(model)))
    assert take_steps(fitted, optimizer) == take_steps(plain, reference := make(plain), device=device)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert is_plain(model) and type(optimizer) is type(reference)


@pytest.mark.parametrize("trains", [False, True])
def test_a_resident_model_is_traced_as_often_as_a_fitted_one(trains, asked):
    def captures(fitted):
        counts, asked.captures = [], 0
        for length in (11, 11, 13, 12):
            fitted(tokens(length=length))
            counts.append(asked.captures)
        return counts

    model, plain = net(layers=1), net(layers=1).requires_grad_(trains)
    found = captures(snugfit.fit(model, device_budget=ROOMY, optimizer=adamw(model) if trains else None))
    assert found == captures(snugfit.fit(plain, ROOMY)) and found[0] == 1 and is_plain(model)


def test_a_model_that_was_built_in_inference_mode_runs_outside_it():
    with torch.inference_mode():
        expected = (model := net(layers=1))(tokens())
    assert_close(snugfit.fit(model, device_budget=ROOMY)(tokens()), expected)


def test_an_argument_on_the_host_takes_no_room_from_plain_state():
    class Reading(nn.Linear):
        def forward(self, x, cache):
            return super().forward(x) + cache[:8]

    cache = addressable(host_zeros(4 * TIGHT, torch.uint8, CPU), CPU, torch.float32)
    with snugfit.watch(TIGHT):
        snugfit.fit(model := Reading(8, 8), device_budget=TIGHT)(torch.ones(8), cache)
    assert is_plain(model)


@pytest.mark.parametrize("accumulates", [pytest.param(False, marks=pytest.mark.slow), True])
def test_plain_state_counts_against_the_budget(accumulates):
    """The activations must shrink by what the weights, the gradients and the optimizer's state take."""
    budget, batch = 4_000_000, tokens(rows=40, length=29)
    with snugfit.watch(budget):
        model = net()
        model = snugfit.fit(model, device_budget=budget, host_budget=0, optimizer=(optimizer := adamw(model)))
        for step in range(4):
            model(batch).backward()
            if step % 2 or not accumulates:
                optimizer.step(), optimizer.zero_grad()
    assert is_plain(model) and model.plan(batch).eager_peak_bytes > budget


class Selecting(nn.Module):
    """Its state is large beside its work, so moving that takes longer than running layers again."""

    def __init__(self, selects):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.selects = nn.ModuleList(nn.Embedding(40_000, 16) for _ in range(8)), selects

    def forward(self, tokens):
        x = sum(table(tokens) for table in self.tables)
        x = (x[tokens > 9] if self.selects else x).float()
        for _ in range(48):
            x = x.sin()
        return x.square().mean()


@pytest.mark.parametrize(
    ("dtype", "selects"), [(torch.bfloat16, False), (torch.float32, True)], ids=["no masters", "a selection"]
)
def test_plain_state_stays_where_a_plan_beside_it_is_faster(dtype, selects):
    model, batch = Selecting(selects).to(dtype), torch.randint(40_000, (10_007,))
    weights, optimizer = (
        sum(x.nbytes for x in model.parameters()),
        optim.AdamW(model.parameters(), fused=True),
    )
    with snugfit.watch((budget := 4 * weights + 8_000_000) - weights):
        steps(fitted := snugfit.fit(model, device_budget=budget, optimizer=optimizer), optimizer, [batch] * 2)
    assert is_plain(model) and fitted.plan(batch).eager_peak_bytes > budget - 3 * weights


@pytest.mark.slow
def test_a_larger_call_drives_plain_state_to_the_host(device):
    model, plain = net(), net().to(device)
    batches = [tokens(at, rows, 29, device) for at, rows in enumerate([1, 1, 150, 1])]
    fitted = snugfit.fit(
        model, device_budget=2_600_000, optimizer=(optimizer := adamw(model)), max_grad_norm=1
    )
    steps(fitted, optimizer, batches[:2])
    assert is_plain(model)
    steps(fitted, optimizer, batches[2:])
    steps(plain, adamw(plain), batches, 1)
    assert not is_plain(model) and fitted.offload_plan.host_bytes
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)


def test_state_moves_back_once_the_calls_are_small(device):
    model, plain, budget = net(), net().to(device), 2_600_000
    large, small = tokens(0, 150, 29, device), [tokens(at, 1, 29, device) for at in range(20)]
    with snugfit.watch(budget, device=device):
        model = snugfit.fit(model, device_budget=budget, optimizer=(optimizer := adamw(model)))
        steps(model, optimizer, [large, *small[:3]])
        assert state_on_host(model)
        steps(model, optimizer, small[3:])
        assert not state_on_host(model)
        steps(model, optimizer, [large, *small[:10]])
        assert state_on_host(model), "it came back too early once, so it waits for longer"
    steps(plain, adamw(plain), [large, *small, large, *small[:10]])
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE | {"atol": 1e-4})


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_refusal_changes_nothing_and_its_minimum_works(has_trained, device):
    model, plain, huge = Sorting(), Sorting().to(device), tokens(0, 60, 29, device)
    optimizer, reference = adamw(model), adamw(plain)
    fitted = snugfit.fit(model, device_budget=TIGHT, optimizer=optimizer)
    for pair in [(fitted, optimizer), (plain, reference)] * has_trained:
        take_steps(*pair, device=device)
    with pytest.raises(BudgetError, match="smallest device_budget") as refusal:
        fitted(huge)
    assert is_plain(model) and type(optimizer) is optim.AdamW
    assert model.embed.weight.device.type == (device if has_trained else "cpu")
    fitted = snugfit.fit(model, device_budget=refusal.value.minimum_bytes, optimizer=optimizer)
    steps(fitted, optimizer, [huge]), steps(plain, reference, [huge])
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)


@pytest.mark.parametrize("budget", [300_000, ROOMY])
def test_inference_moves_the_inputs_and_streams_what_does_not_fit(budget, device):
    model, expected = net(), net()(tokens())
    with snugfit.watch(budget, device=device):
        fitted = snugfit.fit(model, device=device, device_budget=budget).to(device).eval()
        found = [fitted(tokens()) for _ in range(2)]
    assert_close(found, [expected.to(device)] * 2)
    assert not found[0].requires_grad and is_plain(model) == (budget == ROOMY)


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("budget", [1_000_000, ROOMY])
def test_generate_may_be_the_first_call(budget, device):
    torch.manual_seed(0)
    sizes = {"vocab_size": 211, "hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=4)).eval()
    expected = model.generate(tokens(rows=1), max_new_tokens=4, do_sample=False)
    fitted = snugfit.fit(model, device=device, device_budget=budget)
    assert fitted.generate(tokens(rows=1), max_new_tokens=4, do_sample=False).tolist() == expected.tolist()
    assert is_plain(model) == (budget == ROOMY)


def test_a_first_call_that_evaluates_leaves_room_for_training(device):
    model, plain = net(), net().to(device)
    with snugfit.watch(TIGHT, device=device):
        model = snugfit.fit(model, device_budget=TIGHT, optimizer=(optimizer := adamw(model)))
        with torch.inference_mode():
            model(tokens(device=device))
        found = take_steps(model, optimizer, device=device)
    assert found == pytest.approx(take_steps(plain, adamw(plain), device=device), rel=1e-4)


def test_a_lazy_model_computes_in_another_dtype(device):
    def trained(wrap):
        with LazyInitContext():
            model = net()
        return take_steps(*wrap(model, adamw(model)), device=device)

    options = {"device_budget": ROOMY, "dtype": torch.bfloat16}
    found = trained(lambda model, own: (snugfit.fit(model, optimizer=own, **options), own))
    assert found == trained(lambda *pair: snugfit.offload(*pair, tokens(device=device), **options))


@pytest.mark.parametrize("budget", [TIGHT, ROOMY])
def test_a_run_resumes_before_its_first_call(budget, device, tmp_path):
    def started(seed):
        optimizer = adamw(model := net(seed=seed))
        return snugfit.fit(model, device=device, device_budget=budget, optimizer=optimizer), optimizer

    take_steps(*(first := started(0)), device=device)
    save_training_state(tmp_path, *first)
    load_training_state(tmp_path, *(second := started(1)))
    assert take_steps(*second, device=device) == pytest.approx(take_steps(*first, device=device), rel=1e-5)


def test_state_that_cannot_be_offloaded_runs_where_it_fits_and_is_otherwise_named():
    def fitted(budget):
        optimizer = optim.LBFGS((model := net(layers=1)).parameters(), max_iter=2)
        return snugfit.fit(model, device_budget=budget, optimizer=optimizer), optimizer

    with pytest.raises(SnugfitError, match=r"LBFGS.*closure"):
        fitted(ROOMY)[0](tokens())
    model = net()
    model.extra = nn.Parameter(torch.ones(3, dtype=torch.complex64))
    take_steps(snugfit.fit(model, device_budget=ROOMY, optimizer=(optimizer := adamw(model))), optimizer)
    with pytest.raises(SnugfitError, match="'extra' cannot be offloaded"):
        snugfit.fit(model, device_budget=TIGHT, optimizer=optimizer)(tokens())


def test_plain_state_stays_until_the_backward_pass_that_needs_it(tmp_path):
    model, plain = net(), net()
    loss = (fitted := snugfit.fit(model, optimizer=(optimizer := adamw(model))))(tokens())
    with pytest.raises(SnugfitError, match="waits for its backward pass"):
        save_training_state(tmp_path, fitted, optimizer)
    loss.backward(), plain(tokens()).backward()
    save_training_state(tmp_path, fitted, optimizer)
    assert_close(model.head.weight.grad.clone(), plain.head.weight.grad)


def test_a_model_that_is_fitted_again_has_only_its_new_options():
    model, plain = net(), net()
    optimizer, reference = adamw(model), adamw(plain)
    for norm in (1e-3, None):
        steps(snugfit.fit(model, optimizer=optimizer, max_grad_norm=norm), optimizer, [tokens()])
        steps(plain, reference, [tokens()], norm)
    assert_close(model.state_dict(), plain.state_dict())


def on_each_rank():
    model, plain, rank = net(), net(), torch.distributed.get_rank()
    model = snugfit.fit(model, optimizer=(optimizer := adamw(model)))
    steps(model, optimizer, [tokens(rank)])
    steps(plain, adamw(plain), [torch.cat([tokens(0), tokens(1)])])
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)


def test_ranks_average_their_gradients_even_where_all_fits():
    on_ranks(2, on_each_rank)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": torch.bfloat16}, ValueError, "need a device_budget"),
        ({"device": "cpu", "max_grad_norm": 1}, ValueError, "needs an optimizer"),
        ({"optimizer": optim.SGD}, TypeError, "must be an instance"),
        ({"optimizer": adamw(net())}, SnugfitError, "not the model's"),
        ({"device_budget": "lots"}, SnugfitError, "device_budget"),
        ({"device": "cuda:99"}, SnugfitError, "no device cuda:99"),
        ({"device": "meta"}, SnugfitError, "CUDA or the CPU"),
    ],
)
def test_bad_options_are_named_at_once(options, error, message):
    with pytest.raises(error, match=message):
        snugfit.fit(net(), **options)


def test_a_function_has_no_state_to_place():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        snugfit.fit(torch.sin, device="cpu")
