"""Attention that is spelled out becomes one call, unless something could tell."""

import math

import pytest
import torch
import torch.nn.functional as F

import snugfit

from .checks import check, run

FUSED, PLENTY = "snugfit.attention", 1 << 32
BATCH, HEADS, QUERIES, KEYS, WIDTH = 2, 3, 37, 41, 8


def make_inputs(device, dtype=torch.float32):
    """Query, key, value, a bias for each head, and a mask of the keys to keep."""
    torch.manual_seed(0)
    shapes = [(BATCH, HEADS, length, WIDTH) for length in (QUERIES, KEYS, KEYS)] + [(HEADS, QUERIES, KEYS)]
    keep = torch.rand(BATCH, 1, 1, KEYS, device=device) > 0.3
    return [*(torch.randn(shape, device=device).to(dtype) for shape in shapes), keep]


def _folded(q, k, v, bias, keep):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2))
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def _folded_with_mask(q, k, v, bias, keep):
    scores = torch.bmm(q.flatten(0, 1) * 0.3, k.flatten(0, 1).mT).view(BATCH, HEADS, QUERIES, KEYS)
    scores = (scores + bias).masked_fill(~keep, -1e4).view(-1, QUERIES, KEYS)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def _baddbmm(beta):
    def attend(q, k, v, bias, keep):
        addend = bias.repeat(BATCH, 1, 1) if beta else q.new_full((1, 1, 1), math.nan)
        scores = torch.baddbmm(addend, q.flatten(0, 1), k.flatten(0, 1).mT, beta=beta, alpha=0.3)
        return scores.softmax(-1).bmm(v.flatten(0, 1))

    return attend


def _einsum(q, k, v, bias, keep):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.3 + bias).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def _in_place(q, k, v, bias, keep):
    scores = q @ k.mT
    scores /= 3
    scores += bias
    scores.masked_fill_(~keep, -math.inf)
    return scores.softmax(-1) @ v


def _tensor_constants(q, k, v, bias, keep):
    scores = q @ k.mT / torch.full([], WIDTH**0.5, dtype=q.dtype, device=q.device)
    lowest = torch.full([], torch.finfo(q.dtype).min, dtype=q.dtype, device=q.device)
    return torch.where(keep, scores, lowest).softmax(-1) @ v


SPELLINGS = {
    "plain": lambda q, k, v, bias, keep: (q @ k.mT).softmax(-1) @ v,
    "scale after": lambda q, k, v, bias, keep: F.softmax(q @ k.transpose(-1, -2) / 3, dim=3) @ v,
    "scale before": lambda q, k, v, bias, keep: ((0.3 * q) @ k.mT).softmax(-1) @ v,
    "scale on both": lambda q, k, v, bias, keep: ((q * 0.6) @ (k * 0.6).mT).softmax(-1) @ v,
    "scaled bias": lambda q, k, v, bias, keep: ((bias + q @ k.mT) * 0.3).softmax(-1) @ v,
    "three biases": lambda q, k, v, bias, keep: (q @ k.mT + bias + bias[0, 0] + bias[:, :1]).softmax(-1) @ v,
    "additive mask": lambda q, k, v, bias, keep: (q @ k.mT + (keep.to(q.dtype) - 1) * 1e9).softmax(-1) @ v,
    "masked_fill": lambda q, k, v, bias, keep: (q @ k.mT).masked_fill(~keep, -math.inf).softmax(-1) @ v,
    "scaled fill": lambda q, k, v, bias, keep: ((q @ k.mT).masked_fill(keep, -2.0) / 4).softmax(-1) @ v,
    "bias after -inf": lambda q, k, v, bias, keep: ((q @ k.mT).where(keep, -math.inf) + bias).softmax(-1) @ v,
    "where, reversed": lambda q, k, v, bias, keep: torch.where(keep, -1e4, q @ k.mT).softmax(-1) @ v,
    "two masks": lambda q, k, v, bias, keep: (
        (q @ k.mT).masked_fill(~keep, -1e4).masked_fill(bias > 1, -1e4).softmax(-1) @ v
    ),
    "float32 softmax": lambda q, k, v, bias, keep: (
        (q @ k.mT + bias).softmax(-1, torch.float32).to(q.dtype) @ v
    ),
    "float32 scores": lambda q, k, v, bias, keep: (
        ((q @ k.mT).float() + bias.float()).softmax(-1).type_as(v) @ v
    ),
    "dropout off": lambda q, k, v, bias, keep: F.dropout((q @ k.mT).softmax(-1), 0.5, training=False) @ v,
    "shared keys": lambda q, k, v, bias, keep: (q @ k[:, :1].mT).softmax(-1) @ v[:, :1],
    "shared queries": lambda q, k, v, bias, keep: (q[0] @ k.mT).softmax(-1) @ v[..., :5],
    "no batch": lambda q, k, v, bias, keep: (q[0, 0] @ k[0, 0].T).softmax(1) @ v[0, 0],
    "heads in the batch": _folded,
    "heads in the batch, masked": _folded_with_mask,
    "baddbmm": _baddbmm(0.5),
    "baddbmm that ignores its addend": _baddbmm(0),
    "einsum": _einsum,
    "in place": _in_place,
    "tensor constants": _tensor_constants,
}


def _weights_returned(q, k, v, bias, keep):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def _weights_reused(q, k, v, bias, keep):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights @ k


def _scores_reused(q, k, v, bias, keep):
    scores = q @ k.mT
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def _key_written(q, k, v, bias, keep):
    weights = (q @ k.mT).softmax(-1)
    k.mul_(2)
    return weights @ v


def _scores_written_through_a_view(q, k, v, bias, keep):
    scores = q @ k.mT
    scores[..., 0] = 3.0
    return scores.softmax(-1) @ v


LOOKALIKES = {
    "weights returned": _weights_returned,
    "weights reused": _weights_reused,
    "scores reused": _scores_reused,
    "key written": _key_written,
    "scores written through a view": _scores_written_through_a_view,
    "dropout on": lambda q, k, v, bias, keep: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v,
    "softmax over queries": lambda q, k, v, bias, keep: (q @ k.mT).softmax(-2) @ v,
    "weights transposed": lambda q, k, v, bias, keep: (q @ k.mT).softmax(-1).mT @ q,
    "capped scores": lambda q, k, v, bias, keep: (q @ k.mT).tanh().softmax(-1) @ v,
    "scores as divisor": lambda q, k, v, bias, keep: torch.div(2, q.abs() @ k.abs().mT).softmax(-1) @ v,
    "bias after a finite fill": lambda q, k, v, bias, keep: (
        ((q @ k.mT).where(keep, 0.0) + bias).softmax(-1) @ v
    ),
    "two fills": lambda q, k, v, bias, keep: (q @ k.mT).where(keep, 0.0).where(bias > 0, 1.0).softmax(-1) @ v,
    "weighted bias": lambda q, k, v, bias, keep: torch.add(bias, q @ k.mT, alpha=2).softmax(-1) @ v,
    "scores through float8": lambda q, k, v, bias, keep: (
        (q @ k.mT).to(torch.float8_e4m3fn).float().softmax(-1) @ v
    ),
    "weights through bfloat16": lambda q, k, v, bias, keep: (q @ k.mT).softmax(-1).bfloat16().float() @ v,
    "a softmax that narrows": lambda q, k, v, bias, keep: (q @ k.mT).softmax(-1, torch.half).float() @ v,
    "a float64 bias": lambda q, k, v, bias, keep: (q @ k.mT + (bias.double() + 1e9)).softmax(-1).float() @ v,
    "half scores that overflow": lambda q, k, v, bias, keep: (
        ((q.half() @ k.half().mT).float() + (bias - 1e5)).half().softmax(-1) @ v.half()
    ),
    "bias that widens": lambda q, k, v, bias, keep: (q[:, :1] @ k[:, :1].mT + bias).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_usual_spelling_becomes_one_call(name, device):
    code = check(SPELLINGS[name], make_inputs(device), PLENTY, fuse=True).plan.code
    assert code.count(FUSED) == 1 and "softmax" not in code


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_left_alone(name, device):
    assert FUSED not in check(LOOKALIKES[name], make_inputs(device), PLENTY, fuse=True).plan.code


def test_a_scale_is_not_folded_in_past_a_write(device):
    def attend(q, k, v, bias, keep):
        scaled = q * 0.3
        q.zero_()
        return (scaled @ k.mT).softmax(-1) @ v

    assert FUSED in check(attend, make_inputs(device), PLENTY, fuse=True).plan.code


@pytest.mark.parametrize(
    ("fuse", "budget", "fused"),
    [(None, PLENTY, False), (None, "min", True), (True, PLENTY, True), (False, "min", False)],
)
def test_the_fuse_option(fuse, budget, fused, device):
    inputs = [torch.randn(2, 701, 4, device=device) for _ in "qkv"]
    outcome = check(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, inputs, budget, fuse=fuse)
    assert (FUSED in outcome.plan.code) == fused


@pytest.mark.parametrize("name", SPELLINGS)
def test_bfloat16_is_at_most_twice_as_wrong_as_eager(name, device):
    attend, inputs = SPELLINGS[name], make_inputs(device, torch.bfloat16)
    exact = attend(*(each.double() if each.is_floating_point() else each for each in inputs))
    fitted = snugfit.fit(attend, PLENTY, fuse=True)
    (found,), eager = run(fitted, inputs, device).outputs, attend(*inputs)
    rounding = exact.abs().max() * torch.finfo(torch.bfloat16).eps / 2
    assert found.dtype == torch.bfloat16
    assert (found - exact).abs().max() <= 2 * (eager - exact).abs().max() + rounding
    with torch.no_grad():
        assert FUSED in fitted.plan(*inputs).code
