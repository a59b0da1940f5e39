"""The model that MODEL names, and calls of it at the sizes that were chosen."""

import difflib
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.internal.plugins import manager
from snugfit.plugin import ModelSetup, ModelSource
from snugfit_cli._terminal.choices import MATRICES_ONLY, quantisations
from snugfit_cli._terminal.failures import blamed_on
from snugfit_cli._terminal.options import MODEL_FORMS, Request
from snugfit_cli._terminal.output import working
from snugfit_cli._workloads.imports import deferring_imports
from snugfit_cli._workloads.inputs import UNCHOSEN, Arguments, filled, tensors_of, with_shapes, with_tensors
from snugfit_cli._workloads.layers import shorten

_PROVIDERS = {
    "hf:": ("snugfit-transformers", "plugins/transformers"),
    "diffusers:": ("snugfit-diffusers", "plugins/diffusers"),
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
    with working(f"Finding {name}"), blamed_on(f"Finding {name}"), deferring_imports():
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
        for file, prefix in (("model_index.json", "diffusers:"), ("config.json", "hf:")):
            if os.path.isfile(os.path.join(place, file)):
                return f"{place} is a folder. Did you mean {prefix}{place}?"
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
    parameters: int
    dtype: torch.dtype | None
    """Both are of the model as it was built, before it was shortened or adapted."""
    repeats: Mapping[str, int] = field(default_factory=dict)
    """If it was shortened: for each layer that stays, by its path, how many layers it stands for."""
    wants_gradients: bool = True
    """False traces only the forward pass of a training step."""

    @property
    def setup(self) -> ModelSetup:
        return _setup(self.request, self.dtype)

    @property
    def skipped_layers(self) -> int:
        return sum(self.repeats.values()) - len(self.repeats)

    def layer_of(self, path: str) -> str | None:
        return next((each for each in self.repeats if f"{path}.".startswith(f"{each}.")), None)

    def weights(self, *, buffers: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
        """Those of the whole model: a weight comes once for each layer that its own stands for."""
        for path, each in self.model.named_buffers() if buffers else self.model.named_parameters():
            yield from [(path, each)] * self.repeats.get(self.layer_of(path) or "", 1)

    @property
    def has_labels(self) -> bool:
        wants_loss = self.request.train or "loss" in (self.request.outputs or ())
        return wants_loss and self.source.make_labels is not None

    @property
    def advised_outputs(self) -> tuple[str, ...] | None:
        """A training step needs only its loss, and logits that are returned must exist whole."""
        return self.request.outputs or (("loss",) if self.has_labels else None)

    def grad_mode(self) -> AbstractContextManager[Any]:
        return torch.enable_grad() if self.request.train and self.wants_gradients else torch.no_grad()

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
        quantisation, rank = self.setup.quantisation, self.request.lora
        way = [f"LoRA of rank {rank}" * bool(rank), f"{quantisation.label} weights" if quantisation else ""]
        call = ", ".join(filter(None, [mode, *way, "with labels" * self.has_labels, sizes]))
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
            "lora": self.request.lora,
            "quantise": self.request.quantise,
        }

    def _parameters(self) -> tuple[int, str | None]:
        return self.parameters, None if self.dtype is None else dtype_name(self.dtype)


def source_of(request: Request) -> ModelSource:
    source = find_source(request.model, request.trust_remote_code)
    if source.others and (request.train or request.inputs):
        raise SnugfitError(
            f"{request.model} is a pipeline, which takes neither --train, --lora nor --input. Choose its "
            "sizes with --size. To train one of its models, name a factory of that, as file.py:function."
        )
    if source.others and request.outputs:
        raise SnugfitError(
            f"{request.model} is a pipeline, whose results --outputs cannot choose. Leave it out."
        )
    if request.inputs:
        with blamed_on("Making the inputs"):
            source = with_shapes(source, request.inputs)
    return source


def prepare(
    request: Request,
    device: torch.device,
    *,
    real: bool = False,
    pretrained: bool = False,
    along: Sequence[str] | None = None,
    source: ModelSource | None = None,
    short: bool = False,
) -> Workload:
    """Unless `real`, the weights take no memory. The sizes `along`, or the default one, need no value.

    If `short`, one layer of each kind stands for the others.
    """
    source = source or source_of(request)
    free = () if along is None else along or default_lengths(source)
    # A source with no sizes may be one that refuses to build, which says more than a complaint about sizes.
    sizes = _sizes(request, source, free) if source.sizes else None
    model = _model(request, source, device if real else None, pretrained)
    largest = max(model.parameters(), key=torch.numel, default=None)
    count, dtype = sum(map(torch.numel, model.parameters())), None if largest is None else largest.dtype
    repeats = shorten(model) if short else {}
    _adapt(request, source, model, dtype)
    sizes = sizes or _sizes(request, source, free)
    return Workload(request, source, sizes, device, model, count, dtype, repeats)


def _setup(request: Request, dtype: torch.dtype | None) -> ModelSetup:
    quantisation = None if request.quantise == "none" else quantisations()[request.quantise]
    return ModelSetup(
        dtype=dtype or torch.float32, train=request.train, lora_rank=request.lora, quantisation=quantisation
    )


def _adapt(request: Request, source: ModelSource, model: torch.nn.Module, dtype: torch.dtype | None) -> None:
    if request.lora or request.quantise != "none":
        if source.adapt is None:
            raise SnugfitError(
                f"{request.model} takes neither --lora nor --quantise, as hf: models do. Name a factory, "
                "as file.py:function, that adds the adapters or quantises the model itself."
            )
        with blamed_on(f"Adapting {request.model}"):
            source.adapt(model, _setup(request, dtype))
    for each in model.parameters() if request.optimizer in MATRICES_ONLY else ():
        each.requires_grad_(each.requires_grad and each.ndim == 2)


def default_lengths(source: ModelSource) -> list[str]:
    return (source.length or next(reversed(list(source.sizes)), "")).split(",")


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
            # A library's own `to` may advise loading in that dtype instead, as the printed call does.
            (torch.nn.Module if source.code else type(model)).to(model, getattr(torch, request.dtype))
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
