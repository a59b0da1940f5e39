"""Compiles the kernels for Hopper and Ampere without a card, and prints what each takes.

`python kernels/tests/compile_ahead.py [words]` compiles the cases whose names hold all the words.
"""

import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from snugfit_kernels._attention_gradients import pull_back

SHARED_BYTES = {90: 227 * 1024, 80: 163 * 1024}
ours = torch.ops.snugfit


def attention(dtype, head, length=384, biases="pair padding", keep=False):
    x = torch.empty(128, length, 4, head, dtype=dtype).transpose(1, 2)
    shapes = {"pair": (4, length, length), "padding": (128, 1, 1, length), "scalar": ()}
    made = [torch.empty(shapes[name], dtype=dtype) for name in biases.split()]
    call = x, x, x, made, torch.ones(length, length, dtype=torch.bool) if keep else None, -1.0, 1.0
    saved = ours.attention_with_statistics(*call)
    pull_back(lambda op, *args: op(*args), x, call, saved, [True] * (3 + bool(made)))


def keyed_mask(*shape):
    keys = torch.zeros(shape, dtype=torch.int64)
    ours.keyed_mask(keys[..., :1], keys[0], 0.1)


def cross_entropy(dtype, rows, classes, off=0.0, transposed=False):
    logits = (
        torch.empty(classes, rows, dtype=dtype).T if transposed else torch.empty(rows, classes, dtype=dtype)
    )
    labels = torch.zeros(rows, dtype=torch.int64)
    losses, *statistics = ours.cross_entropy_rows(logits, labels, 1.0, off, False)
    ours.cross_entropy_gradient(logits, labels, *statistics, losses, 1.0, off)


CASES = {
    "loss": partial(cross_entropy, torch.bfloat16, 512, 128_256),
    "loss odd": partial(cross_entropy, torch.float16, 77, 50_257, 1e-6),
    "loss transposed": partial(cross_entropy, torch.float32, 4096, 4096, transposed=True),
    "loss of one": partial(cross_entropy, torch.float32, 1, 1),
    "mask": partial(keyed_mask, 3, 70, 512),
    "mask of one": partial(keyed_mask, 1, 1),
    **{
        f"attention {dtype} {head}": partial(attention, dtype, head)
        for dtype in (torch.bfloat16, torch.float32)
        for head in (32, 64, 128, 256)[: 4 if dtype.itemsize == 2 else 3]
    },
    "attention unmasked": partial(attention, torch.bfloat16, 64, biases=""),
    "attention odd": partial(attention, torch.float16, 24, 301, "padding pair", keep=True),
    "attention of one": partial(attention, torch.bfloat16, 1, 1, "scalar", keep=True),
}


def compile_instead(capability, kernel, grid):
    def launch(*args, **options):
        compiled = kernel.run(*args, grid=grid, warmup=True, **options)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
        shared = compiled.metadata.shared
        print(f"  sm_{capability} {compiled.name:28} {registers:>3} registers", end="")
        print(f" {spilled:>5} bytes spilled {shared:>7} shared", flush=True)
        if shared > SHARED_BYTES[capability]:
            raise triton.OutOfResources(shared, SHARED_BYTES[capability], "shared memory")

    return launch


def pretend(capability):
    """Every launch from here on compiles for that card, and runs nothing."""
    card = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(card)
    triton.JITFunction.__getitem__ = lambda kernel, grid: compile_instead(capability, kernel, grid)
    for name, module in list(sys.modules.items()):
        if name.startswith("snugfit_kernels.") and hasattr(module, "uses_triton"):
            module.uses_triton = lambda device_type: True


if __name__ == "__main__":
    for name, case in CASES.items():
        if all(word in name for word in sys.argv[1:]):
            print(name)
            for capability in SHARED_BYTES:
                pretend(capability)
                case()
