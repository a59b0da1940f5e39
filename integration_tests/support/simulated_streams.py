"""A card simulated on the CPU, which reports what would be a race or a device error on a real one.

Operators really run one after another. Each is also assigned to the stream or the host thread that CUDA would
run it on, and its bytes are checked against earlier accesses by happens-before. So a finding does not depend
on timing.

Memory from `host_zeros` is on the host, memory given to `Lanes.share` is on the card, and a result is where
its inputs are. Anything else could be either, so it is never the reason for a synchronisation. A tensor from
`addressable` is the card's, but its accesses are checked against those of the host memory that it lies in.
"""

import ctypes
import traceback
import weakref
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from happens_before import Access, Actor, History
from snugfit._graph.effects import written_arguments
from snugfit._operators.values import instances
from snugfit.internal.devices import addressable
from snugfit_autochunk._run import transfers
from snugfit_elixir_chunk._runtime import lanes, oversize
from snugfit_elixir_chunk._runtime.tensors import OffloadedTensor
from snugfit_elixir_chunk._torch_private import is_pure_view
from snugfit_fx_tracing._traced import traced_of

aten = torch.ops.aten
HOST_DEVICE = torch.device("cpu", 1)
"""What `.device` gives for host memory, so that the code under test can tell the two sides apart."""
_ONLY_ALLOCATE = {aten.empty, aten.empty_strided, aten.new_empty, aten.empty_like, aten.set_}
_READ_NO_VALUES = {*_ONLY_ALLOCATE, aten.new_zeros, aten.zeros_like}
_GIVE_NUMBERS = {aten._local_scalar_dense, aten.item, aten.equal, aten.is_nonzero}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Side(Enum):
    HOST = auto()
    CARD = auto()
    UNKNOWN = auto()


class Memory:
    def __init__(self, storage):
        self.side, self.history, self.address = Side.UNKNOWN, History(), storage.data_ptr()
        self.offset = 0
        """Where it starts in the memory whose history it shares."""
        self.home = None
        """The stream whose later allocations may reuse it at once. None if the allocator waits for all."""
        self.expected = None
        """For the runtime's buffers: their bytes after the last write that was seen."""

    def read(self, start, stop):
        return ctypes.string_at(self.address + start, stop - start)


class Event(dict):
    def __init__(self, clock, card):
        super().__init__(clock)
        self._card = card

    def synchronize(self):
        self._card.thread.follow(self)
        self._card.stalls[self._card.thread.name] += 1


class Stream(Actor):
    def __init__(self, name, card):
        super().__init__(name)
        self._card = card

    def record_event(self):
        self.follow(self._card.thread.clock)
        return Event(self.clock, self._card)

    def wait_event(self, event):
        self.follow(event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()


class Thread(Actor):
    def __init__(self, name, stream):
        super().__init__(name)
        self.stream = stream


class Job(Future):
    def __init__(self, worker, function, card):
        super().__init__()
        self._worker, self._card = worker, card
        self.function, self.clock = function, dict(card.thread.clock)

    def result(self, timeout=None):
        while not self.done():
            self._worker.run_next()
        self._card.thread.follow(self.clock)
        return super().result()


class Worker:
    """Stands in for the pool of one thread. Jobs run in the calling thread, under the worker's clock."""

    def __init__(self, card):
        self._card, self._thread, self._jobs = card, Thread("the worker", card.default_stream), deque()

    def submit(self, function):
        self._jobs.append(job := Job(self, function, self._card))
        if not self._card.has_slow_worker:
            self.run_next()
        return job

    def run_next(self):
        job, caller = self._jobs.popleft(), self._card.thread
        self._thread.follow(job.clock)
        self._card.thread = self._thread
        try:
            result = job.function()
        finally:
            self._card.thread = caller
        job.clock = dict(self._thread.clock)
        job.set_result(result)


class Card(TorchDispatchMode):
    """Has the part of `torch.cuda` that lanes use. A slow worker starts a job only when it is waited for."""

    def __init__(self, has_slow_worker):
        super().__init__()
        self.has_slow_worker, self.default_stream = has_slow_worker, Stream("the default stream", self)
        self.thread = Thread("the caller", self.default_stream)
        self.findings = []
        self.accesses, self.stalls = Counter(), Counter()
        """By the name of the actor: accesses to the runtime's buffers, and waits of a thread for a stream."""
        self._memories, self._streams = {}, []

    def Stream(self, device, priority=0):
        self._streams.append(Stream(list(lanes.Lane)[len(self._streams) % len(lanes.Lane)].name, self))
        return self._streams[-1]

    def set_device(self, device): ...

    def current_stream(self, device):
        return self.thread.stream

    @contextmanager
    def stream(self, stream):
        thread = self.thread
        outer, thread.stream = thread.stream, stream
        try:
            yield
        finally:
            thread.stream = outer

    def drain(self):
        """As if all work had ended, with nothing found."""
        self.findings.clear()
        for memory in list(self._memories.values()):
            memory.history.clear()

    def adopt(self, buffer, side):
        if buffer.numel():
            memory = self._memory(buffer)
            memory.side, memory.home = side, None
            memory.expected = bytearray(memory.read(0, buffer.untyped_storage().nbytes()))
        return buffer

    def address(self, pinned, *args):
        tensor, host, start = addressable(pinned, *args), self._memory(pinned), pinned.storage_offset()
        memory = self._memory(tensor)
        memory.side, memory.home, memory.history, memory.offset = Side.CARD, None, host.history, start
        memory.expected = host.expected and memoryview(host.expected)[start : start + len(pinned)]
        return tensor

    def is_on_host(self, tensor):
        memory = _has_memory(tensor) and self._memories.get(id(tensor.untyped_storage()))
        return bool(memory) and memory.side is Side.HOST

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(each, OffloadedTensor | oversize.OversizeWeight) for each in types):
            return NotImplemented  # The weight's own dispatch then runs with this mode still on.
        kwargs = kwargs or {}
        if is_pure_view(op) or op is aten._has_compatible_shallow_copy_type.default:
            return op(*args, **kwargs)
        inputs = _with_memory((args, kwargs))
        touched = [] if op.overloadpacket in _READ_NO_VALUES else inputs
        for tensor in touched:
            self._check_seen(self._memory(tensor), *_span(tensor))
        result = op(*args, **kwargs)
        if op.namespace == "c10d":  # On a card, waiting for one makes it a part of the current stream.
            dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        written = inputs if op.namespace == "c10d" else _with_memory(written_arguments(op, args, kwargs))
        old = {id(each.untyped_storage()) for each in inputs}
        made = [each for each in _with_memory(result) if id(each.untyped_storage()) not in old]
        sides = {self._memory(each).side for each in inputs}
        side = next((each for each in Side if each in sides), Side.UNKNOWN)
        for memory in map(self._memory, made):
            memory.side, memory.home = side, self.thread.stream
        if op is aten.copy_.default and len(inputs) == 2:
            self._copy(op, *inputs, non_blocking=any(args[2:]) or kwargs.get("non_blocking", False))
        elif (made or not op.is_view) and op.overloadpacket not in _ONLY_ALLOCATE:
            self._run(op, touched, [*written, *made], side)
        return result

    def _copy(self, op, target, source, non_blocking):
        sides = {self._memory(each).side for each in (target, source)}
        crosses = sides == {Side.HOST, Side.CARD}
        is_queued = Side.HOST not in sides or crosses or (non_blocking and Side.UNKNOWN in sides)
        self._record(op, self.thread.stream if is_queued else self.thread, [source], [target])
        if crosses and not non_blocking:
            self.thread.stream.synchronize()

    def _run(self, op, read, written, side):
        others = [each for each in read if not self.is_on_host(each)]
        if side is Side.HOST and any(each.ndim or self._memory(each).side is Side.CARD for each in others):
            self._report(f"{op} mixes host and device memory")
        self._record(op, self.thread if side is Side.HOST else self.thread.stream, read, written)
        if side is Side.CARD and op.overloadpacket in _GIVE_NUMBERS:
            self.thread.stream.synchronize()

    def _record(self, op, actor, read, written):
        actor.follow(self.thread.clock)
        actor.tick()
        for tensors, is_write in ((read, False), (written, True)):
            for tensor in tensors:
                memory, (start, stop) = self._memory(tensor), _span(tensor)
                access = Access(actor, memory.offset + start, memory.offset + stop, is_write, op)
                for earlier in memory.history.add(access):
                    self._report(f"race: {access}, unordered after {earlier}")
                if memory.expected is not None:
                    self.accesses[actor.name] += 1
                    if is_write:
                        memory.expected[start:stop] = memory.read(start, stop)

    def _check_seen(self, memory, start, stop):
        if memory.expected is not None and memory.expected[start:stop] != memory.read(start, stop):
            self._report(f"bytes {start}:{stop} were changed by an operator that the simulation did not see")

    def _memory(self, tensor):
        key = id(storage := tensor.untyped_storage())
        if (memory := self._memories.get(key)) is None:
            memory = self._memories[key] = Memory(storage)
            memory.watcher = weakref.ref(storage, lambda _: self._free(key))
        return memory

    def _free(self, key):
        memory = self._memories.pop(key)
        if memory.side is Side.CARD and memory.home is not None:
            for access in memory.history.unordered(memory.home.record_event()):
                self._report(f"race: memory of {memory.home.name} is freed while {access}")

    def _report(self, finding):
        if len(self.findings) < 5:
            frames = [each for each in traceback.extract_stack() if "snugfit_" in each.filename]
            where = " < ".join(f"{Path(each.filename).name}:{each.lineno}" for each in frames[:-6:-1])
            self.findings.append(f"{finding}, at {where}")


def _has_memory(tensor):
    is_real = type(tensor) in _PLAIN and traced_of(tensor) is None
    return is_real and tensor.is_cpu and tensor.layout is torch.strided and tensor.numel() > 0


def _with_memory(values):
    return list(filter(_has_memory, instances(values, torch.Tensor)))


def _span(tensor):
    start, size = tensor.storage_offset(), tensor.element_size()
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * size, (start + last + 1) * size


@contextmanager
def simulated_card(has_slow_worker=True):
    """Lanes and plans inside it work on the `Card` that it gives. Read its `findings` afterwards."""
    card, base, host_zeros = Card(has_slow_worker), torch._C.TensorBase, lanes.host_zeros

    @cache
    def streams_of_host(host):
        """A host that outlives the simulation must not keep them."""
        return [card.Stream(host.device) for _ in "12"]

    def device(tensor):
        return HOST_DEVICE if card.is_on_host(tensor) else base.device.__get__(tensor)

    def to(tensor, *args, **kwargs):
        """Between the sides it copies, as on a card."""
        if not (args and isinstance(args[0], torch.device) and args[0].type == "cpu" and _has_memory(tensor)):
            return base.to(tensor, *args, **kwargs)
        if (args[0] == HOST_DEVICE) == card.is_on_host(tensor):
            return base.to(tensor, "cpu", *args[1:], **kwargs)
        moved = torch.frombuffer(bytearray(tensor.nbytes), dtype=tensor.dtype).view(tensor.shape)
        card.adopt(moved, Side.HOST if args[0] == HOST_DEVICE else Side.CARD).copy_(tensor)
        return base.to(moved, "cpu", *args[1:], **kwargs)

    with (
        patch.object(lanes, "streams_of", lambda device: card),
        patch.object(lanes, "ThreadPoolExecutor", lambda *args: Worker(card)),
        patch.object(lanes, "host_zeros", lambda *args: card.adopt(host_zeros(*args), Side.HOST)),
        patch.object(transfers, "streams_of", lambda device: card),
        patch.object(transfers.HostMemory, "_streams", property(streams_of_host)),
        patch.object(transfers, "host_zeros", lambda *args: card.adopt(host_zeros(*args), Side.HOST)),
        patch.object(transfers, "addressable", card.address),
        patch.object(oversize, "addressable", card.address),
        patch.object(lanes.Lanes, "share", lambda self, buffer: card.adopt(buffer, Side.CARD)),
        patch.object(torch.Tensor, "device", property(device)),
        patch.object(torch.Tensor, "to", to),
        card,
    ):
        yield card
