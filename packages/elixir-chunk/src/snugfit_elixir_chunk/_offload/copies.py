"""The copies of weights that an operator is given when it needs more chunks than the cache has blocks.

The cache has room for each operator of the example call. Another call, or a fused operator, may read more.
"""

from collections.abc import Collection
from weakref import WeakKeyDictionary

from snugfit.internal.devices import hardware
from snugfit.internal.planning import Analysed
from snugfit.plugin import FittedGraph
from snugfit_elixir_chunk._planning.profile import weight_uses
from snugfit_elixir_chunk._runtime.engine import Engine


class Copies:
    """It counts for the smallest cache, as the layout may change between a call and its backward pass."""

    def __init__(self, engine: Engine, chunks_together: int) -> None:
        self._engine, self._chunks_together = engine, chunks_together
        self._known = WeakKeyDictionary[Analysed, tuple[FittedGraph | None, int]]()

    def most_bytes(self, source: Analysed, fitted: FittedGraph | None = None) -> int:
        """With no `fitted` graph, it is for the one that was last given, or else for `source` as it is."""
        known = self._known.get(source)
        if known is None or not (fitted is None or fitted is known[0]):
            names, own = [each.weight_name or "" for each in source.inputs], self._engine.weights
            fetches = fitted.fetches if fitted else ()
            planned = ([names[at] for at in each if names[at] in own] for each in fetches)
            uses = [*weight_uses(source, own), *planned]
            known = self._known[source] = fitted, max(map(self._bytes, uses), default=0)
        return known[1]

    def _bytes(self, names: Collection[str]) -> int:
        engine = self._engine
        weights = [engine.weights[name] for name in set(names)]
        chunks = {x.bundle for x in weights if x.bundle.spec.nbytes <= engine.layout.packing.block_bytes}
        if len(chunks) <= self._chunks_together:
            return 0
        rounded = hardware(engine.lanes.device).rounded
        return sum(rounded(each.numel * each.spec.kind.dtype.itemsize) for each in weights)
