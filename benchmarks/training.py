"""Training steps: forward and backward, into gradients that already exist."""

import argparse
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from measure import MIB, Table
from torch.utils.checkpoint import checkpoint

from snugfit_models import Evoformer


def _backward_into(model: torch.nn.Module) -> Callable[[torch.Tensor], list[torch.Tensor]]:
    """Gives a function that ends a step. It returns some gradients, as the error is measured on those."""
    weights = list(model.parameters())
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    watched = [each.grad for each in weights if each.ndim > 1 and each.nbytes <= 8 * MIB][:4]

    def finish(loss: torch.Tensor) -> list[torch.Tensor]:
        for each in watched:
            each.zero_()
        loss.backward()
        return watched

    return finish


def llama(model: Any, options: argparse.Namespace, length: int = 16384) -> None:
    tokens = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    backward, table = (
        _backward_into(model.train()),
        Table(f"Llama 1B shape, step of {length:,} tokens, bfloat16", 3),
    )

    def plain() -> list[torch.Tensor]:
        return backward(model(**inputs).loss)

    table.measure("eager", plain)
    for budget_mib in (3500, 20000):
        for compile in (False, True)[: 1 + options.compile]:
            settings = {"outputs": ("loss",), "compile": compile}
            table.fitted(model, budget_mib, (), inputs, lambda result: backward(result.loss), **settings)
    if not options.peers:
        return
    model.gradient_checkpointing_enable()
    table.measure("gradient checkpointing", plain)
    if importlib.util.find_spec("liger_kernel") is None:
        print("  Liger is not installed: pip install liger-kernel")
        return
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)
    table.measure("Liger + checkpointing", plain)
    model.gradient_checkpointing_disable()
    table.measure("Liger", plain)


def evoformer(options: argparse.Namespace, rows: int = 128, residues: int = 384) -> None:
    with torch.device("cuda"):
        blocks = torch.nn.ModuleList(Evoformer() for _ in range(4)).bfloat16()
        inputs = [
            torch.randn(1, rows, residues, 256).bfloat16(),
            torch.randn(1, residues, residues, 128).bfloat16(),
        ]

    def loss(msa: torch.Tensor, pair: torch.Tensor, checkpointed: bool = False) -> torch.Tensor:
        for block in blocks:
            msa, pair = (
                checkpoint(block, msa, pair, use_reentrant=False) if checkpointed else block(msa, pair)
            )
        return msa.float().square().mean() + pair.float().square().mean()

    backward, table = (
        _backward_into(blocks),
        Table(f"Four Evoformer blocks, step of {rows} × {residues}, bfloat16"),
    )
    eager = table.measure("eager", lambda: backward(loss(*inputs)))
    if options.peers:
        table.measure("checkpointing each block", lambda: backward(loss(*inputs, checkpointed=True)))
    for compile in (False, True)[: 1 + options.compile]:
        table.fitted(loss, eager.peak_bytes // 5 // MIB, inputs, None, backward, compile=compile)
