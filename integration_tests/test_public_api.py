"""Every public name and signature. They are permanent: a line of the list may gain options, and none may go.

After adding one, `python integration_tests/test_public_api.py` writes the list again.
"""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

import typer

from snugfit import _hookspecs
from snugfit_cli._app import app

LIST = Path(__file__).with_name("public_api.txt")
MODULES = [
    *("snugfit", "snugfit.plugin", "snugfit_autochunk", "snugfit_autoparallel", "snugfit_cli"),
    *("snugfit_elixir_chunk", "snugfit_fx_tracing", "snugfit_kernels", "snugfit_meta_prop", "snugfit_models"),
    *("snugfit_bitsandbytes", "snugfit_monitor", "snugfit_transformers", "pytest_snugfit"),
    *("snugfit_accelerate", "snugfit_diffusers", "snugfit_lightning"),
]
# Users get these from the public functions, and never make them.
RESULTS = [
    ("snugfit._estimate", "Estimate"),
    ("snugfit._plan.report", "Plan"),
    ("snugfit._watch", "Usage"),
    ("snugfit_elixir_chunk._planning.plan", "OffloadPlan"),
]


def signature(function):
    """With no annotations, which are spelled differently in each version of Python and torch."""
    found = inspect.signature(function)
    given = [each for name, each in found.parameters.items() if name not in ("self", "cls")]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))


def members(name, cls):
    own = [each for each in cls.__mro__ if each.__module__.startswith("snugfit")]
    fields = [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for key in sorted({*fields, *(key for each in own for key in vars(each))}):
        if not key.startswith("_"):
            value = getattr(cls, key, None)
            yield f"{name}.{key}{signature(value) if inspect.isroutine(value) and key not in fields else ''}"


def described(name, value):
    if inspect.isclass(value):
        has_arguments = not issubclass(value, enum.Enum) and {"__init__", "__new__"} & set(vars(value))
        return [name + (signature(value) if has_arguments else ""), *members(name, value)]
    return [name + (signature(value) if inspect.isfunction(value) else "")]


def public_api():
    lines = []
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            lines += described(f"{module.__name__}.{name}", getattr(module, name))
    for module, name in RESULTS:
        lines += members(name, getattr(importlib.import_module(module), name))
    hooks = sorted(name for name in vars(_hookspecs) if name.startswith("snugfit_"))
    lines += [f"hook {name}{signature(getattr(_hookspecs, name))}" for name in hooks]
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        flags = sorted(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        lines.append(" ".join(["command", name, *flags]))
    return lines


def test_names_and_signatures_are_those_of_the_list():
    assert public_api() == LIST.read_text("utf-8").splitlines()


def test_the_api_page_has_every_export():
    page = set(re.findall(r"\w+", (LIST.parents[1] / "docs/api.md").read_text("utf-8")))
    exports = (name for module in MODULES for name in importlib.import_module(module).__all__)
    assert [name for name in exports if name not in page] == []


if __name__ == "__main__":
    LIST.write_text("\n".join(public_api()) + "\n", "utf-8")
