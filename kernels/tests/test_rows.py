"""`linear` and `layer_norm` against their twins in float64."""

import math

import pytest
import torch
from torch.testing import assert_close

from snugfit_kernels._layer_norm.operator import layer_norm_twin
from snugfit_kernels._linear.operator import linear_twin, linear_workspace

ours = torch.ops.snugfit

SOURCES = {
    "primes": lambda m: m(131, 37),
    "one row": lambda m: m(5),
    "one column": lambda m: m(3, 1),
    "whole tiles": lambda m: m(2, 64, 64),
    "swapped rows": lambda m: m(2, 7, 11, 32).transpose(1, 2),
    "channels first": lambda m: m(1, 48, 9, 13).permute(0, 2, 3, 1),
    "sliced": lambda m: m(4, 9, 75)[1:, ::2, 1::2],
    "repeated": lambda m: m(3, 1, 19).expand(3, 5, 19),
    "wide": lambda m: m(3, 1000),
    "no rows": lambda m: m(0, 8),
}


def assert_as_accurate(found, twin, operands):
    """At most twice eager's error, plus one rounding."""
    exact = twin(*(each.double() if torch.is_tensor(each) else each for each in operands))
    eager = twin(*operands)
    assert (found.shape, found.dtype, found.is_contiguous()) == (eager.shape, eager.dtype, True)
    allowed = 2 * (eager - exact).norm() + torch.finfo(found.dtype).eps * exact.norm()
    assert (found - exact).norm() <= allowed


@pytest.mark.parametrize("name", SOURCES)
def test_linear(name, run, maker):
    m = maker(torch.float32, run.device)
    depth = (source := SOURCES[name](m)).shape[-1]
    for weight, bias in ((m(131, depth), m(131, 2)[:, 1]), (m(depth, 3).T, None)):
        assert_as_accurate(
            run(ours.linear.default, source, weight, bias), linear_twin, (source, weight, bias)
        )


def test_linear_keeps_infinities_and_nan(run, maker):
    m = maker(torch.float32, run.device)
    source, weight = m(9, 40), m(6, 40).mul(0.1)
    source[0, 3], source[1, 39], source[2, 0] = math.inf, math.nan, torch.finfo(torch.float32).min
    weight[0, 5], weight[1, 6] = -math.inf, (weight[1, 6] * math.inf - weight[1, 6] * math.inf)
    assert_close(run(ours.linear.default, source, weight, None), source @ weight.T, equal_nan=True)


@pytest.mark.parametrize("name", SOURCES)
def test_layer_norm(name, run, maker):
    for dtype in (torch.float32, run.half):
        m = maker(dtype, run.device)
        width = (source := SOURCES[name](m)).shape[-1]
        learned = (m(width, 2)[:, 0], m(width)) if dtype == run.half or name == "primes" else (None, None)
        operands = source, *learned, 1e-5
        assert_as_accurate(run(ours.layer_norm.default, *operands), layer_norm_twin, operands)


def test_layer_norm_of_rows_whose_mean_dwarfs_their_spread(run, maker):
    operands = maker(torch.float32, run.device)(67, 96) + 1e4, None, None, 1e-5
    assert_as_accurate(run(ours.layer_norm.default, *operands), layer_norm_twin, operands)


def test_the_twins_take_what_the_kernels_do_not(run, maker):
    m = maker(torch.float64, run.device)
    source, weight, wide = m(5, 7), m(3, 7), m(2, 1025).float()
    assert torch.equal(run(ours.linear.default, source, weight, None), linear_twin(source, weight, None))
    for each in (source, wide):
        assert torch.equal(
            run(ours.layer_norm.default, each, None, None, 0.1), layer_norm_twin(each, None, None, 0.1)
        )


def test_operands_that_do_not_match_are_refused():
    with pytest.raises(ValueError, match="linear needs"):
        ours.linear(torch.ones(2, 3), torch.ones(4, 5), None)
    with pytest.raises(ValueError, match="layer_norm needs"):
        ours.layer_norm(torch.ones(2, 3, device="meta"), torch.ones(2, device="meta"), None, 0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [128, 300, 4096])
def test_a_long_sum_is_as_accurate_and_takes_only_its_workspace(depth):
    """With operands of one sign, sums that are rounded towards zero would drift."""
    for make in (torch.randn, torch.rand):
        source, weight = make(4099, depth, device="cuda"), make(257, depth, device="cuda")
        found = None
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        found = ours.linear(source, weight, None)
        beyond = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        assert 0 <= beyond - linear_workspace(weight.shape) <= 2**20
        assert_as_accurate(found, linear_twin, (source, weight, None))
