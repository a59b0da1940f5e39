"""A recipe's kernel for one layout of its inputs: its source, its cost, and how it is launched."""

from __future__ import annotations

import linecache
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from snugfit.internal.devices import card_of, hardware
from snugfit.internal.graphs import Outcome
from snugfit.internal.operators import instances
from snugfit.plugin import Cost, TensorMetadata
from snugfit_autochunk._generate.indices import Lookup, NotFusibleError
from snugfit_autochunk._generate.lowering import Lowered, lowered
from snugfit_autochunk._generate.overlaps import overlapping
from snugfit_autochunk._generate.partials import KINDS, merging
from snugfit_autochunk._generate.recipe import Inputs, KernelRecipe
from snugfit_autochunk._generate.source import Source, written
from snugfit_autochunk._generate.tiling import Tiling, tiled
from snugfit_autochunk._generate.timing import flops_of, seconds_of
from snugfit_kernels.internal import Launch, Launcher, UnlessItFails

_MOST_SOURCES, _MERGING_WARPS = 4096, 8
# By `most_registers`, of the 255 that a thread can have. Kernels with more took up to three times as long.
_MOST_REGISTERS = 208
# Several warps hold the same rows of a product's operand, which that count leaves out.
_MOST_BESIDE_PRODUCTS = 128


@dataclass(frozen=True, eq=False)
class Design:
    recipe: KernelRecipe
    kernel: Lowered
    tiling: Tiling
    source: Source
    device: torch.device

    @classmethod
    def of(cls, recipe: KernelRecipe, inputs: Inputs) -> Design:
        """Raises `NotFusibleError`."""
        device, kernel = next(instances(inputs, TensorMetadata)).device, lowered(recipe, inputs)
        tiling = tiled(kernel, card_of(device))
        source = written(recipe.name, kernel, tiling, overlapping(recipe, kernel, tiling))
        if source.registers > (_MOST_BESIDE_PRODUCTS if kernel.space.has_products else _MOST_REGISTERS):
            raise NotFusibleError
        return cls(recipe, kernel, tiling, source, device)

    @cached_property
    def outputs(self) -> list[tuple[int, TensorMetadata, int | None]]:
        """Each one's place among the tensors, its layout, and the input that it overwrites."""
        own = enumerate(self.recipe.outputs, len(self.recipe.places))
        return [(at, self.kernel.tensors[at], each.into) for at, each in own]

    @cached_property
    def outcome(self) -> Outcome:
        rounded, results = hardware(self.device).rounded, [x for _, x, into in self.outputs if into is None]
        kinds = [KINDS[sink.reduced.kind] for sink in self.kernel.sinks if sink.reduced]
        plane = 4 * self.tiling.most_partials
        size = sum(rounded(each.nbytes) for each in results) + sum(rounded(x.planes * plane) for x in kinds)
        seconds = seconds_of(self.kernel, self.tiling, self.source, hardware(self.device).rates)
        return Outcome(tuple(results), Cost(flops_of(self.kernel, self.tiling), size, seconds))

    @cached_property
    def launcher(self) -> Launcher:
        tiling, source = self.tiling, self.source
        stages = range(tiling.stages, 0, -1)
        launches = [Launch(tiling.programs, source.numbers, tiling.warps, each) for each in stages]
        return Launcher(
            partial(_defined, self.recipe.name, source.text, source.general), launches, self._options
        )

    @cached_property
    def merger(self) -> Launcher:
        text, numbers, programs = merging(self.kernel, self.source.partials)
        launch = Launch(programs, tuple(numbers.values()), _MERGING_WARPS, 2)
        options = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
        return Launcher(partial(_defined, "merge", text, tuple(numbers)), [launch], options)

    @property
    def _options(self) -> dict[str, object]:
        tiling, sinks = self.tiling, self.kernel.sinks
        steps = [*(each.steps for each in tiling.accesses), *(sink.coordinate.steps() for sink in sinks)]
        return {
            # Hopper's own instruction for products is not safe here. Given several in one kernel, ptxas 12.8
            # mixes up their operands' addresses. Ampere's instruction runs on every later card.
            **({"arch": "sm80"} if self.kernel.space.has_products else {}),
            # Torch rounds a product before the next operator adds to it. A sum's own rounding hides that.
            "enable_fp_fusion": all(sink.reduced and sink.reduced.kind == "sum" for sink in sinks),
            "enable_reflect_ftz": False,
            # Only then does an index out of range assert.
            "debug": any(isinstance(leaf, Lookup) for each in steps for leaf in each),
            "sanitize_overflow": False,
        }

    @property
    def variant(self) -> Hashable:
        """Equal for those that Triton compiles alike."""
        return self.source.text, tuple((each == 1, each % 16 == 0) for each in self.source.numbers)

    def launchers(self) -> Iterator[tuple[Launcher, list[torch.dtype]]]:
        """Each with the dtypes of the tensors that it takes."""
        tensors, shared = self.kernel.tensors, self.kernel.shared
        own = [x.dtype for at, x in enumerate(tensors) if at not in shared and isinstance(x, TensorMetadata)]
        partials = [torch.float32] * len(self.source.partials)
        yield self.launcher, own + partials
        if shared:
            yield self.merger, partials + [tensors[at].dtype for at in sorted(shared)]

    def prepare(self) -> None:
        """A failure shows when the kernel is launched."""
        with suppress(Exception), torch.cuda.device(self.device):
            for launcher, dtypes in self.launchers():
                launcher.prepare(dtypes)

    def run(self, inputs: Sequence[Any], tensors: list[Tensor]) -> list[Tensor] | None:
        """`tensors` are those among the inputs. None, with nothing written, if the kernel fails."""
        results, merged, shared = list[Tensor](), list[Tensor](), self.kernel.shared
        for at, (shape, stride, dtype, device), into in self.outputs:
            if into is None:
                results.append(torch.empty_strided(shape, stride, dtype=dtype, device=device))
            (merged if at in shared else tensors).append(results[-1] if into is None else inputs[into])
        partials = [torch.empty(x, dtype=torch.float32, device=self.device) for x in self.source.partials]
        has_run = False
        with UnlessItFails():
            self.launcher(tensors + partials)
            has_run = True
        if has_run and merged:
            self.merger(partials + merged)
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
