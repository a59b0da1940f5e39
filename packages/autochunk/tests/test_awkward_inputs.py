"""The inputs on which chunking by hand tends to go wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snugfit

from .checks import assert_close, check, minimum_of, run

BUDGET = 600_000


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(8), nn.Linear(8, 24)
        self.mlp = nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 8))

    def forward(self, x, keep=None):
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / 2
        if keep is not None:
            scores = scores.masked_fill(~keep, -math.inf)
        x = x + (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


@pytest.fixture
def block(device):
    torch.manual_seed(0)
    return Block().to(device).eval()


@pytest.fixture(params=[None, False], ids=["fused", "unfused"])
def fuse(request):
    return request.param


def test_the_last_partial_chunk_is_computed(device):
    def function(a, b):
        return (a[:, None] * b).sin().sum(-1)

    inputs = [torch.randn(size, device=device) for size in (1009, 1013)]
    outcome = check(function, inputs, 400_000)
    assert "stop = min(start + " in outcome.plan.code


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 29), (1, 1, 29, 1), (29, 1, 1, 29), (29, 1, 29, 1), (29, 29)], ids=str
)
def test_a_broadcast_mask_is_sliced_on_its_own_axis(shape, block, fuse, device):
    """Batch, queries and keys have one length, so a slice on the wrong axis would still broadcast."""
    inputs = [torch.randn(29, 29, 8, device=device), torch.rand(shape, device=device) > 0.2]
    assert check(block, inputs, 150_000, fuse=fuse).loops


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ((x @ w).tanh() * x.transpose(0, 1)).sum(1),
        lambda x, w: (x.sin() + x.permute(1, 2, 0) * x.cos().permute(2, 0, 1)).sum(0),
        lambda x, w: torch.einsum("ikc,jkc->ijc", x.sin(), x.cos()).tanh() @ w,
        lambda x, w: torch.einsum("kic,kjc->ijc", (y := x.sin()), y).tanh(),
        lambda x, w: (x.sin().softmax(0) + w).softmax(1) * w.T[:, None],
    ],
    ids=["transposed operand", "rotated twice", "outgoing", "incoming", "softmax on two axes"],
)
def test_axes_of_equal_length_are_told_apart(function, device):
    inputs = [torch.randn(shape, dtype=torch.float64, device=device) for shape in ((23, 23, 23), (23, 23))]
    outcome = check(function, inputs)
    assert outcome.loops and outcome.share < 0.8


def test_many_lengths_through_one_wrapper(block, fuse, device):
    fitted = snugfit.fit(block, BUDGET, fuse=fuse)
    for length in (64, 511, 513, 97, 700, 511):
        check(block, [torch.randn(2, length, 8, device=device)], BUDGET, fitted)


@pytest.mark.slow
def test_a_smaller_input_fits_where_a_larger_one_did(block, fuse, device):
    budget = minimum_of(block, [torch.randn(3, 64, 8, device=device)], fuse=fuse)
    fitted = snugfit.fit(block, budget, fuse=fuse)
    for shape in ((3, 64), (3, 63), (3, 61), (2, 64), (1, 64), (3, 33), (1, 1)):
        check(block, [torch.randn(*shape, 8, device=device)], budget, fitted)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[:, None, None] * x[:, None] + x).sin().sum((1, 2)),
        lambda x: (x[:, None] - x).abs().topk(3).values,
        lambda x: F.avg_pool2d((x[:, None] * x)[None], 3, 2, 1).amax(-1),
    ],
    ids=["nested", "top-k", "halo"],
)
def test_the_minimum_does_not_grow_as_the_input_shrinks(function, device):
    minima = [minimum_of(function, [torch.randn(size, device=device)]) for size in (67, 128, 181, 256, 257)]
    assert minima == sorted(minima)


def test_a_tighter_budget_uses_no_more_memory(block, fuse, device):
    inputs = [torch.randn(2, 127, 8, device=device)]
    least = minimum_of(block, inputs, fuse=fuse)
    peaks = [check(block, inputs, int(least * 1.5**step), fuse=fuse).peak_bytes for step in range(7)]
    assert peaks == sorted(peaks) and peaks[0] * 4 < peaks[-1]


def test_a_padded_batch_after_an_unpadded_one(block, fuse, device):
    def model(x, keep):
        return block(x, None if keep.all() else keep[:, None, None])

    fitted, x = snugfit.fit(model, BUDGET, fuse=fuse), torch.randn(2, 257, 8, device=device)
    for lengths in ((257, 257), (257, 100), (3, 257), (257, 257)):
        keep = torch.arange(257, device=device) < torch.tensor(lengths, device=device)[:, None]
        assert check(model, [x, keep], BUDGET, fitted).share < 0.5


@pytest.mark.parametrize("batch", [1, 0])
def test_a_batch_of_one_or_none(batch, block, fuse, device):
    fitted = snugfit.fit(block, BUDGET, fuse=fuse)
    for size in (2, batch):
        check(block, [torch.randn(size, 401, 8, device=device)], BUDGET, fitted)
    check(block, [torch.randn(batch, 37, 8, device=device)], fuse=fuse)


def test_an_empty_batch_is_planned_on_request(block, device):
    assert not check(block, [torch.randn(0, 37, 8, device=device)], BUDGET, fuse=True).loops


@pytest.mark.parametrize("added", [False, True], ids=["filled", "added"])
@pytest.mark.parametrize("fill", [-math.inf, -1e12, torch.finfo(torch.float32).min])
def test_fully_masked_rows_are_as_in_eager(fill, added, fuse, device):
    """NaN under -inf, and the mean of the values under a finite fill."""

    def attend(x, hidden):
        scores = x @ x.mT + torch.where(hidden, fill, 0.0) if added else (x @ x.mT).masked_fill(hidden, fill)
        return scores.softmax(-1) @ x

    hidden = torch.rand(2, 301, 301, device=device) > 0.5
    hidden[0, 7], hidden[1] = True, True
    assert check(attend, [torch.randn(2, 301, 4, device=device), hidden], 200_000, fuse=fuse).share < 0.2


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::2, :301, ::2],
        lambda x: x[:2, :301, :8].mT.contiguous().mT,
        lambda x: x[:1, 5:306, 8:].expand(2, -1, -1),
    ],
    ids=["gaps", "transposed", "expanded"],
)
def test_inputs_that_are_not_contiguous(view, block, fuse, device):
    fitted, base = snugfit.fit(block, BUDGET, fuse=fuse), torch.randn(4, 400, 16, device=device)
    for x in (view(base).contiguous(), view(base)):
        assert check(block, [x], BUDGET, fitted).share < 0.5


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last], ids=str)
def test_channels_last_images(weights, device):
    size = (671, 411) if device == "cuda" else (67, 41)  # Each CUDA convolution is given a workspace.
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 2, 3, padding=1)
    model = nn.Sequential(*layers).double().to(device, memory_format=weights)
    fitted, image = snugfit.fit(model, "min"), torch.randn(2, 3, *size, dtype=torch.float64, device=device)
    for layout in (torch.contiguous_format, torch.channels_last):
        assert check(model, [image.contiguous(memory_format=layout)], fitted=fitted).share < 0.7


def test_autocast_is_followed_on_and_off(block, fuse, device):
    fitted, x = (
        snugfit.fit(lambda x: block.mlp(block(x)), BUDGET, fuse=fuse),
        torch.randn(2, 301, 8, device=device),
    )
    for enabled in (False, True, False):
        with torch.autocast(device, torch.bfloat16, enabled=enabled):
            expected, found = (run(each, [x], device) for each in (lambda x: block.mlp(block(x)), fitted))
        assert found.outputs[0].dtype == (torch.bfloat16 if enabled else torch.float32)
        assert_close(found.outputs[0], expected.outputs[0])
        assert found.peak_bytes <= BUDGET < expected.peak_bytes


def test_logits_at_half_precision_round_no_worse_in_pieces(device):
    def loss(hidden, head, labels):
        return F.cross_entropy(F.linear(hidden, head), labels)

    torch.manual_seed(0)
    hidden, head = (torch.randn(size, 16, device=device).bfloat16() for size in (2003, 101))
    labels = torch.randint(101, (2003,), device=device)
    exact, eager = loss(hidden.double(), head.double(), labels), loss(hidden, head, labels)
    found = run(snugfit.fit(loss, 300_000), [hidden, head, labels], device)
    rounding = exact * torch.finfo(torch.bfloat16).eps
    assert (found.outputs[0] - exact).abs() <= 2 * (eager - exact).abs() + rounding
    assert found.peak_bytes <= 300_000
