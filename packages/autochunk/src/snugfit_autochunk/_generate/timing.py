"""How long a generated kernel takes: its memory traffic and its arithmetic overlap, but not fully.

With products, few programs share a multiprocessor, and the two add up. The constants fit 65 kernels on an
H200.
"""

import math
from collections import defaultdict
from collections.abc import Collection

from snugfit.plugin import Rates
from snugfit_autochunk._generate.lowering import Lowered
from snugfit_autochunk._generate.source import Source
from snugfit_autochunk._generate.tiling import Access, Line, Tiling
from snugfit_autochunk._generate.values import Across, Formula, TileProduct

# Of torch's, that one from Python takes as long as.
_LAUNCHES = 3
# Of the rate of cuBLAS's largest products.
_PRODUCT_SHARE = 0.8
# Kernels with products took so much longer than that sum, and those with a norm or a softmax longer still.
_WITH_PRODUCTS, _WITH_WHOLE_ROWS = 1.2, 1.65
# Instructions for each element.
_REDUCING = 4


def flops_of(kernel: Lowered, tiling: Tiling) -> int:
    products = (each for each in kernel.values if isinstance(each, TileProduct))
    return sum(2 * tiling.rows.size * each.depth.size * each.columns.size for each in products)


def seconds_of(kernel: Lowered, tiling: Tiling, source: Source, rates: Rates) -> float:
    moved = _moved_bytes(kernel, tiling)
    products = sum(
        2 * _elements(tiling, [tiling.lines[each.depth], tiling.lines[each.columns]])
        for each in kernel.values
        if isinstance(each, TileProduct)
    )
    computing = 2 * _instructions(kernel, tiling, source) / rates.fp32_flops
    computing += products / (_PRODUCT_SHARE * rates.half_flops)
    moving = moved / rates.bytes_per_second
    if products:
        has_rows = any(isinstance(each, Across) for each in kernel.values)
        work = (moving + computing) * (_WITH_WHOLE_ROWS if has_rows else _WITH_PRODUCTS)
    else:
        work = math.hypot(moving, computing)
    work *= max(rates.tiles / tiling.programs, 1)
    launches = 1 + bool(kernel.shared)
    return max(work + (2 * launches - 1) * rates.start_seconds, launches * _LAUNCHES * rates.launch_seconds)


def _elements(tiling: Tiling, lines: Collection[Line]) -> int:
    """How often all programs together compute a value that changes along these lines."""
    own = math.prod(x.block * (x.blocks if x.role == "loop" else 1) for x in lines if x is not tiling.rows)
    rows = tiling.rows.block * tiling.rows.blocks
    return own * rows * (tiling.grid.blocks if tiling.grid else 1)


def _instructions(kernel: Lowered, tiling: Tiling, source: Source) -> float:
    total = 0.0
    for value, lines in source.lines.items():
        share = 1 if tiling.rows in lines else 1 / tiling.rows.block
        if isinstance(value, Formula):
            total += value.instructions * _elements(tiling, lines) * share
        elif isinstance(value, Across):
            total += _REDUCING * _elements(tiling, [tiling.lines[value.columns]])
    reduced = (sink.values[0] for sink in kernel.sinks if sink.reduced)
    return total + sum(_REDUCING * _elements(tiling, source.lines[each]) for each in reduced)


def _moved_bytes(kernel: Lowered, tiling: Tiling) -> float:
    """A program that loads the same rows twice finds them in its cache."""
    passes = defaultdict[tuple[int, object], list[Access]](list)
    for access in tiling.accesses:
        passes[access.tensor, tuple(access.steps.get(leaf) for leaf in tiling.rows.leaves)].append(access)
    stored, moved = {sink.tensor for sink in kernel.sinks}, 0.0
    for (tensor, _), accesses in passes.items():
        is_gathered = any(leaf not in tiling.lines for each in accesses for leaf in each.steps)
        most = math.inf if is_gathered or tensor in stored else kernel.tensors[tensor].nbytes
        moved += min(sum(each.nbytes for each in accesses), most) * max(_waste(x, tiling) for x in accesses)
    return moved


def _waste(access: Access, tiling: Tiling) -> float:
    """Memory moves in pieces of 32 bytes, whose other elements a neighbouring load may or may not use."""
    lines = {tiling.lines[leaf] for leaf in access.steps if leaf in tiling.lines}
    steps = [next(access.steps[x] for x in reversed(line.leaves) if x in access.steps) for line in lines]
    least = min(steps, default=1)
    return 1 if least <= 4 else 3 if least <= 16 else 8
