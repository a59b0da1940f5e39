"""Time snugfit's fused attention beside scaled_dot_product_attention.

python benchmarks/attention.py [--device cpu] [--rows 4] [--backward] [workload ...]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from snugfit_kernels import attention, attention_workspace


class Workload(NamedTuple):
    rows: int
    heads: int
    length: int
    head_size: int
    masks: tuple[str, ...] = ()
    queries: int | None = None
    """If fewer than the length."""


WORKLOADS = {
    "triangle": Workload(800, 4, 800, 32, ("pair",)),
    "triangle-permuted": Workload(800, 4, 800, 32, ("permuted pair",)),
    "triangle-200": Workload(200, 4, 800, 32, ("pair",)),
    "triangle-25": Workload(25, 4, 800, 32, ("pair",)),
    "triangle-25-permuted": Workload(25, 4, 800, 32, ("permuted pair",)),
    "triangle-odd": Workload(800, 4, 801, 32, ("pair",)),
    "triangle-odd-permuted": Workload(800, 4, 801, 32, ("permuted pair",)),
    "row": Workload(300, 8, 800, 32, ("pair",)),
    "column": Workload(800, 8, 300, 32),
    "esmfold": Workload(1024, 4, 1024, 32, ("padding", "permuted pair")),
    "esmfold-odd": Workload(1024, 4, 1021, 32, ("padding", "permuted pair")),
    "gpt2": Workload(1, 12, 1024, 64, ("causal",)),
    "gpt2-16": Workload(16, 12, 1024, 64, ("causal",)),
    "window": Workload(1, 16, 8192, 64, ("window",)),
    "decoding": Workload(1, 16, 65536, 64, queries=1),
    "unmasked-128": Workload(4, 16, 2048, 128),
    "tiny": Workload(2, 4, 64, 32, ("pair",)),
}


def make_operands(workload: Workload, dtype: torch.dtype, device: str) -> tuple[list[Tensor], list[Tensor]]:
    """Query, key and value as views of projections, and the biases."""
    rows, heads, length, head_size, masks, queries = workload

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    makers = {
        "pair": lambda: random(1, heads, length, length),
        "permuted pair": lambda: random(1, length, length, heads).permute(0, 3, 1, 2),
        "padding": lambda: (random(rows, 1, 1, length) > 1).to(dtype) * -1e9,
        "causal": lambda: random(1, 1, length, length).fill_(torch.finfo(dtype).min).triu(1),
        "window": lambda: (causal := makers["causal"]()) + causal.mT.tril(-512),
    }
    projections = [
        random(rows, n, heads, head_size).transpose(1, 2) for n in (queries or length, length, length)
    ]
    return projections, [makers[mask]() for mask in masks]


def median_seconds(function: Callable[[], Tensor], device: str) -> float:
    """Wall time a call, over runs of calls in a row, so that launch overhead counts where it binds."""

    def run(calls: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / calls

    run(1)
    calls = max(1, round(0.02 / run(1)))
    return statistics.median(run(calls) for _ in range(5))


def compare(workload: Workload, dtype: torch.dtype, device: str, backward: bool) -> str:
    (query, key, value), biases = make_operands(workload, dtype, device)
    pairs = [bias for bias, mask in zip(biases, workload.masks, strict=True) if "pair" in mask]
    learned = [each.requires_grad_() for each in (query, key, value, *pairs)] if backward else []
    gradient = torch.randn_like(query)

    def step(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return (lambda: torch.autograd.grad(forward(), learned, gradient)[0]) if backward else forward

    @step
    def ours() -> Tensor:
        return attention(query, key, value, biases, None, 0.0, workload.head_size**-0.5)

    @step
    def sdpa() -> Tensor:
        # sdpa takes one mask, and its fused backends need that to be dense along the keys.
        dense = [bias.contiguous() for bias in biases]
        return scaled_dot_product_attention(query, key, value, sum(dense[1:], dense[0]) if dense else None)

    difference = (ours() - sdpa()).abs().max().item()
    seconds, sdpa_seconds = median_seconds(ours, device), median_seconds(sdpa, device)
    flops = (12 if backward else 4) * query.numel() * workload.length
    workspace_bytes = attention_workspace(query, key, value, biases, None, device)
    return (
        f"{seconds * 1e3:.3f} | {flops / seconds / 1e12:.3g} | {workspace_bytes / 2**20:.1f} | "
        f"{sdpa_seconds * 1e3:.3f} | {difference:.0e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rows", type=int, help="replaces each workload's batch size")
    parser.add_argument(
        "--backward", action="store_true", help="adds the gradients; the workspace shown stays the forward's"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; try --device cpu --rows 4")

    name = (
        torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"{name}, torch {torch.__version__}\n")
    print("| Workload | dtype | ms | TFLOP/s | workspace MiB | sdpa ms | difference |\n" + "|---" * 7 + "|")
    for name in options.workloads or WORKLOADS:
        workload = WORKLOADS[name]._replace(rows=options.rows or WORKLOADS[name].rows)
        for label, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
            figures = compare(workload, dtype, options.device, options.backward)
            print(f"| {name} | {label} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
