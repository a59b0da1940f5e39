"""What a mesh does only on CUDA: NCCL, and state on the host."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import snugfit
from mesh_runs import state_of
from real_ranks import on_ranks
from snugfit.internal.ranks import finish, with_local
from snugfit.plugin import TensorMetadata
from snugfit_autoparallel._comm.operators import communicate
from snugfit_autoparallel._comm.rank import Rank
from snugfit_autoparallel._comm.weights import SharedWeight, Sharers
from snugfit_elixir_chunk import load_training_state, save_training_state

pytestmark = pytest.mark.gpu


def alone_over_nccl():
    """With one rank each collective gives its operand back, after the work that is queued before it."""
    dist.destroy_process_group()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    rank, device = Rank.of(mesh := init_device_mesh("cuda", (1,))), torch.device("cuda", 0)
    for dtype in (torch.float32, torch.bfloat16, torch.bool, torch.int16, torch.complex64):
        for kind in ("all_gather", "all_reduce", "reduce_scatter", "all_to_all", "rotate", "broadcast"):
            expected = torch.randint(2, (1, 1 << 20), device=device).to(dtype)
            torch.cuda._sleep(10**7)
            assert torch.equal(communicate(kind, expected.clone(), 0, rank, 1).flatten(), expected[0]), kind
    for shape, home in [((513, 64), device), ((513, 64), "cpu"), ((), device)]:
        shard, like = torch.randn(shape).to(home), TensorMetadata((), (), torch.bfloat16, device)
        sharers = Sharers(rank.groups[0], 0, (range(513 * bool(shape)),), 0.0)
        weight = SharedWeight(with_local(DTensor.from_local(shard, mesh), shard), sharers, like)
        for wait in (False, True):
            finish(whole := weight.gather(wait))
            finish(total := weight.reduce(whole * 2, wait))
            assert torch.equal(total, shard.to(device, torch.bfloat16) * 2)


def test_every_collective_runs_over_nccl():
    on_ranks(1, alone_over_nccl)


def beyond_the_card(data_parallel, folder):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(24)))
    dense, batch = copy.deepcopy(model), torch.randn(64, 1024)
    optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-3) for each in (dense, model)]
    torch.ones(8, 8, device="cuda", requires_grad=True).matrix_power(
        2
    ).sum().backward()  # cuBLAS's workspaces.
    budget, options = 128 << 20, {"mesh": 2, "data_parallel": data_parallel, "max_grad_norm": 1e9}
    with snugfit.watch(device="cuda") as usage:  # Each rank's state takes 192 MiB.
        model = snugfit.fit(model, device_budget=budget, optimizer=optimizers[1], **options)
        for step in range(3):
            for each, optimizer in zip((dense, model), optimizers, strict=True):
                each(batch).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            if step == 1:
                save_training_state(folder, model, optimizers[1])
                load_training_state(folder, model, optimizers[1])
    assert usage.peak_bytes <= budget
    assert {each.to_local().device.type for each in model.parameters()} == {"cuda", "cpu"}
    assert_close(state_of(model), dense.state_dict(), check_device=False, atol=2e-5, rtol=0)


@pytest.mark.parametrize("data_parallel", [True, False])
def test_state_that_does_not_fit_lives_on_the_host(data_parallel, tmp_path):
    on_ranks(2, beyond_the_card, data_parallel, tmp_path)
