"""A custom `Function` that calls Triton or C++ itself."""

import gc
import os
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function

from fitted_checks import check
from snugfit.plugin import Along, Axis, Cost, hookimpl
from snugfit_fx_tracing._record.launches import written_by

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")


def scale_kernel(source, target, factor, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pointers = target + places
    tl.store(pointers, tl.load(source + places, places < count) * factor, places < count)


def launching(device, in_place):
    with mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(device == "cpu"))):
        kernel = triton.jit(scale_kernel)
    block = 1024 if device == "cuda" else 1 << 15

    def scaled(x, target, factor):
        kernel[(triton.cdiv(x.numel(), block),)](x, target, factor, x.numel(), BLOCK=block)
        gc.collect(0)  # The interpreter leaves its arguments in a cycle.
        return target

    class Scaled(Function):
        @staticmethod
        def forward(ctx, x):
            """In place it is as fused losses are, which overwrite their input and do not say so."""
            return scaled(x, x, 0.5) * 1 if in_place else scaled(x, torch.empty_like(x), 0.5)

        @staticmethod
        def backward(ctx, grad):
            return scaled(grad := grad.contiguous(), torch.empty_like(grad), 0.25)

    return Scaled


@pytest.mark.parametrize("in_place", [False, True])
def test_a_function_that_launches_triton_is_no_gap_and_is_recomputed(in_place, device):
    layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(20)).double().to(device)
    function = launching(device, in_place)

    def model(x):
        for layer in layers:
            hidden = layer(x)
            x = x + (function.apply(hidden) + hidden).tanh().sin()
        return x.mean()

    x = torch.randn(1009 * (50 if device == "cuda" else 1), 32, dtype=torch.float64, device=device)
    check(model, [x], [layers[0].weight], share=0.5)


def helper(pointer):
    tl.store(pointer, 0)


def mixed_kernel(read, index, scattered, added, passed, by_keyword):
    places = tl.load(index + tl.arange(0, 8))
    row = scattered
    row += places
    tl.store(row, tl.load(read).to(tl.float32))
    tl.atomic_add(added, 1)
    helper(passed + 1)
    tl.store(pointer=by_keyword, value=0)


def test_which_tensors_a_kernel_writes_into():
    names = {"read", "index", "scattered", "added", "passed", "by_keyword"}
    assert written_by(mixed_kernel) & names == names - {"read", "index"}


def by_numpy(x, power):
    """It stands for an extension, which reads memory without the dispatcher."""
    return torch.from_numpy(np.tanh(x.detach().numpy()) ** power)


class Extension(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return by_numpy(x, 1)

    @staticmethod
    def backward(ctx, grad):
        return grad * (2 - by_numpy(*ctx.saved_tensors, 2))


@torch.library.custom_op("snugfit_tests::tanh_power", mutates_args=())
def tanh_power(x: torch.Tensor, power: int) -> torch.Tensor:
    return by_numpy(x.contiguous(), power)


tanh_power.register_fake(lambda x, power: x.new_empty(x.shape))


class ByOperators(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return tanh_power(x, 1)

    @staticmethod
    def backward(ctx, grad):
        return grad * (2 - tanh_power(*ctx.saved_tensors, 2))


class Rules:
    @hookimpl
    def snugfit_traced_function(self, function):
        return ByOperators if function is Extension else None

    @hookimpl
    def snugfit_axis_rules(self, call):
        if call.op.name() == "snugfit_tests::tanh_power":
            return [Axis(call["x"].shape[0], [Along(0)], Along(0))]

    @hookimpl
    def snugfit_cost(self, call):
        return (
            Cost(temporary_bytes=call["x"].nbytes) if call.op.name() == "snugfit_tests::tanh_power" else None
        )


@pytest.mark.parametrize("trains", [False, True])
def test_a_plugin_lets_a_loop_cross_an_extension(trains, plugin):
    plugin(Rules())
    up, down = nn.Linear(4, 384).double(), nn.Linear(384, 4).double()
    x = torch.randn(4001, 4, dtype=torch.float64)
    check(lambda x: down(Extension.apply(up(x)).sin()).mean(), [x], [up.weight] * trains, share=0.15)
