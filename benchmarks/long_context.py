"""A training step of the Llama 1B shape in 3,000 MiB, with and without the host. It needs a GPU.

python benchmarks/long_context.py
"""

import os
import time
from functools import partial

import torch
from sizes import MIB, loss_of, trained_llama

import snugfit

BUDGET = 3000 * MIB


def row(model, tokens, host_budget):
    ids = torch.randint(model.config.vocab_size, (1, tokens), device="cuda")
    fitted = snugfit.fit(partial(loss_of, model), BUDGET, host_budget=host_budget)
    plan = fitted.plan(ids)
    for _ in range(2):
        model.zero_grad(set_to_none=False)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, began = torch.cuda.memory_allocated(), time.perf_counter()
        fitted(ids).backward()
        torch.cuda.synchronize()
    seconds, peak = time.perf_counter() - began, torch.cuda.max_memory_allocated() - before
    figures = seconds * 1e3, plan.seconds * 1e3, peak // MIB, plan.host_bytes // MIB
    return f"| {tokens:,} | `{host_budget!r}` | {' | '.join(f'{each:,.0f}' for each in figures)} |"


def main():
    model = trained_llama()
    print("| Tokens | `host_budget` | ms | predicted ms | MiB | host MiB |\n|--:|---|--:|--:|--:|--:|")
    for tokens, host_budget in ((16_384, 0), (16_384, "auto"), (131_072, "auto")):
        print(row(model, tokens, host_budget), flush=True)


if __name__ == "__main__":
    os.environ["SNUGFIT_DISABLE_CACHE"] = "1"
    main()
