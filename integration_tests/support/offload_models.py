"""A small language model with switches for what is hard to offload, and ways to look inside the result."""

import functools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import snugfit
from snugfit_elixir_chunk._planning import rates

VOCABULARY, WIDTH = 101, 48

# Tests count on evictions and on state on the host, so a layout must not depend on the machine's load.
measure_rates = getattr(rates.measure, "__wrapped__", rates.measure)


@functools.wraps(measure_rates)
def _steady_rates(device, group, budget_bytes):
    measure_rates(device, group, budget_bytes)
    return rates.TransferRates(4e9, 4e9, 2e9, 2e9, 2e9, 3e-5, 1e9 if group.size > 1 else float("inf"))


rates.measure = _steady_rates


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(base.in_features, 3, bias=False), nn.Linear(3, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Block(nn.Module):
    def __init__(self, width, lora):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 127), nn.Linear(127, width)
        self.up = Lora(self.up) if lora else self.up

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, features=(), layers=6, width=WIDTH):
        super().__init__()
        self.features = frozenset(features)
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, "LoRA" in features and at % 2) for at in range(layers))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        nn.init.normal_(self.embed.weight, std=0.3)
        if "tied" in features:
            self.head.weight = self.embed.weight
        if "unused" in features:
            self.never = nn.Linear(width, 7)

    def forward(self, tokens, skip=()):
        x = self.embed(tokens)
        for block in (each for at, each in enumerate(self.blocks) if at not in skip):
            if "checkpointing" in self.features and self.training:
                x = checkpoint(block, x, use_reentrant=False)
            elif "reentrant checkpointing" in self.features and self.training:
                x = checkpoint(block, x, use_reentrant=True)
            else:
                x = block(x)
        if "read outside" in self.features:
            x = x + x @ self.blocks[0].down.weight[:, : x.shape[-1]].T
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1).float(), tokens.roll(1, 1).flatten())


def net(*features, seed=0, **sizes):
    torch.manual_seed(seed)
    return Net(features, **sizes)


def tokens(seed=0, rows=2, length=7, device="cpu"):
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed)).to(device)


def tight_budget(model, optimizer, args, factor=1.0, **options):
    """`factor` times the smallest device budget."""
    try:
        snugfit.offload(model, optimizer, args, device_budget=1, **options)
    except snugfit.BudgetError as error:
        return int(error.minimum_bytes * factor)
    raise AssertionError("one byte was enough")


def engine_of(model):
    return model._fitted_runtime._runtime.engine


def offloaded(model, make=torch.optim.AdamW, args=None, device="cpu", **options):
    """With `make`'s optimizer, on a budget that keeps most of a `net` on the host."""
    optimizer = make and make(model.parameters())
    args = (tokens(device=device),) if args is None else args
    return snugfit.offload(model, optimizer, args, **{"device_budget": 620_000, **options})


def take_steps(model, optimizer, count=3, device="cpu"):
    losses = []
    for step in range(count):
        (loss := model(tokens(step, device=device))).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
