"""`snugfit.fit` on a mesh, as the first rank sees it under a fake process group, on one GPU.

    python benchmarks/spread.py fsdp [--layers N]        an 8B Llama on 8 ranks, beside FSDP2
    python benchmarks/spread.py pair|vae|llama           the smallest budgets on 1 and on 4 ranks

Nothing travels under a fake group, so a step's time is that of its computation alone. The smallest budgets
are planned for an H200, which need not be there. With a GPU, the first two jobs also run within them.
"""

import argparse
import gc
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM
from workloads import LLAMA_1B

import snugfit
from snugfit.internal.devices import assuming, card_named
from snugfit.internal.planning import Trace, plan_of
from snugfit.plugin import Call
from snugfit_cli._analysis.fsdp import with_fsdp
from snugfit_fx_tracing import LazyInitContext

LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
MIB, RANKS = 2**20, 4


def steps(model, optimizer, tokens):
    times = []
    for _ in range(20):
        began = time.perf_counter()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(tokens.device).synchronize()
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times[3:]) * 1e3:.0f} ms a step, {times[0]:.0f} s for the first"


def beside_fsdp(given):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    mesh, settings = init_device_mesh(device, (8,)), LLAMA_8B | {"num_hidden_layers": given.layers}
    if device == "cpu":  # Only to try the script.
        settings |= {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024}
    config, tokens = LlamaConfig(**settings), torch.randint(1024, (1, given.tokens), device=device)
    with snugfit.watch(device=device) as peer:
        with torch.device("meta"):
            model = LlamaForCausalLM(config)
        with_fsdp(model, mesh, torch.bfloat16).to_empty(device=device)
        for each in (*(x.to_local() for x in model.parameters()), *model.buffers()):
            each.detach().normal_(std=0.02)
        timing = steps(model, torch.optim.AdamW(model.parameters(), fused=True), tokens)
    print(f"FSDP2 with checkpointing: {peer.peak_bytes / MIB:,.0f} MiB, {timing}", flush=True)
    del model, each
    gc.collect()
    with snugfit.watch(device=device) as usage:
        with LazyInitContext():
            model = LlamaForCausalLM(config)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        options = {"dtype": torch.bfloat16, "outputs": ("loss",), "mesh": mesh, "data_parallel": True}
        model = snugfit.fit(
            model, device_budget=peer.peak_bytes, host_budget=0, optimizer=optimizer, **options
        )
        timing = steps(model, optimizer, tokens)
    print(f"snugfit: {usage.peak_bytes / MIB:,.0f} MiB, {timing}\n{snugfit.report(model)}", flush=True)
    plan = model.plan(tokens, labels=tokens, use_cache=False)
    print(f"Both passes are modelled at {plan.seconds * 1e3:.0f} ms.", *str(plan).splitlines()[-8:], sep="\n")
    seconds = with_checkpointing(config, given.tokens, tokens.device)
    print(f"FSDP2's are modelled at {seconds * 1e3:.0f} ms, if its collectives and casts take no time.")


def with_checkpointing(config, length, device):
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    model.gradient_checkpointing_enable()
    return Trace(Call(Loss([model]), (torch.zeros(1, length, dtype=torch.long),), {}), device).seconds


class Pairs(torch.nn.ModuleList):
    def forward(self, z, mask):
        for block in self:
            z = block(z, mask)
        return z


class Loss(torch.nn.ModuleList):
    def forward(self, tokens):
        return self[0](tokens, labels=tokens, use_cache=False).loss


def workload(given):
    """The model, its arguments, and which of them come divided."""
    if given.job == "pair":
        from pair_block import PairBlock

        pairs = torch.empty(1, 1024, 1024, 128).bfloat16(), torch.empty(1, 1024, 1024).bfloat16()
        return Pairs([PairBlock(), PairBlock()]), pairs, {"z": Shard(1)}
    if given.job == "vae":
        from diffusers import AutoencoderKL

        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        whole = AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2)
        return whole.decoder, (torch.empty(1, 4, 256, 256).bfloat16(),), {}
    config = LlamaConfig(**LLAMA_1B | {"num_hidden_layers": min(given.layers, 16)})
    return (
        Loss([LlamaForCausalLM(config)]),
        (torch.zeros(1, given.context, dtype=torch.long, device="cpu"),),
        {},
    )


def planned(model, args, placements, device, budget):
    """The weights are divided by rows."""
    rows = placements | {name: Shard(0) for name, _ in model.named_parameters()}
    options = {"device": device, "placements": rows, "gather_outputs": False}
    return snugfit.plan_sharding(model, args, mesh=RANKS, device_budget=budget, **options)


def smallest(given):
    """All tensors on a device count, as `device_budget` has it."""
    with torch.device("meta"):
        model, args, placements = workload(given)
    weights, trains = sum(each.nbytes for each in model.bfloat16().parameters()), given.job == "llama"
    with assuming(card_named("H200")), torch.set_grad_enabled(trains):
        alone = plan_of(Trace(Call(model, args, {}), torch.device("cuda", 0)), "min").peak_bytes
        alone += weights + sum(each.nbytes for each in args)
        try:
            planned(model, args, placements, "cuda", budget=1)
        except snugfit.BudgetError as refusal:
            spread = refusal.minimum_bytes
    if trains:
        print(f"Without weights and gradients: {(spread - weights / 2) / (alone - 2 * weights):.3f}")
    print(f"{given.job}: {alone / MIB:,.0f} MiB alone, {spread / MIB:,.0f} on 4 ranks: {spread / alone:.3f}")
    if torch.cuda.is_available() and not trains:
        alone, spread = peak_alone(given, "cuda"), peak_of_a_rank(given, "cuda", spread)
        print(f"Measured: {alone / MIB:,.0f} MiB alone, {spread / MIB:,.0f} on 4 ranks: {spread / alone:.3f}")


@torch.no_grad()
def peak_alone(given, device):
    """Of one call in the smallest budget, with its weights and inputs."""
    model, args, _ = workload(given)
    with snugfit.watch(device=device) as usage:
        fitted = snugfit.fit(model.bfloat16().eval().to(device), "min", host_budget=0)
        fitted(*(each.normal_().to(device, copy=True) for each in args))
    return usage.peak_bytes


@torch.no_grad()
def peak_of_a_rank(given, device, budget):
    model, args, placements = workload(given)
    plan = planned(model.bfloat16().eval(), tuple(x.to("meta") for x in args), placements, device, budget)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    mesh, (first, *rest) = init_device_mesh(device, (RANKS,)), args
    with snugfit.watch(device=device) as usage:
        if placements:
            (split,) = placements.values()
            own = first.chunk(RANKS, split.dim)[0].normal_().to(device, copy=True)
            first = DTensor.from_local(own, mesh, [split])
        inputs = first.to(device), *(each.normal_().to(device) for each in rest)
        snugfit.shard(model, plan, mesh, gather_outputs=False)(*inputs)
    return usage.peak_bytes


if __name__ == "__main__":
    os.environ["SNUGFIT_DISABLE_CACHE"] = "1"
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=["fsdp", "pair", "vae", "llama"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--context", type=int, default=131072)
    given = parser.parse_args()
    (beside_fsdp if given.job == "fsdp" else smallest)(given)
