"""Lets no rank into a collective until all of its group have asked for that same one.

Each rank posts a request in a round of the channel. A collective on activations is granted once its whole
group asks for it. Failing that, all serve one rank's wish to gather a weight or to reduce its gradient, which
anyone can do at any time: a rank that has no such gradient yet adds zeros. So ranks with batches of their own
may have other lengths, plans and paths through the model. A *meeting* begins and ends each pass.

A round costs a trip between the hosts. So once a pass has run twice with no rank waiting for another, its
collectives are *leased*, and run with no rounds. A rank that leaves that course, or fails, first plays its
part in the rest of them with zeros. What no rank came to gives no weight a gradient.
"""

from __future__ import annotations

import itertools
import weakref
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from snugfit.internal.calls import Sealed, plain_dispatch, unobserved
from snugfit.internal.ranks import Channel, Topic, finish_all

_MOST_COURSES = 16


class Errand(IntEnum):
    SHARE = 0
    GATHER = 1
    REDUCE = 2
    MEET = 3


class Purpose(IntEnum):
    """Of a meeting."""

    STARTING_A_CALL = 0
    ENDING_A_CALL = 1
    STARTING_A_BACKWARD_PASS = 2
    ENDING_A_BACKWARD_PASS = 3
    TAKING_AN_OPTIMIZER_STEP = 4


class Petition(NamedTuple):
    errand: int
    subject: int
    """A weight's number, a purpose, or a digest of the collective and its group."""
    size: int = 0
    """Of that group."""


class Servable(Protocol):
    def serve(self, errand: int) -> Callable[[], object] | None:
        """If the weight is to get its first gradient by this, that happens only when the result is called."""


class _Course(NamedTuple):
    number: int
    """Of the pass that it was noted in. 0 until two in a row have been alike."""
    petitions: list[Petition]
    stand_ins: list[Callable[[], object]]


def digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


class Courier(Sealed):
    _latest: ClassVar[Courier | None] = None

    @classmethod
    def current(cls) -> Courier:
        channel = Channel.current()
        if cls._latest is None or cls._latest.channel is not channel:
            cls._latest = cls(channel)
        return cls._latest

    def __init__(self, channel: Channel) -> None:
        self.channel, channel.before_failing = channel, self._leave_course
        self.groups: dict[str, Sequence[int]] = {}
        """The members of each, by its name."""
        self._made: dict[Hashable, Any] = {}
        self._weights, self._numbers = weakref.WeakValueDictionary[int, Servable](), itertools.count()
        self._courses, self._passes = OrderedDict[Hashable, _Course](), 0
        self._key: Hashable = None
        self._noted: _Course | None = None
        self._leased = deque[tuple[Petition, Callable[[], object]]]()
        self._is_serving = self._is_forward = False
        self.is_selective = False
        """The latest backward pass is for chosen tensors only, and so leaves the weights' gradients alone."""
        self._read_at, self._clock = dict[int, int](), itertools.count(1)
        """When a forward pass last gathered each weight."""

    def group(self, members: Sequence[Sequence[int]], backend: str | None = None) -> Any:
        """The one of these that has this rank. All ranks ask together."""
        if (key := (repr(members), backend)) not in self._made:
            group = self._made[key] = self.channel.new_group(backend, members)
            self.groups[group.group_name] = next(each for each in members if self.channel.rank in each)
        return self._made[key]

    def enrol(self, weight: Servable) -> int:
        self._weights[number := next(self._numbers)] = weight
        return number

    def ask(self, mine: Petition, stand_in: Callable[[], object] | None = None) -> None:
        """Returns once it is this rank's turn. `stand_in` plays its part in the collective, if anything
        can."""
        if not self._is_serving:
            self._wait_for_turn(mine, stand_in)
        if mine.errand == Errand.GATHER and self._is_forward:
            self._read_at[mine.subject] = next(self._clock)

    def _wait_for_turn(self, mine: Petition, stand_in: Callable[[], object] | None) -> None:
        if self._leased and self._leased[0][0] == mine:
            self._leased.popleft()
            return
        self._rounds(mine, [self._read_at.get(mine.subject, 0)])
        if mine.errand != Errand.SHARE:
            stand_in = self._server(mine)
        if self._noted is not None and stand_in is not None:
            self._noted.petitions.append(mine)
            self._noted.stand_ins.append(stand_in)
        else:
            self._noted = None

    def meet(self, purpose: Purpose, key: Hashable = None, facts: Sequence[int] = ()) -> list[list[int]]:
        """Gives each rank's `facts`. A pass that begins here is likely to go as the last with its `key`
        did."""
        known = self._courses.get(key)
        rows = self._rounds(Petition(Errand.MEET, purpose), [known.number if known else 0, *facts])
        finish_all()
        self._keep_course()
        self._passes, self._key = self._passes + 1, key
        self._is_forward = purpose == Purpose.STARTING_A_CALL
        if known is not None and known.number and all(row[0] == known.number for row in rows):
            self._courses.move_to_end(key)
            self._leased.extend(zip(known.petitions, known.stand_ins, strict=True))
        elif key is not None:
            self._noted = _Course(self._passes, [], [])
        return [row[1 : 1 + len(facts)] for row in rows]

    def _keep_course(self) -> None:
        noted, self._noted = self._noted, None
        if noted is not None:
            earlier = self._courses.pop(self._key, None)
            is_steady = earlier is not None and earlier.petitions == noted.petitions
            self._courses[self._key] = noted if is_steady else noted._replace(number=0)
            if len(self._courses) > _MOST_COURSES:
                self._courses.popitem(last=False)

    def _leave_course(self) -> list[Any]:
        """For each collective that was left: what hands over a first gradient, or None."""
        self._noted, withheld = None, []
        if self._leased:
            self._courses.pop(self._key, None)
        while self._leased:
            petition, stand_in = self._leased.popleft()
            with self._serving():
                withheld.append(stand_in())
            if petition.errand == Errand.SHARE:
                withheld[-1] = None
        finish_all()
        return withheld

    def _rounds(self, mine: Petition, facts: Sequence[int] = ()) -> list[list[int]]:
        withheld = self._leave_course() if self._leased else []
        while True:
            try:
                rows = self.channel.exchange(
                    Topic.MESH, [*mine, *facts, *[0] * (5 - len(facts)), len(withheld)]
                )
                self._hand_over(withheld[: len(withheld) - min(row[-1] for row in rows)])
                withheld = []
                if self._is_granted(mine, rows):
                    return [row[3:] for row in rows]
            except Exception:
                self._noted = None
                raise
            self._noted = None

    def _is_granted(self, mine: Petition, rows: list[list[int]]) -> bool:
        posted = [Petition(*row[:3]) for row in rows]
        if agreed := {
            each for each in posted if each.errand == Errand.SHARE and posted.count(each) >= each.size
        }:
            return mine in agreed
        if wishes := [row for row in rows if row[0] in (Errand.GATHER, Errand.REDUCE)]:
            first = Petition(*min(wishes, key=_progress)[:3])
            if first != mine:
                with self._serving():
                    withheld = self._server(first)()
                self._hand_over([withheld])
            return first == mine
        if len(set(posted)) > 1 or mine.errand != Errand.MEET:
            raise self.channel.out_of_step(list(map(_doing, posted)))
        return True

    def _hand_over(self, withheld: Sequence[Callable[[], object] | None]) -> None:
        for each in filter(None, withheld):
            with self._serving():
                each()

    def _server(self, wish: Petition) -> Callable[[], Any]:
        weights = self._weights
        return lambda: weights[wish.subject].serve(wish.errand)

    @contextmanager
    def _serving(self) -> Iterator[None]:
        self._is_serving = True
        try:
            with unobserved(), torch.inference_mode(False), plain_dispatch():
                yield
        finally:
            self._is_serving = False


def _progress(row: Sequence[int]) -> tuple[int, int]:
    """The rank that is furthest behind goes first, so that it catches up.

    One that has yet to gather is behind one that reduces. Gradients come in the reverse order of the reads.
    """
    errand, number, _, read_at, *_ = row
    return errand, number if errand == Errand.GATHER else -read_at


def _doing(petition: Petition) -> str:
    if petition.errand == Errand.MEET:
        return Purpose(petition.subject).name.replace("_", " ").lower()
    return f"inside a pass, at collective {petition.subject:08x}"
