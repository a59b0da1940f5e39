"""Routes and collectives on real ranks."""

import itertools
import math
import threading
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.multiprocessing.reductions import StorageWeakRef

from real_ranks import on_ranks
from snugfit import SnugfitError
from snugfit_autoparallel import _torch_private
from snugfit_autoparallel._comm.operators import communicate, recording
from snugfit_autoparallel._comm.rank import Rank
from snugfit_autoparallel._lower.routes import follow, redistribute, stacked
from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._spec import PARTIAL, REPLICATED, ShardingSpec, Split
from snugfit_autoparallel._strategies.consistency import ShapeConsistencyManager

parse = ShardingSpec.parse


def pairs(placements, axes):
    specs = [
        ShardingSpec(each)
        for each in itertools.product(placements, repeat=axes)
        if not {Split(1), Split(1, 2)} <= set(each)
    ]
    for source, target in itertools.product(specs, repeat=2):
        changes = zip(source.placements, target.placements, strict=True)
        if all(old is PARTIAL or new is not PARTIAL for old, new in changes):
            yield source, target


def piece(whole, spec, rank):
    """The terms of a partial sum are the value times 1, 2, ... n, so `whole` is scaled by their total."""
    held = spec.ranges(whole.shape, rank.mesh_shape, rank.coordinate)
    local = whole[tuple(slice(each.start, each.stop) for each in held)].clone()
    for placement, n, index in zip(spec.placements, rank.mesh_shape, rank.coordinate, strict=True):
        if placement is PARTIAL:
            local = local * (index + 1) / (n * (n + 1) // 2)
    return local


def check_pair(manager, rank, shape, source, target):
    whole, seed = (torch.randint(999, (2, *shape)) * 18).double()
    forward = manager.route(shape, 8, source, target)
    backward = manager.route(shape, 8, target, source.summed())
    x = piece(whole, source, rank).requires_grad_()
    with recording() as executed:
        y = redistribute(x, forward, backward, rank)
        (gradient,) = torch.autograd.grad(y, x, piece(seed, target, rank))
    assert torch.equal(y, piece(whole, target, rank)), forward
    assert torch.equal(gradient, piece(seed, source.summed(), rank)), backward
    assert gradient.untyped_storage().nbytes() == gradient.nbytes, backward
    if all(step.kind == "slice" for step in forward.steps):
        assert y.untyped_storage() is x.untyped_storage()
    else:
        assert y.is_contiguous() and y.untyped_storage().nbytes() == y.nbytes
        y.relu_()
    if not any(rank.coordinate):
        steps = forward.steps + backward.steps
        assert executed == [(step.kind, step.axis, step.nbytes) for step in steps if step.nbytes]


def check_dtypes(manager, rank):
    n, rest = rank.mesh_shape[0], ",R" * (len(rank.mesh_shape) - 1)
    for dtype in (torch.bool, torch.bfloat16, torch.float16, torch.int16, torch.int64, torch.complex64):
        whole = torch.randint(3, (5, 2)).to(dtype)
        for before, after in [("S0", "R"), ("S0", "S1"), ("P", "R"), ("P", "S1")]:
            source, target = parse(before + rest), parse(after + rest)
            route = manager.route(whole.shape, dtype.itemsize, source, target)
            total = (whole * n).to(dtype) if before == "P" else whole
            found = follow(piece(whole, source.summed(), rank), route, rank)
            assert found.dtype == dtype and torch.equal(found, piece(total, target, rank)), route
            assert dtype != torch.bool or not (found.view(torch.uint8) > 1).any()


def check_plain_collectives(rank):
    axes, world = range(len(rank.mesh_shape)), dist.get_world_size()
    mine = torch.tensor(float(dist.get_rank()), requires_grad=True)
    every = stacked(mine, axes, rank)
    assert every.tolist() == list(range(world))
    assert torch.autograd.grad(every, mine, torch.arange(world) + mine.detach())[0] == world * mine + sum(
        range(world)
    )
    assert stacked(mine.expand(2, 3), (), rank).shape == (1, 2, 3)
    assert stacked(mine.expand(2, 3), (0,), rank).shape == (rank.mesh_shape[0], 2, 3)
    for step in (1, -1):
        own = torch.tensor([rank.coordinate[0]])
        assert communicate("rotate", own, 0, rank, step) == (own - step) % rank.mesh_shape[0]


def check_mesh(mesh_shape, shapes):
    torch.manual_seed(0)
    device_mesh = init_device_mesh("cpu", mesh_shape)
    # With no latency, routes take the detours that save bytes.
    manager, rank = ShapeConsistencyManager(Mesh(mesh_shape, 0)), Rank.of(device_mesh)
    for shape, more in shapes:
        placements = [REPLICATED, PARTIAL, *map(Split, range(len(shape))), *more]
        for source, target in pairs(placements, len(mesh_shape)):
            check_pair(manager, rank, shape, source, target)
    check_dtypes(manager, rank)
    check_plain_collectives(rank)
    return Mesh.measure(device_mesh)


BLOCKS = [Split(1, 2)]
AWKWARD = [((), []), ((1,), []), ((6, 12), BLOCKS), ((4, 7, 1), BLOCKS), ((0, 5), [])]


@pytest.mark.parametrize(
    ("mesh_shape", "shapes"),
    [((2,), AWKWARD), ((3,), AWKWARD), ((2, 2), [((), []), ((1, 2), []), ((5, 7), BLOCKS)])],
    ids=["2", "3", "2x2"],
)
def test_every_pair_of_specs(mesh_shape, shapes):
    (measured,) = set(on_ranks(math.prod(mesh_shape), check_mesh, mesh_shape, shapes))
    assert measured.shape == mesh_shape and measured != Mesh(mesh_shape)


def go_wrong():
    with pytest.raises(ValueError, match="must ascend"):
        Rank.of(DeviceMesh("cpu", [1, 0]))


def test_a_shuffled_mesh_is_refused():
    on_ranks(2, go_wrong)


def test_routes_run_on_the_fake_process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    try:
        manager, rank = ShapeConsistencyManager(Mesh((2, 4))), Rank.of(init_device_mesh("cpu", (2, 4)))
        for source, target in pairs([REPLICATED, PARTIAL, Split(0), Split(1)], 2):
            x = torch.zeros(source.local_shape((5, 7), (2, 4)), requires_grad=True)
            y = redistribute(x, manager.route((5, 7), 4, source, target), None, rank)
            assert y.shape == target.local_shape((5, 7), (2, 4)) and not y.requires_grad
    finally:
        dist.destroy_process_group()
    with pytest.raises(SnugfitError, match="does not exist"):
        communicate("all_reduce", torch.ones(3), 0, rank)


def is_freed_at_once():
    def holding(tensor, *args):
        """As gloo's own thread does when it is descheduled."""
        result = torch.ops._c10d_functional.all_reduce(tensor, *args)
        held = [result.view(-1)]
        threading.Timer(0.05, held.clear).start()
        return result

    with patch.object(_torch_private, "FUNCTIONAL", SimpleNamespace(all_reduce=holding)):
        rank = Rank.of(init_device_mesh("cpu", (2,)))
        storage = StorageWeakRef(communicate("all_reduce", torch.ones(1000), 0, rank).untyped_storage())
    return storage.expired()


def test_the_backend_holds_no_buffer_once_a_collective_has_returned():
    assert on_ranks(2, is_freed_at_once) == [True, True]
