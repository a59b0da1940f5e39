import pytest
import torch

import snugfit
from snugfit_monitor import _nvml

pytestmark = pytest.mark.gpu
MIB = 2**20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cublas_workspace_is_apart_from_the_budget_in_forward_and_backward(dtype):
    layer = torch.nn.Linear(64, 64, device="cuda", dtype=dtype)
    x = torch.randn(64, 64, device="cuda", dtype=dtype)
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    runs = []
    for _ in range(2):
        layer.zero_grad()
        with snugfit.watch("2MiB", device="cuda") as usage:
            layer(x).sum().backward()
        runs.append(usage)
    assert runs[0].peak_bytes == runs[1].peak_bytes > 0
    assert runs[0].workspace_bytes >= 2 * MIB
    assert runs[1].workspace_bytes == 0


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cuda")])
def test_starting_a_watch_draws_no_random_numbers_in_any_mode(mode):
    state = torch.cuda.get_rng_state()
    with mode(), snugfit.watch(device="cuda") as usage:
        pass
    assert usage.peak_bytes == 0
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_reserved_and_nvml_figures_cover_the_allocation():
    with snugfit.watch(device="cuda") as usage:
        kept = torch.ones(256 * MIB, dtype=torch.uint8, device="cuda")
    assert usage.reserved_bytes >= usage.peak_bytes >= kept.nbytes
    if usage.nvml_bytes is None:  # Only a container excuses it: the card itself must have been found.
        assert "does not list this process" in str(usage)
    else:
        assert usage.nvml_bytes >= usage.reserved_bytes


def test_nvml_knows_the_card_by_cudas_uuid():
    assert _nvml._handles(str(torch.cuda.get_device_properties(0).uuid))


def test_cpu_and_cuda_watches_see_only_their_own_device():
    with snugfit.watch(device="cuda") as on_gpu, snugfit.watch(device="cpu") as on_cpu:
        torch.empty(1024, device="cuda")
        torch.empty(100)
    assert (on_gpu.peak_bytes, on_cpu.peak_bytes) == (4096, 400)
