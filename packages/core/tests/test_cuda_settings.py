"""A setting that a call changes holds in both of its passes, and nowhere else. It needs no card."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch

from snugfit._hardware.cuda_settings import CudaSettings

CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def searching(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)


def prepared(is_bounded=True):
    settings = CudaSettings()
    settings.prepare(CUDA, 0, is_bounded)
    return settings


@pytest.mark.parametrize("fails", [False, True])
def test_it_holds_again_until_the_backward_pass_ends(fails):
    x, seen = torch.ones(3, requires_grad=True), []

    def note(gradient):
        seen.append(torch.backends.cudnn.benchmark)
        if fails:
            raise ValueError("stop")

    x.register_hook(note)
    settings = prepared()
    assert not torch.backends.cudnn.benchmark
    settings.resume_in_backward([loss := x.sin().sum()])
    settings.restore()
    assert torch.backends.cudnn.benchmark
    with pytest.raises(ValueError, match="stop") if fails else nullcontext():
        loss.backward()
    assert seen == [False] and torch.backends.cudnn.benchmark


def test_it_holds_until_the_last_of_two_calls_ends():
    first, second = prepared(), prepared()
    first.restore()
    assert not torch.backends.cudnn.benchmark
    second.restore()
    assert torch.backends.cudnn.benchmark


def test_a_call_that_may_take_all_that_is_free_changes_nothing():
    assert not prepared(is_bounded=False) and torch.backends.cudnn.benchmark


FIRST_ATTENTION = """
import torch
from snugfit.internal.devices import Settings
x = torch.randn(1, 2, 256, 64, device="cuda", dtype=torch.bfloat16)
before = Settings.now()
torch.nn.functional.scaled_dot_product_attention(x, x, x)
assert Settings.now() == before
"""


@pytest.mark.gpu
def test_the_first_attention_of_a_process_outdates_no_trace():
    subprocess.run([sys.executable, "-c", FIRST_ATTENTION], check=True)
