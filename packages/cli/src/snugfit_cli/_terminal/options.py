"""The options that several commands share, and their checked form. Nothing here imports torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from snugfit import SnugfitError
from snugfit.internal.text import parse_size
from snugfit_cli._terminal.choices import checked_optimizer, checked_quantisation
from snugfit_cli._terminal.shapes import Input, parse_dtype, parse_input, parse_sizes

Command = Callable[..., None]

MODEL_FORMS = (
    "file.py:factory, package.module:factory, hf:NAME, diffusers:NAME, "
    "timm:NAME, torchvision:NAME or evoformer"
)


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
        "--input",
        "-i",
        metavar="SHAPE",
        help="An input, as in 1x3x224x224 or ids=1x512:int64; 1xNxN names a size N. The default name and "
        "dtype are those of the model's own input in that place, or else float32. Repeatable.",
    ),
]
Dtype = Annotated[
    str | None,
    _option(
        "--dtype",
        metavar="DTYPE",
        help="Cast the model and its floating inputs, as to bf16.",
        show_default="its own",
    ),
]
Device = Annotated[
    str | None,
    _option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.", show_default="cuda if there is one"),
]
DeviceKind = Annotated[str, Option(metavar="KIND", help="The kind to plan for: cuda or cpu.")]
Train = Annotated[
    bool, _option("--train", help="A training step. An hf: model gets labels if its task is known.")
]
Optimizer = Annotated[
    str | None,
    _option(
        "--optimizer",
        metavar="NAME",
        help="adamw, adam, sgd (with momentum), adafactor, muon (which trains only matrices), rmsprop, "
        "adagrad or none; with snugfit-bitsandbytes, adamw8bit, adam8bit or lion8bit. Implies --train.",
        show_default="adamw",
    ),
]
Lora = Annotated[
    int | None,
    _option(
        "--lora",
        min=0,
        metavar="RANK",
        help="Train LoRA adapters of this rank on all linear layers, as peft does. 0 is full fine-tuning. "
        "Implies --train.",
    ),
]
Quantise = Annotated[
    str | None,
    _option(
        "--quantise",
        "--quantize",
        metavar="KIND",
        help="Quantise the linear layers, as bitsandbytes does: nf4 (or 4bit), fp4, int8 (or 8bit), none.",
    ),
]
HostMemory = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="The host's RAM, as in 64GiB, for comparing ways.",
        show_default="what is free here; any, for a card that is not here",
    ),
]
Outputs = Annotated[
    list[str] | None,
    _option(
        "--outputs",
        metavar="FIELDS",
        help="Keep only these fields of the result. With loss, an hf: model gets labels and no cache.",
    ),
]
IgnoreMax = Annotated[
    bool,
    _option(
        "--ignore-max",
        help="Allow sizes past the model's stated maximum. One with a table of positions then fails if run.",
    ),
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
        help="The GPU to answer for, as in T4, 4090 or nvidia-smi's name. It need not be here. One that "
        "comes in two sizes is the smaller, unless the name says, as A100-80GB does.",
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
    lora: int = 0
    quantise: str = "none"
    names_a_way: bool = False
    """The user has said how it is to be trained or stored, so the command does not choose."""


def _request(
    model: Model,
    card: Card = None,
    size: Sizes = None,
    inputs: Inputs = None,
    dtype: Dtype = None,
    device: Device = None,
    train: Train = False,
    optimizer: Optimizer = None,
    lora: Lora = None,
    quantise: Quantise = None,
    outputs: Outputs = None,
    ignore_max: IgnoreMax = False,
    trust: Trust = False,
) -> Request:
    """Checks all that can be checked before the seconds that importing torch takes."""
    if dtype is not None and "float" not in (dtype := parse_dtype(dtype, "--dtype")):
        raise SnugfitError(f"--dtype must be a floating type, such as bf16, but got {dtype}.")
    train = train or lora is not None
    chosen = checked_optimizer(optimizer or ("adamw" if train else "none"))
    kind = checked_quantisation(quantise) if quantise is not None else "none"
    fields = tuple(name for each in outputs or () for name in each.replace(",", " ").split())
    shapes = parse_sizes(size or ()), [parse_input(each) for each in inputs or ()]
    train = train or chosen != "none"
    if train and kind != "none" and not lora:
        raise SnugfitError(
            f"--quantise {quantise} freezes the weights, so there is nothing to train. Add adapters, as in "
            "--lora 16, or leave out --train."
        )
    plain = Request(model, *shapes, dtype, device, train, chosen, fields or None, ignore_max, trust, card)
    is_named = (optimizer, lora, quantise) != (None, None, None)
    return replace(plain, lora=lora or 0, quantise=kind, names_a_way=is_named)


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


def check_one_question(has_budget: bool, device_memory: str | None, host_memory: str | None) -> None:
    """A budget is for a call's own tensors. The sizes of the card and the host ask about everything."""
    if has_budget and device_memory is not None:
        raise SnugfitError("Give --budget or --device-memory, not both. With a budget, --card names the GPU.")
    if has_budget and host_memory is not None:
        raise SnugfitError("--host-memory is for comparing ways on a whole card. Leave it out, or --budget.")


def check_mesh_alone(confirm: bool, host_memory: str | None) -> None:
    if confirm or host_memory is not None:
        raise SnugfitError(
            "--mesh takes neither --confirm nor --host-memory. `snugfit trial` runs on a mesh."
        )
