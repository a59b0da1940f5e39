"""Work beside the model's own: side streams and host threads, and the order between them.

The model computes on the caller's stream. Other work first waits for all that this stream has been given,
and for the fence of each buffer that it touches; it then becomes what those fences wait for. The caller's
stream waits for a buffer's fence before it touches the buffer. If the caller changes streams, the new one
waits for the old. Nothing else orders anything.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from typing import Any

import torch

from snugfit.internal.devices import host_zeros, streams_of
from snugfit_elixir_chunk._torch_private import raw_stream

# For the model's thread, autograd's and the feeder. An update is bound by memory, and as fast on 13 of 16
# cores, whereas it was 10 times slower when it had to share a few of them.
_SPARE_CORES = 3


class Lane(Enum):
    FETCH = auto()
    """Also for state. An H100 serves one stream's uploads until it has none left, and starves any other."""
    REDUCE = auto()
    UPDATE = auto()
    STATE_DOWN = auto()


class Fence:
    """The last work on a buffer that may not have ended: an event, or a job's future, which may give one."""

    __slots__ = ("pending",)

    def __init__(self) -> None:
        self.pending: Any = None

    @property
    def would_block(self) -> bool:
        return isinstance(self.pending, Future) and not self.pending.done()


class Lanes:
    def __init__(self, device: torch.device) -> None:
        self.device, self._api = device, streams_of(device)
        # A lane's short kernels hold its transfers up, so they go ahead of the model's long ones.
        self._streams = {lane: self._api.Stream(device, priority=-1) for lane in Lane}
        self._latest = self._api.current_stream(device)
        # A new thread is on card 0, where leaving a stream's context would make a CUDA context.
        self._worker, self._feeder = (
            ThreadPoolExecutor(1, f"snugfit-{name}", self._api.set_device, (device,))
            for name in ("update", "feed")
        )
        if device.type == "cuda":
            threads = torch.get_num_threads()
            self._worker.submit(_use_threads, max(threads - _SPARE_CORES, -(-threads // 2))).result()
            torch.set_num_threads(threads)  # The worker's call also set the default for new threads.

    def _callers_stream(self) -> Any:
        """Autograd delivers gradients on the stream of the `offload` call, whichever the model runs on."""
        if self.device.type == "cuda" and raw_stream(self.device) == self._latest.cuda_stream:
            return self._latest
        stream = self._api.current_stream(self.device)
        if stream != self._latest:
            stream.wait_stream(self._latest)
            self._latest = stream
        return stream

    def on(self, lane: Lane, *fences: Fence) -> AbstractContextManager[None]:
        self._streams[lane].wait_stream(self._callers_stream())
        return self.behind(lane, *fences)

    @contextmanager
    def behind(self, lane: Lane, *fences: Fence) -> Iterator[None]:
        """For a job in the background: it does not wait for the caller's stream."""
        stream = self._streams[lane]
        for fence in fences:
            _wait(stream, fence.pending)
        try:
            with self._api.stream(stream):
                yield
        finally:
            event = stream.record_event()
            for fence in fences:
                fence.pending = event

    def join(self, *fences: Fence) -> None:
        """Before the caller's stream touches those buffers, or with no fences, one that no lane has."""
        stream = self._callers_stream()
        for fence in fences:
            _wait(stream, fence.pending)
            fence.pending = None

    def finish(self, *fences: Fence) -> None:
        """Before the calling thread itself touches them."""
        self.join(*fences)
        self._latest.synchronize()

    def in_background(self, job: Callable[[], Fence], *fences: Fence, computes: bool) -> None:
        """Jobs that compute run in order on one thread, and those that only queue work on another.

        A job returns the fence of the last work that it queued.
        """
        earlier = [self._callers_stream().record_event(), *(each.pending for each in fences)]

        def run() -> Any:
            for pending in earlier:
                _sleep(pending)
            with torch.no_grad():
                return job().pending

        future = (self._worker if computes else self._feeder).submit(run)
        for fence in fences:
            fence.pending = future

    @staticmethod
    def pause(fence: Fence) -> None:
        """Holds a job back until that work has ended."""
        _sleep(fence.pending)

    def share(self, buffer: torch.Tensor) -> torch.Tensor:
        """Once it is freed, the allocator must not reuse it while a lane is still at work."""
        for stream in self._streams.values() if buffer.is_cuda else ():
            buffer.record_stream(stream)
        return buffer

    def zeros(self, numel: int, dtype: torch.dtype, *, on_host: bool) -> torch.Tensor:
        with torch.inference_mode(False):
            if on_host:
                return host_zeros(numel, dtype, self.device)
            return self.share(torch.zeros(numel, dtype=dtype, device=self.device))


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # A thread takes the default at its first use, which must not come later.
    torch.set_num_threads(count)


def _event_of(pending: Any) -> Any:
    return pending.result() if isinstance(pending, Future) else pending


def _wait(stream: Any, pending: Any) -> None:
    if (event := _event_of(pending)) is not None:
        stream.wait_event(event)


def _sleep(pending: Any) -> None:
    if (event := _event_of(pending)) is not None:
        event.synchronize()
