"""Every strategy of every node, in random whole plans, against the dense model on real ranks."""

import copy
import math
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import snugfit
from real_ranks import on_ranks
from sharding_models import assert_same, build
from snugfit_autoparallel import ShardingSpec
from snugfit_autoparallel._comm.operators import recording
from snugfit_autoparallel._lower.local import Fitting, LocalTrace, can_be_fitted
from snugfit_autoparallel._lower.program import RankProgram
from snugfit_autoparallel._strategies.strategies import Strategies

FAMILIES = ["resnet", "gpt2", "llama", "evoformer", "masked"]


def random_placements(model, shape, chance):
    return {
        name: [chance.choice([Replicate(), *map(Shard, range(each.ndim))]) for _ in shape]
        for name, each in model.named_parameters()
    }


def strategies_that_match(model, inputs, mesh, tolerance=1e-10, fits=False):
    """Each node's, all of which have run. With `fits` each rank's program is also fused and chunked."""
    dense, shape, chance = copy.deepcopy(model), tuple(mesh.shape), random.Random(0)
    placements = random_placements(model, shape, chance)
    plan = snugfit.plan_sharding(model, (), inputs, mesh=shape, placements=placements)
    sharded = snugfit.shard(model, plan, mesh)
    assert_same(sharded, dense, inputs, tolerance)
    runtime = sharded._fitted_runtime
    core = runtime._calls
    (prepared,) = core._prepared.values()
    (lowered,) = prepared.by_terms.values()
    assert list(core._lowering.plans.values()) == [runtime._plan], "the example was planned again"
    vectors = Strategies(prepared.flow, runtime._plan.mesh, runtime._specs).vectors
    shuffled = {node: chance.sample(vector, len(vector)) for node, vector in vectors.items()}
    for turn in range(max(map(len, vectors.values()))):
        chosen = {node: vector[turn % len(vector)] for node, vector in shuffled.items()}
        lowered.program = RankProgram(prepared.flow, chosen, core._lowering.manager, core._lowering.rank)
        lowered.fitted = None
        with recording() as executed:
            assert_same(sharded, dense, inputs, tolerance)
        local = LocalTrace(lowered.program)
        # After two like passes the ranks expect a third, and finish its collectives if another comes.
        assert fits or Counter(executed) == local.collectives()
        if fits and can_be_fitted(lowered.program):
            with pytest.raises(snugfit.BudgetError) as refusal:
                local.fit(1, Fitting(), core._lowering.team)
            local.fit(
                max(core._lowering.team.collect(refusal.value.minimum_bytes)) + 4096,
                Fitting(),
                core._lowering.team,
            )
            lowered.fitted = local
            assert_same(sharded, dense, inputs, tolerance)
    return list(vectors.values())


def try_every_strategy(shape, families, device="cpu"):
    mesh = init_device_mesh(device, shape)
    found = (strategies_that_match(*build(family, device=device), mesh) for family in families)
    return [sum(len(vector) - 1 for vector in vectors) for vectors in found]


def case(shape, families, *marks):
    return pytest.param(shape, families, marks=marks, id=f"{'x'.join(map(str, shape))}-{'-'.join(families)}")


@pytest.mark.parametrize(
    ("shape", "families"),
    [
        case((1,), FAMILIES[:1]),
        case((2,), FAMILIES[::2]),
        case((2,), FAMILIES[1::2], pytest.mark.slow),
        case((1,), FAMILIES[1:], pytest.mark.slow),
        *(case(shape, [x], pytest.mark.slow) for shape in [(3,), (4,), (2, 2)] for x in FAMILIES),
    ],
)
def test_every_strategy_matches_the_dense_model(shape, families):
    for counts in on_ranks(math.prod(shape), try_every_strategy, shape, families, seconds=1200):
        assert all((count > 30) == (shape != (1,)) for count in counts)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_that_share_a_card_match_it_too(family):
    assert all(map(all, on_ranks(2, try_every_strategy, (2,), [family], "cuda")))


def layers_on_images():
    yield nn.Conv2d(2, 3, 3, padding=1), (1, 2, 19, 5)
    yield nn.Conv2d(2, 4, (5, 2), (2, 1), (1, 0), groups=2, bias=False), (1, 2, 47, 5)
    yield nn.Conv1d(2, 3, 3, padding=2, dilation=2), (1, 2, 39)
    yield nn.Conv3d(1, 2, 3, 2, 1), (1, 1, 47, 4, 3)
    yield nn.ConvTranspose2d(2, 2, 3, 2, 1, 1), (1, 2, 31, 3)
    yield nn.Upsample(scale_factor=2), (1, 2, 11, 5)
    yield nn.MaxPool2d(3, 2, 1), (1, 2, 47, 6)
    yield nn.AvgPool2d(2), (1, 2, 47, 6)
    yield nn.GroupNorm(2, 4), (1, 4, 11, 5)
    yield nn.InstanceNorm2d(3, affine=True), (1, 3, 11, 5)
    yield nn.BatchNorm2d(3), (2, 3, 11, 5)
    yield nn.BatchNorm1d(3, affine=False), (2, 3, 11)


def split_images(shape, fits, device="cpu"):
    mesh = init_device_mesh(device, shape)
    torch.manual_seed(0)
    for layer, size in layers_on_images():
        for each in layer.parameters():
            nn.init.normal_(each)
        # A mean far from 0 would lose digits in a sum of squares, and a maximum below 0 shows padding.
        image = (torch.randn(size, dtype=torch.float64) - 1000).to(device).requires_grad_()
        vectors = strategies_that_match(layer.double().to(device), {"input": image}, mesh, 1e-8, fits)
        wanted = ShardingSpec.from_dtensor([Shard(2), *[Replicate()] * len(shape[1:])])
        splits = [any(x.inputs[0] == wanted for x in vector) for vector in vectors if vector[0].inputs]
        assert any(splits), layer


@pytest.mark.parametrize(
    ("shape", "fits"),
    [((3,), False), *(pytest.param(x, True, marks=pytest.mark.slow) for x in [(3,), (4,), (2, 2)])],
    ids=str,
)
def test_images_and_volumes_split_with_halos_and_whole_statistics(shape, fits):
    on_ranks(math.prod(shape), split_images, shape, fits, seconds=900)


class Attend(nn.Module):
    def forward(self, query, key, value, **options):
        return F.scaled_dot_product_attention(query, key, value, **options)


def split_keys(world, fits, device="cpu"):
    mesh = init_device_mesh(device, (world,))
    torch.manual_seed(0)
    keeps = torch.rand(1, 1, 11, 14) > 0.6
    keeps[..., 3, :], keeps[..., 4, 1:] = False, False
    bias = torch.randn(4, 11, 14).masked_fill(~keeps[0], -math.inf)
    for keys, heads, options in [
        (14, 4, {"scale": 0.9}),
        (11, 2, {"is_causal": True, "enable_gqa": True}),
        (14, 4, {"is_causal": True}),
        (14, 4, {"attn_mask": keeps.to(device)}),
        (14, 1, {"attn_mask": bias.to(device), "enable_gqa": True}),
    ]:
        sizes = {"query": (4, 11), "key": (heads, keys), "value": (heads, keys)}
        inputs = {name: torch.randn(1, *x, 16).to(device).requires_grad_() for name, x in sizes.items()}
        vectors = strategies_that_match(Attend(), inputs | options, mesh, 2e-5, fits)
        along_keys = ShardingSpec.from_dtensor([Shard(2)])
        assert any(each.inputs[:3] == (along_keys,) * 3 for vector in vectors for each in vector), options


@pytest.mark.parametrize(
    ("world", "fits"), [(3, False), *(pytest.param(x, True, marks=pytest.mark.slow) for x in (2, 3, 4))]
)
def test_attention_splits_along_its_keys(world, fits):
    on_ranks(world, split_keys, world, fits, seconds=600)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "mesh"), [(split_images, (2,)), (split_keys, 2)], ids=["images", "keys"]
)
def test_halos_and_rings_on_a_shared_card(function, mesh):
    on_ranks(2, function, mesh, False, "cuda")
