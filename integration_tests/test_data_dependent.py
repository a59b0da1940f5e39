"""Numbers that Python reads stay in the graph, and a wrong guess about them costs only time."""

import copy
import logging
import operator
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit
from data_dependent import BUDGET, Around, outcome
from model_suite import DECODER, tokens, transformer
from snugfit_fx_tracing._capture import RecordedCall


def logged(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "training"]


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
    model = Around((lambda y, x: y[x[:, 0] > 0]) if selects else lambda y, x: y)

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
@pytest.mark.parametrize(
    "function",
    [
        torch.linalg.cholesky,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (torch.linalg.inv, torch.linalg.solve)),
    ],
)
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
