"""Predicted strides against the real kernels', dimensions of length 1 included."""

import random

import torch

from snugfit._graph.infer import infer
from snugfit._graph.layouts import is_channels_last
from snugfit._operators.values import substitute
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._tables.operators import is_pointwise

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


def test_every_elementwise_operator_lays_its_result_out_as_predicted(device):
    """A wrong stride makes `contiguous()` a copy where it was a view, and a write through it is then lost."""
    x = torch.rand(3, 4, 5, device=device).permute(2, 0, 1) + 1
    examples, wrong, tried = {"Tensor": x, "number": 2, "int": 1, "float": 0.5}, [], 0
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, packet, None), overload or "default", None)
        # On CUDA each special function would first be compiled, for about a second.
        if (
            op is None
            or not is_pointwise(op)
            or op._schema.is_mutable
            or (device == "cuda" and "special" in name)
        ):
            continue
        args = [examples.get(str(each.type)) for each in op._schema.arguments if not each.has_default_value()]
        try:
            real, call = op(*args), OpCall(op, substitute(args, torch.Tensor, TensorMetadata.of))
        except (RuntimeError, TypeError):
            continue  # It takes other arguments, or other dtypes.
        if isinstance(real, torch.Tensor):
            tried += 1
            wrong += [name] * (infer(call).output.stride != real.stride())
    assert tried > 150 and not wrong
