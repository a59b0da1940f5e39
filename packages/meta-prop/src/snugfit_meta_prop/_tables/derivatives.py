"""The table of derivatives, and what an entry is given."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import fx

from snugfit.internal.graphs import Emitter
from snugfit.internal.operators import instances, named_arguments
from snugfit.plugin import OpCall
from snugfit_meta_prop._tables.operators import entry


class Form(enum.Enum):
    EAGER = enum.auto()
    """As autograd does it on the call's device: it saves and allocates no less. It is priced, never run."""
    PLANNED = enum.auto()
    """Fast, and made of operators that loops can divide. Random draws are eager's."""
    DIVIDED = enum.auto()
    """The same, but even a dropout or a fused attention divides, though it draws otherwise or is slower."""


@dataclass(frozen=True)
class Site:
    """One call to differentiate. `args` and `kwargs` hold nodes where `call` has metadata."""

    emit: Emitter
    call: OpCall
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    wanted: tuple[bool, ...]
    """For each of `inputs`: whether it needs a gradient. An entry in the table is given at least one."""
    form: Form
    in_place: bool = False
    """The model made this call in place, into its first argument."""

    @property
    def inputs(self) -> list[fx.Node]:
        return list(instances((self.args, self.kwargs), fx.Node))

    @property
    def named(self) -> dict[str, Any]:
        return named_arguments(self.call.op, self.args, self.kwargs)

    def forward(self) -> Any:
        """Emits the call as it is."""
        return self.emit(self.call.op, *self.args, **self.kwargs)


Gradients = Sequence[fx.Node | None]


class Linearised(NamedTuple):
    result: Any
    """A node or a tuple of them, with the shapes, dtypes and strides that the call gives."""
    pull_back: Callable[[Gradients], Gradients]
    """Emits, later, the gradient of each of `Site.inputs` from that of each result.

    None stands for no gradient. Each has its tensor's shape and dtype, with any strides, and may be a view.
    """
    saved: Sequence[fx.Node] = ()
    """Inputs that autograd keeps until then, though its formula may read only their shapes."""


DERIVATIVES: dict[Any, Callable[[Site], Linearised | None]] = {}
"""An entry emits only operators that write into nothing. If it declines with None, it has emitted nothing."""
derivative = partial(entry, DERIVATIVES)


LEARNED = "input", "weight", "bias"


def wanted_names(site: Site) -> set[str]:
    """The arguments that need a gradient, for an operator that takes no list of tensors."""
    names = (name for name, value in site.named.items() if isinstance(value, fx.Node))
    return {name for name, wanted in zip(names, site.wanted, strict=True) if wanted}


def by_name(site: Site, found: Mapping[str, fx.Node | None]) -> Gradients:
    """The gradient of each input, in its own dtype."""
    emit, wanted = site.emit, wanted_names(site)
    pairs = (
        (found.get(name) if name in wanted else None, value)
        for name, value in site.named.items()
        if isinstance(value, fx.Node)
    )
    return [gradient and emit.cast(gradient, emit.value(node).dtype) for gradient, node in pairs]


def is_plain(site: Site) -> bool:
    return all(each.numel and not each.dtype.is_complex for each in site.call.inputs)
