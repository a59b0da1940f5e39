"""What a plugin uses to keep a library's bookkeeping out of a trace."""

import pytest
import torch
from torch import nn

import snugfit
from snugfit.plugin import Sealed, run_untraced


class Tally(Sealed):
    def __init__(self):
        self.count = 0


def test_an_untraced_function_runs_once_in_each_call_on_real_tensors():
    model, x, tally = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 8)), torch.randn(500, 8), Tally()

    def counted(x):
        y = model(x)
        assert run_untraced("the call is counted", lambda: y.data_ptr() != 0)
        tally.count += 1
        return y * tally.count

    fitted = snugfit.fit(counted, "200KiB")
    with torch.no_grad(), pytest.warns(UserWarning, match="the call is counted"), snugfit.watch("250KiB"):
        results = [fitted(x) for _ in range(3)]
    torch.testing.assert_close(results, [model(x) * n for n in (1, 2, 3)])


def test_a_change_in_a_sealed_object_needs_no_new_trace(asked):
    model = nn.Linear(8, 8)
    model.tally, fitted = Tally(), snugfit.fit(model, "1MiB")
    for model.tally.count in range(3):
        fitted(torch.ones(2, 8))
    assert asked.captures == 1
