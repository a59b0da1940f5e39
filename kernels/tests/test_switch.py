"""Twins run where the kernels are turned off, or cannot be built or launched."""

import functools
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from snugfit_kernels import attention_workspace, dense_copy
from snugfit_kernels._attention.gradients import pull_back
from snugfit_kernels._common import switch as _switch
from snugfit_kernels._gradients.scale import scale_
from snugfit_kernels._optimizers.steps import optimizer_step
from snugfit_kernels._optimizers.twins import Adam, Sgd

triton = pytest.importorskip("triton")
ours = torch.ops.snugfit
NO_COMPILER = "Failed to find C compiler."


@pytest.fixture(autouse=True)
def fresh_switch(monkeypatch):
    monkeypatch.setattr(_switch, "has_failed", False)
    monkeypatch.setattr(_switch, "_is_usable", functools.cache(_switch._is_usable.__wrapped__))


@pytest.fixture
def launches(monkeypatch):
    """Every launch fails, and is listed here."""

    def fail(kernel, *args, **kwargs):
        tried.append(kernel.__name__)
        raise RuntimeError(NO_COMPILER)

    tried = []
    monkeypatch.setattr(triton.JITFunction, "run", fail)
    return tried


def workspace():
    """Nothing for the kernel, and blocks of scores for its twin."""
    x = torch.empty(2, 3, 501, 32, device="meta")
    return attention_workspace(x, x, x, [], None, "cuda")


def test_the_switch_is_followed_both_ways(monkeypatch):
    found = []
    for value in ("0", "1", ""):
        monkeypatch.setenv("SNUGFIT_DISABLE_KERNELS", value)
        found.append(workspace())
    assert found[0] == found[2] == 0 and found[1] > 501 * 501 * 4


def test_a_missing_compiler_is_found_before_any_workspace_is_given(launches, monkeypatch):
    card = SimpleNamespace(
        device_count=lambda: 1,
        current_device=lambda: 0,
        memory_reserved=lambda card: 0,
        get_device_capability=lambda card: (9, 0),
        device=lambda card: torch.no_grad(),
    )
    monkeypatch.setattr(_switch, "torch", SimpleNamespace(cuda=card, version=torch.version))
    with pytest.warns(UserWarning, match=f"{NO_COMPILER}.*SNUGFIT_DISABLE_KERNELS") as caught:
        assert workspace() == workspace() > 501 * 501 * 4
    assert len(caught) == 1 and launches == ["probe_kernel"]


def attention(x):
    operands = x(2, 3, 19, 16), x(2, 3, 23, 16), x(2, 3, 23, 16), [x(19, 23)], None, 0.0, 0.25
    saved = ours.attention_with_statistics(*operands)
    return saved, pull_back(lambda op, *args: op(*args), x(2, 3, 19, 16), operands, saved, [True] * 4)


def cross_entropy(x):
    logits, labels = x(7, 13), torch.arange(7)
    rows = ours.cross_entropy_rows(logits, labels, 0.9, 0.01, False)
    return rows, ours.cross_entropy_gradient(logits, labels, *rows[1:], x(7), 0.9, 0.01)


def optimizers(x):
    master, gradient, *state = x(4, 37).abs()
    optimizer_step(Adam(2, 0.1, 0.9, 0.99, 1e-8, 0.1, True), master, gradient, *state, gradient_scale=0.5)
    optimizer_step(Sgd(False, 0.1, 0.9, 0, True, 0.1), master, gradient, state[0], gradient_scale=0.5)
    return master, state


def scaled(x):
    scale_(tensor := x(1 << 20), x(1)[0])
    return tensor


# The calls, and the number of kernels that they ask for.
CALLS = {
    "attention": (attention, 4),
    "cross-entropy": (cross_entropy, 2),
    "optimizers": (optimizers, 2),
    "scale": (scaled, 1),
    "mask": (lambda x: ours.keyed_mask(torch.arange(5)[:, None] << 20, torch.arange(7), 0.5), 1),
    "copy": (lambda x: dense_copy(x(19, 23).T), 1),
    "layer norm": (lambda x: ours.layer_norm(x(5, 19), x(19), x(19), 1e-5), 1),
    "linear": (lambda x: ours.linear(x(5, 19), x(7, 19), x(7)), 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_kernel_that_fails_gives_way_to_its_twin(name, launches, monkeypatch):
    call, count = CALLS[name]
    torch.manual_seed(0)
    expected = call(torch.randn)
    assert _switch.uses_triton("cuda")
    launches.clear()
    for module in [each for key, each in sys.modules.items() if key.startswith("snugfit_kernels.")]:
        if hasattr(module, "uses_triton") and module is not _switch:
            monkeypatch.setattr(module, "uses_triton", lambda device_type: True)
    monkeypatch.setattr("snugfit_kernels._linear.operator._is_hopper", lambda: True)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match=NO_COMPILER) as caught:
        assert_close(call(torch.randn), expected)
    assert len(caught) == 1 and len(launches) == count and not _switch.uses_triton("cuda")


def test_running_out_of_memory_is_no_failure_of_a_kernel():
    with pytest.raises(torch.OutOfMemoryError), _switch.UnlessItFails():
        raise torch.OutOfMemoryError
    assert not _switch.has_failed


@pytest.mark.gpu
def test_the_probe_runs_on_a_card_and_allocates_nothing():
    torch.ones(1, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    assert _switch.uses_triton("cuda")
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.gpu
def test_with_no_compiler_a_card_runs_the_twins(tmp_path):
    program = """
import torch
from snugfit_kernels import attention, attention_twin, attention_workspace
x = torch.randn(2, 3, 501, 32, device="cuda")
assert attention_workspace(x, x, x, [], None, "cuda") > 0
call = x, x, x, [], None, 0.0, 0.2
torch.testing.assert_close(attention(*call), attention_twin(*call))
"""
    env = os.environ | {"CC": str(tmp_path / "no-compiler"), "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("cannot be built or launched") == 1, done.stderr
