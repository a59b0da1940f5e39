"""One cause gives one warning, at the user's line, and it says what to do next."""

import sysconfig
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import snugfit


@contextmanager
def caught():
    with warnings.catch_warnings(record=True) as found, torch.no_grad():
        warnings.simplefilter("always")
        yield found
    assert {each.filename for each in found} <= {__file__}


class Layer(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy() + 1)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x, first=0):
        return self.layers[first](x)

    def encode(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def decode(self, x):
        return self.encode(x)


def test_a_graph_break_warns_once_for_all_layers_sizes_methods_and_plans():
    fitted = snugfit.fit(Stack(), "1MiB")
    with caught() as found:
        fitted.plan(torch.ones(3))
        for first, size in enumerate((3, 11, 17)):
            fitted(torch.ones(size), first)
        fitted.encode(torch.ones(3))
        fitted.decode(torch.ones(3))
    (message,) = (str(each.message) for each in found)
    assert "graph break" in message and "test_warnings.py" in message and "snugfit.report" in message


def test_another_line_is_another_cause():
    def either(x, flip):
        if flip:
            return torch.from_numpy((-x).numpy())
        return torch.from_numpy((+x + 1).numpy())

    fitted = snugfit.fit(either, "1MiB")
    with caught() as found:
        for flip in (True, False, True):
            fitted(torch.ones(3), flip)
    assert len(found) == 2


@pytest.mark.parametrize("run", [lambda f, x: snugfit.fit(f, "1MiB")(x), snugfit.estimate])
def test_operators_of_unknown_workspace_share_a_warning(run):
    with caught() as found:
        run(lambda x: torch.linalg.matrix_exp(x.renorm(2, 0, 1.0)), torch.eye(5))
    (message,) = (str(each.message) for each in found)
    assert "renorm" in message and "matrix_exp" in message and "peak" in message


def test_a_warning_points_past_the_library_that_made_the_call():
    library = {"__name__": "trainer"}
    exec(compile("train = lambda f, x: f(x)", f"{sysconfig.get_path('purelib')}/trainer.py", "exec"), library)
    with caught() as found:
        library["train"](nn.Sequential(snugfit.fit(Layer(), "1MiB")), torch.ones(3))
    assert len(found) == 1


@pytest.mark.parametrize(("rank", "count"), [("0", 1), ("1", 0)])
def test_only_a_machines_first_rank_warns_but_each_reports(rank, count, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", rank)
    with caught() as found:
        (fitted := snugfit.fit(Layer(), "1MiB"))(torch.ones(3))
    assert len(found) == count and not snugfit.report(fitted).verified
