"""Times the user's card once, and keeps its rates in the cache folder.

A specification says little about the tensor cores of a card that snugfit has not run on. The probes allocate,
so they run just before a plan whose budget has room for them.
"""

import hashlib
import statistics
import timeit
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from snugfit import _store as store
from snugfit._hardware.cards import Card, card_of, is_real
from snugfit._hardware.rates import Rates, cuda_rates
from snugfit._torch_private import efficient_attention, plain_dispatch, uses_tf32

_PROBE_BYTES = 128 << 20
_RUNS, _SIDE, _HEADS, _LENGTH, _WIDTH = 7, 4096, 32, 2048, 64
# Within this factor the specification stands, so that plans do not differ by the noise of one measurement.
_SAME = 1.25
_STEADY = 1.1
# An operator takes so much longer in a model than in a loop of its own.
_LAUNCHES, _AMID_OTHERS = 50, 3.5
_FIELDS = ("half_flops", "fp32_flops", "fp32_attention_share", "python_seconds")
_known: dict[Card, Rates] = {}


def rates_of(device: torch.device) -> Rates:
    """A plan that is chosen by the clock may round differently on another machine."""
    card = card_of(device)
    is_measured = card in _known and is_real(device) and not torch.are_deterministic_algorithms_enabled()
    return _known[card] if is_measured else cuda_rates(card)


def calibrated_cards() -> int:
    """For the key of any cache of prices."""
    return len(_known)


def calibrate(device: torch.device, budget_bytes: int | None) -> None:
    if not is_real(device) or not store.is_on() or (card := card_of(device)) in _known:
        return
    key = hashlib.sha256(repr(("rates", card, torch.__version__)).encode()).hexdigest()
    if (found := store.read(key)) is None:
        if (budget_bytes or 0) < _PROBE_BYTES or torch.cuda.is_current_stream_capturing():
            return
        # Another process has the card. A later plan tries again.
        with suppress(torch.OutOfMemoryError, _Unsteady):
            store.write(key, found := _measured(device, cuda_rates(card)))
    if found is not None:
        _known[card] = _with(cuda_rates(card), found)


def _with(rates: Rates, found: dict[str, Any]) -> Rates:
    measured = {name: found[name] for name in _FIELDS if name in found}
    return replace(
        rates, **{x: n for x, n in measured.items() if not 1 / _SAME < n / getattr(rates, x) < _SAME}
    )


def _measured(device: torch.device, rates: Rates) -> dict[str, float]:
    generator = torch.Generator(device).manual_seed(0)

    def random(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device, generator=generator)

    def products(dtype: torch.dtype, side: int) -> float:
        matrix = random(dtype, side, side)
        return 2 * side**3 / _seconds(lambda: matrix @ matrix)

    with plain_dispatch(), torch.cuda.device(device), torch.no_grad(), torch.autocast("cuda", enabled=False):
        found = {"half_flops": products(torch.float16, _SIDE)}
        found |= {} if uses_tf32("matmul") else {"fp32_flops": products(torch.float32, _SIDE * 3 // 4)}
        found["python_seconds"] = _python_seconds(random(torch.float32, 1))
        heads = random(torch.float32, 1, _HEADS, _LENGTH, _WIDTH)
        attention = (
            4 * _HEADS * _LENGTH**2 * _WIDTH / _seconds(lambda: efficient_attention(heads, heads, heads))
        )
    return found | {"fp32_attention_share": attention / _with(rates, found).fp32_flops}


def _python_seconds(tensor: torch.Tensor) -> float:
    least = min(timeit.repeat(tensor.neg, number=_LAUNCHES, repeat=_RUNS))
    return _AMID_OTHERS * least / _LAUNCHES


def _seconds(work: Callable[[], object]) -> float:
    """The least of a few runs, each queued behind another so that no launch is timed."""
    runs = list[float]()
    for _ in range(_RUNS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in "12")
        work()
        start.record()
        work()
        end.record()
        end.synchronize()
        runs.append(start.elapsed_time(end) / 1e3)
    if statistics.median(runs) > _STEADY * min(runs):
        raise _Unsteady
    return min(runs)


class _Unsteady(Exception):
    """Such figures would be kept for good."""
