"""A Triton kernel that a custom `Function` launches, as a node that only says which tensors it writes into.

It is never run: a plan calls the `Function`'s own code. So that needs no gap, and its memory is known.
"""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch

from snugfit.internal.calls import ThreadPatch
from snugfit.internal.graphs import NodeInfo, named
from snugfit.internal.operators import instances
from snugfit_fx_tracing._guards.frames import unwatched
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.statements import statement

_LOADS = ("load", "load_tensor_descriptor")


@cache
def _patch() -> ThreadPatch:
    return ThreadPatch(sys.modules["triton"].runtime.KernelInterface, "__getitem__")


def noting_launches(recorder: Recorder) -> AbstractContextManager[None]:
    def launcher(original: Any, kernel: Any, grid: Any) -> Any:
        return partial(_launch, recorder, kernel)

    return _patch().handled_by(launcher) if "triton.runtime" in sys.modules else nullcontext()


def _launch(recorder: Recorder, kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    while not inspect.isfunction(kernel):  # Through its autotuner and heuristics.
        kernel = kernel.fn
    given = {**dict(zip(inspect.signature(kernel).parameters, args, strict=False)), **kwargs}
    pairs = [(name, tensor) for name, each in given.items() for tensor in instances(each, torch.Tensor)]
    node = statement(recorder, "launch", named(_not_run, kernel.__name__), tuple(x for _, x in pairs))
    with unwatched():
        info, written = NodeInfo(node), written_by(kernel)
    info.requires_grad, info.writes = False, [at for at, (name, _) in enumerate(pairs) if name in written]
    for at in info.writes:
        recorder.locate(pairs[at][1])[1].writes.append(node)


def _not_run(*tensors: torch.Tensor) -> None:
    raise NotImplementedError("the Function that launches it runs its own code")


@cache
def written_by(kernel: Callable[..., Any]) -> set[str]:
    """The names that a store's address may stem from. A function that is not Triton's own may store."""
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kernel)))))
    found = {name for node in nodes if isinstance(node, ast.Call) for name in _stored_to(node, kernel)}
    assignments = [
        (
            {x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)},
            set(_sources(value)),
        )
        for node in nodes
        for targets, value in _assigned(node)
    ]
    while more := {name for made, read in assignments if made & found for name in read} - found:
        found |= more
    return found


def _assigned(node: ast.AST) -> Iterator[tuple[list[ast.expr], ast.AST]]:
    if isinstance(node, ast.Assign):
        yield node.targets, node.value
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value is not None:
        yield [node.target], node.value
    elif isinstance(node, ast.For | ast.comprehension):
        yield [node.target], node.iter


def _stored_to(call: ast.Call, kernel: Any) -> Iterator[str]:
    name, owner = getattr(call.func, "attr", ""), getattr(call.func, "value", call.func)
    root = next((each.id for each in ast.walk(owner) if isinstance(each, ast.Name)), "")
    is_tritons = getattr(kernel.__globals__.get(root), "__name__", "").startswith("triton")
    if name.startswith(("store", "atomic_", "scatter", "inline_asm")):
        is_plain = is_tritons and call.args and name != "inline_asm_elementwise"
        yield from _sources(call.args[0] if is_plain else call)
    elif (not is_tritons and root in kernel.__globals__) or root in kernel.__code__.co_freevars:
        yield from _sources(call)


def _sources(node: ast.AST) -> Iterator[str]:
    """What is loaded from an address is a value, and no longer that address."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _LOADS):
        for child in ast.iter_child_nodes(node):
            yield from _sources(child)
