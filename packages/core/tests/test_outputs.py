import copy
import pickle
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import snugfit

pytestmark = pytest.mark.usefixtures("inference")
Pair = namedtuple("Pair", "logits loss")


@dataclass(frozen=True)
class Record:
    logits: torch.Tensor
    loss: torch.Tensor


@dataclass(slots=True)
class Slotted:
    logits: torch.Tensor
    loss: torch.Tensor


def returning(kind, wide):
    def model(x):
        logits = wide.up(x)
        return kind(logits=logits, loss=logits.logsumexp(-1).mean())

    return model


def field(result, name):
    return result[name] if isinstance(result, dict) else getattr(result, name)


@pytest.mark.parametrize("budget", [1 << 19, 1 << 30], ids=["binds", "fits"])
@pytest.mark.parametrize("kind", [dict, Pair, Record, Slotted])
def test_only_the_named_fields_are_computed(wide, kind, budget):
    model, x = returning(kind, wide), torch.randn(1009, 8)
    with snugfit.watch(budget):
        result = snugfit.fit(model, budget, outputs=("loss",))(x)
    assert isinstance(result, kind)
    assert "loss=" in repr(result)
    for each in (result, copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert_close(field(each, "loss"), field(model(x), "loss"))
        with pytest.raises(snugfit.SnugfitError, match="'logits' was not computed"):
            field(each, "logits")


def test_a_dropped_field_cannot_be_reached_another_way(wide):
    x = torch.randn(9, 8)
    pair, mapping = (snugfit.fit(returning(kind, wide), outputs="loss")(x) for kind in (Pair, dict))
    assert pair[1] is pair.loss
    for read in (lambda: pair[0], lambda: pair[:1], lambda: [*pair], lambda: mapping.get("logits")):
        with pytest.raises(snugfit.SnugfitError, match="not computed"):
            read()


def test_an_unknown_field_lists_the_real_ones(wide):
    with pytest.raises(snugfit.SnugfitError, match=r"'los'.*\['logits', 'loss'\]"):
        snugfit.fit(returning(dict, wide), outputs=("los",))(torch.randn(9, 8))
    with pytest.raises(snugfit.SnugfitError, match="model's Tensor has no named fields"):
        snugfit.fit(wide, outputs=("loss",))(torch.randn(9, 8))
