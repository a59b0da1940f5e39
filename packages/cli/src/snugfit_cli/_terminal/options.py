"""The options that several commands share, and their checked form. Nothing here imports torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from snugfit import SnugfitError
from snugfit.internal.text import parse_size
from snugfit_cli._terminal.shapes import Input, parse_dtype, parse_input, parse_sizes

Command = Callable[..., None]

OPTIMIZERS = ("adamw", "adam", "sgd", "none")
MODEL_FORMS = "file.py:factory, package.module:factory, hf:NAME, timm:NAME, torchvision:NAME or evoformer"


def _option(*names: str, **settings: Any) -> Any:
    return Option(*names, **{"show_default": False, **settings})


Model = Annotated[str, Argument(metavar="MODEL", help=f"{MODEL_FORMS}.", show_default=False)]
Sizes = Annotated[
    list[str] | None,
    _option("--size", "-s", metavar="NAME=N", help="An input size, as in tokens=4096. Repeatable."),
]
Inputs = Annotated[
    list[str] | None,
    _option(
        "--input", "-i", metavar="SHAPE", help="An input, as in 1x3x224x224 or ids=1x512:int64. Repeatable."
    ),
]
Dtype = Annotated[
    str | None,
    _option("--dtype", metavar="DTYPE", help="Cast the model, as to bf16.", show_default="its own"),
]
Device = Annotated[
    str | None,
    _option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.", show_default="cuda if there is one"),
]
DeviceKind = Annotated[str, Option(metavar="KIND", help="The kind to plan for: cuda or cpu.")]
Train = Annotated[bool, _option("--train", help="A training step: the forward and backward passes.")]
Optimizer = Annotated[
    str | None,
    _option(
        "--optimizer", metavar="NAME", help=f"{', '.join(OPTIMIZERS)}. Implies --train.", show_default="adamw"
    ),
]
Outputs = Annotated[
    list[str] | None,
    _option("--outputs", metavar="FIELDS", help="Keep only these fields of the result, as in loss."),
]
IgnoreMax = Annotated[
    bool, _option("--ignore-max", help="Allow sizes past the model's stated maximum of positions.")
]
Trust = Annotated[bool, _option("--trust-remote-code", help="Run the code in a model's repository.")]
DeviceMemory = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="The card's size, as in 24GiB.",
        show_default="that of --card, or what is free here",
    ),
]
Card = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The GPU to answer for, as in T4 or RTX4090. It need not be here.",
        show_default="the one here, or H100",
    ),
]
Budget = Annotated[
    str, Option(metavar="SIZE", help="What a call may allocate beyond weights and inputs: 3GiB, min or auto.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
Html = Annotated[
    Path | None, Option(metavar="PATH", help="Also write the memory picture as a page.", show_default=False)
]
Code = Annotated[bool, Option("--code", help="Also print the generated code.")]


@dataclass(frozen=True)
class Request:
    """Which model, and what call of it."""

    model: str
    sizes: Mapping[str, int] = field(default_factory=dict)
    inputs: Sequence[Input] = ()
    dtype: str | None = None
    device: str | None = None
    train: bool = False
    optimizer: str = "none"
    outputs: tuple[str, ...] | None = None
    ignore_max: bool = False
    trust_remote_code: bool = False
    card: str | None = None


def _request(
    model: Model,
    card: Card = None,
    size: Sizes = None,
    inputs: Inputs = None,
    dtype: Dtype = None,
    device: Device = None,
    train: Train = False,
    optimizer: Optimizer = None,
    outputs: Outputs = None,
    ignore_max: IgnoreMax = False,
    trust: Trust = False,
) -> Request:
    """Checks all that can be checked before the seconds that importing torch takes."""
    if dtype is not None and "float" not in (dtype := parse_dtype(dtype, "--dtype")):
        raise SnugfitError(f"--dtype must be a floating type, such as bf16, but got {dtype}.")
    chosen = (optimizer or ("adamw" if train else "none")).lower()
    if chosen not in OPTIMIZERS:
        raise SnugfitError(f"Unknown --optimizer {optimizer!r}. Choose from {', '.join(OPTIMIZERS)}.")
    fields = tuple(name for each in outputs or () for name in each.replace(",", " ").split())
    shapes = parse_sizes(size or ()), [parse_input(each) for each in inputs or ()]
    train = train or chosen != "none"
    return Request(model, *shapes, dtype, device, train, chosen, fields or None, ignore_max, trust, card)


def with_request(*without: str, **others: tuple[Any, Any]) -> Callable[[Command], Command]:
    """Gives a command the options of a `Request`, in place of its first parameter, which receives them.

    `others` gives an option another annotation and default."""
    shared = {name: each for name, each in signature(_request).parameters.items() if name not in without}
    for name, (annotation, default) in others.items():
        shared[name] = shared[name].replace(annotation=annotation, default=default)

    def decorate(command: Command) -> Command:
        @wraps(command, assigned=("__name__", "__doc__"))
        def run(**given: Any) -> None:
            command(_request(**{name: given.pop(name) for name in shared}), **given)

        model, *options = shared.values()
        own = list(signature(command).parameters.values())[1:]
        parameters = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in (model, *own, *options)]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def checked_budget(budget: str) -> str:
    if (word := budget.strip().lower()) in ("auto", "min"):
        return word
    parse_size(budget, what="--budget")
    return budget
