"""Every route computes what the twin does, as accurately as promised."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from snugfit_kernels import attention, attention_twin, attention_workspace
from snugfit_kernels._attention.problem import Arguments, describe, signature_of
from snugfit_kernels._attention.routes.cudnn import SetUps
from snugfit_kernels._attention.routes.tiled import TritonRoute

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture
def interpreted(interpreter):
    """The Triton route on CPU tensors."""

    def run(*call):
        problem = describe(signature_of(*call[:5]))
        assert TritonRoute.supports(problem)
        return interpreter.submit(TritonRoute.plan(problem).run, Arguments(*call)).result()

    return run


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, maker):
    """A function like `attention`, and one that gives a maker of its operands."""
    if request.param == "interpreter":
        return request.getfixturevalue("interpreted"), lambda dtype: maker(dtype, "cpu")
    return attention, lambda dtype: maker(dtype, request.param)


def convert(call, function):
    query, key, value, biases, keep, fill, scale = call
    keep = None if keep is None else function(keep)
    return function(query), function(key), function(value), list(map(function, biases)), keep, fill, scale


def assert_as_accurate_as_eager(result, call):
    exact = attention_twin(*convert(call, lambda t: t.double() if t.is_floating_point() else t))
    eager = attention_twin(*call)
    assert (result.shape, result.dtype) == (eager.shape, eager.dtype)
    assert result.stride() == attention(*convert(call, lambda t: t.to("meta"))).stride()
    rounding = torch.finfo(result.dtype).eps * exact.abs().max()
    if result.dtype == torch.float64:  # eager is the reference itself
        rounding = 1e-13
    assert (result - exact).abs().max() <= 2 * (eager - exact).abs().max() + rounding


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_the_twin(case, maker, dtype, device):
    call = case(maker(dtype, device))
    assert_as_accurate_as_eager(attention(*call), call)


# The interpreter has no bfloat16 arithmetic.
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str
)
def test_interpreted_kernel_matches_the_twin(small_case, maker, interpreted, dtype):
    call = small_case(maker(dtype, "cpu"))
    assert_as_accurate_as_eager(interpreted(*call), call)


@pytest.mark.parametrize("through", ["bias", "keep"])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [(torch.float32, fill) for fill in (-math.inf, torch.finfo(torch.float32).min, -1e9)]
    + [(torch.float16, fill) for fill in (-math.inf, torch.finfo(torch.float16).min)],
    ids=str,
)
def test_masked_rows_behave_as_in_eager(backend, dtype, fill, through):
    run, m = backend[0], backend[1](dtype)
    keep = m.keep(5, 643)
    keep[0] = False  # nothing is left
    keep[1, :600] = False  # the first tiles are masked
    keep[2, 3:] = False  # the last tiles are masked
    keep[2, 0] = True
    if through == "keep":
        call = m.call((1, 2, 5, 16), 643, keep=keep, fill=fill)
    else:
        call = m.call((1, 2, 5, 16), 643, biases=[m(5, 643).masked_fill(~keep, fill)])
    result = run(*call)
    assert result[:, :, 0].isnan().all() == (fill == -math.inf)
    assert result[:, :, 1:].isfinite().all()
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(result, attention_twin(*call), rtol=0, atol=tolerance, equal_nan=True)


def test_a_nan_spoils_only_its_own_row(backend):
    run, m = backend[0], backend[1](torch.float32)
    call = m.call((2, 5, 16), 70, biases=[m(5, 70)])
    call[0][1, 3, 7] = math.nan
    assert torch.equal(run(*call).isnan(), attention_twin(*call).isnan())


@pytest.mark.parametrize("scale", [0.0, -0.3, 40.0])
def test_any_scale(backend, scale):
    run, m = backend[0], backend[1](torch.float32)
    call = (*m.call((2, 2, 5, 16), 70)[:-1], scale)
    torch.testing.assert_close(run(*call), attention_twin(*call), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "keys", "value_size"),
    [((0, 2, 3, 4), 5, 4), ((2, 2, 0, 4), 5, 4), ((2, 2, 3, 4), 0, 4), ((2, 3, 4), 5, 0), ((2, 3, 0), 5, 4)],
)
def test_empty_operands(maker, shape, keys, value_size, device):
    m = maker(torch.float32, device)
    call = m.call(shape, keys, value=m(keys, value_size), biases=[m(shape[-2], keys)])
    result = attention(*call)
    torch.testing.assert_close(result, attention_twin(*call))
    assert result.stride() == attention(*convert(call, lambda t: t.to("meta"))).stride()


@pytest.mark.gpu
@pytest.mark.parametrize("strides", [(2**30 + 64, 16, 1), (16, 2**30 + 64, 1)], ids=["batch", "rows"])
def test_offsets_beyond_32_bits(maker, strides):
    m = maker(torch.bfloat16, "cuda")
    far = torch.empty_strided((3, 3, 16), strides, dtype=m.dtype, device="cuda").copy_(m(3, 3, 16))
    biases = [m(3, 3)]
    result = attention(far, far, far, biases, None, 0.0, 0.25)
    assert_as_accurate_as_eager(result, (*[far.contiguous()] * 3, biases, None, 0.0, 0.25))


@pytest.mark.gpu
def test_a_repeated_call_may_be_aligned_differently(maker):
    m = maker(torch.bfloat16, "cuda")
    for offset in (0, 0, 1, 1, 0):
        call = m.call((2, 70, 32), key=m(offset + 2 * 70 * 32)[offset:].view(2, 70, 32), biases=[m(70, 70)])
        assert_as_accurate_as_eager(attention(*call), call)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 8, 2053, 128), (1, 16, 4099, 64), (16, 4099, 72)], ids=str)
@pytest.mark.parametrize("backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], ids=str)
def test_large_unmasked_calls_with_and_without_cudnn(maker, shape, backend):
    call = maker(torch.bfloat16, "cuda").call(shape)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    with sdpa_kernel(backend):
        result = attention(*call)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert peak <= result.nbytes + attention_workspace(*call[:5], "cuda")
    assert_as_accurate_as_eager(result, call)


def test_cudnn_is_set_up_for_the_first_shapes_and_for_those_that_come_often():
    set_ups = SetUps()
    assert [set_ups.is_due(length, 1e12) for length in range(20)] == [True] * 8 + [False] * 12
    often = [set_ups.is_due(99, 1e12) for _ in range(200)]
    assert often == sorted(often) and often.count(False) == 159 and set_ups.is_due(3, 1e12)


def test_rounding_does_not_build_up_over_many_keys(backend):
    run, m = backend[0], backend[1](torch.float32)
    call = m.call((3, 16), 10_007, value=m(10_007, 16) + 3)
    assert_as_accurate_as_eager(run(*call), call)
