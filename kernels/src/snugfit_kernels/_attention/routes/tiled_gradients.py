"""Attention's gradients through our own kernels: everything about a launch that can be worked out once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit_kernels._attention.blocks import limit_bytes
from snugfit_kernels._attention.problem import Arguments, AttentionProblem, Wanted
from snugfit_kernels._attention.routes.blockwise_gradients import BlockwiseGradient
from snugfit_kernels._attention.routes.reach import MaskReach
from snugfit_kernels._attention.routes.tiled import Arrangement
from snugfit_kernels._attention.routes.tiles import Tile, choose_gradient_tiles
from snugfit_kernels._common.launcher import Launch, Launcher, kernel_in
from snugfit_kernels._common.sizes import allocated_bytes
from snugfit_kernels._common.switch import UnlessItFails

_MODULE = "_attention.routes.triton_gradients"
# A bias may have few tiles, each with a long sum. Those are split until there are about four programs for
# each of an H100's multiprocessors, but not into sums so short that starting one is most of its time.
_ENOUGH_PROGRAMS, _FEWEST_STEPS = 528, 8
_SUM_TILE = 1024


@dataclass(frozen=True)
class TritonGradient:
    wanted: Wanted
    arrangement: Arrangement
    launcher: Launcher
    splits: int = 1
    summer: Launcher | None = None  # adds up the splits
    reach: MaskReach | None = None

    @classmethod
    def plan(cls, problem: AttentionProblem, wanted: Wanted) -> "TritonGradient":
        if wanted < Wanted.QUERY:
            return cls._for_bias(problem, wanted)
        arrangement, launches = Arrangement.of(problem), []
        shared = arrangement.arguments(list(map(arrangement.strides, problem.extras)))
        for tile in choose_gradient_tiles(problem, wanted):
            programs = math.prod(problem.batch) * _tile_counts(problem, tile)[wanted is Wanted.KEY_AND_VALUE]
            launches.append(Launch(programs, (*shared, *_tiling(problem, tile)), *tile[2:]))
        kernel = "query_gradient_kernel" if wanted is Wanted.QUERY else "key_value_gradients_kernel"
        reach = MaskReach.plan(problem, arrangement.masks, of_keys=wanted is Wanted.KEY_AND_VALUE)
        return cls(wanted, arrangement, Launcher(kernel_in(_MODULE, kernel), launches), reach=reach)

    @classmethod
    def _for_bias(cls, problem: AttentionProblem, wanted: Wanted) -> "TritonGradient":
        sizes = problem.extras[-1].sizes
        arrangement = Arrangement.of(
            problem, sorted(range(len(problem.batch)), key=lambda at: sizes[at] == 1)
        )
        shared, count = (
            arrangement.arguments(list(map(arrangement.strides, problem.extras))),
            math.prod(sizes),
        )
        sharing = math.prod(problem.batch) // math.prod(sizes[:-2])
        sums = sizes[-2] == 1, sizes[-1] == 1
        launches, splits = [], 0
        for tile in choose_gradient_tiles(problem, wanted):
            counts = _tile_counts(problem, tile)
            summed_tiles = math.prod(each for each, summed in zip(counts, sums, strict=True) if summed)
            programs = math.prod(sizes[:-2]) * math.prod(counts) // summed_tiles
            steps = sharing * summed_tiles
            splits = splits or max(min(_ENOUGH_PROGRAMS // programs, steps // _FEWEST_STEPS), 1)
            fixed = (*shared, sharing, steps, splits, count, int(wanted), *sums, *_tiling(problem, tile))
            launches.append(Launch(programs * splits, fixed, *tile[2:]))
        summer = Launcher(
            kernel_in(_MODULE, "sum_kernel"),
            [Launch(-(-count // _SUM_TILE), (count, splits, _SUM_TILE), 4, 2)],
        )
        launcher = Launcher(kernel_in(_MODULE, "bias_gradient_kernel"), launches)
        return cls(wanted, arrangement, launcher, splits, summer if splits > 1 else None)

    @property
    def workspace_bytes(self) -> int:
        count = self.splits * math.prod(self.arrangement.problem.extras[-1].sizes) if self.summer else 0
        others = sum(each.workspace_bytes for each in (self.arrangement, self.reach) if each)
        return others + allocated_bytes(count, torch.float32, "cuda")

    def run(self, gradient: Tensor, given: Arguments, saved: list[Tensor], outputs: Sequence[Tensor]) -> None:
        with UnlessItFails():
            self._launch(gradient, given, saved, outputs)
            return
        where = gradient.device.type
        limit = limit_bytes(where, torch.get_num_threads())
        twin = BlockwiseGradient.plan(self.arrangement.problem, self.wanted, where, limit)
        twin.run(gradient, given, saved, outputs)

    def _launch(
        self, gradient: Tensor, given: Arguments, saved: list[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        masks = self.arrangement.mask_tensors(given.biases, given.keep)
        inputs, numbers = (
            (*given[:3], *masks, gradient, *saved),
            (self.arrangement.rounded(given.fill), given.scale),
        )
        if self.wanted >= Wanted.QUERY:
            bounds = self.reach.run(masks, numbers[0]) if self.reach else None
            self.launcher((*inputs, *outputs, bounds), *numbers)
            return
        if self.summer is None:
            self.launcher((*inputs, *outputs), *numbers)
            return
        partials = outputs[0].new_empty(self.splits * outputs[0].numel(), dtype=torch.float32)
        self.launcher((*inputs, partials), *numbers)
        self.summer((partials, outputs[0]))


def _tile_counts(problem: AttentionProblem, tile: Tile) -> tuple[int, int]:
    return -(-problem.query_length // tile.queries), -(-problem.key_length // tile.keys)


def _tiling(problem: AttentionProblem, tile: Tile) -> tuple[int, ...]:
    whole = problem.query_length % tile.queries == 0, problem.key_length % tile.keys == 0
    return *whole, tile.queries, tile.keys
