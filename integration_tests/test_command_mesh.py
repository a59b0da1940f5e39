"""`snugfit limit --mesh` and `snugfit trial`."""

import json
import os
import shlex
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

import snugfit
from mesh_runs import language_model
from real_ranks import on_ranks
from snugfit_cli._app import app

FACTORY = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 64), nn.GELU(), nn.Linear(64, 1))
"""


def run(line, exit_code=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout) if "--json" in line and result.stdout else result.output


def step_at(folder, line, length):
    exec((folder / "net.py").read_text(), scope := {"snugfit": snugfit})
    with snugfit.watch(device="cpu") as usage:
        scope["model"] = scope["build"]()
        scope["optimizer"] = optimizer = torch.optim.AdamW(scope["model"].parameters())
        exec(line.removesuffix(")") + ", device='cpu')", scope)
        for _ in range(2):
            scope["model"](torch.ones(1, length, 16)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return usage.peak_bytes


@pytest.mark.slow
def test_the_printed_call_runs_the_longest_input_on_the_mesh(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    found = run(f"limit {tmp_path}/net.py:build -i 1xNx16 --train --device cpu --budget 2MiB --mesh 2 --json")
    assert found["fitted"]["length"] > 2**21 // (256 * 4), "one hidden layer would not fit whole"
    peaks = on_ranks(2, step_at, tmp_path, found["line"], found["fitted"]["length"])
    assert 0.7 * 2**21 < max(peaks) <= 2**21


def test_a_mesh_takes_the_longest_input_that_the_model_states(tmp_path):
    config = language_model(layers=1, max_position_embeddings=64, architectures=["LlamaForCausalLM"]).config
    config.save_pretrained(tmp_path)
    found = run(f"limit hf:{tmp_path} -s tokens=64 --budget 1GiB --mesh 2 --json")
    assert found["fitted"]["length"] == 64 and found["fitted"]["at_maximum"] and "mesh=2" in found["line"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("limit evoformer --mesh 2 --confirm --budget 1GiB", "neither --confirm"),
        ("limit evoformer --mesh 2x", "--mesh"),
        ("trial evoformer --device cpu", "torchrun --nproc-per-node"),
        ("trial evoformer --dtype fp16", "--dtype bf16"),
    ],
)
def test_a_mistake_is_named(line, cause):
    assert cause in " ".join(run(line, exit_code=2).split())


def trial(folder, options, spoils, device="cpu"):
    """Gradients that are not averaged are what a trial must notice."""
    from snugfit_autoparallel._runtime import whole_calls

    add, is_first = whole_calls.add_gradient, dist.get_rank() == 0
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    with (
        mock.patch.object(whole_calls, "add_gradient", lambda weight, x: add(weight, x * (1 + spoils))),
        mock.patch.object(dist, "destroy_process_group"),
    ):
        return run(
            f"trial hf:{folder} -s tokens=24 --device {device} --json {options}", 70 * spoils * is_first
        )


@pytest.mark.parametrize(
    ("options", "spoils"),
    [
        ("", False),
        pytest.param("--budget 8MiB", True, marks=pytest.mark.slow),
        pytest.param("--one-batch --dtype bf16 --budget 8MiB", False, marks=pytest.mark.slow),
    ],
)
def test_a_trial_compares_gradients_and_peaks_with_fsdp(tmp_path, options, spoils):
    language_model(width=32, architectures=["LlamaForCausalLM"]).config.save_pretrained(tmp_path)
    found, _ = on_ranks(2, trial, tmp_path, options, spoils)
    assert (found["gradient_error"] > 0.5) == spoils
    assert 0 < found["fitted"]["peak_bytes"] <= found["budget_bytes"]
    assert options or found["budget_bytes"] == found["fsdp"]["peak_bytes"]
