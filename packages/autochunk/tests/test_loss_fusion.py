"""A cross-entropy with hard labels becomes one pass, unless something could tell."""

import pytest
import torch
import torch.nn.functional as F

import snugfit

from .checks import check

FUSED, PLENTY = "snugfit.cross_entropy_rows", 1 << 32
BATCH, LENGTH, CLASSES = 3, 101, 211


def make_inputs(device, dtype=torch.float32):
    torch.manual_seed(0)
    labels = torch.randint(CLASSES, (BATCH, LENGTH), device=device)
    labels[0, :9] = -100
    weight = torch.rand(CLASSES, device=device).to(dtype)
    return [torch.randn(BATCH, LENGTH, CLASSES, device=device).to(dtype), labels, weight]


def flat(x, y, **options):
    return F.cross_entropy(x.flatten(0, 1), y.flatten(), **options)


def _under_autocast(x, y, w):
    with torch.autocast(x.device.type, torch.bfloat16):
        return flat(x.bfloat16(), y)


def _written_after_the_cast(x, y, w):
    wide = x.float()
    x.mul_(2)
    return flat(wide, y)


FUSES = {
    "mean": lambda x, y, w: flat(x, y),
    "weighted": lambda x, y, w: flat(x, y, weight=w),
    "weighted sum": lambda x, y, w: flat(x, y, weight=w, reduction="sum"),
    "smoothed": lambda x, y, w: flat(x, y, label_smoothing=0.3),
    "a class ignored": lambda x, y, w: flat(x, y.clamp(min=5), ignore_index=5),
    "all ignored": lambda x, y, w: flat(x, y * 0 - 100),
    "unreduced": lambda x, y, w: F.cross_entropy(x.mT, y, reduction="none"),
    "shifted": lambda x, y, w: flat(x.float()[:, :-1].contiguous(), y[:, 1:]),
    "transposed": lambda x, y, w: F.cross_entropy(x.flatten(0, 1).T, y.flatten()[:CLASSES]),
    "spelled out": lambda x, y, w: F.nll_loss(x.log_softmax(-1).float().flatten(0, 1), y.flatten()),
    "widened inside": lambda x, y, w: F.nll_loss(x.mT.log_softmax(1, torch.float32), y),
    "autocast": _under_autocast,
}
STAYS = {
    "soft labels": lambda x, y, w: F.cross_entropy(x.flatten(0, 1), x.flatten(0, 1).softmax(1)),
    "weighted and smoothed": lambda x, y, w: flat(x, y, weight=w, label_smoothing=0.3),
    "no softmax": lambda x, y, w: F.nll_loss(x.flatten(0, 1), y.flatten()),
    "softmax of the rows": lambda x, y, w: F.nll_loss(x.log_softmax(1).flatten(0, 1), y.flatten()),
    "some classes": lambda x, y, w: F.nll_loss(x.flatten(0, 1).log_softmax(1)[:, :200], y.flatten() % 200),
    "few classes": lambda x, y, w: flat(x[..., :7], y % 7),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FUSES)
def test_it_is_fused(name, dtype, device):
    def widely(*inputs):
        """Eager rounds the logarithms to the logits' precision, whatever the result's."""
        return FUSES[name](*inputs).to(torch.bfloat16 if name == "autocast" else dtype)

    outcome = check(widely, make_inputs(device, dtype), PLENTY, fuse=True)
    assert FUSED in outcome.plan.code


@pytest.mark.parametrize("name", STAYS)
def test_it_is_left_alone(name, device):
    assert FUSED not in check(STAYS[name], make_inputs(device), PLENTY, fuse=True).plan.code


def test_logits_are_not_read_after_a_write(device):
    check(_written_after_the_cast, make_inputs(device, torch.bfloat16), PLENTY, fuse=True)


def test_no_wide_copy_is_made(device):
    inputs = [
        torch.randn(8, 512, 1009, device=device).bfloat16(),
        torch.randint(1009, (8, 512), device=device),
    ]
    outcome = check(lambda x, y: flat(x.float(), y), inputs, PLENTY, fuse=True)
    assert not outcome.loops and outcome.share < 0.3


def test_two_losses_share_one_loop(device):
    def contrastive(a, b):
        logits, labels = a @ b.T, torch.arange(len(a), device=device)
        return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)

    # A small product would cost less to repeat than a loss does to merge over pieces.
    shape, budget = ((1009, 128), 1 << 21) if device == "cpu" else ((8191, 128), 1 << 27)
    outcome = check(contrastive, list(torch.randn(2, *shape, device=device)), budget)
    assert len(outcome.loops) == outcome.plan.code.count("aten.matmul") == 1


def test_labels_may_be_overwritten_afterwards(device):
    def overwriting(x, y, w):
        loss = flat(x, y)
        y.fill_(-100)
        return loss * 2

    assert FUSED in check(overwriting, make_inputs(device), PLENTY, fuse=True).plan.code


def test_a_label_out_of_range_raises():
    x, y, w = make_inputs("cpu")
    fitted = snugfit.fit(FUSES["mean"], PLENTY, fuse=True)
    with torch.no_grad():
        fitted(x, y, w)
        y[1, 1] = CLASSES
        with pytest.raises(IndexError, match=f"Target {CLASSES} is out of bounds"):
            fitted(x, y, w)
