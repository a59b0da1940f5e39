"""What the command leaves out to answer quickly."""

import builtins
import sys

import pytest
import torch
from torch import nn

from snugfit_cli._workloads import imports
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
