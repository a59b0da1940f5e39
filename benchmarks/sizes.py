"""Whole jobs whose sizes change at each call. Planning is part of the time.

python benchmarks/sizes.py [lengths|proteins|restart|memory ...]

With a GPU, they use it. Without one, they run smaller models on one core.
"""

import copy
import gc
import os
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from tempfile import TemporaryDirectory

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig
from workloads import LLAMA_1B

import snugfit
from snugfit_models import Evoformer

MIB = 2**20
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
SMALL = {"vocab_size": 16003, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}


def seconds_of(call):
    began = time.perf_counter() if ON_GPU else time.thread_time()
    call()
    if ON_GPU:
        torch.cuda.synchronize()
    return (time.perf_counter() if ON_GPU else time.thread_time()) - began


def llama(**sizes):
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=DTYPE)


def loss_of(model, ids, **options):
    return model(input_ids=ids, labels=ids, use_cache=False, **options).loss


def step(loss, ids):
    loss(ids).backward()


def trained_llama():
    """Its gradients exist."""
    model = llama(**(LLAMA_1B if ON_GPU else SMALL | {"num_attention_heads": 4})).train()
    loss_of(model, torch.zeros(1, 8, dtype=torch.long, device=DEVICE)).backward()
    return model


def lengths():
    """Fine-tuning on 16 batches, each of another length."""
    model = trained_llama()
    scale, budget = (1, 3000) if ON_GPU else (6, 40)
    counts = random.Random(0).sample(range(3000 // scale, 9000 // scale), 16)
    batches = [torch.randint(model.config.vocab_size, (1, count), device=DEVICE) for count in counts]

    def rows(ways):
        """In turns, so that other work slows all alike. The first warms a shape for the rest."""
        steps = [[seconds_of(partial(way, ids)) for way in ways.values()] for ids in batches]
        for (name, way), times in zip(ways.items(), zip(*steps, strict=True), strict=True):
            with snugfit.watch(device=DEVICE) as usage:
                way(max(batches, key=torch.numel))
            figures = f"{statistics.mean(times[4:]) * 1e3:,.0f} | {sum(times[:4]):.1f}"
            print(f"| {name} | {figures} | {usage.peak_bytes / MIB:,.0f} |", flush=True)

    twin = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    twin.gradient_checkpointing_enable()
    plain, checkpointed = partial(loss_of, model), partial(loss_of, twin)
    # A peer's best form: cuDNN's attention would be set up anew for each length.
    flash_step = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(step)
    print("| Way | ms a step, from the fifth | the first four, s | MiB |\n|---|--:|--:|--:|")
    rows(
        {
            f"**snugfit, {budget:,} MiB**": partial(step, snugfit.fit(plain, budget * MIB, host_budget=0)),
            "eager, flash attention": partial(flash_step, plain),
            "checkpointing, flash attention": partial(flash_step, checkpointed),
        }
    )
    with suppress(ImportError):  # Last, as it patches transformers.
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=twin)
        liger = partial(checkpointed, skip_logits=True)
        rows({"Liger + checkpointing": partial(step, liger)})
        rows({"Liger + checkpointing, flash attention": partial(flash_step, liger)})


def first_step(folder, compile):
    os.environ.update(
        {f"{name}_CACHE_DIR": f"{folder}/{name}" for name in ("SNUGFIT", "TORCHINDUCTOR", "TRITON")}
    )
    os.environ["SNUGFIT_DISABLE_CACHE"] = "0"
    model = trained_llama()
    ids = torch.randint(model.config.vocab_size, (1, 16384 if ON_GPU else 1024), device=DEVICE)
    fitted = snugfit.fit(
        partial(loss_of, model), (3000 if ON_GPU else 40) * MIB, compile=compile, host_budget=0
    )
    began = time.perf_counter()
    seconds_of(partial(step, fitted, ids))
    return time.perf_counter() - began


def restart():
    """The first step of a process that has empty caches, and of the next."""
    for compile in (False, True):
        with TemporaryDirectory() as folder, ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
            first, second = processes.map(first_step, [folder] * 2, [compile] * 2)
        print(f"With {compile=}, the first step takes {first:.1f} s, and {second:.1f} s in a new process.")


@torch.no_grad()
def proteins():
    """A stack of Evoformer blocks on eight proteins. Each is run twice."""
    depth, sequences, scale, budget = (48, 64, 1, 1000) if ON_GPU else (4, 8, 6, 24)
    with torch.device(DEVICE):
        blocks = torch.nn.ModuleList(Evoformer() for _ in range(depth)).to(DTYPE).eval()

    def trunk(node, pair):
        for block in blocks:
            node, pair = block(node, pair)
        return node, pair

    fitted, times = snugfit.fit(trunk, budget * MIB), []
    for n in random.Random(0).sample(range(380 // scale, 510 // scale), 8):
        shapes = (1, sequences, n, 256), (1, n, n, 128)
        call = partial(fitted, *(torch.randn(shape, device=DEVICE, dtype=DTYPE) for shape in shapes))
        times.append((seconds_of(call), seconds_of(call)))
    new, repeated = (statistics.mean(each) * 1e3 for each in zip(*times[2:], strict=True))
    print(f"The first two proteins take {times[0][0]:.1f} and {times[1][0]:.1f} s.", end=" ")
    print(f"From the third, a new length takes {new:,.0f} ms and a repeated one {repeated:,.0f} ms.")


@torch.no_grad()
def memory():
    """The process's memory over 2,000 lengths, with a 28-layer Llama that is too narrow to add to it."""
    sizes = {"vocab_size": 503, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1}
    model = llama(**sizes, num_hidden_layers=28).eval()
    fitted = snugfit.fit(partial(loss_of, model), (4 if ON_GPU else 2) * MIB)
    for done, count in enumerate(random.Random(0).sample(range(100, 2100), 2000), 1):
        fitted(torch.randint(503, (1, count), device=DEVICE))
        if done in (1, 10, 100, 500, 1000, 1500, 2000):
            gc.collect()
            print(f"After {done:,} lengths: {psutil.Process().memory_info().rss / MIB:,.0f} MiB", flush=True)


JOBS = {each.__name__: each for each in (lengths, proteins, restart, memory)}

if __name__ == "__main__":
    os.environ["SNUGFIT_DISABLE_CACHE"] = "1"  # A stored plan would hide the time to plan.
    if unknown := set(sys.argv[1:]) - JOBS.keys():
        sys.exit(f"No job is named {', '.join(sorted(unknown))}. There are {', '.join(JOBS)}.")
    torch.set_num_threads(torch.get_num_threads() if ON_GPU else 1)
    for name in sys.argv[1:] or JOBS:
        torch.manual_seed(0)
        JOBS[name]()
