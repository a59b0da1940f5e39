"""Counts the tensors that code makes between the models' calls, and asks for room before it makes one."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from snugfit.internal.calls import DispatchMode, has_storage
from snugfit.internal.devices import hardware
from snugfit.internal.operators import infer, instances, substitute
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_elixir_chunk._torch_private import is_pure_view
from snugfit_elixir_chunk._turns.resting import is_on


class OwnTensors:
    """A tensor counts for as long as its memory lives."""

    def __init__(self, device: torch.device, make_room: Callable[[int], None]) -> None:
        self._device, self._make_room = device, make_room
        self._sizes = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self._mode, self._depth = DispatchMode(self._run), 0

    def nbytes(self, without: Sequence[torch.Tensor] = ()) -> int:
        """Only a tensor that fills its storage is left out, as a view's own size says too little."""
        whole = {x.untyped_storage() for x in without if has_storage(x) and x.nbytes >= _size(x)}
        return sum(size for storage, size in list(self._sizes.items()) if storage not in whole)

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        for each in tensors:
            if type(each) is torch.Tensor and has_storage(each) and is_on(self._device, each):
                self._sizes[each.untyped_storage()] = hardware(self._device).rounded(_size(each))

    def remove(self, tensors: Iterable[torch.Tensor]) -> None:
        """They have become a model's."""
        for each in filter(has_storage, tensors):
            self._sizes.pop(each.untyped_storage(), None)

    @property
    def is_watching(self) -> bool:
        return self._depth > 0

    def start(self) -> None:
        if not self._depth:
            self._mode.__enter__()  # type: ignore[no-untyped-call]
        self._depth += 1

    def stop(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    @contextmanager
    def paused(self) -> Iterator[None]:
        depth = self._depth
        for _ in range(depth):
            self.stop()
        try:
            yield
        finally:
            for _ in range(depth):
                self.start()

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.lift_fresh.default:  # `torch.tensor` has made it, with no operator.
            self.add(args)
        if is_pure_view(op):
            return op(*args, **kwargs)
        given = list(instances((args, kwargs), torch.Tensor))
        if all(type(each) is torch.Tensor for each in given):  # A weight must not leave while it is read.
            self._make_room(self._need(op, args, kwargs, given))
        result = op(*args, **kwargs)
        old = {each.untyped_storage() for each in given if has_storage(each)}
        made = filter(has_storage, instances(result, torch.Tensor))
        self.add(each for each in made if each.untyped_storage() not in old)
        return result

    def _need(self, op: Any, args: Any, kwargs: Any, given: Sequence[torch.Tensor]) -> int:
        """Its results, and one temporary: a kernel may cast an operand, or make it contiguous."""
        read = max((x.nbytes for x in given if has_storage(x) and x.device == self._device), default=0)
        try:
            found = infer(OpCall(op, *substitute((tuple(args), kwargs), torch.Tensor, TensorMetadata.of)))
        except Exception:  # Its sizes depend on values, or it is about to raise an error of its own.
            made = read
        else:
            results = zip(instances(found.output, TensorMetadata), found.aliases, strict=True)
            made = sum(x.nbytes for x, alias in results if alias is None and x.device == self._device)
        return sum(map(hardware(self._device).rounded, (made, max(made, read))))


def _size(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()
