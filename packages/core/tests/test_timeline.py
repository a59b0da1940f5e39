"""The one account of memory and time, and the curves that levers offer."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit._memory.curves import Curve, Point, combined
from snugfit._memory.optimizers import state_bytes, with_update
from snugfit._memory.timeline import Memory, Stream, Task, Timeline, Use, end_times, total_seconds
from snugfit._plan.traces import Trace
from snugfit.plugin import Call, TensorMetadata

TRANSFER = Stream.TRANSFER


def test_streams_overlap_until_one_waits_for_another():
    tasks = [Task(2.0), Task(5.0, TRANSFER), Task(1.0), Task(1.0, after=[2]), Task(3.0, TRANSFER, after=[1])]
    assert end_times(tasks) == [2, 5, 3, 6, 9]
    assert total_seconds(tasks) == pytest.approx(9 + 0.05 * 3)
    assert total_seconds([Task(2.0), Task(5.0)]) == 7


def test_variants_are_priced_together_as_they_are_apart():
    def tasks(copy):
        return [Task(2.0), Task(copy, TRANSFER), Task(1.0, after=[1])]

    copies = np.array([0.0, 1.0, 7.0])
    assert total_seconds(tasks(copies), np.maximum).tolist() == [
        total_seconds(tasks(each)) for each in copies
    ]


def test_phases_do_not_add_up_and_memories_are_apart():
    call, update = Timeline().beside({Use.ACTIVATIONS: 70}), Timeline().beside({Use.GRADIENTS: 50})
    whole = call.then(update).beside({Use.WEIGHTS: 9}).beside({Use.OPTIMIZER_STATE: 200}, Memory.HOST)
    assert whole.totals() == [79, 59] and whole.peak_bytes(Use.GRADIENTS, Use.WEIGHTS) == 59
    assert whole.peak_bytes(memory=Memory.HOST) == 200


@pytest.mark.parametrize("rows", [3, 4001], ids=["the update peaks", "the call peaks"])
def test_a_whole_step_of_adam_is_what_is_measured(rows, device):
    def build():
        layers = torch.nn.Linear(1021, 2039), torch.nn.Tanh(), torch.nn.Linear(2039, 509)
        model = torch.nn.Sequential(*layers).to(device)
        return model, lambda x: model(x).square().mean()

    def two_steps():
        model, loss = build()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            loss(x).backward()
            optimizer.step()
            optimizer.zero_grad()

    x = torch.randn(rows, 1021, device=device)
    two_steps()  # Libraries take their workspaces once.
    with snugfit.watch(device=device) as usage:
        two_steps()
    model, loss = build()
    weights, call = (
        [TensorMetadata.of(each) for each in model.parameters()],
        Trace(Call(loss, [x], {})).timeline(),
    )
    sizes = [each.nbytes for each in weights]
    resident = {Use.WEIGHTS: sum(sizes), Use.OPTIMIZER_STATE: state_bytes(torch.optim.AdamW, weights)}
    predicted = with_update(call, sizes, x.device, True).beside(resident).peak_bytes()
    assert predicted == pytest.approx(usage.peak_bytes, rel=0.02 if device == "cpu" else 0.12)
    assert call.peak_bytes(Use.GRADIENTS) == pytest.approx(sum(sizes), rel=0.2)


def curve_of(pairs):
    sizes, times = sorted((a for a, _ in pairs), reverse=True), sorted(b for _, b in pairs)
    return [Point(size, seconds, None) for size, seconds in zip(sizes, times, strict=True)]


PAIRS = st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50)), max_size=6).map(curve_of)


@given(PAIRS, PAIRS, st.integers(0, 100))
def test_combining_finds_the_fastest_pair_that_fits(first, second, budget):
    def both(a):
        return Curve(Point(a.nbytes + b.nbytes, a.seconds + b.seconds, None) for b in second)

    fitting = [
        a.seconds + b.seconds for a, b in itertools.product(first, second) if a.nbytes + b.nbytes <= budget
    ]
    found = combined(Curve(first), both, budget)
    assert (found and found.seconds) == min(fitting, default=None)


def test_a_point_is_made_once_and_only_if_it_could_win():
    made = []
    curve = Curve(made.append(n) or Point(100 - n, float(n), n) for n in range(100))
    assert curve.within(97).choice == 3 and curve.within(98).choice == 2 and made == [0, 1, 2, 3]
    assert combined(curve, lambda point: Curve([point]), 95).choice == 5 and made == list(range(7))
