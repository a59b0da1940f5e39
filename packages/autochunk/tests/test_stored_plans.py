"""A plan outlives its process, and nothing in the cache folder can make a call wrong or break its budget."""

import json
import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit
from snugfit import _store as store
from snugfit_autochunk._search.select import Selector

BUDGET = 1 << 20


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("SNUGFIT_DISABLE_CACHE")
    return tmp_path / "plans"


@pytest.fixture
def searches(monkeypatch):
    made, init = [], Selector.__init__
    monkeypatch.setattr(Selector, "__init__", lambda *args: made.append(None) or init(*args))
    return made


def stack(activation=nn.GELU, device="cpu"):
    layers = (each for _ in range(2) for each in (nn.Linear(16, 257), activation(), nn.Linear(257, 16)))
    return nn.Sequential(*layers).to(device)


def check(model, budget=BUDGET, rows=1009, trains=False):
    """Fits it anew, as a new process would. Returns the code."""
    weights = list(model.parameters())
    x = torch.randn(rows, 16, device=weights[0].device)

    def run(call):
        return torch.autograd.grad(call(x), weights) if trains else call(x)

    def loss(x):
        return model(x).square().mean()

    with torch.set_grad_enabled(trains), warnings.catch_warnings():
        warnings.filterwarnings("error", category=snugfit._errors.SnugfitWarning)
        expected, fitted = run(loss), snugfit.fit(loss, budget)
        plan = fitted.plan(x)
        with snugfit.watch(plan.peak_bytes if isinstance(budget, str) else budget, device=x.device):
            found = run(fitted)
    assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert "for start" in plan.code
    return plan.code


@pytest.mark.parametrize(("trains", "budget"), [(False, BUDGET), (False, "min"), (True, BUDGET)])
def test_another_model_of_the_same_shape_needs_no_search(trains, budget, device, searches):
    code = check(stack(device=device), budget, trains=trains)
    assert searches
    searches.clear()
    assert check(stack(device=device), budget, trains=trains) == code and not searches


def test_nested_loops_are_stored(searches):
    def distances(x):
        return (x[:, None] - x).abs().sum(-1).amax()

    x = torch.randn(61, 2003)
    code = snugfit.fit(distances, "min").plan(x).code
    searches.clear()
    assert "        for start" in code and snugfit.fit(distances, "min").plan(x).code == code
    assert_close(snugfit.fit(distances, "min")(x), distances(x))
    assert not searches


def test_a_stored_refusal_names_the_same_minimum(searches):
    errors = []
    for _ in range(2):
        searches.clear()
        with pytest.raises(snugfit.BudgetError) as refusal:
            check(stack(), 1000)
        errors.append(str(refusal.value))
    assert errors[0] == errors[1] and not searches
    check(stack(), refusal.value.minimum_bytes)


SCRIPT = """
import sys, torch, snugfit
from snugfit_autochunk._search.select import Selector
if sys.argv[1] == "stored":
    Selector.__init__ = None
model = torch.nn.TransformerEncoderLayer(16, 2, 257, dropout=0.0)
print(snugfit.fit(lambda x: model(x).sum(), "2MiB").plan(torch.randn(503, 3, 16)).code)
"""


def test_another_process_finds_it():
    def run(role, seed):
        env = {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.run([sys.executable, "-c", SCRIPT, role], env=env, stdout=-1, check=True).stdout

    assert b"for start" in (code := run("first", "1")) and run("stored", "2") == code


COMPILING = """
import sys, torch, snugfit
from snugfit_autochunk._compile import piece
from snugfit_autochunk._search.select import Selector
if sys.argv[1] == "stored":
    Selector.__init__ = torch._inductor.graph.GraphLowering.run = None
def model(x):
    return (x[:, None].exp() + x[:, None, :1] * x[:97]).tanh().sum(1)
fitted = snugfit.fit(model, "2MiB", compile=True)
for rows in (1009, 900, 1100):
    x = torch.randn(rows, 32, device=sys.argv[2])
    with snugfit.watch("2MiB", device=x.device):
        found = fitted(x)
    torch.testing.assert_close(found, model(x), atol=1e-3, rtol=1e-4)
dynamic = [each for each in piece._variants.values() if hasattr(each, "conditions")]
print(fitted.plan(x).code, [each.conditions.early for each in dynamic])
"""


@pytest.mark.slow
def test_another_process_compiles_nothing_and_keeps_inductors_conditions(device, tmp_path):
    def run(role):
        env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
        command = [sys.executable, "-c", COMPILING, role, str(device)]
        return subprocess.run(command, env=env, stdout=-1, check=True, text=True).stdout

    assert "compiled" in (code := run("first")) and run("stored") == code


def test_of_the_plans_that_were_compiled_only_the_best_is_loaded(searches, folder, monkeypatch):
    """A plan whose compiled code needs too much is made again, smaller."""
    peaks, model = [], stack()
    monkeypatch.setattr(
        "snugfit_autochunk._compile.compile_graph",
        lambda graph, facts, limit: peaks.append(facts.peak_bytes) or (graph, False),
    )

    def compiled():
        peaks.clear(), searches.clear()
        snugfit.fit(lambda x: model(x).sum(), BUDGET, compile=True).plan(torch.randn(1009, 16))
        return peaks.copy()

    tried = compiled()
    (entry,) = (each.stem for each in folder.iterdir() if "best" in store.read(each.stem))
    assert len(tried) == 3 and compiled() == [tried[store.read(entry)["best"]]] and not searches
    store.write(entry, {"best": 2})
    assert compiled() == tried[2:] and not searches
    store.write(entry, {"best": 7})
    compiled()
    assert compiled() == tried


@pytest.mark.parametrize("change", ["budget", "size", "operator", "setting", "torch"])
def test_what_the_search_reads_is_in_the_key(change, searches, folder, monkeypatch):
    check(stack())
    searches.clear()
    if change == "setting":
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    elif change == "torch":
        monkeypatch.setattr(torch, "__version__", f"{torch.__version__}.1")
    model = stack(nn.SiLU if change == "operator" else nn.GELU)
    check(model, BUDGET // (1 + (change == "budget")), 1009 + (change == "size"))
    assert searches and len(list(folder.iterdir())) == 2


def test_the_automatic_budget_finds_a_plan_though_a_little_less_is_free(searches, monkeypatch):
    for free in (1_250_000, 1_247_123):
        monkeypatch.setattr("snugfit._hardware.devices.free_host_bytes", lambda free=free: free)
        searches.clear()
        check(stack(), "auto")
    assert not searches


def signed(path, edit):
    """An edit that keeps the checksum right."""
    data = store.read(path.stem)
    edit(data)
    store.write(path.stem, data)


def larger_pieces(data):
    for *_, loop, _ in data["decisions"][2]:
        if loop:
            loop[1] *= 2


DAMAGE = {
    "empty": lambda path, other: path.write_bytes(b""),
    "half": lambda path, other: path.write_bytes(path.read_bytes()[:200]),
    "not text": lambda path, other: path.write_bytes(bytes(range(256))),
    "not an object": lambda path, other: path.write_text("[]"),
    "deep": lambda path, other: path.write_text("[" * 100_000),
    "one digit": lambda path, other: path.write_text(path.read_text().replace("[0,1,", "[1,0,", 1)),
    "a later format": lambda path, other: path.write_text(path.read_text().replace('n":1', 'n":2', 1)),
    "another's": lambda path, other: path.write_bytes(other.read_bytes()),
    "another peak": lambda path, other: signed(path, larger_pieces),
    "no decisions": lambda path, other: signed(path, lambda data: data.update(decisions=[1])),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_entry_is_ignored_and_replaced(damage, folder, searches):
    check(stack(), BUDGET // 2)
    (other,) = folder.iterdir()
    code = check(stack())
    (path,) = set(folder.iterdir()) - {other}
    whole = json.loads(path.read_bytes())
    DAMAGE[damage](path, other)
    searches.clear()
    assert check(stack()) == code and searches and json.loads(path.read_bytes()) == whole


def test_a_folder_that_cannot_be_made_costs_nothing(folder):
    folder.write_text("a file")
    assert check(stack()) == check(stack()) and folder.read_text() == "a file"


def test_a_read_only_folder_is_read(folder, searches, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    check(stack())
    for name in ("touch", "write_text", "unlink"):  # Root may write whatever the folder's mode is.
        monkeypatch.setattr(type(folder), name, refuse)
    searches.clear()
    check(stack())
    assert not searches
    check(stack(), BUDGET // 2)
    assert len(list(folder.iterdir())) == 1


def test_turned_off_it_neither_reads_nor_writes(folder, searches, monkeypatch):
    check(stack())
    monkeypatch.setenv("SNUGFIT_DISABLE_CACHE", "1")
    searches.clear()
    check(stack())
    assert searches
    check(stack(), BUDGET // 2)
    assert len(list(folder.iterdir())) == 1


def test_reading_it_between_the_parts_of_a_call_is_no_part_of_the_call(searches):
    model, x = stack(), torch.randn(1009, 16)

    def call(x):
        return model(x * model(x).abs().max().item())

    for _ in range(2):
        searches.clear()
        with torch.no_grad(), pytest.warns(UserWarning, match="unverified") as caught:
            assert_close(snugfit.fit(call, BUDGET)(x), call(x))
        assert len(caught) == 1
    assert not searches
