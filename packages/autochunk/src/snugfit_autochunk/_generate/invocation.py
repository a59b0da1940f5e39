"""All that is needed to run a generated kernel on inputs of one layout."""

import linecache
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.plugin import TensorMetadata
from snugfit_kernels.internal import Launch, Launcher, UnlessItFails

_MOST_SOURCES = 4096


class KernelLaunch(NamedTuple):
    name: str
    text: str
    general: tuple[str, ...]
    """The arguments for which Triton is to compile no variants."""
    numbers: tuple[float, ...]
    programs: int
    warps: int
    stages: tuple[int, ...]
    """To try in turn."""
    options: dict[str, object]
    dtypes: tuple[torch.dtype, ...]
    """Of the tensors that it takes."""

    def launcher(self) -> Launcher:
        launches = [Launch(self.programs, self.numbers, self.warps, each) for each in self.stages]
        return Launcher(partial(_defined, self.name, self.text, self.general), launches, self.options)


class LaunchPlan(NamedTuple):
    """Plain data."""

    launches: tuple[KernelLaunch, ...]
    """The kernel, and then perhaps the one that merges its partial results."""
    outputs: tuple[tuple[TensorMetadata, int | None, bool], ...]
    """Each one's layout, the input that it overwrites, and whether it is merged."""
    partials: tuple[tuple[int, ...], ...]
    device: torch.device


class Invocation:
    def __init__(self, schedule: LaunchPlan) -> None:
        self._schedule, self._launchers = schedule, [each.launcher() for each in schedule.launches]

    @property
    def variant(self) -> Hashable:
        """Equal for those that Triton compiles alike."""
        first = self._schedule.launches[0]
        return first.text, tuple((each == 1, each % 16 == 0) for each in first.numbers)

    @property
    def device(self) -> torch.device:
        return self._schedule.device

    def launchers(self) -> Iterator[tuple[Launcher, Sequence[torch.dtype]]]:
        """Each with the dtypes of the tensors that it takes."""
        return zip(self._launchers, (each.dtypes for each in self._schedule.launches), strict=True)

    def prepare(self) -> None:
        """A failure shows when the kernel is launched."""
        with suppress(Exception), torch.cuda.device(self.device):
            for launcher, dtypes in self.launchers():
                launcher.prepare(dtypes)

    def run(self, inputs: Sequence[Any], tensors: list[Tensor]) -> list[Tensor] | None:
        """`tensors` are those among the inputs. None, with nothing written, if the kernel fails."""
        results, merged, (_, outputs, shapes, device) = list[Tensor](), list[Tensor](), self._schedule
        for (shape, stride, dtype, _), into, is_merged in outputs:
            if into is None:
                results.append(torch.empty_strided(shape, stride, dtype=dtype, device=device))
            (merged if is_merged else tensors).append(results[-1] if into is None else inputs[into])
        partials = [torch.empty(each, dtype=torch.float32, device=device) for each in shapes]
        has_run = False
        with UnlessItFails():
            self._launchers[0](tensors + partials)
            has_run = True
        if has_run and merged:
            self._launchers[1](partials + merged)
        return results if has_run else None


@lru_cache(_MOST_SOURCES)
def _defined(name: str, text: str, general: tuple[str, ...]) -> Any:
    """Triton reads a function's source, and so does a traceback."""
    import triton

    from snugfit_autochunk._generate import triton_parts

    file, names = f"<snugfit kernel {name} {hash(text):x}>", dict(vars(triton_parts))
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), names)
    return triton.jit(names[name], do_not_specialize=general)
