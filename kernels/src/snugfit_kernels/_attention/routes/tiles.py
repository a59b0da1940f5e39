"""Tile shapes for the Triton kernel. A table, because autotuning at run time allocates and takes seconds."""

import math
from typing import NamedTuple

from snugfit_kernels._attention.problem import AttentionProblem, Wanted


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # for each thread at most, so that more programs share a multiprocessor


_GENERAL = Tile(64, 32, 4, 3)
_FRUGAL = (Tile(64, 32, 4, 1), Tile(16, 16, 4, 1))  # for cards with less shared memory

# (bytes an element, widest head, has a bias): the fastest of 4 to 12 shapes, where that is not _GENERAL.
# Beside each are its time and _GENERAL's on an H200 with Triton 3.6, for batch × heads × length × head size.
_FASTEST = {
    (2, 32, True): Tile(64, 64, 4, 3, 128),  # 512 × 4 × 512 × 32, two biases: 0.44 ms, 0.47 ms
    (2, 64, False): Tile(128, 64, 8, 3),  # 16 × 12 × 1024 × 64: 0.139 ms, 0.151 ms
    (2, 64, True): Tile(128, 64, 4, 3),  # the same: 0.176 ms, 0.191 ms
    (2, 128, False): Tile(128, 64, 8, 3),  # 4 × 16 × 2048 × 128: 0.31 ms, 0.37 ms
    (2, 128, True): Tile(128, 64, 8, 3),  # the same: 0.37 ms, 0.40 ms
    (2, 256, True): Tile(128, 32, 8, 3),  # 4 × 8 × 2048 × 256: 0.35 ms, 0.65 ms (with 2 stages)
    (4, 32, True): Tile(128, 32, 4, 2),  # 256 × 4 × 1024 × 32, two biases: 2.41 ms, 2.69 ms
    (4, 64, True): Tile(128, 32, 8, 3),  # 16 × 12 × 1024 × 64: 0.88 ms, 1.09 ms
    (4, 128, True): Tile(128, 64, 8, 2),  # 4 × 16 × 2048 × 128: 3.32 ms, 4.86 ms
    (4, 128, False): Tile(128, 64, 8, 2),  # the same, on an H100 and of these two only: 3.13 ms, 4.83 ms
}
# (bytes an element, widest head): for the gradient of the query or a bias, and for those of key and value.
_GRADIENTS = {
    (2, 32): (Tile(64, 32, 4, 3), Tile(32, 64, 4, 3)),
    (2, 64): (Tile(64, 64, 4, 3), Tile(32, 64, 4, 3)),
    (2, 128): (Tile(128, 32, 8, 2), Tile(16, 128, 8, 2)),
    (2, 256): (Tile(32, 32, 8, 2), Tile(32, 32, 8, 2)),
    (4, 32): (Tile(64, 32, 4, 2), Tile(32, 64, 4, 2)),
    (4, 64): (Tile(64, 16, 4, 2), Tile(16, 64, 4, 2)),
    (4, 128): (Tile(16, 32, 4, 1), Tile(16, 16, 4, 1)),
}
# A bias's gradient for 512 × 4 × 512 × 32 takes 0.54 ms with this on an H200, and 0.68 with the query's tile.
_NARROW_BIAS_GRADIENT = Tile(64, 128, 4, 3)
MULTIPROCESSORS = 132  # of an H100 or H200


def padded_width(size: int) -> int:
    """The power of two that holds `size`, and the least that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())


def _limited(problem: AttentionProblem, tile: Tile) -> Tile:
    """A boolean mask or ragged tiles take more registers, which a limit would spill."""
    is_plain = problem.keep is None and problem.query_length % 16 == problem.key_length % 16 == 0
    return tile if is_plain else tile._replace(registers=None)


def choose_tiles(problem: AttentionProblem) -> tuple[Tile, ...]:
    """The tiles to try, best first, until one fits the card's shared memory."""
    width = max(32, padded_width(max(problem.head_size, problem.value_size)))
    best = _FASTEST.get((problem.dtype.itemsize, width, bool(problem.biases)), _GENERAL)
    programs = math.prod(problem.batch) * -(-problem.query_length // best.queries)
    if problem.query_length <= _GENERAL.queries or programs < MULTIPROCESSORS:
        best = _GENERAL  # a larger tile would be half empty, or leave multiprocessors idle
    return tuple(dict.fromkeys((_limited(problem, best), _GENERAL, *_FRUGAL)))


def choose_gradient_tiles(problem: AttentionProblem, wanted: Wanted) -> tuple[Tile, ...]:
    """Only the narrowest heads in half precision were timed. The others were chosen by their registers."""
    width = max(32, padded_width(max(problem.head_size, problem.value_size)))
    best = _GRADIENTS[problem.dtype.itemsize, width][wanted is Wanted.KEY_AND_VALUE]
    if wanted < Wanted.QUERY and (problem.dtype.itemsize, width) == (2, 32):
        best = _NARROW_BIAS_GRADIENT
    if problem.key_length % 16 and wanted is not Wanted.KEY_AND_VALUE:
        best = best._replace(keys=min(best.keys, 32))  # an unaligned mask takes a pointer for each element
    return tuple(dict.fromkeys((best, best._replace(stages=1), _FRUGAL[-1])))
