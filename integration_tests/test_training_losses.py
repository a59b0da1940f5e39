"""Losses and dropouts that a training step has to divide."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snugfit
from training_checks import assert_same_gradients, check_step, split_dropouts, take_step

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
CLASSES = 1511


class Scored(nn.Module):
    def __init__(self, loss, device="cpu", dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix = nn.Embedding(CLASSES, 16), nn.Linear(16, 16)
        self.head, self.loss = nn.Linear(16, CLASSES, bias=False), loss
        self.head.weight = self.embed.weight
        self.to(device, dtype)

    def forward(self, tokens, labels, weights):
        return self.loss(self.head(self.mix(self.embed(tokens)).tanh()), labels, weights)


def batch(device="cpu", dtype=torch.float64):
    """Half of the first row is ignored in one run, so whole pieces are; elsewhere ever more labels are."""
    shape = 2, 499 if device == "cpu" else 4999
    tokens, labels = torch.randint(CLASSES, (2, *shape), device=device)
    labels[torch.rand(shape, device=device) < torch.linspace(0, 0.9, shape[1], device=device)] = -100
    labels[:, shape[1] // 4 : -shape[1] // 4] = -100
    return tokens, labels, torch.rand(shape, device=device, dtype=dtype)


def rows(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def by_hand(logits, labels, weights):
    picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return -(picked * (labels >= 0)).sum() / (labels >= 0).sum() + 1e-3 * logits.logsumexp(-1).square().mean()


LOSSES = {
    "mean": lambda logits, labels, weights: rows(logits, labels),
    "sum, smoothed": lambda logits, labels, weights: rows(
        logits, labels, reduction="sum", label_smoothing=0.1
    ),
    "per-token weights": lambda logits, labels, w: (
        (rows(logits, labels, reduction="none") * w.flatten()).sum() / w.sum()
    ),
    "class weights": lambda logits, labels, w: rows(logits, labels, weight=w.flatten().repeat(2)[:CLASSES]),
    "classes second": lambda logits, labels, weights: F.cross_entropy(logits.transpose(1, 2), labels),
    "by hand, with a z-loss": by_hand,
    "perplexity": lambda logits, labels, weights: rows(logits, labels).exp(),
}


@pytest.mark.parametrize("fuse", [None, False])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_in_pieces_gives_eagers_gradients(loss, fuse, device):
    plan = check_step(Scored(LOSSES[loss], device), *batch(device), share=0.1, fuse=fuse)
    assert "for start in" in plan.code


@pytest.mark.parametrize("share", [0.6, 0.1])
@pytest.mark.parametrize("loss", ["mean", "classes second"])
def test_logits_of_an_odd_vocabulary_are_padded_and_give_eagers_gradients(loss, share, device, monkeypatch):
    monkeypatch.setattr("snugfit_kernels._padded_linear.pattern._PADDED_ON", (device,))
    model = Scored(lambda logits, *rest: LOSSES[loss](logits.float(), *rest), device, torch.bfloat16)
    plan = check_step(model, *batch(device), share=share, tolerance=2e-2)
    assert loss != "mean" or "snugfit.padded_linear" in plan.code


def test_a_tied_tables_two_gradients_share_their_memory():
    torch.manual_seed(0)
    model, tokens = Scored(LOSSES["mean"]), torch.randint(CLASSES, (1, 64))
    model.embed, model.mix = nn.Embedding(CLASSES, 256).double(), nn.Linear(256, 256).double()
    model.head.weight = model.embed.weight
    expected = take_step(model, model, tokens, tokens, None).gradients
    expected = {name: 2 * gradient for name, gradient in expected.items()}
    with snugfit.watch(budget := int(1.5 * model.embed.weight.nbytes)):
        snugfit.fit(model, budget)(tokens, tokens, None).backward()
    assert_same_gradients({name: weight.grad for name, weight in model.named_parameters()}, expected)


def test_the_large_product_is_not_done_twice(request):
    # With more threads, a product this narrow is predicted to cost less than the alternative.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    plan = check_step(Scored(LOSSES["mean"]), *batch(), share=0.1)
    assert plan.code.count("head_linear = ") + plan.code.count("head_linear_1 = ") == 1


def test_a_users_loss_that_also_returns_an_accuracy(device):
    def scores(logits, labels, weights):
        hits = (logits.argmax(-1) == labels).sum() / (labels >= 0).sum()
        return rows(logits, labels), hits

    model, (tokens, labels, weights) = Scored(scores, device), batch(device)
    with torch.no_grad():
        labels[0, :50] = model.head(model.mix(model.embed(tokens[0, :50])).tanh()).argmax(-1)
    found = []

    def training(run):
        def loss(*inputs):
            found.append(run(*inputs))
            return found[-1][0]

        return take_step(loss, model, tokens, labels, weights)

    expected = training(model)
    fitted = training(snugfit.fit(model, expected.peak_bytes // 10))
    assert fitted.peak_bytes <= expected.peak_bytes // 10
    assert_same_gradients(fitted.gradients, expected.gradients)
    assert found[0][1] == found[1][1] > 0
    assert not found[1][1].requires_grad


def test_a_batch_with_no_label_gives_what_eager_gives():
    model, (tokens, labels, weights) = Scored(LOSSES["mean"]), batch()
    inputs = tokens, labels.fill_(-100), weights
    expected = take_step(model, model, *inputs)
    found = take_step(snugfit.fit(model, expected.peak_bytes // 10), model, *inputs)
    torch.testing.assert_close(
        (found.loss, found.gradients), (expected.loss, expected.gradients), equal_nan=True
    )


def test_a_hundred_pieces_lose_no_precision_in_bfloat16(device):
    """Added up in bfloat16, a weight's gradient would stop growing once it dwarfed each piece's share."""

    class Wide(nn.Sequential):
        def forward(self, x):
            return super().forward(x).float().square().mean()

    torch.manual_seed(0)
    model = Wide(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 8)).to(device, torch.bfloat16)
    x = torch.rand(60_013 if device == "cpu" else 3_000_017, 8, device=device).bfloat16()
    wide = copy.deepcopy(model).double()
    wide(x.double()).backward()
    eager = take_step(model, model, x)
    fitted = snugfit.fit(model, eager.peak_bytes // 110)
    model.zero_grad()
    loops = [
        line.split("(0, ")[1].rstrip("):").split(", ")
        for line in fitted.plan(x).code.splitlines()
        if " in range(" in line
    ]
    assert max(int(extent) // int(chunk) for extent, chunk in loops) >= 100
    found = take_step(fitted, model, x)
    for name, weight in wide.named_parameters():
        ours, theirs = ((step.gradients[name] - weight.grad).norm() for step in (found, eager))
        assert ours <= 2 * theirs + 2**-9 * weight.grad.norm()


class Attending(nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.qkv = nn.Linear(4, 12, device=device, dtype=torch.float64)

    def forward(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        weights = F.dropout((query @ key.T).softmax(-1), 0.3)
        return (weights @ value).sin().mean(), (weights == 0).double().mean()


def test_a_split_dropout_by_finite_differences(device):
    model = Attending(device)
    x = torch.randn(701 if device == "cpu" else 7001, 4, device=device, dtype=torch.float64)
    budget = len(x) ** 2 * 3 // 4  # Less than the mask alone.
    fitted = snugfit.fit(model, budget)
    assert "Dropout is split" in repr(fitted.plan(x))
    # CUDA draws a mask only with the whole input and result beside it, at 17 bytes an element here.
    roomy = len(x) ** 2 * (15 if device == "cpu" else 20)
    plan = snugfit.fit(model, roomy).plan(x)
    assert "yield" in plan.code and "Dropout is split" not in repr(plan)

    def at(step, seed=0):
        with torch.no_grad():
            model.qkv.weight += step
        torch.manual_seed(seed)
        result = fitted(x)
        with torch.no_grad():
            model.qkv.weight -= step
        return result

    with snugfit.watch(budget, device=device):
        dropped = at(0)[1]
        torch.manual_seed(0)
        fitted(x)[0].backward()
    assert abs(dropped - 0.3) < 4 * (0.21 / len(x) ** 2) ** 0.5
    assert at(0, seed=1)[1] != dropped
    gradient = model.qkv.weight.grad
    model.zero_grad()
    for step in 1e-6 * torch.randn(3, 12, 4, device=device, dtype=torch.float64):
        slope = (at(step)[0].item() - at(-step)[0].item()) / 2
        assert slope == pytest.approx((gradient * step).sum().item(), rel=1e-5)


def test_split_dropouts_give_the_gradients_of_their_masks(device):
    torch.manual_seed(0)
    layer, length = nn.TransformerEncoderLayer(16, 2, 32, device=device), 701 if device == "cpu" else 7001
    x, padding = torch.randn(length, 16, device=device), torch.arange(length, device=device) > length - 99

    def loss(x):
        return F.dropout(layer(x, src_key_padding_mask=padding) @ x.T).sin().square().mean()

    with split_dropouts():
        expected = take_step(loss, layer, x)
    layer.zero_grad()
    fitted = snugfit.fit(loss, 2 * length**2)
    assert "Dropout is split" in repr(fitted.plan(x))
    found = take_step(fitted, layer, x)
    torch.testing.assert_close(found.loss, expected.loss)
    assert_same_gradients(found.gradients, expected.gradients, 1e-4)


def test_a_split_dropout_is_the_same_in_a_second_backward():
    model, x = Attending("cpu"), torch.randn(701, 4, dtype=torch.float64)
    loss = snugfit.fit(model, len(x) ** 2 * 3 // 4)(x)[0]
    once, again = (torch.autograd.grad(loss, model.qkv.weight, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(once, again)


@pytest.mark.slow
def test_compiled(device):
    check_step(
        Scored(LOSSES["mean"], device, torch.float32),
        *batch(device, torch.float32),
        share=0.2,
        tolerance=1e-4,
        compile=True,
    )


@pytest.mark.parametrize("budget", [1 << 20, 4 << 20])
def test_padded_logits_serve_changing_lengths(budget, monkeypatch):
    monkeypatch.setattr("snugfit_kernels._padded_linear.pattern._PADDED_ON", ("cpu",))
    model = Scored(lambda logits, labels, _: rows(logits.float(), labels), dtype=torch.bfloat16)
    fitted = snugfit.fit(model, budget)
    for length in (499, 613, 777, 500, 1021):
        inputs = *torch.randint(CLASSES, (2, 2, length)), None
        expected, found = (take_step(each, model, *inputs) for each in (model, fitted))
        assert found.peak_bytes <= budget
        assert_same_gradients(found.gradients, expected.gradients, 2e-2)
        assert "snugfit.padded_linear" in fitted.plan(*inputs).code


@pytest.mark.gpu
@pytest.mark.parametrize("factor", [1.0, 0.3])
@pytest.mark.parametrize("busy_cycles", [0, 10**9])
def test_a_losss_factor_counts_however_late_the_card_tells_it(factor, busy_cycles):
    model, inputs = Scored(LOSSES["mean"], "cuda"), batch("cuda")

    def scaled(run):
        def loss(*inputs):
            result = run(*inputs) * factor
            result.register_hook(lambda _: torch.cuda._sleep(busy_cycles))
            return result

        return take_step(loss, model, *inputs)

    expected = scaled(model)
    assert_same_gradients(scaled(snugfit.fit(model, expected.peak_bytes // 10)).gradients, expected.gradients)


def test_a_product_of_changing_width_is_not_planned_again_for_its_remainder(monkeypatch):
    monkeypatch.setattr("snugfit_kernels._padded_linear.pattern._PADDED_ON", ("cpu",))
    fitted = snugfit.fit(lambda x: F.linear(x, x).tanh().sum(1), 1 << 20)
    for length in (1499, 1613, 1608, 1600, 1555):
        fitted(torch.randn(length, 16, dtype=torch.bfloat16))
    assert snugfit.report(fitted).plans == 2
