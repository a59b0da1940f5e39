"""Gathers Python objects over gloo, in memory that is not torch's.

`dist.all_gather_object` would leave tensors for gloo's thread to free. A CPU watch does not see that thread,
and would count them against the budget from then on.
"""

import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def gathered_objects(value: T, group: Any) -> list[T]:
    own = pickle.dumps(value)
    longest = max(map(int.from_bytes, _gathered_bytes(len(own).to_bytes(8), group)))
    return [pickle.loads(each) for each in _gathered_bytes(own.ljust(longest), group)]


def _gathered_bytes(own: bytes, group: Any) -> list[bytearray]:
    """Gloo's all-gather would make a tensor of its own."""
    sent, taken = (bytearray(own * dist.get_world_size(group)) for _ in range(2))
    into, out_of = (torch.frombuffer(each, dtype=torch.uint8) for each in (taken, sent))
    dist.all_to_all_single(into, out_of, group=group)
    return [taken[at : at + len(own)] for at in range(0, len(taken), len(own))]
