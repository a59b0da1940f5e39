"""Pickles of what the public functions returned, written by the release that first had them."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import snugfit
from snugfit_elixir_chunk import TensorState

FIXTURE = Path(__file__).with_name("fixtures") / "pickles-v1.pickle"


@pytest.fixture(scope="module")
def stored():
    return pickle.loads(FIXTURE.read_bytes())


def test_they_open_in_a_process_that_has_imported_nothing():
    code = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb'))))"
    assert subprocess.check_output([sys.executable, "-c", code, FIXTURE], text=True).strip() == "12"


def test_reports_still_print_and_draw(stored):
    plan, estimate = stored["plan"], stored["estimate"]
    assert plan.peak_bytes <= 40_000 < plan.eager_peak_bytes == estimate.peak_bytes
    assert "<svg" in plan._repr_html_() and "<svg" in estimate._repr_html_() and "for start in" in plan.code
    assert "Offload plan" in repr(stored["offload plan"]) and stored["usage"].peak_bytes > 0
    assert stored["error"].minimum_bytes == 7 and stored["state"] is TensorState.HOLD


def test_a_result_still_lacks_what_was_not_asked_for(stored):
    assert stored["result"]["loss"] == 3
    with pytest.raises(snugfit.SnugfitError, match="was not computed"):
        stored["result"]["logits"]


def test_a_sharding_plan_can_be_saved_for_its_model(stored, tmp_path):
    stored["sharding plan"].save(tmp_path / "plan.json")
    model = torch.nn.Sequential(*stored["fitted"])
    loaded = type(stored["sharding plan"]).load(tmp_path / "plan.json", model)
    assert loaded.placements == stored["sharding plan"].placements


@torch.no_grad()
def test_a_fitted_model_keeps_its_budget(stored):
    fitted, x = stored["fitted"], torch.randn(301, 8)
    with snugfit.watch(40_000, device="cpu"):
        result = fitted(x)
    torch.testing.assert_close(result, torch.nn.Sequential(*fitted)(x))
