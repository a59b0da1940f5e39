"""Random training steps match eager and hold their budgets, as do the cases that such steps once broke."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import snugfit
from snugfit._call.call import Call
from snugfit._graph.steps import give_results
from snugfit._plan.traces import Trace

from .training_programs import Case, Checker, random_case
from .unusual_programs import UnusualTrainingGrower

AMPLE = 1 << 40


def check_estimate(checker, estimate):
    """It leaves out some of what autograd saves for results that nothing uses, which these programs have."""
    assert not checker.eager.is_foreseen or checker.eager.peak_bytes <= 1.05 * estimate, "the estimate is low"


def minimum_of(checker, **options):
    with pytest.raises(snugfit.BudgetError) as refusal:
        checker.plan(1, fuse=True, **options)
    return refusal.value.minimum_bytes


def check_budgets(case, draw):
    checker = Checker(case)
    high, low = checker.check(AMPLE, fuse=True).eager_peak_bytes, minimum_of(checker)
    checker.check(low, fuse=True)
    checker.check(max(low, int(low * (high / low) ** draw.random())))
    check_estimate(checker, high)


@pytest.mark.parametrize("seed", range(14))
def test_a_step_matches_eager(seed, device):
    checker = Checker(random_case(seed, device))
    check_estimate(checker, checker.check(AMPLE, fuse=True).eager_peak_bytes)


@pytest.mark.parametrize("seed", (22, 23, 25, 26))
def test_a_step_holds_its_budgets(seed, device):
    check_budgets(random_case(seed, device), random.Random(seed))


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 120))]
)
def test_an_unusual_step_holds_its_budgets(seed, device):
    check_budgets(random_case(seed, device, UnusualTrainingGrower), random.Random(seed))


@pytest.mark.parametrize("seed", [30, *(pytest.param(n, marks=pytest.mark.slow) for n in range(31, 110))])
def test_a_step_that_may_use_the_host_holds_both_budgets(seed, device, cheap_transfers):
    draw = random.Random(seed)
    checker = Checker(random_case(seed, device, *[UnusualTrainingGrower] * (seed % 2)))
    high = checker.estimate()
    for host_budget in (AMPLE, draw.randint(1, high // 4 + 1)):
        low = minimum_of(checker, host_budget=host_budget)
        for budget in (low, max(low, int(low * (high / low) ** draw.random()))):
            assert checker.check(budget, fuse=True, host_budget=host_budget).host_bytes <= host_budget


def written(body, device, size=6, **options):
    """Statements over two weights `w` and `v`, a result `x`, data `d`, and two buffers `m` and `s`."""
    w, v, x, d = torch.randn(4, size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    tensors = {"w": ("weight", w), "v": ("weight", v.T), "x": ("result", x), "d": ("data", d)}
    tensors |= {"m": ("buffer", d[0]), "s": ("buffer", d[1].abs())}
    return Case(f"def program(w, v, x, d, m, s): {body},", tensors, device, [range(8)], **options)


MEANINGS = {
    "a zeroed tensor's gradient is zeros": "return (x * w).zero_() + v",
    "an overwritten tensor's gradient is zeros": "return (x * w).copy_(d)",
    "an overwritten slice's gradient is zeros": "y = x * w; y[:] = d; return y",
    "a constant like a transposed weight": "return torch.ones_like(v), w * 2",
    "a write that autograd sees, then one that it does not": "x.add_(w); x.detach().add_(1); return v * 2",
    "a detached input gets a history": "return x.detach().add_(w)",
    "a detached output gets a history": "y = x + w; z = y.detach(); z.add_(v); return y, z",
    "a write through a view with no table entry": "y = x * w; y.diagonal().mul_(2); return y",
    "one of two views of a storage": "y = x + w; torch.broadcast_tensors(y, y.T)[1].sub_(v); return y",
    "one result of several has no gradient": "a, b = torch.broadcast_tensors(m, w); return a * 2, b * 2",
    "statistics get none": "return torch.native_batch_norm(x * w, None, None, m, s, True, 0.1, 0.1)[0]",
    "each of a list has its own history": "y = x * w; torch._foreach_mul_([y, m], 2); return y",
    "views with no gradient": "a, b = torch.meshgrid(m * 2, s * 2, indexing='ij'); return a * w + b",
    "a list of views": "a, b = (x * w).tensor_split([2]); return torch.mul(*torch.atleast_3d(a, b[2:]))",
    "a write into one of many repeats": "y = x * w; y.expand(3, 6, 6)[1, 2:].mul_(2); return y",
    "a write into one of many windows": "y = x * w; y.unfold(1, 3, 1)[:, 1].add_(v[0, :3]); return y",
    "an empty batch": "return F.batch_norm((x * w)[:0], m, s, training=True).sum() + v",
    "an activation in place": "return F.leaky_relu(x * w, 0.2, inplace=True) @ v",
    "complex writes through views": "y = x * w * 1j; y[:, ::2].mul_(v[:, :3]); y[2].zero_(); return y.imag",
    "a range's ends get none": "return torch.linspace(w.min(), w.max(), 6, dtype=v.dtype, device=DEVICE) * v",
    "a recurrence": "return sum(t.sin() * at for at, t in enumerate((x * w).flatten().unbind()))",
}


@pytest.mark.parametrize("name", MEANINGS)
def test_autograds_meaning_is_kept(name, device):
    Checker(written(MEANINGS[name], device, reads_inputs=True)).check(AMPLE, fuse=True)


BUDGETS = {
    "a write into a row of a row": "y = x * w; y[0][:1] = v[0, 0]; return y.sin().sum()",
    "a write into a column, in a loop": "y = x * w; y[:, 0] = y[:, 1] * 2; return y.sin().sum()",
    "an input that is written and not returned": "y = (x * w).sin().sum(); d[0] = w[0]; return y",
}


@pytest.mark.parametrize("name", BUDGETS)
def test_the_minimum_holds(name, device):
    checker = Checker(written(BUDGETS[name], device, size=48))
    checker.check(minimum_of(checker), fuse=True)


EXTREMES = {
    "amax": lambda y: y.amax(1),
    "min": lambda y: y.min(),
    "median": lambda y: y.median(),
    "norm": lambda y: y.norm(math.inf, dim=1),
    "cdist": lambda y: torch.cdist(y, y[:3] * 0.5, math.inf),
    "scatter": lambda y: y.new_zeros(2, 7).scatter_reduce(0, (y > 0).long(), y, "amax", include_self=False),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_the_backward_pass_finds_an_extreme_anew(name):
    """Its input may have been made again with other rounding, and then no longer holds the first result."""
    step = Trace(Call(EXTREMES[name], (torch.randn(5, 7, requires_grad=True),), {})).facts.step
    joint = step.differentiate(step.forward, step.seeds, divided=False, early=False)
    (turn,) = (node for node in joint.nodes if node.target is give_results)
    assert set(turn.args[0].users) == {turn, joint.output_node()}


def test_the_estimate_counts_the_copies_that_undo_a_write_through_a_view(device):
    checker = Checker(written("y = x.clone().T; y[:, :1] = 0.25; return y", device, size=48))
    assert checker.eager.peak_bytes <= checker.estimate()


def test_updated_statistics_do_not_fail_an_earlier_plain_call(device):
    case = written("return F.batch_norm(x * w, m, s, training=True).sin().sum()", device)
    model = case.model()
    arguments, _ = case.start(model)
    (model(**arguments)[0] + snugfit.fit(model, AMPLE, fuse=True)(**arguments)[0]).backward()
    assert model.w.grad is not None


def test_the_minimum_counts_the_backward_pass_of_a_circular_padding(device):
    x = torch.randn(17, 2, 7, 9, 2, device=device, requires_grad=True)
    fitted = snugfit.fit(
        lambda x: F.pad(F.pad(x * 2, [2, 1, 1, 0, 0, 1], "circular"), [2, 3]).sin().mean(), "min"
    )
    plan = fitted.plan(x)
    with snugfit.watch(device=device) as usage:
        fitted(x).backward()
    assert usage.peak_bytes <= plan.peak_bytes
