"""The first rank's measured memory on a large mesh, under a fake process group."""

import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import snugfit
from mesh_runs import smallest_budget
from real_ranks import on_ranks
from snugfit_autoparallel._comm.operators import recording
from snugfit_fx_tracing import LazyInitContext


def fake_mesh(size):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    return init_device_mesh("cpu", (size,))


def deep_step():
    model, batch = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(24))), torch.ones(64, 512)
    options = {"optimizer": torch.optim.SGD(model.parameters()), "data_parallel": True}
    with snugfit.watch() as usage:
        model = snugfit.fit(model, device_budget="12MiB", mesh=fake_mesh(64), **options)
        model(batch).sum().backward()
    return usage.peak_bytes, model.plan(batch).code


def test_weights_are_gathered_early_and_again_rather_than_kept():
    """Gathered, they take 24 MiB."""
    ((peak, code),) = on_ranks(1, deep_step)
    events = "".join(each[0] for each in re.findall(r"(gather|linear)\.default\(", code))
    assert peak <= 12 << 20 and events.count("g") > 24
    assert "ggl" in events, "no weight is on its way while another is in use"


class Asks(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.device, next(self.parameters()).dtype))


def gathers_in_inference():
    model = snugfit.fit(Asks(64, 64, bias=False), mesh=fake_mesh(4), data_parallel=True)
    return model.plan(torch.ones(3, 64)).code.count("gather.default(")


def test_a_weight_is_not_gathered_for_its_device_or_dtype():
    assert on_ranks(1, gathers_in_inference) == [1]


class Triangle(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.both, self.gate = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(32, 32)

    def forward(self, z):
        for _ in range(2):
            left, right = self.both(x := self.norm(z)).sigmoid().chunk(2, -1)
            z = z + torch.einsum("bikc,bjkc->bijc", left, right) * self.gate(x).sigmoid()
        return z


def pair_peak():
    mesh, peaks = fake_mesh(4), []

    def run(budget):
        with snugfit.watch() as usage:
            rows = DTensor.from_local(torch.zeros(1, 64, 256, 32), mesh, [Shard(1)])
            snugfit.fit(Triangle(), device_budget=budget, mesh=mesh)(rows)
        peaks.append(usage.peak_bytes / rows.to_local().nbytes)

    run(smallest_budget(run))
    return peaks[-1]


def test_a_pair_tensor_stays_divided():
    """In shards: the input, the residual, two operands of the product, and one buffer."""
    assert on_ranks(1, pair_peak)[0] < 5.5


def fused_step():
    mesh, peaks = fake_mesh(2), []

    def run(budget):
        with snugfit.watch() as usage:
            with LazyInitContext():
                model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            model = snugfit.fit(model, device_budget=budget, optimizer=optimizer, mesh=mesh)
            for _ in range(2):
                model(torch.ones(4, 512)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        peaks.append(usage.peak_bytes)

    run(budget := smallest_budget(run))
    return peaks[-1], budget


def test_a_fused_optimizer_is_given_no_room_for_temporaries():
    """The state takes 16 MiB, and the plain optimizer's temporaries 1.5 more."""
    ((peak, budget),) = on_ranks(1, fused_step)
    assert peak <= budget < 17.5 * 2**20


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def decoder_peaks():
    def layer(width=16):
        return nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, width, 3, padding=1)

    def run(budget, **options):
        model = nn.Sequential(nn.Upsample(scale_factor=4), *layer(), Skip(*layer(), *layer()), *layer(1))
        with torch.no_grad(), snugfit.watch() as usage:
            snugfit.fit(model, device_budget=budget, device="cpu", **options)(torch.ones(1, 16, 128, 96))
        return usage.peak_bytes

    alone = run(smallest_budget(run))
    spread = partial(run, mesh=fake_mesh(4))
    return alone, spread(smallest_budget(spread))


def test_each_of_four_ranks_decodes_an_image_in_about_a_third_of_the_memory():
    ((alone, spread),) = on_ranks(1, decoder_peaks)
    assert spread < 0.35 * alone, (spread, alone)


def offload_alone():
    fake_mesh(4)
    with pytest.raises(snugfit.SnugfitError, match="the process group is a fake one"):
        snugfit.fit(nn.Linear(4, 4), device_budget="1GiB", device="cpu")(torch.ones(4))


def test_offloading_refuses_a_fake_group():
    on_ranks(1, offload_alone)


class Scores(nn.Linear):
    def forward(self, rows, labels, with_scores=False):
        loss = nn.functional.cross_entropy(scores := super().forward(rows), labels)
        return (loss, scores[None]) if with_scores else loss


def table_peak():
    model, batch = Scores(128, 16_000, bias=False), (torch.ones(40_000, 128), torch.ones(40_000).long())
    options = {"mesh": 4, "placements": {"weight": Shard(0), "rows": Shard(0)}}
    mesh, table_bytes = fake_mesh(4), model.weight.nbytes
    budget = smallest_budget(lambda x: snugfit.plan_sharding(model, batch, device_budget=x, **options))
    model = snugfit.shard(model, snugfit.plan_sharding(model, batch, device_budget=budget, **options), mesh)
    rows = DTensor.from_local(batch[0][:10_000], mesh, [Shard(0)])
    with snugfit.watch() as usage:
        model(rows, batch[1]).backward()
    return usage.peak_bytes / table_bytes


def test_the_gradient_of_a_gathered_table_is_written_over_it():
    assert on_ranks(1, table_peak)[0] < 2


def peak_in_scores():
    mesh, batch = fake_mesh(4), (torch.ones(1000, 8), torch.ones(1000).long())

    def run(budget):
        model = Scores(8, 1000)
        options = {"mesh": mesh, "optimizer": torch.optim.SGD(model.parameters())}
        with snugfit.watch() as usage:
            model = snugfit.fit(model, device_budget=budget, **options)
            for _ in range(2):
                loss, scores = model(*batch, with_scores=True)
                loss.backward()
        assert usage.peak_bytes <= budget
        return budget / scores.nbytes

    return run(smallest_budget(run))


def test_no_room_is_kept_for_a_gradient_of_scores_that_come_with_their_loss():
    """This step's scores, the previous one's, and this rank's quarter."""
    assert on_ranks(1, peak_in_scores)[0] < 2.6


def norm_collectives():
    model, mesh = nn.Sequential(nn.BatchNorm2d(4), nn.GroupNorm(2, 4)), fake_mesh(4)
    image = DTensor.from_local(torch.ones(1, 4, 512, 512), mesh, [Shard(2)])
    options = {"placements": {"input": [Shard(2)]}, "gather_outputs": False}
    plan = snugfit.plan_sharding(model, (torch.empty(image.shape, device="meta"),), mesh=4, **options)
    model = snugfit.shard(model, plan, mesh, gather_outputs=False)
    with recording() as executed:
        model(image).to_local().sum().backward()
    return [kind for kind, *_ in executed]


def test_a_split_norm_takes_one_collective_in_each_pass():
    assert on_ranks(1, norm_collectives) == [["all_gather"] * 2 + ["all_reduce"] * 2]


def plan_for_a_dtensor():
    rows = DTensor.from_local(torch.ones(3, 8), fake_mesh(4), [Shard(0)])
    with pytest.raises(TypeError, match=r"placements={'input': \[Shard\(dim=0\)\]}"):
        snugfit.plan_sharding(nn.Linear(8, 8), (rows,), mesh=4)


def test_planning_says_what_to_pass_in_place_of_a_dtensor():
    on_ranks(1, plan_for_a_dtensor)
