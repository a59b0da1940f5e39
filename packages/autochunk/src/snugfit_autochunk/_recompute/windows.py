"""The passes over one segment that a plan is made of, and what each costs within a limit."""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import fx

from snugfit.internal.devices import hardware
from snugfit.internal.graphs import NodeInfo
from snugfit_autochunk._recompute.chain import Passes, SavedSet, Times
from snugfit_autochunk._recompute.saved_sets import SavingProblem, worth_saving
from snugfit_autochunk._recompute.segments import Segment, is_repeatable, storages_in, storages_of, sunk
from snugfit_autochunk._search.program import Operation
from snugfit_autochunk._search.schedule import Schedule
from snugfit_autochunk._search.select import Catalogue, Hop, Selector

# Each plan of a window is this much smaller than the one before, at least.
_STEP = 0.93
# A tensor stays on the device if it is this many times smaller than the largest of its set.
_SMALL = 32


class Window:
    """Until it has been searched, it is taken to need no more than its ends and to lose no time by loops.

    So a plan in which every window has been searched, or needs no loop, is the best of all.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        segment: Segment,
        steps: Sequence[Operation],
        given: Collection[fx.Node],
        kept: Collection[fx.Node],
        uncounted_bytes: int = 0,
    ) -> None:
        """`uncounted_bytes` of what it keeps are also among the bytes beside it."""
        places = {step: at for at, step in enumerate(segment.operations)}
        self.positions = [places[step] for step in steps]
        """Its steps among a segment's operations. They serve any segment with the same signature."""
        self._catalogue, self._schedule = catalogue, Schedule(catalogue.program, steps, given, kept)
        live, self._uncounted = self._schedule.live, uncounted_bytes
        self._plain = max([*self._schedule.peaks, *live])
        self._peaks = np.array([max(live[0], live[-1])], dtype=float)
        self._seconds = np.array([math.inf, sum(step.facts.cost.seconds for step in steps)])
        self._paths: list[list[Hop]] | None = None

    def seconds(self, limits: NDArray[np.int64]) -> Times:
        steps = np.searchsorted(limits, np.ceil(self._peaks).astype(np.int64) - self._uncounted).tolist()
        times = np.empty(len(limits))
        for start, stop, seconds in zip([0, *steps], [*steps, None], self._seconds, strict=True):
            times[start:stop] = seconds
        return times

    def is_known(self, limit: int) -> bool:
        return self._paths is not None or limit + self._uncounted >= self._plain

    def loops(self, limit: int) -> list[Hop]:
        if self._paths is None:
            return []
        path = self._paths[int(np.searchsorted(self._peaks, limit + self._uncounted, side="right")) - 1]
        return [edge for edge in path if edge.options]

    def search(self) -> None:
        if self._paths is not None:
            return
        selector, floor = Selector(self._catalogue, [self._schedule]), self._peaks[0]
        found, limit = {float(self._plain): (self._seconds[-1], list[Hop]())}, float(self._plain)
        least = min(max(selector.smallest(), floor), limit)
        for size, seconds, path in selector.curve(limit, least, _STEP):
            found[max(size, floor)] = seconds, path
        self._peaks = np.array(sorted(found))
        # A loop can be faster than the whole by the model, but is used only to save memory.
        slowest = np.maximum.accumulate([found[peak][0] for peak in self._peaks[::-1]])
        self._seconds = np.array([math.inf, *slowest[::-1]])
        self._paths = [found[peak][1] for peak in self._peaks]


class Windows:
    """Those of one segment."""

    def __init__(self, catalogue: Catalogue, segment: Segment, merged: bool, may_move: bool) -> None:
        """`merged`: its backward pass may follow at once, in the same loops."""
        self._catalogue, self._program, self._segment = catalogue, catalogue.program, segment
        self._order = {step: at for at, step in enumerate(segment.forward)}
        self._makers = {
            storage: step
            for step in segment.forward
            for storage in storages_of(self._program, step)
            if storage not in segment.pinned
        }
        self.passing = self._passes(())
        sets = dict.fromkeys([tuple(segment.inputs), *self._worth_saving()])
        numbers, moved = (
            {s: at for at, s in enumerate(storages_in(segment))},
            [self._worth_moving(k) if may_move else [] for k in sets],
        )
        self.saved_sets = [self._saved_set(*pair) for pair in zip(sets, moved, strict=True)]
        self.movable = [[numbers[storage] for storage in each] for each in moved]
        """For each saved set: its tensors that can wait on the host, by their places in `storages_in`."""
        if merged:
            self.saved_sets.append(SavedSet(0, None, self._merged()))

    def _worth_moving(self, kept: Collection[fx.Node]) -> list[fx.Node]:
        sizes = {storage: self._program.size(storage) for storage in filter(self._program.can_move, kept)}
        return [storage for storage, size in sizes.items() if size * _SMALL >= max(sizes.values())]

    def _saved_set(self, kept: Collection[fx.Node], moved: Collection[fx.Node]) -> SavedSet:
        program = self._program
        plain = SavedSet(sum(map(program.size, kept)), self._passes(kept), self._backward(kept))
        if not moved:
            return plain
        size = sum(map(program.size, moved))
        return plain._replace(
            movable_bytes=size,
            copy_seconds=size / hardware(program.facts.device).link_bytes_per_second,
            launch_seconds=sum(program.transfer(each, False).facts.cost.seconds for each in moved),
        )

    def _window(
        self, steps: Sequence[Operation], given: Iterable[fx.Node], kept: Iterable[fx.Node]
    ) -> Window:
        return Window(self._catalogue, self._segment, steps, set(given), list(kept))

    def _worth_saving(self) -> list[tuple[fx.Node, ...]]:
        segment, tensors = self._segment, [*self._segment.inputs, *self._makers]
        numbers = {storage: at for at, storage in enumerate(tensors)}

        def read_by(steps: Iterable[Operation]) -> set[int]:
            return {numbers[o.storage] for step in steps for o in step.operands if o.storage in numbers}

        saving = SavingProblem(
            sizes=list(map(self._program.size, tensors)),
            makers={numbers[s]: self._order[step] for s, step in self._makers.items() if is_repeatable(step)},
            seconds=[step.facts.cost.seconds for step in segment.forward],
            reads=[read_by([step]) for step in segment.forward],
            needed=read_by(segment.backward),
            fleeting={at for storage, at in numbers.items() if NodeInfo(storage).holds_operands},
        )
        return [tuple(tensors[at] for at in sorted(each.tensors)) for each in worth_saving(saving)]

    def _missing(self, wanted: Iterable[fx.Node], there: Collection[fx.Node]) -> list[Operation]:
        """What must run, in the forward pass's order, to make `wanted` from what is there."""
        found: set[Operation] = set()
        waiting = list(wanted)
        while waiting:
            step = None if (storage := waiting.pop()) in there else self._makers.get(storage)
            if step is not None and step not in found:
                found.add(step)
                waiting += [operand.storage for operand in step.operands]
        return sorted(found, key=self._order.__getitem__)

    def _leading_to(self, wanted: Iterable[fx.Node], steps: Iterable[Operation] = ()) -> list[Operation]:
        """`steps` of the forward pass, and those before them that they or `wanted` depend on."""
        wanted, found = set(wanted), set(steps)
        for step in reversed(self._segment.forward):
            if step in found or not wanted.isdisjoint(step.results):
                found.add(step)
                wanted.update(operand.storage for operand in step.operands)
        return [step for step in self._segment.forward if step in found]

    def _passes(self, kept: Collection[fx.Node]) -> Passes:
        segment, wanted = self._segment, [*self._segment.outputs, *kept]
        needed = self._leading_to([*wanted, *segment.lasting], [s for s in segment.forward if s.has_effect])
        first = self._window(needed, segment.inputs, [*wanted, *segment.lasting])
        steps = self._missing(wanted, ())
        if steps == needed and not segment.lasting:
            return Passes(first, first)
        return Passes(first, self._window(steps, segment.inputs, wanted))

    def _backward(self, kept: Collection[fx.Node]) -> Window:
        """Each tensor that was not kept is made just before its first reader."""
        segment, there, steps = self._segment, set(kept), []
        for step in segment.backward:
            missing = self._missing((operand.storage for operand in step.operands), there)
            there.update(result for each in missing for result in each.results)
            steps += [*missing, step]
        return self._window(steps, [*kept, *segment.gradients_in], segment.gradients_out)

    def _merged(self) -> Window:
        segment, program = self._segment, self._program
        reads = (
            o.storage for step in segment.backward if not NodeInfo(step.node).late for o in step.operands
        )
        needed = set(self._leading_to(reads))
        late = {step for step in segment.backward if NodeInfo(step.node).late}
        late.update(
            step
            for step in segment.forward
            if step not in needed and not step.has_effect and step.operands
            if all(program.value(operand.node).numel == 1 for operand in step.operands)
        )
        steps, kept = sunk(segment.operations, late), [*segment.gradients_out, *segment.lasting]
        lasting = sum(map(program.size, segment.lasting))
        return Window(self._catalogue, segment, steps, set(segment.inputs), kept, lasting)
