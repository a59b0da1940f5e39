import json
import shlex
import sys

import pytest
from typer.testing import CliRunner

from snugfit_cli._app import app

NETS = """\
import torch
from torch import nn


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 512), nn.Linear(512, 16)

    def forward(self, x):
        hidden = self.up(x)  # the widest
        return self.down(hidden.tanh())


class Scored(Wide):
    def forward(self, x, labels=None):
        logits = self.up(x)
        loss = None if labels is None else nn.functional.cross_entropy(logits[0], labels[0])
        return {"loss": loss, "logits": logits}


class Picky(Wide):
    def forward(self, x):
        return self.up(x[x.sum(-1) > 0])


class Attends(Wide):
    def forward(self, x):
        heads = self.up(x).unflatten(-1, (8, 64)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.down(mixed.transpose(1, 2).flatten(2))


def wide():
    print("building")
    return Wide(), (torch.randn(1, 2000, 16),)


def scored():
    return Scored(), {"x": torch.randn(1, 300, 16), "labels": torch.randint(512, (1, 300))}


def deep():
    return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8))), torch.randn(4, 256)


class Skips(nn.Module):
    def forward(self, x):
        kept = [x := x.sort(0).values.sort(1).values for _ in range(6)]
        while kept:
            x = x.cumsum(0).cumsum(1) * kept.pop()
        return x.mean()


def skips():
    return Skips(), torch.randn(8192, 4096)


def reads_values():
    return nn.Linear(int(torch.tensor(16)), 4), torch.randn(3, 16)


def broken():
    return 1 / 0  # the mistake


def table():
    return nn.Embedding(10, 4)


def with_optimizer():
    return instance, torch.optim.SGD(instance.parameters())


def with_no_driver():
    raise RuntimeError("Found no NVIDIA driver on your system.")


def number():
    return 3


instance = Wide()
"""


@pytest.fixture
def nets(tmp_path, monkeypatch):
    """The names in `nets.py`, a user's file in the working directory."""
    (tmp_path / "nets.py").write_text(NETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = {"__name__": "nets_of_a_test"}
    exec(NETS, names)
    yield {**names, "line_of": lambda text: f"nets.py:{NETS[: NETS.index(text)].count(chr(10)) + 1}"}
    for name in [name for name in sys.modules if name.rstrip("_") == "nets"]:
        del sys.modules[name]


@pytest.fixture
def command(nets):
    return lambda line: CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


@pytest.fixture
def as_json(command):
    def run(line, exit_code=0):
        result = command(f"{line} --json")
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout)

    return run
