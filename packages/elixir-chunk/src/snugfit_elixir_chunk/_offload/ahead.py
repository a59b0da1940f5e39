"""Makes tensors on several cores ahead of their use: one core draws only 40 million numbers a second."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch


def made_ahead(
    sources: deque[tuple[Callable[[], torch.Tensor], int]], room_bytes: int
) -> Iterator[torch.Tensor]:
    """Empties `sources`, of makers and their bytes, in order. Those not yet given out fit in the room."""
    made: deque[tuple[Future[torch.Tensor], int]] = deque()
    with ThreadPoolExecutor(torch.get_num_threads(), "snugfit-values") as pool:
        while sources or made:
            while sources and sources[0][1] < room_bytes:
                room_bytes -= sources[0][1]
                made.append((pool.submit(sources[0][0]), sources.popleft()[1]))
            if made:
                room_bytes += made[0][1]
                yield made.popleft()[0].result()
            else:
                yield sources.popleft()[0]()
