"""Calls that real models make and OpInfo lacks, or has only in shapes that take another path."""

from dataclasses import replace

import torch

from operator_sweep.cases import Case, Operand


def floats(*shape, expanded=()):
    return Operand(torch.rand([min(size, 7) for size in shape]) + 0.1, shape, expanded)


def indices(high, *shape, expanded=(), dtype=torch.int64):
    seed = [min(size, 1009 if dim == 0 else 7) for dim, size in enumerate(shape)]
    return Operand(torch.randint(high, seed, dtype=dtype), shape, expanded)


def mask(*shape, share=0.5):
    return Operand(torch.rand([min(size, 31) for size in shape]) < share, shape)


def call(name, *args, **kwargs):
    return Case(f"aten.{name}" if "." in name else f"aten.{name}.default", args, kwargs)


def patterns():
    yield from _message_passing()
    yield from _assignments()
    yield from _reductions()
    yield from _images()
    yield from _layers()
    yield from _orderings()
    yield from _spectra()
    yield from _full_sized()
    yield from _with_numbers()
    for case in (*_message_passing(), *_assignments(), *_images()):
        if any(
            word in case.operator for word in ("scatter", "index", "gather", "embedding", "linear", "pad")
        ):
            yield replace(case, deterministic=True)


def _message_passing():
    nodes, messages, targets = floats(900, 32), floats(8000, 32), indices(900, 8000)
    spread = indices(900, 8000, 32, expanded=(1,))
    for suffix in ("", "_"):
        yield call(f"scatter_add{suffix}", nodes, 0, spread, messages)
        yield call(f"scatter_add{suffix}", floats(9000), 0, indices(9000, 90000), floats(90000))
        yield call(f"scatter{suffix}.src", nodes, 0, spread, messages)
        yield call(f"scatter{suffix}.value", floats(900, 200), 1, indices(200, 900, 8), 1.0)
        yield call(f"index_add{suffix}", nodes, 0, targets, messages)
        yield call(f"index_add{suffix}", floats(32, 900), 1, targets, floats(32, 8000))
        yield call(f"index_copy{suffix}", floats(2, 4, 900, 32), 2, indices(900, 50), floats(2, 4, 50, 32))
        for reduce in ("sum", "mean", "amax"):
            for own in (False, True):
                yield call(
                    f"scatter_reduce{suffix}.two", nodes, 0, spread, messages, reduce, include_self=own
                )
    yield call("index_select", nodes, 0, targets)
    yield call("index_select", floats(32, 900), 1, targets)
    yield call("gather", nodes, 0, spread)
    yield call("gather", floats(400, 600), 1, indices(600, 400, 1))
    yield call("embedding", floats(900, 64), indices(900, 4, 500))
    yield call("embedding", floats(900, 64), indices(900, 8, 700))
    offsets = Operand(torch.arange(0, 8001, 8), (1001,))
    for mode in range(3):
        yield call(
            "embedding_bag.padding_idx",
            floats(900, 64),
            targets,
            offsets,
            False,
            mode,
            False,
            None,
            True,
            None,
        )
    for reduce in ("sum", "max"):
        yield call("segment_reduce", messages, reduce, offsets=offsets)
    yield call("repeat_interleave.self_int", floats(2, 4, 300, 32), 3, 1)
    yield call("one_hot", indices(50, 4000), 50)


def _assignments():
    scores, rows = floats(500, 400), indices(500, 900)
    for name in ("index_put", "index_put_"):
        for share in (0.1, 0.9):
            yield call(name, scores, [mask(500, 400, share=share)], floats())
        yield call(name, scores, [mask(500)], floats())
        yield call(name, scores, [None, mask(400)], floats())
        yield call(name, scores, [mask(500)], floats(400))
        yield call(name, scores, [Operand(torch.eye(2).bool(), (500, 400))], floats(100_000))
        for adds in (False, True):
            yield call(name, scores, [rows], floats(900, 400), adds)
            yield call(name, scores, [None, indices(400, 300)], floats(500, 300), adds)
            yield call(name, scores, [indices(500, 50000), indices(400, 50000)], floats(50000), adds)
    yield call("index.Tensor", scores, [rows])
    yield call("index.Tensor", scores, [indices(500, 900, dtype=torch.int32)])
    yield call("index.Tensor", scores, [None, indices(400, 700)])
    yield call("index.Tensor", floats(169, 4), [indices(169, 200, 200)])
    yield call("index.Tensor", scores, [indices(500, 300, 1), indices(400, 600)])
    yield call("index.Tensor", scores, [indices(500, 50000), indices(400, 50000)])
    yield call("masked_scatter", floats(2, 500, 128), mask(2, 500, 1), floats(1000, 128))
    yield call("masked_fill.Scalar", floats(4, 200, 200), mask(200, 200), 0.0)
    yield call("copy_", scores, floats(500, 400))
    yield call("copy_", scores, floats(400))
    yield call("fill_.Scalar", scores, 1.0)
    yield call("bernoulli_.float", scores, 0.5)
    yield call("where.ScalarOther", mask(500, 400), scores, 0.0)
    yield call("where.ScalarSelf", mask(500, 400), 0.0, scores)
    yield call("where.Scalar", mask(500, 400), 0.0, 1.0)


def _reductions():
    for shape, dim in (((64, 64, 64), 1), ((9000, 64), 0), ((8, 40000), 1), ((60000, 4), 1), ((4, 60000), 0)):
        source = floats(*shape)
        for name in ("sum.dim_IntList", "mean.dim", "amax", "logsumexp", "count_nonzero.dim_IntList"):
            yield call(name, source, [dim])
        for name in ("max.dim", "argmax", "cumsum", "softmax.int", "log_softmax.int", "sort", "any.dim"):
            yield call(name, source, dim)
        yield call("var.correction", source, [dim])
        yield call("linalg_vector_norm", source, 2, [dim])
        yield call("topk", source, 2, dim)


def _images():
    image = floats(2, 32, 48, 40)
    yield call("im2col", image, [2, 2], [1, 1], [0, 0], [1, 1])
    yield call("col2im", floats(2, 32, 47 * 39), [48, 40], [2, 2], [1, 1], [0, 0], [1, 1])
    yield call("unfold", image, 2, 4, 2)
    yield call("pixel_shuffle", image, 2)
    yield call("pixel_unshuffle", image, 2)
    yield call("max_pool2d", image, [3, 3], [2, 2], [1, 1])
    yield call("avg_pool2d", image, [2, 2])
    for size in ([1, 1], [7, 7]):
        yield call("adaptive_avg_pool2d", image, size)
        yield call("adaptive_max_pool2d", image, size)
    for source in (image, floats(2, 3, 100, 120), floats(2, 64, 16, 16)):
        yield call("upsample_nearest2d.vec", source, None, [2.0, 2.0])
        for name in (
            "upsample_bilinear2d",
            "upsample_bicubic2d",
            "_upsample_bilinear2d_aa",
            "_upsample_bicubic2d_aa",
        ):
            yield call(f"{name}.vec", source, None, False, [2.0, 2.0])
    yield call("upsample_trilinear3d.vec", floats(1, 16, 12, 12, 12), None, False, [2.0, 2.0, 2.0])
    yield call("upsample_nearest3d.vec", floats(1, 16, 12, 12, 12), None, [2.0, 2.0, 2.0])
    yield call("grid_sampler", image, floats(2, 50, 50, 2), 0, 0, False)
    yield call("affine_grid_generator", floats(8, 2, 3), [8, 3, 100, 100], False)
    yield call("group_norm", image, 8, floats(32), floats(32))
    yield call("roll", image, [3, 3], [2, 3])
    for mode in ("constant", "reflect", "replicate", "circular"):
        yield call("pad", image, [1, 2, 3, 4], mode)


def _layers():
    tokens, labels = floats(4, 300, 128), indices(500, 400)
    yield call("linear", tokens, floats(256, 128), floats(256))
    yield call("matmul", floats(2, 4, 200, 32), floats(2, 4, 32, 200))
    yield call("layer_norm", tokens, [128], floats(128), floats(128))
    yield call("rms_norm", tokens, [128], floats(128))
    yield call("dropout", tokens, 0.1, True)
    yield call("cross_entropy_loss", floats(400, 500), labels)
    yield call("cross_entropy_loss", floats(2, 20, 60, 60), indices(20, 2, 60, 60))
    yield call("_weight_norm", floats(256, 128, 5), floats(256, 1, 1), 0)
    yield call("_weight_norm", floats(256, 128, 5), floats(1, 1, 5), 2)
    yield call("cdist", floats(500, 16), floats(400, 16))
    yield call("ctc_loss.IntList", floats(100, 16, 40), indices(39, 16, 20), [100] * 16, [20] * 16, 39)
    yield call("multinomial", floats(8, 30000), 1)
    yield call("isin.Tensor_Tensor", indices(900, 90000), indices(900, 3))
    for name, gates in (("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1)):
        weights = [floats(gates * 64, 128), floats(gates * 64, 64), floats(gates * 64), floats(gates * 64)]
        state = [floats(1, 64, 64), floats(1, 64, 64)] if name == "lstm" else floats(1, 64, 64)
        yield call(f"{name}.input", floats(20, 64, 128), state, weights, True, 1, 0.0, True, False, False)
        yield call(
            f"{name}_cell",
            floats(900, 128),
            [floats(900, 64)] * 2 if gates == 4 else floats(900, 64),
            *weights,
        )


def _orderings():
    for source in (floats(700_000), floats(3000), floats(40, 5000), floats(100, 3000), floats(4000, 64)):
        yield call("sort", source)
        yield call("cumsum", source, -1)
        yield call("cumprod", source, -1)
        for count in (8, source.shape[-1] // 2):
            yield call("topk", source, count)
    yield call("argsort", indices(8, 60_000))
    yield call("cumsum", mask(4, 200, 200), 1)
    yield call("histc", floats(200_000), 8, 0, 7)
    yield call("bucketize.Tensor", floats(400, 400), floats(63))
    yield call("searchsorted.Tensor", floats(900, 64), floats(900, 128))
    yield call("isin.Tensor_Tensor", indices(900, 90000), indices(900, 5000))
    yield call("randperm", 100_000, device=torch.device("cpu"))
    yield call("repeat_interleave.Tensor", Operand(torch.tensor([2]), (40_000,)), output_size=80_000)
    yield call("repeat_interleave.Tensor", Operand(torch.tensor([2]).int(), (40_000,)), output_size=80_000)


def _spectra():
    for source in (floats(4, 16, 64, 64), floats(4, 8, 67, 85), floats(2, 3, 4, 9000)):
        for name in ("fft", "rfft", "irfft", "fft2", "rfft2", "irfft2", "rfftn"):
            yield call(f"fft_{name}", source)
    yield call("stft", floats(2, 32_000), 400, 160, None, floats(400), False, None, True)


def _with_numbers():
    tokens = floats(4, 300, 128)
    for name in (
        "add.Tensor",
        "mul.Tensor",
        "div.Tensor",
        "mul_.Tensor",
        "eq.Scalar",
        "gt.Scalar",
        "rsub.Scalar",
    ):
        yield call(name, tokens, 2)
        yield call(name, tokens, 0.5)
    yield call("pow.Scalar", 2.0, tokens)
    yield call("remainder.Scalar", tokens, 2)
    yield call("clamp", tokens, 0.0, 1.0)
    yield call("__and__.Tensor", mask(500, 400), mask(400))
    yield call("__ior__.Tensor", mask(500, 400), mask(400))
    yield call("__rshift__.Scalar", indices(900, 90000), 4)
    yield call("type_as", tokens, indices(2, 3))
    yield call("random_.to", tokens, 9)
    yield call("bernoulli_.Tensor", tokens, Operand(torch.rand(7), (128,)))
    yield call("hann_window", 100_000, device=torch.device("cpu"))
    yield call("hardswish_", tokens)
    yield call("hardtanh_", tokens)
    yield call("gelu_", tokens)


def _full_sized():
    """CUDA's kernels change their strategy, and their workspace, with the size."""
    for rows, width in ((4096, 256), (70_000, 32)):
        tokens = floats(rows, width)
        yield call("sum.dim_IntList", tokens, [0])
        yield call("layer_norm", tokens, [width], floats(width), floats(width))
        yield call("rms_norm", tokens, [width], floats(width))
    yield call("sort", floats(130, 5000))
    yield call("topk", floats(4, 150_000), 50)
    for image in (floats(8, 32, 56, 56), floats(2, 16, 24, 24, 24), floats(4096, 128), floats(8, 64, 900)):
        vectors = [floats(image.shape[1]) for _ in range(4)]
        for training in (False, True):
            yield call("batch_norm", image, *vectors, training, 0.1, 1e-5, True)
        yield call("group_norm", image, 8, *vectors[:2])
    yield call("scatter_add", floats(300, 200), 1, indices(200, 300, 400), floats(300, 400))
    yield replace(
        call("scatter_add", floats(300, 200), 1, indices(200, 300, 400), floats(300, 400)), deterministic=True
    )
