"""What the calls of a model hold on its device, beside the model's state."""

import weakref

from snugfit.internal.planning import Analysed, Ledger, Trace
from snugfit.plugin import FittedGraph


class LiveGraph:
    """What a call keeps for its backward pass. It lives as long as the call's autograd nodes do."""

    def __init__(self) -> None:
        self.nbytes = 0


class Room:
    """The part of a `SharedDevice` that does not depend on where the state is."""

    def __init__(self, buffer_bytes: int) -> None:
        self._buffer_bytes, self._input_bytes = buffer_bytes, 0
        self._graph, self._earlier = LiveGraph(), weakref.WeakSet[LiveGraph]()

    @property
    def waiting_bytes(self) -> int:
        """What earlier calls keep for their backward passes."""
        return sum(each.nbytes for each in self._earlier)

    def start_call(self, input_bytes: int) -> None:
        self._graph, self._input_bytes = LiveGraph(), input_bytes

    def end_call(self) -> LiveGraph:
        graph, self._graph = self._graph, LiveGraph()
        self._earlier.add(graph)
        return graph

    def _note_need(self, source: Analysed, need: int | None) -> None:
        if need is not None and source.differentiable:  # It may now run as it is, with no trace of its own.
            self._graph.nbytes = need

    def _note_run(self, source: Analysed, ledger: Ledger, fitted: FittedGraph | None) -> int:
        """Returns its peak."""
        peak = source.peak_bytes if fitted is None else source.with_overheads(fitted.peak_bytes)
        if step := source.facts.step:
            kept = step.saved_bytes if fitted is None else peak
            self._graph.nbytes = kept if ledger.is_whole(source) else ledger.used_bytes
        return peak

    def _beside(self, source: Analysed, ledger: Ledger, need: int | None = None) -> int:
        """All else on the device that is not model state."""
        results = source.caller_bytes if isinstance(source, Trace) and ledger.is_whole(source) else 0
        results = results * need // max(source.peak_bytes, 1) if need else results
        return self._buffer_bytes + self._input_bytes + self.waiting_bytes + results + ledger.used_bytes
