"""The CPU allocator's events, from torch's profiler. Every private torch name of this package is here."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch._C._profiler import (
    ProfilerActivity,
    ProfilerConfig,
    ProfilerState,
    RecordScope,
    _EventType,
    _ExperimentalConfig,
)

_autograd: Any = torch._C._autograd  # torch's stubs leave out `_enable_profiler`'s scopes.
_C10_ERROR_LEVEL = 2


def profiler_is_running() -> bool:
    """Whether this thread is being profiled, or `torch.profiler` runs in any thread."""
    return bool(_autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)


def is_recording() -> bool:
    """Whether this thread is being profiled, and not through `torch.profiler`."""
    return bool(_autograd._profiler_enabled() and not torch.autograd.profiler._is_profiler_enabled)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def start_recording() -> None:
    config = ProfilerConfig(
        ProfilerState.KINETO,
        report_input_shapes=False,
        profile_memory=True,
        with_stack=False,
        with_flops=False,
        with_modules=False,
        experimental_config=_ExperimentalConfig(),
    )
    with _quiet_kineto():
        _autograd._prepare_profiler(config, {ProfilerActivity.CPU})
    # A scope that only mobile builds enter. Operators go unrecorded, which is fast, and no
    # `record_function` range is left pointing into a recording that a nested watch has ended.
    _autograd._enable_profiler(config, {ProfilerActivity.CPU}, {RecordScope.LITE_INTERPRETER})
    # The allocator logs a warning when it frees a block from before the recording, which is expected here.
    level, usual = _c10_log_level()
    level.value = max(usual, _C10_ERROR_LEVEL)


def stop_recording() -> list[tuple[int, int, int]] | None:
    """The CPU allocator's `(address, bytes, time)` events in order, or None if another profiler took over.

    A free has negative bytes. Times are those of `time.time_ns`, to within a microsecond.
    """
    level, usual = _c10_log_level()
    level.value = usual
    if not is_recording():
        if _autograd._profiler_enabled():  # Ours, after torch refused the other; or the other, left running.
            _autograd._disable_profiler()
            torch.autograd.profiler._set_is_profiler_enabled(False)
        return None
    events = _autograd._disable_profiler().experimental_event_tree()
    allocations = ((e.extra_fields, e.start_time_ns) for e in events if e.tag == _EventType.Allocation)
    return [(each.ptr, each.alloc_size, at) for each, at in allocations if each.device.type == "cpu"]


@functools.cache
def _c10_log_level() -> tuple[ctypes.c_int, int]:
    """The variable behind `TORCH_CPP_LOG_LEVEL` and its usual value; a spare where it cannot be reached."""
    level = ctypes.c_int()
    for library in Path(torch.__file__).with_name("lib").glob("libc10.*"):
        with suppress(OSError, ValueError):
            level = ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
    return level, level.value


@contextmanager
def _quiet_kineto() -> Iterator[None]:
    """Kineto prints two lines a recording. It reads its log level once, when it is first prepared."""
    if "KINETO_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["KINETO_LOG_LEVEL"] = "6"
    try:
        yield
    finally:
        del os.environ["KINETO_LOG_LEVEL"]
