"""A recipe's kernel for one layout of its inputs: its source, its cost, and how it is launched."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from snugfit.internal.devices import card_of, hardware
from snugfit.internal.graphs import Outcome
from snugfit.internal.operators import instances
from snugfit.plugin import Cost, TensorMetadata
from snugfit_autochunk._generate.indices import Lookup, NotFusibleError
from snugfit_autochunk._generate.invocation import KernelLaunch, LaunchPlan
from snugfit_autochunk._generate.lowering import Lowered, lowered
from snugfit_autochunk._generate.overlaps import overlapping
from snugfit_autochunk._generate.partials import KINDS, merging
from snugfit_autochunk._generate.recipe import Inputs, KernelRecipe
from snugfit_autochunk._generate.source import Source, written
from snugfit_autochunk._generate.tiling import Tiling, tiled
from snugfit_autochunk._generate.timing import flops_of, seconds_of

_MERGING_WARPS = 8
_MERGING_OPTIONS: dict[str, object] = dict.fromkeys(
    ("enable_fp_fusion", "enable_reflect_ftz", "sanitize_overflow"), False
)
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

    def schedule(self) -> LaunchPlan:
        tiling, source, tensors, shared = self.tiling, self.source, self.kernel.tensors, self.kernel.shared
        own = [x.dtype for at, x in enumerate(tensors) if at not in shared and isinstance(x, TensorMetadata)]
        partials, stages = [torch.float32] * len(source.partials), tuple(range(tiling.stages, 0, -1))
        code, shape = (source.text, source.general, source.numbers), (tiling.programs, tiling.warps, stages)
        launches = [KernelLaunch(self.recipe.name, *code, *shape, self._options, (*own, *partials))]
        if shared:
            text, numbers, programs = merging(self.kernel, source.partials)
            code, shape = (text, tuple(numbers), tuple(numbers.values())), (programs, _MERGING_WARPS, (2,))
            dtypes = *partials, *(tensors[at].dtype for at in sorted(shared))
            launches.append(KernelLaunch("merge", *code, *shape, _MERGING_OPTIONS, dtypes))
        outputs = tuple((layout, into, at in shared) for at, layout, into in self.outputs)
        return LaunchPlan(tuple(launches), outputs, tuple(source.partials), self.device)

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
