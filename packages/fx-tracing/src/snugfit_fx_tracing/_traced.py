"""The tensors that a model is given while it is traced."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from snugfit import SnugfitError
from snugfit._graph.values import substitute
from snugfit.plugin import TensorMetadata
from snugfit_fx_tracing._torch_private import NO_TORCH_FUNCTION, swap_for

if TYPE_CHECKING:
    from snugfit_fx_tracing._recorder import Recorder


class NeedsValues(BaseException):
    """Tracing reached something that needs real data. It is no `Exception`, so the model cannot catch it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Untraceable(NeedsValues):
    """As `NeedsValues`, but tracing should not go on even with the data."""


class Storage:
    """Stands for the memory that a tensor and its views share, and notes when Python lets go of it."""

    __slots__ = ("external", "owner", "writes")

    def __init__(self, owner: fx.Node, external: bool) -> None:
        self.owner, self.external = owner, external
        self.writes: list[fx.Node] = []

    def __del__(self) -> None:
        if not self.external:
            self.owner.meta["held_until"] = next(iter(reversed(self.owner.graph.nodes))).name


class Traced(torch.Tensor):
    """A tensor with no data. Once it has been computed, `computed` holds its value."""

    node: fx.Node | None
    metadata: TensorMetadata
    memory: Storage | None
    computed: torch.Tensor | None
    recorder: Recorder

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Reached only outside the recorder: by another thread, or by a tensor that was stored out of sight.
        args, kwargs = substitute((args, kwargs or {}), Traced, value_of)
        return func(*args, **kwargs)

    # Torch reads numbers this way while it parses arguments, with every mode switched off.
    def __float__(self) -> float:
        return float(self.recorder.answer(torch.Tensor.item, (self,)))

    def __int__(self) -> int:
        return int(self.recorder.answer(torch.Tensor.item, (self,)))

    def __index__(self) -> int:
        if self.metadata.numel != 1 or self.metadata.dtype.is_floating_point:
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self)


def users_attributes(traced: Traced) -> dict[str, Any]:
    return {name: value for name, value in vars(traced).items() if name not in Traced.__annotations__}


def become(traced: Traced, real: torch.Tensor) -> None:
    """Turns `traced` into an ordinary tensor with the data of `real`, wherever it is held."""
    attributes = users_attributes(traced)
    swap_for(traced, real)
    vars(traced).update(attributes)


def value_of(traced: Traced) -> torch.Tensor:
    if traced.computed is None:
        raise SnugfitError(
            "This tensor has no data: the model stored it, while snugfit traced it, where snugfit cannot "
            "undo it (a cache in a library, say). Clear that store, or keep the tensor on a module."
        )
    return traced.computed
