"""Exports that are imported on first use, as torch takes seconds and loading a plugin should not need it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_exports(package: str, names_by_module: dict[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`. The modules are relative to `package`, and their names are between spaces."""
    modules = {name: module for module, names in names_by_module.items() for name in names.split()}

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find
