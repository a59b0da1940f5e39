"""Reads an einsum equation."""

from collections.abc import Hashable, Sequence


def einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[list[Hashable]], list[Hashable]]:
    """A label for each dimension of each operand and of the result. Those under `...` count back from -1."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spare = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(c for c in set(left) if c.isalpha() and left.count(c) == 1))

    def labels(term: str, count: int) -> list[Hashable]:
        head, dots, tail = term.partition("...")
        return [*head, *range(-count if dots else 0, 0), *tail]

    return [labels(term, count) for term, count in zip(terms, spare, strict=True)], labels(right, max(spare))
