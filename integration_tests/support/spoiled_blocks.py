"""Ways to see how a plan treats offloaded weights."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from snugfit_elixir_chunk._layout import Place, Places
from snugfit_elixir_chunk._runtime.handles import Residence
from snugfit_elixir_chunk._runtime.tensors import OffloadedTensor

ON_HOST = Places(Place.HOST, Place.HOST, Place.HOST)


def send_to_host(engine, blocks, away=ON_HOST):
    """Every chunk that fits a block, whatever the plan chose."""
    packing = engine.layout.packing
    pairs = zip(packing.chunks, engine.layout.places, strict=True)
    places = tuple(away if chunk.nbytes <= packing.block_bytes else old for chunk, old in pairs)
    engine.rearrange(replace(engine.layout, places=places, blocks=blocks))


@contextmanager
def spoiled_blocks():
    """A block turns to NaN as soon as nothing holds it, so a reference that outlives its hold shows."""

    def let_go(self, original=Residence.let_go):
        engines = list(self._engines)
        original(self)
        for cache in (each.cache for each in engines if not each.cache.holds):
            for chunk, block in list(cache._replicas.items()):
                cache.wait_for(chunk)
                cache.discard(chunk)
                block.payload.fill_(255)

    with patch.object(Residence, "let_go", let_go):
        yield


@contextmanager
def dispatches():
    """Counts the operators that are given an offloaded tensor."""
    counts, original = Counter(), OffloadedTensor.__torch_dispatch__

    def counted(cls, op, *args, **kwargs):
        counts[op] += 1
        return original(op, *args, **kwargs)

    with patch.object(OffloadedTensor, "__torch_dispatch__", classmethod(counted)):
        yield counts
