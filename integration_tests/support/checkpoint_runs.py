"""Training runs for the tests of checkpoints, plain or offloaded."""

import torch
import torch.distributed as dist
from torch import nn

import snugfit
from offload_models import net, tokens
from snugfit_elixir_chunk import load_training_state, save_training_state

ROOMY = "64MiB"


def state_of(model, optimizer):
    state = {
        name: each.cpu().clone() if torch.is_tensor(each) else each
        for name, each in model.state_dict().items()
    }
    packed = optimizer.state_dict()
    return state, packed["state"], [(group["lr"], group["weight_decay"]) for group in packed["param_groups"]]


class Run:
    """A language model with tied, frozen and unused weights, two parameter groups and a scheduler."""

    def __init__(self, budget=None, seed=0, device="cpu", **options):
        self.model, self.device = net("tied", "LoRA", "unused", seed=seed, layers=3).to(device), device
        groups = [[each for each in self.model.parameters() if each.dim() == dim] for dim in (1, 2)]
        self.optimizer = torch.optim.AdamW(
            [{"params": groups[0], "weight_decay": seed / 10}, {"params": groups[1]}], 1e-2, eps=1e-4
        )
        self.scheduler, self.steps = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5), 0
        if budget is not None:
            given = self.model, self.optimizer, (self.batch(),)
            self.model, _ = snugfit.offload(*given, device_budget=budget, **options)

    def batch(self):
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return tokens(self.steps, rows=4, length=2, device=self.device).chunk(world)[rank]

    def train(self, steps):
        for _ in range(steps):
            self.model(self.batch()).backward()
            self.steps += 1
            if self.steps % 2:  # A weight that sits steps out has a step count of its own.
                self.model.blocks[0].up.weight.grad = None
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def save(self, path):
        save_training_state(path, self.model, self.optimizer, [self.scheduler.state_dict(), self.steps])
        return self

    def load(self, path):
        schedule, self.steps = load_training_state(path, self.model, self.optimizer)
        self.scheduler.load_state_dict(schedule)
        return self

    @property
    def state(self):
        return state_of(self.model, self.optimizer)


class Small(nn.Module):
    """The model of the version 1 fixture, so it must stay as it is."""

    def __init__(self, width=23):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 3 * width).view(3, width))
        self.frozen = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.register_buffer("seen", torch.tensor(0))
        self.register_buffer("scratch", torch.zeros(2), persistent=False)
        self.epoch = 0

    def forward(self, x):
        return (x @ self.weight.T + self.frozen).float().square().mean()

    def get_extra_state(self):
        return {"epoch": self.epoch}

    def set_extra_state(self, state):
        self.epoch = state["epoch"]


def small(model=None, kind=torch.optim.AdamW, dtype=None, **settings):
    model = model or Small()
    example = (torch.ones(1, model.weight.shape[1]),)
    optimizer = kind(model.parameters(), **settings)
    return snugfit.offload(model, optimizer, example, device_budget=ROOMY, dtype=dtype)


def train_small(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.arange(46.0).view(2, 23).add(step).cos()).backward()
        optimizer.step()
        model.seen += 2
        model.epoch += 1
    return model, optimizer


def run_of_version_1():
    """The plain run whose state the fixture holds. Two ranks saved it from float16, at a scale of 2 ** 15."""
    model = Small()
    model.frozen.copy_(torch.tensor([0.5, -1.25, 2.0]))
    return train_small(model, torch.optim.AdamW(model.parameters(), 0.05, (0.8, 0.95), 1e-6, 0.1), range(2))
