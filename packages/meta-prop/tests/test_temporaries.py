"""Each operator's predicted peak and output layout against the real kernel's."""

import pytest
import torch
import torch.nn.functional as F

import snugfit
from snugfit._operators.values import has_strides
from snugfit.plugin import Call
from snugfit_fx_tracing._capture import RecordedCall
from snugfit_meta_prop import MetaInfoProp

LAST = torch.channels_last
PLAIN_3D = [1] * 3, [0] * 3, [1] * 3, False, [0] * 3
# Which kernel runs for these depends on the processor or on autograd, and the prediction covers the worst.
LOOSE = ("conv", "unmeasured", "matrix by batch", "nearest small", "sort integers", "linear frozen")


def cases(r, i):
    """`r(*shape)` makes floats and `i(high, *shape)` integers."""
    x, turned, image = r(6, 170, 256), r(170, 6, 256).transpose(0, 1), r(1, 32, 70, 90)
    weight, bias = r(384, 256).requires_grad_(), r(384)
    q, k = r(2, 300, 4, 32).transpose(1, 2), r(2, 330, 4, 32).transpose(1, 2)
    sdpa, conv = F.scaled_dot_product_attention, F.conv2d
    return {
        "add promoted": (torch.add, x, i(5, 6, 170, 256)),
        "add broadcast": (torch.add, turned, r(256)),
        "compare": (torch.gt, i(5, 900, 300), 0.5),
        "where": (torch.where, x > 0, x, 0.0),
        "masked_fill": (torch.masked_fill, turned, r(170, 256) > 0, 0.0),
        "cast": (lambda t: t.double(), turned),
        "gelu": (F.gelu, turned),
        "in place, untagged": (lambda t: torch.ops.aten.gelu_((t * 2).abs_()).gt_(1).xlogy_(2), turned),
        "in place, promoted": (lambda t, other: (t * 2).eq_(other).copysign_(other), x, i(5, 6, 170, 256)),
        "pow": (torch.pow, x, 3.0),
        "tril": (torch.tril, turned),
        "linear": (F.linear, x, weight, bias),
        "linear turned": (F.linear, turned, weight, bias),
        "linear frozen": (F.linear, turned, r(384, 256)),
        "linear sliced": (F.linear, x[:, 10:99], weight),
        "linear deep": (F.linear, r(700, 3072), r(768, 3072)),
        "linear wide": (F.linear, r(64, 256), r(20011, 256)),
        "linear one row": (F.linear, r(1, 1, 768), r(5003, 768)),
        "addmm": (torch.addmm, bias, r(999, 256), weight.T),
        "matmul": (torch.matmul, q, k.mT),
        "matmul broadcast": (torch.matmul, q, k[:1].mT),
        "bmm strided": (torch.bmm, r(90, 80, 16).permute(2, 0, 1), r(80, 70, 16).permute(2, 0, 1)),
        "bmm sliced": (torch.bmm, r(16, 200, 160)[:, 8:96], r(16, 200, 160).mT),
        "einsum": (torch.einsum, "bikd,bjkd->bijd", r(1, 60, 50, 32), r(1, 70, 50, 32)),
        "softmax": (F.softmax, turned, -1),
        "softmax widened": (lambda t: t.softmax(-1, dtype=torch.float32), x),
        "softmax inner": (F.log_softmax, x, 1),
        "layer_norm": (F.layer_norm, turned, (256,), r(256), r(256)),
        "rms_norm": (F.rms_norm, x, (256,), r(256)),
        "group_norm": (F.group_norm, image, 8, r(32), r(32)),
        "group_norm last": (F.group_norm, image.contiguous(memory_format=LAST), 8),
        "batch_norm": (F.batch_norm, image, r(32), r(32).abs(), r(32), r(32)),
        "batch_norm sliced": (F.batch_norm, image[:, :, 5:50], r(32).float(), r(32).abs().float()),
        "batch_norm last": (
            F.batch_norm,
            image.contiguous(memory_format=LAST)[:, :, 5:50],
            r(32),
            r(32).abs(),
        ),
        "instance_norm": (F.instance_norm, r(2, 16, 20, 30, 30)),
        "normalize": (F.normalize, x, 2, -1),
        "cross_entropy": (F.cross_entropy, r(300, 1001), i(1001, 300)),
        "cross_entropy smoothed": (
            lambda s, t: F.cross_entropy(s, t, label_smoothing=0.1),
            r(300, 1001),
            i(9, 300),
        ),
        "mse": (F.mse_loss, x, turned),
        "bce": (F.binary_cross_entropy_with_logits, x, x.sigmoid()),
        "sum": (torch.sum, turned),
        "sum of booleans": (lambda t: t.sum(-1), x > 0),
        "mean": (lambda t: t.mean(-1), x),
        "mean outer": (lambda t: t.mean(0), r(9000, 64)),
        "var_mean": (lambda t: torch.var_mean(t, (2, 3)), image[:, :, 5:50]),
        "max": (lambda t: t.max(1), turned),
        "argmax": (lambda t: t.argmax(-1), turned),
        "logsumexp": (torch.logsumexp, x, -1),
        "cumsum": (torch.cumsum, turned, 1),
        "cumsum of booleans": (torch.cumsum, x > 0, -1),
        "topk": (torch.topk, r(200, 6000), 10),
        "topk short": (torch.topk, r(20000, 8), 2),
        "sort": (torch.sort, x),
        "sort long": (torch.sort, r(20, 9000)),
        "sort integers": (torch.sort, i(8, 50000)),
        "embedding": (F.embedding, i(384, 9, 101)[:, 1:], weight),
        "index": (lambda t, a, b: t[a, b], r(50, 60), i(50, 400, 1), i(60, 500)),
        "gather": (torch.gather, turned, -1, i(256, 6, 170, 300)),
        "cat": (lambda *ts: torch.cat(ts, 1), x, turned),
        "roll": (torch.roll, turned, (1, 2), (1, 2)),
        "repeat": (lambda t: t.repeat(2, 1, 2), turned),
        "repeat_interleave": (lambda t: t.repeat_interleave(3, 0), turned),
        "pad": (F.pad, image[:, :, 3:], (1, 2, 3, 4)),
        "pad reflect": (F.pad, image[:, :, 3:], (1, 2, 3, 4), "reflect"),
        "dropout": (F.dropout, x, 0.3),
        "cdist": (lambda a, b: torch.cdist(a.float(), b.float()), r(500, 64), r(700, 64)),
        "sdpa": (sdpa, q, k, k),
        "sdpa masked": (sdpa, q, k, k, r(2, 1, 300, 330) > -1),
        "sdpa biased": (sdpa, q.contiguous(), k, k, r(1, 4, 300, 330)),
        "sdpa causal": (lambda t: sdpa(t, t, t, is_causal=True), r(1, 4, 900, 64)),
        "sdpa one query": (sdpa, r(1, 12, 1, 64), r(1, 12, 2000, 64), r(1, 12, 2000, 64)),
        "sdpa grouped": (lambda a, b: sdpa(a, b, b, enable_gqa=True), q, k[:, :2]),
        "sdpa grouped masked": (lambda a, b, m: sdpa(a, b, b, m, enable_gqa=True), q, k[:, :2], r(300, 330)),
        "sdpa wide": (sdpa, *[r(1, 1, 700, 512)] * 3),
        "sdpa five dims": (sdpa, q[None], k[None], k[None]),
        "conv": (conv, image, r(48, 32, 3, 3), r(48), 1, 1),
        "conv small": (conv, r(1, 16, 12, 90), r(16, 16, 3, 3), None, 1, 1),
        "conv large": (conv, r(1, 128, 130, 256), r(128, 128, 3, 3), r(128), 1, 1),
        "conv batched": (conv, r(4, 64, 28, 28), r(256, 64, 1, 1)),
        "conv pointwise": (conv, image, r(128, 32, 1, 1)),
        "conv strided": (conv, image, r(64, 32, 1, 1), None, 2),
        "conv stem": (conv, r(2, 3, 160, 160), r(64, 3, 7, 7), None, 2, 3),
        "conv patches": (conv, r(1, 3, 224, 224), r(96, 3, 16, 16), r(96), 16),
        "conv to rgb": (conv, image, r(3, 32, 3, 3), r(3), 1, 1),
        "conv sliced": (conv, image[:, :, 5:50], r(48, 32, 3, 3), None, 1, 1),
        "conv last": (conv, image.contiguous(memory_format=LAST), r(48, 32, 3, 3), None, 1, 1),
        "conv depthwise": (conv, image, r(32, 1, 7, 7), r(32), 1, 3, 1, 32),
        "conv depthwise last": (
            conv,
            image.contiguous(memory_format=LAST),
            r(32, 1, 7, 7),
            None,
            1,
            3,
            1,
            32,
        ),
        "conv grouped": (conv, image, r(40, 8, 3, 3), None, 1, 1, 1, 4),
        "conv narrow groups": (conv, r(1, 24, 129, 129), r(8, 6, 7, 7), r(8), 1, 0, 1, 4),
        "conv of a line, strided": (F.conv1d, r(1, 32, 3125), r(64, 32, 3), None, 3),
        "conv from rgb's gradient": (
            torch.nn.grad.conv2d_input,
            (2, 4, 158, 158),
            r(3, 4, 3, 3),
            r(2, 3, 156, 156),
        ),
        "conv3d's gradients, grouped": (
            lambda *ts: torch.ops.aten.convolution_backward(*ts, [9], *PLAIN_3D, 3, [True] * 3),
            r(2, 9, 7, 3, 19),
            r(2, 27, 9, 3, 27),
            r(9, 9, 3, 1, 9),
        ),
        "conv transposed, with its bias's gradient": (
            lambda *ts: torch.ops.aten.convolution_backward(
                *ts, [63], [2], [2], [1], True, [1], 1, [True] * 3
            ),
            r(21, 63, 166),
            r(21, 63, 84),
            r(63, 63, 3),
        ),
        "conv dilated": (conv, image, r(32, 32, 3, 3), None, 1, 2, 2),
        "conv1d": (F.conv1d, r(1, 80, 3000), r(64, 80, 3), r(64), 2, 1),
        "conv3d": (F.conv3d, r(1, 16, 24, 24, 24), r(16, 16, 3, 3, 3), r(16), 1, 1),
        "conv3d thin": (F.conv3d, r(1, 1, 32, 32, 32), r(8, 1, 3, 3, 3), r(8), 1, 1),
        "conv transposed": (F.conv_transpose2d, image, r(32, 16, 4, 4), r(16), 2, 1),
        "conv3d transposed": (F.conv_transpose3d, r(1, 16, 12, 12, 12), r(16, 8, 2, 2, 2), r(8), 2),
        "max_pool": (F.max_pool2d, image[:, :, 3:], 3, 2, 1),
        "max_pool3d": (F.max_pool3d, r(1, 8, 32, 32, 32), 2),
        "avg_pool": (F.avg_pool2d, image.contiguous(memory_format=LAST), 2),
        "adaptive_pool": (F.adaptive_avg_pool2d, image, 1),
        "nearest": (lambda t: F.interpolate(t, scale_factor=2.0), image[:, :, 3:]),
        "nearest last": (lambda t: F.interpolate(t, scale_factor=2.0), image.contiguous(memory_format=LAST)),
        "bilinear": (lambda t: F.interpolate(t, scale_factor=2.0, mode="bilinear"), image),
        "unmeasured fft": (lambda t: torch.fft.irfft2(torch.fft.rfft2(t.float())), image),
        "unmeasured unfold": (F.unfold, image, 3),
        "unmeasured lstm": (torch.nn.LSTM(256, 64, 2).to(x.device, x.dtype), x),
        "matrix by batch": (torch.matmul, r(64, 170).requires_grad_(), turned),
        "argmax flat": (torch.argmax, turned),
        "nearest small": (lambda t: F.interpolate(t, scale_factor=2.0), image[:, :, :20, :20]),
        "pad reflect last": (F.pad, image.contiguous(memory_format=LAST), (1, 2, 3, 4), "reflect"),
        "nearest volume last": (
            lambda t: F.interpolate(t, scale_factor=2.0),
            r(1, 16, 12, 12, 12).contiguous(memory_format=torch.channels_last_3d),
        ),
        "sort columns": (torch.sort, r(9000, 64), 0),
        "scatter into an expanded tensor": (lambda t: t[0].expand(t.shape).slice_scatter(t[:2], 0, 0, 2), x),
        "scatter into a part": (lambda t: (t * 2)[:2].select_scatter(t[0], 0, 1), x),
        "scatter into a part of an input": (lambda t: t[:2].slice_scatter(t[:1], 0, 0, 1), x),
        "pixel_shuffle": (F.pixel_shuffle, image[:, :, 3:], 2),
    }


NAMES = list(cases(lambda *s: torch.empty(s, device="meta"), lambda _, *s: torch.empty(s, device="meta")))


@pytest.fixture(scope="module")
def made():
    return {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_a_kernel_needs_no_more_than_predicted(name, dtype, device, made):
    if (dtype, device) not in made:
        made[dtype, device] = cases(
            lambda *shape: torch.randn(shape, dtype=dtype, device=device),
            lambda high, *shape: torch.randint(high, shape, device=device),
        )
    function, *args = made[dtype, device][name]
    capture = RecordedCall(Call(function, args, {}))
    facts = MetaInfoProp(capture.module).run()
    with snugfit.watch(device=device) as usage:
        result = function(*args)
    assert usage.peak_bytes <= facts.peak_bytes
    real = snugfit.plugin.TensorMetadata.of(result[0] if isinstance(result, tuple) else result)
    predicted = facts.nodes[capture.graph.output_node().args[0][0]].value
    assert (predicted.shape, predicted.dtype) == (real.shape, real.dtype)
    assert has_strides(real, predicted.stride)
    if device == "cpu" and dtype == torch.float32 and not name.startswith(LOOSE):
        assert facts.peak_bytes <= 1.35 * usage.peak_bytes + 4096


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("shape", [(3, 16, 400), (3, 16, 21, 19)], ids=str)
@torch.no_grad()
def test_an_unfolded_image_is_not_in_doubt(shape, groups):
    """Otherwise a budget far too small for it would be tried, not refused."""
    image = torch.randn(shape, dtype=torch.float64)
    weight = image.new_ones(2, 16 // groups, *[5] * (len(shape) - 2))
    convolve, args = F.conv1d if len(shape) == 3 else F.conv2d, (image, weight, None, 1, 2, 1, groups)
    facts = MetaInfoProp(RecordedCall(Call(convolve, args, {})).module).run()
    with snugfit.watch() as usage:
        convolve(*args)
    assert 0.7 * usage.peak_bytes <= facts.least_peak_bytes <= usage.peak_bytes <= facts.peak_bytes
