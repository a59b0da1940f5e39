"""Traces through the model's own checkpoints, as a plan chooses for itself what to recompute.

Their nodes get a `checkpoint`, which tells what the model needs when it runs as it is.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from snugfit.internal.calls import ThreadPatch
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._record.recorder import Recorder

_REENTRANT = ThreadPatch(CheckpointFunction, "apply", static=True)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    is_reentrant: bool


@contextmanager
def tracing_checkpoints(recorder: Recorder) -> Iterator[None]:
    outer: list[object] = []

    def reentrant(original: Any, function: Any, preserves_draws: bool, *args: Any) -> Any:
        """Its results need a gradient only if one of its arguments does, whatever weights it uses."""
        needed = any(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
        before = recorder.checkpoint
        recorder.checkpoint = before or Checkpoint(is_reentrant=True)
        try:
            with torch.set_grad_enabled(needed and torch.is_grad_enabled()):
                return function(*args)
        finally:
            recorder.checkpoint = before

    def enter(original: Any, context: Any) -> Any:
        # A part that runs at a gap inside it saves as usual: it is not what the checkpoint would run again.
        context.pack_hook, context.unpack_hook = lambda tensor: tensor.detach(), lambda saved: saved
        outer.append(recorder.checkpoint)
        if recorder.checkpoint is None and private.checkpoint_saves_nothing():
            recorder.checkpoint = Checkpoint(is_reentrant=False)
        return original(context)

    def leave(original: Any, context: Any, *error: Any) -> Any:
        recorder.checkpoint = outer.pop()
        return original(context, *error)

    with (
        private.hiding_saved_tensor_hooks(True),
        _REENTRANT.handled_by(reentrant),
        private.CHECKPOINT_ENTRIES.handled_by(enter),
        private.CHECKPOINT_EXITS.handled_by(leave),
    ):
        yield


@contextmanager
def real_checkpoints() -> Iterator[None]:
    with (
        private.hiding_saved_tensor_hooks(False),
        _REENTRANT.handled_by(None),
        private.CHECKPOINT_ENTRIES.handled_by(None),
        private.CHECKPOINT_EXITS.handled_by(None),
    ):
        yield
