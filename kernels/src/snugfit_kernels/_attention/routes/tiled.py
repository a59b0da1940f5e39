"""The CUDA route through our own kernel: everything about a launch that can be worked out once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit_kernels._attention.blocks import limit_bytes
from snugfit_kernels._attention.problem import Arguments, AttentionProblem, Matrices, round_fill
from snugfit_kernels._attention.routes.blockwise import BlockwiseRoute
from snugfit_kernels._attention.routes.reach import MaskReach
from snugfit_kernels._attention.routes.splits import Splits
from snugfit_kernels._attention.routes.tiles import choose_tiles, padded_width
from snugfit_kernels._common.launcher import Launch, Launcher, kernel_in
from snugfit_kernels._common.sizes import Sizes, allocated_bytes
from snugfit_kernels._common.switch import UnlessItFails

_MAX_HEAD_SIZE = {torch.float16: 256, torch.bfloat16: 256, torch.float32: 128}
_INT32_LIMIT = 2**31
_PITCH = 16  # Triton vectorises a load only where it knows the strides to be multiples of this
_MIN_REUSE = 4  # a mask that fewer matrices share is read in place: its copy would rival the scores


def has_kernel(dtype: torch.dtype, widest_head: int, bias_dtypes: Sequence[torch.dtype]) -> bool:
    return widest_head <= _MAX_HEAD_SIZE.get(dtype, -1) and torch.float64 not in bias_dtypes


@dataclass(frozen=True)
class Arrangement:
    """How the forward and backward kernels see a problem's operands."""

    problem: AttentionProblem
    axes: tuple[int, ...]  # the batch axes, slowest first
    repacked: tuple[Matrices | None, ...]  # for each bias and keep, the layout that it is copied to

    @classmethod
    def of(cls, problem: AttentionProblem, axes: Sequence[int] | None = None) -> "Arrangement":
        repacked = tuple(mask and _repack(problem, mask) for mask in _mask_slots(problem))
        return cls(problem, tuple(axes or _batch_order(problem)), repacked)

    @property
    def masks(self) -> list[Matrices | None]:
        return [copy or mask for copy, mask in zip(self.repacked, _mask_slots(self.problem), strict=True)]

    @property
    def workspace_bytes(self) -> int:
        copies = (copy for copy in self.repacked if copy)
        return sum(allocated_bytes(_span(copy.sizes, copy.strides), copy.dtype, "cuda") for copy in copies)

    def strides(self, operand: Matrices | None) -> Sizes | None:
        return None if operand is None else tuple(operand.strides[axis] for axis in (*self.axes, -2, -1))

    def arguments(self, others: Sequence[Sizes | None]) -> tuple[object, ...]:
        """The strides of query, key, value and the masks; `others`; then the sizes and constants."""
        problem, masks = self.problem, self.masks
        inputs = [problem.query, problem.key, problem.value, *masks]
        operands = [*inputs, problem.output, *problem.extras]
        return (
            *map(self.strides, inputs),
            *others,
            tuple(problem.batch[axis] for axis in self.axes[1:]),
            problem.query_length,
            problem.key_length,
            problem.head_size,
            padded_width(problem.head_size),
            problem.value_size,
            padded_width(problem.value_size),
            sum(1 << bit for bit, mask in enumerate(masks) if mask and mask.sizes[-2] == 1),
            problem.score_dtype == torch.float16,
            any(each and _span(each.sizes[-2:], each.strides[-2:]) >= _INT32_LIMIT for each in operands),
        )

    def mask_tensors(self, biases: list[Tensor], keep: Tensor | None) -> list[Tensor | None]:
        masks = [*biases, *[None] * (2 - len(biases)), keep]
        for slot, copy in enumerate(self.repacked):
            if copy is not None and (mask := masks[slot]) is not None:
                source = _mask_slots(self.problem)[slot]
                assert source is not None
                masks[slot] = mask.new_empty_strided(copy.sizes, copy.strides).copy_(source.view(mask))
        return masks

    def rounded(self, fill: float) -> float:
        return 0.0 if self.problem.keep is None else round_fill(fill, self.problem.score_dtype)


@dataclass(frozen=True)
class TritonRoute:
    problem: AttentionProblem
    arrangement: Arrangement
    launcher: Launcher
    reach: MaskReach | None
    splits: Splits | None

    @property
    def workspace_bytes(self) -> int:
        return sum(each.workspace_bytes for each in (self.arrangement, self.reach, self.splits) if each)

    @staticmethod
    def supports(problem: AttentionProblem) -> bool:
        longest = max(problem.query_length, problem.key_length)
        return (
            problem.head_size > 0
            and has_kernel(problem.dtype, max(problem.head_size, problem.value_size), [problem.score_dtype])
            and math.prod(problem.batch) * -(-longest // 16) < _INT32_LIMIT  # the grid
        )

    @classmethod
    def plan(cls, problem: AttentionProblem) -> "TritonRoute":
        """The problem's one extra, if it has any, is the layout of the statistics."""
        arrangement = Arrangement.of(problem)
        results = [arrangement.strides(each) for each in (problem.output, *(problem.extras or [None]))]
        splits = Splits.plan(problem, arrangement.axes, tuple(results))
        shared, launches = arrangement.arguments(splits.strides if splits else results), []
        for tile in choose_tiles(problem):
            tiles = -(-problem.query_length // tile.queries)
            programs = math.prod(problem.batch) * tiles
            fixed = (
                *shared,
                tiles,
                splits and splits.keys,
                programs,
                _needs_compensation(problem),
                *tile[:2],
            )
            launches.append(Launch(programs * (splits.count if splits else 1), fixed, *tile[2:]))
        launcher = Launcher(kernel_in("_attention.routes.triton_forward", "attention_kernel"), launches)
        reach = None if splits else MaskReach.plan(problem, arrangement.masks, of_keys=False)
        return cls(problem, arrangement, launcher, reach, splits)

    def run(self, given: Arguments, statistics: Sequence[Tensor] = ()) -> Tensor:
        query, key, value, biases, keep, fill, scale = given
        output, masks = self.problem.new_output(query), self.arrangement.mask_tensors(biases, keep)
        results, fill = (output, *(statistics or (None, None))), self.arrangement.rounded(fill)
        with torch.cuda.device_of(query), UnlessItFails():  # Triton launches on the current device
            bounds = self.reach.run(masks, fill) if self.reach else None
            written = self.splits.new_partials(query) if self.splits else results
            self.launcher((query, key, value, *masks, *written, bounds), fill, scale)
            if self.splits:
                self.splits.merger((*written, *results))
            return output
        del output, masks, results
        where = query.device.type
        twin = BlockwiseRoute.plan(self.problem, where, limit_bytes(where, torch.get_num_threads()))
        return twin.run(given, statistics)


def _mask_slots(problem: AttentionProblem) -> tuple[Matrices | None, ...]:
    return *problem.biases, *[None] * (2 - len(problem.biases)), problem.keep


def _needs_compensation(problem: AttentionProblem) -> bool:
    """Whether to spend registers on exact sums: where tiles are many, or eager's own error is smallest.

    For 3 queries and 20,011 keys on an H100, plain sums erred by 5.5e-8 and eager by 1.6e-8.
    """
    return problem.dtype == torch.float32 and (problem.key_length > 2048 or problem.query_length <= 64)


def _span(sizes: Sizes, strides: Sizes) -> int:
    """The elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _batch_order(problem: AttentionProblem) -> list[int]:
    """The batch axes, slowest first. Matrices that share a bias run together, which keeps it in the cache."""
    full = [bias for bias in problem.biases if bias.sizes[-2] > 1]
    return sorted(range(len(problem.batch)), key=lambda axis: not any(bias.strides[axis] for bias in full))


def _repack(problem: AttentionProblem, mask: Matrices) -> Matrices | None:
    """The layout worth copying a bias or keep to, if its keys are strided and many matrices read it."""
    if mask.strides[-1] <= 1 or math.prod(mask.sizes) * _MIN_REUSE > problem.score_count:
        return None
    strides, step = [1], -(-mask.sizes[-1] // _PITCH) * _PITCH
    for size in reversed(mask.sizes[:-1]):
        strides.insert(0, step if size > 1 else 0)
        step *= size
    return Matrices(mask.sizes, tuple(strides), mask.dtype)
