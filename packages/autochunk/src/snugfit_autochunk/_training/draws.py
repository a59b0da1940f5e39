"""Makes a random operator give the same numbers when it runs again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from snugfit._graph.effects import is_operator, is_random
from snugfit._graph.infer import CPU
from snugfit._graph.values import TensorMetadata, instances
from snugfit_autochunk._interrupts import between

_ATTENTION_BACKENDS = ("flash", "mem_efficient", "cudnn", "math")


class States(NamedTuple):
    generators: dict[torch.device, torch.Tensor]
    backends: dict[str, bool]
    """Each of attention's draws its dropout in its own way, and `sdpa_kernel` may end before the backward."""


def number_draws(graph: fx.Graph) -> int:
    """Gives each random node a `meta["draw"]`, which its copies keep. Returns how many there are."""
    random = [
        node
        for node in graph.nodes
        if node.meta.get("draws")
        or (is_operator(node.target) and is_random(node.target, node.args, node.kwargs))
    ]
    for number, node in enumerate(random):
        node.meta["draw"] = number
    return len(random)


def state_bytes(draws: int, device: torch.device) -> int:
    """A state lies on the CPU. There is one for each draw, one for the step, and two while one is swapped."""
    return (draws + 3) * torch.default_generator.get_state().nbytes if draws and device == CPU else 0


def devices_of(graph: fx.Graph) -> list[torch.device]:
    values = instances([node.meta.get("tensor_meta") for node in graph.nodes], TensorMetadata)
    return list({CPU, *(each.device for each in values)})


def replay_draws(graph: fx.Graph, devices: Sequence[torch.device]) -> None:
    counts = Counter(node.meta.get("draw") for node in graph.nodes)
    repeated = [node for node in graph.nodes if "draw" in node.meta and counts[node.meta["draw"]] > 1]
    if repeated:
        with graph.inserting_before(repeated[0]):
            states = graph.create_node("call_function", dict, (), {}, "states")
        for node in repeated:
            node.args = states, node.meta["draw"], list(devices), node.target, *node.args
            node.target = same_draws


def same_draws(
    states: dict[int, States],
    number: int,
    devices: Sequence[torch.device],
    op: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The first call advances the generators, as eager's does. A later one leaves them as they were."""
    if number not in states:
        states[number] = generator_states(devices)
        return op(*args, **kwargs)
    return rewound(states[number], partial(op, *args, **kwargs))


def generator_states(devices: Sequence[torch.device]) -> States:
    generators = {
        each: torch.get_rng_state() if each == CPU else torch.get_device_module(each).get_rng_state(each)
        for each in devices
    }
    backends = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_BACKENDS}
    return States(generators, backends)


def rewound(states: States, function: Callable[[], Any]) -> Any:
    now = generator_states(list(states.generators))
    return between(partial(_restore, states), function, partial(_restore, now))


def _restore(states: States) -> None:
    for name, enabled in states.backends.items():
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)
    for device, state in states.generators.items():
        if device == CPU:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
