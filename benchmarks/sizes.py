"""Whole jobs whose sizes change at each call. Planning is part of the time.

python benchmarks/sizes.py [lengths|proteins|memory ...]

With a GPU, the first two use it. Without one, they run smaller models on one core.
"""

import copy
import gc
import os
import random
import statistics
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import torch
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


def lengths():
    """Fine-tuning on 16 batches, each of another length."""
    model = llama(**(LLAMA_1B if ON_GPU else SMALL | {"num_attention_heads": 4})).train()
    scale, budget = (1, 3000) if ON_GPU else (6, 40)
    counts = random.Random(0).sample(range(3000 // scale, 9000 // scale), 16)
    batches = [torch.randint(model.config.vocab_size, (1, count), device=DEVICE) for count in counts]
    loss_of(model, batches[0][:, :8]).backward()  # The gradients exist from here on.

    def rows(ways):
        """In turns, so that other work on the machine slows all alike."""
        steps = [[seconds_of(partial(step, loss, ids)) for loss in ways.values()] for ids in batches]
        for (name, loss), times in zip(ways.items(), zip(*steps, strict=True), strict=True):
            with snugfit.watch(device=DEVICE) as usage:
                step(loss, max(batches, key=torch.numel))
            figures = f"{statistics.mean(times[4:]) * 1e3:,.0f} | {sum(times[:4]):.1f}"
            print(f"| {name} | {figures} | {usage.peak_bytes / MIB:,.0f} |", flush=True)

    twin = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    twin.gradient_checkpointing_enable()
    plain, checkpointed = partial(loss_of, model), partial(loss_of, twin)
    fitted = snugfit.fit(plain, budget * MIB)
    print("| Way | ms a step, from the fifth | the first four, s | MiB |\n|---|--:|--:|--:|")
    rows({"eager": plain, "checkpointing": checkpointed, f"**snugfit, {budget:,} MiB**": fitted})
    with suppress(ImportError):  # Last, as it patches transformers.
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=twin)
        rows({"Liger + checkpointing": partial(checkpointed, skip_logits=True)})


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


JOBS = {each.__name__: each for each in (lengths, proteins, memory)}

if __name__ == "__main__":
    os.environ["SNUGFIT_DISABLE_CACHE"] = "1"  # A stored plan would hide the time to plan.
    if unknown := set(sys.argv[1:]) - JOBS.keys():
        sys.exit(f"No job is named {', '.join(sorted(unknown))}. There are {', '.join(JOBS)}.")
    torch.set_num_threads(torch.get_num_threads() if ON_GPU else 1)
    for name in sys.argv[1:] or JOBS:
        torch.manual_seed(0)
        JOBS[name]()
