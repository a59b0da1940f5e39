"""Python calls that a trace can neither undo nor replay. Each is a gap, so that it happens once, in turn."""

import builtins
import io
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from snugfit.internal.calls import UNTRACED_CALLS, ThreadPatch
from snugfit.internal.graphs import NodeInfo
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._torch_private import is_checkpoint


def _always(recorder: Recorder, /, *args: Any, **kwargs: Any) -> bool:
    return True


def _opens_to_write(recorder: Recorder, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> bool:
    return bool(set(mode) & set("wax+"))


def _follows_a_draw(recorder: Recorder, /, *args: Any, **kwargs: Any) -> bool:
    """A checkpoint reads the state only to run its function again, which a traced one never does."""
    if is_checkpoint(sys._getframe(3)):
        return False
    return any(NodeInfo(node).draws for node in recorder.graph.nodes)


_SEEDS, _READS_SEED = "the random generator is seeded", "the random generator's state is read"
_QUEUES, _SUBMITS = "something is put in a queue", "work goes to another thread"
_CALLS: list[tuple[ThreadPatch, str, Callable[..., bool]]] = [
    (ThreadPatch(builtins, "open"), "a file is written", _opens_to_write),
    (ThreadPatch(io, "open"), "a file is written", _opens_to_write),
    (ThreadPatch(queue.Queue, "put"), _QUEUES, _always),
    (ThreadPatch(threading.Thread, "start"), _SUBMITS, _always),
    (ThreadPatch(ThreadPoolExecutor, "submit"), _SUBMITS, _always),
    # `torch.manual_seed` is often bound at import, but it starts by calling this, with a GPU or without.
    (ThreadPatch(torch.cuda, "manual_seed_all"), _SEEDS, _always),
    (ThreadPatch(torch.cuda, "manual_seed"), _SEEDS, _always),
    (ThreadPatch(torch, "set_rng_state"), _SEEDS, _always),
    (ThreadPatch(torch.cuda, "set_rng_state"), _SEEDS, _always),
    (ThreadPatch(torch, "get_rng_state"), _READS_SEED, _follows_a_draw),
    (ThreadPatch(torch.cuda, "get_rng_state"), _READS_SEED, _follows_a_draw),
]


@contextmanager
def stopping_at_irreversible_calls(recorder: Recorder) -> Iterator[None]:
    def handle(reason: str, applies: Callable[..., bool], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if recorder.mode.is_active and not recorder.is_aside and applies(recorder, *args, **kwargs):
            # Another thread's autograd would take a traced tensor for a leaf, and lose its history.
            if reason in (_QUEUES, _SUBMITS):
                recorder.interrupt(reason, recorder.make_real, (), {})
            result = recorder.interrupt(reason, original, args, kwargs)
            if reason not in (_SEEDS, _READS_SEED):
                recorder.note_irreversible(reason)
            return result
        return original(*args, **kwargs)

    def untraced(original: Any, reason: str, function: Callable[[], Any]) -> Any:
        if recorder.mode.is_active and not recorder.is_aside:
            recorder.interrupt(reason, recorder.make_real, (), {})
        return handle(reason, _always, function)

    with ExitStack() as stack:
        stack.enter_context(UNTRACED_CALLS.handled_by(untraced))
        for patch, reason, applies in _CALLS:
            stack.enter_context(patch.handled_by(partial(handle, reason, applies)))
        yield
