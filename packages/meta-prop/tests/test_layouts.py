"""Predicted strides against the real kernels', dimensions of length 1 included."""

import random

import torch

from snugfit._graph.infer import infer
from snugfit._graph.layouts import is_channels_last
from snugfit._graph.values import substitute
from snugfit.plugin import OpCall, TensorMetadata

aten = torch.ops.aten


def scrambled(rng, shape, device):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.6 else [0, 2, 3, 1]
    tensor = torch.rand([shape[dim] + rng.choice([0, 0, 0, 1]) for dim in order], device=device)
    return tensor.permute([order.index(dim) for dim in range(4)])[tuple(map(slice, shape))]


def test_elementwise_strides_are_exact(device):
    rng = random.Random(0)
    for _ in range(300):
        shape = [rng.choice([1, 1, 2, 3]) for _ in range(4)]
        a, b = (
            scrambled(rng, shape, device),
            scrambled(rng, [rng.choice([1, n, n, n]) for n in shape], device),
        )
        for op, *args in [
            (aten.add.Tensor, a, b),
            (aten.mul.Tensor, b, a),
            (aten.div.Tensor, a, 2.0),
            (aten.silu.default, a),
        ]:
            predicted = infer(OpCall(op, substitute(args, torch.Tensor, TensorMetadata.of))).output
            assert predicted == TensorMetadata.of(op(*args))


def test_channels_last_is_judged_as_kernels_judge_it():
    rng, seen = random.Random(0), set()
    for _ in range(200):
        image = scrambled(rng, [rng.choice([1, 2]), 4, rng.choice([1, 3]), 5], "cpu")
        real = torch.nn.functional.avg_pool2d(image, 1).stride(1) == 1
        assert is_channels_last(TensorMetadata.of(image)) == real
        seen.add(real)
    assert seen == {True, False}
