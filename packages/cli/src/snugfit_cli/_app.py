"""The commands and their options. Each imports its work when it runs, so that `--help` needs no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from snugfit import BudgetError, SnugfitError
from snugfit._sizes import parse_size

_OVER_BUDGET, _BAD_INPUT = 1, 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def snugfit() -> None:
    """Fit an unmodified PyTorch model into a memory budget."""


@app.command()
def demo(
    budget: Annotated[
        str | None, typer.Option(help="A size such as 60MiB, or min.", show_default="a third of eager's peak")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="cuda if there is one")
    ] = None,
    sequences: Annotated[
        int | None, typer.Option(min=1, help="Rows of the alignment.", show_default="64; 128 on CUDA")
    ] = None,
    residues: Annotated[
        int | None, typer.Option(min=1, help="Length of the protein.", show_default="128; 384 on CUDA")
    ] = None,
    code: Annotated[bool, typer.Option("--code", help="Also print the generated code.")] = False,
) -> None:
    """Run an Evoformer block eagerly, then fitted to a budget; compare memory, time and results."""
    with _errors_as_messages():
        if budget not in (None, "min", "auto"):
            parse_size(budget, what="--budget")  # Before the seconds that importing torch takes.
        from snugfit_cli._demo import run_demo

        chosen = {"sequences": sequences, "residues": residues}
        run_demo(budget, device, {name: size for name, size in chosen.items() if size}, show_code=code)


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except SnugfitError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(_OVER_BUDGET if isinstance(error, BudgetError) else _BAD_INPUT) from None


def main() -> None:
    app(prog_name="snugfit")
