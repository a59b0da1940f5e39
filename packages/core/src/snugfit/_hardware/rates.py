"""How fast devices compute, and how fast bytes move between them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from snugfit._hardware.cards import CARDS, Card
from snugfit._operators.values import TensorMetadata, span_bytes


@dataclass(frozen=True)
class Rates:
    """What a device sustains. They come from its specification, until a card has been calibrated."""

    launch_seconds: float
    """The least time that an operator takes, Python included."""
    start_seconds: float
    """What a kernel takes beyond its work, to fill and drain the device."""
    view_seconds: float
    bytes_per_second: float
    fp32_flops: float
    half_flops: float
    tiles: int
    """How many tiles of a matrix product run at once."""
    tile: int
    fp32_attention_share: float = 0.6
    """The rate of torch's attention in float32, against `fp32_flops`."""
    python_seconds: float = 0.0
    """What Python takes for an operator in the middle of a model, if the device works on meanwhile."""

    def moving_seconds(self, tensors: Iterable[TensorMetadata], temporary_bytes: int = 0) -> float:
        """To read or write each tensor once, and to write and read the temporaries."""
        touched = sum(min(tensor.nbytes, span_bytes(tensor)) for tensor in tensors)
        return (touched + 2 * temporary_bytes) / self.bytes_per_second

    def kernel_seconds(self, work_seconds: float) -> float:
        """Of a call whose kernel keeps the device busy for so long."""
        return max(self.launch_seconds, self.start_seconds + work_seconds)

    def busy_share(self, batch: int, rows: int, columns: int) -> float:
        """The share of the device that a product keeps busy: small matrices leave tiles and cores idle."""
        tile = [
            min(self.tile, max(self.tile // 4, 1 << (max(size, 1) - 1).bit_length()))
            for size in (rows, columns)
        ]
        count = batch * math.ceil(rows / tile[0]) * math.ceil(columns / tile[1])
        slots = math.ceil(count / self.tiles) * self.tiles
        return max(batch * rows * columns / max(slots * tile[0] * tile[1], 1), 1e-3)


@dataclass(frozen=True)
class TransferRates:
    """Measured, as hosts differ by a factor of two. In bytes a second.

    Those of an update count each byte of state, values and gradients once.
    """

    up: float
    down: float
    both_ways: float
    """Each way."""
    device_update: float
    cpu_update: float
    latency_seconds: float
    """Of one transfer, with its bookkeeping."""
    gather: float = float("inf")


# Between devices: seconds a hop, and bytes a second in one direction. Round nominal figures.
LINKS = {
    "nvlink": (3e-6, 200e9),
    "pcie": (8e-6, 20e9),
    "infiniband": (10e-6, 25e9),
    "ethernet": (50e-6, 1.25e9),
}
# An H100 SXM. Other cards are scaled from it by their properties. `benchmarks/operators.py` measures these.
_H100 = Rates(8e-6, 2.5e-6, 0.5e-6, 2.8e12, 51e12, 760e12, tiles=132, tile=128, python_seconds=35e-6)
# Throughput for each multiprocessor against an H100's, by compute capability.
_TENSOR_CORES = {(6, 0): 0.06, (8, 0): 0.4, (9, 0): 1.0, (10, 0): 2.0, (10, 3): 2.0}
_FLOAT32_LANES = {(6, 0): 0.5, (7, 0): 0.5, (7, 5): 0.5, (8, 0): 0.5}


@cache
def cuda_rates(card: Card) -> Rates:
    size = card.multiprocessors / _H100.tiles
    memory = card.bus_bytes_per_second / CARDS["H100"].bus_bytes_per_second or size
    return replace(
        _H100,
        bytes_per_second=_H100.bytes_per_second * memory,
        fp32_flops=_H100.fp32_flops * size * _FLOAT32_LANES.get(card.capability, 1.0),
        half_flops=_H100.half_flops * size * _TENSOR_CORES.get(card.capability, 0.25),
        tiles=card.multiprocessors,
    )


@cache
def cpu_rates(threads: int) -> Rates:
    return Rates(
        3e-6, 2e-6, 2e-6, 12e9 * threads**0.7, 90e9 * threads, 90e9 * threads, tiles=threads, tile=16
    )
