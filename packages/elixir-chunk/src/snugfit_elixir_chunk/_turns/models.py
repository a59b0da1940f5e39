"""What `fit` returns for a dict of models."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

import snugfit
from snugfit import BudgetError, SnugfitError
from snugfit.internal.calls import Sealed
from snugfit.internal.devices import CPU, rng_states, set_rng_states
from snugfit.internal.planning import DeviceOptions, unfitted, window_onto
from snugfit.internal.text import format_size
from snugfit_elixir_chunk._offload.holdings import Holdings
from snugfit_elixir_chunk._offload.owner import usable
from snugfit_elixir_chunk._offload.takeover import is_absent, make_real
from snugfit_elixir_chunk._planning import budgets
from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._turns.rehearsal import CannotRehearse, Rehearsal
from snugfit_elixir_chunk._turns.taker import TurnTaker
from snugfit_elixir_chunk._turns.turns import BETWEEN, Turns

_FOR_EACH_MODEL = ("budget", "outputs", "fuse", "compile", "host_budget")


class ModelsInTurn(Sealed, Mapping[str, Any]):
    """The fitted models, by name. Inside `with models:`, the caller's own tensors count too."""

    def __init__(self, models: Mapping[str, nn.Module], options: Mapping[str, Any]) -> None:
        asked, plain = _asked(options), {name: unfitted(each)[0] for name, each in models.items()}
        names = {each: name for name, each in reversed(plain.items())}
        _check_apart(distinct := {name: each for name, each in plain.items() if names[each] == name})
        self.device = _device_for(distinct, options["device"])
        if (ranks := Ranks(self.device)).size > 1:
            raise SnugfitError(
                f"Models take turns in one process, but this is one of {ranks.size} ranks. Start independent "
                "processes, or fit the largest model on its own, which shards it."
            )
        for model in filter(is_absent, distinct.values()):
            make_real(model, CPU)
        weights = [tensor for each in distinct.values() for tensor in Holdings(each, False).tensors]
        turns = self._turns = Turns(self.device, ranks, _limits(asked, self.device, weights, ranks))
        own = {key: options[key] for key in _FOR_EACH_MODEL}
        self._takers = [TurnTaker(name, snugfit.fit(x, **own), asked, turns) for name, x in distinct.items()]
        turns.members += self._takers
        windows = {each.model: window_onto(each.model, each) for each in self._takers}
        self._windows = {name: windows[each] for name, each in plain.items()}
        if sum(each.device_bytes for each in self._takers) > turns.budget_bytes:
            turns.make_way(None, None)

    def __getitem__(self, name: str) -> Any:
        return self._windows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._windows)

    def __len__(self) -> int:
        return len(self._windows)

    def __repr__(self) -> str:
        return f"{', '.join(map(str, self))}: taking turns on {self.device}, in a {self._turns.limits.device}"

    def __enter__(self) -> "ModelsInTurn":
        (turns := self._turns).lock.acquire()
        try:
            if not turns.own.is_watching:
                turns.look_again()
            turns.own.start()
        except BaseException:
            turns.lock.release()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        """It leaves plain models. An offloaded one would have to leave for any other's turn anyway."""
        try:
            self._turns.own.stop()
            for taker in () if self._turns.own.is_watching else self._takers:
                if taker.is_offloaded:
                    taker.rest()
        finally:
            self._turns.lock.release()

    def check(self, function: Callable[[], object]) -> None:
        """Raises `BudgetError` if the budget is too small for `function`, with one that suits all its calls.

        `function` runs twice, as in a loop, while the models compute nothing and return zeros.
        """
        with (turns := self._turns).lock:
            with turns.own.paused():
                turns.make_way(None, None)
            rehearsal = turns.rehearsal = Rehearsal(turns.budget_bytes)
            states, doubt = rng_states({CPU, self.device}), ""
            try:
                with self:
                    _ = function(), function()
            except CannotRehearse as error:
                doubt = f" That is only a lower bound: {error} cannot be traced whole."
            except torch.OutOfMemoryError:
                doubt = f" That is only a lower bound: the device cannot hold {BETWEEN}."
            finally:
                turns.rehearsal = None
                set_rng_states(states)
        if (least := rehearsal.least_bytes) > turns.budget_bytes:
            raise BudgetError(
                f"The models do not fit in a {turns.limits.device}, even in turns. The smallest "
                f"device_budget that works is {format_size(least)} ({least:,} bytes), for {rehearsal.cause}."
                f"{doubt}{turns.limits.device.hint}",
                minimum_bytes=least,
            )


def _asked(options: Mapping[str, Any]) -> DeviceOptions:
    for name in ("optimizer", "dtype", "max_grad_norm"):
        if options[name] is not None:
            raise ValueError(
                f"Models that take turns are frozen and keep their dtypes, so they take no {name}. Cast them "
                "before you fit them, and fit a model that you train on its own."
            )
    given = "auto" if options["device_budget"] is None else options["device_budget"]
    return DeviceOptions(None, given, options["host_budget"], None, None)


def _check_apart(models: Mapping[str, nn.Module]) -> None:
    owners: dict[int, str] = {}
    for name, model in models.items():
        for path, weight in model.named_parameters():
            if (other := owners.setdefault(id(weight), name)) != name:
                raise SnugfitError(
                    f"{name!r} shares its {path!r} with {other!r}, so they cannot take turns. Give each a "
                    "copy of its own."
                )


def _device_for(models: Mapping[str, nn.Module], given: Any) -> torch.device:
    """As the models wait on the CPU, that they lie there says nothing."""
    if given is not None:
        return usable(torch.device(given))
    devices = (each.device for model in models.values() for each in model.parameters())
    default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return usable(next((each for each in devices if each.type not in ("cpu", "meta")), default))


def _limits(
    asked: DeviceOptions, device: torch.device, weights: Sequence[torch.Tensor], ranks: Ranks
) -> budgets.Limits:
    """Weights that do not fit the device together will all have had a place on the host."""
    limits, total = budgets.limits(asked, device, weights, ranks), sum(each.nbytes for each in weights)
    if total > max(limits.device.nbytes, limits.host.nbytes):
        raise BudgetError(
            f"Models that take turns wait on the host, but a {limits.host} cannot hold their weights. The "
            f"smallest host_budget that works is {format_size(total)} ({total:,} bytes).{limits.host.hint}",
            minimum_bytes=total,
        )
    return limits
