"""The names that a piece of code can look up, read from its bytecode."""

import dis
import functools
import re
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

_BY_COMPUTED_NAME = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "import_module"}
# What follows `getattr` in `getattr(variable.attribute, "name", default)`, a letter for each instruction.
_KINDS = {"LOAD_ATTR": "a", "LOAD_CONST": "c", "PRECALL": ")", "CALL": ")"}
_SPELLED_OUT = re.compile(r"va*c(c|va*)?\)")


@dataclass(frozen=True)
class Names:
    variables: tuple[str, ...]
    """The globals that it reads or writes."""
    words: frozenset[str]
    """Each variable, attribute and string in it, since `getattr(settings, "SCALE")` names one too."""
    imports: tuple[str, ...]
    """The modules that it imports; a relative one with its leading dots."""
    computes_names: bool
    """It may look up an attribute whose name is not among its words."""


@functools.lru_cache(maxsize=1 << 13)
def names_in(code: types.CodeType) -> Names:
    variables, imports, constants = dict[str, None](), [], list[Any]([0, None])
    for step in (steps := list(dis.get_instructions(code))):
        if step.opname.endswith("_GLOBAL") or step.opname in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            variables[step.argval] = None
        elif step.opname == "IMPORT_NAME":  # It follows its level and its list of names.
            imports.append("." * constants[-2] + step.argval)
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(step.argval)
    flat = (each for constant in constants for each in (constant if type(constant) is tuple else [constant]))
    strings = (each for each in flat if type(each) is str)
    words = frozenset([*code.co_names, *code.co_freevars, *strings])
    return Names(tuple(variables), words, tuple(imports), _computes_names(steps))


def _computes_names(steps: Sequence[dis.Instruction]) -> bool:
    uses = [
        at for at, step in enumerate(steps) if type(step.argval) is str and step.argval in _BY_COMPUTED_NAME
    ]
    kinds = "".join(map(_kind, steps)) if uses else ""
    return not all(
        steps[at].argval in ("getattr", "hasattr") and _SPELLED_OUT.match(kinds, at + 1) for at in uses
    )


def _kind(step: dis.Instruction) -> str:
    is_variable = step.opname in ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_GLOBAL")
    return "v" if is_variable else _KINDS.get(step.opname, "?")


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_nested(constant)
