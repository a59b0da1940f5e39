"""The commands and their options. Each imports its work when it runs, so that `--help` needs no torch."""

import atexit
import gc
import sys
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

_OBJECTS_BETWEEN_COLLECTIONS = 2_000_000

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
    host_memory: opt.HostMemory = None,
    check: Annotated[
        bool | None,
        Option("--check/--no-check", help="Check all advice by planning, or none.", show_default="if quick"),
    ] = None,
    as_json: opt.Json = False,
    html: opt.Html = None,
) -> None:
    """Say whether a model fits, and what would help.

    It itemises the memory, compares the ways to run the model, and gives the call to paste.
    It needs no weights and no GPU.
    """
    _check_size(device_memory, "--device-memory")
    _check_size(host_memory, "--host-memory")
    asked = request, device_memory, host_memory, check, html is not None
    deliver(lambda: _work("estimate", *asked), as_json, html, request.model)


@app.command()
@opt.with_request()
def plan(
    request: opt.Request,
    budget: opt.Budget = "auto",
    device_memory: opt.DeviceMemory = None,
    host_memory: opt.HostMemory = None,
    code: opt.Code = False,
    as_json: opt.Json = False,
    html: opt.Html = None,
) -> None:
    """Show how a call would run within a budget.

    It needs no weights and no GPU.
    """
    budget = opt.checked_budget(budget)
    _check_size(device_memory, "--device-memory")
    _check_size(host_memory, "--host-memory")
    asked = request, budget, device_memory, host_memory, code, html is not None
    deliver(lambda: _work("plan", *asked), as_json, html, request.model)


@app.command()
@opt.with_request("card", "optimizer", "lora", "quantise")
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
    """Compare eager and fitted runs: memory, time and error.

    hf: and timm: models load their pretrained weights; torchvision: models have random ones. A training step
    starts from the scalars among the results, or else from half the sum of their squares, and takes no
    optimizer step. If eager runs out of memory, or on the CPU would, the fitted run is still reported.
    """
    budget = opt.checked_budget(budget)
    deliver(lambda: _work("run", request, budget, not random_weights, code), as_json, html, request.model)


@app.command()
@opt.with_request()
def limit(
    request: opt.Request,
    budget: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="What a call may allocate beyond weights and inputs, as in 3GiB.",
            show_default="the whole card",
        ),
    ] = None,
    device_memory: opt.DeviceMemory = None,
    host_memory: opt.HostMemory = None,
    along: Annotated[
        str | None,
        Option(
            metavar="NAMES", help="The size to grow, or several: height,width.", show_default="the length"
        ),
    ] = None,
    confirm: Annotated[
        bool, Option("--confirm", help="Really run both lengths, measured, and on CUDA under a memory cap.")
    ] = False,
    mesh: Annotated[
        str | None,
        Option(
            metavar="SHAPE",
            help="Spread one input over devices, as in 4 or 2x4. --budget is then for all tensors on each.",
            show_default=False,
        ),
    ] = None,
    as_json: opt.Json = False,
) -> None:
    """Find the longest input that fits, eager and fitted.

    By default it grows tokens, samples, residues, frames or a picture's sides where the model has them, else
    the second axis of a sequence, and otherwise the batch.
    """
    _check_size(budget, "--budget")
    _check_size(device_memory, "--device-memory")
    _check_size(host_memory, "--host-memory")
    names = (along or "").replace(",", " ").split()
    if mesh is not None:
        opt.check_mesh_alone(confirm, host_memory)
        shape = parse_mesh(mesh)
        deliver(lambda: _work("limit_on_mesh", request, shape, budget, device_memory, names), as_json)
    deliver(lambda: _work("limit", request, budget, device_memory, host_memory, names, confirm), as_json)


@app.command()
@opt.with_request("outputs", "quantise", device=(opt.DeviceKind, "cuda"))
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


@app.command()
@opt.with_request("card", "lora", "quantise", "train", optimizer=(opt.Optimizer, "adamw"))
def trial(
    request: opt.Request,
    budget: Annotated[
        str | None, Option(metavar="SIZE", help="All tensors on one device.", show_default="FSDP2's peak")
    ] = None,
    one_batch: Annotated[
        bool, Option("--one-batch", help="Split one batch over the ranks, and not give each its own.")
    ] = False,
    as_json: opt.Json = False,
) -> None:
    """Check and time training on several GPUs, beside FSDP2.

    Start it as `torchrun --nproc-per-node 8 -m snugfit_cli trial MODEL`. The weights are random.
    """
    _check_size(budget, "--budget")
    deliver(lambda: _work("trial", request, budget, one_batch), as_json)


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
    """Importing torch and a library makes so many objects that the collector would take seconds.

    It stays as it is for the commands that measure real tensors.
    """
    if {"estimate", "plan", "limit"}.intersection(sys.argv[1:2]) and "--confirm" not in sys.argv:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    app(prog_name="snugfit")
