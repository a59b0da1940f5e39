"""The model sources `file.py:factory` and `package.module:factory`."""

import codecs
import difflib
import importlib
import importlib.util
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.plugin import ModelSource
from snugfit_cli._terminal.failures import blamed_on
from snugfit_cli._workloads.inputs import (
    Arguments,
    filled,
    likely_length,
    named_axes,
    shape_of,
    tensors_of,
    with_tensors,
)

_FORMS = (
    "a module, or a tuple of a module and its inputs: (model, args), (model, kwargs) or (model, args, kwargs)"
)


def source_for(name: str) -> ModelSource | None:
    place, _, attribute = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    place = place.removesuffix(":")  # As pytest has it: file.py::name.
    is_file = place.endswith(".py")
    if not is_file and not _is_importable(place):
        return None
    with blamed_on(f"Importing {place}"):
        module = _import_file(Path(place).expanduser()) if is_file else importlib.import_module(place)
    return _Factory(name, _find(module, place, attribute)).source()


def _is_importable(place: str) -> bool:
    if not all(part.isidentifier() for part in place.split(".")):
        return False
    if os.getcwd() not in sys.path:  # As `python -m` has it; an installed command does not.
        sys.path.append(os.getcwd())
    package = place.partition(".")[0]
    return package in sys.modules or importlib.util.find_spec(package) is not None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        close = difflib.get_close_matches(str(path), map(str, path.parent.glob("*.py")), n=1)
        raise SnugfitError(f"There is no file {path}." + "".join(f" Did you mean {each}?" for each in close))
    path = path.resolve()
    if path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SnugfitError(f"{path.name} is saved as UTF-16, which Python cannot read. Save it as UTF-8.")
    # It may import its neighbours, as it could under `python file.py`.
    sys.path.insert(0, str(path.parent))
    name = path.stem
    while name in sys.modules:
        name += "_"
    loader = SourceFileLoader(name, str(path))
    spec: Any = importlib.util.spec_from_file_location(name, path, loader=loader)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # A script that parses its arguments must not be given ours.
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        loader.exec_module(module)
    except ImportError as error:
        if "no known parent package" not in str(error):
            raise
        del sys.modules[name]
        sys.path.remove(str(path.parent))
        return _import_from_its_package(path)
    finally:
        sys.argv = arguments
    return module


def _import_from_its_package(path: Path) -> ModuleType:
    """For a file with relative imports. Its own folder counts as a package even with no `__init__.py`."""
    root = path.parent.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    sys.path.insert(0, str(root))
    return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))


def _find(module: ModuleType, place: str, attribute: str) -> Any:
    found: Any = module
    for part in attribute.split("."):
        if not hasattr(found, part):
            names = [
                name
                for name, each in getattr(found, "__dict__", {}).items()
                if not name.startswith("_") and _may_be_a_factory(each, module)
            ]
            close = difflib.get_close_matches(part, names, n=3) or names[:8]
            problem = f"{place} has no {attribute!r}." if attribute else f"Say which model in {place}."
            hint = " or ".join(f"{place}:{each}" for each in close) or f"a function that returns {_FORMS}"
            raise SnugfitError(f"{problem} Try {hint}.")
        found = getattr(found, part)
    return found


def _may_be_a_factory(value: object, module: ModuleType) -> bool:
    is_own = callable(value) and str(getattr(value, "__module__", "")).startswith(module.__name__)
    return is_own or isinstance(value, torch.nn.Module)


class _Factory:
    """It is first called on the meta device, to learn its inputs, and again only if weights are needed."""

    def __init__(self, name: str, factory: Any) -> None:
        self._name = name
        is_made = isinstance(factory, torch.nn.Module) or not callable(factory)
        self._factory: Callable[[], Any] = (lambda: factory) if is_made else factory
        self._check_signature()
        made = None
        # One that loads a checkpoint or reads a value needs real tensors, and a true mistake shows again.
        with suppress(SnugfitError), torch.device("meta"), warnings.catch_warnings(action="ignore"):
            made = self._call()
        self._model, self._examples = made or self._call()
        examples = [each for _, each in tensors_of(self._examples)]
        self._templates, self._sizes = named_axes([each.shape for each in examples])
        self._length = likely_length(examples[0].ndim, examples[0].dtype) if examples else None

    def source(self) -> ModelSource:
        return ModelSource(
            build=self._build, sizes=self._sizes, make_inputs=self._make_inputs, length=self._length
        )

    def _check_signature(self) -> None:
        try:
            inspect.signature(self._factory).bind()
        except TypeError as error:
            raise SnugfitError(
                f"{self._name} is called with no arguments, but it is {error}. "
                "Name a function that takes none and builds the model."
            ) from None
        except ValueError:  # Built in, with no signature to read.
            pass

    def _call(self) -> tuple[torch.nn.Module, Arguments]:
        with blamed_on(f"Calling {self._name}"):
            made = self._factory()
        model, *rest = made if isinstance(made, tuple | list) and made else (made,)
        if not isinstance(model, torch.nn.Module):
            raise SnugfitError(f"{self._name} gives a {type(model).__name__}, but must give {_FORMS}.")
        if any(isinstance(each, torch.optim.Optimizer) for each in rest):
            raise SnugfitError(
                f"{self._name} gives an optimizer, but must give {_FORMS}. --optimizer counts one's state."
            )
        kwargs = dict(rest.pop()) if rest and isinstance(rest[-1], Mapping) else {}
        args = rest[0] if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest
        return model, (tuple(args), kwargs)

    def _build(self) -> torch.nn.Module:
        tensors = [*self._model.parameters(), *self._model.buffers()]
        tensors += [each for _, each in tensors_of(self._examples)]
        if torch.get_default_device().type != "meta" and any(each.is_meta for each in tensors):
            with torch.device("cpu"):  # Where the user's own script would call it.
                self._model, self._examples = self._call()
        return self._model

    def _make_inputs(self, sizes: Mapping[str, int]) -> Arguments:
        shapes = (shape_of(dims, sizes) for dims in self._templates)
        return with_tensors(self._examples, lambda example: _resized(example, next(shapes)))


def _resized(example: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """On the default device. Values repeat as needed, so that indices and masks stay valid."""
    device = torch.get_default_device()
    if example.is_meta:
        return filled(shape, example.dtype, is_mask=not example.is_floating_point()).requires_grad_(
            example.requires_grad
        )
    result = example.detach().to(device)
    for dim, size in enumerate(shape):
        if size != example.shape[dim]:
            result = result.index_select(dim, torch.arange(size) % example.shape[dim])
    return result.requires_grad_(example.requires_grad)
