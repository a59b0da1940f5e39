"""A recipe's kernel for one layout of its inputs: its source, its cost, and how it is launched."""

from __future__ import annotations

import linecache
from collections.abc import Hashable, Sequence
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
from snugfit_autochunk._generate.partials import KINDS
from snugfit_autochunk._generate.recipe import Inputs, KernelRecipe
from snugfit_autochunk._generate.source import Source, written
from snugfit_autochunk._generate.tiling import Tiling, tiled
from snugfit_autochunk._generate.timing import flops_of, seconds_of
from snugfit_kernels.internal import Launch, Launcher

_MOST_SOURCES = 4096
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
        size += max((each.spare_planes for each in kinds), default=0) * rounded(plane)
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

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Of the tensors that the kernel takes."""
        tensors = (x for at, x in enumerate(self.kernel.tensors) if at not in self.kernel.shared)
        dtypes = [each.dtype for each in tensors if isinstance(each, TensorMetadata)]
        return [*dtypes, *[torch.float32] * len(self.source.partials)]

    def prepare(self) -> None:
        """A failure shows when the kernel is launched."""
        with suppress(Exception), torch.cuda.device(self.device):
            self.launcher.prepare(self.dtypes)

    def run(self, inputs: Sequence[Any]) -> list[Tensor]:
        tensors, shared, made = [x for x in inputs if isinstance(x, Tensor)], self.kernel.shared, {}
        for at, (shape, stride, dtype, device), into in self.outputs:
            if into is not None:
                tensors.append(inputs[into])
            elif at not in shared:
                made[at] = torch.empty_strided(shape, stride, dtype=dtype, device=device)
                tensors.append(made[at])
        partials = [torch.empty(x, dtype=torch.float32, device=self.device) for x in self.source.partials]
        self.launcher([*tensors, *partials])
        if not shared:
            return list(made.values())
        for reduced, each in zip(filter(None, (x.reduced for x in self.kernel.sinks)), partials, strict=True):
            merged = KINDS[reduced.kind].merge(each, reduced.correction)
            own = ((at, item) for at, (its, item) in shared.items() if its is reduced)
            made |= {at: merged[item].to(self.kernel.tensors[at].dtype) for at, item in own}
            del merged
        return [made[at] for at in sorted(made)]


@lru_cache(_MOST_SOURCES)
def _defined(name: str, text: str, general: tuple[str, ...]) -> Any:
    """Triton reads a function's source, and so does a traceback."""
    import triton

    from snugfit_autochunk._generate import triton_parts

    file, names = f"<snugfit kernel {name} {hash(text):x}>", dict(vars(triton_parts))
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), names)
    return triton.jit(names[name], do_not_specialize=general)
