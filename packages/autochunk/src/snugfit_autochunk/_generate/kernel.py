"""The node of a plan that runs a recipe as one kernel."""

import os
import threading
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx

from snugfit.internal.graphs import NodeInfo, Outcome
from snugfit.internal.layouts import dense_strides
from snugfit.internal.operators import instances
from snugfit.internal.planning import analyse
from snugfit.plugin import Cost, TensorMetadata
from snugfit_autochunk._generate.design import Design
from snugfit_autochunk._generate.formulas import Formulas
from snugfit_autochunk._generate.indices import NotFusibleError
from snugfit_autochunk._generate.invocation import Invocation, LaunchPlan
from snugfit_autochunk._generate.recipe import Inputs, KernelRecipe
from snugfit_kernels.internal import uses_triton

_MOST_LAYOUTS, _MOST_FORMULAS, _MOST_THREADS = 256, 16, 16
_PLAIN = (Tensor, torch.nn.Parameter)


class Compilation:
    """Of one plan's kernels. The first call of any starts them all, side by side and in order."""

    def __init__(self) -> None:
        self.invocations: dict[Hashable, Invocation] = {}
        self.is_over = False
        self._futures: dict[Hashable, Future[None]] = {}
        self._lock = threading.Lock()

    def wait_for(self, invocation: Invocation) -> None:
        with self._lock:
            # No other thread may load a kernel while a CUDA graph is captured.
            if (
                self.invocations
                and invocation.device.type == "cuda"
                and not torch.cuda.is_current_stream_capturing()
            ):
                pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "snugfit-compile")
                self._futures = {key: pool.submit(each.prepare) for key, each in self.invocations.items()}
                pool.shutdown(wait=False)
            self.invocations, self.is_over = {}, all(each.done() for each in self._futures.values())
        if future := self._futures.get(invocation.variant):
            future.result()


class Kernel:
    """Inputs that make no kernel, such as empty ones, go through the operators themselves."""

    def __init__(self, recipe: KernelRecipe, example: Inputs, compilation: Compilation) -> None:
        self.__name__, self.recipe, self._example = recipe.name, recipe, example
        self._device, self._compilation = next(instances(example, TensorMetadata)).device, compilation
        self._invocation, self._formulas = (
            lru_cache(_MOST_LAYOUTS)(self._new_invocation),
            deque[tuple[list[int], Formulas[LaunchPlan]]](maxlen=_MOST_FORMULAS),
        )
        self.outcome = lru_cache(_MOST_LAYOUTS)(self._outcome)

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        layouts = [
            (x.shape, x.stride()) if type(x) in _PLAIN else None if isinstance(x, Tensor) else x
            for x in inputs
        ]
        invocation = self._invocation(tuple(layouts))
        if invocation is not None and uses_triton(self._device.type):
            if not self._compilation.is_over:
                self._compilation.wait_for(invocation)
            if (results := invocation.run(inputs, [x for x in inputs if type(x) in _PLAIN])) is not None:
                return results
        return self.twin(*inputs)

    def invocation(self, inputs: Inputs) -> Invocation | None:
        return self._invocation(tuple(x[:2] if isinstance(x, TensorMetadata) else x for x in inputs))

    def _new_invocation(self, layouts: tuple[Any, ...]) -> Invocation | None:
        if None in layouts:  # A subclass, which may have no memory of its own.
            return None
        try:
            return Invocation(self._schedule(_numbers_in(layouts)))
        except NotFusibleError:
            return None

    def _schedule(self, numbers: list[float]) -> LaunchPlan:
        """A design takes 1.5 ms, and a Llama would need 40 for each new length. Formulas take a tenth."""
        example = _numbers_in(x[:2] if isinstance(x, TensorMetadata) else x for x in self._example)
        places = [at for at, (new, old) in enumerate(zip(numbers, example, strict=True)) if new != old]
        changed = [numbers[at] for at in places]
        for its_places, formulas in list(self._formulas):
            if its_places == places and (found := formulas.at(changed)):
                return found

        def designed(given: list[Any]) -> LaunchPlan:
            chosen = dict(zip(places, given, strict=True))
            return Design.of(
                self.recipe, self._inputs(chosen.get(*each) for each in enumerate(numbers))
            ).schedule()

        self._formulas.appendleft((places, formulas := Formulas(designed, changed)))
        return formulas.first

    def _inputs(self, numbers: Iterator[Any]) -> Inputs:
        return [
            x._replace(shape=tuple(islice(numbers, x.ndim)), stride=tuple(islice(numbers, x.ndim)))
            if isinstance(x, TensorMetadata)
            else next(numbers)
            for x in self._example
        ]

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
        with suppress(NotFusibleError):
            return Design.of(self.recipe, inputs).outcome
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


def _numbers_in(layouts: Iterable[Any]) -> list[float]:
    return [n for each in layouts for n in ((*each[0], *each[1]) if isinstance(each, tuple) else [each])]
