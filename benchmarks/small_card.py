"""Jobs that fit a small card only with the host's help, each beside its peers. It needs a GPU.

python benchmarks/small_card.py [context|lora-context|lora|vae|video ...]

snugfit runs under a cap on the allocator from its first call, and goes first. The peers have the whole card.
"""

import gc
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from measure import CAP_OVER_BUDGET, MIB, release
from sizes import llama, loss_of, trained_llama
from torch.utils.checkpoint import checkpoint

import snugfit

GIB = 2**30
LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 1 << 20}


class Way(NamedTuple):
    name: str
    call: Callable[[], Any]
    plan: Any = None
    room_bytes: float | None = None
    """What the allocator may reserve beyond what it holds."""
    calls: int = 3
    """The last is timed."""


def tokens(count):
    return torch.randint(LLAMA_8B["vocab_size"], (1, count), device="cuda")


def within(budget_mib, function, x, then=lambda result: result, **options):
    fitted = snugfit.fit(function, budget_mib * MIB)
    room = CAP_OVER_BUDGET * budget_mib * MIB
    return Way(f"**snugfit, {budget_mib:,} MiB**", lambda: then(fitted(x)), fitted.plan(x), room, **options)


def context():
    """A training step of the Llama 1B shape on 131,072 tokens, into gradients that exist."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    def backward(loss):
        loss.backward()
        return loss.detach()

    def tiled(whole, x):
        return torch.cat([checkpoint(whole, part, use_reentrant=False) for part in x.split(8192, 1)], 1)

    def by_hand():
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            loss = loss_of(model, ids)
        return backward(loss)

    model, ids = trained_llama(), tokens(131_072)
    yield within(3000, partial(loss_of, model), ids, backward, calls=2)
    _apply_liger_kernel_to_instance(model=model)
    for layer in model.model.layers:
        layer.mlp.forward = partial(tiled, layer.mlp.forward)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    yield Way("Liger, a tiled MLP and checkpoints on the host", by_hand, calls=2)


def with_lora(count):
    import peft

    def step(call):
        (loss := call(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    model = peft.get_peft_model(llama(**LLAMA_8B), peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    batch = {"input_ids": (ids := tokens(count)), "labels": ids, "use_cache": False}
    return model, optimizer, batch, step


def on_a_card(card_bytes, model, optimizer, batch, step, **options):
    """The cap is the whole card's, weights included."""
    budget = int(card_bytes / CAP_OVER_BUDGET)
    fitted = snugfit.fit(model, outputs=("loss",), device_budget=budget, optimizer=optimizer)
    plan = fitted.plan(**batch)
    release()
    room = card_bytes - torch.cuda.memory_reserved()
    return Way(f"**snugfit, {budget / GIB:.3g} GiB in all**", partial(step, fitted), plan, room, **options)


def lora_context():
    """The first AdamW step of LoRA on the Llama 8B shape in bf16: 131,072 tokens on a card of 24 GiB."""
    yield on_a_card(24 * GIB, *with_lora(131_072), calls=1)


def lora():
    """An AdamW step of LoRA on the Llama 8B shape in bf16, whose weights take 15 GiB, on 8,192 tokens."""
    yield on_a_card(12 * GIB * CAP_OVER_BUDGET, *with_lora(8192), calls=5)
    gc.collect()
    model, *_, step = with_lora(8192)
    yield Way(
        "snugfit, resident, and 4 GiB", partial(step, snugfit.fit(model, "4GiB", outputs=("loss",))), calls=5
    )


def decoding(model, latent, budget_mib):
    def decode(z):
        return model.decode(z).sample

    # A gradient across the picture gives each tile other statistics, as a real one has.
    latent = (latent + torch.linspace(-1, 1, latent.shape[-1])).to("cuda", torch.bfloat16)
    torch.nn.Module.to(model.eval().requires_grad_(False), "cuda", torch.bfloat16)
    yield within(budget_mib, decode, latent)
    yield Way("eager", partial(decode, latent))
    model.enable_tiling()
    yield Way("`enable_tiling()`", partial(decode, latent))


def vae():
    """The Stable Diffusion VAE shape decodes 2,048 px in bf16."""
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    model = AutoencoderKL(
        **blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2, sample_size=512
    )
    return decoding(model, torch.randn(1, 4, 256, 256), 1000)


def video():
    """The shape of Wan's video VAE decodes 33 frames at 720p in bf16."""
    from diffusers import AutoencoderKLWan

    return decoding(AutoencoderKLWan(), torch.randn(1, 16, 9, 90, 160), 2000)


def measured(way):
    """Its last result, that call's seconds, and the peak of all calls beyond what existed before."""
    release()
    if way.room_bytes:
        cap = torch.cuda.memory_reserved() + way.room_bytes
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    with snugfit.watch(device="cuda") as usage:
        for _ in range(way.calls):
            result = None
            torch.cuda.synchronize()
            began, result = time.perf_counter(), way.call()
            torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    torch.cuda.set_per_process_memory_fraction(1.0)
    return result.float().cpu(), seconds, usage.peak_bytes


def show(job):
    torch.manual_seed(0)
    print(f"\n{job.__doc__}\n")
    print("| Way | ms | MiB | differs by | predicted ms | host MiB |\n|---|--:|--:|--:|--:|--:|")
    first = None
    for way in job():
        result, seconds, peak = measured(way)
        first = result if first is None else first
        planned = f"{way.plan.seconds * 1e3:,.0f} | {way.plan.host_bytes // MIB:,}" if way.plan else " | "
        difference = (result - first).norm() / first.norm()
        print(
            f"| {way.name} | {seconds * 1e3:,.0f} | {peak // MIB:,} | {difference:.0e} | {planned} |",
            flush=True,
        )
        del way


JOBS = {"context": context, "lora-context": lora_context, "lora": lora, "vae": vae, "video": video}

if __name__ == "__main__":
    os.environ["SNUGFIT_DISABLE_CACHE"] = "1"
    for name in sys.argv[1:] or JOBS:
        show(JOBS[name])
