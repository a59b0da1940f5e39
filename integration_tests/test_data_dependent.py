"""Lengths and numbers that depend on data stay in the graph, and a wrong guess about them costs only time."""

import copy
import logging
import operator
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import snugfit
from model_suite import DECODER, tokens, transformer
from snugfit_fx_tracing._capture import RecordedCall

BUDGET = 5 << 20


@pytest.fixture
def in_parts(monkeypatch):
    """It has an entry for each call that ran in parts."""
    calls, original = [], RecordedCall.run_in_parts
    monkeypatch.setattr(RecordedCall, "run_in_parts", lambda *args: calls.append(1) or original(*args))
    return calls


class Around(nn.Module):
    """Needs 16 MiB for 4,001 rows."""

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.after = (
            nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 32)) for _ in "12"
        )
        self.middle = middle

    def forward(self, x):
        return self.after(self.middle(self.before(x), x))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in "123"
        )

    def forward(self, y, x):
        choice, result = (x[:, :3] + y[:, :3].round()).argmax(-1), torch.zeros_like(y)
        for at, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == at)
            if len(rows):
                result.index_add_(0, rows, expert(y[rows]))
        return result


def assigned(y, x):
    kept, y = x[:, 0] > 0, y.clone()
    y[kept] = y[kept].sin() * 2
    return y


def grouped(y, x):
    values, places, counts = torch.unique(x[:, 0].mul(9).round(), return_inverse=True, return_counts=True)
    return y.new_zeros(len(values), 32).index_add(0, places, y) / counts[:, None] + values[:, None]


SELECTIONS = {
    "a boolean index": lambda y, x: y[x[:, 0] > 0],
    "two by equal masks": lambda y, x: y[x[:, 0] > 0] * x[x[:, 0] > 0],
    "a mask of two dimensions": lambda y, x: y[:4000].view(8, 500, 32)[x[:4000, 0].view(8, 500) > 0.5],
    "nonzero": lambda y, x: y[(x[:, 0] > 0).nonzero()[:, 0]],
    "masked_select": lambda y, x: y.masked_select(x[:, :1] > 0).view(-1, 32),
    "a selection of a selection": lambda y, x: y[x[:, 0] > 0][x[x[:, 0] > 0][:, 1] > 0],
    "an assignment": assigned,
    "unique": grouped,
    "unique_consecutive": lambda y, x: y * x[:, 0].sign().unique_consecutive().mean(),
    "a count that Python divides by": lambda y, x: y / len(y[x[:, 0] > 0]),
    "experts in a loop": Experts,
}


def logged(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "training"]


def outcome(function, model, x, device):
    model.zero_grad()
    with snugfit.watch(device=device) as usage:
        result = function(x)
        if result.requires_grad:
            result.backward()
    return [result, *(each.grad for each in model.parameters())], usage.peak_bytes


@pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
@pytest.mark.parametrize(
    ("name", "trains"),
    [
        *((name, False) for name in SELECTIONS),
        *(
            pytest.param(name, True, marks=[pytest.mark.slow] * (at > 0))
            for at, name in enumerate(SELECTIONS)
        ),
    ],
)
def test_a_selection_stays_in_a_verified_plan(name, trains, device, in_parts):
    middle = SELECTIONS[name]
    model = Around(middle() if isinstance(middle, type) else middle).to(device)
    function = (lambda x: model(x).square().mean()) if trains else model
    budget = BUDGET * (1 + trains) if device == "cpu" else int(BUDGET * (4 if trains else 1.5))
    fitted = snugfit.fit(function, budget)
    with torch.set_grad_enabled(trains):
        plan = fitted.plan(torch.randn(4001, 32, device=device))
        assert plan.verified and "for start" in plan.code
        for shift in (0, 5, -1.5):  # Half of the rows, all of them, and a few.
            x = torch.randn(4001, 32, device=device) + shift
            if name == "unique_consecutive":
                x[::9] *= -1
            expected, _ = outcome(function, model, x, device)
            found, peak = outcome(fitted, model, x, device)
            assert_close(found, expected, atol=1e-4, rtol=1e-4)
            assert peak <= plan.peak_bytes <= budget
    assert not in_parts


def in_windows(y, x):
    """Python takes sizes from selections, as vision-language models do, but no data goes into them."""
    places = F.pad(torch.arange(4001, device=y.device).view(1, -1), (0, 95), value=-1).view(4, -1).T.flatten()
    ends = torch.tensor([0, 1000, 1000, 4001], device=y.device).unique_consecutive()
    return torch.cat([each - each.mean(0) for each in y[places[places >= 0]].split(ends.diff().tolist())])


def written_first(y, x):
    kept = torch.zeros(4001, dtype=torch.bool, device=y.device)
    kept[:] = x[:, 0] > 0
    return y[kept]


CONSTANT_SELECTIONS = {
    "windows": in_windows,
    "one row": lambda y, x: y * y[:3][torch.tensor([False, True, False], device=y.device)],
    "no row": lambda y, x: y + y[:2][torch.zeros(2, dtype=torch.bool, device=y.device)].sum(),
    "nonzero": lambda y, x: y[torch.arange(4001, device=y.device).remainder(3).nonzero()[:, 0]],
    "repeats": lambda y, x: y[:2].repeat_interleave(torch.tensor([1500, 2501], device=y.device), 0) * y,
    "a constant that data is written into": written_first,
}


@pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
@pytest.mark.parametrize("name", CONSTANT_SELECTIONS)
@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_selection_by_constants_is_verified_from_the_first_call(name, trains, device, in_parts):
    model = Around(CONSTANT_SELECTIONS[name]).to(device)
    function = (lambda x: model(x).square().mean()) if trains else model
    budget = BUDGET * (1 + trains) if device == "cpu" else int(BUDGET * (4 if trains else 1.5))
    fitted = snugfit.fit(function, budget)
    with torch.set_grad_enabled(trains):
        for x in torch.randn(2, 4001, 32, device=device):
            expected, _ = outcome(function, model, x, device)
            found, peak = outcome(fitted, model, x, device)
            assert_close(found, expected, atol=1e-4, rtol=1e-4)
            assert peak <= budget
    assert not in_parts


def checked_at_lengths(model, lengths):
    """Returns the fitted model and its last input."""
    fitted = snugfit.fit(model, BUDGET)
    for rows in lengths:
        x = torch.randn(rows, 32)
        with snugfit.watch(BUDGET):
            found = fitted(x)
        assert_close(found, model(x), atol=1e-4, rtol=1e-4)
    return fitted, x


@torch.no_grad()
def test_a_selection_by_position_has_one_plan_for_every_size(asked, in_parts):
    model = Around(lambda y, x: y[torch.arange(len(y)) % 3 > 0])
    checked_at_lengths(model, (4001, 3900, 3807, 3950, 3700))
    assert (asked.captures, in_parts) == (2, [])


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("trains", [False, True])
def test_a_selection_of_one_row_or_none_starts_again_with_the_same_random_numbers(trains, in_parts):
    model = Around(lambda y, x: F.dropout(y, 0.5)[x[:, 0] > 0] * x.new_ones(1, 32).add_(y[:1]))
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(lambda module, _: module.calls.add_(1) is None or None)
    fitted = snugfit.fit(model, 4 * BUDGET if trains else BUDGET)
    for count in (2000, 1, 3000, 0, 2):
        x, found = torch.randn(4001, 32), []
        x[:, 0] = torch.arange(4001).lt(count).float() - 0.5
        for each in (model, fitted):
            torch.manual_seed(count)
            with torch.set_grad_enabled(trains):
                found.append((each(x), torch.rand(2)))
        assert_close(*found, atol=1e-4, rtol=1e-4)
    assert len(in_parts) == 2 and model.calls == 10


@torch.no_grad()
def test_the_length_and_the_count_may_both_change(in_parts, plugin):
    model = Around(SELECTIONS["a boolean index"])
    fitted, x = checked_at_lengths(model, (4001, 3500, 3777, 4100, 2999))
    assert "x_dim0 = " in repr(fitted.plan(x)) and not in_parts


@pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
def test_numbers_that_are_only_logged_end_no_graph(in_parts, capsys, caplog):
    model, log = Around(lambda y, x: y), logging.getLogger("training")

    def step(x):
        y = model(x)
        loss, right = y.square().mean(), (y.argmax(1) == x.argmax(1)).sum().item()
        print("loss", loss.item(), f"{loss.item():.6f}")
        log.warning("%d right, loss %.3f", right, loss.item())
        log.debug(f"{loss.item()}")
        log.warning(f"{right:>6,} right of {len(x)}, loss {loss:.2e} or {100 * loss.item():.1f}%")
        return loss, {"accuracy": right / len(x), "percent": round(100 * loss.item(), 1)}

    fitted = snugfit.fit(step, 2 * BUDGET)
    for scale in (1, 2, 3):
        x = torch.randn(4001, 32) * scale
        expected = step(x)
        with snugfit.watch(2 * BUDGET):
            found = fitted(x)
            found[0].backward()
        assert_close(found, expected, atol=1e-3, rtol=1e-3)
        assert {type(each) for each in found[1].values()} == {float}
        lines = capsys.readouterr().out.splitlines()
        assert_close(*([*map(float, line.split()[1:])] for line in lines), atol=1e-5, rtol=0)
        assert logged(caplog)[-2:] == logged(caplog)[-4:-2] and len(logged(caplog)) == 4 * scale
    assert not in_parts and fitted.plan(x).verified


def shout(text):
    print(text)
    return len(text)


TEXTS = {
    "given to other code": lambda n: shout(f"{n:.0f}"),
    "kept": lambda n: print(text := f"{n:.0f}") or len(text),
    "measured in a message": lambda n: print(f"{len(f'{n:.0f}')}") or 1,
    "a message's width": lambda n: print(f"{1:>{n // 100:.0f}}") or 1,
    "given to another print": lambda n, print=len: print(f"{n:.0f}"),
    "written first": lambda n: sys.stdout.write("begun\n"),
    "written": lambda n: sys.stdout.write(f"{n:.0f}\n"),
}


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("name", TEXTS)
@torch.no_grad()
def test_a_text_that_python_can_read_has_the_real_number(name, capsys):
    model = Around(lambda y, x: y * TEXTS[name]((y.abs().mean() * x.abs().mean() * 300).item()))
    fitted = snugfit.fit(model, BUDGET)
    for scale in (1, 2, 50):
        x = torch.randn(4001, 32) * scale
        expected, printed = model(x), capsys.readouterr().out
        assert_close(fitted(x), expected, atol=1e-4, rtol=1e-4)
        assert capsys.readouterr().out == printed


BRANCHES = {
    "a truth": lambda y, x: y.sin() if (y * x).sum() + 1e4 * x.mean() > 0 else y.cos()[::2],
    "a float": lambda y, x: y.sin() if ((y * x).mean() + x.mean()).item() > 0 else y.cos()[::2],
    "an integer": lambda y, x: y[: 1000 * int((y.mean() + x.mean()).sign() + 2)],
    "a list": lambda y, x: y * sum((y.mean(0) + x.mean(0)).sign().long().tolist()),
    "repeats": lambda y, x: y[:50].repeat_interleave((y[:50, 0] + x[:50, 0]).sign().long() + 2, 0),
}


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("name", BRANCHES)
@pytest.mark.parametrize("budget", [BUDGET, 5 * BUDGET], ids=["planned", "as it stands"])
@torch.no_grad()
def test_a_call_is_replayed_while_its_answers_stay_the_same(name, budget, in_parts, capsys):
    model = Around(lambda y, x: print("once") or BRANCHES[name](y, x))
    fitted, counts = snugfit.fit(model, budget), []
    for shift in (9, 9, 9, -9, 9, 9):
        x = torch.randn(4001, 32) + shift
        with snugfit.watch(budget):
            found = fitted(x)
        assert capsys.readouterr().out == "once\n"
        assert_close(
            found, model(x), **{"atol": 1e-4, "rtol": 1e-4} if budget == BUDGET else {"atol": 0, "rtol": 0}
        )
        counts.append(len(in_parts))
        capsys.readouterr()
    assert counts == [1, 1, 1, 2, 2, 2]


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@torch.no_grad()
def test_a_loop_on_a_value_is_not_run_on_a_made_up_one(caplog):
    def middle(y, x):
        while y.abs().max().item() > 0.25:
            logging.getLogger("training").warning("again")
            y = y / 2
        return y

    model, x = Around(middle), torch.randn(4001, 32)
    expected, count = model(x), len(logged(caplog))
    fitted = snugfit.fit(model, BUDGET)
    assert_close([fitted(x), fitted(x), fitted(x)], [expected] * 3, atol=1e-4, rtol=1e-4)
    assert len(logged(caplog)) == 4 * count > 0


def test_transformers_experts_in_a_python_loop_are_replayed(in_parts):
    torch.manual_seed(0)
    config = DECODER | {"num_hidden_layers": 1}
    model = transformer("MixtralForCausalLM", "sdpa", **config, num_local_experts=4)
    model.set_experts_implementation("eager")
    fitted = snugfit.fit(model, "12MiB", outputs=("loss",))
    with pytest.warns(UserWarning, match="unverified"):
        fitted(input_ids=(ids := tokens(1, 701)), labels=ids, use_cache=False)
    for _ in range(3):
        ids, found = tokens(1, 701), []
        for each, budget in ((model, None), (fitted, "12MiB")):
            model.zero_grad()
            with snugfit.watch(budget):
                loss = each(input_ids=ids, labels=ids, use_cache=False).loss
                loss.backward()
            found.append([loss, *(weight.grad for weight in model.parameters())])
        assert_close(*found, atol=1e-5, rtol=1e-3)
    assert len(in_parts) == 1


@pytest.fixture
def traces(monkeypatch):
    """It has an entry for each trace."""
    made, original = [], RecordedCall.__init__
    monkeypatch.setattr(RecordedCall, "__init__", lambda *a, **k: made.append(1) or original(*a, **k))
    return made


@pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
@pytest.mark.parametrize("selects", [False, True])
@pytest.mark.parametrize("budget", [BUDGET, 9 * BUDGET], ids=["planned", "as it is"])
@torch.no_grad()
def test_a_cheap_count_that_changes_at_each_call_is_not_traced_for_each(selects, budget, traces):
    model = Around(SELECTIONS["a boolean index"] if selects else lambda y, x: y)

    def step(x, mask):
        result, count = model(x), mask.sum().item()
        return result, {"tokens": count, "share": count / len(mask)} if count > 10 else None

    fitted, counts = snugfit.fit(step, budget), []
    for count in (3000, 2999, 77, 4001, 1234, 11):
        arguments = torch.randn(4001, 32), torch.arange(4001) < count
        with snugfit.watch(budget):
            found = fitted(*arguments)
        assert_close(found, step(*arguments), atol=1e-4, rtol=1e-4)
        counts.append(len(traces))
    assert counts[1] == counts[-1]
    with warnings.catch_warnings(action="ignore"):
        assert fitted(arguments[0], torch.arange(4001) < 10)[1] is None


@pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
@torch.no_grad()
def test_a_cheap_number_that_sets_a_size_stays_a_guard(in_parts, traces):
    model = Around(lambda y, x: y)
    fitted, counts = snugfit.fit(lambda x, rows: model(x[: rows.item()]), BUDGET), []
    for rows in (3000, 3500, 3000, 3500, 3000):
        x = torch.randn(4001, 32)
        with snugfit.watch(BUDGET):
            found = fitted(x, torch.tensor(rows))
        assert_close(found, model(x[:rows]), atol=1e-4, rtol=1e-4)
        counts.append(len(traces))
    assert counts[1] == counts[-1] and not in_parts


@pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
@torch.no_grad()
def test_a_count_in_the_message_of_a_check_is_no_gap():
    def middle(y, x):
        count = torch.arange(len(x)).lt(7).sum()
        messages.append(f"{count} of {count / 3:.2f}")
        return y

    messages, model, x = [], Around(middle), torch.randn(4001, 32)
    assert_close(snugfit.fit(model, BUDGET)(x), model(x), atol=1e-4, rtol=1e-4)
    assert messages == ["7 of 2.33"] * 2


def written_through(y, x):
    y = y.clone()
    y[(y * x).sum(1).argmax()] *= 50
    return y


def read_after_a_write(y, x):
    row = y[(y * x).sum(1).argmax()]
    return y.mul_(2) + row


INDEXED = {
    "a row": (lambda y, x: y + y[(y * x).sum(1).argmax()], True),
    "a column, from the end": (lambda y, x: y * y[:, -1 - (y * x).sum(0).argmax(), None], True),
    "by a number": (lambda y, x: y + y[(y * x).sum(1).argmax().item()], True),
    "at the one place": (lambda y, x: y * y[tuple((y * x == (y * x).max()).nonzero()[0])], True),
    "a write through it": (written_through, False),
    "a write beneath it": (read_after_a_write, False),
}


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize(("name", "trains"), [*((name, False) for name in INDEXED), ("a row", True)])
def test_an_index_that_changes_with_the_data_is_no_wrong_guess(name, trains, in_parts):
    middle, is_replayed = INDEXED[name]
    model = Around(middle).double()
    function = (lambda x: model(x).square().mean()) if trains else model
    fitted = snugfit.fit(function, 3 * BUDGET)
    with torch.set_grad_enabled(trains):
        for _ in range(4):
            x = torch.randn(4001, 32, dtype=torch.float64)
            assert_close(outcome(fitted, model, x, "cpu")[0], outcome(function, model, x, "cpu")[0])
    assert len(in_parts) <= 1 if is_replayed else len(in_parts) == 4


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@torch.no_grad()
def test_a_view_at_an_index_from_the_data_is_still_a_view_for_the_caller():
    model = Around(lambda y, x: y)
    fitted = snugfit.fit(lambda x: x[model(x).sum(1).argmax()], BUDGET)
    for x in torch.randn(3, 4001, 32):
        fitted(x).fill_(99)
        assert x.eq(99).sum() == 32


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("function", [torch.linalg.cholesky, torch.linalg.inv, torch.linalg.solve])
@pytest.mark.parametrize("trains", [False, True])
def test_an_error_that_the_model_catches_is_guessed_not_to_come(function, trains, in_parts):
    def middle(y, x):
        matrix = (y.T @ y / len(y) + torch.eye(32)) * x[0, 0]
        try:
            return y @ function(matrix, *[y[:32]] * (function is torch.linalg.solve))
        except torch.linalg.LinAlgError:
            return -y

    model, counts = Around(middle), []
    loss = (lambda x: model(x).square().mean()) if trains else model
    fitted = snugfit.fit(loss, 2 * BUDGET)
    for scale in (1, 2, 0, 3):
        x = torch.randn(4001, 32)
        x[0, 0] = scale
        with torch.set_grad_enabled(trains):
            assert_close(
                *(outcome(each, model, x, "cpu")[0] for each in (fitted, loss)), atol=1e-4, rtol=1e-4
            )
        counts.append(len(in_parts))
    assert counts == [0, 0, 1, 1]


class Cached(nn.Module):
    """Each call reads what the last one left, and puts new containers in its place."""

    def __init__(self):
        super().__init__()
        self.wide = Around(lambda y, x: y)
        self.frames, self.state, self.notes = [None, torch.zeros(32)], (torch.ones(32), 2), {"scale": 3}

    def forward(self, x):
        y = self.wide(x + self.frames[1]) * self.state[0] * self.state[1] * self.notes["scale"]
        self.frames, self.state, self.notes = [None, y.mean(0)], (y[0].cos(), 2), {"scale": 3}
        return y


@torch.no_grad()
def test_a_call_that_replaces_its_containers_with_like_ones_is_traced_once(traces):
    plain, model = Cached(), Cached()
    fitted = snugfit.fit(model, BUDGET)
    changes = {
        3: {"notes": {"scale": 5}},
        4: {"state": [torch.ones(32), 4]},
        5: {"frames": (1, torch.ones(32))},
    }
    for at, x in enumerate(torch.randn(7, 4001, 32)):
        for each in (plain, model):
            vars(each).update(copy.deepcopy(changes.get(at, {})))
        held = model.frames
        before = list(held)
        assert_close(fitted(x), plain(x), atol=1e-3, rtol=1e-3)
        assert model.frames is not held and all(map(operator.is_, held, before))
        assert len(traces) == 1 or at > 2
