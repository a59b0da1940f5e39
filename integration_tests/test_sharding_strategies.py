"""Every strategy of every node, in random whole plans, against the dense model on real ranks."""

import copy
import math
import random
from collections import Counter

import pytest
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import snugfit
from real_ranks import on_ranks
from sharding_models import assert_same, build
from snugfit_autoparallel._comm.operators import recording
from snugfit_autoparallel._lower.local import LocalTrace
from snugfit_autoparallel._lower.program import RankProgram
from snugfit_autoparallel._strategies.strategies import Strategies

FAMILIES = ["resnet", "gpt2", "llama", "evoformer", "masked"]


def random_placements(model, shape, chance):
    return {
        name: [chance.choice([Replicate(), *map(Shard, range(each.ndim))]) for _ in shape]
        for name, each in model.named_parameters()
    }


def try_every_strategy(shape, families, device="cpu"):
    mesh, chance, counts = init_device_mesh(device, shape), random.Random(0), []
    for family in families:
        model, inputs = build(family, device=device)
        dense = copy.deepcopy(model)
        placements = random_placements(model, shape, chance)
        sharded = snugfit.shard(
            model, snugfit.plan_sharding(model, (), inputs, mesh=shape, placements=placements), mesh
        )
        assert_same(sharded, dense, inputs)
        runtime = sharded._fitted_runtime
        core = runtime._calls
        (prepared,) = core._prepared.values()
        assert list(core.plans.values()) == [runtime._plan], "the example was planned again"
        vectors = Strategies(prepared.flow, runtime._plan.mesh, runtime._specs).vectors
        shuffled = {node: chance.sample(vector, len(vector)) for node, vector in vectors.items()}
        for turn in range(max(map(len, vectors.values()))):
            chosen = {node: vector[turn % len(vector)] for node, vector in shuffled.items()}
            prepared.program = RankProgram(prepared.flow, chosen, core._manager, core._rank)
            with recording() as executed:
                assert_same(sharded, dense, inputs)
            assert Counter(executed) == LocalTrace(prepared.program).collectives()
        counts.append(sum(len(vector) - 1 for vector in vectors.values()))
    return counts


def case(shape, families, *marks):
    return pytest.param(shape, families, marks=marks, id=f"{'x'.join(map(str, shape))}-{'-'.join(families)}")


@pytest.mark.parametrize(
    ("shape", "families"),
    [
        case((1,), FAMILIES[:1]),
        case((2,), FAMILIES),
        case((1,), FAMILIES[1:], pytest.mark.slow),
        case((3,), FAMILIES, pytest.mark.slow),
        case((4,), FAMILIES, pytest.mark.slow),
        case((2, 2), FAMILIES, pytest.mark.slow),
    ],
)
def test_every_strategy_matches_the_dense_model(shape, families):
    for counts in on_ranks(math.prod(shape), try_every_strategy, shape, families, seconds=600):
        assert all((count > 30) == (shape != (1,)) for count in counts)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_that_share_a_card_match_it_too(family):
    assert all(map(all, on_ranks(2, try_every_strategy, (2,), [family], "cuda")))
