"""Loops cross scatters, diagonals, transforms and several losses, so that no large tensor stays whole."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import snugfit

pytestmark = pytest.mark.filterwarnings("ignore:The budget is unverified")
N, EDGES = 701, 20_011


def r(*shape):
    return torch.randn(shape, dtype=torch.float64)


def edges(gather, scatter):
    def layer(h, up, down, source, target):
        return scatter(h, target, (gather(h, source) * gather(h, target) @ up).tanh() @ down)

    return layer, lambda: (r(53, 8), r(8, 64), r(64, 8), *torch.randint(51, (2, EDGES)))


def by_scatter(kind, has_self):
    def scatter(h, target, messages):
        index = target[:, None].expand_as(messages)
        return h.scatter_reduce(0, index, messages, kind, include_self=has_self)

    return edges(lambda h, index: h.index_select(0, index), scatter)


def of_kernel(change):
    def product(x, v):
        kernel = (x @ x.T).tanh() * 2
        changed = change(kernel, v[:, 0])
        return (changed if changed.shape == kernel.shape else kernel) @ v

    return product, lambda: (r(N, 3), r(N, 2))


def of_scores(read):
    return lambda a, b, labels: read(a @ b.T, labels), lambda: (r(N, 3), r(N, 3), torch.randint(N, (N,)))


def several_losses(x, head, labels):
    logits, labels = (x @ head)[:, :-1].contiguous(), labels[:, 1:]
    each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
    loss = (each.sum(1) / (labels > 3).sum(1)).mean() + 0.1 * logits.logsumexp(-1).square().mean()
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum() / labels.numel()
    return loss + (logits.argmax(-1) == labels).sum() / 7 + entropy.detach()


def upsampled(mode, **options):
    def loss(x):
        return F.interpolate(x, mode=mode, **options).softmax(1).square().mean()

    return loss, lambda: (r(1, 21, *[7, 9, 6][: 2 + (mode == "trilinear")]),)


def spectrum(x, w):
    return torch.fft.irfft(torch.fft.rfft(x @ w, n=1024) * torch.fft.rfft(w[0], n=1024)).tanh().mean(-1)


def solved(x, w):
    root = (x @ w).view(-1, 16, 16)
    factor = torch.linalg.cholesky_ex(root @ root.mT + torch.eye(16, device=x.device)).L
    return torch.linalg.solve_triangular(factor, root, upper=False).square().mean((1, 2))


def rows(x):
    return torch.arange(len(x), device=x.device)


PROGRAMS = {
    "index_add": edges(lambda h, index: h[index], lambda h, j, m: torch.zeros_like(h).index_add_(0, j, m)),
    "index_put": edges(lambda h, index: h[index], lambda h, j, m: h.index_put((j,), m, accumulate=True)),
    "scatter_add": edges(
        lambda h, i: F.embedding(i, h), lambda h, j, m: h.scatter_add(0, j[:, None].expand_as(m), m)
    ),
    "mean of messages": by_scatter("mean", False),
    "largest message": by_scatter("amax", False),
    "eye": of_kernel(lambda k, d: k + 0.1 * torch.eye(N, device=k.device)),
    "diag": of_kernel(lambda k, d: k + d.diag()),
    "diag_embed": of_kernel(lambda k, d: k + d.diag_embed()),
    "fill_diagonal_": of_kernel(lambda k, d: k.fill_diagonal_(0)),
    "a write into the diagonal": of_kernel(lambda k, d: k.diagonal().add_(d)),
    "a masked write": of_kernel(lambda k, d: k.index_put_((k > 1,), k.new_zeros(()))),
    "a write by indices": of_kernel(lambda k, d: k.index_put_((rows(k), rows(k).flip(0)), d)),
    "a diagonal": of_scores(lambda s, _: s.log_softmax(-1).diag()),
    "a trace": of_scores(lambda s, _: s.softmax(-1).trace()),
    "labels by indices": of_scores(lambda s, labels: s.log_softmax(-1)[rows(s), labels]),
    "a broadcast": (lambda a, b: (a[:, None] - b).square().sum(-1).amin(1), lambda: (r(211, 16), r(211, 16))),
    "several losses": (several_losses, lambda: (r(2, 200, 4), r(4, 1500), torch.randint(1500, (2, 200)))),
    "trilinear": upsampled("trilinear", scale_factor=5),
    "bicubic": upsampled("bicubic", size=(150, 171), align_corners=True),
    "a Fourier transform": (spectrum, lambda: (r(N, 3), r(3, 512))),
    "a batch of solves": (solved, lambda: (r(2003, 3), r(3, 256))),
}


def run(call, inputs, device, trains):
    leaves = [each.requires_grad_() for each in inputs if trains and each.is_floating_point()]
    with torch.set_grad_enabled(trains), snugfit.watch(device=device) as usage:
        result = call(*inputs)
        gradients = torch.autograd.grad(result.sin().sum(), leaves) if trains else ()
    return (result, gradients), usage.peak_bytes


def check(function, inputs, device, trains):
    """In a fifth of the plain call's measured peak."""
    run(function, inputs, device, trains)  # Libraries take their workspaces.
    expected, plain = run(function, inputs, device, trains)
    found, peak = run(snugfit.fit(function, plain // 5), inputs, device, trains)
    assert_close(found, expected, rtol=1e-6, atol=1e-7)
    assert peak <= plain // 5


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_stays_whole(name, trains, device):
    torch.manual_seed(0)
    function, inputs = PROGRAMS[name]
    given = [each.to(device) for each in inputs()]
    if device == "cuda" and given[-1].shape == (EDGES,):  # Its allocator may add a MiB to each tensor.
        given[-2:] = torch.randint(51, (2, 10 * EDGES), device=device)
    check(function, given, device, trains)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("kind", [pytest.param(nn.LSTM, marks=pytest.mark.slow), nn.GRU])
def test_a_recurrent_layer_is_divided_along_its_batch(kind, trains, device):
    layer = kind(4, 32, 2, batch_first=True, bidirectional=True).double().to(device)

    def last_and_mean(x, *weights):
        outputs, states = layer(x)
        return outputs.mean((1, 2)) + states[0].flatten()[-len(x) :]

    batch = 40_009 if device == "cuda" else 1009  # cuDNN's scratch space is the same for any.
    check(last_and_mean, [r(batch, 20, 4).to(device), *layer.parameters()], device, trains)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("batch", "heads", "key_heads"), [(64, 2, 2), (1, 64, 64), (1, 64, 32)])
def test_cudas_fused_attention_is_divided_in_both_passes(batch, heads, key_heads, dtype):
    if dtype is torch.float32 and heads != key_heads:
        key_heads = heads  # No fused kernel has groups in float32.

    def attention(x, *weights):
        query, key, value = ((x @ w).unflatten(-1, (-1, 64)).transpose(1, 2) for w in weights)
        found = F.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=heads != key_heads
        )
        return found.sum(1).float().mean(-1)

    shapes = (batch, 4099, 16), (16, heads * 64), *[(16, key_heads * 64)] * 2
    inputs = [(r(*shape) / 2).to("cuda", dtype) for shape in shapes]
    run(attention, inputs, "cuda", True)
    expected, plain = run(attention, inputs, "cuda", True)
    fitted = snugfit.fit(attention, plain // 5)
    assert "fused_attention_gradients" in fitted.plan(*inputs).code
    found, peak = run(fitted, inputs, "cuda", True)
    for ours, theirs in zip((found[0], *found[1]), (expected[0], *expected[1]), strict=True):
        assert (ours - theirs).float().norm() <= theirs.float().norm() * (
            1e-3 if dtype is torch.float32 else 3e-2
        )
    assert peak <= plain // 5


@pytest.mark.gpu
@pytest.mark.parametrize("key_heads", [1, 2])
def test_a_long_sequences_heads_take_turns_in_the_backward_pass(key_heads):
    """At once, the kernel's workspace alone would take four times the query's size."""

    def attention(query, key, value):
        found = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return found[..., ::7, :].float().sin().sum()

    inputs = [r(1, 33_001, n, 64).to("cuda", torch.bfloat16).transpose(1, 2) for n in (16, *[key_heads] * 2)]
    run(attention, inputs, "cuda", True)
    expected, _ = run(attention, inputs, "cuda", True)
    found, peak = run(snugfit.fit(attention, budget := 4 * inputs[0].nbytes), inputs, "cuda", True)
    for ours, theirs in zip(found[1], expected[1], strict=True):
        assert (ours - theirs).float().norm() <= theirs.float().norm() * 1e-2
    assert peak <= budget


def with_jitter(x, v):
    kernel = (x @ x.T).tanh() + torch.eye(len(x)) + v[:, 0].diag()
    return kernel.log_softmax(-1)[rows(x), rows(x).flip(0)] + kernel.softmax(-1).diagonal()


CHANGING = {
    "edges": (
        PROGRAMS["index_add"][0],
        lambda n: (r(n // 9, 8), r(8, 64), r(64, 8), *torch.randint(9, (2, 20 * n))),
    ),
    "diagonals": (with_jitter, lambda n: (r(n, 3), r(n, 2))),
    "upsampling": (upsampled("bilinear", scale_factor=3)[0], lambda n: (r(1, 21, n // 13, n // 17),)),
    "a Fourier transform": (spectrum, lambda n: (r(n, 3), r(3, 512))),
}


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CHANGING)
def test_one_plan_serves_other_sizes(name, trains, asked):
    (function, inputs), budget = CHANGING[name], 2 << 20
    fitted = snugfit.fit(function, budget)
    for size in (701, 650, 601, 677, 523):
        given = inputs(size)
        expected, plain = run(function, given, "cpu", trains)
        found, peak = run(fitted, given, "cpu", trains)
        assert_close(found, expected, rtol=1e-6, atol=1e-7)
        assert peak <= budget < plain
    assert len(asked.fits) == 2, fitted.plan(*given)
