import threading
from collections import deque
from functools import partial

import pytest
import torch
from torch import nn

from snugfit._registry import ask
from snugfit_elixir_chunk._offload.ahead import made_ahead
from snugfit_fx_tracing import LazyInitContext


def test_values_come_in_order_and_no_further_ahead_than_the_room():
    started, sizes = [], [4, 4, 20, 4, 4, 4, 4]

    def make(at):
        started.append(at)
        return at, threading.current_thread()

    sources = deque((partial(make, at), size) for at, size in enumerate(sizes))
    for at, (value, thread) in enumerate(made_ahead(sources, 10)):
        assert value == at and sum(sizes[each] for each in started if each > at) <= 10
        assert (thread is threading.current_thread()) == (sizes[at] > 10)
    assert sorted(started) == list(range(len(sizes)))


def test_lazy_values_are_the_same_on_many_threads(monkeypatch):
    with LazyInitContext():
        model = nn.ModuleList(nn.Linear(200, 200) for _ in range(8))
        model.append(nn.ParameterList(torch.randn(200, 200) + torch.rand(200) for _ in range(8)))
    makers, state = ask("snugfit_lazy_values", model=model).values(), torch.get_rng_state()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    found = list(made_ahead(deque((each, 1) for each in makers), 100))
    assert all(map(torch.equal, found, (each() for each in makers)))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_makers_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(made_ahead(deque([(lambda: 1 / 0, 1)]), 10))
