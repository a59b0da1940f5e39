"""Makes a random operator give the same numbers when it runs again."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from snugfit.internal.calls import between
from snugfit.internal.devices import CPU, rng_states, set_rng_states
from snugfit.internal.effects import is_operator, is_random
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import instances
from snugfit.plugin import TensorMetadata
from snugfit_autochunk._graphs import PlanInfo

_ATTENTION_BACKENDS = ("flash", "mem_efficient", "cudnn", "math")


class RandomState(NamedTuple):
    generators: dict[torch.device, torch.Tensor]
    backends: dict[str, bool]
    """Each of attention's draws its dropout in its own way, and `sdpa_kernel` may end before the backward."""


def number_random_nodes(graph: fx.Graph) -> int:
    """Gives each random node an `rng_slot`, which its copies keep. Returns how many there are."""
    random = [
        node
        for node in graph.nodes
        if NodeInfo(node).draws
        or (is_operator(node.target) and is_random(node.target, node.args, node.kwargs))
    ]
    for number, node in enumerate(random):
        PlanInfo(node).rng_slot = number
    return len(random)


def rng_state_bytes(count: int, device: torch.device) -> int:
    """States lie on the CPU: one for each random node, one for the step, and two while one is swapped."""
    return (count + 3) * torch.default_generator.get_state().nbytes if count and device == CPU else 0


def devices_of(graph: fx.Graph) -> list[torch.device]:
    values = instances([NodeInfo(node).tensor_meta for node in graph.nodes], TensorMetadata)
    return list({CPU, *(each.device for each in values)})


def replay_rng(graph: fx.Graph, devices: Sequence[torch.device]) -> None:
    counts = Counter[int | None](
        slot for node in graph.nodes if (slot := PlanInfo(node).rng_slot) is not None
    )
    repeated = [node for node in graph.nodes if counts[PlanInfo(node).rng_slot] > 1]
    if repeated:
        with graph.inserting_before(repeated[0]):
            states = graph.create_node("call_function", dict, (), {}, "states")
        for node in repeated:
            node.args = states, PlanInfo(node).rng_slot, list(devices), node.target, *node.args
            node.target = with_same_rng


def with_same_rng(
    states: dict[int, RandomState],
    number: int,
    devices: Sequence[torch.device],
    op: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The first call advances the generators, as eager's does. A later one leaves them as they were."""
    if number not in states:
        states[number] = random_state(devices)
        return op(*args, **kwargs)
    return rewound(states[number], partial(op, *args, **kwargs))


def random_state(devices: Sequence[torch.device]) -> RandomState:
    backends = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_BACKENDS}
    return RandomState(rng_states(devices), backends)


def rewound(states: RandomState, function: Callable[[], Any]) -> Any:
    now = random_state(list(states.generators))
    return between(partial(_restore, states), function, partial(_restore, now))


def _restore(states: RandomState) -> None:
    for name, enabled in states.backends.items():
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)
    set_rng_states(states.generators)
