"""The state that is not flat tensors, in a file that `torch.load(weights_only=True)` opens."""

import io
import pickle
import re
import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit_elixir_chunk._checkpoint.together import reason_for
from snugfit_elixir_chunk._runtime.tensors import OffloadedTensor


@dataclass(frozen=True)
class Objects:
    """The names of its fields are the format."""

    param_groups: list[dict[str, Any]]
    """Without their parameters."""
    extra_states: dict[str, Any]
    """By the modules' names."""
    sparse_buffers: dict[str, torch.Tensor]
    extra: Any
    own_states: dict[str, Any] = field(default_factory=dict)
    """Since version 2: that of an optimizer whose own `step` runs, by the weights' names."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OffloadedTensor):  # Reading it would wait for ranks that never come.
            raise SnugfitError(f"it holds {value!r}, which all ranks would have to clone first")
        return NotImplemented


_PICKLE = types.ModuleType("pickle")
vars(_PICKLE)["Pickler"] = _Pickler


def encode(objects: Objects) -> bytes:
    """Refuses what `read` could not open."""
    try:
        return _loadable(vars(objects))
    except Exception:
        parts = {
            "`extra`": objects.extra,
            **{f"The extra state of module {name!r}": each for name, each in objects.extra_states.items()},
            **{f"Parameter group {at}": each for at, each in enumerate(objects.param_groups)},
            **{f"The optimizer's state for {name!r}": each for name, each in objects.own_states.items()},
        }
        for what, part in parts.items():
            try:
                _loadable(part)
            except Exception as error:
                raise SnugfitError(
                    f"{what} cannot be stored for torch.load(weights_only=True): {_culprit(error)}. Use "
                    "tensors and Python's own numbers, strings, lists, tuples and dicts."
                ) from error
        raise


def read(file: Path) -> Objects:
    with file.open("rb") as stream:
        try:
            return Objects(**torch.load(stream, map_location="cpu", weights_only=True))
        except pickle.UnpicklingError as error:
            raise SnugfitError(
                f"torch.load(weights_only=True) refuses {file.name}: {_culprit(error)}. If the run that "
                "saved it called torch.serialization.add_safe_globals, do the same."
            ) from error


def _loadable(value: Any) -> bytes:
    torch.save(value, stream := io.BytesIO(), pickle_module=_PICKLE)
    stream.seek(0)
    torch.load(stream, map_location="cpu", weights_only=True)
    return stream.getvalue()


def _culprit(error: Exception) -> str:
    """torch's own message is long, and advises turning the check off."""
    named = re.search(r"GLOBAL (\S+)", str(error))
    return f"it holds a {named[1]}" if named else reason_for(error)
