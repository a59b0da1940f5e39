"""What the command leaves out to answer quickly."""

import builtins
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.plugin import ModelSource
from snugfit_cli._commands import limit
from snugfit_cli._terminal.options import Request
from snugfit_cli._workloads import imports, workload
from snugfit_cli._workloads.layers import shorten


@pytest.mark.parametrize(
    ("importer", "statement", "use", "waits"),
    [
        ("diffusers.part", "import slow_module as slow", "slow.double(2)", True),
        ("transformers.part", "from slow_module import double", "double(2)", True),
        ("diffusers.part", "from slow_module import FOUR", "FOUR", False),
        ("users_own", "import slow_module as slow", "slow.double(2)", False),
    ],
)
def test_a_listed_import_of_a_library_waits_for_its_first_use(
    tmp_path, monkeypatch, request, importer, statement, use, waits
):
    (tmp_path / "slow_module.py").write_text("FOUR = 4\ndef double(x): return 2 * x")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(imports, "_STATEMENTS", {("slow_module", ()), ("slow_module", ("double",))})
    request.addfinalizer(lambda: sys.modules.pop("slow_module", None))
    names, plain = {"__name__": importer}, builtins.__import__
    with imports.deferring_imports():
        exec(statement, names)
    assert builtins.__import__ is plain and ("slow_module" not in sys.modules) == waits
    assert eval(use, names) == 4 and "slow_module" in sys.modules


def three_stages_of(part):
    with torch.device("meta"):
        stages = [nn.ModuleDict({"parts": nn.ModuleList(part() for _ in range(5))}) for _ in range(3)]
    return nn.ModuleList(stages)


def test_a_few_deep_stages_are_shortened_by_their_blocks_but_not_by_their_experts():
    def expert():
        return nn.Sequential(nn.Linear(2, 2))

    by_blocks = {f"{stage}.parts.{at}": count for stage in range(3) for at, count in enumerate([1, 4])}
    assert shorten(three_stages_of(lambda: nn.Sequential(expert()))) == by_blocks
    assert shorten(three_stages_of(expert)) == {"0": 1, "1": 2}


class Shrinking(nn.Conv2d):
    """As a UNet does, it runs other operators once a side has shrunk to 1."""

    def __init__(self, least_side):
        super().__init__(3, 3, 64, stride=64)
        self.least_side = least_side

    def forward(self, x):
        x = super().forward(x)
        return x.relu() if x.shape[-1] >= self.least_side else x


@pytest.mark.parametrize(("least_side", "is_compared"), [(2, True), (3, False)])
def test_a_pipelines_limit_is_never_that_of_its_denoiser_alone(monkeypatch, least_side, is_compared):
    def make_inputs(sizes):
        return (torch.zeros(1, 3, sizes["side"], sizes["side"]),), {}

    vae = ModelSource(build=lambda: nn.Conv2d(3, 3, 1), sizes={"side": 64}, make_inputs=make_inputs)
    source = replace(
        vae, build=lambda: Shrinking(least_side), size_step=64, others={"vae": vae}, code=lambda _: []
    )
    monkeypatch.setattr(limit, "source_of", lambda _: source)
    with nullcontext() if is_compared else pytest.raises(SnugfitError, match="cannot be compared"):
        assert limit.limit(Request("pipeline", {}), None, "8GiB", None, (), False).data["ways"]


def test_a_pipeline_takes_no_outputs(monkeypatch):
    vae = ModelSource(build=nn.Identity, sizes={}, make_inputs=lambda _: ((), {}))
    monkeypatch.setattr(workload, "find_source", lambda *_: replace(vae, others={"vae": vae}))
    with pytest.raises(SnugfitError, match="--outputs cannot choose"):
        workload.source_of(Request("pipeline", {}, outputs=("loss",)))
