"""The rules of the source's shape that import-linter cannot state."""

import ast
import importlib
import pkgutil
import re
from collections import Counter
from pathlib import Path

import torch

import snugfit
import snugfit.internal
from snugfit._graph.nodes import NodeInfo
from snugfit._plan.traces import Trace
from snugfit._torch_names import private_names
from snugfit.plugin import Call

ROOT = Path(__file__).parents[1]
SOURCES = {
    path: path.read_text("utf-8")
    for folder in ("packages/*", "kernels")
    for path in ROOT.glob(f"{folder}/src/**/*.py")
}
NODES = [(path, node) for path, text in SOURCES.items() for node in ast.walk(ast.parse(text))]


def declared_by(module):
    return {name for name in vars(importlib.import_module(module)) if not name.startswith("_")}


def test_the_internal_interface_is_just_what_the_packages_use():
    modules = [each.name for each in pkgutil.iter_modules(snugfit.internal.__path__, "snugfit.internal.")]
    modules.append("snugfit_kernels.internal")
    declared = {(module, name) for module in modules for name in declared_by(module)}
    imports = (node for _, node in NODES if isinstance(node, ast.ImportFrom) and node.module in modules)
    assert declared == {(node.module, each.name) for node in imports for each in node.names}


def test_no_other_package_subclasses_the_runtime():
    runtime = declared_by("snugfit.internal.planning")
    classes = (node for path, node in NODES if isinstance(node, ast.ClassDef) and "core" not in path.parts)
    assert [node.name for node in classes if runtime & set(map(ast.unparse, node.bases))] == []


def test_a_class_has_a_name_of_its_own():
    names = Counter(node.name for _, node in NODES if isinstance(node, ast.ClassDef) and node.name[0] != "_")
    assert [name for name, count in names.items() if count > 1] == []


def test_only_released_keys_of_a_node_are_used_by_name():
    pattern = r"(?<!ctx)\.meta(?:\[|\.get\(|\.pop\()\"(\w+)"
    used = {key for text in SOURCES.values() for key in re.findall(pattern, text)}
    assert used == {"facts", "in_place", "saves_nothing"}


def test_every_field_of_a_training_step_is_declared():
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(), torch.nn.LSTM(3, 3)),
        torch.ones(2, 3),
    )
    trace = Trace(Call(lambda x: model(x)[0].relu().sum(), [x], {}))
    nodes = (*trace.graph.nodes, *trace.facts.step.forward.nodes, *trace.facts.step.eager.nodes)
    declared = {name for cls in (NodeInfo, *NodeInfo.__subclasses__()) for name in cls.__annotations__}
    assert {"tensor_meta", "origin", "outcome"} <= {key for node in nodes for key in node.meta} <= declared


def test_private_names_of_torch_stay_in_their_modules():
    def uses_any(text):
        return any(not name.startswith("torch.ops.aten.") for name in private_names(text))

    assert [
        path for path, text in SOURCES.items() if not path.stem.endswith("private") and uses_any(text)
    ] == []
