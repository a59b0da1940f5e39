import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import snugfit
from snugfit_example.nn import Prototypes

ROWS, CENTRES, FEATURES = 1022, 2042, 6


class Calls(TorchDispatchMode):
    """Counts the differences that the operator really takes."""

    differences = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() == "snugfit_example::manhattan" and type(args[0]) is torch.Tensor:
            self.differences += len(args[0]) * args[1].numel()
        return op(*args, **(kwargs or {}))


def on_a_rank(rank, store, dense, points, plans):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=2), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    expected = dense(points)
    expected.square().sum().backward()
    for plan in plans:
        model = copy.deepcopy(dense)
        model.zero_grad()
        sharded = snugfit.shard(model, plan, mesh)
        sharded(points).square().sum().backward()
        for ours, theirs in zip(sharded.parameters(), dense.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
        with Calls() as calls:
            result = sharded(points)
        torch.testing.assert_close(result, expected)
        assert calls.differences == ROWS * CENTRES * FEATURES // 2, calls.differences
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_each_of_two_ranks_does_half_of_the_work(tmp_path):
    model, points = Prototypes(CENTRES, FEATURES).double(), torch.randn(ROWS, FEATURES, dtype=torch.float64)
    plans = [
        snugfit.plan_sharding(model, (points,), mesh=(2,), placements={"centres": [place]})
        for place in (Replicate(), Shard(0))
    ]
    arguments = tmp_path / "store", model, points, plans
    torch.multiprocessing.start_processes(on_a_rank, arguments, nprocs=2, start_method="fork")
