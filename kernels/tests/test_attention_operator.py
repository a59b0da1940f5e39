"""attention as a torch operator: layout, compilers, modes and bad input."""

import doctest
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from snugfit_kernels import attention, attention_twin, attention_workspace


@pytest.mark.parametrize("shape", [(5, 8), (3, 5, 8), (2, 3, 5, 8), (2, 2, 3, 5, 8)])
def test_merging_the_heads_is_free(shape):
    x = torch.randn(shape)
    result = attention(x, x, x, [], None, 0.0, 1.0)
    assert (result.transpose(-2, -3) if len(shape) >= 4 else result).is_contiguous()


def test_passes_torchs_operator_checks(maker, device):
    m = maker(torch.float32, device)
    call = m.call((2, 3, 5, 8), 7, biases=[m(3, 5, 7)], keep=m.keep(7))
    for tensor in (*call[:3], *call[3]):
        tensor.requires_grad_()
    assert set(torch.library.opcheck(torch.ops.snugfit.attention.default, call).values()) == {"SUCCESS"}


def test_runs_inside_an_inductor_graph(maker, device):
    def block(function, x, pair, keep):
        query, key, value = x.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = function(query, key, value, [pair.permute(2, 0, 1)], keep, -math.inf, 0.3)
        return mixed.transpose(-2, -3).flatten(-2)

    compiled, m = torch.compile(block, fullgraph=True, dynamic=True), maker(torch.float32, device)
    for length in (7, 11):
        inputs = m(5, length, 48), m(length, length, 2), m.keep(length)
        torch.testing.assert_close(compiled(attention, *inputs), block(attention_twin, *inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_autocast_changes_nothing(maker, dtype, device):
    call = maker(dtype, device).call((2, 2, 5, 64))
    expected = attention(*call)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(attention(*call), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.ones(8)}, ValueError, "rank 2 to 6"),
        ({"query": torch.ones(1, 1, 1, 1, 1, 5, 8)}, ValueError, "rank 2 to 6"),
        ({"key": torch.ones(2, 7, 9)}, ValueError, r"key \(2, 7, 9\)"),
        ({"value": torch.ones(2, 6, 8)}, ValueError, r"value \(2, 6, 8\)"),
        ({"value": torch.ones(3, 7, 8)}, ValueError, "batch axes"),
        ({"biases": [torch.ones(7, 5)]}, ValueError, "broadcast to the scores"),
        ({"biases": [torch.ones(7)] * 3}, ValueError, "at most 2 biases"),
        ({"biases": [torch.ones(7, dtype=torch.bool)]}, TypeError, "floating biases"),
        ({"keep": torch.ones(7)}, TypeError, "boolean keep"),
        ({"key": torch.ones(2, 7, 8).double()}, TypeError, "one floating dtype"),
    ],
)
def test_bad_operands_are_named(change, error, message):
    good = {"query": torch.ones(2, 5, 8), "key": torch.ones(2, 7, 8), "value": torch.ones(2, 7, 8)}
    operands = good | {"biases": [], "keep": None} | change
    with pytest.raises(error, match=message):
        attention(**operands, fill=0.0, scale=1.0)
    with pytest.raises(error, match=message):
        attention_workspace(**operands, device_type="cuda")


def test_mixed_devices_are_refused():
    x = torch.ones(3, 4)
    with pytest.raises(ValueError, match="one device"):
        attention(x, x, x, [torch.ones(3, device="meta")], None, 0.0, 1.0)


def test_works_without_triton_or_snugfit():
    program = """
import sys
sys.modules["triton"] = sys.modules["snugfit"] = None
import torch
from snugfit_kernels import attention, attention_twin, attention_workspace
x = torch.randn(2, 3, 5, 8)
call = x, x, x, [torch.randn(5, 5)], None, 0.0, 0.5
torch.testing.assert_close(attention(*call), attention_twin(*call))
assert attention_workspace(*call[:5], "cuda") > 0  # blocks of scores, where the kernel needs nothing
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_readme_example_runs():
    failed, attempted = doctest.testfile(str(Path(__file__).parents[1] / "README.md"), module_relative=False)
    assert attempted and not failed
