"""Vector clocks, and a record of accesses to a buffer that finds those which nothing orders."""

from dataclasses import dataclass, field


class Actor:
    """A stream or a host thread. Its clock holds the last access of each actor that is known to precede."""

    def __init__(self, name):
        self.name, self.clock = name, {}

    def follow(self, clock):
        for actor, tick in clock.items():
            if self.clock.get(actor, 0) < tick:
                self.clock[actor] = tick

    def tick(self):
        self.clock[self] = self.clock.get(self, 0) + 1


@dataclass(frozen=True)
class Access:
    actor: Actor
    start: int
    stop: int
    is_write: bool
    operator: object = field(compare=False)

    def __str__(self):
        verb = "writes" if self.is_write else "reads"
        return f"{self.operator} on {self.actor.name} {verb} bytes {self.start}:{self.stop}"

    def conflicts_with(self, other):
        return (self.is_write or other.is_write) and self.start < other.stop and other.start < self.stop


class History:
    def __init__(self):
        self._ticks = {}

    def clear(self):
        self._ticks.clear()

    def unordered(self, clock):
        return [access for access, tick in self._ticks.items() if clock.get(access.actor, 0) < tick]

    def add(self, access):
        """Returns the earlier accesses that race with it."""
        races = [each for each in self.unordered(access.actor.clock) if each.conflicts_with(access)]
        if access.is_write:  # What follows this write also follows all that it covers.
            for each in [e for e in self._ticks if access.start <= e.start and e.stop <= access.stop]:
                del self._ticks[each]
        self._ticks.pop(access, None)
        self._ticks[access] = access.actor.clock[access.actor]
        return races
