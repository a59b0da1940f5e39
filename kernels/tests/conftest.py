"""The calls that every route of attention is tested on, and Triton's interpreter."""

import math
from collections.abc import Callable

import pytest
import torch

from triton_interpreter import interpreting


class Maker:
    """Random operands of one dtype on one device."""

    def __init__(self, dtype, device):
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape, dtype=None):
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        return values.to(self.device, dtype or self.dtype)

    def heads(self, *shape):
        """(..., H, L, D) as a view of a (..., L, H * D) projection."""
        *batch, heads, length, size = shape
        return self(*batch, length, heads, size).transpose(-2, -3)

    def keep(self, *shape):
        keep = self(*shape) > -0.5
        keep[..., -1] = True
        return keep

    def call(self, shape, keys=None, *, biases=(), keep=None, fill=-math.inf, **operands):
        make = self.heads if len(shape) >= 4 else self
        keys = (*shape[:-2], shape[-2] if keys is None else keys, shape[-1])
        operands = {"query": make(*shape), "key": make(*keys), "value": make(*keys)} | operands
        return (*operands.values(), list(biases), keep, fill, max(shape[-1], 1) ** -0.5)


def triangle(m, rows, length):
    pair = m(1, length, length, 2).permute(0, 3, 1, 2).unsqueeze(1)
    padding = (~m.keep(1, rows, 1, 1, length)).to(m.dtype) * -1e4
    return m.call((1, rows, 2, length, 32), biases=[padding, pair])


def causal(m, length, fill):
    keep = torch.ones(length, length, dtype=torch.bool, device=m.device).tril()
    return m.call((1, 2, length, 64), keep=keep[None, None], fill=fill)


CASES: dict[str, Callable] = {
    "rank 2": lambda m: m.call((7, 16), 131),
    "rank 3": lambda m: m.call((3, 13, 32), 5, biases=[m(13, 5)]),
    "all ones": lambda m: m.call((1, 1, 1, 1), biases=[m(1, 1)], keep=m.keep(1)),
    "one query": lambda m: m.call((2, 3, 1, 32), 67, keep=m.keep(2, 1, 1, 67)),
    "one key": lambda m: m.call((2, 3, 5, 8), 1),
    "whole tiles": lambda m: m.call((1, 2, 128, 32), biases=[m(1, 2, 128, 128)]),
    "equal axes": lambda m: m.call((3, 3, 3, 3), biases=[m(3, 1, 3), m(3, 1, 3, 1)]),
    "odd head": lambda m: m.call((2, 2, 17, 23), 37),
    "wide head": lambda m: m.call((1, 2, 19, 128), 70, biases=[m(19, 70)]),
    "narrow value": lambda m: m.call((2, 2, 11, 24), 13, value=m.heads(2, 2, 13, 5)),
    "triangle": lambda m: triangle(m, 5, 37),
    "causal": lambda m: causal(m, 139, torch.finfo(m.dtype).min),
    "mild fill": lambda m: m.call((2, 2, 11, 16), biases=[m(11, 11)], keep=m.keep(2, 1, 11, 11), fill=0.5),
    "transposed keep": lambda m: m.call((3, 2, 11, 16), keep=m.keep(11, 11).mT.logical_or(m(11, 11).mT > -2)),
    "float32 bias": lambda m: m.call((2, 2, 9, 16), biases=[m(2, 9, 9), m(9, dtype=torch.float32)]),
    "bfloat16 bias": lambda m: m.call((2, 2, 9, 16), biases=[m(9, 9, dtype=torch.bfloat16)]),
    "scalar bias": lambda m: m.call((2, 9, 16), biases=[m()]),
    "expanded bias": lambda m: m.call((2, 2, 9, 16), biases=[m(9).expand(2, 2, 9, 9)]),
    "strided full bias": lambda m: m.call((2, 2, 9, 16), biases=[m(9, 9, 2, 2).permute(2, 3, 1, 0)]),
    "bias adds a batch axis": lambda m: m.call((2, 9, 16), biases=[m(3, 1, 9, 9)]),
    "grouped heads": lambda m: m.call((2, 2, 3, 9, 16), key=m(2, 2, 1, 9, 16), value=m(2, 2, 1, 9, 16)),
    "shared query": lambda m: m.call((3, 2, 9, 16), query=m(9, 16)),
    "contiguous heads": lambda m: m.call((3, 2, 9, 16), query=m(3, 2, 9, 16)),
    "rank 6": lambda m: m.call((2, 2, 2, 2, 5, 8), key=m(2, 1, 2, 1, 5, 8), biases=[m(2, 1, 2, 5, 5)]),
    "column major": lambda m: m.call((2, 9, 16), query=m(2, 16, 9).mT, key=m(2, 16, 9).mT, value=m(16, 9).mT),
    "sliced": lambda m: m.call((2, 9, 16), query=m(3, 19, 33)[1:, 1::2, 1::2], key=m(2, 9, 19)[..., 3:]),
    "repeated rows": lambda m: m.call((2, 9, 16), query=m(2, 1, 16).expand(2, 9, 16)),
    "overlapping rows": lambda m: m.call((2, 9, 16), key=m(2, 24).unfold(-1, 16, 1)),
}

# Too slow for the interpreter; large enough to be cut into blocks on the CPU.
LARGE_CASES: dict[str, Callable] = {
    "large triangle": lambda m: triangle(m, 7, 401),
    "large pair bias": lambda m: m.call((5, 4, 509, 32), biases=[m(509, 509, 4).permute(2, 0, 1)]),
    "large causal": lambda m: causal(m, 1031, -math.inf),
    "large mild fill": lambda m: causal(m, 1031, -1e4),
    "large unmasked": lambda m: m.call((3, 4, 797, 64)),
    "large contiguous heads": lambda m: m.call((31, 4, 211, 32), query=m(31, 4, 211, 32)),
    "long keys": lambda m: m.call((1, 2, 3, 64), 20_011),
    "widest head": lambda m: m.call((1, 2, 131, 256), biases=[m(131, 131)]),
    "huge head": lambda m: m.call((1, 2, 131, 300), biases=[m(131, 131)]),
    "float64 bias": lambda m: m.call((2, 2, 307, 16), biases=[m(307, 307, dtype=torch.float64)]),
    "many matrices": lambda m: m.call((70_001, 1, 2, 4), biases=[m(2, 2)]),
}


@pytest.fixture
def maker():
    return Maker


@pytest.fixture(params=CASES)
def small_case(request):
    return CASES[request.param]


@pytest.fixture(params=CASES | LARGE_CASES)
def case(request):
    return (CASES | LARGE_CASES)[request.param]


ALWAYS_TRITON = """
import sys
import snugfit_kernels.internal

for name, module in list(sys.modules.items()):
    if name.startswith("snugfit_kernels.") and hasattr(module, "uses_triton"):
        module.uses_triton = lambda device_type: True
"""


@pytest.fixture(scope="session")
def interpreter():
    """Runs kernels on CPU tensors."""
    with interpreting() as pool:
        pool.submit(exec, ALWAYS_TRITON, {}).result()
        yield pool


class Runner:
    """Calling it runs an operator by one route."""

    def __init__(self, device, pool=None):
        self.device, self.pool = device, pool
        self.is_triton = device == "cuda" or pool is not None
        # The interpreter has no bfloat16 arithmetic.
        self.half = torch.float16 if pool else torch.bfloat16

    def __call__(self, op, *args):
        if self.pool is None:
            return op(*args)
        return self.pool.submit(eval, f"__import__('torch').ops.{op}(*args)", {"args": args}).result()


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    if request.param == "interpreter":
        return Runner("cpu", request.getfixturevalue("interpreter"))
    return Runner(request.param)
