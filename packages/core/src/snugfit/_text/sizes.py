"""Sizes in bytes, read as people type them and printed so that they can be typed back."""

import math
import numbers
import re
from decimal import Decimal
from fractions import Fraction

from snugfit._errors import SnugfitError

_EXAMPLES = "Give bytes as a number, or text such as '3GiB', '1.5 GB' or '500M'."
_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SIZE = re.compile(
    r"(?P<sign>[+-]?)\s*(?P<digits>[\d.][\d_,.]*)(?P<exponent>e[+-]?\d{1,2})?\s*(?P<unit>[a-z]*)"
)
_PLAIN = re.compile(r"\d+(_\d+)*(\.\d*)?|\.\d+")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_DECIMAL_COMMA = re.compile(r"\d+,\d+")
# A bare number under this is likelier a count of MiB or GiB than of bytes: 100,000 MiB is a large card.
_SMALLEST_LIKELY_BYTES = 100_000


class SizeValueError(SnugfitError, ValueError):
    """A size is unreadable, ambiguous or not positive."""


class SizeTypeError(SnugfitError, TypeError):
    """A size is neither a number nor text."""


def parse_size(value: object, *, what: str = "budget") -> int:
    """The whole bytes in `value`; `what` names it in errors.

    Case does not matter. Units with an `i` (GiB, Gi) are powers of 1024, and the others (GB, G) of 1000.

    >>> parse_size("3GiB"), parse_size("1.5 gb"), parse_size(2e3)
    (3221225472, 1500000000, 2000)
    """
    size: Fraction | float
    if isinstance(value, str):
        size = _read(value, what)
    elif isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
        raise SizeTypeError(f"{what} must be a size, but got {type(value).__name__} {value!r}. {_EXAMPLES}")
    elif isinstance(value, numbers.Integral):
        size = int(value)
    elif math.isfinite(value):
        size = float(value)
    else:
        raise SizeValueError(f"{what} must be finite, but got {value!r}. {_EXAMPLES}")
    if size <= 0:
        raise SizeValueError(f"{what} must be positive, but got {value!r}. {_EXAMPLES}")
    if size < 1:
        raise SizeValueError(f"{what} {value!r} is less than one byte. {_EXAMPLES}")
    return math.floor(size)


def format_size(size_bytes: int) -> str:
    """`size_bytes` in a binary unit, rounded up so that a printed minimum works as a budget.

    >>> format_size(512), format_size(3 * 2**30), format_size(12 * 2**20 + 1)
    ('512 B', '3 GiB', '12.1 MiB')
    """
    if size_bytes < 0:
        return f"-{format_size(-size_bytes)}"
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = sum(size_bytes >= 1024**n for n in range(1, len(units)))
    amount = Fraction(size_bytes) / 1024**power
    scale = 100 if amount < 10 else 10 if amount < 100 else 1
    return f"{math.ceil(amount * scale) / scale:g} {units[power]}"


def forgotten_unit_hint(value: object) -> str:
    """A sentence, with a leading space, to append where a small bare number was refused; otherwise ""."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value.strip().lower())
        if match is None or match["unit"]:
            return ""
    try:
        size = parse_size(value)
    except SnugfitError:
        return ""
    if size >= _SMALLEST_LIKELY_BYTES:
        return ""
    number = str(value).strip()
    unit = "GiB" if size < 200 else "MiB"
    return f" A number with no unit counts bytes: did you mean '{number}{unit}'?"


def _read(text: str, what: str) -> Fraction:
    match = _SIZE.fullmatch(text.strip().lower())
    digits = match and _without_commas(match["digits"], text, what)
    if not match or not digits or not _PLAIN.fullmatch(digits):
        raise SizeValueError(f"Cannot read {what} {text!r} as a size. {_EXAMPLES}")
    if match["unit"] not in _UNITS:
        raise SizeValueError(f"{what} {text!r} has the unknown unit {match['unit']!r}. {_EXAMPLES}")
    return Fraction(Decimal(match["sign"] + digits + (match["exponent"] or ""))) * _UNITS[match["unit"]]


def _without_commas(digits: str, text: str, what: str) -> str:
    grouped, decimal = _GROUPED.fullmatch(digits), _DECIMAL_COMMA.fullmatch(digits)
    if grouped and decimal:
        raise SizeValueError(
            f"{what} {text!r} is ambiguous: the comma may separate thousands or mark decimals. "
            f"Write {text.replace(',', '')!r} or {text.replace(',', '.')!r}."
        )
    return digits.replace(",", "" if grouped else ".") if grouped or decimal else digits
