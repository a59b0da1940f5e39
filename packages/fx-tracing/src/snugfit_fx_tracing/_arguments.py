"""A call's arguments, as the model is given them while it is traced."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from snugfit.internal.calls import is_traceable, tensor_without_memory, with_leaves, with_sizes
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.sizes import sizes_in, to_torch
from snugfit.plugin import Call
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.tensors import is_ordinary
from snugfit_fx_tracing._traced import NeedsValues


def with_placeholders(
    device: torch.device,
    call: Call,
    recorder: Recorder,
    hidden: Mapping[int, Any],
    sizes: Sequence[int] | None,
) -> Call:
    """The call's own tensors are the first placeholders, in order, whether they are used or not."""
    stand_ins = {}
    values: Sequence[Any] = [None] * len(call.tensors)
    values, integers = (values, iter(())) if sizes is None else with_sizes(call, sizes)
    for tensor, path, value in zip(call.tensors, call._paths, values, strict=True):
        name = call._name_of(path)
        if private.is_wrapper(tensor):
            if value is not None and is_traceable(type(tensor)):
                stand_ins[id(tensor)] = tensor_without_memory(type(tensor), to_torch(value), False)
            continue
        if tensor.is_meta or private.is_fake(tensor):
            own = device if tensor.is_meta else tensor.device
            stand_ins[id(tensor)] = recorder.stand_in(tensor, own, name, value)
            node = recorder.node_of(stand_ins[id(tensor)])
            if id(tensor) in hidden:
                recorder.values[node] = hidden[id(tensor)]
        elif value is not None and (sizes_in(value) or private.has_own_code(tensor)):
            stand_ins[id(tensor)] = recorder.with_symbols(tensor, value, name)
            node = recorder.node_of(stand_ins[id(tensor)])
        elif is_ordinary(tensor):
            node = recorder.input(tensor, name)
        else:
            continue
        if id(tensor) in stand_ins and private.has_own_code(tensor):
            stand_ins[id(tensor)].__class__ = type(tensor)
        NodeInfo(node).state = None
    if not stand_ins and sizes is None:
        return call
    with private.without_torch_function():
        return with_leaves(call, lambda t: stand_ins.get(id(t), t), lambda n: to_torch(next(integers, n)))


@contextmanager
def same_attributes(call: Call) -> Iterator[None]:
    """A subclass may give the caller's own tensor a new `__dict__`, where an operator returns that tensor."""
    before = [(each, vars(each)) for each in call.tensors if private.has_own_code(each)]
    try:
        yield
    finally:
        after = [vars(tensor) for tensor, _ in before]
        for tensor, attributes in before:
            tensor.__dict__ = attributes
    for (_, old), new in zip(before, after, strict=True):
        if old.keys() != new.keys() or any(new[name] is not each for name, each in old.items()):
            raise NeedsValues("the call replaces the attributes of a tensor that it is given")
