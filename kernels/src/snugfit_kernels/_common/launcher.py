"""Launches a Triton kernel whose sizes and strides are known, without Triton's look-up of each."""

import contextlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit_kernels._common.triton_private import bare_launch, current_card, separate_launchers


class Launch(NamedTuple):
    programs: int
    fixed: tuple[object, ...]  # the arguments after the tensors and floats
    warps: int
    stages: int
    registers: int | None = None  # for each thread at most


def kernel_in(module: str, name: str) -> Callable[[], Any]:
    return partial(pkgutil.resolve_name, f"snugfit_kernels.{module}:{name}")


@dataclass(frozen=True)
class Launcher:
    load: Callable[[], Any]  # gives the kernel, as Triton is imported only on first use
    launches: Sequence[Launch]  # to try in turn, until one fits the card's shared memory
    options: Mapping[str, object] = field(default_factory=dict)  # for the compiler
    _compiled: dict[tuple[int, ...], Callable[..., None]] = field(default_factory=dict)

    def __call__(self, tensors: Sequence[Tensor | None], *floats: float) -> None:
        # Only the card and alignment can differ between calls.
        first: Any = tensors[0]
        addresses, card = [t if t is None else t.data_ptr() for t in tensors], first.get_device()
        variant = card, *[not each or each % 16 == 0 for each in addresses]
        if (launch := self._compiled.get(variant)) and card == current_card():
            launch(*addresses, *floats)
            return
        with torch.cuda.device(card):
            self._with_first_that_fits(partial(self._compile_and_launch, variant, (*tensors, *floats)))

    def prepare(self, dtypes: Sequence[torch.dtype]) -> None:
        """Compiles it for aligned tensors and no floats, and loads it. Any thread may do that."""

        def compile(launch: Launch) -> None:
            grid = (launch.programs, 1, 1)
            self.load().warmup(*dtypes, *launch.fixed, grid=grid, **self._options(launch))[grid]

        self._with_first_that_fits(compile)

    def _with_first_that_fits(self, attempt: Callable[[Launch], None]) -> None:
        from triton import OutOfResources

        separate_launchers()
        for launch in self.launches[:-1]:
            with contextlib.suppress(OutOfResources):
                return attempt(launch)
        attempt(self.launches[-1])

    def _options(self, launch: Launch) -> dict[str, object]:
        return {
            "num_warps": launch.warps,
            "num_stages": launch.stages,
            "maxnreg": launch.registers,
            **self.options,
        }

    def _compile_and_launch(
        self, variant: tuple[int, ...], operands: Sequence[object], launch: Launch
    ) -> None:
        grid = (launch.programs, 1, 1)
        compiled = self.load()[grid](*operands, *launch.fixed, **self._options(launch))
        if compiled is not None:  # the interpreter compiles nothing
            self._compiled[variant] = bare_launch(compiled, grid, variant[0], launch.fixed)
