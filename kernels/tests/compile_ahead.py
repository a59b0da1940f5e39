"""Compiles the kernels for Ampere to Blackwell without a card, and prints what each takes.

`python kernels/tests/compile_ahead.py [words]` compiles the cases whose names hold all the words.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import torch

from snugfit_kernels._attention.gradients import pull_back
from snugfit_kernels._common.triton_probe import probe_kernel
from snugfit_kernels._optimizers.steps import optimizer_step
from snugfit_kernels._optimizers.twins import Adam, Sgd

sys.path.append(str(Path(__file__).parents[2] / "integration_tests" / "support"))
import other_cards

ours = torch.ops.snugfit
launched = []


def attention(dtype, head, length=384, biases="pair padding", keep=False):
    x = torch.empty(128, length, 4, head, dtype=dtype).transpose(1, 2)
    shapes = {"pair": (4, length, length), "padding": (128, 1, 1, length), "scalar": ()}
    made = [torch.empty(shapes[name], dtype=dtype) for name in biases.split()]
    call = x, x, x, made, torch.ones(length, length, dtype=torch.bool) if keep else None, -1.0, 1.0
    saved = ours.attention_with_statistics(*call)
    pull_back(lambda op, *args: op(*args), x, call, saved, [True] * (3 + bool(made)))


def masked(queries, keys):
    query, key = (
        torch.empty(1, each, 8, 64, dtype=torch.bfloat16).transpose(1, 2) for each in (queries, keys)
    )
    call = query, key, key, [], torch.ones(queries, keys, dtype=torch.bool), -1.0, 1.0
    pull_back(lambda op, *args: op(*args), query, call, ours.attention_with_statistics(*call), [True] * 3)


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


def rows(dtype, width, transposed=False):
    source = torch.empty(width, 4096, dtype=dtype).T if transposed else torch.empty(4096, width, dtype=dtype)
    ours.layer_norm(source, source[0], source[0], 1e-5)
    if dtype == torch.float32:
        ours.linear(source, torch.empty(256, width), torch.empty(256))


def optimizers(dtype, full, length=4096, offset=0, number=1):
    """`full` adds the optional tensors. `number` varies every scalar."""
    master, gradient = (
        torch.empty(offset + length, dtype=each, device="meta" if length > 2**20 else "cpu")[offset:]
        for each in (torch.float32, dtype)
    )
    extra, rounded = ([master], gradient) if full else ([], None)
    odd = number % 2 == 1
    shared = {"rounded": rounded, "gradient_scale": number}
    adam = Adam(number, number, 1 - 1 / number, 0.9, number, number - 1, odd)
    optimizer_step(adam, master, gradient, master, master, *extra, **shared)
    sgd = Sgd(odd, number, number * full, number - 1, odd, number - 1)
    optimizer_step(sgd, master, gradient, *extra, **shared)


def optimizers_compile_once():
    launched.clear()
    for length, offset, number in [(4096, 0, 1), (1, 0, 2), (1031, 3, 16), (2**31 + 5, 4, 3)]:
        optimizers(torch.bfloat16, True, length, offset, number)
    assert len(launched) == 8 and len(set(map(id, launched))) == 2
    adam, sgd = (compiled.asm["ptx"] for compiled in launched[:2])
    assert "div.rn" in adam and "sqrt.rn" in adam and "approx" not in adam and "div.full" not in adam
    assert "cvt.rn.bf16" in adam and "cvt.rn.bf16" in sgd


CASES = {
    "loss": partial(cross_entropy, torch.bfloat16, 512, 128_256),
    "loss odd": partial(cross_entropy, torch.float16, 77, 50_257, 1e-6),
    "loss transposed": partial(cross_entropy, torch.float32, 4096, 4096, transposed=True),
    "loss of one": partial(cross_entropy, torch.float32, 1, 1),
    "rows": partial(rows, torch.float32, 128),
    "rows half": partial(rows, torch.bfloat16, 256),
    "rows transposed": partial(rows, torch.float32, 300, transposed=True),
    "rows of one": partial(rows, torch.float32, 1),
    "mask": partial(keyed_mask, 3, 70, 512),
    "mask of one": partial(keyed_mask, 1, 1),
    "optimizers": optimizers_compile_once,
    "optimizers odd": partial(optimizers, torch.float16, True, 1031, 3),
    "optimizers of one": partial(optimizers, torch.float32, False, 1),
    **{
        f"attention {dtype} {head}": partial(attention, dtype, head)
        for dtype in (torch.bfloat16, torch.float32)
        for head in (32, 64, 128, 256)[: 4 if dtype.itemsize == 2 else 3]
    },
    "probe": lambda: probe_kernel[(1,)](0),
    "attention unmasked": partial(attention, torch.bfloat16, 64, biases=""),
    "attention odd": partial(attention, torch.float16, 24, 301, "padding pair", keep=True),
    "attention windowed": partial(masked, 1024, 1024),
    "attention split": partial(masked, 1, 32768),
    "attention of one": partial(attention, torch.bfloat16, 1, 1, "scalar", keep=True),
}


def report(capability, compiled):
    launched.append(compiled)
    registers, spilled, shared = other_cards.resources(compiled)
    print(f"  sm_{capability:<3} {compiled.name:28} {registers:>3} registers", end="")
    print(f" {spilled:>5} bytes spilled {shared:>7} shared", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("error", "snugfit's Triton kernels cannot")
    for name, module in list(sys.modules.items()):
        if name.startswith("snugfit_kernels.") and hasattr(module, "uses_triton"):
            module.uses_triton = lambda device_type: True
    for name, case in CASES.items():
        if all(word in name for word in sys.argv[1:]):
            print(name)
            for capability in other_cards.SHARED_BYTES:
                other_cards.pretend(capability, partial(report, capability))
                case()
