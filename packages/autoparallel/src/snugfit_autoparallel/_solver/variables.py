"""A cost graph laid out flat: one variable for each choice of a vertex and each pair of an edge."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from snugfit_autoparallel._solver.cost_graph import CostGraph
from snugfit_autoparallel._solver.parts import Array, Edge, Vertex

_MAX_PEAKS = 32


@dataclass(frozen=True, eq=False)
class Assignment:
    """Choices, with the variables that they set to 1 and their exact costs."""

    choices: list[int]
    taken: Array
    seconds: float
    bytes_by_step: Array

    @property
    def peak_bytes(self) -> int:
        return int(self.bytes_by_step.max())

    @property
    def peak_step(self) -> int:
        return int(self.bytes_by_step.argmax())

    def steps_over(self, nbytes: float) -> list[int]:
        """The highest of the local peaks above `nbytes`. The steps beside one would add little to it."""
        padded = np.pad(self.bytes_by_step, 1, constant_values=-1)
        steps = np.flatnonzero(
            (padded[1:-1] > np.maximum(padded[:-2], nbytes)) & (padded[1:-1] >= padded[2:])
        )
        return [int(step) for step in steps[np.argsort(-self.bytes_by_step[steps])[:_MAX_PEAKS]]]


class Variables:
    """The variables of owner i (vertices first, then edges) are `offsets[i]:offsets[i + 1]`.

    Only the time steps that can be a peak are kept, and they are numbered anew.
    """

    def __init__(self, graph: CostGraph) -> None:
        owners: list[Vertex | Edge] = [*graph.vertices, *graph.edges]
        self.sizes = [len(vertex.seconds) for vertex in graph.vertices]
        self.scopes: list[tuple[int, ...]] = [(vertex,) for vertex in range(len(self.sizes))]
        self.scopes += [(edge.source, edge.target) for edge in graph.edges]
        self.offsets = np.cumsum([0, *(owner.seconds.size for owner in owners)])
        self.seconds: Array = np.concatenate([owner.seconds.ravel() for owner in owners]).astype(np.float64)
        self.sources = np.array([edge.source for edge in graph.edges], dtype=np.intp)
        self.targets = np.array([edge.target for edge in graph.edges], dtype=np.intp)

        held = [
            (offset, holding)
            for offset, owner in zip(self.offsets, owners, strict=False)
            for holding in owner.holdings
            if holding.start < holding.stop
        ]
        starts = np.array([holding.start for _, holding in held], dtype=np.intp)
        stops = np.array([holding.stop for _, holding in held], dtype=np.intp)
        steps = _undominated_steps(starts, stops)
        self.step_count = max(len(steps), 1)
        self._starts, self._stops = np.searchsorted(steps, starts), np.searchsorted(steps, stops)
        nothing = np.zeros(0, dtype=np.int64)
        self._nbytes = sparse.csr_array(  # by holding and variable
            (
                np.concatenate([nothing, *(holding.nbytes.ravel().astype(np.int64) for _, holding in held)]),
                np.concatenate([nothing, *(first + np.arange(each.nbytes.size) for first, each in held)]),
                np.cumsum([0, *(holding.nbytes.size for _, holding in held)]),
            ),
            shape=(len(held), len(self.seconds)),
        )
        self._nbytes.eliminate_zeros()
        self._nbytes_by_variable = self._nbytes.T

    def plan(self, choices: Sequence[int]) -> Assignment:
        chosen = np.asarray(choices)
        pairs = chosen[self.sources] * np.asarray(self.sizes)[self.targets] + chosen[self.targets]
        taken = self.offsets[:-1] + np.concatenate([chosen, pairs])
        is_taken = np.zeros(len(self.seconds), dtype=np.int64)
        is_taken[taken] = 1
        nbytes = self._nbytes @ is_taken
        changes = np.zeros(self.step_count + 1, dtype=np.int64)
        np.add.at(changes, self._starts, nbytes)
        np.subtract.at(changes, self._stops, nbytes)
        return Assignment(chosen.tolist(), taken, float(self.seconds[taken].sum()), changes.cumsum()[:-1])

    def bytes_at(self, step: int, variables: Array) -> Array:
        """What each of `variables` holds at one step."""
        alive = (self._starts <= step) & (step < self._stops)
        nbytes: Array = (self._nbytes_by_variable @ alive.astype(np.int64))[variables]
        return nbytes

    def rent(self, prices: Array) -> Array:
        """What each variable pays for its memory, given the price of a byte at each step."""
        totals = np.concatenate([[0.0], prices.cumsum()])
        rent: Array = self._nbytes_by_variable @ (totals[self._stops] - totals[self._starts])
        return rent


def _undominated_steps(starts: Array, stops: Array) -> Array:
    """The steps at which a holding starts and after which one stops before the next starts.

    At any other step, what is alive is a subset of what is alive at one of these.
    """
    steps = np.unique(starts)
    stopped = np.searchsorted(np.sort(stops), steps, side="right")
    kept: Array = steps[np.diff(stopped, append=len(stops)) > 0]
    return kept
