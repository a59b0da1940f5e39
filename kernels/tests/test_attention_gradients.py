"""Every route of attention's backward gives what autograd gives for the twin."""

import math

import pytest
import torch

from snugfit_kernels import attention, attention_twin
from snugfit_kernels._attention.gradients import pull_back

ours = torch.ops.snugfit


def by_autograd(function, call, gradient, dtype=None):
    leaves = [each.detach().to(dtype).requires_grad_() for each in (*call[:3], *call[3])]
    result = function(*leaves[:3], leaves[3:], *call[4:])
    return torch.autograd.grad(result, leaves, gradient.to(dtype))


def by_operators(run, call, gradient):
    saved = run(ours.attention_with_statistics.default, *call) if run.is_triton else ()
    leaves = (*call[:3], *call[3])
    found = pull_back(run, gradient, call, saved, [True] * len(leaves))
    return [each.sum_to_size(leaf.shape) for each, leaf in zip(found, leaves, strict=True)]


def assert_as_accurate_as_eager(found, call, gradient):
    eager, exact = (by_autograd(attention_twin, call, gradient, dtype) for dtype in (None, torch.float64))
    for ours, theirs, true in zip(found, eager, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        # A gradient that cancels to nothing is still a sum of rounded terms of about the size of one.
        terms = (gradient.numel() / gradient.shape[-1] / ours.numel()) ** 0.5
        size = max(true.abs().max(), 1) if true.abs().max() > 1e-9 else 8 * max(terms, 1)
        rounding = max(*(torch.finfo(each.dtype).eps for each in (ours, gradient)), 1e-13) * size
        # The kernels take a row's offset from its output, so the errors of its slopes do not cancel.
        roundings = 2 if gradient.itemsize == 2 else 8
        assert (ours - true).abs().max() <= 2 * (theirs - true).abs().max() + roundings * rounding


def check(run, m, call):
    gradient = m(*attention_twin(*call).shape)
    assert_as_accurate_as_eager(by_operators(run, call, gradient), call, gradient)


@pytest.mark.parametrize("half", [False, True], ids=["float32", "half"])
@pytest.mark.parametrize("run", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_matches_the_twin(small_case, maker, run, half):
    m = maker(run.half if half else torch.float32, run.device)
    check(run, m, small_case(m))


@pytest.mark.parametrize("run", ["interpreter"], indirect=True)
@pytest.mark.parametrize(
    ("small_case", "dtype"),
    [(name, torch.float32) for name in ("rank 2", "rank 3", "all ones", "column major", "bfloat16 bias")]
    + [(name, torch.float16) for name in ("narrow value", "sliced", "expanded bias", "transposed keep")],
    indirect=["small_case"],
    ids=str,
)
def test_interpreted_kernels_match_the_twin(small_case, dtype, maker, run):
    m = maker(dtype, "cpu")
    check(run, m, small_case(m))


def test_autograd_differentiates_it(case, maker, device):
    m = maker(torch.float32, device)
    call = case(m)
    gradient = m(*attention(*call).shape)
    assert_as_accurate_as_eager(by_autograd(attention, call, gradient), call, gradient)


@pytest.mark.parametrize(
    ("rows", "queries", "keys", "shapes"),
    [(17, 3, 5, [(3, 5)]), (1, 70, 37, [(1, 37), (70, 1)]), (1, 64, 64, [(64, 64), ()])],
    ids=["split", "ragged tiles", "whole tiles"],
)
def test_a_bias_is_summed(maker, run, rows, queries, keys, shapes):
    m = maker(run.half if run.is_triton else torch.float64, run.device)
    biases = [m(*shape) for shape in shapes]
    check(run, m, m.call((rows, queries, 8), keys, biases=biases, keep=m.keep(queries, keys), fill=0.5))


@pytest.mark.parametrize("through", ["bias", "keep"])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [(torch.float32, fill) for fill in (-math.inf, torch.finfo(torch.float32).min)]
    + [(torch.float16, torch.finfo(torch.float16).min)],
    ids=str,
)
def test_masked_rows_behave_as_in_eager(maker, run, dtype, fill, through):
    m = maker(dtype, run.device)
    keep = m.keep(2, 5, 37)
    keep[0, 0] = False  # nothing is left
    keep[:, 1, :33] = False  # the first tiles are masked
    if through == "keep":
        call = m.call((2, 5, 16), 37, biases=[m(5, 37)], keep=keep, fill=fill)
    else:
        call = m.call((2, 5, 16), 37, biases=[m(2, 5, 37).masked_fill(~keep, fill)])
    gradient, tolerance = m(2, 5, 16), 24 * torch.finfo(dtype).eps
    found, expected = by_operators(run, call, gradient), by_autograd(attention_twin, call, gradient)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, equal_nan=True)


def test_very_low_scores_and_an_expanded_gradient(maker, run):
    m = maker(torch.float32, run.device)
    call = m.call((2, 5, 16), 7, biases=[m(5, 7) - 200])
    gradient = m().expand(2, 5, 16)
    found, expected = by_operators(run, call, gradient), by_autograd(attention_twin, call, gradient)
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("shape", "keys", "value_size"),
    [((0, 2, 3, 4), 5, 4), ((2, 2, 0, 4), 5, 4), ((2, 2, 3, 4), 0, 4), ((2, 3, 4), 5, 0), ((2, 3, 0), 5, 4)],
)
def test_empty_operands(maker, shape, keys, value_size, device):
    m = maker(torch.float32, device)
    call = m.call(shape, keys, value=m(keys, value_size), biases=[m(shape[-2], keys)])
    gradient = m(*shape[:-1], value_size)
    torch.testing.assert_close(*(by_autograd(each, call, gradient) for each in (attention, attention_twin)))


def test_both_routes_save_the_same_statistics(maker, run):
    m = maker(torch.float32, run.device)
    for biases in ([], [m(5, 7)]):
        call = m.call((2, 3, 5, 16), 7, biases=biases)
        _, highest, log_total = run(ours.attention_with_statistics.default, *call)
        scores = call[0] @ call[1].mT * call[6] + sum(biases)
        torch.testing.assert_close(highest, scores.amax(-1, keepdim=True))
        torch.testing.assert_close(highest + log_total * math.log(2), scores.logsumexp(-1, keepdim=True))


def test_saved_statistics_serve_many_blocks(maker):
    m = maker(torch.float32, "cpu")
    call = m.call((3, 4, 1031, 16), value=m(1031, 5))
    gradient, saved = m(3, 4, 1031, 5), ours.attention_with_statistics(*call)
    found = pull_back(lambda op, *args: op(*args), gradient, call, saved, [True] * 3)
    summed = [each.sum_to_size(leaf.shape) for each, leaf in zip(found, call, strict=False)]
    assert_as_accurate_as_eager(summed, call, gradient)


def test_a_double_backward_is_refused():
    x = torch.randn(3, 4, requires_grad=True)
    with pytest.raises(NotImplementedError, match="attention has no double backward"):
        torch.autograd.grad(attention(x, x, x, [], None, 0.0, 1.0).sum(), x, create_graph=True)


def test_bad_operands_are_named():
    x = torch.ones(3, 4)
    with pytest.raises(ValueError, match="needs a gradient and saved tensors"):
        ours.attention_query_gradient(x[:2], x, x, x, [], None, [], 0.0, 1.0)
    with pytest.raises(IndexError, match="has 0 biases"):
        ours.attention_bias_gradient(x, x, x, x, [], None, [], 0.0, 1.0, 0, False)
    with pytest.raises(NotImplementedError, match="has no backward"):
        ours.attention_query_gradient(x.requires_grad_(), x, x, x, [], None, [], 0.0, 1.0)
