"""Windowed operators' derivatives against autograd: their numbers, memory and axis rules."""

import functools
import itertools

import pytest
import torch
from torch import fx

import snugfit
from derivative_checks import WINDOWS, check_derivative, derivative_graph, filed, is_for_gradients
from snugfit._operators.values import TensorMetadata, instances
from snugfit._torch_private import plain_dispatch
from snugfit.plugin import check_axis_rules
from snugfit_meta_prop._analysis.propagate import analyse
from snugfit_meta_prop._tables.axes import RULES
from snugfit_meta_prop._tables.derivatives import DERIVATIVES, Form

aten = torch.ops.aten
SLAB_CONVOLUTION = torch.ops.snugfit.slab_convolution.default
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.bfloat16: 6e-2}


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def cases(dtype, device, k):
    """`k` scales the images."""

    def r(*shape, grad=True):
        return torch.randn(shape, dtype=dtype, device=device).requires_grad_(grad)

    def last(tensor):
        return channels_last(tensor.detach()).requires_grad_()

    line, image, volume = r(2, 4, 11 * k), r(2, 4, 7 * k, 6 * k), r(1, 4, 5 * k, 4, 5)
    conv, square = aten.conv2d.default, r(6, 4, 3, 3)
    found = {
        "conv": (conv, image, square, r(6), [1], [1]),
        "conv last": (conv, last(image), last(square), None, [1, 1], [1, 0]),
        "conv strided": (conv, image, square, None, [2, 3], [1, 2]),
        "conv pointwise": (conv, last(image), r(5, 4, 1, 1)),
        "conv sparse": (conv, image, r(5, 4, 1, 1), None, [2]),
        "conv overpadded": (conv, image, square, None, [1], [3]),
        "conv grouped": (conv, image, r(6, 2, 3, 2), r(6), [1], [1], [2, 1], 2),
        "conv depthwise": (conv, last(image), r(4, 1, 5, 5), r(4), [1], [2], [1], 4),
        "conv unbatched": (conv, r(4, 7 * k, 6), square, r(6)),
        "conv frozen": (conv, image, r(6, 4, 3, 3, grad=False), r(6)),
        "conv of data": (conv, image.detach(), r(6, 4, 2, 2), None, [2]),
        "conv same": (aten.conv2d.padding, image, r(6, 4, 2, 3), None, [1], "same"),
        "conv1d": (aten.conv1d.default, line, r(3, 4, 3), r(3), [2], [1]),
        "conv1d valid": (aten.conv1d.padding, line, r(3, 4, 3), None, [1], "valid"),
        "conv3d": (aten.conv3d.default, volume, r(3, 4, 3, 3, 3), r(3), [1], [1]),
        "conv3d same": (aten.conv3d.padding, last(volume), r(3, 4, 1, 3, 3), None, [1], "same"),
        "transposed1d": (aten.conv_transpose1d.default, line, r(4, 3, 3), None, [1], [0], [1], 1, [2]),
        "transposed2d": (aten.conv_transpose2d.input, image, r(4, 3, 4, 3), r(6), [2], [1], [0, 1], 2),
        "transposed3d": (aten.conv_transpose3d.input, volume, r(4, 3, 2, 2, 2), r(3), [2]),
        "convolution": (aten.convolution.default, line, r(4, 3, 3), None, [2], [1], [1], True, [1], 1),
        "max_pool1d": (aten.max_pool1d.default, line, [3], [2], [1]),
        "max_pool2d": (aten.max_pool2d.default, image, [3], [2], [1]),
        "max_pool2d ties": (aten.max_pool2d.default, last(image.round()), [3], [2], [0], [1], True),
        "max_pool2d unbatched": (aten.max_pool2d.default, r(3, 7 * k, 8), [2]),
        "max_pool3d": (aten.max_pool3d.default, volume, [2]),
        "max_pool3d last": (aten.max_pool3d.default, last(volume), [2]),
        "avg_pool1d": (aten.avg_pool1d.default, line, [3], [1], [1], False, False),
        "avg_pool2d": (aten.avg_pool2d.default, image, [3], [2], [1], True),
        "avg_pool2d last": (aten.avg_pool2d.default, last(image), [3], [2], [0], True),
        "global1d": (aten.adaptive_avg_pool1d.default, line, [1]),
        "global2d": (aten.adaptive_avg_pool2d.default, image, [1, 1]),
        "global3d": (aten.adaptive_avg_pool3d.default, volume, [1, 1, 1]),
        "adaptive": (aten.adaptive_avg_pool2d.default, image, [3, 4]),
        "reflect": (aten.pad.default, image, [1, 2, 3, 0], "reflect"),
        "reflect last": (aten.pad.default, last(image), [1, 1, 1, 1], "reflect"),
        "replicate": (aten.pad.default, line, [2, 1], "replicate"),
        "shuffle": (aten.pixel_shuffle.default, image, 2),
        "nearest1d": (aten.upsample_nearest1d.vec, line, None, [2.0]),
        "nearest2d": (aten.upsample_nearest2d.vec, image, None, [2.0, 2.0]),
        "nearest2d last": (aten.upsample_nearest2d.vec, last(image), [14 * k, 9 * k], None),
        "nearest3d": (aten.upsample_nearest3d.vec, volume, None, [2.0] * 3),
        "nearest exact": (aten._upsample_nearest_exact2d.vec, image, None, [2.0, 4.0]),
        "nearest exact 1d": (aten._upsample_nearest_exact1d.vec, line, None, [1.5]),
        "nearest exact 3d": (aten._upsample_nearest_exact3d.vec, volume, None, [2.0, 1.0, 1.5]),
        "linear": (aten.upsample_linear1d.vec, line, None, False, [4.0]),
        "bilinear": (aten.upsample_bilinear2d.vec, last(image), None, False, [2.0, 2.0]),
        "bicubic": (aten.upsample_bicubic2d.vec, image, None, False, [2.0, 2.0]),
        "trilinear": (aten.upsample_trilinear3d.vec, volume, None, False, [2.0] * 3),
    }
    if dtype != torch.bfloat16:
        found["avg_pool3d"] = aten.avg_pool3d.default, last(volume), [2], [], [0], False, True, 3
        found["bilinear, antialiased"] = aten._upsample_bilinear2d_aa.vec, image, None, False, [0.5, 0.7]
        found["bicubic, antialiased"] = aten._upsample_bicubic2d_aa.vec, image, [5, 4], True, None
    return found


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_derivatives_match_autograd(dtype, device, subtests):
    for name, (op, *args) in cases(dtype, device, 6).items():
        with subtests.test(name):
            check_derivative(op, *args, tolerance=max(TOLERANCES[dtype], 1e-2 * (device == "cuda")))


@pytest.mark.parametrize(
    ("image", "weight", "stride", "padding", "dilation"),
    [
        pytest.param((1, 32, 64, 64), (32, 32, 3, 3), 1, 2, 2, id="dilated"),
        pytest.param((1, 8, 4, 64, 64), (8, 8, 5, 5, 5), 1, 2, 1, id="padded volume"),
        pytest.param((1, 64, 2000), (16, 64, 31), 1, 15, 1, id="long kernel"),
        pytest.param((2, 32, 56, 56), (64, 32, 14, 14), 14, 0, 1, id="patches"),
    ],
)
@pytest.mark.parametrize("threads", [1, 2, 4])
def test_a_convolution_that_the_cpu_unfolds_is_bounded(
    image, weight, stride, padding, dilation, threads, request
):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    tensors = [torch.randn(shape, requires_grad=True) for shape in (image, weight)]
    op = getattr(aten, f"conv{len(image) - 2}d").default
    check_derivative(op, *tensors, None, [stride], [padding], [dilation], tolerance=1e-3)


@pytest.mark.parametrize("rank", [1, 2])
def test_a_padded_average_with_the_channels_last(rank, device):
    """The reference has them first, as CUDA's own kernel for this is wrong in torch 2.11."""
    op, window = getattr(aten, f"avg_pool{rank}d").default, ([3], [2], [1])
    image = torch.randn(2, 16, *[61] * rank, dtype=torch.float64, device=device, requires_grad=True)
    seed = channels_last(torch.randn_like(op(image, *window)))
    graph = derivative_graph(op, (image, *window), {}, Form.PLANNED)
    graph.find_nodes(op="placeholder")[1].meta["tensor_meta"] = TensorMetadata.of(seed)
    module = fx.GraphModule(torch.nn.Module(), graph)
    with plain_dispatch(), snugfit.watch(analyse(graph, seed.device).peak_bytes, device=device):
        found = module(image, seed)[1]
    torch.testing.assert_close(found, torch.autograd.grad(op(image, *window), image, seed.contiguous()))


@pytest.mark.parametrize("rank", [2, 3])
def test_a_pools_gradient_does_not_depend_on_the_layout(rank, device):
    """Each layout has its own kernels, and a piece of an image may lie otherwise than the whole."""
    image = torch.randn(2, 3, *(13, 11, 9)[:rank], dtype=torch.float64, device=device, requires_grad=True)
    for kernel, stride, padding, ceil, flag in itertools.product((2, 3), (1, 2, 3), *[(0, 1)] * 3):
        window = [kernel] * rank, [stride] * rank, [padding] * rank
        for name, options in (
            ("max", ([1 + flag] * rank, bool(ceil))),
            ("avg", (bool(ceil), bool(flag), None)),
        ):
            result = getattr(aten, f"{name}_pool{rank}d")(image, *window, *options)
            (expected,) = torch.autograd.grad(result, image, seed := torch.randn_like(result))
            spare = [
                size - count * stride for size, count in zip(image.shape[2:], seed.shape[2:], strict=True)
            ]
            second = channels_last(image.detach()) if name == "max" else spare
            op = getattr(torch.ops.snugfit, f"{name}_pool_gradient")
            torch.testing.assert_close(op(channels_last(seed), second, *window, *options), expected)


class RuleChecker(fx.Interpreter):
    def call_function(self, target, args, kwargs):
        if target in filed(RULES, *WINDOWS):
            self.module.checked.update([target] if check_axis_rules(target, *args, **kwargs) else [])
        return super().call_function(target, args, kwargs)


def checked_rules(op, *args):
    module, graph = torch.nn.Module(), derivative_graph(op, args, {}, Form.PLANNED)
    module.checked = set()
    with plain_dispatch():
        RuleChecker(module, graph=graph).run(*instances(args, torch.Tensor), torch.randn_like(op(*args)))
    return module.checked


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_every_operator_divides_rightly(device):
    all_cases = cases(torch.float64, device, 1).values()
    checked = set().union(*(checked_rules(*case) for case in all_cases))
    # Autograd's own, which only a call that takes derivatives has.
    tensors = [torch.randn(s, dtype=torch.float64, device=device) for s in ((5, 4, 7), (5, 3, 9), (4, 3, 3))]
    for mask in ([True, False, False], [False, True, True]):
        op, geometry = aten.convolution_backward.default, ([4], [1], [0], [1], False, [0], 1)
        checked.update([op] if check_axis_rules(op, *tensors, *geometry, mask) else [])
    rules = set(filter(is_for_gradients, filed(RULES, *WINDOWS)))
    assert rules - checked == {SLAB_CONVOLUTION}
    entries = filed(DERIVATIVES, *WINDOWS)
    assert entries <= {op for op, *_ in all_cases}


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), list(itertools.product((1, 2, 3, 5), (1, 2, 3), (1, 2)))
)
def test_halos_suffice_for_any_geometry(kernel, stride, dilation):
    weight = torch.randn(1, 1, kernel, dtype=torch.float64, requires_grad=True)
    for length, padding in itertools.product((12, 13, 14)[:stride], range(kernel)):
        line = torch.randn(1, 1, length, dtype=torch.float64, requires_grad=True)
        checked_rules(aten.conv1d.default, line, weight, None, [stride], [padding], [dilation])
        extra = [length % stride]
        checked_rules(
            aten.conv_transpose1d.default, line, weight, None, [stride], [padding], extra, 1, [dilation]
        )
        for ceil in (False, True) if padding <= kernel // 2 else ():
            checked_rules(aten.max_pool1d.default, line, [kernel], [stride], [padding], [dilation], ceil)
            checked_rules(aten.avg_pool1d.default, line, [kernel], [stride], [padding], ceil, dilation == 1)
        for mode in ("reflect", "replicate") if stride == dilation == 1 else ():
            checked_rules(aten.pad.default, line, [padding, kernel - 1 - padding], mode)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_thin_slab_of_a_volume_is_not_unfolded():
    geometry = [1, 2, 1], [1, 1, 0], [1, 1, 1], 1
    small = torch.randn(2, 2, 5, 6, 5), torch.randn(3, 2, 3, 3, 3) / 8, torch.randn(3)
    for op in (aten.conv3d.default, SLAB_CONVOLUTION):
        assert len(check_axis_rules(op, *small, *geometry)) == 5
    slab, weight = torch.randn(1, 16, 4, 32, 32), torch.randn(16, 16, 3, 3, 3)
    with snugfit.watch(device="cpu") as usage:
        result = SLAB_CONVOLUTION(slab, weight, None, *geometry)
        torch.ops.snugfit.convolution_weight_gradient(result, slab, weight, *geometry)
    assert usage.peak_bytes < 8 * slab.nbytes  # Unfolded, it takes 13 times as much as the slab.
