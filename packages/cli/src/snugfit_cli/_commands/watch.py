"""`snugfit watch`: any command's peak memory, held against budgets. It needs no torch."""

import json
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from snugfit import SnugfitError
from snugfit.internal.plugins import ask
from snugfit.internal.text import forgotten_unit_hint, format_seconds, format_size, parse_size, table
from snugfit.plugin import CommandReading

_OVER_BUDGET, _NOT_CHECKED, _BY_SIGNAL = 1, 2, 128
_STDERR = 2
_HOST = "host"
_ADVICE = "See whether nvidia-smi works. --host-budget does not need it."


def watch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="A program and its arguments.")],
    budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The most on each GPU. With no GPU, the most host memory."),
    ] = None,
    host_budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most host memory, shared pages counted once.")
    ] = None,
    kill: Annotated[
        bool, typer.Option("--kill", help="End the command once it is over. By default it runs to its end.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Report as JSON on stdout. The command's output goes to stderr.")
    ] = False,
) -> None:
    """Run any command, report the peak GPU and host memory of all its processes, and fail if over budget.

    The exit code is the command's own if it fails, and otherwise 1 if it went over.
    """
    budgets = _Budgets(budget, host_budget)
    if kill and budget is None and host_budget is None:
        raise SnugfitError("--kill ends a command that is over its budget. Give --budget or --host-budget.")
    started: float | None = None
    killed = False

    def should_stop(reading: CommandReading) -> bool:
        nonlocal started, killed
        if started is None:
            started = time.monotonic()
            if budget is not None and None in reading.card_bytes.values():
                why = " ".join(note for note in reading.notes if "NVML" in note)
                raise SnugfitError(f"Cannot check --budget, so the command was not run. {why} {_ADVICE}")
        killed = killed or (kill and any(row.is_over for row in budgets.rows(reading)))
        return killed

    stdout = _STDERR if as_json else None
    reading = ask("snugfit_watch_command", command=command, stdout=stdout, should_stop=should_stop)
    seconds = time.monotonic() - started if started is not None else 0.0
    no_gpu = "This machine has no NVIDIA GPU" + (", so --budget bounds host memory." if budget else ".")
    notes = [no_gpu] * (not reading.card_bytes) + list(reading.notes)
    outcome = _Outcome(command, reading, list(budgets.rows(reading)), notes, seconds, killed)
    typer.echo(json.dumps(outcome.as_json(), indent=2) if as_json else outcome.as_text(), err=not as_json)
    raise typer.Exit(outcome.exit_code)


@dataclass(frozen=True)
class _Budget:
    option: str
    typed: str
    size_bytes: int


@dataclass(frozen=True)
class _Row:
    name: str
    peak_bytes: int | None
    budget: _Budget | None

    @property
    def is_over(self) -> bool:
        return self.budget is not None and (self.peak_bytes or 0) > self.budget.size_bytes

    def problem(self) -> str | None:
        if self.budget is None:
            return None
        if self.peak_bytes is None:
            return f"Cannot check {self.budget.option}: the peak on {self.name} is unknown."
        if not self.is_over:
            return None
        return (
            f"The peak on {self.name} was {format_size(self.peak_bytes)}, "
            f"{format_size(self.peak_bytes - self.budget.size_bytes)} over {self.budget.option} of "
            f"{format_size(self.budget.size_bytes)}.{forgotten_unit_hint(self.budget.typed)}"
        )

    def as_json(self) -> dict[str, Any]:
        return {"peak_bytes": self.peak_bytes, "budget_bytes": self.budget and self.budget.size_bytes}


class _Budgets:
    def __init__(self, budget: str | None, host_budget: str | None) -> None:
        self._card, self._host = (
            None if typed is None else _Budget(option, typed, parse_size(typed, what=option))
            for option, typed in (("--budget", budget), ("--host-budget", host_budget))
        )

    def rows(self, reading: CommandReading) -> Iterator[_Row]:
        """Each card, and last the host. With no card the host is the device, as in `snugfit.watch`."""
        yield from (_Row(name, size, self._card) for name, size in reading.card_bytes.items())
        binding = filter(None, [self._host, None if reading.card_bytes else self._card])
        yield _Row(_HOST, reading.host_bytes, min(binding, key=lambda each: each.size_bytes, default=None))


@dataclass(frozen=True)
class _Outcome:
    command: list[str]
    reading: CommandReading
    rows: list[_Row]
    notes: list[str]
    seconds: float
    killed: bool

    @property
    def problems(self) -> list[str]:
        return [problem for row in self.rows if (problem := row.problem())]

    @property
    def exit_code(self) -> int:
        if (code := self.reading.returncode) and not self.killed:
            return code if code > 0 else _BY_SIGNAL - code
        if self.killed or any(row.is_over for row in self.rows):
            return _OVER_BUDGET
        return _NOT_CHECKED if self.problems else 0

    def as_text(self) -> str:
        cells = [
            (
                row.name + ", whole card's growth" * (row.name in self.reading.whole_cards),
                "unknown" if row.peak_bytes is None else format_size(row.peak_bytes),
                format_size(row.budget.size_bytes) if row.budget else "",
            )
            for row in self.rows
        ]
        code = self.reading.returncode or 0
        end = f"exited with {code}" if code >= 0 else f"was ended by signal {-code}"
        end = "was stopped by --kill" if self.killed else end
        header = ("", "peak", "budget" * any(row.budget for row in self.rows))
        lines = [
            f"snugfit watch: {shlex.quote(self.command[0])} {end} after {format_seconds(self.seconds)}",
            *table([header, *cells], "<>>"),
            *self.notes,
            *(f"Error: {problem}" for problem in self.problems),
        ]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        *cards, host = self.rows
        return {
            "command": self.command,
            "returncode": self.reading.returncode,
            "seconds": self.seconds,
            "over_budget": self.killed or any(row.is_over for row in self.rows),
            "killed": self.killed,
            "gpus": [
                {"name": row.name, **row.as_json(), "whole_card": row.name in self.reading.whole_cards}
                for row in cards
            ],
            "host": host.as_json(),
            "problems": self.problems,
            "notes": self.notes,
        }
