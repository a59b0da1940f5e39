"""Planning, which needs no process group, and the plan's file."""

import copy
import json
import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import snugfit
from full_disk import files_of_at_most
from snugfit import BudgetError, SnugfitError
from snugfit_autoparallel import Mesh, ShardingPlan

FIXTURE = Path(__file__).parent / "fixtures" / "plan-v1.json"


def mlp(width=512, hidden=4096):
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def rows(count, width=512):
    return torch.empty(count, width, device="meta")


def test_wide_layers_become_a_column_and_a_row_shard():
    plan = snugfit.plan_sharding(mlp(), rows(64), mesh=Mesh.preset((4,), "ethernet"))
    assert (plan.placements["0.weight"], plan.placements["2.weight"]) == ((Shard(0),), (Shard(1),))
    assert all(word in repr(plan) for word in ("compute", "communication", "total", "Peak"))
    assert "batch norm" not in repr(plan)


def test_batch_norms_communication_has_its_own_column():
    model = nn.Sequential(nn.Conv2d(1, 1, 9), nn.BatchNorm2d(1))
    images = torch.empty(64, 1, 512, 512, device="meta")
    assert "batch norm's" in repr(snugfit.plan_sharding(model, images, mesh=Mesh.preset((4,), "nvlink")))


def test_small_weights_stay_whole_as_each_collective_takes_time_to_start():
    model = nn.Sequential(nn.Conv2d(3, 3, 3), nn.ReLU(), nn.Conv2d(3, 3, 3))
    plan = snugfit.plan_sharding(model, torch.empty(64, 3, 128, 128, device="meta"), mesh=(2, 4))
    assert set(plan.placements.values()) == {(Replicate(), Replicate())}


def test_a_card_that_is_not_here_is_planned_for():
    """It computes so fast that slow links are not worth using."""
    plan = snugfit.plan_sharding(mlp(), rows(64), mesh=Mesh.preset((4,), "ethernet"), device="cuda")
    assert set(plan.placements.values()) == {(Replicate(),)} and "of cuda" in repr(plan)


@pytest.mark.parametrize("count", [8, 32768])
def test_no_usual_placement_is_faster(count):
    def seconds(*placements):
        pins = dict(zip(("0.weight", "0.bias", "2.weight", "2.bias"), placements, strict=False))
        return snugfit.plan_sharding(mlp(), rows(count), mesh=4, device="cuda", placements=pins).seconds

    peers = [Replicate()] * 4, [Shard(0)] * 4, [Shard(0), Shard(0), Shard(1), Replicate()]
    assert seconds() <= min(seconds(*each) for each in peers)


def test_a_refusal_names_a_minimum_that_works_and_pins_hold():
    options = {
        "mesh": (2, 2),
        "optimizer": torch.optim.AdamW,
        "placements": {"0.weight": [Replicate(), Shard(-1)]},
    }
    with pytest.raises(BudgetError, match="smallest device_budget") as refusal:
        snugfit.plan_sharding(mlp(), rows(6), device_budget="1MiB", **options)
    plan = snugfit.plan_sharding(mlp(), rows(6), device_budget=refusal.value.minimum_bytes, **options)
    assert plan.peak_bytes <= refusal.value.minimum_bytes
    assert plan.placements["0.weight"] == (Replicate(), Shard(1))
    assert all(each.is_shard() for each in plan.placements["2.weight"])


def test_planning_changes_nothing_and_reports_an_operator_with_no_rule():
    class Model(nn.BatchNorm1d):
        def forward(self, x):
            return torch.kron(x, nn.functional.dropout(super().forward(x)))

    model, x = Model(4), torch.randn(4, 4)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert "aten.kron.default has no axis rule" in repr(snugfit.plan_sharding(model, x, mesh=2))
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (before, state), atol=0, rtol=0)


def test_a_saved_plan_is_the_same_plan(tmp_path):
    plan = snugfit.plan_sharding(
        mlp(), rows(6), mesh=(2, 3), device_budget="1GiB", optimizer=torch.optim.Adam
    )
    plan.save(tmp_path / "plan.json")
    loaded = ShardingPlan.load(tmp_path / "plan.json", mlp())
    assert loaded == plan and repr(loaded) == repr(plan) and len(list(tmp_path.iterdir())) == 1


def test_a_plan_of_version_1_opens():
    plan = ShardingPlan.load(FIXTURE, mlp())
    assert plan.mesh.shape == (4,) and plan.placements["2.weight"] == (Shard(1),)
    with pytest.raises(SnugfitError, match=re.escape("'0.weight' is [8, 512] here, and [4096, 512]")):
        ShardingPlan.load(FIXTURE, mlp(hidden=8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:100], "not a sharding plan"),
        (lambda text: "[]", "not a sharding plan"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "has version 2"),
        (lambda text: json.dumps(json.loads(text) | {"version": "1"}), "version is '1', which is no number"),
        (lambda text: text.replace('"placement": "S1"', '"placement": "S2"'), "one of its 2 dimensions"),
        (lambda text: "[" * 2000 + "]" * 2000, "deeper than the limit of 32 levels"),
        (lambda text: '["\\"]]]",' + '{"a":' * 2000, "deeper than the limit of 32 levels"),
        (lambda text: text + " " * (32 << 20), "larger than the limit of 32.*MiB"),
        (lambda text: json.dumps(json.loads(text) | {"peak_bytes": math.inf}), "not a sharding plan"),
        (lambda text: json.dumps(json.loads(text) | {"mesh": {"shape": [2] * 10**5}}), "limit is 64"),
    ],
)
def test_a_damaged_file_is_refused(change, message, tmp_path):
    (path := tmp_path / "plan.json").write_text(change(FIXTURE.read_text("utf-8")), "utf-8")
    with pytest.raises(SnugfitError, match=message):
        ShardingPlan.load(path, mlp())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_on_windows_saved_opens(encoding, tmp_path):
    (path := tmp_path / "plan.json").write_text(FIXTURE.read_text("utf-8"), encoding, newline="\r\n")
    assert ShardingPlan.load(path, mlp()) == ShardingPlan.load(FIXTURE, mlp())


def test_brackets_in_a_string_are_no_nesting(tmp_path):
    report = '\\"' + "[{" * 100
    content = json.loads(FIXTURE.read_bytes()) | {"report": report}
    (path := tmp_path / "plan.json").write_text(json.dumps(content), "utf-8")
    assert repr(ShardingPlan.load(path, mlp())) == report


def test_a_failed_save_names_the_file_and_the_cause_and_keeps_the_old_one(tmp_path):
    plan, path = ShardingPlan.load(FIXTURE, mlp()), tmp_path / "plan.json"
    with pytest.raises(FileNotFoundError, match=r"absent.plan\.json"):
        plan.save(tmp_path / "absent" / "plan.json")
    path.write_text("old")
    with pytest.raises(OSError, match=r"File too large.*plan\.json"), files_of_at_most(100):
        plan.save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"placements": {"weight": Shard(0)}}, "no parameter"),
        ({"placements": {"0.weight": [Shard(0), Shard(1)]}}, "each of 1 mesh axes"),
        ({"placements": {"0.bias": Shard(1)}}, "one of its 1 dimensions"),
        ({"placements": {"0.bias": Partial()}}, "replicated, or sharded"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, "a class or a function"),
        ({"device_budget": "a lot"}, "device_budget"),
        ({"mesh": (2, 0)}, "mesh"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        snugfit.plan_sharding(mlp(), rows(2), **{"mesh": 2, **options})


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda y: y[y > 0], "traced whole"),
        (lambda y: (y.register_hook(torch.neg), y + 1)[1], "has a hook"),
    ],
)
def test_what_cannot_be_sharded_is_refused(after, message):
    model = nn.Linear(300, 300)
    model.register_forward_hook(lambda module, args, result: after(result))
    with pytest.raises(SnugfitError, match=message):
        snugfit.plan_sharding(model, torch.ones(300, 300), mesh=2)


def test_a_custom_function_is_replicated_and_named():
    model = nn.Linear(300, 300)
    model.register_forward_hook(lambda module, args, result: Doubled.apply(result))
    plan = snugfit.plan_sharding(model, torch.ones(300, 300), mesh=2)
    assert "Doubled has no axis rule, so it is replicated." in repr(plan)
