"""Each kind of generated kernel, on awkward shapes, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import snugfit
from snugfit_autochunk._generate import invocation, partials
from snugfit_kernels._common import switch

from .generating import check_rounding, half_of, kernels_in, operators_in

AMPLE = 1 << 32


def norm(x, *parameters):
    return F.layer_norm(x, x.shape[-1:], *parameters)


def gated(x, weight, bias, up, gate, down):
    z = norm(x, weight, bias)
    return x + F.linear(F.silu(F.linear(z, gate)) * F.linear(z, up), down, bias)


def sides(x, mask, up, gate):
    z = norm(x)
    halves = (F.linear(z, up) * F.linear(z, gate).sigmoid() * mask[..., None]).chunk(2, -1)
    return [each.permute(2, 0, 1).contiguous() for each in halves]


def rotated(x, cos, sin):
    x = x.unflatten(-1, (3, -1)).transpose(0, 1)
    return x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin


def distances(x, y):
    return (x[:, None] - y).square().sum(-1)


def activations(x, y):
    functions = F.gelu, F.silu, F.relu, F.leaky_relu, torch.tanh, torch.sigmoid, torch.abs
    return [function(x) * y for function in functions] + [F.gelu(x, approximate="tanh") - y]


def arithmetic(x, y):
    size = x.abs() + 0.5
    roots = size.sqrt() + size.rsqrt() + size.log() + size.log1p() + size**-2 + size**3 + size.reciprocal()
    return (
        roots,
        torch.add(x.exp() + x.expm1(), y, alpha=3) / size,
        2 - x.sin() * (x - y).cos() / 3,
        x.erf().addcmul(x, y),
    )


def choices(x, y):
    picked = torch.where((x > y) & ~(y <= 0.3), x.clamp(-0.5, 0.7), torch.maximum(x, y))
    return picked.masked_fill((x != x) | (y == 0), -math.inf), x.clamp_min(0) >= torch.minimum(x, y)


# A function and its inputs' shapes, in which a list is a permuted layout.
ONE_KERNEL = {
    "activations": (activations, (7, 131), (131,)),
    "arithmetic": (arithmetic, (3, 5, 37), (5, 1)),
    "choices": (choices, (37, 37), [37, 37]),
    "a transposition": (lambda x, y: (x.permute(2, 0, 1) * 2).contiguous() + y, (5, 67, 70), (67,)),
    "views of a result": (
        lambda x: (x * x).reshape(2, 5, 6, 7).transpose(0, 2)[1:, 3, :, ::2].neg(),
        (10, 42),
    ),
    "rotary embedding": (rotated, (19, 72), (19, 24), (19, 24)),
    "three parts": (lambda x, y: torch.cat([x.sin(), y, x], 0) * 2, (5, 33), (1, 33)),
    "upsampling": (lambda x: F.interpolate(x.sin(), scale_factor=2), (2, 3, 5, 7)),
    "a norm and its residual": (lambda x, y, w: (s := x + y, norm(s, w, w)), (3, 11, 300), (11, 300), (300,)),
    "a norm across memory": (lambda x: norm(x) * 2, [5, 67, 37]),
    "a norm far from zero": (lambda x: norm(x + 30), (13, 64)),
    "softmax": (lambda x, y: (x + y).softmax(-1), (3, 17, 41), (41,)),
    "a mean that is read": (lambda x: x - x.mean(-1, keepdim=True) * x.amax(-1, keepdim=True), (29, 45)),
    "a kernel sum": (lambda x, y, v: (-distances(x, y)).exp() @ v, (67, 3), (131, 3), (131, 2)),
    "a product with a vector": (lambda x, v: x.cos() @ v, (67, 131), (131,)),
    "a soft minimum": (lambda x, y: (-distances(x, y)).logsumexp(0), (167, 2), (31, 2)),
    "nearest neighbours": (lambda x, y: distances(x.round(), y.round()).min(1), (67, 2), (1331, 2)),
    "sums of columns": (lambda x, y: (p := x * y, p.sum((0, 2)), x.mean((0, 2))), (3, 37, 113), (37, 1)),
    "a sum of all": (lambda x: x.float().square().mean(), (131, 67)),
    "moments": (lambda x: torch.var_mean(x * 2 + 9, (0, 2), keepdim=True), [61, 5, 83]),
}
PRODUCTS = {
    "a gated layer": (gated, (3, 43, 24), (24,), (24,), (200, 24), (200, 24), (24, 200)),
    "gated halves, transposed": (sides, (9, 11, 32), (9, 11), (56, 32), (56, 32)),
    "a deep product": (lambda x, w, b: torch.addmm(b, x / 3, w).relu(), (70, 333), (333, 19), (19,)),
    "a wide product": (lambda x, w: F.gelu(F.linear(x, w)), [70, 19], (333, 19)),
    "a norm between products": (lambda x, w: norm(x @ w) @ w.T, (2, 37, 40), (40, 136)),
    "a sum after a product": (lambda x, w: (h := (x @ w).tanh(), h.sum(0)), (131, 16), (16, 150)),
}


def inputs_of(shapes, dtype, device):
    torch.manual_seed(0)
    tensors = (torch.randn(shape) / (shape[-1] ** 0.25) for shape in shapes)
    laid_out = (
        x.mT.contiguous().mT if isinstance(s, list) else x for x, s in zip(tensors, shapes, strict=True)
    )
    return [each.to(device, dtype) for each in laid_out]


def check_one_kernel(name, is_half, device):
    function, *shapes = (ONE_KERNEL | PRODUCTS)[name]
    inputs = inputs_of(shapes, half_of(device) if is_half else torch.float32, device)
    code = check_rounding(function, inputs, snugfit.fit(function, AMPLE, fuse=True)).code
    assert len(kernels_in(code)) == 1 and operators_in(code) <= {"round"}, code


@pytest.mark.parametrize(
    ("name", "is_half"), [*((x, False) for x in ONE_KERNEL), *((x, True) for x in ONE_KERNEL | PRODUCTS)]
)
def test_it_becomes_one_kernel(name, is_half, with_kernels):
    with_kernels(check_one_kernel, name, is_half)


def images(x, weight, scale):
    x = F.conv2d(x, weight, scale, padding=1)
    x = F.silu(F.group_norm(x, 4, scale, scale)) + x
    return F.leaky_relu(F.instance_norm(F.conv2d(x, weight, padding=1), weight=scale))


STEPS = {
    "a gated layer": PRODUCTS["a gated layer"],
    "gated halves": (lambda *args: torch.sub(*sides(*args)), *PRODUCTS["gated halves, transposed"][1:]),
    "activations": (lambda *args: sum(activations(*args)), *ONE_KERNEL["activations"][1:]),
    "rotary embedding": ONE_KERNEL["rotary embedding"],
    "an RMS norm": (lambda x, w: x + F.rms_norm(x.sin(), [70], w, 1e-6), (3, 29, 70), (70,)),
    "one image": (images, (1, 8, 13, 17), (8, 8, 3, 3), (8,)),
    "two images": (images, (2, 8, 9, 11), (8, 8, 3, 3), (8,)),
}


def check_step(name, is_half, learns, device):
    function, *shapes = STEPS[name]

    def loss(*inputs):
        result = function(*inputs)
        weights = torch.arange(result.shape[-1], device=result.device).cos()
        return ((result * weights).sin() + 2).sum()

    inputs = inputs_of(shapes, half_of(device) if is_half else torch.float32, device)
    inputs, called = [each.requires_grad_(learns) for each in inputs], loss if learns else function
    code = check_rounding(called, inputs, snugfit.fit(called, AMPLE, fuse=True)).code
    assert kernels_in(code) and not any("norm" in each for each in operators_in(code)), code


@pytest.mark.parametrize("is_half", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_a_training_step(name, is_half, with_kernels):
    with_kernels(check_step, name, is_half, True)


@pytest.mark.parametrize("name", ["one image", "two images"])
def test_images_with_no_gradients(name, with_kernels):
    with_kernels(check_step, name, True, False)


def check_unusual_values(device):
    def function(x):
        reductions = torch.amax, torch.amin, torch.sum, torch.logsumexp, torch.argmax, torch.argmin
        return [each(x * 1, 0) for each in reductions], x.relu(), x.sigmoid(), (x * 1).T.softmax(-1)

    x = torch.randn(70, 9, device=device)
    x[:, 0], x[:, 1], x[40, 2], x[50, 3], x[[60, 33], 4] = -math.inf, math.inf, math.inf, -math.inf, math.nan
    x[:, 5], x[[3, 69], 6] = 1.0, math.inf
    code = check_rounding(function, [x], snugfit.fit(function, AMPLE, fuse=True)).code
    assert not operators_in(code), code


def test_infinities_nan_and_ties(with_kernels):
    with_kernels(check_unusual_values)


def check_merging(shape, device):
    def function(x):
        reductions = torch.sum, torch.logsumexp, torch.var_mean, torch.max, torch.min
        return [each(x.round() + 50, 0) for each in reductions]

    x = torch.randn(shape, device=device) + torch.linspace(0, 3, shape[0], device=device)[:, None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partials, "_MERGING_TILE", 256)
        code = check_rounding(function, [x], snugfit.fit(function, AMPLE, fuse=True)).code
    assert operators_in(code) <= {"round"}, code


@pytest.mark.parametrize("shape", [(9000, 9), (70, 2100)])
def test_partial_results_that_take_several_tiles_to_merge(shape, with_kernels):
    with_kernels(check_merging, shape)


def check_bits(device):
    def function(x, y):
        return (x * y + 1000 - 1000) * x - y * x, (x.float() * 3).to(x.dtype).float() / 7

    for dtype in (half_of(device), torch.float32):
        inputs, fitted = inputs_of([(37, 67), (67,)], dtype, device), snugfit.fit(function, AMPLE, fuse=True)
        assert len(kernels_in(fitted.plan(*inputs).code)) == 1
        assert torch.equal(fitted(*inputs)[0], function(*inputs)[0])
        torch.testing.assert_close(fitted(*inputs)[1], function(*inputs)[1], rtol=2e-7, atol=0)


def test_arithmetic_rounds_where_eager_does(with_kernels):
    with_kernels(check_bits)


def check_edges(is_deterministic, device):
    def function(x, weight, source, target):
        messages = F.silu(x[source] * weight + x.index_select(0, target))
        return (torch.zeros_like(x).index_add(0, target, messages, alpha=0.5) * x).sum()

    x, weight = (each.requires_grad_() for each in inputs_of([(13, 19), (19,)], torch.float32, device))
    source, target = torch.randint(13, (2, 101), device=device)
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        fitted = snugfit.fit(function, AMPLE, fuse=True)
        code = check_rounding(function, [x, weight, source - 6, target], fitted).code
    finally:
        torch.use_deterministic_algorithms(False)
    assert any("index" in each for each in operators_in(code)) == is_deterministic, code


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_gathers_and_scatters(is_deterministic, with_kernels):
    with_kernels(check_edges, is_deterministic)


def check_loop_is_dropped(device):
    function, *_ = ONE_KERNEL["a kernel sum"]
    inputs = inputs_of([(521, 3), (509, 3), (509, 1)], torch.float32, device)
    budget = 521 * 509 * 4
    assert "for start" in snugfit.fit(function, budget, fuse=False).plan(*inputs).code
    plan = check_rounding(function, inputs, snugfit.fit(function, budget))
    assert "for start" not in plan.code and plan.peak_bytes <= budget, plan.code


def test_a_loop_whose_pieces_are_never_stored_is_dropped(with_kernels):
    with_kernels(check_loop_is_dropped)


def check_sizes(device):
    function, _, *weights = PRODUCTS["a gated layer"]
    fitted, counts = snugfit.fit(function, AMPLE, fuse=True), []
    for length in (43, 50, 37, 64, 41, 2, 1, 0, 49):
        inputs = inputs_of([(3, length, 24), *weights], half_of(device), device)
        assert kernels_in(check_rounding(function, inputs, fitted).code) or length < 2
        counts.append(invocation._defined.cache_info().misses)
    assert counts[0] == counts[4]


def test_other_sizes_need_no_other_kernel(with_kernels):
    with_kernels(check_sizes)


def check_round_lengths(is_slight, device):
    def function(x):
        if is_slight:
            return (x * 2).exp() + 1
        return x * (scale := x.square().mean(-1, keepdim=True).rsqrt()), scale

    def spy(launcher, tensors):
        _, text, general = launcher.load.args
        names = text.partition("):")[0].split(", ")[len(tensors) :]
        numbers = zip(names, launcher.launches[0].fixed, strict=True)
        variants.add((text, *(n % 16 == 0 for name, n in numbers if name not in general)))
        launch(launcher, tensors)

    variants, launch = set(), invocation.Launcher.__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(invocation.Launcher, "__call__", spy)
        for length in (43, 48):
            inputs = inputs_of([(length, 1 if is_slight else 64)], torch.float32, device)
            check_rounding(function, inputs, snugfit.fit(function, AMPLE, fuse=True))
    assert len(variants) == 1


@pytest.mark.parametrize("is_slight", [False, True], ids=["a norm", "a number for each row"])
def test_a_length_that_is_a_multiple_of_16_needs_no_other_kernel(is_slight, with_kernels):
    with_kernels(check_round_lengths, is_slight)


def check_failure(device):
    def fail(*args):
        raise RuntimeError("no compiler")

    function, *shapes = ONE_KERNEL["a norm and its residual"]
    inputs, fitted = inputs_of(shapes, torch.float32, device), snugfit.fit(function, AMPLE, fuse=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(invocation, "_defined", fail)
        patch.setattr(switch, "has_failed", False)
        with pytest.warns(UserWarning, match="no compiler"):
            torch.testing.assert_close(fitted(*inputs), function(*inputs))


def test_the_operators_stand_in_for_a_kernel_that_fails(with_kernels):
    with_kernels(check_failure)
