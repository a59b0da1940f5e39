"""The derivative of a call that is spelled out as other calls."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from snugfit.internal.operators import infer, instances, named_arguments, substitute
from snugfit.plugin import OpCall
from snugfit_meta_prop._derivatives.spellings import laid_out_like
from snugfit_meta_prop._derivatives.traced import traced
from snugfit_meta_prop._tables.derivatives import DERIVATIVES, Gradients, Linearised, Site

aten = torch.ops.aten


class Composition:
    """Calling it emits an operator, and notes its derivative. `named` has the arguments to start from."""

    def __init__(self, site: Site) -> None:
        self._site, self._emit = site, site.emit
        self._inputs: list[fx.Node] = []
        args, kwargs = substitute((site.args, site.kwargs), fx.Node, self._distinct)
        self.named = named_arguments(site.call.op, args, kwargs)
        self._wanted = {node for node, want in zip(self._inputs, site.wanted, strict=True) if want}
        self._steps: list[tuple[list[fx.Node], Linearised]] = []

    def _distinct(self, node: fx.Node) -> fx.Node:
        """A tensor that is passed twice gets two gradients."""
        while node in self._inputs:
            node = self._emit.one(aten.reshape.default, node, list(self._emit.value(node).shape))
        self._inputs.append(node)
        return node

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """The first result of `op`, which must have a derivative."""
        wanted = tuple(node in self._wanted for node in instances((args, kwargs), fx.Node))
        if not any(wanted):
            return self._emit.one(op, *args, **kwargs)
        call = OpCall(op, *substitute((args, kwargs), fx.Node, self._emit.value))
        site = replace(self._site, call=call, args=args, kwargs=kwargs, wanted=wanted)
        own = DERIVATIVES.get(op)
        found = (own and own(site)) or traced(site)
        assert found is not None, f"{call} has no derivative"
        return self.step(site.inputs, found)

    def step(self, inputs: list[fx.Node], found: Linearised) -> fx.Node:
        """Notes a derivative that the caller has written out."""
        self._steps.append((inputs, found))
        result: fx.Node = next(instances(found.result, fx.Node))
        self._wanted.add(result)
        return result

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        same = self._emit.value(node).dtype == dtype
        return node if same else self(aten._to_copy.default, node, dtype=dtype)

    def ending_in(self, result: fx.Node) -> Linearised:
        def pull_back(cotangents: Gradients) -> Gradients:
            totals = {result: cotangents[0]}
            for inputs, step in reversed(self._steps):
                given = [totals.pop(node, None) for node in instances(step.result, fx.Node)]
                gradients = step.pull_back(given) if any(given) else ()
                for node, gradient in zip(inputs, gradients, strict=False):
                    if node in self._wanted and gradient is not None:
                        known = totals.get(node)
                        totals[node] = self._emit.one(aten.add.Tensor, known, gradient) if known else gradient
            return [totals.pop(node, None) for node in self._inputs]

        return Linearised(laid_out_like(self._emit, result, infer(self._site.call).output), pull_back)
