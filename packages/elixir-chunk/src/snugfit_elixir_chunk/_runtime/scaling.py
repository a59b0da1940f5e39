"""Loss scaling for float16, with the user's `loss.backward()` left as it is.

The model's outputs, and all that is computed from them, are of a subclass whose `backward` scales the root.
So every path to a weight is scaled alike, such as an auxiliary loss that a layer stored. A backward pass
that does not come through here is simply unscaled: each gradient is stored by the scale that it really has.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import torch

from snugfit import SnugfitError
from snugfit.internal.operators import instances
from snugfit.internal.text import warn
from snugfit_elixir_chunk._torch_private import as_plain_tensors, node_number

# As torch.amp.GradScaler has them.
_FIRST_SCALE, _STEPS_TO_GROW = 2.0**16, 2000
_SPAN = "snugfit call"


class LossScale:
    """It changes only in a step, by a norm that all ranks share, so they agree on it."""

    running: ClassVar[float] = 1.0
    """Of the backward pass in progress."""
    all: ClassVar[weakref.WeakSet[LossScale]] = weakref.WeakSet()

    def __init__(self, is_dynamic: bool) -> None:
        self.is_dynamic, self.value, self.good_steps = is_dynamic, _FIRST_SCALE if is_dynamic else 1.0, 0
        self._has_warned = False
        if is_dynamic:
            LossScale.all.add(self)

    def update(self, is_finite: bool) -> None:
        if not is_finite and self.value <= 1 and not self._has_warned:
            self._has_warned = True
            warn(
                "A step was skipped: its float16 gradients are not finite even with no loss scaling. Later "
                "ones are skipped with no warning. Use dtype=torch.bfloat16, or look for a NaN in the loss.",
                on_each_rank=False,
            )
        self.good_steps = self.good_steps + 1 if is_finite else 0
        if not is_finite:
            self.value = max(self.value / 2, 1.0)
        elif self.good_steps == _STEPS_TO_GROW:
            self.value, self.good_steps = self.value * 2, 0


class Scaled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            if func is torch.Tensor.backward:
                options = dict(zip(("tensors", "gradient"), args, strict=False), **kwargs or {})
                return _backward(options.pop("tensors"), options.pop("gradient", None), **options)
            if func is torch.autograd.backward:
                return _backward(*args, **kwargs or {})
            result = func(*args, **kwargs or {})
            _mark(instances(result, torch.Tensor))
        return result

    def __format__(self, specification: str) -> str:
        return format(self.detach(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def mark_outputs(outputs: Sequence[torch.Tensor], span: range) -> None:
    """`span` has the numbers of the autograd nodes that the model's call made."""
    for output in outputs:
        assert output.grad_fn is not None
        output.grad_fn.metadata[_SPAN] = span  # type: ignore[index]
    _mark(outputs)


def _mark(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) is torch.Tensor and tensor.grad_fn is not None:
            tensor.__class__ = Scaled


def unmarked(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor) if type(tensor) is Scaled else tensor


def _backward(tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
    roots = list(instances(tensors, torch.Tensor))
    seeds = [grad_tensors] * len(roots) if not isinstance(grad_tensors, Sequence) else grad_tensors
    nodes = _nodes_under(roots)
    leaves = [each.variable for each in nodes if hasattr(each, "variable") and each.variable.requires_grad]
    _refuse_other_weights(nodes, leaves)
    ours = {id(leaf): scale for leaf in leaves if (scale := getattr(leaf, "_loss_scale", None))}
    # A reentrant checkpoint hides its weights.
    dynamic = [each for each in ours.values() if each.is_dynamic] or list(LossScale.all)
    scale = min((each.value for each in dynamic), default=1.0)
    if any(seed is None and root.numel() != 1 for root, seed in zip(roots, seeds, strict=True)):
        raise RuntimeError("grad can be implicitly created only for scalar outputs")
    pairs = zip(roots, seeds, strict=True)
    scaled = [(torch.ones_like(root) if seed is None else seed) * scale for root, seed in pairs]
    with ExitStack() as stack:
        for leaf in (each for each in leaves if id(each) not in ours):
            stack.callback(leaf.register_hook(lambda each: each if each is None else each / scale).remove)
        stack.callback(setattr, LossScale, "running", LossScale.running)
        LossScale.running = scale
        torch.autograd.backward(roots, scaled, **options)


def _nodes_under(roots: Sequence[torch.Tensor]) -> set[Any]:
    waiting, seen = [root.grad_fn for root in roots], set[Any]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def _refuse_other_weights(nodes: set[Any], leaves: Sequence[torch.Tensor]) -> None:
    """Their optimizers would step on the overflows by which the scale is found."""
    weights = (each for each in leaves if isinstance(each, torch.nn.Parameter))
    is_shared = any(not getattr(getattr(each, "_loss_scale", None), "is_dynamic", False) for each in weights)
    if checkpoints := [node_number(each) for each in nodes if each.name() == "CheckpointFunctionBackward"]:
        spans = [each.metadata[_SPAN] for each in nodes if _SPAN in each.metadata]
        is_shared |= any(all(number not in span for span in spans) for number in checkpoints)
    if is_shared:
        raise SnugfitError(
            "This loss is scaled for float16, but also reaches parameters, or a reentrant checkpoint, "
            "outside the offloaded model. Make them part of it, or use bfloat16."
        )
