"""The usual loop under accelerate gives the plain losses, wherever `snugfit.fit` stands in it."""

import os
import pickle
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import snugfit
from real_ranks import on_ranks

accelerate = pytest.importorskip("accelerate")
from safetensors.torch import load_file  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
slow = pytest.mark.slow
CLOSE = {"rtol": 1e-3, "atol": 1e-4, "check_device": False}
ACTIVATIONS, WHOLE = {"budget": 1_500_000}, {"device_budget": 2_000_000}
WORDS = 1009


class Model(nn.Module):
    """A narrow one has 2 MB of logits for 503 rows. A wide one has 9 MB of weights, gradients and state."""

    def __init__(self, is_wide):
        super().__init__()
        torch.manual_seed(0)
        width, layers = (256, 8) if is_wide else (16, 1)
        self.embed, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        inner = [each for _ in range(layers) for each in (nn.Linear(width, width), nn.Tanh())]
        self.body = nn.Sequential(nn.Linear(16, width), *inner, nn.Linear(width, 16))

    def forward(self, ids, labels):
        hidden = self.body(self.embed(ids))
        return {"loss": nn.functional.cross_entropy(self.head(hidden), labels), "hidden": hidden.detach()}


def forget_settings():
    """accelerate keeps them in the process."""
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


@contextmanager
def new_accelerator(device="cpu", precision="no", **options):
    forget_settings()
    try:
        is_emulated = precision == "fp16" and device == "cpu"
        made = accelerate.Accelerator(cpu=device == "cpu", mixed_precision=precision, **options)
        if is_emulated:  # It has no loss scaling on the CPU, but torch has.
            made.native_amp, made.scaler = True, torch.amp.GradScaler("cpu")
        yield made
    finally:
        forget_settings()


def prepared(accelerator, where, options, count=4):
    is_wide = "device_budget" in options
    model, rows = Model(is_wide), 31 if is_wide else 503
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    ids = torch.randint(WORDS, (count * rows,), generator=torch.Generator().manual_seed(1))

    def fit(model, optimizer):
        return snugfit.fit(model, **options, **({"optimizer": optimizer} if is_wide else {}))

    if where == "accelerator":
        assert snugfit.fit(accelerator, **options) is accelerator
    model = fit(model, optimizer) if where == "before" else model
    model, optimizer, *rest = accelerator.prepare(
        model, optimizer, DataLoader(TensorDataset(ids, ids % 7), rows), scheduler
    )
    return fit(model, optimizer) if where == "after" else model, optimizer, *rest


def train(accelerator, model, optimizer, loader, scheduler, step_budget=None):
    seen = []
    for batch in loader:
        with accelerator.accumulate(model):
            with snugfit.watch(step_budget, device=accelerator.device):
                result = model(*batch)
                accelerator.backward(result["loss"])
            assert result["hidden"].dtype is torch.float32
            if accelerator.sync_gradients:
                seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.05).item())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            seen += [accelerator.gather(result["loss"].detach()).mean().item(), optimizer.step_was_skipped]
    return torch.tensor(seen)


def outcome(accelerator, where, options, count=4):
    model, *rest = prepared(accelerator, where, options, count)
    budgets = options if where else {}
    with snugfit.watch(budgets.get("device_budget"), device=accelerator.device):
        seen = train(accelerator, model, *rest, budgets.get("budget"))
    if "device_budget" in budgets:
        assert model.offload_plan.host_bytes
    return seen, accelerator.get_state_dict(model)


def compare(where, options, device="cpu", precision="no", close=CLOSE):
    results = []
    for each in (where, None):
        with new_accelerator(device, precision, gradient_accumulation_steps=2) as accelerator:
            results.append(outcome(accelerator, each, options, 4 if precision != "fp16" else 8))
    assert_close(*(each if precision == "no" else each[0] for each in results), **close)
    return results[0]


@pytest.mark.parametrize("options", [ACTIVATIONS, WHOLE], ids=["budget", "device_budget"])
@pytest.mark.parametrize(
    "where", ["accelerator", pytest.param("before", marks=slow), pytest.param("after", marks=slow)]
)
def test_the_loop_stays_as_it_is(where, options, device):
    compare(where, options, device)


@pytest.mark.parametrize("options", [ACTIVATIONS, WHOLE], ids=["budget", "device_budget"])
@pytest.mark.parametrize("where", ["accelerator", "before", "after"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@slow
def test_mixed_precision(precision, where, options, device):
    options = {name: each * 3 // 2 if name == "device_budget" else each for name, each in options.items()}
    seen, _ = compare(where, options, device, precision, {"rtol": 5e-2, "atol": 0, "equal_nan": True})
    assert seen[-1] == 0, "the last step was skipped"


def test_states_go_both_ways_and_what_is_saved_is_plain(tmp_path, device):
    def resumed(first, second):
        with new_accelerator(device) as accelerator:
            train(accelerator, *prepared(accelerator, first, WHOLE, 2))
            accelerator.save_state(tmp_path / "state")
        assert not any(b"snugfit" in each.read_bytes() for each in (tmp_path / "state").iterdir())
        with new_accelerator(device) as accelerator:
            parts = prepared(accelerator, second, WHOLE, 2)
            accelerator.load_state(tmp_path / "state")
            seen = train(accelerator, *parts)
            accelerator.load_state(tmp_path / "state")  # The state is in chunks by now.
            assert_close(train(accelerator, *parts), seen, **CLOSE)
            accelerator.save_model(parts[0], tmp_path / "model")
        return seen, load_file(tmp_path / "model" / "model.safetensors")

    expected = resumed(None, None)
    assert_close(resumed("accelerator", None), expected, **CLOSE)
    assert_close(resumed(None, "accelerator"), expected, **CLOSE)


@pytest.mark.parametrize("where", ["accelerator", "before", "after"])
def test_an_unwrapped_model_is_still_fitted(where):
    ids = torch.arange(503)
    with new_accelerator(precision="bf16") as accelerator, torch.no_grad():
        model = accelerator.unwrap_model(
            prepared(accelerator, where, ACTIVATIONS)[0], keep_fp32_wrapper=False
        )
        with snugfit.watch(ACTIVATIONS["budget"]):
            found = model(ids, ids)
        assert isinstance(model, Model)
        assert_close(
            [found, pickle.loads(pickle.dumps(model))(ids, ids)], 2 * [Model(False)(ids, ids)], **CLOSE
        )


def test_the_models_of_one_prepare_share_the_device(device):
    def distil(accelerator, student, teacher, is_plain=False):
        optimizer, ids = torch.optim.SGD(student.parameters(), 0.1), torch.arange(31, device=device)
        student, teacher, optimizer = accelerator.prepare(student, teacher.requires_grad_(False), optimizer)
        for _ in range(2):
            accelerator.backward(student(ids, teacher(ids, ids)["hidden"].argmax(-1))["loss"])
            if is_plain:
                accelerator.clip_grad_norm_(student.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return student

    with new_accelerator(device) as accelerator:
        expected = distil(accelerator, Model(True), Model(True), is_plain=True)
    models = Model(True), Model(True)
    with new_accelerator(device) as accelerator, snugfit.watch(WHOLE["device_budget"], device=device):
        found = distil(snugfit.fit(accelerator, **WHOLE, max_grad_norm=0.1), *models)
    assert_close(found.state_dict(), expected.state_dict(), **CLOSE)


def test_what_cannot_work_is_refused_by_name():
    model = Model(False)
    one, other = (torch.optim.SGD(each.parameters()) for each in (model.head, model.body))
    with new_accelerator() as accelerator:
        with pytest.raises(ValueError, match="its prepare is given the optimizer"):
            snugfit.fit(accelerator, optimizer=one)
        with pytest.raises(ValueError, match="lots"):
            snugfit.fit(accelerator, "lots")
        snugfit.fit(accelerator, **WHOLE)
        with pytest.raises(snugfit.SnugfitError, match="prepare was given 2"):
            accelerator.prepare(model, one, other)
        accelerator.prepare(model)
        with pytest.raises(snugfit.SnugfitError, match="prepared without its model"):
            accelerator.prepare(one)
        with pytest.raises(snugfit.SnugfitError, match="models of an earlier call"):
            accelerator.prepare(Model(False))
        with pytest.raises(snugfit.SnugfitError, match="Fit it before prepare"):
            snugfit.fit(accelerator, **ACTIVATIONS)
    with (
        new_accelerator(dynamo_backend="eager") as accelerator,
        pytest.raises(snugfit.SnugfitError, match="dynamo"),
    ):
        snugfit.fit(accelerator)


def on_each_rank(folder):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    for where in ("accelerator", "before", "after"):
        compare(where, ACTIVATIONS)
    _, weights = compare("accelerator", WHOLE)
    for where in ("before", "after"):
        with pytest.raises(snugfit.SnugfitError, match=r"snugfit.fit\(Accelerator\(\), device_budget"):
            compare(where, WHOLE)
    with new_accelerator() as accelerator:
        assert accelerator.num_processes == 2
        train(accelerator, *(parts := prepared(accelerator, "accelerator", WHOLE)))
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        expected = train(accelerator, *parts)
    with new_accelerator() as accelerator:
        parts = prepared(accelerator, None, WHOLE)
        accelerator.load_state(folder)
        assert_close(train(accelerator, *parts), expected, **CLOSE)
    return weights


@slow
def test_two_ranks_learn_what_plain_ddp_does(tmp_path):
    assert_close(*on_ranks(2, on_each_rank, str(tmp_path)), rtol=0, atol=0)
