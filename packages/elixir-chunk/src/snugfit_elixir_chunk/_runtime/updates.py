"""Carries an optimizer step out: on the device, streamed through it, or on the CPU.

A step is only queued here, in the order of the forward pass. Whatever next touches a chunk waits at its
fence, so the next forward pass overlaps the step and never sees a stale weight.

Between steps, a streamed master may lie on the host as its remainder alone (`halves.py`). Nothing else may
touch that chunk's master or write its values until `restore_masters`.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, cycle, groupby, pairwise

import torch

from snugfit_elixir_chunk._layout import STAGING_SLOTS, Packing, Place, slot_bytes
from snugfit_elixir_chunk._runtime.balance import TIMED_STEPS, Balance
from snugfit_elixir_chunk._runtime.halves import Remainders, join, remainder_in, split
from snugfit_elixir_chunk._runtime.lanes import Fence, Lane, Lanes
from snugfit_elixir_chunk._runtime.rules import Step
from snugfit_elixir_chunk._runtime.stores import Bundle, Weight, pieces
from snugfit_kernels.internal import uses_triton

Run = tuple[slice, Step]
"""A part of a shard, and the step for all of it."""
Rows = dict[str, torch.Tensor]
Slots = Iterator[tuple[torch.Tensor, Fence]]
_REMAINDER = "remainder"


class Updates:
    def __init__(self, lanes: Lanes, packing: Packing) -> None:
        self._lanes, self._piece, self._slot_bytes = lanes, packing.piece, slot_bytes(packing)
        self._remainders: dict[Bundle, Remainders] = {}
        self.release()
        # Where the CPU stands in for a device, both ways use the same cores.
        self.balance = Balance(TIMED_STEPS if lanes.device.type == "cuda" else 0)

    def release(self) -> None:
        """Frees the staging buffers. No update may be queued."""
        self._slots: Slots = iter(())
        self._host_slots: Slots = iter(())

    def prepare(self, bundles: Sequence[Bundle]) -> None:
        """Allocates them, if a part of any update lies on the host."""
        if any(_on_host(each) for each in bundles if each.spec.kind.state is not None):
            make = partial(self._lanes.zeros, self._slot_bytes, torch.uint8)
            self._slots, self._host_slots = (
                cycle([(make(on_host=side), Fence()) for _ in range(STAGING_SLOTS)]) for side in (False, True)
            )

    def queue(self, bundle: Bundle, runs: Sequence[Run]) -> None:
        rows, on_host = _rows(bundle), _on_host(bundle)
        if not on_host:
            self._lanes.join(*bundle.fences)
            for part, step in runs:
                # Only Triton's kernels have no temporaries.
                is_fused = uses_triton(self._lanes.device.type) and bundle.master.dtype is torch.float32
                for piece in [part] if is_fused else pieces(part, self._piece):
                    step({name: row[piece] for name, row in rows.items()})
        elif runs:
            by_cpu = self.balance.is_by_cpu(bundle)
            away = [name for name in rows if (name in on_host) != by_cpu]
            job: Callable[[], Fence] = partial(self._on_cpu if by_cpu else self._stream, rows, away, runs)
            if by_cpu or not _can_halve(bundle):
                self._restore_master(bundle)
            else:
                job = partial(self._stream, rows, away, runs, self._remainders_for(bundle, runs), halves=True)
            if bundle.state and bundle.places.state is Place.HOST:
                job = self.balance.timed(job, by_cpu, sum(part.stop - part.start for part, _ in runs))
            self._lanes.in_background(job, *bundle.fences, computes=by_cpu)

    def restore_masters(self, bundles: Iterable[Bundle]) -> None:
        for bundle in filter(self._remainders.__contains__, bundles):
            self._restore_master(bundle)
            self._lanes.join(*bundle.fences)

    def _remainders_for(self, bundle: Bundle, runs: Sequence[Run]) -> Remainders:
        """The runs change if a weight goes without a gradient, and then so do the pieces."""
        parts = [part for part, _ in runs]
        if bundle in self._remainders and self._remainders[bundle].parts != parts:
            self._restore_master(bundle)
        return self._remainders.setdefault(bundle, Remainders(parts))

    def _restore_master(self, bundle: Bundle) -> None:
        if (remainders := self._remainders.get(bundle)) is not None:
            runs: list[Run] = [(part, lambda rows: None) for part in remainders.parts]
            job = partial(self._stream, _rows(bundle), ["master"], runs, remainders)
            self._lanes.in_background(job, *bundle.fences, computes=False)
            del self._remainders[bundle]

    def _stream(
        self,
        rows: Rows,
        away: Sequence[str],
        runs: Sequence[Run],
        remainders: Remainders | None = None,
        halves: bool = False,
    ) -> Fence:
        """A remainder takes the room that a slot has for values, as those are on the device."""
        halved = [_REMAINDER if name == "master" else name for name in away]
        going, flags = halved if halves else away, set[int]() if remainders is None else remainders.pieces
        for at, (there, step) in enumerate(self._pieces(rows, runs)):
            if remainders is not None:
                there[_REMAINDER] = remainder_in(there["master"])
            coming = halved if at in flags else away
            staged, fence = self._stage(self._slots, Lane.FETCH, there, coming, [*away, *going])
            here = there | staged
            with self._lanes.behind(Lane.UPDATE, fence):
                if at in flags:
                    join(here["master"], here["values"], here[_REMAINDER])
                step(here)
                if halves:
                    split(here["master"], here["values"], here[_REMAINDER])
            self._put_back(Lane.STATE_DOWN, there, {name: staged[name] for name in going}, fence)
            (flags.add if halves else flags.discard)(at)
        return fence  # Lanes work in order, so the last piece ends after the others.

    def _on_cpu(self, rows: Rows, away: Sequence[str], runs: Sequence[Run]) -> Fence:
        if not away:
            for part, step in runs:
                step({name: row[part] for name, row in rows.items()})
            return Fence()
        coming = (
            (there, step, *self._stage(self._host_slots, Lane.STATE_DOWN, there, away))
            for there, step in self._pieces(rows, runs)
        )
        # The next piece travels while this one is updated.
        for (there, step, staged, fence), _ in pairwise(chain(coming, [None])):  # type: ignore[misc]
            self._lanes.pause(fence)
            step(there | staged)
            self._put_back(Lane.FETCH, there, staged, fence)
        return fence

    def _stage(
        self, slots: Slots, lane: Lane, rows: Rows, names: Sequence[str], unread: Sequence[str] = ()
    ) -> tuple[Rows, Fence]:
        """A piece is queued only once its slot is free. With all of them queued at once, the next forward
        pass could fetch nothing until the step was over."""
        slot, fence = next(slots)
        staged = self._carve(slot, rows, list(dict.fromkeys([*names, *unread])))
        self._lanes.pause(fence)
        with self._lanes.behind(lane, fence):
            for name in _read(rows, names):
                staged[name].copy_(rows[name], non_blocking=True)
        return staged, fence

    def _put_back(self, lane: Lane, rows: Rows, staged: Rows, fence: Fence) -> None:
        with self._lanes.behind(lane, fence):
            for name in staged.keys() - {"gradients"}:
                rows[name].copy_(staged[name], non_blocking=True)

    def _pieces(self, rows: Rows, runs: Sequence[Run]) -> Iterator[tuple[Rows, Step]]:
        for part, step in runs:
            for piece in pieces(part, self._piece):
                yield {name: row[piece] for name, row in rows.items()}, step

    def _carve(self, slot: torch.Tensor, rows: Rows, names: Sequence[str]) -> Rows:
        staged, used = {}, 0
        for name in names:
            staged[name] = slot[used : used + rows[name].nbytes].view(rows[name].dtype)
            used += self._piece * rows[name].dtype.itemsize
        return staged


def runs_of(bundle: Bundle, key: Callable[[Weight], Hashable], step: Callable[[Weight], Step]) -> list[Run]:
    """Neighbours with equal keys share a run. A weight with no gradient is left alone, as torch leaves it."""
    runs = []
    for shared, group in groupby(bundle.weights, lambda each: key(each) if each.has_gradient else None):
        weights = list(group)
        parts = [part for each in weights if (part := each.owned_by(bundle.group.rank)[1]).stop]
        if shared is not None and parts:
            runs.append((slice(parts[0].start, parts[-1].stop), step(weights[0])))
    return runs


def _rows(bundle: Bundle) -> Rows:
    assert bundle.gradients is not None
    return {**bundle.state, "values": bundle.values.shard, "gradients": bundle.gradients.shard}


def _on_host(bundle: Bundle) -> list[str]:
    at = bundle.places
    places = {**dict.fromkeys(bundle.state, at.state), "values": at.values, "gradients": at.gradients}
    return [name for name, place in places.items() if place is Place.HOST]


def _can_halve(bundle: Bundle) -> bool:
    """A rare master changes in its last bit, and deterministic results must not depend on the layout."""
    kind, at = bundle.spec.kind, bundle.places
    is_apart = at.state is Place.HOST and at.values is not Place.HOST
    return is_apart and kind.has_remainder and not torch.are_deterministic_algorithms_enabled()


def _read(rows: Rows, names: Sequence[str]) -> list[str]:
    return [name for name in names if name != "values" or "master" not in rows]
