"""A model from a Hub repository or a folder. Until weights are asked for, only its configuration is read."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import logging

from snugfit import SnugfitError
from snugfit.plugin import ModelSource
from snugfit_transformers._adapters import TRAINER_NOTE, adapt, loading_code
from snugfit_transformers._inputs import inputs_for, length_of, max_sizes_of
from snugfit_transformers._labels import labels_for

_HUB = "https://huggingface.co/"
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


def source_for(name: str, *, trusted: bool = False) -> ModelSource:
    name = os.path.expanduser(name)  # A shell leaves the ~ of hf:~/model alone.
    if name.startswith(_HUB):
        name = "/".join(name.removeprefix(_HUB).strip("/").split("/")[:2])
    if not name:
        raise SnugfitError("After hf: give a Hub name, as in hf:openai-community/gpt2, or a folder.")
    if os.path.isdir(name) and not Path(name, "config.json").is_file():
        raise SnugfitError(f"The folder {name} has no config.json. Give one that save_pretrained wrote.")
    if name.startswith((".", "/")) and not Path(name).exists():
        raise SnugfitError(
            f"There is no folder {name}. After hf: give one with a config.json, or a Hub name."
        )
    with _reading(name):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(name)
    own_code = settings.get("auto_map") or {}
    is_foreign = own_code and settings.get("model_type") not in transformers.CONFIG_MAPPING
    needs_trust = is_foreign or _names_a_hub_kernel(settings)
    with_remote_code = partial(source_for, name, trusted=True) if own_code or needs_trust else None
    if needs_trust and not trusted:
        refuse = partial(_refuse_remote_code, name)
        return ModelSource(build=refuse, sizes={}, make_inputs=refuse, with_remote_code=with_remote_code)
    with _reading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusted)
        cls = (trusted and _remote_class(name, config, own_code)) or _model_class(name, config)
    dtype = config.dtype or torch.float32

    def build() -> torch.nn.Module:
        # It makes the weights in their own dtype from the start, and leaves rotary tables in float32.
        model: torch.nn.Module = cls._from_config(config, dtype=dtype)
        return _with_loss_named(model).eval()

    def load() -> torch.nn.Module:
        with _bars_on_a_terminal_only():
            model: torch.nn.Module = cls.from_pretrained(
                name, config=config, dtype=dtype, trust_remote_code=trusted
            )
        return _with_loss_named(model)

    folder = Path(name)
    has_weights = not folder.is_dir() or any(any(folder.glob(each)) for each in _WEIGHT_FILES)
    sizes, make_inputs = inputs_for(cls, config, dtype)
    return ModelSource(
        build=build,
        sizes=sizes,
        make_inputs=make_inputs,
        length=length_of(sizes),
        max_sizes=max_sizes_of(config, sizes),
        make_labels=labels_for(cls, config),
        load=load if has_weights and not folder.is_file() else None,
        with_remote_code=with_remote_code,
        adapt=adapt,
        code=partial(loading_code, name, cls, config, trusted),
        training_note=TRAINER_NOTE,
    )


def _with_loss_named(model: torch.nn.Module) -> torch.nn.Module:
    """transformers reads the loss from the class's name. For GPT-2 it takes this one, with a warning."""
    if getattr(model, "loss_type", "") is None:
        vars(model)["loss_type"] = "ForCausalLM"
    return model


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise SnugfitError(
            f"The configuration of hf:{name} cannot be read: {cause}. Give a repository on the Hub, as in "
            "hf:openai-community/gpt2, or a folder with a config.json."
        ) from error


@contextmanager
def _bars_on_a_terminal_only() -> Iterator[None]:
    hidden = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hidden:
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        if hidden:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]


def _names_a_hub_kernel(value: object, is_kernel: bool = False) -> bool:
    """An `attn_implementation` of the form `owner/name` is code that transformers would fetch and run."""
    if isinstance(value, dict):
        return any(_names_a_hub_kernel(v, is_kernel or "_implementation" in k) for k, v in value.items())
    return is_kernel and isinstance(value, str) and "/" in value


def _refuse_remote_code(name: str, *_: object) -> NoReturn:
    raise SnugfitError(
        f"hf:{name} needs Python code from a repository, which has not been run. "
        "Read that code, and then pass --trust-remote-code."
    )


def _remote_class(name: str, config: Any, own_code: dict[str, Any]) -> Any:
    references = [each for key, each in own_code.items() if key.startswith("AutoModel")]
    saved = [each for each in references if each.rpartition(".")[2] in (config.architectures or ())]
    return get_class_from_dynamic_module((saved or references)[0], name) if references else None


def _model_class(name: str, config: Any) -> Any:
    """The class that was saved, with its head: the logits are often the largest tensor."""
    for architecture in config.architectures or ():
        if hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    if type(config) not in transformers.MODEL_MAPPING:
        raise SnugfitError(f"transformers {transformers.__version__} has no model class for hf:{name}.")
    found = transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple | list) else found
