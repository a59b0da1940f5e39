"""F-strings that go straight to `print` or a logger. A symbol in one leaves a mark, which each call fills in.

No Python can look at such a string on its way, so the number bears on nothing but the message.
"""

import ast
import builtins
import dis
import linecache
import logging
import re
import uuid
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import Any

from snugfit.internal.sizes import current_values, evaluated

_EDGE = uuid.uuid4().hex  # No text of the user's has it.
_MARK = re.compile(f"{_EDGE}(.*?){_EDGE}(.*?){_EDGE}", re.DOTALL)
_LOGGING = [
    getattr(owner, level)
    for owner in (logging, logging.Logger, logging.LoggerAdapter)
    for level in ("debug", "info", "warning", "error", "critical", "log")
]


def mark_for(size: Any, spec: str) -> str:
    return f"{_EDGE}{size!r}{_EDGE}{spec}{_EDGE}"


def filled(value: Any) -> Any:
    """At the present values of the symbols."""
    if type(value) is not str:
        return value
    return _MARK.sub(lambda mark: format(evaluated(mark[1], current_values() or {}), mark[2]), value)


def formats_a_message(frame: FrameType) -> bool:
    code = frame.f_code
    if not dis.opname[code.co_code[frame.f_lasti]].startswith("FORMAT_"):
        return False
    source = "".join(linecache.getlines(code.co_filename, frame.f_globals))
    if (name := _callees(source).get(list(code.co_positions())[frame.f_lasti // 2])) is None:
        return False
    callee = eval(name, frame.f_globals, frame.f_locals)
    return any(getattr(callee, "__func__", callee) is each for each in (builtins.print, *_LOGGING))


@lru_cache(maxsize=16)
def _callees(source: str) -> dict[tuple[int | None, ...], str]:
    """The dotted name that each f-string is given to, by the positions of the string and of its fields."""
    found: dict[tuple[int | None, ...], str] = {}
    with suppress(SyntaxError):
        for call in (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Call)):
            if re.fullmatch(r"[\w.]+", name := ast.unparse(call.func)):
                parts = (part for each in call.args for part in _parts_of(each))
                found |= {(p.lineno, p.end_lineno, p.col_offset, p.end_col_offset): name for p in parts}
    return found


def _parts_of(text: ast.expr) -> list[ast.expr]:
    """None of one with fields inside its fields, which Python 3.11 gives the position of the whole."""
    if not isinstance(text, ast.JoinedStr):
        return []
    fields = [each for each in ast.walk(text) if isinstance(each, ast.FormattedValue)]
    return [text, *fields] if all(each in text.values for each in fields) else []
