"""Finds a pipeline's files, and the classes that they name."""

import inspect
import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import transformers

from snugfit import SnugfitError

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
_INDEX = "model_index.json"
_NO_WEIGHTS = (_INDEX, "*/*.json", "*/*.txt", "*/*.model", "*/*.jinja")


def folder_of(name: str) -> Path:
    advice = f"After diffusers: give a pipeline on the Hub, or a folder with a {_INDEX}."
    try:
        is_local = os.path.exists(name) or name.startswith((".", "/")) or not name
        folder = Path(
            name if is_local else huggingface_hub.snapshot_download(name, allow_patterns=[*_NO_WEIGHTS])
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise SnugfitError(f"diffusers:{name} cannot be read: {cause}. {advice}") from error
    if (folder / _INDEX).is_file():
        return folder
    if not folder.exists():
        raise SnugfitError(f"There is no folder {name}. {advice}")
    if (folder.parent / _INDEX).is_file():
        advice = f"Did you mean diffusers:{folder.parent}?"
    raise SnugfitError(f"diffusers:{name} has no {_INDEX}. {advice}")


def classes_in(folder: Path, name: str) -> tuple[Any, dict[str, Any]]:
    """The pipeline's class, and its components'.

    That is None for one that is absent, a safety checker, or a repository's own code, which is not run.
    """
    index = _settings(folder / _INDEX)
    if "_class_name" not in index:
        raise SnugfitError(f"{folder / _INDEX} has no _class_name. Give a folder that save_pretrained wrote.")
    cls = _class_named("diffusers", index["_class_name"], f"diffusers:{name}")
    if "prompt" not in inspect.signature(cls.__call__).parameters:
        raise SnugfitError(
            f"diffusers:{name} is a {cls.__name__}. The command takes those of diffusers' own pipelines "
            "that start from a prompt. For another, name a factory of its denoiser."
        )
    named = {part: each for part, each in index.items() if isinstance(each, list) and len(each) == 2}
    classes = dict.fromkeys(named)
    for part, (library, own) in named.items():
        # Older pipelines name a class for their safety checker's preprocessor that no longer exists.
        is_spare = part in cls._optional_components and not (folder / part / "config.json").exists()
        if library in _LIBRARIES and (hasattr(_LIBRARIES[library], str(own)) or not is_spare):
            classes[part] = _class_named(library, own, f"The {part} of diffusers:{name}")
            # A library would take the path of a missing folder for a name on the Hub.
            if not any((folder / part).glob("*.json")):
                raise SnugfitError(
                    f"diffusers:{name} lists a {part}, but {folder / part} has no configuration. Each "
                    "component needs its folder, though not its weights."
                )
    return cls, classes


def warn_of_quantised(folder: Path, models: Iterable[str]) -> None:
    if parts := [x for x in models if _settings(folder / x / "config.json").get("quantization_config")]:
        warnings.warn(
            f"The weights of {', '.join(parts)} were saved quantised, but are counted as if they were not. "
            "--quantise gives the figures for a quantised denoiser.",
            stacklevel=2,
        )


def _class_named(library: str, name: object, owner: str) -> Any:
    module = _LIBRARIES[library]
    if (cls := getattr(module, str(name), None)) is None:
        raise SnugfitError(
            f"{owner} is a {name}, which {library} {module.__version__} does not have. Upgrade {library} or, "
            "if that is a repository's own code, name a factory of the denoiser."
        )
    return cls


def _settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_text("utf-8"))
    except ValueError as error:
        raise SnugfitError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(settings, dict):
        raise SnugfitError(f"{path} holds no JSON object. Give a folder that save_pretrained wrote.")
    return settings
