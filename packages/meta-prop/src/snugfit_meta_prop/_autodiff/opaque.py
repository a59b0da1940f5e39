"""Parts of a joint graph whose derivative is not spelled out: autograd takes it as they run.

The forward node returns the results and then a tape, which the backward node is given.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import get_gradient_edge

from snugfit.internal.calls import Fetched, ThreadPatch, storage_id
from snugfit.internal.graphs import ABSENCES
from snugfit.internal.layouts import has_strides
from snugfit.internal.operators import instances, substitute
from snugfit.internal.sizes import in_numbers
from snugfit.plugin import Cost, TensorMetadata

Pull = Callable[[Sequence[Tensor | None], Sequence[Tensor]], Sequence[Tensor | None]]
"""From the gradients of a call's results, and its tensors and results, to the gradients of its tensors."""
Recording = Callable[[Sequence[Tensor], Sequence[bool]], tuple[Sequence[Tensor], Pull]]
"""Makes a call with gradients on, given its tensors and which of them need a gradient."""
_ASKS_FOR_ZEROS = ThreadPatch(FunctionCtx, "set_materialize_grads")
"""A context does not tell what it was set to."""


class Recorded:
    """A node's target. Its results are laid out as `results` says, each in memory of its own."""

    def __init__(
        self, name: str, record: Recording, wanted: Sequence[bool], results: Sequence[TensorMetadata]
    ) -> None:
        self.__name__, self._record, self._wanted, self._results = name, record, wanted, results

    def __call__(self, *tensors: Any) -> tuple[Any, ...]:
        with torch.enable_grad():
            results, pull = self._record(tensors, self._wanted)
        taken = {storage_id(each) for each in tensors if isinstance(each, Tensor)}
        pairs = zip(results, in_numbers(self._results), strict=True)
        return (*(_settled(result.detach(), value, taken) for result, value in pairs), pull)


class PulledBack:
    """A node's target. `gradients` has an entry for each tensor of the call: None where none is wanted."""

    def __init__(self, name: str, gradients: Sequence[TensorMetadata | None], by_users_code: bool) -> None:
        self.__name__, self._gradients, self._by_users_code = f"{name}_backward", gradients, by_users_code

    def __call__(self, pull: Pull, cotangents: Sequence[Tensor | None], *held: Tensor) -> tuple[Tensor, ...]:
        """`held` is the call's tensors and then its results. They may have been made again since."""
        taken: set[int] | None = {storage_id(each) for each in (*cotangents, *held) if each is not None}
        if self._by_users_code:
            # It may write into what it is given, or keep it or its results for later.
            cotangents, taken = [None if each is None else each.clone() for each in cotangents], None
        pairs = [
            (found, v)
            for found, v in zip(pull(cotangents, held), in_numbers(self._gradients), strict=True)
            if v is not None
        ]
        ABSENCES.get(set()).update((self, at) for at, (found, _) in enumerate(pairs) if found is None)
        return tuple(_settled(found, value, taken) for found, value in pairs)


def _settled(tensor: Tensor | None, value: TensorMetadata, taken: set[int] | None) -> Tensor:
    """`tensor` as the graph expects it. It is copied if its memory is `taken`; None stands for all memory."""
    if tensor is not None and taken is not None and tensor.layout is torch.strided:
        as_expected = _reading(tensor) == (value.dtype, False, False) and has_strides(value, tensor.stride())
        if as_expected and storage_id(tensor) not in taken:
            taken.add(storage_id(tensor))
            return tensor
    shape, stride, dtype, device = value
    result = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    return result.zero_() if tensor is None else result.copy_(tensor.detach().to_dense().sum_to_size(shape))


def by_autograd(function: Callable[..., Any]) -> Recording:
    def record(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Sequence[Tensor], Pull]:
        leaves = [each.detach().requires_grad_(flag) for each, flag in zip(tensors, wanted, strict=True)]
        saved: list[_Saved] = []

        def pack(tensor: Tensor) -> _Saved:
            saved.append(_Saved(tensor))
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack):
            results = list(instances(function(*leaves), Tensor))
        pull, known = _puller(leaves, results), [each.detach() for each in (*leaves, *results)]
        boxes = saved.copy()
        saved.clear()
        for box in boxes:
            box.let_go(known)
        # An offloaded weight has no memory to let go of, and would take the stand-in's values.
        for leaf in (each for each in leaves if not isinstance(each, Fetched)):
            leaf.data = _stand_in(TensorMetadata.of(leaf))

        def restoring(cotangents: Sequence[Tensor | None], held: Sequence[Tensor]) -> Sequence[Tensor | None]:
            for box in boxes:
                box.take(held)
            return pull(cotangents, held)

        return known[len(leaves) :], restoring

    return record


class _Saved:
    """What autograd saves. If the graph has it too, it is dropped here, so that a plan may make it again."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Tensor | None = tensor.detach()
        self._place: tuple[int, TensorMetadata, TensorMetadata, int] | None = None

    def let_go(self, known: Sequence[Tensor]) -> None:
        if (tensor := self._tensor) is None or tensor.layout is not torch.strided or not tensor.numel():
            return
        shifts = [
            (int(tensor.storage_offset() - each.storage_offset()), at)
            for at, each in enumerate(known)
            if storage_id(each) == storage_id(tensor) and _reading(each) == _reading(tensor)
        ]
        if (nearest := min((each for each in shifts if each[0] >= 0), default=None)) is not None:
            shift, at = nearest
            self._place = at, TensorMetadata.of(known[at]), TensorMetadata.of(tensor), shift
            self._tensor = None

    def take(self, held: Sequence[Tensor]) -> None:
        if self._place is not None:
            at, whole, own, shift = self._place
            base = _settled(held[at].detach(), whole, set())
            self._tensor = base.as_strided(own.shape, own.stride, base.storage_offset() + shift)

    def unpack(self) -> Tensor:
        assert self._tensor is not None
        return self._tensor


def _reading(tensor: Tensor) -> tuple[torch.dtype, bool, bool]:
    """How its memory becomes values. `conj` and the imaginary part of that are lazy views."""
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _stand_in(value: TensorMetadata) -> Tensor:
    return torch.empty((), dtype=value.dtype, device=value.device).expand(value.shape)


def on_stand_ins(function: Callable[..., Any], values: Sequence[TensorMetadata | None]) -> Recording:
    """For hooks, which pass values through and so need none. The node's own arguments go first."""

    def record(state: Sequence[Any], wanted: Sequence[bool]) -> tuple[Sequence[Tensor], Pull]:
        leaves = [None if each is None else _stand_in(each) for each in in_numbers(values)]
        for leaf, flag in zip(leaves, wanted, strict=True):
            if leaf is not None:
                leaf.requires_grad_(flag)
        return (), _puller(leaves, function(*state, *leaves))

    return record


def _puller(leaves: Sequence[Tensor | None], results: Sequence[Tensor | None]) -> Pull:
    edges = [get_gradient_edge(each) if each is not None and each.requires_grad else None for each in results]

    def pull(cotangents: Sequence[Tensor | None], held: Sequence[Tensor]) -> Sequence[Tensor | None]:
        pairs = [
            (edge, cotangent)
            for edge, cotangent in zip(edges, cotangents, strict=True)
            if edge and cotangent is not None
        ]
        wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
        if not pairs:
            return [None] * len(leaves)
        outputs, given = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(outputs, wanted, given, allow_unused=True)
        found = dict(zip(map(id, wanted), gradients, strict=True))
        return [found.get(id(leaf)) for leaf in leaves]

    return pull


def with_copies(op: Any, args: Any, kwargs: Any, written: Sequence[int]) -> Callable[..., Any]:
    """`op` as a function of its tensors, which are `...` in the arguments.

    It writes into copies of the tensors at `written`, and returns them after its results.
    """

    def call(*tensors: Tensor) -> list[Tensor]:
        given = [each.clone() if at in written else each for at, each in enumerate(tensors)]
        supply = iter(given)
        filled, options = substitute(in_numbers((args, kwargs)), type(...), lambda _: next(supply))
        copies = [given[at] for at in written]
        results = instances(op(*filled, **options), Tensor)
        return [*(each for each in results if not any(each is copy for copy in copies)), *copies]

    return call


@dataclass(frozen=True)
class FunctionRecording:
    """A `Recording` of a custom `autograd.Function`, whose backward is called without the engine.

    So it can be given the weights themselves, as a hand-written checkpoint needs, and their hooks stay quiet.
    """

    apply: Callable[..., Any]
    slots: Sequence[int | None]
    """For each tensor: its position among the arguments; None inside a list, where it gets no gradient."""
    written: Sequence[int]
    """The tensors that it writes into. It is given copies, which are returned after its results."""

    def plainly(self, *tensors: Tensor) -> list[Any]:
        given = [each.clone() if at in self.written else each for at, each in enumerate(tensors)]
        return [self.apply(*given), *(given[at] for at in self.written)]

    def __call__(self, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Sequence[Tensor], Pull]:
        given = [
            each if isinstance(each, torch.nn.Parameter) and flag else each.detach().requires_grad_(flag)
            for each, flag in zip(tensors, wanted, strict=True)
        ]
        given = [each.clone() if at in self.written else each for at, each in enumerate(given)]
        with _ASKS_FOR_ZEROS.handled_by(_note_zeros):
            returned = self.apply(*given)
        items = returned if isinstance(returned, tuple) else (returned,)
        results = [*instances(returned, Tensor), *(given[at] for at in self.written)]

        def pull(cotangents: Sequence[Tensor | None], held: Sequence[Tensor]) -> Sequence[Tensor | None]:
            totals: dict[int, Tensor] = {}
            for result, cotangent in zip(results, cotangents, strict=True):
                if cotangent is not None and result.requires_grad:
                    totals[id(result)] = totals[id(result)] + cotangent if id(result) in totals else cotangent
            context: Any = next((each.grad_fn for each in items if id(each) in totals), None)
            if context is None:
                return [None] * len(given)
            filled = [totals.pop(id(x)) if id(x) in totals else _absent(context, x) for x in reversed(items)]
            found = context.apply(*reversed(filled))
            found = found if isinstance(found, tuple) else (found,)
            return [None if slot is None else found[slot] for slot in self.slots]

        return results, pull


def _note_zeros(original: Any, context: Any, value: bool) -> None:
    context._wants_zeros = value
    original(context, value)


def _absent(context: Any, item: object) -> Tensor | None:
    wants_zeros = isinstance(item, Tensor) and getattr(context, "_wants_zeros", True)
    return torch.zeros_like(item) if wants_zeros else None  # type: ignore[arg-type]


class Inside(NamedTuple):
    """What is known of an opaque call's own work."""

    work: Cost | None
    """By default, that of copying its results."""
    inner_bytes: int
    """What it allocates on its way."""
    saved_bytes: int
    backward_bytes: int | None = None
    """What its backward takes besides the gradients."""


@dataclass(frozen=True, eq=False)
class Opaque:
    """A node's target in a pure graph, until that is differentiated: the call that `recording` makes."""

    name: str
    recording: Recording
    plainly: Callable[..., Any]
    """The same call under the caller's own autograd."""
    inside: Callable[[], Inside]
    """At the present sizes."""
    by_users_code: bool = False

    def __post_init__(self) -> None:
        vars(self)["__name__"] = self.name

    def __call__(self, *tensors: Tensor) -> Any:
        return tuple(instances(self.plainly(*tensors), Tensor))
