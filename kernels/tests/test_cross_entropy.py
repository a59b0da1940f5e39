"""The cross-entropy operators against their twin under autograd."""

import math

import pytest
import torch

from snugfit_kernels._cross_entropy.operator import cross_entropy_rows_twin

ours = torch.ops.snugfit

LOGITS = {
    "one": lambda m: m(1, 1),
    "short rows": lambda m: m(67, 101) * 3,
    "long rows": lambda m: m(3, 9001) * 3,
    "several blocks": lambda m: m(263, 503),
    "transposed": lambda m: m(131, 70).T,
    "sliced": lambda m: m(9, 40)[1::2, 1::3],
    "far from zero": lambda m: m(5, 50) + 1000,
}


def both_ways(run, logits, labels, smoothing=0.0):
    target = 1 - smoothing, smoothing / logits.shape[1]
    scale = torch.randn(2 * len(logits), device=logits.device)[::2]
    losses, *statistics = run(ours.cross_entropy_rows.default, logits, labels, *target, False)
    gradient = run(ours.cross_entropy_gradient.default, logits, labels, *statistics, scale, *target)
    exact = logits.double().requires_grad_()
    expected = cross_entropy_rows_twin(exact, labels, *target)
    return (losses, gradient), (expected.float(), torch.autograd.grad(expected, exact, scale)[0].to(logits))


@pytest.mark.parametrize("half", [False, True], ids=["float32", "half"])
@pytest.mark.parametrize("name", LOGITS)
def test_matches_the_twin(name, half, run, maker):
    logits = LOGITS[name](maker(run.half if half else torch.float32, run.device))
    labels = torch.randint(logits.shape[1], (2 * len(logits),), device=run.device)[::2]
    torch.testing.assert_close(*both_ways(run, logits, labels))
    if name in ("long rows", "transposed"):
        torch.testing.assert_close(*both_ways(run, logits, labels, 0.2))


def test_values_that_are_not_finite(run, maker):
    logits = maker(torch.float32, run.device)(6, 4100)
    logits[0], logits[1, :4097], logits[2, -1], logits[3, 7], logits[4, 7] = (
        *[-math.inf] * 3,
        math.inf,
        math.nan,
    )
    logits[5] = torch.finfo(torch.float32).min
    labels = torch.full((6,), 4099, device=run.device)
    torch.testing.assert_close(*both_ways(run, logits, labels), equal_nan=True)


def test_labels_are_weighed_and_checked():
    values, weight = torch.tensor([7.0, math.nan, 1.0]), torch.tensor([2.0, 3.0, 5.0])
    assert ours.weigh_labels(values, torch.tensor([2, -100, 0]), weight, 3, -100).tolist() == [35, 0, 2]
    assert ours.weigh_labels(values, torch.tensor([2, 1, 0]), None, 3, 1).tolist() == [7, 0, 1]
    for label in (-1, 3):
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            ours.weigh_labels(values, torch.tensor([0, 0, label]), None, 3, -100)


def test_bad_operands_are_named():
    logits, labels = torch.ones(3, 4), torch.zeros(3, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"got \(3, 4\), \(2,\)"):
        ours.cross_entropy_rows(logits, labels[:2], 1.0, 0.0, False)
    with pytest.raises(TypeError, match="int64 labels"):
        ours.cross_entropy_rows(logits, labels.int(), 1.0, 0.0, False)


@pytest.mark.gpu
def test_offsets_past_32_bits(maker):
    logits = torch.empty_strided((3, 100), (2**30 + 64, 1), dtype=torch.bfloat16, device="cuda")
    logits.copy_(maker(torch.bfloat16, "cuda")(3, 100))
    torch.testing.assert_close(
        *both_ways(lambda op, *args: op(*args), logits, torch.arange(3, device="cuda"))
    )


@pytest.mark.parametrize("has_bias", [False, True])
def test_padded_logits_and_their_gradient_have_aligned_rows(has_bias, device):
    torch.manual_seed(0)
    source, weight, bias = (torch.randn(shape, device=device) for shape in ((2, 3, 5), (67, 5), (67,)))
    operands = source, weight, bias if has_bias else None
    logits, labels = ours.padded_linear(*operands), torch.randint(67, (6,), device=device)
    torch.testing.assert_close(logits, torch.nn.functional.linear(*operands))
    rows = logits.view(6, 67)
    _, *statistics = ours.cross_entropy_rows(rows, labels, 1.0, 0.0, False)
    gradient = ours.cross_entropy_gradient(rows, labels, *statistics, torch.ones(6, device=device), 1.0, 0.0)
    torch.testing.assert_close(gradient, rows.softmax(1) - torch.nn.functional.one_hot(labels, 67))
    assert rows.stride() == gradient.stride() == (72, 1)
    for left, right in ((gradient, weight), (gradient.T, source.view(6, 5))):
        torch.testing.assert_close(ours.padded_linear(left, right.T, None), left @ right)


def test_the_last_few_classes_are_not_rounded_away(device):
    """Each row loses little, but a bias's gradient sums the rows."""
    torch.manual_seed(0)
    gradient = torch.empty(4096, 72, dtype=torch.bfloat16, device=device)[:, :65].normal_()
    gradient[:, -1], weight = 0.005, torch.randn(16, 65, device=device).bfloat16()
    weight[:, -1] = 1
    error = ours.padded_linear(gradient, weight, None).double() - gradient.double() @ weight.double().T
    assert error.mean().abs() < 0.0005
