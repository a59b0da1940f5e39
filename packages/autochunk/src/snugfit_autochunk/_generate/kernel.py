"""The node of a plan that runs a recipe as one kernel."""

from __future__ import annotations

import linecache
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from snugfit.internal.devices import card_of, hardware
from snugfit.internal.graphs import NodeInfo, Outcome
from snugfit.internal.layouts import dense_strides
from snugfit.internal.operators import instances
from snugfit.internal.planning import analyse
from snugfit.plugin import Cost, TensorMetadata
from snugfit_autochunk._generate.indices import Lookup, NotFusibleError
from snugfit_autochunk._generate.lowering import Lowered, lowered
from snugfit_autochunk._generate.ops.products import WIDEST_UNLOOPED
from snugfit_autochunk._generate.overlaps import overlapping
from snugfit_autochunk._generate.partials import KINDS
from snugfit_autochunk._generate.recipe import Inputs, Recipe
from snugfit_autochunk._generate.source import Source, written
from snugfit_autochunk._generate.tiling import Tiling, tiled
from snugfit_autochunk._generate.timing import flops_of, seconds_of
from snugfit_kernels.internal import Launch, Launcher, UnlessItFails, uses_triton

_MOST_LAYOUTS, _MOST_SOURCES, _MOST_THREADS = 256, 4096, 16
# Of the 255 that a thread can have, by `most_registers`. Up to the second, it is faster to allow the third in
# all, so that three programs share a multiprocessor.
_MOST_REGISTERS, _FEW_REGISTERS, _ALLOWED_REGISTERS = 208, 160, 168
_PLAIN = (Tensor, torch.nn.Parameter)
# Torch's operators round a product before the next one adds to it, and keep denormal numbers.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}


@dataclass(frozen=True, eq=False)
class Design:
    """A recipe's kernel for one layout of its inputs."""

    recipe: Recipe
    kernel: Lowered
    tiling: Tiling
    source: Source
    device: torch.device

    @classmethod
    def of(cls, recipe: Recipe, inputs: Inputs) -> Design:
        """Raises `NotFusibleError`."""
        device, kernel = next(instances(inputs, TensorMetadata)).device, lowered(recipe, inputs)
        tiling = tiled(kernel, card_of(device))
        source = written(recipe.name, kernel, tiling, overlapping(recipe, kernel, tiling))
        if source.registers > _MOST_REGISTERS:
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
        launches = [
            Launch(tiling.programs, source.numbers, tiling.warps, n) for n in range(tiling.stages, 0, -1)
        ]
        asserts = any(isinstance(leaf, Lookup) for each in tiling.accesses for leaf in each.steps)
        load = partial(_defined, self.recipe.name, source.text, source.general)
        is_light = source.registers <= _FEW_REGISTERS and all(
            x.block <= WIDEST_UNLOOPED for x in tiling.lines.values()
        )
        most = _ALLOWED_REGISTERS if self.kernel.space.has_products and is_light else None
        return Launcher(load, launches, {**_OPTIONS, "debug": asserts, "maxnreg": most})

    def prepare(self) -> None:
        """A failure shows when the kernel is launched."""
        tensors = (x for at, x in enumerate(self.kernel.tensors) if at not in self.kernel.shared)
        dtypes = [each.dtype for each in tensors if isinstance(each, TensorMetadata)]
        with suppress(Exception), torch.cuda.device(self.device):
            self.launcher.prepare([*dtypes, *[torch.float32] * len(self.source.partials)])

    def run(self, inputs: Sequence[Any]) -> list[Tensor]:
        tensors, shared, made = [x for x in inputs if isinstance(x, Tensor)], self.kernel.shared, {}
        for at, layout, into in self.outputs:
            if into is not None:
                tensors.append(inputs[into])
            elif at not in shared:
                made[at] = torch.empty_strided(*layout[:2], dtype=layout.dtype, device=self.device)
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


class Kernel:
    """Inputs that make no kernel, such as empty ones, go through the operators themselves."""

    def __init__(self, recipe: Recipe, example: Inputs, waiting: list[Design]) -> None:
        """The first call of a plan's kernels compiles all that are `waiting`, side by side."""
        self.__name__, self.recipe, self._example, self._waiting = recipe.name, recipe, example, waiting
        self._device = next(instances(example, TensorMetadata)).device
        self._design = lru_cache(_MOST_LAYOUTS)(self._new_design)
        self.outcome = lru_cache(_MOST_LAYOUTS)(self._outcome)

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        layouts = [
            (x.shape, x.stride()) if type(x) in _PLAIN else None if isinstance(x, Tensor) else x
            for x in inputs
        ]
        design = self._design(tuple(layouts))
        if design is not None and uses_triton(self._device.type):
            if self._waiting:
                self._compile_waiting()
            with (
                torch.cuda.device(self._device.index if self._device.type == "cuda" else -1),
                UnlessItFails(),
            ):
                return design.run(inputs)
        return self.twin(*inputs)

    def design(self, inputs: Inputs) -> Design | None:
        return self._design(tuple(x[:2] if isinstance(x, TensorMetadata) else x for x in inputs))

    def _new_design(self, layouts: tuple[Any, ...]) -> Design | None:
        if None in layouts:  # A subclass, which may have no memory of its own.
            return None
        pairs = zip(self._example, layouts, strict=True)
        inputs = [
            old._replace(shape=tuple(new[0]), stride=new[1]) if isinstance(old, TensorMetadata) else new
            for old, new in pairs
        ]
        try:
            return Design.of(self.recipe, inputs)
        except NotFusibleError:
            return None

    def _compile_waiting(self) -> None:
        designs, self._waiting[:] = list(self._waiting), []
        if len(designs) > 1 and self._device.type == "cuda":
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
                list(pool.map(Design.prepare, designs))

    @cached_property
    def _plain(self) -> fx.GraphModule:
        return fx.GraphModule(torch.nn.Module(), self.recipe.graph())

    def twin(self, *inputs: Any) -> Sequence[Tensor]:
        results = []
        pairs = list(zip(self.recipe.outputs, self._plain.forward(*inputs), strict=True))
        for output, value in pairs:
            stride = dense_strides(value.shape, output.order)
            results.append(value.new_empty_strided(value.shape, stride).copy_(value))
        for output, result in zip(self.recipe.outputs, results, strict=True):
            if output.into is not None:
                inputs[output.into].copy_(result)
        return [
            each for output, each in zip(self.recipe.outputs, results, strict=True) if output.into is None
        ]

    def _outcome(self, inputs: Inputs) -> Outcome:
        if (design := self.design(inputs)) is not None:
            return design.outcome
        graph = self.recipe.graph()
        for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            NodeInfo(node).tensor_meta = value
        plain = analyse(graph, self._device)
        values = [plain.nodes[each].value for each in instances(graph.output_node().args, fx.Node)]
        pairs = list(zip(self.recipe.outputs, values, strict=True))
        results = [
            x._replace(stride=dense_strides(x.shape, out.order)) for out, x in pairs if out.into is None
        ]
        size = plain.peak_bytes + sum(plain.rounded(each.nbytes) for each in values)
        return Outcome(tuple(results), Cost(plain.flops, size, plain.seconds))
