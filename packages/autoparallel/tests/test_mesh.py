"""Meshes, their cost model, and sharding specs."""

import itertools

import pytest
import torch

from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._spec import PARTIAL, REPLICATED, ShardingSpec, Split


@pytest.mark.parametrize(
    ("shape", "links"),
    [
        ((8,), "nvlink"),
        ((2, 4), "nvlink"),
        ((16,), "infiniband"),
        ((4, 2, 4), ("infiniband", "nvlink", "nvlink")),
    ],
)
def test_the_default_is_hosts_of_eight(shape, links):
    assert {Mesh(shape)} == {Mesh.preset(shape, links)}


def test_rates_are_stored_for_each_axis():
    mesh = Mesh([2, 3], 0, [1e9, 2e9])
    assert (mesh.shape, mesh.latency_seconds, mesh.bytes_per_second) == ((2, 3), (0, 0), (1e9, 2e9))
    assert mesh.size == 6


@pytest.mark.parametrize(
    ("kind", "seconds"),
    [("all_gather", 33), ("reduce_scatter", 33), ("all_reduce", 66), ("all_to_all", 10.5)],
)
def test_ring_costs(kind, seconds):
    mesh = Mesh((1, 4), latency_seconds=1, bytes_per_second=10)
    assert mesh.seconds(kind, 1, 400) == seconds
    assert mesh.seconds(kind, 0, 400) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Mesh(8), "tuple such as"),
        (lambda: Mesh(()), "positive integers"),
        (lambda: Mesh((2, 0)), "positive integers"),
        (lambda: Mesh((2.0,)), "positive integers"),
        (lambda: Mesh((2,), (1, 2)), "one for each axis"),
        (lambda: Mesh((2,), -1), "not negative"),
        (lambda: Mesh((2,), float("nan")), "finite"),
        (lambda: Mesh((2,), 0, 0), "positive"),
        (lambda: Mesh((2,), 0, "fast"), "is a number"),
        (lambda: Mesh.preset((2,), "wifi"), "Choose from nvlink"),
        (lambda: Mesh.measure((2,)), "DeviceMesh"),
        (lambda: Mesh((2,)).seconds("scatter", 0, 1), "Choose from all_gather"),
        (lambda: Mesh((2,)).seconds("all_reduce", 1, 1), "no axis 1"),
        (lambda: Split(-1), "dim from 0"),
        (lambda: Split(0, 0), "unit from 1"),
        (lambda: ShardingSpec(("R",)), "A placement is"),
        (lambda: ShardingSpec.parse("S0,Q"), "Cannot read 'Q'"),
        (lambda: ShardingSpec.parse("S0,S0x2"), "one unit"),
        (lambda: ShardingSpec.parse("S0x2").to_dtensor(), "cannot express"),
        (lambda: ShardingSpec.parse("S1").local_shape((4,), (2,)), "lacks"),
        (lambda: ShardingSpec.parse("S0").local_shape((4,), (2, 2)), "each axis"),
        (lambda: ShardingSpec.parse("S0").local_shape((4,), (2,), (2,)), "not a coordinate"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_specs_as_text():
    spec = ShardingSpec((Split(1, 64), PARTIAL, REPLICATED, Split(0)))
    assert str(spec) == "S1x64,P,R,S0"
    assert ShardingSpec.parse(str(spec)) == spec
    assert str(spec.summed()) == "S1x64,R,R,S0"
    assert str(ShardingSpec.replicated(2)) == "R,R"


def test_specs_as_dtensor_placements():
    from torch.distributed.tensor import Partial, Replicate, Shard

    spec = ShardingSpec.parse("S1,P,R")
    assert spec.to_dtensor() == (Shard(1), Partial(), Replicate())
    assert ShardingSpec.from_dtensor(spec.to_dtensor()) == spec
    with pytest.raises(ValueError, match="no equivalent"):
        ShardingSpec.from_dtensor([Partial("max")])


@pytest.mark.parametrize("unit", [1, 4])
def test_nested_splits_cut_like_chunk(unit):
    spec = ShardingSpec((Split(0, unit),) * 2)
    for steps, coordinate in itertools.product(range(14), itertools.product(range(3), range(2))):
        piece = torch.arange(steps * unit).view(steps, unit)
        for n, index in zip((3, 2), coordinate, strict=True):
            piece = [*piece.chunk(n), *[piece[:0]] * n][index]
        assert list(spec.ranges((steps * unit,), (3, 2), coordinate)[0]) == piece.flatten().tolist()
