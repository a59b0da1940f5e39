"""The CUDA route through our own kernel: everything about a launch that can be worked out once."""

import contextlib
import functools
import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ._problem import HALF_DTYPES, Operand, Problem, Sizes, allocated_bytes, round_fill
from ._tiles import Tile, choose_tiles, padded_width

_MAX_HEAD_SIZE = {torch.float16: 256, torch.bfloat16: 256, torch.float32: 128}
_INT32_LIMIT = 2**31
_PITCH = 16  # Triton vectorises a load only where it knows the strides to be multiples of this
_MIN_REUSE = 4  # a mask that fewer matrices share is read in place: its copy would rival the scores


@functools.cache
def triton_is_usable() -> bool:
    """Whether Triton is installed and every card is NVIDIA's Ampere or later. With no card, plan for one."""
    cards = range(torch.cuda.device_count())
    return (
        importlib.util.find_spec("triton") is not None
        and torch.version.hip is None
        and all(torch.cuda.get_device_capability(card) >= (8, 0) for card in cards)
    )


@dataclass(frozen=True)
class TritonRoute:
    problem: Problem
    tiles: tuple[Tile, ...]
    repacked: tuple[Operand | None, ...]  # for each bias and keep, the layout that it is copied to
    layout_arguments: tuple[Sizes | None, ...]
    constants: tuple[int, ...]
    workspace_bytes: int
    launchers: dict[tuple[int, ...], Callable[..., None]] = field(default_factory=dict)

    @staticmethod
    def supports(problem: Problem) -> bool:
        return (
            0 < problem.head_size <= _MAX_HEAD_SIZE.get(problem.dtype, 0)
            and problem.value_size <= _MAX_HEAD_SIZE[problem.dtype]
            and problem.score_dtype in (*HALF_DTYPES, torch.float32)
            and math.prod(problem.batch) * -(-problem.query_length // 16) < _INT32_LIMIT  # the grid
        )

    @classmethod
    def plan(cls, problem: Problem) -> "TritonRoute":
        given = (*problem.biases, *[None] * (2 - len(problem.biases)), problem.keep)
        repacked = tuple(mask and _repack(problem, mask) for mask in given)
        masks = [copy or mask for copy, mask in zip(repacked, given, strict=True)]
        operands = [problem.query, problem.key, problem.value, problem.output, *masks]
        axes = _batch_order(problem)
        strides = [each and (*(each.strides[axis] for axis in axes), *each.strides[-2:]) for each in operands]
        constants = (
            problem.head_size,
            padded_width(problem.head_size),
            problem.value_size,
            padded_width(problem.value_size),
            sum(1 << bit for bit, mask in enumerate(masks) if mask and mask.sizes[-2] == 1),
            problem.score_dtype == torch.float16,
            _needs_compensation(problem),
            any(each and _span(each.sizes[-2:], each.strides[-2:]) >= _INT32_LIMIT for each in operands),
        )
        return cls(
            problem=problem,
            tiles=choose_tiles(problem),
            repacked=repacked,
            layout_arguments=(*strides, tuple(problem.batch[axis] for axis in axes[1:])),
            constants=constants,
            workspace_bytes=sum(
                allocated_bytes(_span(copy.sizes, copy.strides), copy.dtype, "cuda")
                for copy in repacked
                if copy
            ),
        )

    def run(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        biases: list[Tensor],
        keep: Tensor | None,
        fill: float,
        scale: float,
    ) -> Tensor:
        problem = self.problem
        output = problem.new_output(query)
        masks = [*biases, *[None] * (2 - len(biases)), keep]
        for slot, copy in enumerate(self.repacked):
            if copy is not None and (mask := masks[slot]) is not None:
                source = problem.biases[slot] if slot < len(biases) else problem.keep
                assert source is not None
                masks[slot] = mask.new_empty_strided(copy.sizes, copy.strides).copy_(source.view(mask))
        fill = 0.0 if keep is None else round_fill(fill, problem.score_dtype)
        tensors = (query, key, value, output, *masks)
        with torch.cuda.device_of(query):  # Triton launches on the current device
            self._launch(tensors, fill, scale)
        return output

    def _launch(self, tensors: tuple[Tensor | None, ...], fill: float, scale: float) -> None:
        # Triton's own look-up inspects every size and stride. Here only the card and alignment can differ.
        variant = tuple([t.get_device() * 2 + (t.data_ptr() % 16 == 0) for t in tensors if t is not None])
        if variant in self.launchers:
            self.launchers[variant](*tensors, fill, scale)
            return
        from ._triton_attention import OutOfResources

        for tile in self.tiles[:-1]:
            with contextlib.suppress(OutOfResources):
                return self._compile_and_launch(variant, tile, (*tensors, fill, scale))
        self._compile_and_launch(variant, self.tiles[-1], (*tensors, fill, scale))

    def _compile_and_launch(self, variant: tuple[int, ...], tile: Tile, operands: tuple[object, ...]) -> None:
        from ._triton_attention import attention_kernel

        problem = self.problem
        tiles = -(-problem.query_length // tile.queries)
        grid = (math.prod(problem.batch) * tiles, 1, 1)
        lengths = (problem.query_length, tiles, problem.key_length)
        fixed = (*self.layout_arguments, *lengths, *self.constants, tile.queries, tile.keys)
        compiled = attention_kernel[grid](*operands, *fixed, num_warps=tile.warps, num_stages=tile.stages)
        if compiled is not None:  # the interpreter compiles nothing
            launch = compiled[grid]
            self.launchers[variant] = lambda *operands: launch(*operands, *fixed)


def _needs_compensation(problem: Problem) -> bool:
    """Whether to spend registers on exact sums: where tiles are many, or eager's own error is smallest.

    For 3 queries and 20,011 keys on an H100, plain sums erred by 5.5e-8 and eager by 1.6e-8.
    """
    return problem.dtype == torch.float32 and (problem.key_length > 2048 or problem.query_length <= 64)


def _span(sizes: Sizes, strides: Sizes) -> int:
    """The elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _batch_order(problem: Problem) -> list[int]:
    """The batch axes, slowest first. Matrices that share a bias run together, which keeps it in the cache."""
    full = [bias for bias in problem.biases if bias.sizes[-2] > 1]
    return sorted(range(len(problem.batch)), key=lambda axis: not any(bias.strides[axis] for bias in full))


def _repack(problem: Problem, mask: Operand) -> Operand | None:
    """The layout worth copying a bias or keep to, if its keys are strided and many matrices read it."""
    if mask.strides[-1] <= 1 or math.prod(mask.sizes) * _MIN_REUSE > problem.score_count:
        return None
    strides, step = [1], -(-mask.sizes[-1] // _PITCH) * _PITCH
    for size in reversed(mask.sizes[:-1]):
        strides.insert(0, step if size > 1 else 0)
        step *= size
    return Operand(mask.sizes, tuple(strides), mask.dtype)
