"""What `snugfit.plan_sharding` returns, and its file."""

from __future__ import annotations

import json
import os
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.internal.text import json_files
from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._spec import PARTIAL, ShardingSpec

_FORMAT, _VERSION = "snugfit sharding plan", 1
_MOST_AXES = 64


@dataclass(frozen=True)
class Stored:
    """One parameter."""

    shape: tuple[int, ...]
    spec: ShardingSpec
    state_factor: float
    """Its optimizer state, as a multiple of itself."""


@dataclass(frozen=True)
class Recipe:
    """How one call runs."""

    fingerprint: str
    strategies: tuple[str, ...]
    room_bytes: int | None
    """The budget that each rank's program is fitted into, if it is."""


@dataclass(frozen=True, repr=False)
class ShardingPlan:
    """Where a model's parameters lie on a mesh, and how its example call runs. It prints as a table."""

    mesh: Mesh
    peak_bytes: int
    """All tensors on one device, in a step that starts with no gradients."""
    seconds: float
    """Modelled, not measured."""
    gap: float
    """How much slower than the best it may be, as a share, by the solver's own figures."""
    _budget_bytes: int | None
    _parameters: dict[str, Stored]
    _recipe: Recipe
    _report: str = field(compare=False)

    @property
    def placements(self) -> dict[str, tuple[Any, ...]]:
        """For each parameter's name, its DTensor placements."""
        return {name: each.spec.to_dtensor() for name, each in self._parameters.items()}

    def __repr__(self) -> str:
        return self._report

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON. A file that is there is replaced whole, or not at all, and an `OSError` says why not."""
        content = {
            "format": _FORMAT,
            "version": _VERSION,
            "mesh": asdict(self.mesh),
            "peak_bytes": self.peak_bytes,
            "seconds": self.seconds,
            "gap": self.gap,
            "budget_bytes": self._budget_bytes,
            "parameters": {
                name: {"shape": each.shape, "placement": str(each.spec), "state_factor": each.state_factor}
                for name, each in self._parameters.items()
            },
            "call": asdict(self._recipe),
            "report": self._report,
        }
        try:
            with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
                (draft := Path(folder, "plan")).write_text(json.dumps(content, indent=1) + "\n", "utf-8")
                draft.replace(path)
        except OSError as error:  # It would name the draft, or no file at all.
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: torch.nn.Module) -> ShardingPlan:
        """Raises `SnugfitError` if the file is no plan, or is one for another model.

        A file of over 32 MiB, or nested over 32 levels deep, is refused before it is parsed.
        """
        try:
            content = json_files.parse(json_files.read_bytes(Path(path)))
            if content["format"] != _FORMAT:
                raise ValueError(f"its format is {content['format']!r}")
            if not isinstance(content["version"], int | float):
                raise ValueError(f"its version is {content['version']!r}, which is no number")
            if content["version"] != _VERSION:
                raise SnugfitError(
                    f"{path} has version {content['version']!r:.20}, not {_VERSION}. Upgrade snugfit."
                )
            plan = _plan_from(content)
        except json_files.LimitError as error:
            raise SnugfitError(f"{path} is not a sharding plan: it {error}.") from None
        except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError) as error:
            cause = f"{type(error).__name__}: {error!s:.200}"
            raise SnugfitError(f"{path} is not a sharding plan: {cause}") from error
        check_model(plan, model)
        return plan


def _plan_from(content: Any) -> ShardingPlan:
    if (axes := len(content["mesh"]["shape"])) > _MOST_AXES:
        raise ValueError(f"its mesh has {axes} axes, and the limit is {_MOST_AXES}")
    mesh, call = Mesh(**{name: tuple(each) for name, each in content["mesh"].items()}), content["call"]
    parameters = {}
    for name, each in content["parameters"].items():
        stored = Stored(
            tuple(each["shape"]), ShardingSpec.parse(each["placement"]), float(each["state_factor"])
        )
        parameters[name] = stored
        check_placement(name, stored.spec, len(stored.shape), mesh)
    room, budget = (
        None if each is None else int(each) for each in (call["room_bytes"], content["budget_bytes"])
    )
    recipe = Recipe(str(call["fingerprint"]), tuple(map(str, call["strategies"])), room)
    figures = int(content["peak_bytes"]), float(content["seconds"]), float(content["gap"])
    return ShardingPlan(mesh, *figures, budget, parameters, recipe, str(content["report"]))


def check_placement(name: str, spec: ShardingSpec, ndim: int, mesh: Mesh) -> None:
    if len(spec.placements) != len(mesh.shape):
        raise ValueError(
            f"{name!r} needs a placement for each of {len(mesh.shape)} mesh axes, but has {spec}."
        )
    for each in spec.placements:
        if each is PARTIAL or getattr(each, "dim", -1) >= ndim or getattr(each, "unit", 1) != 1:
            raise ValueError(
                f"{name!r} is replicated, or sharded on one of its {ndim} dimensions, not {spec}."
            )


def check_model(plan: ShardingPlan, model: torch.nn.Module) -> None:
    own = {name: tuple(each.shape) for name, each in model.named_parameters()}
    planned = {name: each.shape for name, each in plan._parameters.items()}
    for name in (name for name in (*own, *planned) if own.get(name) != planned.get(name)):
        here, there = (list(each[name]) if name in each else "absent" for each in (own, planned))
        raise SnugfitError(
            f"The plan is for another model: {name!r} is {here} here, and {there} in the plan."
        )
