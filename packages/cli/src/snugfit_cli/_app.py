"""The commands and their options. Each imports its work when it runs, so that `--help` needs no torch."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from snugfit.internal.text import parse_size
from snugfit_cli._commands.cache import cache
from snugfit_cli._commands.plugins import plugins
from snugfit_cli._commands.watch import watch
from snugfit_cli._terminal import options as opt
from snugfit_cli._terminal.group import Commands
from snugfit_cli._terminal.output import Report, check_writable, deliver, working
from snugfit_cli._terminal.shapes import parse_mesh

app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Help drawn by rich imports a Markdown parser, and takes twice as long.
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"snugfit {version('snugfit-cli')} (torch {version('torch')})")
        raise typer.Exit


@app.callback(epilog="Start with: snugfit estimate hf:openai-community/gpt2 --card T4 --train")
def snugfit(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    traceback: Annotated[
        bool, Option("--traceback", help="With any command: show an error in full.")
    ] = False,
) -> None:
    """Fit an unmodified PyTorch model into a memory budget."""


def _work(command: str, *args: Any, **kwargs: Any) -> Report:
    """Each command's work is the function of its name, in the module of its name."""
    with working("Importing torch"):
        module = import_module(f"snugfit_cli._commands.{command}")
    return getattr(module, command)(*args, **kwargs)  # type: ignore[no-any-return]


@app.command()
@opt.with_request()
def estimate(
    request: opt.Request,
    device_memory: opt.DeviceMemory = None,
    check: Annotated[
        bool | None,
        Option("--check/--no-check", help="Check all advice by planning, or none.", show_default="if quick"),
    ] = None,
    as_json: opt.Json = False,
    html: opt.Html = None,
) -> None:
    """Say whether a model fits, and what would help.

    It itemises the memory and gives a line to paste. It needs no weights and no GPU.
    """
    _check_size(device_memory, "--device-memory")
    deliver(lambda: _work("estimate", request, device_memory, check), as_json, html, request.model)


@app.command()
@opt.with_request()
def plan(
    request: opt.Request,
    budget: opt.Budget = "auto",
    device_memory: opt.DeviceMemory = None,
    code: opt.Code = False,
    as_json: opt.Json = False,
    html: opt.Html = None,
) -> None:
    """Show how a call would run within a budget.

    It needs no weights and no GPU.
    """
    budget = opt.checked_budget(budget)
    _check_size(device_memory, "--device-memory")
    deliver(lambda: _work("plan", request, budget, device_memory, code), as_json, html, request.model)


@app.command()
@opt.with_request("card", "optimizer")
def run(
    request: opt.Request,
    budget: opt.Budget = "auto",
    random_weights: Annotated[
        bool, Option("--random-weights", help="Do not fetch or load pretrained weights.")
    ] = False,
    code: opt.Code = False,
    as_json: opt.Json = False,
    html: opt.Html = None,
) -> None:
    """Compare eager and fitted runs: memory, time and error."""
    budget = opt.checked_budget(budget)
    deliver(lambda: _work("run", request, budget, not random_weights, code), as_json, html, request.model)


@app.command()
@opt.with_request("optimizer")
def limit(
    request: opt.Request,
    budget: Annotated[
        str, Option(metavar="SIZE", help="What a call may allocate beyond weights and inputs, as in 3GiB.")
    ],
    along: Annotated[
        str | None,
        Option(
            metavar="NAMES", help="The size to grow, or several: height,width.", show_default="the length"
        ),
    ] = None,
    confirm: Annotated[
        bool, Option("--confirm", help="Really run both lengths, measured, and on CUDA under a memory cap.")
    ] = False,
    as_json: opt.Json = False,
) -> None:
    """Find the longest input that fits, eager and fitted."""
    _check_size(budget, "--budget")
    names = (along or "").replace(",", " ").split()
    deliver(lambda: _work("limit", request, budget, names, confirm), as_json)


@app.command()
@opt.with_request("outputs", device=(opt.DeviceKind, "cuda"))
def shard(
    request: opt.Request,
    mesh: Annotated[str, Option(metavar="SHAPE", help="The devices along each axis, as in 8 or 2x4.")],
    budget: Annotated[
        str | None, Option(metavar="SIZE", help="All tensors on one device.", show_default="no limit")
    ] = None,
    device_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Take the budget from each card's size.", show_default=False)
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="PATH", help="Write the plan, for snugfit.shard.", show_default=False)
    ] = None,
    as_json: opt.Json = False,
) -> None:
    """Plan a model over a mesh of devices.

    It needs no weights and no GPU.
    """
    shape = parse_mesh(mesh)
    _check_size(budget, "--budget")
    _check_size(device_memory, "--device-memory")
    check_writable(save, "--save")
    deliver(lambda: _work("shard", request, shape, budget, device_memory, save), as_json)


app.command()(watch)
app.command()(plugins)
app.command()(cache)


@app.command()
def demo(
    budget: Annotated[
        str | None, Option(help="A size such as 60MiB, or min.", show_default="a third of eager's peak")
    ] = None,
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N.", show_default="cuda if there is one")
    ] = None,
    sequences: Annotated[
        int | None, Option(min=1, help="Rows of the alignment.", show_default="64; 128 on CUDA")
    ] = None,
    residues: Annotated[
        int | None, Option(min=1, help="Length of the protein.", show_default="128; 384 on CUDA")
    ] = None,
    code: opt.Code = False,
    as_json: opt.Json = False,
) -> None:
    """Run an Evoformer block eagerly, and fitted to a budget."""
    checked = None if budget is None else opt.checked_budget(budget)
    sizes = {name: size for name, size in (("sequences", sequences), ("residues", residues)) if size}
    deliver(lambda: _work("demo", checked, device, sizes, code), as_json)


def _check_size(value: str | None, option: str) -> None:
    if value is not None:
        parse_size(value, what=option)


def main() -> None:
    app(prog_name="snugfit")
