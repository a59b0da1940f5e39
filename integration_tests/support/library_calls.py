"""Seeded random calls of the kernels that libraries choose: convolutions, their gradients, and attention."""

import math
import random
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import snugfit
import snugfit_kernels  # noqa: F401  # It defines our operators.

MODES = ("default", "no TF32", "deterministic", "deterministic, no TF32", "no cuDNN")
BACKENDS = {
    "any": None,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@contextmanager
def settings(mode, backend="any"):
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(torch.backends.cudnn, "allow_tf32", "no TF32" not in mode)
        patch.setattr(torch.backends.cudnn, "enabled", "no cuDNN" not in mode)
        stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms("deterministic" in mode)
        if BACKENDS[backend] is not None:
            stack.enter_context(sdpa_kernel([BACKENDS[backend], SDPBackend.MATH]))
        yield


@dataclass
class LibraryCall:
    label: str
    function: Callable
    args: tuple

    @property
    def trains(self):
        return any(each.requires_grad for each in self.args)

    def predicted(self, **options):
        with torch.set_grad_enabled(self.trains):
            return snugfit.estimate(self.function, self.args, **options).peak_bytes

    def measured(self):
        with torch.set_grad_enabled(self.trains), snugfit.watch(device=self.args[0].device) as usage:
            result = self.function(*self.args)
            if self.trains:
                torch.autograd.grad(result, [each for each in self.args if each.requires_grad])
        return usage.peak_bytes


def convolutions(seed, device):
    """A convolution, each of its gradients, and the gradient of its weight from a slab."""
    pick = random.Random(seed).choice
    rank, transposed = pick([1, 2, 2, 2, 3, 3]), pick([False] * 4 + [True])
    dtype = pick([torch.float32] * 4 + [torch.bfloat16, torch.float16, torch.float64])
    channels = [pick([1, 3, 8, 16, 20, 32, 64, 128, *[256, 512] * (rank < 3)]) for _ in range(2)]
    groups = pick([1] * 5 + [math.gcd(*channels, 4), channels[0]])
    channels[1] = channels[1] if channels[1] % groups == 0 else groups
    kernel, stride, dilation = (
        pick([1, 2, 3, 3, 3, 5, *[7] * (rank < 3)]),
        pick([1, 1, 2]),
        pick([1] * 5 + [2]),
    )
    sides = {1: [100, 999, 3000], 2: [7, 14, 28, 33, 56, 96], 3: [3, 6, 12, 23, 32]}[rank]
    shape = pick([1, 1, 2, 8]), channels[0], *(pick(sides) for _ in range(rank))
    padding, last = dilation * (kernel // 2), rank > 1 and pick([False, False, True])
    layout = [torch.channels_last, torch.channels_last_3d][rank - 2] if last else torch.contiguous_format

    def tensor(*sizes):
        return torch.empty(sizes, dtype=dtype, device=device, memory_format=layout).zero_()

    image = tensor(*shape)
    if sliced := pick([False] * 4 + [True]):
        image = tensor(*shape[:2], shape[2] + 1, *shape[3:])[:, :, 1:]
    whole, grouped = channels if transposed else channels[::-1]
    weight, bias = tensor(whole, grouped // groups, *[kernel] * rank), image.new_zeros(channels[1])
    weight = weight.contiguous() if pick([False, False, True]) else weight
    image = image.contiguous() if pick([False] * 4 + [True]) else image
    steps = [stride] * rank, [padding] * rank, [dilation] * rank
    geometry = *steps, transposed, [0] * rank, groups
    label = f"{dtype}{list(shape)} by {list(weight.shape)}, {geometry}, {last=}, {sliced=}"
    label += f", contiguous: {image.is_contiguous()} and {weight.is_contiguous()}"
    try:
        gradient = tensor(*torch.convolution(image.to("meta"), weight.to("meta"), None, *geometry).shape)
    except RuntimeError:  # The image is too small for this kernel.
        return

    def backward(*wanted):
        op = torch.ops.aten.convolution_backward
        return lambda *tensors: op(*tensors, [channels[1]], *geometry, wanted)

    def of_slab(*tensors):
        return torch.ops.snugfit.convolution_weight_gradient(*tensors, *steps, groups)

    yield LibraryCall(f"output {label}", lambda *t: torch.convolution(*t, *geometry), (image, weight, bias))
    yield LibraryCall(f"image {label}", backward(True, False, False), (gradient, image, weight))
    yield LibraryCall(f"weight {label}", backward(False, True, True), (gradient, image, weight))
    if not transposed:
        yield LibraryCall(f"slab {label}", of_slab, (gradient, image, weight))


def attentions(seed, device):
    """One attention, with and without gradients."""
    pick = random.Random(seed).choice
    dtype = pick([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    batch, heads = pick([1, 1, 2, 5]), pick([1, 4, 8, 12, 32])
    key_heads, width = (
        pick([heads, heads, max(heads // 4, 1)]),
        pick([20, 32, 64, 64, 80, 128, 160, 256, 320]),
    )
    queries, keys = pick([1, 1, 7, 64, 200, 1024]), pick([77, 500, 1024, 4096, 16384])
    keys = min(keys, (1 << 26) // (batch * heads * max(queries, width)))
    kind, dropout = pick(["plain"] * 3 + ["causal", "boolean", "bias"]), pick([0.0] * 4 + [0.1])
    keys, turned = queries if kind == "causal" else keys, pick([False, True])

    def tensor(heads, length):
        made = torch.zeros(batch, length, heads, width, dtype=dtype, device=device).transpose(1, 2)
        return made if turned else made.contiguous()

    def attend(*tensors):
        options = {"dropout_p": dropout, "is_causal": kind == "causal", "enable_gqa": key_heads != heads}
        return F.scaled_dot_product_attention(*tensors, **options)

    args = [tensor(heads, queries), tensor(key_heads, keys), tensor(key_heads, keys)]
    if kind in ("boolean", "bias"):
        mask_dtype = torch.bool if kind == "boolean" else dtype
        args.append(torch.ones(batch, 1, queries, keys, dtype=mask_dtype, device=device))
    label = f"{dtype}{list(args[0].shape)} to {list(args[1].shape)}, {kind}, {dropout=}, {turned=}"
    yield LibraryCall(f"inference {label}", attend, tuple(args))
    learning = [each.detach().requires_grad_(each.is_floating_point()) for each in args]
    yield LibraryCall(f"training {label}", lambda *t: attend(*t).sin().sum(), tuple(learning))
