"""Prices a call from the tables, or as the sum of the operators that it is made of."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.internal.calls import plain_dispatch, storage_id
from snugfit.internal.devices import META, Settings, calibrated_cards, hardware
from snugfit.internal.effects import is_foreign
from snugfit.internal.graphs import without_out
from snugfit.internal.operators import infer, instances, meta_arguments, operators, output_device, substitute
from snugfit.internal.plugins import manager
from snugfit.internal.sizes import followed, in_numbers
from snugfit.plugin import Cost, OpCall, TensorMetadata
from snugfit_meta_prop import _torch_private as private
from snugfit_meta_prop._calls.seconds import flops_of, seconds_of
from snugfit_meta_prop._ops.unlisted import usual_temporaries
from snugfit_meta_prop._tables.costs import UNEVEN, Guess, Perhaps, own_temporaries, transposing_tile
from snugfit_meta_prop._tables.operators import is_pointwise

# A Python number becomes a tensor, then one of the right dtype, in the CPU allocator.
_CPU_SCALAR_BYTES = 256
_COPIES_NOTHING = set(operators("addmm_.default baddbmm_.default"))
_STARTS_WITH_A_COPY = set(operators("_to_copy copy.default clone contiguous masked_fill log_sigmoid"))


def pricer() -> Callable[[OpCall], Cost]:
    """Prices under torch's present settings."""
    return partial(_price, Settings.now(), calibrated_cards())


def declared_cost(call: OpCall) -> Cost | None:
    """What a plugin says that its custom operator takes."""
    if call.op.namespace in ("aten", "prims"):
        return None
    cost = manager().hook.snugfit_cost(call=call, rates=hardware(output_device(call)).rates)
    if cost is None or (isinstance(cost, Cost) and min(cost.flops, cost.temporary_bytes, cost.seconds) >= 0):
        return cost
    raise SnugfitError(
        f"A plugin's snugfit_cost answered {cost!r} for {call.op}. "
        "It must return None, or a snugfit.plugin.Cost with no negative field."
    )


def _price(settings: Settings, calibrated: int, call: OpCall) -> Cost:
    """A third party's answer may depend on more than the settings, so it is not kept."""
    call = in_numbers(call) if followed() else call
    return (_declared(call) if is_foreign(call.op) else None) or _from_tables(settings, calibrated, call)


def _declared(call: OpCall) -> Cost | None:
    if (cost := declared_cost(call)) is None:
        return None
    device, outputs = output_device(call), list(instances(infer(call).output, TensorMetadata))
    here, size = hardware(device), cost.temporary_bytes
    temporary = here.rounded(size) + _CPU_SCALAR_BYTES * (device.type == "cpu")
    doubtful = cost.doubtful_bytes + temporary - here.in_blocks(size)
    seconds = cost.seconds or max(
        seconds_of(call, outputs, device, cost.flops, size), cost.flops / here.rates.fp32_flops
    )
    is_uneven = cost.is_uneven or (is_foreign(call.op) and not cost.is_monotonic)
    return replace(
        cost, temporary_bytes=temporary, seconds=seconds, doubtful_bytes=doubtful, is_uneven=is_uneven
    )


@lru_cache(maxsize=1 << 14)
def _from_tables(settings: Settings, calibrated: int, call: OpCall) -> Cost:
    if not is_foreign(call.op) and (cost := _declared(call)) is not None:
        return cost
    found, device = infer(call), output_device(call)
    outputs = list(instances(found.output, TensorMetadata))
    if outputs and None not in found.aliases and not call.op._schema.is_mutable:
        return Cost(seconds=hardware(device).rates.view_seconds)
    if (pure := without_out(call)) is not None:  # A kernel may work in a dense tensor, and copy that.
        cost, size = _from_tables(settings, calibrated, pure), hardware(device).rounded(outputs[0].nbytes)
        more = 0 if is_pointwise(pure.op) and not private.is_composite(pure.op) else size
        return replace(
            cost, temporary_bytes=cost.temporary_bytes + more, doubtful_bytes=cost.doubtful_bytes + more
        )
    sizes = own_temporaries(call, outputs)
    if sizes is None and private.is_composite(call.op):
        return _Decomposition(partial(_price, settings, calibrated), device).price(call)
    if sizes is None:
        sizes = usual_temporaries(call, outputs)
    flops, moved = flops_of(call, outputs), sum(sizes)
    sizes = [*sizes, *_incidentals(settings, call, outputs)]
    temporary = sum(hardware(device).rounded(size) for size in sizes) + _CPU_SCALAR_BYTES * (
        device.type == "cpu"
    )
    certain = [size for size in sizes if not isinstance(size, Perhaps)]
    doubtful = temporary - sum(hardware(device).in_blocks(size) for size in certain)
    is_guess = any(isinstance(size, Guess) for size in sizes)
    seconds = seconds_of(call, outputs, device, flops, moved)
    return Cost(flops, temporary, seconds, doubtful, is_guess, call.op in UNEVEN)


def _incidentals(settings: Settings, call: OpCall, outputs: Sequence[TensorMetadata]) -> list[int]:
    """Of any kernel that copies a tensor, or in deterministic mode fills new memory with a scalar."""
    is_ours = call.op.namespace != "aten"
    if (
        is_ours
        or call.op in _COPIES_NOTHING
        or (is_pointwise(call.op) and call.op not in _STARTS_WITH_A_COPY)
    ):
        return []
    fills = settings.deterministic and output_device(call).type == "cuda"
    return [*transposing_tile([*call.inputs, *outputs]), *[Perhaps(512)] * fills]


class _Decomposition:
    """Runs a composite operator on the meta device, and follows the storages that it makes and frees."""

    def __init__(self, price: Callable[[OpCall], Cost], device: torch.device) -> None:
        self._price, self._device = price, device
        self._live: dict[int, int] = {}
        self._peak, self._flops, self._seconds = 0, 0, 0.0
        self._least_peak, self._is_guess, self._is_uneven = 0, False, False

    def price(self, call: OpCall) -> Cost:
        with plain_dispatch():
            result = private.run_decomposed(call.op, *meta_arguments(call), self._step)
            returned = {storage_id(tensor) for tensor in instances(result, torch.Tensor)}
        kept = sum(self._live.get(storage, 0) for storage in returned)
        temporary = max(self._peak - kept, 0)
        least = self._least_peak - self._least(self._live.get(storage, 0) for storage in returned)
        doubtful = temporary if self._is_guess else max(temporary - max(least, 0), 0)
        return Cost(self._flops, temporary, self._seconds, doubtful, self._is_guess, self._is_uneven)

    def _least(self, sizes: Iterable[int]) -> int:
        return sum(hardware(self._device).without_remainder(size) for size in sizes)

    def _step(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def described(value: torch.Tensor | torch.device) -> Any:
            if isinstance(value, torch.device):
                return self._device if value == META else value
            return TensorMetadata.of(value)._replace(device=described(value.device))

        result = op(*args, **kwargs)
        if next(instances(result, torch.Tensor), None) is None:
            return result
        given = {storage_id(tensor) for tensor in instances((args, kwargs), torch.Tensor)}
        for tensor in instances(result, torch.Tensor):
            storage, key = tensor.untyped_storage(), storage_id(tensor)
            if key not in given:
                self._live[key] = hardware(self._device).rounded(storage.nbytes())
                weakref.finalize(storage, self._live.pop, key, None)
        kinds = (torch.Tensor, torch.device)
        cost = self._price(OpCall(op, *substitute((tuple(args), kwargs), kinds, described)))
        self._peak = max(self._peak, sum(self._live.values()) + cost.temporary_bytes)
        least = self._least(self._live.values()) + cost.temporary_bytes - cost.doubtful_bytes
        self._least_peak, self._is_guess = max(self._least_peak, least), self._is_guess or cost.is_guess
        self._is_uneven |= cost.is_uneven
        self._flops += cost.flops
        self._seconds += cost.seconds
        return result
