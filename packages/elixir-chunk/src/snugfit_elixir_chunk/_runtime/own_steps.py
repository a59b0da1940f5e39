"""Runs an optimizer's own `step` on a few weights at a time, and checks that it does not mind."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from snugfit import SnugfitError
from snugfit.internal.devices import CPU, rng_states, set_rng_states
from snugfit.internal.memory import replica
from snugfit_elixir_chunk._torch_private import bare_step

_LONGEST_SIDE = 5
# Gradients are large in one step and small in another, so that a global clip or a threshold shows.
_GRADIENT_SCALES = (1.0, 1e3, 1e-3)


def step_in_turns(optimizer: Optimizer, cls: type, turns: Iterable[AbstractContextManager[Any]]) -> None:
    """Each turn gives some weights their gradients. What the optimizer counts advances only once."""
    tables = [vars(optimizer), *optimizer.param_groups]
    before = list(map(dict, tables))
    for turn in turns:
        for table, old in zip(tables, before, strict=True):
            table.clear()
            table.update(old)
        with turn:
            bare_step(cls)(optimizer)


def check_separable(optimizer: Optimizer, device: torch.device) -> set[str]:
    """By a few steps on small stand-ins, whole and in turns. Returns the state that it keeps on the CPU."""
    name = f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"
    states = rng_states({CPU, device})
    try:
        whole, in_turns = (_trained(optimizer, device, count, states) for count in (1, 3))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise SnugfitError(f"{name} cannot be offloaded: a plain step() fails with {cause}") from error
    finally:
        set_rng_states(states)
    pairs = zip(_weights(whole), _weights(in_turns), strict=True)
    if not all(torch.allclose(*pair, rtol=1e-4, atol=1e-7, equal_nan=True) for pair in pairs):
        raise SnugfitError(
            f"{name} cannot be offloaded: what its step does to one weight depends on the others. "
            "Use an optimizer that treats each separately, or a device_budget in which all of the state fits."
        )
    items = (item for state in whole.state.values() if isinstance(state, dict) for item in state.items())
    return {key for key, value in items if isinstance(value, Tensor) and value.device != device}


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


@torch.inference_mode(False)
def _trained(optimizer: Optimizer, device: torch.device, turns: int, states: Any) -> Optimizer:
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: Sequence[int]) -> Tensor:
        sides = [min(size, _LONGEST_SIDE) for size in shape]
        return torch.randn(sides, generator=generator, device=CPU, dtype=torch.float32).to(device)

    made = replica(optimizer, lambda weight: Parameter(drawn(weight.shape) * 1e-3))
    for group in made.param_groups:  # A warm-up may start from zero, where no step shows anything.
        group.update({"lr": 1e-3} if group.get("lr") == 0 else {})
    set_rng_states(states)
    for scale in _GRADIENT_SCALES:
        pairs = [(each, drawn(each.shape) * scale) for each in _weights(made)]
        size = max(-(-len(pairs) // turns), 1)
        with torch.compiler.set_stance("force_eager"):
            parts = (pairs[at : at + size] for at in range(0, len(pairs), size))
            step_in_turns(made, type(made), map(_with_gradients, parts))
    return made


@contextmanager
def _with_gradients(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    for weight, gradient in pairs:
        weight.grad = gradient
    yield
    for weight, _ in pairs:
        weight.grad = None
