"""Each kind of split, on a call whose measured peak shows that it was made."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import snugfit

from .checks import check, minimum_of


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(*shape, dtype=torch.float64, device=device)


# The only axis is the reduced one, so nothing but partial results can lower the peak.
REDUCTIONS = {
    "sum": lambda x: x.sum(),
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.max(),
    "max and index": lambda x: tuple(x.max(0)),
    "amin": lambda x: x.amin(0, keepdim=True),
    "logsumexp": lambda x: x.logsumexp(0),
    "variance": lambda x: (x + 1e4).var(),
    "std and mean": lambda x: torch.std_mean(x, 0, correction=0),
    "norm": lambda x: x.norm(),
    "top-k": lambda x: tuple(x.topk(7)),
    "bottom-k": lambda x: tuple(x.topk(3, largest=False)),
    "argmax": lambda x: x.argmax(),
    "argmin of ties": lambda x: x.round().argmin(0),
    "count": lambda x: (x > 0).sum(),
    "any": lambda x: (x > 2).any(),
    "dot": lambda x: x @ x.cos(),
    "mean squared error": lambda x: F.mse_loss(x, x.cos()),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduced_axis(name, randn):
    outcome = check(lambda x: REDUCTIONS[name](x.sin() * x), [randn(50_021)], budget=40_000)
    assert outcome.loops and outcome.share < 0.1


@pytest.mark.parametrize("name", ["max and index", "logsumexp", "top-k", "argmax", "variance"])
@pytest.mark.parametrize("special", [math.nan, -math.inf])
def test_a_reduced_axis_with_values_that_are_not_finite(name, special, randn):
    x = randn(50_021)
    x[30_000 if math.isnan(special) else slice(40_000)] = special
    assert check(lambda x: REDUCTIONS[name](x * 2), [x], budget=40_000).loops


def test_the_inner_axis_of_a_product(randn):
    outcome = check(lambda a, b: a.tanh() @ b.tanh(), [randn(3, 20_011), randn(20_011, 2)], budget=30_000)
    assert "in range(0, 20011," in outcome.plan.code and outcome.share < 0.1


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [slice(0), slice(200), slice(None)], ids=["none", "a prefix", "all"])
def test_cross_entropy_with_ignored_labels(reduction, ignored, randn, device):
    def loss(hidden, head, labels, weight):
        logits = F.linear(hidden, head)[:, :-1]
        flat = logits.reshape(-1, 251), labels[:, 1:].reshape(-1)
        return F.cross_entropy(*flat, weight.abs(), reduction=reduction, label_smoothing=0.1)

    labels = torch.randint(251, (2, 258), device=device)
    labels[:, ignored] = -100
    outcome = check(loss, [randn(2, 258, 8), randn(251, 8), labels, randn(251)], budget=200_000)
    assert outcome.share < 0.1


def _causal_scores(query, key):
    future = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).triu(1)
    return (query @ key.mT).masked_fill(future, -math.inf)


def test_causal_attention_by_query(randn):
    def attend(query, key, value):
        return _causal_scores(query, key).softmax(-1) @ value

    outcome = check(attend, [randn(331, 4) for _ in "qkv"], fuse=False)
    assert "in range(0, 331," in outcome.plan.code
    assert outcome.peak_bytes < 331 * 331 / 2, "the whole mask was made"


@pytest.mark.parametrize("keys", [331, 400])
def test_causal_sdpa_by_query(keys, randn):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    # With three dimensions torch takes its quadratic path.
    outcome = check(attend, [randn(1, 331, 4), randn(1, keys, 4), randn(1, keys, 6)], budget=150_000)
    assert "in range(0, 331," in outcome.plan.code and outcome.share < 0.2


def test_masked_sdpa_by_query(randn):
    def attend(x, positions):
        near = (positions[:, None] - positions).abs() < 0.5
        return F.scaled_dot_product_attention(x, x, x, near)

    outcome = check(attend, [randn(1, 1, 331, 4), randn(331)], budget=150_000)
    assert outcome.share < 0.2


def test_a_position_bias_is_built_per_chunk(randn):
    def attend(x, table):
        positions = torch.arange(x.shape[-2], device=x.device)
        bias = F.embedding((positions[:, None] - positions).clamp(-8, 8) + 8, table).permute(2, 0, 1)
        return (x @ x.mT + bias).softmax(-1) @ x

    outcome = check(attend, [randn(2, 251, 4), randn(17, 2)])
    assert outcome.peak_bytes < 251 * 251 * 8 / 4, "a whole table of distances was made"


WINDOWS = {
    "convolution": lambda x, w: F.conv2d(x, w, padding=1),
    "valid": lambda x, w: F.conv2d(x, w),
    "strided": lambda x, w: F.conv2d(x, w, stride=2, padding=1),
    "dilated": lambda x, w: F.conv2d(x, w, dilation=2, padding="same"),
    "transposed": lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1),
    "reflected": lambda x, w: F.conv2d(F.pad(x, [1] * 4, "reflect"), w),
    "max pool": lambda x, w: F.conv2d(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), w),
    "average pool": lambda x, w: F.conv2d(F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), w),
    "nearest": lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2), w, padding=1),
    "bilinear": lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2, mode="bilinear"), w, padding=1),
}


@pytest.fixture
def image(randn, device):
    """On CUDA it is large enough to dwarf the workspace that is set aside for each convolution."""
    scale = 10 if device == "cuda" else 1
    return lambda batch, channels, height, width: randn(
        batch, channels, height * scale + scale // 3, width * scale
    )


def _tight(function, inputs):
    """Above the minimum by enough to keep the number of pieces, and so the test's time, small."""
    outcome = check(function, inputs, int(1.5 * minimum_of(function, inputs)))
    assert outcome.loops
    return outcome


@pytest.mark.parametrize("name", WINDOWS)
def test_halos(name, randn, image):
    def network(image, first, middle, last):
        return F.conv2d(
            WINDOWS[name](F.conv2d(image, first, padding=1).tanh(), middle).tanh(), last, padding=1
        )

    inputs = [image(1, 1, 211, 37), randn(12, 1, 3, 3), randn(12, 12, 3, 3) / 10, randn(1, 12, 3, 3)]
    outcome = _tight(network, inputs)
    assert "max(start - " in outcome.plan.code and outcome.share < 0.5


def test_a_result_with_a_halo_overwrites_its_input(randn, image):
    """A piece is written only after the next has read its halo."""

    def network(source, weight):
        x = source.flip(1, 2, 3)  # It is needed whole, and the graph owns it.
        return x + F.conv2d(F.conv2d(x, weight, padding=1).tanh(), weight, padding=1)

    x = image(1, 4, 307, 53)
    outcome = check(network, [x, randn(4, 4, 3, 3)], int(1.8 * x.nbytes))
    assert "_waiting" in outcome.plan.code


NORMS = {
    "group": lambda x, weight, bias: F.group_norm(x, 2, weight, bias),
    "one group": lambda x, weight, bias: F.group_norm(x, 1),
    "instance": lambda x, weight, bias: F.instance_norm(x, weight=weight, bias=bias),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_takes_its_statistics_from_the_whole_image(name, batch, randn, image, device):
    def network(image, weight, bias, last):
        return F.conv2d(F.silu(NORMS[name](image, weight, bias)), last, padding=1)

    # Brightness and contrast change from top to bottom, so no tile has the statistics of the whole.
    x = image(batch, 16, 211, 31) + 1
    x *= torch.linspace(1, 30, x.shape[2], device=device)[:, None]
    outcome = _tight(network, [x, randn(16), randn(16), randn(1, 16, 3, 3)])
    assert ("var_mean" if device == "cpu" else "norm_moments") in outcome.plan.code
    assert outcome.peak_bytes < 0.75 * x.nbytes / batch, "a whole image was normalised at once"


def test_a_nested_loop_where_one_row_is_too_large(randn):
    def energy(a, b, c):
        return (a[:, None, None] * b[:, None] + c).sin().sum((1, 2))

    row_bytes = 199 * 199 * 8
    outcome = check(energy, [randn(199), randn(199), randn(199)], budget=row_bytes // 4)
    assert 2 in outcome.loops and outcome.peak_bytes <= row_bytes // 4


def test_nested_loops_make_a_bounded_number_of_trips(device):
    a, b = (torch.empty(size, 512, device=device) for size in (1500, 4000))
    code = snugfit.fit(lambda a, b: (a[:, None] - b).square().sum(-1).amin(-1), "min").plan(a, b).code
    trips = [int(count) for count in re.findall(r": (\d+) pieces", code)]
    assert trips and math.prod(trips) <= 8192


def test_a_cheap_producer_is_made_again_rather_than_kept(randn):
    def layers(x, positions):
        closeness = (-(positions[:, None] - positions).abs()).exp()
        for _ in range(3):
            x = (closeness @ x).tanh()
        return x

    outcome = check(layers, [randn(331, 3), randn(331)], budget=100_000)
    assert outcome.plan.code.count("aten.exp") == 3 and outcome.share < 0.1


@pytest.mark.parametrize("kept", [-1, slice(-1, None), slice(5, 9)], ids=str)
def test_only_the_logits_that_are_kept_are_computed(kept, randn):
    def logits(hidden, head):
        return (F.linear(F.layer_norm(hidden, [16]), head) / 30).tanh()[:, kept].softmax(-1)

    outcome = check(logits, [randn(2, 97, 16), randn(503, 16)], budget=100_000)
    assert not outcome.loops and outcome.share < 0.1


def test_a_loop_over_a_dimension_that_was_merged_with_the_batch(randn):
    def network(x, wide, narrow):
        hidden = F.linear(x.flatten(0, 1), wide).tanh().unflatten(0, x.shape[:2])
        return F.linear(hidden.softmax(0), narrow)

    outcome = check(network, [randn(3, 101, 4), randn(257, 4), randn(2, 257)], budget=60_000)
    assert outcome.loops and outcome.share < 0.1


def test_a_dropout_mask_shared_by_rows_has_eagers_draws(randn):
    def network(a, b):
        pairs = a[:, None] * b
        return (pairs * F.dropout(torch.ones_like(b), 0.5)).tanh().sum(-1) + torch.rand_like(a)

    outcome = check(network, [randn(211), randn(307)], budget=30_000)
    assert outcome.loops and outcome.share < 0.1


def test_writes_into_inputs_and_through_views_are_kept(randn):
    def network(a, b, cache):
        before = (a[:, None] * cache).sin().sum(-1)
        cache[::2].mul_(b[::2])
        after = (a[:, None] * cache).sin().sum(-1)
        after[1:].sub_(before[:-1])
        return after, cache[3:]

    assert check(network, [randn(211), randn(307), randn(307)], budget=30_000).share < 0.1
