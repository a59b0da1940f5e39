"""A stage of a save or a load ends on all ranks alike: if one fails, all raise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from snugfit import SnugfitError
from snugfit_elixir_chunk._runtime.ranks import Ranks

T = TypeVar("T")


@dataclass(frozen=True)
class Together:
    ranks: Ranks
    failure: str
    """The sentence that an error opens with."""

    def run(self, stage: Callable[[], T]) -> T:
        """Returns this rank's own result."""
        try:
            result = stage()
        except BaseException as error:
            reasons = self.ranks.collect(reason_for(error))
            if not isinstance(error, Exception):
                raise
            raise self._error(reasons) from error
        if any(reasons := self.ranks.collect("")):
            raise self._error(reasons)
        return result

    def on_first(self, stage: Callable[[], T]) -> T:
        """Rank 0 runs it, and all get its result."""
        return self.ranks.collect(self.run(lambda: [stage()] if self.ranks.rank == 0 else []))[0][0]

    def _error(self, reasons: list[str]) -> SnugfitError:
        rank, reason = next(each for each in enumerate(reasons) if each[1])
        return SnugfitError(f"{self.failure} {reason}" + f" (On rank {rank}.)" * (len(set(reasons)) > 1))


def reason_for(error: BaseException) -> str:
    return str(error) if isinstance(error, SnugfitError) else f"{type(error).__name__}: {error}"
