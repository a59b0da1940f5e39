"""The account of a step: what runs on which stream, and what memory is held meanwhile, where and for what.

Tasks are listed in the order that the program issues them. Memory is counted in that order, as a caching
allocator counts it. Time is not: each stream works through its own tasks, beside the others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

from torch import fx

from snugfit._graph.facts import GraphFacts, new_gradients
from snugfit._graph.fitted import FittedGraph
from snugfit._graph.nodes import NodeInfo
from snugfit._graph.steps import give_results
from snugfit._hardware.devices import hardware
from snugfit._memory.launches import launched_seconds
from snugfit._sizes.symbols import in_numbers

# Work that is hidden under another stream's still competes with it for memory and for the host's threads.
HIDDEN_COST = 0.05


class Memory(Enum):
    DEVICE = "device"
    HOST = "host"


class Use(Enum):
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    OPTIMIZER_TEMPORARIES = "optimizer step"
    INPUTS = "inputs"
    """And whatever else the caller holds, such as the previous call's results."""
    ACTIVATIONS = "activations"
    WORKSPACE = "workspace"


class Stream(Enum):
    COMPUTE = "compute"
    TRANSFER = "transfer"
    COLLECTIVE = "collective"


class Task(NamedTuple):
    seconds: Any
    """A number, or an array with one for each of many variants."""
    stream: Stream = Stream.COMPUTE
    after: Sequence[int] = ()
    """The tasks of other streams that it waits for, counted back from itself: 1 is the one before."""
    recomputed_share: float = 0


def end_times(tasks: Iterable[Task], latest: Callable[[Any, Any], Any] = max) -> list[Any]:
    """A task starts once its stream is free, and the tasks that it waits for have ended."""
    ends: list[Any] = []
    busy_until: dict[Stream, Any] = {}
    for task in tasks:
        start = reduce(latest, (ends[-back] for back in task.after), busy_until.get(task.stream, 0.0))
        ends.append(start + task.seconds)
        busy_until[task.stream] = ends[-1]
    return ends


def total_seconds(tasks: Sequence[Task], latest: Callable[[Any, Any], Any] = max) -> Any:
    """With `numpy.maximum` for `latest`, it prices all the variants at once."""
    elapsed = reduce(latest, end_times(tasks, latest), 0.0)
    return elapsed + HIDDEN_COST * (sum(task.seconds for task in tasks) - elapsed)


@dataclass(frozen=True)
class Timeline:
    tasks: Sequence[Task] = (Task(0.0),)
    held: Mapping[tuple[Memory, Use], Sequence[int]] = field(default_factory=dict)
    """The bytes during each task."""
    forward_seconds: float | None = None
    """In a training step: when the call returns, and the backward pass starts."""
    kept_bytes: int | None = None
    """The activations that are on the device at that moment."""
    wait_seconds: float = 0.0
    """How long the device also waits for Python. That differs by host, so no choice depends on it."""

    @classmethod
    def of_graph(cls, facts: GraphFacts) -> Timeline:
        """Of a graph as it stands. One that needs gradients runs as autograd would run it."""
        facts = facts.step.eager if facts.step else facts
        tasks, on_host = _with_transfers(facts)
        workspace = [known.cost.temporary_bytes for known in facts.nodes.values()]
        new = new_gradients(facts.nodes)
        gradients = list(accumulate(known.allocated_bytes * (n in new) for n, known in facts.nodes.items()))
        rest = [a - b - c for a, b, c in zip(facts.timeline, workspace, gradients, strict=True)]
        turn = next((at for at, node in enumerate(facts.nodes) if node.target is give_results), None)
        held = {Use.ACTIVATIONS: rest, Use.WORKSPACE: workspace, Use.GRADIENTS: gradients}
        forward_seconds = None if turn is None else total_seconds(tasks[:turn])
        rows = {(Memory.DEVICE, use): sizes for use, sizes in held.items()}
        # That node's own bytes are the cotangents, which come later.
        kept = None if turn is None else rest[turn] - list(facts.nodes.values())[turn].allocated_bytes
        rows[Memory.HOST, Use.ACTIVATIONS] = on_host
        launched = launched_seconds(facts) if hardware(facts.device).rates.python_seconds else 0
        return cls(tasks, rows, forward_seconds, kept, max(launched - total_seconds(tasks), 0))

    @classmethod
    def of_plan(cls, fitted: FittedGraph) -> Timeline:
        """It does not say what the bytes are for, and a plugin's plan may give only its totals."""
        seconds, sizes = zip(*(fitted.timeline or [(fitted.seconds, fitted.peak_bytes)]), strict=True)
        timeline = cls(
            list(map(Task, seconds)), {(Memory.DEVICE, Use.ACTIVATIONS): sizes}, fitted.forward_seconds
        )
        timeline = replace(timeline, wait_seconds=getattr(fitted.account, "wait_seconds", 0.0))
        return timeline.beside({Use.ACTIVATIONS: fitted.host_bytes}, Memory.HOST)

    @property
    def seconds(self) -> float:
        return float(total_seconds(self.tasks))

    @property
    def wall_seconds(self) -> float:
        """What users are told."""
        return self.seconds + self.wait_seconds

    def totals(self, *uses: Use, memory: Memory = Memory.DEVICE) -> list[int]:
        """The bytes during each task: for those uses, or else for all."""
        rows = [row for (its, use), row in self.held.items() if its is memory and use in (uses or Use)]
        return list(map(sum, zip(*rows, [0] * len(self.tasks), strict=True)))

    def peak_bytes(self, *uses: Use, memory: Memory = Memory.DEVICE) -> int:
        return max(self.totals(*uses, memory=memory))

    def at_peak(self, *uses: Use, memory: Memory = Memory.DEVICE) -> int:
        """The bytes for those uses when that memory is fullest."""
        totals = self.totals(memory=memory)
        return self.totals(*uses, memory=memory)[totals.index(max(totals))]

    def steps(self) -> list[tuple[float, int]]:
        """For each task: the seconds that it adds to the compute stream's, and the device's bytes."""
        if all(task.stream is Stream.COMPUTE for task in self.tasks):
            return list(zip((task.seconds for task in self.tasks), self.totals(), strict=True))
        pairs = zip(self.tasks, end_times(self.tasks), strict=True)
        clock = list(accumulate((end * (task.stream is Stream.COMPUTE) for task, end in pairs), max))
        stretch = self.seconds / clock[-1]
        seconds = ((after - before) * stretch for before, after in pairwise([0.0, *clock]))
        return list(zip(seconds, self.totals(), strict=True))

    def beside(self, sizes: Mapping[Use, int], memory: Memory = Memory.DEVICE) -> Timeline:
        """With more bytes held from start to end."""
        more = {
            (memory, use): [each + size for each in self._row(memory, use)] for use, size in sizes.items()
        }
        return replace(self, held={**self.held, **more})

    def then(self, later: Timeline) -> Timeline:
        """What either holds is not held during the other."""
        held = {key: [*self._row(*key), *later._row(*key)] for key in {**self.held, **later.held}}
        if (turn := self.forward_seconds) is None and later.forward_seconds is not None:
            turn = self.seconds + later.forward_seconds
        kept = later.kept_bytes if self.forward_seconds is None else self.kept_bytes
        return Timeline([*self.tasks, *later.tasks], held, turn, kept, self.wait_seconds + later.wait_seconds)

    def _row(self, memory: Memory, use: Use) -> Sequence[int]:
        return self.held.get((memory, use)) or [0] * len(self.tasks)


def _with_transfers(facts: GraphFacts) -> tuple[list[Task], list[int]]:
    """Each node's task, and the bytes on the host during it."""
    tasks = [
        Task(known.cost.seconds, recomputed_share=NodeInfo(node).recomputed_share)
        for node, known in facts.nodes.items()
    ]
    places, changes = {node: at for at, node in enumerate(facts.nodes)}, [0] * (len(tasks) + 1)
    for node, at in places.items():
        if (kind := NodeInfo(node).transfer) is None:
            continue
        sources: list[fx.Node] = node.all_input_nodes
        if kind == "wait":
            tasks[at] = tasks[at]._replace(after=[at - places[sources[0]]])
            continue
        if kind == "collective":
            tasks[at] = tasks[at]._replace(stream=Stream.COLLECTIVE, after=[at - _latest_work(tasks, at)])
            continue
        if kind == "on host":
            size = in_numbers(cast(int, node.args[1]))
        else:
            size = in_numbers(facts.nodes[sources[-1]].value).nbytes
            seconds = size / hardware(facts.device).link_bytes_per_second
            tasks[at] = Task(seconds, Stream.TRANSFER, [1] * bool(at))
        if share := NodeInfo(node).host_share:
            changes[0] += math.ceil(share * size)
        elif kind != "to device":
            pieces = (user for user in node.users if NodeInfo(user).transfer is None)
            holders = (user for each in (node, *pieces) for user in each.users)
            changes[at] += size
            changes[max(map(places.__getitem__, holders)) + 1] -= size
    return tasks, list(accumulate(changes[:-1]))


def _latest_work(tasks: Sequence[Task], end: int) -> int:
    return next(at for at in reversed(range(end)) if tasks[at].stream is Stream.COMPUTE)
