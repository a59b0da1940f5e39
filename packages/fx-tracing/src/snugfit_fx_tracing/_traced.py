"""The tensors that a model is given while it is traced.

They have no data, but their class is `torch.Tensor` and they have no attributes of ours, so that the model
cannot tell. What the recorder knows about each is kept beside it, in a `Traced`.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from snugfit import SnugfitError
from snugfit.internal.calls import ThreadPatch, dispatches_itself, objects
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import substitute
from snugfit.internal.sizes import to_torch
from snugfit.plugin import TensorMetadata
from snugfit_fx_tracing import _torch_private as private


class NeedsValues(BaseException):
    """Tracing reached something that needs real data. It is no `Exception`, so the model cannot catch it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Untraceable(NeedsValues):
    """As `NeedsValues`, but tracing should not go on even with the data."""


class NeedsAutograd(Untraceable):
    """The call is to be traced again, with autograd running."""


class Storage:
    """Stands for the memory that a tensor and its views share, and notes when Python lets go of it."""

    __slots__ = ("external", "owner", "writes")

    def __init__(self, owner: fx.Node, external: bool) -> None:
        self.owner, self.external = owner, external
        self.writes: list[fx.Node] = []

    def __del__(self) -> None:
        if not getattr(self, "external", True):  # An interrupt may have cut `__init__` short.
            NodeInfo(self.owner).held_until = next(iter(reversed(self.owner.graph.nodes))).name


@dataclass(slots=True, eq=False)
class Traced:
    """Once the tensor has been computed, `computed` holds its value, and it has no node."""

    node: fx.Node | None
    metadata: TensorMetadata
    memory: Storage | None
    computed: torch.Tensor | None = None
    cls: type = torch.Tensor
    """The tensor's class when its trace ended."""
    _tensor: object = None

    def settle(self, value: torch.Tensor) -> None:
        self.computed, self.node, self.memory = value, None, None


_TRACED: dict[int, Traced] = {}


def traced_of(value: object) -> Traced | None:
    return _TRACED.get(id(value))


def without_data(traced: Traced, requires_grad: bool) -> torch.Tensor:
    tensor = _noted(private.without_data(_Escaped, to_torch(traced.metadata), requires_grad), traced)
    tensor.__class__ = torch.Tensor
    return tensor


def standing_for(real: torch.Tensor) -> torch.Tensor:
    """Another tensor with that value and class, and no history."""
    traced, slots = Traced(None, TensorMetadata.of(real), None, real), objects.slots_of(type(real))
    if slots and dispatches_itself(type(real)):  # Python would not let it take that class later.
        tensor = _noted(private.without_data(type(real), traced.metadata, False), traced)
        for name in filter(partial(hasattr, real), slots):
            setattr(tensor, name, getattr(real, name))
    else:
        tensor = without_data(traced, False)
    if private.has_own_code(real):
        tensor.__class__, tensor.__dict__ = type(real), vars(real)
    return tensor


def _noted(tensor: torch.Tensor, traced: Traced) -> torch.Tensor:
    traced._tensor = weakref.ref(tensor, partial(_TRACED.pop, id(tensor)))
    _TRACED[id(tensor)] = traced
    return tensor


def value_of(tensor: torch.Tensor) -> torch.Tensor:
    """The real tensor behind a traced one. Any other is its own value."""
    if (traced := traced_of(tensor)) is None:
        return tensor
    if traced.computed is None:
        raise SnugfitError(
            "This tensor has no data: the model stored it, while snugfit traced it, where snugfit cannot "
            "undo it (a cache in a library, say). Clear that store, or keep the tensor on a module."
        )
    return traced.computed


def _on_values(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Reached only outside the recorder: by another thread, or by a tensor that was stored out of sight."""
    args, kwargs = substitute((args, kwargs or {}), torch.Tensor, value_of)
    return func(*args, **kwargs)


class _Escaped(torch.Tensor):
    """The class of a traced tensor that outlives its trace."""

    __torch_function__ = private.NO_TORCH_FUNCTION
    __torch_dispatch__ = staticmethod(_on_values)  # type: ignore[assignment]


class _TracedOnly:
    """As `Tensor.__torch_dispatch__`, it is torch's own for the class and for every real tensor."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, tensor: object, cls: type) -> Any:
        return _on_values if id(tensor) in _TRACED else self._original


class _DispatchPatch(ThreadPatch):
    def _replacement(self, original: Any) -> Any:
        return _TracedOnly(original)


OWN_DISPATCH = _DispatchPatch(torch.Tensor, "__torch_dispatch__")


def drop_disguises(tensors: Iterable[torch.Tensor]) -> None:
    """Before `OWN_DISPATCH` ends, without which a plain `Tensor` cannot answer for itself."""
    for tensor in tensors:
        if type(tensor) is not _Escaped and (traced := traced_of(tensor)):
            traced.cls = type(tensor)
        if not objects.slots_of(type(tensor)):
            tensor.__class__ = _Escaped


def become(tensor: torch.Tensor, real: torch.Tensor) -> None:
    """Turns a traced tensor into an ordinary one with the data of `real`, wherever it is held."""
    drop_disguises([tensor])
    del _TRACED[id(tensor)]
    private.swap_for(tensor, real)
