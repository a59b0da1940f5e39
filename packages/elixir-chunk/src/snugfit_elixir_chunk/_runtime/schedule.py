"""When each chunk will be used next, judged by the last pass of the same kind."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

# A longer pass is a loop over the model, such as generation, and its start says all there is to know.
_LONGEST = 1 << 16
# A layer that straddles two chunks uses both in a checkpointed backward pass, and so does the one before it.
_LOOK_AHEAD = 4


class UseOrder:
    """A wrong guess costs time, never correctness. Chunks are known by their numbers."""

    def __init__(self, guesses: dict[Hashable, Sequence[int]]) -> None:
        self._passes, self._kind = dict(guesses), next(iter(guesses))
        self._seen: list[int] = []
        self._order: Sequence[int] = ()
        self._uses: dict[int, list[int]] = {}
        self.follow(())
        self._expect(self._passes[self._kind])

    def follow(self, travelling: Collection[int]) -> None:
        """Only these chunks are `upcoming`."""
        self._travelling, self._ahead = frozenset(travelling), list[tuple[int, ...]]()

    def start(self, kind: Hashable) -> None:
        if self._seen:
            self._passes[self._kind] = self._seen
        self._kind, self._seen = kind, []
        self._expect(self._passes.get(kind, self._order))

    def _expect(self, order: Sequence[int]) -> None:
        self.position = -1
        if order != self._order:
            uses = defaultdict(list)
            for at, number in enumerate(order):
                uses[number].append(at)
            self._order, self._uses, self._ahead = order, uses, []

    def note(self, number: int) -> bool:
        """Says whether this use follows one of another chunk."""
        if self._seen and self._seen[-1] == number:
            return False
        if len(self._seen) < _LONGEST:
            self._seen.append(number)
        else:
            self._seen[-1] = number
        if number in self._uses:
            self.position = self.next_use(number) % len(self._order)
        return True

    def next_use(self, number: int) -> int:
        """A position after the present one. Past the end lies the next pass."""
        if not (uses := self._uses.get(number)):
            return 2 * len(self._order) + 1
        at = bisect_right(uses, self.position)
        return uses[at] if at < len(uses) else uses[0] + len(self._order)

    def needed_at(self, number: int) -> int:
        """As `next_use`, but the latest chunk is taken to be still in use."""
        return max(self.position, 0) if self._seen[-1:] == [number] else self.next_use(number)

    def upcoming(self) -> Sequence[int]:
        """The next few, each once. A pass may go back and forth between two chunks many times, as between a
        layer's frozen weights and its adapters."""
        if not self._ahead:
            ahead: list[tuple[int, ...]] = [()]
            for number in reversed(self._order):
                later = ahead[-1]
                if number in self._travelling:
                    later = (number, *(each for each in later if each != number))[:_LOOK_AHEAD]
                ahead.append(later)
            self._ahead = ahead[::-1]
        return self._ahead[self.position + 1]
