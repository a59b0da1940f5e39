"""Which of torch's private names a module's source uses, and whether this torch has them.

The names are read from the source, so there is no list to keep up to date. Those that are reached through
an instance, such as `op._schema`, cannot be seen.
"""

import ast
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

# Our modules share `aten` by importing it from each other.
_USUAL_ALIASES = {"aten": "torch.ops.aten", "torch": "torch"}
_PRIVATE = re.compile(r"\._(?!_)")
# The names that only a build with this backend has. Our code asks for them only there.
_OPTIONAL_BACKENDS = {
    "cuda": re.compile(r"torch\._C\._?cu(da|dnn|blas)", re.IGNORECASE),
    "mkldnn": re.compile(r"torch\.ops\.mkldnn\."),
}


def private_names(source: str) -> set[str]:
    """In full, as in "torch._C._DisableAutocast". One that the source can do without is left out."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = [pair for node in nodes for pair in _imported(node)]
    aliases = _USUAL_ALIASES | {alias: name for alias, name in imported if alias}
    for target, value in (pair for node in nodes for pair in _assigned(node)):
        if isinstance(target, ast.Name) and (name := _full_name(value, aliases)):
            aliases[target.id] = name
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    chains = (node for node in nodes if isinstance(node, ast.Attribute) and node not in inner)
    names = {name for _, name in imported} | {_full_name(node, aliases) for node in chains}
    asked = [each for node in nodes for each in _asked_by_string(node, aliases)]
    names |= {name for name, _ in asked}
    optional = tuple(f"{name}." for name, is_optional in asked if is_optional)
    return {name for name in names if _PRIVATE.search(name) and not f"{name}.".startswith(optional)}


def name_in(error: Exception) -> list[str]:
    """The name of torch's that an error is about, if any. Tables of operators hold theirs as strings."""
    owner = getattr(error, "obj", None)
    if type(owner).__name__ == "OpOverloadPacket":
        path = f"torch.ops.{owner}"
    else:
        path = owner.__name__ if isinstance(owner, ModuleType) else ""
    return [f"{path}.{getattr(error, 'name', '')}"] if path.partition(".")[0] == "torch" else []


def missing_names(source: str) -> list[str]:
    """Those that the imported torch lacks, and should have."""
    backends = sys.modules["torch"].backends
    is_built = {"cuda": backends.cuda.is_built(), "mkldnn": backends.mkldnn.is_available()}
    absent = [pattern for backend, pattern in _OPTIONAL_BACKENDS.items() if not is_built[backend]]
    wanted = (name for name in private_names(source) if not any(each.match(name) for each in absent))
    return sorted(name for name in wanted if not _exists(name))


def _imported(node: ast.AST) -> Iterator[tuple[str | None, str]]:
    """Each of torch's names that an import statement asks for, after the variable that it is given."""
    if isinstance(node, ast.Import):
        yield from ((each.asname, each.name) for each in node.names if each.name.startswith("torch."))
    elif isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith("torch."):
        yield from ((each.asname or each.name, f"{node.module}.{each.name}") for each in node.names)


def _assigned(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(node, ast.AnnAssign) and node.value:
        yield node.target, node.value
    elif isinstance(node, ast.Assign):
        target, value = node.targets[0], node.value
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            yield from zip(target.elts, value.elts, strict=False)
        else:
            yield target, value


def _asked_by_string(node: ast.AST, aliases: dict[str, str]) -> Iterator[tuple[str, bool]]:
    """A name, and whether it may be absent."""
    match node:
        case ast.Call(
            func=ast.Name(id="hasattr" | "getattr" as how),
            args=[owner, ast.Constant(value=str(name)), *default],
        ) if path := _full_name(owner, aliases):
            yield f"{path}.{name}", how == "hasattr" or bool(default)


def _full_name(node: ast.expr, aliases: dict[str, str]) -> str:
    """Empty unless it is one of torch's."""
    if isinstance(node, ast.Attribute):
        return (owner := _full_name(node.value, aliases)) and f"{owner}.{node.attr}"
    return aliases.get(node.id, "") if isinstance(node, ast.Name) else ""


def _exists(name: str) -> bool:
    """It imports nothing, as Inductor would take seconds. What is in a module not yet imported may exist."""
    path, *parts = name.split(".")
    owner: Any = sys.modules[path]
    for part in parts:
        path = f"{path}.{part}"
        if path in sys.modules:
            owner = sys.modules[path]
            continue
        own = getattr(owner, "__dict__", {})
        if part not in own and PathFinder.find_spec(path, own.get("__path__", [])):
            return True
        if not hasattr(owner, part):
            return False
        owner = getattr(owner, part)
    return True
