"""What a command prints: its report on stdout, as text or JSON, and its progress on stderr."""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from snugfit import SnugfitError

if TYPE_CHECKING:
    from rich.console import Console, RenderableType


class Exit(IntEnum):
    FITS = 0
    OVER_BUDGET = 1
    MISTAKE = 2
    UNKNOWN = 3
    OUR_FAULT = 70


@dataclass(frozen=True)
class Report:
    data: dict[str, Any]
    lines: Sequence[RenderableType]
    exit_code: Exit = Exit.FITS
    picture: Any = None


def deliver(work: Callable[[], Report], as_json: bool, html: Path | None = None, title: str = "") -> None:
    """Does a command's work, prints its report, and exits with its code."""
    check_writable(html, "--html")
    with _stdout_kept_clean():
        report = work()
    if as_json:
        typer.echo(json.dumps(report.data, indent=2, allow_nan=False))
    else:
        from rich.console import Console

        console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        for line in report.lines:
            console.print(line)
    if html is not None:
        from snugfit.internal.text import page

        with writing(html):
            html.write_text(page(report.picture, title), "utf-8")
        typer.echo(f"Wrote {html}", err=True)
    raise typer.Exit(int(report.exit_code))


def check_writable(path: Path | None, option: str) -> None:
    """Before the work, which may take minutes."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise SnugfitError(f"Cannot write {option} {path}: {cause}. Name a file in a folder that exists.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SnugfitError(f"Cannot write {path}: {error.strerror}.") from error


def verdict(text: str, code: Exit) -> RenderableType:
    from rich.text import Text

    return Text(text, f"bold {'green' if code is Exit.FITS else 'yellow' if code is Exit.UNKNOWN else 'red'}")


@contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """What the user's code prints goes to stderr. So does what C code prints, as the ILP solver may."""
    with ExitStack() as stack:
        if sys.stdout is sys.__stdout__ and sys.stdout is not None:
            sys.stdout.flush()
            kept = os.dup(1)
            stack.callback(os.close, kept)
            stack.callback(os.dup2, kept, 1)
            stack.callback(sys.stdout.flush)
            os.dup2(2, 1)
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


@contextmanager
def working(title: str) -> Iterator[None]:
    """A spinner and a clock on a terminal, gone when the block ends."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(file=sys.stderr)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    bar.add_task(title)
    above: Any = _AboveTheSpinner(console)
    with bar, redirect_stderr(above), redirect_stdout(above), above:
        yield


class _AboveTheSpinner(io.TextIOBase):
    """It is no terminal, so the planner and the libraries draw no progress of their own over ours."""

    def __init__(self, console: Console) -> None:
        self._console, self._rest = console, ""

    def write(self, text: str) -> int:
        *lines, self._rest = (self._rest + text).split("\n")
        for line in lines:
            self._console.out(line, highlight=False)
        return len(text)

    def close(self) -> None:
        """It stays usable, as a logging handler may have kept it."""
        if self._rest:
            self.write("\n")
