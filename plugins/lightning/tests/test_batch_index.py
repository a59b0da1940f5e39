"""A step gets an earlier `batch_idx` only where it cannot tell the difference."""

import functools
from types import SimpleNamespace

import pytest
import torch

from snugfit_lightning._batch_index import BatchIndex


def counting(step):
    @functools.wraps(step)
    def wrapper(self, batch, index):
        return index, step(self, batch, index)

    return wrapper


class Base:
    def inherited(self, batch, index):
        return index > 4


class Steps(Base):
    every = 3

    def unused(self, batch, index):
        return batch

    def passed_on(self, batch, index):
        return self.unused(batch, index), self.unused(batch, index=index)

    def compared(self, batch, index):
        return [index == 0, (index + 1) % self.every == 0]

    def inherited(self, batch, index):
        return super().inherited(batch, index)

    @torch.no_grad()
    def without_gradients(self, batch, *rest):
        return batch

    def returned(self, batch, index):
        return self.unused(index, 0)

    def closed_over(self, batch, index):
        return [index * each for each in range(2)]

    def by_name(self, batch, index):
        return locals()["index"]

    def among_the_rest(self, *args):
        return args[1]

    def reassigned(self, batch, index):
        index += 1
        return index % 4 == 0

    def changing_the_question(self, batch, index):
        self.every += 1
        return index % self.every == 0

    decorated = counting(unused)


FEW = {"unused": 1, "passed_on": 1, "compared": 3, "inherited": 2, "without_gradients": 1}
ALL = [
    "returned",
    "closed_over",
    "by_name",
    "among_the_rest",
    "reassigned",
    "changing_the_question",
    "decorated",
]


@pytest.mark.parametrize(("name", "count"), [*FEW.items(), *((each, 20) for each in ALL)])
def test_the_step_gives_the_same_result(name, count):
    module, plain, given = Steps(), Steps(), set()
    index = BatchIndex(module, SimpleNamespace(predict_step=print), getattr(module, name))
    for real in range(20):
        given.add(stand_in := index.stand_in(real))
        assert getattr(module, name)("batch", stand_in) == getattr(plain, name)("batch", real)
    assert len(given) == count
