import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer

from snugfit import BudgetError, SnugfitError
from snugfit._registry import manager
from snugfit.plugin import ModelSource, hookimpl
from snugfit_cli._terminal.shapes import parse_input
from snugfit_cli._workloads.inputs import with_shapes
from snugfit_cli._workloads.workload import find_source


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("estimate", "Missing argument"),
        ("estimat evoformer", "No such command"),
        ("estimate evoformer --sise 3", "No such option"),
        ("estimate evoformr", "Did you mean evoformer?"),
        ("estimate openai-community/gpt2", "Did you mean hf:openai-community/gpt2?"),
        ("estimate torchvison:resnet50", "Did you mean torchvision:resnet50?"),
        ("estimate net.py:wide", "Did you mean nets.py?"),
        ("estimate nets.py", "nets.py:wide"),
        ("estimate nets.py:wid", "Try nets.py:wide"),
        ("estimate nets.py:number", "but must give a module"),
        ("estimate nets.py:Wide", "--input"),
        ("estimate nets.py::wid", "Try nets.py:wide"),
        ("estimate nets", "nets.py:FACTORY"),
        ("estimate ./nets:wide", "Did you mean ./nets.py:wide?"),
        ("estimate model.safetensors", "needs the model's code"),
        ("estimate work.ipynb:make", "A notebook"),
        ("estimate .", "no config.json"),
        ("estimate https://huggingface.co/a/b/tree/main", "Did you mean hf:a/b?"),
        ("estimate nets.py:with_optimizer", "gives an optimizer"),
        ("estimate nets.py:with_no_driver", "Leave out .cuda()"),
        ("estimate nets.py:table -i 2x8", "1x512:int64"),
        ("estimate nets.py:scored -i 1x9x16 -i 1x9 -i 1x9", "--input number 3 needs a name"),
        ("estimate nets.missing:wide", "No module named"),
        ("estimate torch.nn:Linear", "in_features"),
        ("estimate nets.py:Wide -i 1xNx16", "--size N=512"),
        ("estimate evoformer -s tokens=5", "sequences=32, residues=64"),
        ("estimate evoformer -s 4096", "tokens=4096"),
        ("estimate evoformer --dtype int8", "floating"),
        ("estimate evoformer --optimizer lion", "adamw"),
        ("estimate evoformer --lora -1", "Invalid value for '--lora'"),
        ("estimate evoformer --lora 8", "Name a factory"),
        ("estimate evoformer --quantise 3bit", "Choose from"),
        ("estimate evoformer --host-memory lots", "--host-memory"),
        ("estimate evoformer --host-memory 64", "64GiB"),
        ("limit evoformer --budget 1GiB --device-memory 8GiB", "not both"),
        ("limit evoformer --budget 1GiB --host-memory 8GiB", "whole card"),
        ("limit evoformer --confirm", "Give --budget"),
        ("estimate evoformer --device gpu", "Cannot read device"),
        ("estimate evoformer --device cuda:99", "--device-memory"),
        ("estimate evoformer --card rtx4095", "Did you mean RTX4090"),
        ("estimate evoformer --card T4 --device cpu", "Leave out one"),
        ("limit evoformer --card T4 --budget 1GiB --confirm", "runs on this machine"),
        ("estimate evoformer --device-memory 24", "did you mean '24GiB'"),
        ("estimate evoformer --html nowhere/out.html", "no folder nowhere"),
        ("plan evoformer --budget 1GiB --device-memory 8GiB", "not both"),
        ("plan nets.py:Scored -i 1x9x16 --outputs loss", "--input labels="),
        ("run evoformer --device cuda:99", "Cannot run on cuda:99"),
        ("limit evoformer --budget min", "Cannot read --budget"),
        ("limit evoformer --budget 1GiB --along tokens", "no size named 'tokens'"),
        ("limit nets.py:Picky -i Nx16 --budget 1MiB", "cannot be traced whole"),
        ("shard evoformer --mesh 2xfour", "Cannot read --mesh"),
    ],
)
def test_a_mistake_is_named_in_json_too(as_json, line, cause):
    assert cause in as_json(line, 2)["error"]


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize(
    ("line", "marker"),
    [
        ("estimate nets.py:broken", "# the mistake"),
        ("estimate nets.py:Wide -i 1x9x17", "# the widest"),
        ("run nets.py:Wide -i 1x9x17", "# the widest"),
    ],
)
def test_an_exception_in_the_users_code_gives_its_line(command, nets, line, marker):
    result = command(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"  {nets['line_of'](marker)}: " in result.stderr
    assert "Traceback" not in result.stderr
    assert "Traceback" in command(f"{line} --traceback").stderr


@pytest.mark.parametrize("text", ["\ndef make(:\n", "\nimport no_such_library\n", "\nraise SystemExit(0)\n"])
def test_a_file_that_cannot_be_imported(as_json, text):
    Path("bad.py").write_text(text)
    assert "bad.py:2: " in as_json("estimate bad.py:make", 2)["error"]


def test_a_file_in_utf_16_is_named_as_that(as_json):
    Path("wide.py").write_text("import torch", encoding="utf-16")
    assert "Save it as UTF-8" in as_json("estimate wide.py:make", 2)["error"]


def test_a_file_in_a_package_may_import_relatively(as_json):
    Path("zoo/nets").mkdir(parents=True)
    Path("zoo/__init__.py").write_text("from .nets.small import make")
    Path("zoo/parts.py").write_text("from torch.nn import Linear")
    Path("zoo/nets/small.py").write_text("from ..parts import Linear\ndef make(): return Linear(4, 2)")
    try:
        assert as_json("estimate zoo/nets/small.py:make -i 3x4 --device cpu")["parameters"] == 10
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "zoo"]:
            del sys.modules[name]


def test_a_mask_joins_the_models_own_inputs_and_follows_their_sizes():
    def make(sizes):
        return (), {"ids": torch.ones(1, sizes["tokens"], dtype=torch.int64), "other": torch.ones(2)}

    own = ModelSource(build=torch.nn.Identity, sizes={"tokens": 4}, make_inputs=make, max_sizes={"tokens": 9})
    source = with_shapes(own, [parse_input("1x8"), parse_input("attention_mask=1x8:bool")])
    assert (source.sizes, source.max_sizes) == ({"tokens": 8}, {"tokens": 9})
    shapes = {name: each.shape for name, each in source.make_inputs({"tokens": 6})[1].items()}
    assert shapes == {"ids": (1, 6), "other": (2,), "attention_mask": (1, 6)}


@pytest.mark.parametrize(
    "model", ["nets:wide", "nets.py:instance -i 3x16", "nets.py:Wide -i x=3,16", "nets.py:reads_values"]
)
def test_each_form_of_a_factory_is_estimated_as_it_runs(as_json, model):
    measured = as_json(f"run {model} --device cpu")["eager"]["peak_bytes"]
    assert as_json(f"estimate {model} --device cpu")["call_bytes"] == pytest.approx(measured, abs=512)


def test_a_missing_plugin_is_named(as_json):
    plugin = manager().unregister(name="snugfit-transformers")
    try:
        assert "pip install ./plugins/transformers" in as_json("estimate hf:some/model", 2)["error"]
    finally:
        manager().register(plugin, "snugfit-transformers")


@pytest.mark.filterwarnings("always::snugfit._errors.SnugfitWarning")
def test_plugins_add_commands_and_replace_none(command, plugin):
    def greet(name: str):
        typer.echo(f"hello {name}")

    def over():
        raise BudgetError("too much")

    class Plugin:
        @hookimpl
        def snugfit_commands(self):
            return {"greet": greet, "estimate": greet, "over": over, "crash": lambda: [][0]}

    class Broken:
        @hookimpl
        def snugfit_commands(self):
            raise ValueError("no commands today")

    plugin(Plugin())
    plugin(Broken())
    listing = command("--help")
    assert "greet" in listing.stdout
    assert "cannot add 'estimate'" in listing.stderr
    assert "no commands today" in listing.stderr
    assert command("greet you").stdout == "hello you\n"
    assert command("estimate you").exit_code == 2
    assert (command("over").exit_code, command("crash").exit_code) == (1, 70)


def test_the_version(command):
    assert command("--version").stdout.startswith("snugfit 0.")


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
def test_progress_goes_to_a_terminal_and_stdout_stays_json_whatever_the_work_prints():
    code = (
        "import os; from snugfit_cli._terminal.output import *\n"
        "def work():\n"
        "    with working('Thinking'):\n"
        "        print('from Python'); os.write(1, b'from C')\n"
        "    return Report({'a': 1}, [])\n"
        "try: deliver(work, True)\n"
        "except typer.Exit: pass"
    )
    ours, theirs = os.openpty()
    options = {"stdout": subprocess.PIPE, "check": True, "env": {**os.environ, "TERM": "xterm"}}
    assert json.loads(subprocess.run([sys.executable, "-c", code], stderr=theirs, **options).stdout) == {
        "a": 1
    }
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert all(text in shown for text in (b"Thinking", b"from Python", b"from C"))
    assert (
        b"Thinking"
        not in subprocess.run([sys.executable, "-c", code], stderr=subprocess.PIPE, **options).stderr
    )


def test_a_pipelines_folder_gets_its_prefix(tmp_path):
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(SnugfitError, match="Did you mean diffusers:"):
        find_source(str(tmp_path))
