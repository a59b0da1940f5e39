"""Nodes that tell autograd something, and the way back to the real autograd."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import fx
from torch.utils.hooks import BackwardHook

from snugfit.internal.calls import ThreadPatch
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._record.checkpoints import real_checkpoints
from snugfit_fx_tracing._record.nodes import RecordInfo
from snugfit_fx_tracing._record.recorder import Recorder

INPUT_HOOKS = ThreadPatch(BackwardHook, "setup_input_hook")
OUTPUT_HOOKS = ThreadPatch(BackwardHook, "setup_output_hook")


@contextmanager
def real_autograd() -> Iterator[None]:
    with (
        private.FUNCTION_CONTEXTS.handled_by(None),
        INPUT_HOOKS.handled_by(None),
        OUTPUT_HOOKS.handled_by(None),
        real_checkpoints(),
    ):
        yield


def statement(recorder: Recorder, kind: Any, target: Any, args: tuple[Any, ...]) -> fx.Node:
    with private.without_torch_function():
        node = recorder.add_node(target, args, {}, target.__name__)
    info = RecordInfo(node)
    info.statement, info.requires_grad, info.unrepeatable = kind, True, True
    return node
