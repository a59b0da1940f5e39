"""The GPU that prices are for: one that was named, or else the one that is here, or else an H100."""

import difflib
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch

from snugfit._errors import SnugfitError


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory_bytes: int
    bus_bytes_per_second: float
    """0 if it is not known."""

    @property
    def is_ampere_or_later(self) -> bool:
        """Older cards have no TF32, no flash attention, and no attention or cuDNN kernels for bfloat16."""
        return self.capability >= (8, 0)

    @property
    def has_large_shared_memory(self) -> bool:
        """The A100, H100 and B200 lines have it. On other cards attention's largest tiles do not fit."""
        return self.capability == (8, 0) or self.capability[0] in (9, 10)

    def __str__(self) -> str:
        major, minor = self.capability
        return f"{self.name} (sm_{major}{minor}, {self.multiprocessors} multiprocessors)"


# Capability, multiprocessors, MiB as nvidia-smi shows them, and GB/s. A card's smallest size comes first.
_SPECIFICATIONS = {
    "P100": ((6, 0), 56, 16384, 732),
    "V100-16GB": ((7, 0), 80, 16384, 900),
    "V100-32GB": ((7, 0), 80, 32768, 900),
    "T4": ((7, 5), 40, 15360, 320),
    "RTX2080Ti": ((7, 5), 68, 11264, 616),
    "A30": ((8, 0), 56, 24576, 933),
    "A100-40GB": ((8, 0), 108, 40960, 1555),
    "A100-80GB": ((8, 0), 108, 81920, 2039),
    "A10": ((8, 6), 72, 23028, 600),
    "A10G": ((8, 6), 80, 23028, 600),
    "A40": ((8, 6), 84, 46068, 696),
    "A4000": ((8, 6), 48, 16376, 448),
    "A5000": ((8, 6), 64, 24564, 768),
    "A6000": ((8, 6), 84, 49140, 768),
    "RTX3060": ((8, 6), 28, 12288, 360),
    "RTX3060Ti": ((8, 6), 38, 8192, 448),
    "RTX3070": ((8, 6), 46, 8192, 448),
    "RTX3080": ((8, 6), 68, 10240, 760),
    "RTX3080Ti": ((8, 6), 80, 12288, 912),
    "RTX3090": ((8, 6), 82, 24576, 936),
    "RTX3090Ti": ((8, 6), 84, 24564, 1008),
    "L4": ((8, 9), 58, 23034, 300),
    "L40": ((8, 9), 142, 46068, 864),
    "L40S": ((8, 9), 142, 46068, 864),
    "RTX6000Ada": ((8, 9), 142, 49140, 960),
    "RTX4060": ((8, 9), 24, 8188, 272),
    "RTX4060Ti-8GB": ((8, 9), 34, 8188, 288),
    "RTX4060Ti-16GB": ((8, 9), 34, 16380, 288),
    "RTX4070": ((8, 9), 46, 12282, 504),
    "RTX4070Super": ((8, 9), 56, 12282, 504),
    "RTX4070Ti": ((8, 9), 60, 12282, 504),
    "RTX4070TiSuper": ((8, 9), 66, 16376, 672),
    "RTX4080": ((8, 9), 76, 16376, 717),
    "RTX4080Super": ((8, 9), 80, 16376, 736),
    "RTX4090": ((8, 9), 128, 24564, 1008),
    "H100": ((9, 0), 132, 81559, 3350),
    "H100-PCIe": ((9, 0), 114, 81559, 2000),
    "H100-NVL": ((9, 0), 132, 95830, 3900),
    "H200": ((9, 0), 132, 143771, 4800),
    "B200": ((10, 0), 148, 183359, 7700),
    "RTX5060Ti-8GB": ((12, 0), 36, 8151, 448),
    "RTX5060Ti-16GB": ((12, 0), 36, 16311, 448),
    "RTX5070": ((12, 0), 48, 12227, 672),
    "RTX5070Ti": ((12, 0), 70, 16303, 896),
    "RTX5080": ((12, 0), 84, 16303, 960),
    "RTX5090": ((12, 0), 170, 32607, 1792),
    "RTXPRO6000": ((12, 0), 188, 97887, 1792),
}
CARDS = {
    name: Card(name, capability, multiprocessors, mebibytes << 20, gigabytes * 1e9)
    for name, (capability, multiprocessors, mebibytes, gigabytes) in _SPECIFICATIONS.items()
}
DEFAULT_CARD = CARDS["H100"]
_DECORATION = (
    r"nvidia|geforce|tesla|rtx|gpu|tensor core|generation|blackwell|server|workstation|edition"
    r"|sxm\d?|hbm\de?|[\W_]"
)

_assumed: ContextVar[Card | None] = ContextVar("assumed_card", default=None)
assumed_card = _assumed.get


@contextmanager
def assuming(card: Card | None) -> Iterator[None]:
    """In the block, every CUDA device is priced as `card`. Plans that are made there are not for running."""
    token = _assumed.set(card)
    try:
        yield
    finally:
        _assumed.reset(token)


def is_real(device: torch.device) -> bool:
    """Whether prices are for a card that is here, so that torch and cuDNN can be asked what they will do."""
    is_usable = device.type == "cuda" and assumed_card() is None and torch.cuda.is_initialized()
    return is_usable and (device.index or 0) < torch.cuda.device_count()


def card_of(device: torch.device) -> Card:
    return _card_at(device.index or 0) if is_real(device) else assumed_card() or DEFAULT_CARD


@cache
def _card_at(index: int) -> Card:
    found = torch.cuda.get_device_properties(index)
    bus = getattr(found, "memory_clock_rate", 0) * 2e3 * getattr(found, "memory_bus_width", 0) / 8
    return Card(found.name, (found.major, found.minor), found.multi_processor_count, found.total_memory, bus)


def assumption(device: torch.device) -> str:
    """Says which card the figures for a CUDA device are for."""
    source = "the card here" if is_real(device) else "as named" if assumed_card() else "as no card was named"
    return f"Assumed: the kernels and speed of {card_of(device)}, {source}."


def card_named(name: str) -> Card:
    """As nvidia-smi prints it, or as people write it: "NVIDIA GeForce RTX 4090" and "4090" are the same."""
    if not isinstance(name, str):
        raise TypeError(f'card must be a name, such as "T4", but got {type(name).__name__}.')
    model, gigabytes = _parsed(name)
    sizes = _sizes_of(model) or _sizes_of(model.replace("pcie", ""))
    for card in sizes:
        # Error correction takes up to an eighth of the size on the box.
        if gigabytes is None or 0.87 <= card.memory_bytes / max(gigabytes << 30, 1) <= 1.01:
            return card
    if sizes:
        raise SnugfitError(
            f"The card {name!r} is not known in that size. Name {' or '.join(each.name for each in sizes)}; "
            "on the command line, --device-memory gives it another size."
        )
    models = dict.fromkeys(_parsed(each)[0] for each in CARDS)
    close = [_sizes_of(each)[0].name for each in difflib.get_close_matches(model, models, n=2, cutoff=0.7)]
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise SnugfitError(
        f"Unknown card {name!r}.{hint} For a card that is not listed, name one of its generation: "
        f"{', '.join(CARDS)}."
    )


def _sizes_of(model: str) -> list[Card]:
    return [card for name, card in CARDS.items() if _parsed(name)[0] == model]


def _parsed(name: str) -> tuple[str, int | None]:
    """The model, with no brand or punctuation, and the gigabytes if the name gives them."""
    text = re.sub(_DECORATION, " ", unicodedata.normalize("NFKC", name).lower())
    size = re.search(r"(?<![a-z\d])(\d+) *g(i?b)?\b", text)
    model = text.replace(size[0], "") if size else text
    return model.replace(" ", ""), int(size[1]) if size else None
