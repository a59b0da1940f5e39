"""One trace and one plan serve a range of sizes, and never a call that would take another path."""

import builtins
import gc
import math
import numbers
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import snugfit
from snugfit._plan.traces import Trace
from snugfit.plugin import Along, Axis, Cost, hookimpl

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
BUDGET = 1 << 20
ROWS = (1009, 900, 1024, 513, 512, 511, 1200, 777)


@torch.no_grad()
def check(function, rows=ROWS, make=lambda n: (torch.randn(n, 8),), **options):
    fitted = snugfit.fit(function, BUDGET, **options)
    for count in rows:
        arguments = make(count)
        with snugfit.watch(BUDGET):
            found = fitted(*arguments)
        assert_close(found, function(*arguments))
    return fitted


def test_the_third_size_is_neither_traced_nor_planned(wide, asked):
    check(wide)
    assert asked.captures == len(asked.fits) == 2


def test_the_plan_names_its_range_and_has_the_figures_of_this_call(wide, inference):
    fitted, x = check(wide), torch.randn(700, 8)
    plan = fitted.plan(x)
    with snugfit.watch() as usage:
        fitted(x)
    assert re.search(r"range of sizes, and was made for x_dim0 = 15\d\d", repr(plan))
    assert "of 700" in repr(plan) and "x_dim0 = 700" in plan.code and "range(0, x_dim0" in plan.code
    assert usage.peak_bytes <= plan.peak_bytes <= 1.01 * usage.peak_bytes


def test_a_call_that_fits_runs_the_plain_model_between_planned_ones(wide, inference):
    fitted, calls = check(wide), []
    for rows in (100, 37, 1, 0, 200):
        x = torch.randn(rows, 8)
        assert torch.equal(fitted(x), wide(x))
        calls.append(repr(fitted.plan(x)))
    assert all("runs as it is" in each for each in calls)


def test_pieces_have_more_rows_where_each_row_is_shorter(inference):
    def distances(x):
        return (x[:, None] - x).square().sum(-1).amin(1)

    fitted = check(distances, (1009, 900, 300))
    pieces = [int(re.search(r"(\d+) of", repr(fitted.plan(torch.randn(n, 8))))[1]) for n in (1009, 300)]
    assert pieces[1] >= 2.5 * pieces[0]


def test_batch_and_length_may_trade_against_each_other(wide, asked):
    shapes = [(4, 250), (5, 200), (2, 500), (20, 50), (10, 100), (8, 125), (3, 333), (50, 20)]
    check(wide, shapes, lambda shape: (torch.randn(*shape, 8),))
    assert asked.captures == 2 and len(asked.fits) <= 4


def test_inputs_with_gaps_and_other_layouts(wide, asked):
    check(wide, make=lambda n: (torch.randn(2, n // 2 + 3, 12)[:, 3:, :8],))
    check(wide, make=lambda n: (torch.randn(8, n).T,))
    assert asked.captures == 4


def test_a_refusal_of_the_headroom_is_no_refusal_of_the_call(wide, inference):
    with pytest.raises(snugfit.BudgetError) as refusal:
        snugfit.fit(wide, 1)(torch.randn(4001, 8))
    fitted = snugfit.fit(wide, refusal.value.minimum_bytes)
    for rows in (4001, 3900, 4000, 3000):
        with snugfit.watch(refusal.value.minimum_bytes):
            fitted(torch.zeros(1, 8).expand(rows, 8))
    with pytest.raises(snugfit.BudgetError):
        fitted(torch.randn(5000, 8))


def test_under_min_no_call_takes_more_than_the_largest_so_far_needs(wide, asked, inference):
    fitted, peaks = snugfit.fit(wide, "min"), []
    for rows in (1009, 900, 1000, 950):
        x = torch.randn(rows, 8)
        with snugfit.watch() as usage:
            fitted(x)
        peaks.append(usage.peak_bytes)
    assert max(peaks) == peaks[0] and len(asked.fits) == 2


BRANCHES = {
    "a comparison": lambda x, n: 2 if n > 1000 else 3,
    "a remainder": lambda x, n: 2 if n % 64 == 0 else 3,
    "the larger of two": lambda x, n: max(n, 800),
    "behind isinstance": lambda x, n: 2 if isinstance(n, int) and n < 600 else 3,
    "behind an abstract class": lambda x, n: 2 if isinstance(n, numbers.Integral) and n < 600 else 3,
    "its type": lambda x, n: 2 if type(n) is int else 3,
    "its text": lambda x, n: {"512x8": 2}.get(f"{n}x8", 3),
    "a dictionary": lambda x, n: {512: 2}.get(n, 3),
    "a tuple": lambda x, n: 2 if x.shape == (512, 8) else 3,
    "len": lambda x, n: 1 / len(x),
    "a root": lambda x, n: math.sqrt(n),
    "a power": lambda x, n: n**-0.5,
    "rounding up": lambda x, n: math.ceil(n / 100),
    "a slice that may reach the end": lambda x, n: x[:600].shape[0],
    "a count of pieces": lambda x, n: len(x.split(300)),
    "a stride": lambda x, n: x.T.contiguous().stride(0),
    "the elements": lambda x, n: x.numel(),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_what_python_makes_of_a_size_is_right_at_each(wide, name):
    check(lambda x: wide(x) * (BRANCHES[name](x, x.shape[0]) % 7), (1009, 900, 1024, 512, 511))


@pytest.mark.parametrize("name", ["len", "a power", "rounding up", "a stride", "the elements"])
def test_arithmetic_on_a_size_does_not_pin_it(wide, asked, name):
    check(lambda x: wide(x) / BRANCHES[name](x, x.shape[0]))
    assert len(asked.fits) == 2


def assigned(y, n):
    y[n // 2, 1:] = 5
    return y


INDICES = {
    "the last row": lambda y, n: y[n - 1],
    "from the end": lambda y, n: y[1 - n, None, :1],
    "after an ellipsis": lambda y, n: y.T[None][..., n // 2],
    "twice": lambda y, n: y[:, None, :1].expand(n, n, 1)[n - 2, ..., n // 3, :],
    "beside a tensor": lambda y, n: y.T[torch.tensor([1, 0]), n - 1],
    "an assignment": assigned,
}


@pytest.mark.parametrize("name", INDICES)
def test_an_index_that_follows_a_size_does_not_pin_it(wide, asked, name):
    check(lambda x: INDICES[name](wide(x), len(x)))
    assert len(asked.fits) == 2


def test_an_index_that_leaves_its_tensor_raises_as_in_eager(wide):
    fitted = check(lambda x: wide(x)[:600][len(x) // 2], (1009, 900, 1100))
    with pytest.raises(IndexError, match="out of bounds"), pytest.warns(match="unverified"), torch.no_grad():
        fitted(torch.randn(1200, 8))


def test_state_that_planning_changes_is_not_taken_for_the_models(wide, asked):
    """PyG's code reaches a table of operators, and the globals of a module."""
    tables = {"slice": torch.ops.aten.slice.Tensor, "globals": {"__builtins__": vars(builtins)}}
    check(lambda x: tables["slice"](wide(x), 1, len(tables["globals"])))
    assert asked.captures == 2


def test_the_plan_says_which_line_pinned_a_size(wide, asked, inference):
    def by_rows(x):
        return torch.stack([wide(x[at]) for at in range(x.shape[0])])

    fitted = check(by_rows, [(2, 700), (3, 600), (3, 650), (3, 555)], lambda s: (torch.randn(*s, 8),))
    report = repr(fitted.plan(torch.randn(3, 601, 8)))
    assert f"x_dim0 is traced and planned apart: it is pinned in the top level ({__file__}:" in report
    assert f":{by_rows.__code__.co_firstlineno + 1})" in report and asked.captures == 2


def test_a_model_that_pins_its_size_is_seldom_traced_with_symbols(monkeypatch, inference):
    from snugfit_fx_tracing._capture import RecordedCall

    tries, original = [], RecordedCall.with_symbols
    monkeypatch.setattr(RecordedCall, "with_symbols", lambda *args: tries.append(1) or original(*args))
    check(lambda x: x * math.sqrt(len(x)), range(20, 80))
    assert 3 <= len(tries) <= 8


def test_sizes_in_results_and_side_effects_are_plain_numbers(wide, asked, inference):
    def call(x, notes, extra):
        notes["rows"] = len(x) + extra
        return wide(x), x.shape, len(x) / 2, slice(0, len(x)), len(x) > 600

    fitted = snugfit.fit(call, BUDGET)
    for rows in (1009, 900, 777):
        found = fitted(torch.randn(rows, 8), notes := {}, rows // 7)
        assert repr((found[1:], notes)) == repr((call(found[0], expected := {}, rows // 7)[1:], expected))
    assert len(asked.fits) == 2


def test_a_result_that_hides_a_size_is_not_reused(wide, inference):
    def call(x):
        rows = len(x)
        return wide(x), lambda: rows

    fitted = snugfit.fit(call, BUDGET)
    assert [repr(fitted(torch.randn(rows, 8))[1]()) for rows in ROWS[:4]] == list(map(repr, ROWS[:4]))


def test_a_mask_is_checked_at_each_size(wide):
    def call(x, mask):
        return wide(x) if mask.all() else wide(x) * mask[:, None]

    check(call, make=lambda n: (torch.randn(n, 8), torch.arange(n) < 1010))


def test_lengths_that_eager_refuses_are_not_served(wide, inference):
    def loss(x, labels):
        return F.cross_entropy(wide.up(x), labels)

    fitted = check(loss, ROWS[:3], lambda n: (torch.randn(n, 8), torch.randint(512, (n,))))
    with pytest.raises(ValueError, match="batch_size"), pytest.warns(UserWarning, match="unverified"):
        fitted(torch.randn(400, 8), torch.randint(512, (450,)))


@torch.library.custom_op("snugfit_tests::hungry_when_even", mutates_args=())
def hungry_when_even(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(1, 1 + 24 * (len(x) % 2 == 0))[:, :8].clone()


hungry_when_even.register_fake(torch.empty_like)


def test_a_workspace_that_is_larger_at_a_smaller_size(wide, plugin):
    class Rules:
        @hookimpl
        def snugfit_cost(self, call):
            if call.op is torch.ops.snugfit_tests.hungry_when_even.default:
                return Cost(
                    temporary_bytes=call.inputs[0].nbytes * (1 + 24 * (call.inputs[0].shape[0] % 2 == 0))
                )

        @hookimpl
        def snugfit_axis_rules(self, call):
            if call.op is torch.ops.snugfit_tests.hungry_when_even.default:
                return [Axis(call.inputs[0].shape[0], [Along(0)], Along(0))]

    plugin(Rules())
    check(lambda x: wide(hungry_when_even(x)), (1009, 901, 1400, 1300, 1111))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rows):
        ctx.rows = rows
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        assert type(ctx.rows) in (int, torch.SymInt)
        return gradient / ctx.rows, None


def hooked(y):
    rows = len(y)
    y.register_hook(lambda gradient: gradient / rows)
    return y


STEPS = {
    "a mean": (lambda y: y.square().mean(), True),
    "a custom Function that is given a size": (lambda y: Scaled.apply(y, len(y)).sum(), True),
    "an operator that runs under autograd": (lambda y: F.embedding_bag(y.argmax(1)[None], y).sum(), True),
    "a hook that holds a size": (lambda y: hooked(y).sum(), False),
}


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("name", STEPS)
def test_gradients_are_right_at_each_size(wide, asked, name):
    (ending, is_shared), weights = STEPS[name], list(wide.parameters())
    fitted = snugfit.fit(lambda x: ending(wide(x)), 2 * BUDGET)
    for rows in (1009, 900, 777, 1024):
        x = torch.randn(rows, 8)
        with snugfit.watch(2 * BUDGET):
            found = torch.autograd.grad(fitted(x), weights)
        assert_close(found, torch.autograd.grad(ending(wide(x)), weights), rtol=1e-4, atol=1e-4)
    assert len(asked.fits) == (2 if is_shared else 4)


def test_calls_of_two_sizes_may_wait_for_their_backward_passes_and_repeat_them(wide):
    fitted, weights = snugfit.fit(lambda x: (wide(x), x.sum() * wide.up.bias), 2 * BUDGET), wide.up.weight
    inputs = [torch.randn(rows, 8) for rows in (1009, 900, 777, 1024)]
    for x, y in zip(inputs, [fitted(x)[0] for x in inputs], strict=True):
        for _ in range(2):
            found = torch.autograd.grad(y.square().mean(), weights, retain_graph=True)
            assert_close(found, torch.autograd.grad(wide(x).square().mean(), weights))


def test_a_small_batch_does_not_pay_for_the_largest_ones_recomputation():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(12)))

    def work(function, rows):
        function(torch.randn(rows, 64)).backward()  # Any planning is done.
        model.zero_grad()
        with torch.profiler.profile(record_shapes=True) as profile:
            function(torch.randn(rows, 64)).backward()
        model.zero_grad()
        return (
            sum(e.input_shapes[0][0] for e in profile.events() if e.name in ("aten::tanh", "aten::tanh_"))
            / rows
        )

    def loss(x):
        return model(x).square().mean()

    fitted = snugfit.fit(loss, 3 * BUDGET)
    large = [work(fitted, rows) for rows in (6000, 5500)][-1]
    assert work(loss, 1000) == work(fitted, 1000) < 0.7 * large
    assert "for start" in fitted.plan(torch.randn(1000, 64)).code


def test_a_size_that_is_called_again_and_again_gets_a_plan_of_its_own(wide, inference, monkeypatch):
    fitted, x = check(wide, ROWS[:2]), torch.randn(800, 8)
    assert "range of sizes" in repr(fitted.plan(x))
    monkeypatch.setattr("snugfit._plan.range_choice._PLANNING_SECONDS_PER_NODE", 1e-5)
    for _ in range(100):
        fitted(x)
    assert "range of sizes" not in repr(fitted.plan(x))


@pytest.mark.slow
def test_what_is_kept_levels_off_over_two_thousand_lengths(wide, inference):
    def kept():
        gc.collect()
        return len(gc.get_objects()), sum(isinstance(each, Trace) for each in gc.get_objects())

    fitted, x, counts = snugfit.fit(wide, BUDGET), torch.randn(2100, 8), []
    for part in (torch.randperm(2000) + 100).split(500):
        for rows in part.tolist():
            fitted(x[:rows])
        counts.append(kept())
    assert counts[-1][0] - counts[1][0] < 5000 and counts[-1][1] - counts[0][1] <= 8
