"""The model that MODEL names, and calls of it at the sizes that were chosen."""

import difflib
import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.internal.plugins import manager
from snugfit.plugin import ModelSource
from snugfit_cli._terminal.failures import blamed_on
from snugfit_cli._terminal.options import MODEL_FORMS, Request
from snugfit_cli._terminal.output import working
from snugfit_cli._workloads.inputs import UNCHOSEN, Arguments, filled, tensors_of, with_shapes, with_tensors

_PROVIDERS = {
    "hf:": ("snugfit-transformers", "plugins/transformers"),
    "timm:": ("snugfit-models", "plugins/models"),
    "torchvision:": ("snugfit-models", "plugins/models"),
    "evoformer": ("snugfit-models", "plugins/models"),
}
# Models check their ids and masks, which a trace can follow only with values. Larger inputs are not made.
_REAL_INPUT_BYTES = 64 << 20
_FIRST_LENGTH = 64
_HUB = "//huggingface.co/"
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".onnx", ".gguf")


def find_source(name: str, trust_remote_code: bool = False) -> ModelSource:
    with working(f"Finding {name}"), blamed_on(f"Finding {name}"):
        source: ModelSource | None = manager().hook.snugfit_model_source(name=name)
        if source is None:
            raise SnugfitError(_unknown(name))
        return source.with_remote_code() if trust_remote_code and source.with_remote_code else source


def _unknown(name: str) -> str:
    prefix, colon, rest = name.partition(":")
    if prefix + colon in _PROVIDERS:
        distribution, folder = _PROVIDERS[prefix + colon]
        return (
            f"{name} needs the plugin {distribution}, which is not loaded; `snugfit plugins` shows what is. "
            f"To install it, run `pip install ./{folder}` in a clone of the snugfit repository."
        )
    if (hint := _for_a_path(prefix, rest)) is not None:
        return hint
    known = {**{each: each for each in _PROVIDERS}, "huggingface:": "hf:"}
    close = [known[each] + rest for each in difflib.get_close_matches(prefix.lower() + colon, known, n=1)]
    if not close and not colon:
        close = [f"{each}:{name}" for each in (["hf"] if "/" in name else ["hf", "timm", "torchvision"])]
    problem = f"No module or model source is named {prefix!r}." if colon else f"Unknown model {name!r}."
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    return f"{problem}{hint} MODEL is {MODEL_FORMS}."


def _for_a_path(place: str, attribute: str) -> str | None:
    """What to type instead of a file or a page that is no model source."""
    if place == "https" and attribute.startswith(_HUB):
        name = "/".join(attribute.removeprefix(_HUB).strip("/").split("/")[:2])
        return f"MODEL is a name, and not an address. Did you mean hf:{name}?"
    if os.path.isfile(f"{place}.py"):
        return f"A file is named with its ending. Did you mean {place}.py:{attribute or 'FACTORY'}?"
    write = "Write a function that returns the model and its inputs, and name it as file.py:function."
    if place.endswith(_CHECKPOINTS):
        return f"{place} holds weights, and snugfit needs the model's code. {write}"
    if place.endswith(".ipynb"):
        return f"A notebook cannot be imported. {write}"
    if os.path.isdir(place) and not attribute:
        if os.path.isfile(os.path.join(place, "config.json")):
            return f"{place} is a folder. Did you mean hf:{place}?"
        return f"{place} is a folder, with no config.json for hf:. MODEL is {MODEL_FORMS}."
    return None


@dataclass(frozen=True)
class Workload:
    request: Request
    source: ModelSource
    sizes: Mapping[str, int]
    device: torch.device
    """The one that the figures are for. The model may be on the meta device meanwhile."""
    model: torch.nn.Module

    @property
    def has_labels(self) -> bool:
        wants_loss = self.request.train or "loss" in (self.request.outputs or ())
        return wants_loss and self.source.make_labels is not None

    def grad_mode(self) -> AbstractContextManager[Any]:
        return torch.enable_grad() if self.request.train else torch.no_grad()

    def inputs(self, device: torch.device | str, sizes: Mapping[str, int] | None = None) -> Arguments:
        with blamed_on("Making the inputs"), torch.device(device):
            torch.manual_seed(0)
            args, kwargs = self.source.make_inputs({**self.sizes, **(sizes or {})})
            if self.has_labels and self.source.make_labels:
                kwargs = {**self.source.make_labels(args, kwargs), **kwargs}
            if not args and not kwargs and inspect.signature(self.model.forward).parameters:
                raise SnugfitError(
                    f"{self.request.model} has no example inputs. Give their shapes, as in --input "
                    "1x3x224x224 or --input 1x512:int64, or have the factory return (model, args)."
                )
            return with_tensors((args, kwargs), self._cast)

    def stand_ins(self, sizes: Mapping[str, int] | None = None) -> Arguments:
        """Inputs to trace with. They take little memory, however large they are."""
        arguments = self.inputs("meta", sizes)
        home = next(
            (each.device for each in self.model.parameters() if not each.is_meta), torch.device("cpu")
        )
        if sum(each.nbytes for _, each in tensors_of(arguments)) <= _REAL_INPUT_BYTES:
            return self.inputs(home, sizes)

        def with_values(each: torch.Tensor) -> torch.Tensor:
            is_needed = not each.is_floating_point() and each.nbytes <= _REAL_INPUT_BYTES
            return filled(each.shape, each.dtype, is_mask=True) if is_needed else each

        with home:
            return with_tensors(arguments, with_values)

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        """An input that the user gave a dtype keeps it."""
        typed = {each.dtype for each in self.request.inputs}
        if self.request.dtype is None or not tensor.is_floating_point() or dtype_name(tensor.dtype) in typed:
            return tensor
        return tensor.detach().to(getattr(torch, self.request.dtype)).requires_grad_(tensor.requires_grad)

    def heading(self, *, without: Sequence[str] = ()) -> list[str]:
        count, dtype = self._parameters()
        mode = "a training step" if self.request.train else "inference"
        sizes = " ".join(f"{name}={size}" for name, size in self.sizes.items() if name not in without)
        call = ", ".join(filter(None, [mode, "with labels" * self.has_labels, sizes]))
        weights = f"{_count(count)} parameters{f' in {dtype}' if dtype else ''}"
        return [f"{self.request.model}: {type(self.model).__name__}, {weights}", call[0].upper() + call[1:]]

    def data(self) -> dict[str, Any]:
        count, dtype = self._parameters()
        return {
            "model": self.request.model,
            "parameters": count,
            "dtype": dtype,
            "device": str(self.device),
            "train": self.request.train,
            "sizes": dict(self.sizes),
            "outputs": self.request.outputs,
        }

    def _parameters(self) -> tuple[int, str | None]:
        parameters = list(self.model.parameters())
        largest = max(parameters, key=torch.numel, default=None)
        return sum(map(torch.numel, parameters)), None if largest is None else dtype_name(largest.dtype)


def prepare(
    request: Request,
    device: torch.device,
    *,
    real: bool = False,
    pretrained: bool = False,
    along: Sequence[str] | None = None,
) -> Workload:
    """Unless `real`, the weights take no memory. The sizes `along`, or the default one, need no value."""
    source = find_source(request.model, request.trust_remote_code)
    if request.inputs:
        with blamed_on("Making the inputs"):
            source = with_shapes(source, request.inputs)
    free = () if along is None else along or [default_length(source)]
    # A source with no sizes may be one that refuses to build, which says more than a complaint about sizes.
    sizes = _sizes(request, source, free) if source.sizes else None
    model = _model(request, source, device if real else None, pretrained)
    return Workload(request, source, sizes or _sizes(request, source, free), device, model)


def default_length(source: ModelSource) -> str:
    return source.length or next(reversed(list(source.sizes)), "")


def _model(request: Request, source: ModelSource, device: torch.device | None, pretrained: bool) -> Any:
    torch.manual_seed(0)
    if pretrained and source.load is not None:
        # With no spinner: a library shows its own progress as it downloads.
        with blamed_on(f"Loading the weights of {request.model}", "--random-weights needs none."):
            model = source.load()
    else:
        with (
            working("Building the model"),
            blamed_on(f"Building {request.model}"),
            device or torch.device("meta"),
        ):
            model = source.build()
    with blamed_on(f"Moving {request.model} to {device or request.dtype}"):
        if request.dtype is not None:
            model.to(getattr(torch, request.dtype))
        if device is not None:
            model.to(device)
    model.zero_grad()
    return model.train(request.train)


def _sizes(request: Request, source: ModelSource, free: Sequence[str]) -> dict[str, int]:
    for name in (*request.sizes, *filter(None, free)):
        if name not in source.sizes:
            own = ", ".join(f"{each}={size or '?'}" for each, size in source.sizes.items())
            hint = f"Its sizes are {own}." if own else "Give its inputs' shapes with --input."
            raise SnugfitError(f"{request.model} has no size named {name!r}. {hint}")
    sizes = {**source.sizes, **request.sizes}
    for name, size in sizes.items():
        if size == UNCHOSEN and name not in free:
            raise SnugfitError(f"--input names the size {name!r}. Give its value, as in --size {name}=512.")
        if size > source.max_sizes.get(name, size) and not request.ignore_max:
            raise SnugfitError(
                f"{name}={size} is more than the {source.max_sizes[name]} that {request.model} says it "
                "takes. If its positions are rotary, or otherwise not a table, pass --ignore-max."
            )
    return {name: size or _FIRST_LENGTH for name, size in sizes.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _count(number: int) -> str:
    for scale, unit in ((10**9, "billion"), (10**6, "million")):
        if number >= scale:
            return f"{number / scale:.4g} {unit}" if number >= 100 * scale else f"{number / scale:.3g} {unit}"
    return f"{number:,}"
