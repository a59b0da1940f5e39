"""Launches a Triton kernel whose sizes and strides are known, without Triton's look-up of each."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


class Launch(NamedTuple):
    programs: int
    fixed: tuple[object, ...]  # the arguments after the tensors and floats
    warps: int
    stages: int


@dataclass(frozen=True)
class Launcher:
    module: str  # named, as Triton is imported only on first use
    kernel: str
    launches: Sequence[Launch]  # to try in turn, until one fits the card's shared memory
    _compiled: dict[tuple[int, ...], Callable[..., None]] = field(default_factory=dict)

    def __call__(self, tensors: Sequence[Tensor | None], *floats: float) -> None:
        # Only the card and alignment can differ between calls.
        variant = tuple([t.get_device() * 2 + (t.data_ptr() % 16 == 0) for t in tensors if t is not None])
        if variant in self._compiled:
            self._compiled[variant](*tensors, *floats)
            return
        from triton import OutOfResources

        for launch in self.launches[:-1]:
            with contextlib.suppress(OutOfResources):
                return self._compile_and_launch(variant, launch, (*tensors, *floats))
        self._compile_and_launch(variant, self.launches[-1], (*tensors, *floats))

    def _compile_and_launch(
        self, variant: tuple[int, ...], launch: Launch, operands: Sequence[object]
    ) -> None:
        kernel = getattr(importlib.import_module(f"snugfit_kernels.{self.module}"), self.kernel)
        grid = (launch.programs, 1, 1)
        compiled = kernel[grid](*operands, *launch.fixed, num_warps=launch.warps, num_stages=launch.stages)
        if compiled is not None:  # the interpreter compiles nothing
            run = compiled[grid]
            self._compiled[variant] = lambda *operands: run(*operands, *launch.fixed)
