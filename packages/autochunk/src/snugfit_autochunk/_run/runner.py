"""Runs a planned step, and joins it to autograd.

The forward pass runs at once. Its results then come out of a chain of autograd nodes: the first takes their
gradients, and each of the others advances the backward pass until a few inputs' gradients are ready. So a
gradient reaches `.grad`, and any hook that waits for it, without waiting for the rest.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from snugfit import SnugfitError
from snugfit.internal.calls import after_backward
from snugfit.internal.devices import CPU
from snugfit.internal.graphs import ABSENCES, Absence, NodeInfo
from snugfit.internal.layouts import has_strides
from snugfit.internal.sizes import in_numbers, with_values
from snugfit.plugin import TensorMetadata, TrainingStep
from snugfit_autochunk._autograd_private import (
    hooks_of,
    is_asked_for,
    plainly,
    retains_graph,
    version_of,
    will_run,
    with_gradients,
    without_saved_tensor_hooks,
)
from snugfit_autochunk._run.checksums import Checksums
from snugfit_autochunk._run.rng import random_state, rewound
from snugfit_autochunk._run.scaling import Scaling
from snugfit_autochunk._run.step import Plans, StepPlan, inputs_read_later

_OTHERWISE = "A call whose budget lets it run as it is has no such limit."


class Runner:
    def __init__(
        self,
        step: TrainingStep,
        epilogue: Callable[..., Any],
        plans: Plans,
        higher_order: Callable[..., Sequence[Tensor | None]],
        devices: Sequence[torch.device],
    ) -> None:
        self.higher_order = higher_order
        self.plans, self.devices, self.written = plans, devices, step.written
        self.differentiable, self._inner = step.differentiable, step.inner
        self._epilogue = epilogue
        inputs = list(step.forward.find_nodes(op="placeholder"))
        self.names = [NodeInfo(node).state or node.name for node in inputs]
        self._forward = step.forward
        self._learning = self.inputs_of(step.differentiable, by_gradient=True)
        self.checked = [at for at in self.inputs_of(step.differentiable) if at not in step.written]
        """The inputs that some backward pass may read. It has copies of those that the call writes into."""
        self.read_by_eager = inputs_read_later(step.eager)

    def inputs_of(self, results: Sequence[int], by_gradient: bool = False) -> list[int]:
        """The inputs that `results` are computed from; or only those that their gradients reach."""
        nodes: Any = self._forward.output_node().args[0]
        reached = {nodes[at] for at in results}
        for node in reversed(self._forward.nodes):
            if node in reached:
                reached.update(
                    each for each in node.all_input_nodes if not by_gradient or _needs_gradient(each)
                )
        return [at for at, node in enumerate(self._forward.find_nodes(op="placeholder")) if node in reached]

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        call = plainly(partial(_Call, self, inputs, *self.plans.ahead()))
        results = plainly(call.results)
        outputs: Sequence[Tensor] = with_gradients(True, partial(self._joined, call, inputs, results))
        call.watch(outputs, self._inner)
        return outputs

    def _joined(self, call: _Call, inputs: Sequence[Tensor], results: list[Tensor]) -> Any:
        if self.differentiable:
            groups = [kept for group in call.groups if (kept := [at for at in group if at >= 0])]
            groups.append(sorted(set(self._learning).difference(*groups)))
            # Its device gives the stages the forward's stream, even if the loss was moved to the CPU.
            device = min(results[self.differentiable[0]].device, *self.devices, key=CPU.__eq__)
            token = torch.empty(0, device=device, requires_grad=True)
            for group in reversed(groups):
                token = _Stage.apply(call, group, group is groups[-1], token, *(inputs[at] for at in group))
            joined = _Head.apply(call, [results[at] for at in self.differentiable], token)
            for at, result in zip(self.differentiable, joined, strict=True):
                results[at] = result
        return self._epilogue(*inputs, results)


def _refuse_if_only_captured(first_stage: object, gradient: Tensor | None) -> None:
    """A hook on an output that others were computed from. If no stage will run, that output was the goal."""
    if not will_run(first_stage):
        raise SnugfitError(
            "A gradient was asked for an output from which a fitted call computed other outputs, and it "
            "would miss their share. Call retain_grad on it inside the model, as in a forward hook. "
            f"{_OTHERWISE}"
        )


def _needs_gradient(node: fx.Node) -> bool:
    return bool(NodeInfo(node).needs_gradient)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, results: Sequence[Tensor], token: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.device = call, token.device
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.begin_backward(gradients)
        return None, None, torch.empty(0, device=ctx.device)


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, group: Sequence[int], is_last: bool, token: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.call, ctx.group, ctx.is_last = call, group, is_last
        return torch.empty(0, device=token.device)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None if ctx.is_last else token, *ctx.call.gradients(ctx.group, ctx.is_last)


class _Once(list[Any]):
    """The generated code takes each item once, so nothing here keeps it alive."""

    def __getitem__(self, at: Any) -> Any:
        item, self[at] = super().__getitem__(at), None
        return item


class _Call:
    """One forward pass, until its last backward pass has ended."""

    def __init__(
        self, runner: Runner, inputs: Sequence[Tensor], roots: tuple[int, ...], plan: StepPlan
    ) -> None:
        self._runner, self._roots, self._plan = runner, roots, plan
        self._inputs: list[Tensor] | None = list(inputs)
        self.groups = plan.groups
        for at in runner.written:
            self._inputs[at] = _copy_of(inputs[at])
        self._versions = list(map(version_of, self._inputs))
        self._states = random_state(runner.devices) if runner.plans.is_random else None
        self._code: Generator[Any, Any, Any] | None = plan.start(*self._inputs)
        self._is_fresh, self._is_retained = True, False
        self._results: list[tuple[Tensor, int]] = []
        self._checksums: Checksums | None = None
        self._outputs: list[weakref.ref[Tensor]] = []
        self._inner: list[tuple[int, dict[int, Any], int | None]] = []
        self._sending: _Once | None = None
        self._scale: Scaling | None = None
        self._ready: dict[int, Tensor] = {}
        self._coming: set[int] = set()
        self._absences: set[Absence] = set()
        self._read_later: set[int] = set()

    def results(self) -> list[Tensor]:
        assert self._code is not None and self._inputs is not None
        # A checkpoint around the call would run all of it again as soon as a custom backward read a tensor.
        with with_values(self._plan.values):
            results = without_saved_tensor_hooks(self._code.__next__)
        if not self._roots:  # It will not go on, and its frame holds the results.
            self._code = None
        self._results = [(results[at], version_of(results[at])) for at in self._plan.results_read_later]
        tensors = {at: self._inputs[at] for at in self._runner.checked}
        self._checksums = Checksums(tensors | {~at: results[at] for at in self._plan.results_read_later})
        return [result.detach() for result in results]

    def watch(self, outputs: Sequence[Tensor], inner: Sequence[int]) -> None:
        self._outputs = list(map(weakref.ref, outputs))
        for at in (at for at in inner if outputs[at].requires_grad):
            head: Any = outputs[at].grad_fn
            own = getattr(head, "call", None) is self
            result = self._runner.differentiable[outputs[at].output_nr] if own else None
            self._inner.append((at, hooks_of(outputs[at]), result))
            if own:
                outputs[at].register_hook(partial(_refuse_if_only_captured, head.next_functions[0][0]))

    def begin_backward(self, gradients: Sequence[Tensor | None]) -> None:
        pairs = zip(self._runner.differentiable, gradients, strict=True)
        given = {at: gradient for at, gradient in pairs if gradient is not None}
        self._refuse_what_cannot_be_kept(tuple(given))
        after_backward(self._end)  # Autograd skips the stages whose gradients were not asked for.
        self._is_retained = retains_graph()
        is_intact = all(version_of(result) == version for result, version in self._results)
        self._ready, self._coming, self._absences, self._read_later = {}, set(), set(), set()
        if not given:
            self._pause()
            return
        if torch.is_grad_enabled():
            self._with_history(given)
            return
        if self._is_fresh and tuple(given) != self._roots:
            self._runner.plans.expected = tuple(given)
        with with_values(self._plan.values):
            others = self._runner.plans.in_their_place()
        if self._is_fresh and tuple(given) == self._roots and is_intact and others is None:
            self._check_inputs(self._plan.inputs_read_later)
            self._check_values(
                [*self._plan.inputs_read_later, *(~at for at in self._plan.results_read_later)]
            )
        else:
            self._start_over(tuple(given), others or self._runner.plans)
        self._is_fresh, layouts = False, self._plan.cotangent_layouts
        self._coming = {target for group in self._plan.groups for target in group}
        self._read_later = self._coming.intersection(self._plan.inputs_read_later)
        self._scale = None if layouts is not None else plainly(partial(Scaling, *given.values()))
        with with_values(self._plan.values):
            self._sending = _Once(map(_laid_out, given.values(), in_numbers(layouts or ())))

    def _with_history(self, given: dict[int, Tensor]) -> None:
        """The gradients for `create_graph=True`, all at once."""
        inputs, runner = self._inputs, self._runner
        assert inputs is not None
        self._pause()
        self._check_inputs(read := runner.inputs_of(tuple(given)))
        self._check_values(read)
        learning = runner.inputs_of(tuple(given), by_gradient=True)
        if not set(learning).isdisjoint(runner.written):
            raise SnugfitError(
                f"create_graph=True is refused: the call wrote into an input that learns. {_OTHERWISE}"
            )
        goals = tuple(at for at in learning if is_asked_for(inputs[at]))
        gradients = partial(runner.higher_order, inputs, given, goals)
        with with_values(self._plan.values):
            found = rewound(self._states, gradients) if self._states else gradients()
        self._ready = {at: each for at, each in zip(goals, found, strict=True) if each is not None}

    def _refuse_what_cannot_be_kept(self, roots: tuple[int, ...]) -> None:
        if self._inputs is None:
            raise RuntimeError(
                "Trying to backward through a fitted call a second time, after what it saved was freed. "
                "Pass retain_graph=True to the first backward."
            )
        for at, hooks, result in self._inner:
            is_observed = len(hooks) > (result is not None) or getattr(
                self._outputs[at](), "retains_grad", False
            )
            if is_observed and roots != (result,):
                raise SnugfitError(
                    "register_hook or retain_grad was called on an output from which a fitted call computed "
                    "other outputs, and it would miss their share of its gradient. Call it inside the model, "
                    f"as in a forward hook. {_OTHERWISE}"
                )

    def _check_inputs(self, positions: Iterable[int]) -> None:
        assert self._inputs is not None
        for at in positions:
            if version_of(self._inputs[at]) != self._versions[at]:
                raise RuntimeError(
                    f"{self._runner.names[at]!r} was modified by an inplace operation after a fitted forward "
                    "pass, and the backward pass needs it as it was."
                )

    def _check_values(self, keys: Iterable[int]) -> None:
        """Of inputs, and of results `~key`. A plan may have done early what eager does with new values."""
        assert self._checksums is not None
        keys = sorted({*keys, *self._runner.read_by_eager})
        must_wait, changed = plainly(partial(self._checksums.compare, keys))

        def refuse_changes() -> None:
            for key in changed():
                raise RuntimeError(
                    f"{repr(self._runner.names[key]) if key >= 0 else 'A result'} was modified by an inplace "
                    "operation or a write through .data after a fitted forward pass, and the backward pass "
                    f"needs it as it was. Change it after the backward pass. {_OTHERWISE}"
                )

        # By then the whole backward pass is queued behind the sums, so waiting leaves the device busy.
        if must_wait:
            after_backward(refuse_changes)
        else:
            refuse_changes()

    def _start_over(self, roots: tuple[int, ...], plans: Plans) -> None:
        assert self._inputs is not None
        self._pause()
        self._check_inputs(read := self._runner.inputs_of(roots))
        self._check_values(read)
        with with_values(self._plan.values):
            self._plan = plans.again(roots)
        self._code = self._plan.start(*self._inputs)
        forward = self._code.__next__
        with with_values(self._plan.values):
            plainly(partial(rewound, self._states, forward) if self._states else forward)

    def gradients(self, group: Sequence[int], is_last: bool) -> list[Tensor | None]:
        plainly(partial(self._advance, group, is_last))
        self._check_inputs(self._read_later.intersection(group))  # An earlier stage's hook may have run.
        found = [self._ready.pop(at, None) for at in group]
        if is_last:
            self._end()
        return found

    def _advance(self, group: Sequence[int], is_last: bool) -> None:
        outer = ABSENCES.set(self._absences)
        try:
            with with_values(self._plan.values):
                while self._code is not None and (is_last or not self._coming.isdisjoint(group)):
                    sending, self._sending = self._sending, None
                    self._take(*self._code.send(sending))
        except StopIteration:
            self._code = None
        finally:
            ABSENCES.reset(outer)

    def _take(self, target: int, gradient: Tensor) -> None:
        self._coming.discard(target)
        if self._absences and target in self._plan.absent(frozenset(self._absences)):
            return
        if self._scale is not None:
            self._scale.apply(gradient)
        if target >= 0:
            # Autograd takes a tensor for `.grad` without a copy only if nothing else refers to it.
            self._ready[target] = gradient.detach()
        elif (output := self._outputs[~target]()) is not None:
            earlier = vars(output).get("_retained")
            output.grad = vars(output)["_retained"] = gradient if earlier is None else earlier + gradient

    def _pause(self) -> None:
        self._code, self._is_fresh, self._scale, self._sending = None, False, None, None
        self._results, self._ready = [], {}

    def _end(self) -> None:
        self._pause()
        if not self._is_retained:
            self._inputs = self._states = self._checksums = None


def _copy_of(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(
        tensor
    )


def _laid_out(gradient: Tensor, layout: TensorMetadata) -> Tensor:
    is_plain = gradient.layout is torch.strided and not (gradient.is_conj() or gradient.is_neg())
    if is_plain and has_strides(layout, gradient.stride()):
        return gradient
    shape, stride, dtype, device = layout
    return torch.empty_strided(shape, stride, dtype=dtype, device=device).copy_(gradient.to_dense())
