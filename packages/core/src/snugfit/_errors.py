"""The exceptions and the warning that snugfit raises."""


class SnugfitError(Exception):
    """The base of every error that snugfit raises on purpose."""

    __module__ = "snugfit"


class BudgetError(SnugfitError):
    """A call cannot fit its budget, or a watched block went over it.

    `minimum_bytes` is the smallest budget that works where a plan was refused, and None otherwise.
    For a call that runs in parts it is a lower bound, and the message says so.
    """

    __module__ = "snugfit"

    def __init__(self, message: str, *, minimum_bytes: int | None = None) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes


class SnugfitWarning(UserWarning):
    """Something could not be loaded, traced or measured, and snugfit went on without it."""
