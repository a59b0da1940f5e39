"""The longest length whose need is within a budget, in few probes, as each costs a trace or a plan.

Memory is close to a polynomial in the length, so the line through two probes on logarithmic axes says
nearly where it meets the budget. Lengths lie on a grid of seven significant bits, at most 1.6% apart. The
search ends when a length that fits and the next, which does not, have both been probed.
"""

import math
from collections.abc import Callable

LONGEST = 1 << 30
_BITS, _MOST_GROWTH, _PATIENCE = 7, 64, 4


def on_grid(length: int) -> int:
    """Rounded down."""
    spare = max(length.bit_length() - _BITS, 0)
    return length >> spare << spare


def longest(need: Callable[[int], float], budget: int, start: int, most: int) -> int:
    """0 if even a length of 1 is over."""
    fits, over, length = 0, most + 1, min(start, most)
    probes: list[tuple[int, float]] = []
    slow = 0
    while True:
        probes.append((length, need(length)))
        before = over - fits
        fits, over = (length, over) if probes[-1][1] <= budget else (fits, length)
        following = min(on_grid(fits) + (1 << max(fits.bit_length() - _BITS, 0)), most)
        if fits == most or following >= over:
            return fits
        # Where memory moves in steps, lines creep towards the answer. Halving the range then bounds the work.
        slow = slow + 1 if over <= most and 2 * (over - fits) > before else 0
        guess = _crossing(probes, budget) if slow < _PATIENCE else None
        if guess is None or not fits <= guess <= over or guess > _MOST_GROWTH * max(fits, length):
            is_open = over > most
            guess = min(_MOST_GROWTH * fits, most) if is_open else math.sqrt(max(fits, 1) * over)
        length = most if guess >= most and over > most else max(on_grid(min(int(guess), over - 1)), following)


def _crossing(probes: list[tuple[int, float]], budget: int) -> float | None:
    """By the last two probes; from one alone, as if memory were proportional to the length."""
    length, size = probes[-1]
    before, earlier = probes[-2] if len(probes) > 1 else (2 * length, 2 * size)
    if not size or not earlier:
        return None
    slope = math.log(size / earlier) / math.log(length / before)
    if slope <= 0:
        return None
    if slope < 1:  # A fixed part hides the growth, so a straight line is nearer than a power.
        return length + (budget - size) * (length - before) / (size - earlier)
    return length * math.exp(math.log(budget / size) / slope)
