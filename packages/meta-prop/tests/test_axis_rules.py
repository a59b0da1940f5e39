"""Every rule against the numeric oracle, on awkward shapes."""

import itertools
import math

import pytest
import torch

from derivative_checks import is_for_gradients
from snugfit.plugin import Along, Axis, OpCall, Part, TensorMetadata, check_axis_rules, hookimpl
from snugfit_meta_prop._calls.axes import axes_of
from snugfit_meta_prop._tables.axes import RULES

aten = torch.ops.aten
torch.manual_seed(0)


def r(*shape):
    return torch.randn(shape, dtype=torch.float64)


def p(*shape):
    return r(*shape).sigmoid()


def c(*shape):
    return torch.complex(r(*shape), r(*shape))


def signal(kind):
    return (r if kind == "rfft" else c)(3, 6, 5)


def definite(*batch):
    root = r(*batch, 4, 4)
    return root @ root.mT + torch.eye(4)


def i(high, *shape):
    return torch.randint(high, shape)


def case(name, axes, *args, **kwargs):
    packet, _, overload = name.partition(".")
    namespace = torch.ops.snugfit if packet == "attention" else aten
    return pytest.param(
        getattr(getattr(namespace, packet), overload or "default"), axes, args, kwargs, id=name
    )


def with_specials():
    values = r(5, 7).round()
    values[1, 2] = values[1, 5] = math.nan
    values[2] = -math.inf
    values[3, 4] = math.inf
    return values


IGNORED = torch.tensor([-100, -100, 1, 4, -100, 0, 2])
FOURIER = ("fft", "ifft", "rfft", "irfft", "hfft")
OF_MATRICES = (
    "linalg_cholesky_ex linalg_inv_ex linalg_lu_factor_ex cholesky_inverse linalg_det linalg_slogdet logdet "
    "_linalg_det _linalg_slogdet linalg_eigvalsh linalg_svdvals"
)
ONE_LAYER = False, 1, 0.0, False, False
POOLS = [(f"{kind}_pool{n}d", n) for kind in ("max", "avg") for n in (1, 2, 3)]
UPSAMPLERS = [
    *[(f"upsample_nearest{n}d", n, ()) for n in (1, 2, 3)],
    ("_upsample_nearest_exact2d", 2, ()),
    *[
        (f"upsample_{name}{n}d", n, (False,))
        for name, n in [("linear", 1), ("bilinear", 2), ("trilinear", 3)]
    ],
    ("upsample_bicubic2d", 2, (False,)),
]

# The second field is how many axes the rule must find.
CASES = [
    case("add.Tensor", 3, r(5, 1, 5), r(5, 1)),
    case("where.self", 2, r(7, 1) > 0, r(7, 7), r(7)),
    case("masked_fill.Scalar", 3, r(2, 7, 7), r(1, 7) > 0, -1e9),
    case("_to_copy", 2, r(3, 5), dtype=torch.float32),
    case("dropout", 0, r(3, 5), 1.0, True),
    case("reshape", 3, r(2, 5, 7), [10, 7]),
    case("reshape", 4, r(6, 1, 10), [2, 3, 5, 2]),
    case("reshape", 2, r(4, 6), [6, 4]),
    case("reshape", 0, r(2, 3), [3, 2]),
    case("permute", 3, r(3, 3, 5), [1, -1, 0]),
    case("expand", 3, r(5, 1), [3, -1, 4]),
    case("select.int", 2, r(3, 3, 3), -2, 1),
    case("slice.Tensor", 2, r(3, 11), 1, 1, -2),
    case("slice.Tensor", 1, r(3, 11), 1, 1, None, 2),
    *[case(name, 2, [r(3, 2, 5), r(3, 3, 5)], 1) for name in ("cat", "concat", "concatenate")],
    case("cat", 2, [r(0), r(3, 3, 5)], -2),
    case("stack", 2, [r(3, 3), r(3, 3)], -2),
    case("roll", 1, r(3, 5, 5), [1, 2], [0, -1]),
    case("roll", 0, r(3, 5), [2]),
    case("flip", 1, r(5, 5), [0]),
    case("unfold", 1, r(3, 7), 1, 3, 2),
    case("repeat", 3, r(3, 1), [2, 3, 4]),
    case("repeat_interleave.self_int", 2, r(3, 5), 2, 1),
    case("pixel_shuffle", 4, r(2, 12, 3, 5), 2),
    case("tril", 3, r(2, 7, 7), -1),
    case("triu", 2, r(5, 7), 2),
    case("full", 2, [3, 5], 2.5),
    case("arange", 1, 7),
    case("arange.start", 1, -3, 7.0),
    case("arange.start_step", 1, 20, 3, -3),
    case("arange.start_step", 0, 0, 1, 0.1),
    *[
        case(name, 2, r(3, 4, 3), 1)
        for name in ("softmax.int", "log_softmax.int", "cumsum", "cumprod", "glu")
    ],
    *[case(name, 1, r(5, 5), 0) for name in ("logcumsumexp", "sort", "argsort")],
    *[case(name, 1, r(5, 5), stable=True) for name in ("sort.stable", "argsort.stable")],
    *[case(name, 1, r(5, 5), -1, False) for name in ("_softmax", "_log_softmax")],
    case("layer_norm", 1, r(5, 5, 5), [5, 5], r(5, 5), r(5, 5)),
    case("rms_norm", 2, r(5, 5, 5), [5], r(5)),
    case("batch_norm", 3, r(3, 3, 3), r(3), r(3), r(3), p(3), False, 0.1, 1e-5, True),
    case("batch_norm", 1, r(3, 3, 3), r(3), None, None, None, True, 0.1, 1e-5, True),
    case("batch_norm", 0, r(3, 3, 3), r(3), None, r(3), p(3), True, 0.1, 1e-5, True),
    case("instance_norm", 2, r(3, 3, 5), r(3), r(3), None, None, True, 0.1, 1e-5, True),
    case("group_norm", 2, r(2, 6, 5), 3, r(6), r(6)),
    case("prelu", 3, r(3, 3, 3), r(3)),
    case("embedding", 3, r(7, 5), i(7, 3, 7)),
    case("one_hot", 2, i(7, 3, 7), 7),
    case("index_select", 2, r(5, 5), 1, i(5, 7)),
    case("gather", 2, r(5, 5, 5), 1, i(5, 5, 7, 3)),
    case("gather", 3, r(3, 7, 5), -2, i(7, 3, 1, 5)),
    case("scatter_add", 2, r(5, 7), 1, i(7, 5, 1), r(5, 1)),
    case("scatter.src", 1, r(5, 5), 1, i(5, 5, 1), r(5, 1)),
    case("scatter.value", 1, r(5, 5), 0, i(5, 2, 5), 3.0),
    case("scatter_add", 2, r(5, 5), 1, i(5, 5, 3), r(5, 3)),
    case("index.Tensor", 6, r(3, 5, 5, 2), [None, i(5, 3, 1), i(5, 3)]),
    case("index.Tensor", 5, r(3, 5, 3, 5), [None, i(5, 3), None, i(5, 3)]),
    case("matmul", 5, r(3, 1, 5, 5), r(2, 5, 5)),
    case("matmul", 3, r(5), r(2, 5, 5)),
    case("mm", 3, r(5, 5), r(5, 5)),
    case("bmm", 4, r(5, 5, 5), r(5, 5, 5)),
    case("mv", 2, r(5, 5), r(5)),
    case("dot", 1, r(5), r(5)),
    case("outer", 2, r(5), r(5)),
    case("addmm", 2, r(5), r(5, 5), r(5, 5), beta=0.5),
    case("baddbmm", 3, r(5, 1), r(5, 5, 5), r(5, 5, 5), alpha=2),
    case("linear", 3, r(5, 5, 5), r(5, 5), r(5)),
    case("linear", 3, r(5, 5), r(5, 5)),
    case("einsum", 5, "bkid,bkjd->bijd", [r(2, 3, 3, 3), r(2, 3, 3, 3)]),
    case("einsum", 5, "...ij, ...jk", [r(2, 1, 3, 3), r(3, 3, 3)]),
    case("einsum", 1, "iij->ij", [r(3, 3, 3)]),
    case("cdist", 3, r(2, 29, 3), r(7, 3)),
    case(
        "attention",
        3,
        r(3, 3, 7, 4),
        r(3, 3, 7, 4),
        r(3, 1, 7, 4),
        [r(3, 7, 7), r(3, 1, 1, 7)],
        r(7, 7) > -1,
        -9.0,
        0.3,
    ),
    case("scaled_dot_product_attention", 3, r(3, 3, 7, 4), r(3, 3, 7, 4), r(3, 3, 7, 4), r(3, 1, 1, 7) > -1),
    case("scaled_dot_product_attention", 2, r(1, 3, 7, 4), r(1, 3, 9, 4), r(1, 3, 9, 4), is_causal=True),
    case(
        "scaled_dot_product_attention",
        3,
        r(2, 6, 7, 4),
        r(2, 3, 7, 4),
        r(2, 3, 7, 4),
        r(6, 7, 7),
        enable_gqa=True,
    ),
    *[case(name, 3, r(3, 5, 5), [0, -1], True) for name in ("sum.dim_IntList", "mean.dim", "logsumexp")],
    *[case(name, 2, r(5, 5)) for name in ("sum", "mean", "max", "min", "var", "std")],
    case("sum.dim_IntList", 2, r(5, 7) > 0, [1]),
    *[case(name, 2, with_specials(), [1]) for name in ("amax", "amin", "logsumexp")],
    *[case(name, 2, with_specials(), 1) for name in ("max.dim", "min.dim", "argmax", "argmin")],
    case("argmax", 0, r(5, 5)),
    case("max.dim", 2, i(3, 5, 7), 1, True),
    *[case(name, 2, r(5, 3) > 0) for name in ("any", "all")],
    *[case(name, 2, r(5, 3) > 0, 1) for name in ("any.dim", "all.dim")],
    *[case(name, 2, r(5, 3) > 0, [1]) for name in ("any.dims", "all.dims")],
    *[case(name, 1, r(5, 5), 1) for name in ("prod.dim_int", "median.dim")],
    *[case(name, 1, r(5, 5), [1]) for name in ("nansum", "count_nonzero.dim_IntList")],
    *[
        case(f"{name}.correction", 3, r(3, 5, 7) + 1e4, [1, 2])
        for name in ("var", "std", "var_mean", "std_mean")
    ],
    *[case(name, 2, r(5, 7), [1], False) for name in ("var.dim", "std.dim", "var_mean.dim")],
    case("linalg_vector_norm", 2, r(5, 7), 2, [1]),
    case("linalg_vector_norm", 1, r(5, 7), math.inf, [1]),
    case("topk", 2, r(5, 11), 3),
    case("topk", 2, r(11, 5), 4, 0, False),
    *[case("cross_entropy_loss", 1, r(7, 5), IGNORED, None, reduction) for reduction in (0, 1, 2)],
    case("cross_entropy_loss", 1, r(7, 5), IGNORED, p(5), 1, -100, 0.1),
    case("cross_entropy_loss", 1, r(7, 5), torch.full((7,), -100)),
    case("cross_entropy_loss", 2, r(5, 5, 5), i(5, 5, 5), p(5), 1, 2),
    case("cross_entropy_loss", 2, r(5, 5, 5), p(5, 5, 5), p(5)),
    *[case(name, 1, r(7, 5), IGNORED, p(5)) for name in ("nll_loss", "nll_loss_nd")],
    *[
        case(name, 2, r(5, 7), p(5, 7))
        for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div")
    ],
    case("mse_loss", 2, r(5, 7), r(5, 7), 0),
    case("binary_cross_entropy", 2, p(5, 7), p(5, 7), p(7), 2),
    case("binary_cross_entropy_with_logits", 2, r(5, 7), p(5, 7), None, p(7)),
    *[case(f"conv{n}d", 2 + n, r(2, 3, *[7] * n), r(4, 3, *[3] * n), r(4), [2], [1]) for n in (1, 2, 3)],
    *[
        case(f"conv{n}d.padding", 1 + n, r(4, *[7] * n), r(6, 2, *[3] * n), None, [1], "same", [2], 2)
        for n in (1, 2, 3)
    ],
    case("conv_transpose1d", 3, r(2, 3, 7), r(3, 4, 3), r(4), [2], [1], [1]),
    case("conv_transpose2d.input", 4, r(2, 4, 7, 5), r(4, 3, 4, 2), r(6), [2, 2], [1, 0], [0, 0], 2),
    case("conv_transpose3d.input", 4, r(1, 2, 3, 3, 3), r(2, 2, 2, 2, 2), None, [2]),
    case("convolution", 3, r(2, 3, 7), r(4, 3, 3), None, [1], [1], [1], False, [0], 1),
    *[case(name, 2 + n, r(2, 3, *[9] * n), [3], [2], [1]) for name, n in POOLS],
    *[case(f"adaptive_avg_pool{n}d", 2, r(2, 3, *[5] * n), [2] * n) for n in (1, 2, 3)],
    *[case("pad", 3, r(2, 7, 9), [2, 1, 0, 3], mode) for mode in ("constant", "reflect", "replicate")],
    case("im2col", 1, r(3, 3, 5, 5), [2, 2], [1, 1], [0, 0], [1, 1]),
    case("grid_sampler", 4, r(3, 3, 5, 5), r(3, 5, 5, 2), 0, 0, False),
    case("pad", 2, r(2, 7, 9), [2, 1], "circular"),
    case("_grouped_mm", 1, r(13, 8).float(), r(4, 12, 8).float().mT, torch.tensor([3, 3, 4, 13]).int()),
    case("_grouped_mm", 1, r(13, 8).float().T, r(13, 12).float(), torch.tensor([0, 5, 6, 11]).int()),
    case("_grouped_mm", 0, r(8, 12).float().T, r(2, 8, 4).float(), torch.tensor([4, 12]).int()),
    case("constant_pad_nd", 1, r(7, 9), [-1, 1, 0, 1], 5.0),
    *[case(f"{name}.vec", 2 + n, r(2, 3, *[5] * n), None, *flag, [2.0] * n) for name, n, flag in UPSAMPLERS],
    *[case(name, 2 + n, r(2, 3, *[5] * n), [20] * n, *flag) for name, n, flag in UPSAMPLERS],
    case("upsample_nearest2d.vec", 3, r(2, 3, 5, 5), [10, 7], None),
    case("upsample_bilinear2d.vec", 4, r(2, 3, 5, 5), None, True, [2.0, 2.0]),
    case("upsample_bilinear2d", 3, r(2, 3, 5, 7), [11, 4], False, 2.3, None),
    case("upsample_bicubic2d.vec", 4, r(2, 3, 9, 3), None, False, [1.7, 3.0]),
    case("upsample_trilinear3d.vec", 5, r(2, 3, 5, 1, 4), [15, 3, 9], True, None),
    case("upsample_linear1d.vec", 3, r(2, 3, 7), [21], False, None),
    case("mean.dim", 2, c(5, 7), [0]),
    case("eye", 2, 5),
    case("eye.m", 2, 7, 3, dtype=torch.bool),
    case("diag", 2, r(5)),
    case("diag", 0, r(5), 2),
    case("diag", 1, r(5, 7), 1),
    case("diagonal", 3, r(5, 3, 5), 0, -1, 0),
    case("diagonal", 1, r(7, 5), -2),
    case("diagonal", 0, r(5, 5), 1),
    case("linalg_diagonal", 2, r(3, 5, 7), offset=2),
    case("diag_embed", 3, r(3, 5), 0, 2, 0),
    case("diagonal_scatter", 2, r(7, 3, 5), r(3, 5), -1, 0, 2),
    case("trace", 2, r(5, 5)),
    case("trace", 1, r(7, 5)),
    case("index.Tensor", 4, r(9, 7, 3), [i(18, 5) - 9, i(7, 5)]),
    case("index.Tensor", 5, r(9, 2, 11), [i(9, 3, 1), None, i(11, 5)]),
    *[
        case("scatter_reduce.two", 2, r(9, 3), 0, i(6, 11, 3), r(11, 3), kind, include_self=has_self)
        for kind in ("sum", "prod", "mean", "amax", "amin")
        for has_self in (True, False)
    ],
    case("scatter_reduce.two", 1, i(9, 5, 3), 0, i(5, 7, 3), i(9, 7, 3), "mean"),
    *[case(f"fft_{kind}", 2, signal(kind), 7, 1) for kind in FOURIER],
    *[case(f"fft_{kind}2", 1, signal(kind)) for kind in FOURIER],
    *[case(f"fft_{kind}n", 1, signal(kind), [4, 7]) for kind in FOURIER],
    case("fft_ifft", 0, r(3, 6)),
    case("fft_ihfft", 0, r(3, 6)),
    case("fft_ihfft2", 1, r(3, 6, 5)),
    case("fft_ihfftn", 0, r(3, 6)),
    case("fft_fftn", 0, r(3, 6, 5)),
    case("fft_fftshift", 2, r(3, 6, 5), [1]),
    case("fft_ifftshift", 0, r(3, 6, 5)),
    case("_fft_r2c", 1, r(3, 6, 5), [0, 2], 0, True),
    case("_fft_c2c", 1, c(3, 6), [0], 0, True),
    case("_fft_c2r", 1, c(3, 6), [1], 0, 10),
    case("stft", 1, r(3, 40), 16, window=r(16), return_complex=True),
    *[case(name, 2, c(3, 5)) for name in ("real", "imag", "view_as_real", "_conj")],
    case("view_as_complex", 2, r(3, 5, 2)),
    *[case(name, 2, definite(3, 5)) for name in OF_MATRICES.split()],
    case("linalg_solve_ex", 2, definite(3, 4), r(3, 4, 4, 2)),
    case("linalg_solve_ex", 1, definite(5), r(5, 4)),
    case("linalg_solve_ex", 0, definite(5), r(4, 4)),
    case("linalg_solve_triangular", 3, definite(3, 1), r(5, 4, 7), upper=True),
    case("linalg_solve_triangular", 1, definite(), r(7, 4), upper=False, left=False),
    case("cholesky_solve", 2, r(3, 4, 7), definite()),
    case("lstm.input", 1, r(7, 5, 3), [r(1, 5, 2), r(1, 5, 2)], [r(8, 3), r(8, 2)], *ONE_LAYER, False),
    case("gru.input", 1, r(7, 5, 3), r(1, 5, 2), [r(6, 3), r(6, 2)], *ONE_LAYER, False),
    case("rnn_tanh.input", 1, r(7, 5, 3), r(1, 5, 2), [r(2, 3), r(2, 2)], *ONE_LAYER, False),
    case("rnn_relu.input", 0, r(5, 7, 3), r(1, 5, 2), [r(2, 3), r(2, 2)], *ONE_LAYER, True),
]


@pytest.mark.parametrize(("op", "axes", "args", "kwargs"), CASES)
def test_pieces_make_the_whole(op, axes, args, kwargs):
    assert len(check_axis_rules(op, *args, **kwargs)) == axes


def test_every_rule_has_a_case():
    # The contents of `empty` cannot be compared; it shares its rule with `full`.
    # The rules of gradients and of our kernels have test files of their own.
    own = {op for op in RULES if not is_for_gradients(op)}
    assert own - {each.values[0] for each in CASES} == {aten.empty.memory_format}


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), list(itertools.product((1, 2, 3, 5), (1, 2, 3), (1, 2)))
)
def test_halos_suffice_for_any_geometry(kernel, stride, dilation):
    for length, padding in itertools.product((11, 12, 13), range(kernel)):
        image, weight = r(1, 2, length), r(2, 2, kernel)
        assert check_axis_rules(aten.conv1d.default, image, weight, None, [stride], [padding], [dilation])
        extra = [stride - 1]
        check_axis_rules(
            aten.conv_transpose1d.default, image, weight, None, [stride], [padding], extra, 1, [dilation]
        )
        for ceil in (False, True) if padding <= kernel // 2 else ():
            check_axis_rules(aten.max_pool1d.default, image, [kernel], [stride], [padding], [dilation], ceil)
            check_axis_rules(
                aten.avg_pool1d.default, image, [kernel], [stride], [padding], ceil, dilation == 1
            )


def test_an_operator_with_no_rule_stays_whole():
    assert axes_of(OpCall(aten.linalg_inv.default, (TensorMetadata.of(r(3, 3)),))) is None


def test_the_oracle_catches_a_plugins_wrong_rule(plugin):
    class Wrong:
        @hookimpl
        def snugfit_axis_rules(self, call):
            return [Axis(5, [Along(1)], Along(1))]

    plugin(Wrong())
    with pytest.raises(AssertionError, match="axis 0 of"):
        check_axis_rules(aten.softmax.int, r(5, 5), 1)


def test_a_gather_in_pieces_still_refuses_an_index_out_of_bounds():
    source, index = r(5, 7), torch.full((5, 1), 7)
    call = OpCall(aten.gather.default, (TensorMetadata.of(source), 1, TensorMetadata.of(index)))
    named = {**call.named(), "self": source[:, :3], "index": index}
    with pytest.raises(RuntimeError, match="out of bounds"):
        axes_of(call)[-1].apply(lambda op, *args, **kwargs: op(*args, **kwargs), named, Part(0, 3))
