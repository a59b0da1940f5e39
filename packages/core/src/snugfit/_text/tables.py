"""Plain-text tables for reports."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """`align` has a "<" or a ">" for each column."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(align))]
    cells = (zip(row, align, widths, strict=True) for row in rows)
    return ["  " + "  ".join(f"{text:{side}{width}}" for text, side, width in row).rstrip() for row in cells]


def format_seconds(seconds: float) -> str:
    if seconds >= 100:  # Three significant digits would write 1,130 with an exponent.
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
