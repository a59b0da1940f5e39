from dataclasses import replace

import pytest
import torch

import snugfit
from snugfit.plugin import ModelSource, hookimpl
from snugfit_cli._analysis import confirm as _confirm
from snugfit_cli._analysis.measure import largest_error
from snugfit_cli._commands import run as _run

MIB = 2**20


@pytest.fixture
def own_model(plugin, nets):
    """Names a third party's source "own"."""

    def register(**changes):
        def make_inputs(sizes):
            return (torch.randn(1, sizes["rows"], 16),), {}

        source = replace(
            ModelSource(build=nets["Wide"], sizes={"rows": 50}, make_inputs=make_inputs), **changes
        )

        class Plugin:
            @hookimpl
            def snugfit_model_source(self, name):
                return source if name == "own" else None

        plugin(Plugin())

    return register


def test_a_training_step_is_measured_and_its_gradients_compared(as_json, device):
    data = as_json(f"run nets.py:scored -s dim1=8000 --train --outputs loss --budget 12MiB --device {device}")
    assert data["fitted"]["peak_bytes"] <= 12 * MIB < data["eager"]["peak_bytes"] / 2
    assert data["gradients"]["largest_error"] < 1e-4 * data["gradients"]["largest_value"]
    assert data["results"]["largest_error"] < 1e-4


def test_the_fitted_run_is_reported_when_eager_runs_out(command, monkeypatch):
    def measure(step, real=_run.measure):
        if step.function is step.workload.model:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return real(step)

    monkeypatch.setattr(_run, "measure", measure)
    result = command("run nets.py:wide --budget 1MiB --device cpu")
    assert result.exit_code == 0
    assert "Eager ran out of memory" in result.stdout
    assert "peak memory" in result.stdout


def test_eager_is_not_tried_where_the_host_would_end_the_process(as_json, monkeypatch):
    monkeypatch.setattr("snugfit._hardware.devices.free_host_bytes", lambda: 2 * MIB)
    data = as_json("run nets.py:wide --budget 1MiB --device cpu")
    assert (data["eager"], data["results"]) == (None, None)
    assert 0 < data["fitted"]["peak_bytes"] <= MIB


def test_only_run_loads_weights(as_json, own_model, nets):
    loads = []
    own_model(load=lambda: loads.append(1) or nets["Wide"]())
    as_json("estimate own --device cpu")
    assert not as_json("run own --random-weights --device cpu")["pretrained"]
    assert not loads
    assert as_json("run own --device cpu")["pretrained"]
    assert loads == [1]


def test_errors_are_told_apart_from_equal_infinities():
    one = {"a": torch.tensor([1.0, -torch.inf, torch.nan])}
    assert largest_error(one, one) == (0, 1)
    assert largest_error({"a": torch.tensor([1.5, -torch.inf, torch.nan])}, one) == (0.5, 1)
    assert str(largest_error({"a": torch.tensor([1.0, -torch.inf, 0])}, one)[0]) == "nan"


def test_the_limits_are_the_edges_by_measurement(as_json, nets):
    data = as_json("limit nets.py:Wide -i 1xNx16 --budget 256KiB --device cpu --confirm")
    model, eager, fitted = nets["Wide"](), data["eager"]["length"], data["fitted"]["length"]
    assert data["along"] == ["N"]
    assert fitted > 10 * eager
    assert all(run["holds"] and 200_000 < run["peak_bytes"] <= 2**18 for run in data["confirmed"].values())
    with torch.no_grad():
        x = torch.randn(1, eager + 2, 16)
        with pytest.raises(snugfit.BudgetError), snugfit.watch("256KiB", device="cpu"):
            model(x)
        with pytest.raises(snugfit.BudgetError):
            snugfit.fit(model, "256KiB").plan(torch.randn(1, int(fitted * 1.02), 16))


def test_a_models_own_maximum_caps_the_search(as_json, own_model):
    own_model(max_sizes={"rows": 100})
    capped = as_json("limit own --budget 256KiB --device cpu")
    assert (capped["fitted"]["length"], capped["fitted"]["at_maximum"]) == (100, True)
    assert "--ignore-max" in capped["notes"][0]
    assert as_json("limit own --budget 256KiB --device cpu --ignore-max")["fitted"]["length"] > 1000
    assert "more than the 100" in as_json("estimate own -i 1x101x16", 2)["error"]


@pytest.mark.gpu
def test_the_cap_stops_eager_and_not_the_fitted_model(as_json):
    runs = as_json("limit nets.py:Wide -i 1xNx16 --budget 256MiB --device cuda --confirm")["confirmed"]
    assert runs["fitted"]["holds"]
    assert runs["fitted"]["cap_bytes"] < 400 * MIB
    assert runs["eager_at_fitted_length"]["peak_bytes"] is None
    assert torch.cuda.get_per_process_memory_fraction() == 1


def test_the_cap_is_counted_from_what_is_reserved_and_is_lifted_after_a_failure(monkeypatch):
    fractions, card = [], torch.device("cuda", 0)
    for name, function in {
        "synchronize": lambda device: None,
        "empty_cache": lambda: None,
        "mem_get_info": lambda device: (500, 1000),
        "memory_reserved": lambda device: 200,
        "get_per_process_memory_fraction": lambda device: 0.9,
        "set_per_process_memory_fraction": lambda fraction, device: fractions.append(fraction),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    with pytest.raises(torch.OutOfMemoryError), _confirm._capped(card, 100):
        raise torch.OutOfMemoryError
    assert fractions == [0.3, 0.9]


@pytest.mark.parametrize(("name", "holds"), [("eager", True), ("fitted", False)])
def test_a_run_that_fragments_past_the_cap_is_measured_without_it(monkeypatch, nets, name, holds):
    def measured(self, cap):
        if cap is not None:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return _confirm.Confirmation(self.length, True, 90, 1.0)

    monkeypatch.setattr(_confirm._Trial, "_measured", measured)
    workload = type("Workload", (), {"model": nets["Wide"]()})
    result = _confirm._confirm(_confirm._Trial(workload, ["n"], 7, 100, name), 120)
    assert (result.holds, result.peak_bytes, result.cap_bytes) == (holds, 90, None)
    assert "under the cap" in result.note
