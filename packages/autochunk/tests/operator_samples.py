"""Torch's own samples of its operators, each inside a small planned call, compared with eager."""

import random
import sys
import warnings
from functools import cache
from itertools import product

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import snugfit
from snugfit._run import net

AMPLE = 1 << 40
# Their results are whatever the memory held.
_UNINITIALISED = ("empty", "new_empty")
# Out of place. In place, eager happens to give some operands a gradient and others none.
_HAVE_NO_DERIVATIVE = ("logical_", "nn.functional.silu.complex")


@cache
def operators():
    """By name. Importing the database takes seconds, and sets torch's flags for its own tests."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {each.full_name: each for each in op_db if not each.name.startswith(_UNINITIALISED)}


def samples(info, dtype, count):
    """The largest, which a plan can loop over, and others at random."""
    if dtype not in info.supported_dtypes("cpu"):
        return []
    found = [Sample(info, each) for each in info.sample_inputs("cpu", dtype)]
    found = [each for each in found if all(tensor.layout is torch.strided for tensor in each.tensors)]
    found = [each for each in found if all(tensor.isfinite().all() for tensor in each.tensors)]
    found.sort(key=lambda each: -sum(tensor.numel() for tensor in each.tensors))
    return found[:1] + random.Random(0).sample(found[1:], min(count - 1, len(found[1:])))


class Sample:
    def __init__(self, info, sample):
        self.info, self._summary = info, sample.summary()
        self._leaves, self._structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [each for each in self._leaves if isinstance(each, torch.Tensor)]

    def __str__(self):
        return f"{self.info.full_name} {self._summary}"

    def program(self, in_place):
        """The operator reads tensors that the call made, which a plan may overwrite or make again."""
        op = self.info.inplace_variant if in_place else self.info.op

        def call(*tensors):
            made = (each * 1 if _is_inexact(each) else each.clone() for each in tensors)
            leaves = [next(made) if isinstance(each, torch.Tensor) else each for each in self._leaves]
            first, args, kwargs = tree_unflatten(leaves, self._structure)
            results = [each for each in tree_leaves(op(first, *args, **kwargs)) if torch.is_tensor(each)]
            return [each * 2 if _is_inexact(each) else each for each in results]

        return call

    def run(self, function, trains):
        """The results, and the gradients."""
        tensors = [each.detach().requires_grad_(trains and _is_inexact(each)) for each in self.tensors]
        torch.manual_seed(0)
        with torch.set_grad_enabled(trains):
            results = function(*tensors)
        if roots := [each for each in results if each.requires_grad]:
            torch.autograd.backward([each.to_dense() for each in roots], list(map(_cotangent, roots)))
        return [each.detach() for each in results], [each.grad for each in tensors]

    def check(self, budget, trains, in_place=False):
        """Returns whether eager runs the sample, so that there was something to compare."""
        function = self.program(in_place)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                expected = self.run(function, trains)
            except (RuntimeError, TypeError, ValueError, AssertionError):
                return False
            try:
                found = self.run(snugfit.fit(function, budget, fuse=True), trains)
                torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-4, atol=1e-5)
            except Exception as error:
                error.add_note(f"{self}\nbudget {budget}, trains {trains}, in place {in_place}")
                raise
        return True


def _cotangent(result):
    """Some decompositions leave a complex result's phase open, so a loss may depend only on its size."""
    values = result.detach().to_dense().nan_to_num(1, 1, 1)
    return values / (1 + values.abs()) + 0.3 * values.is_floating_point()


def _is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def main(shard, shards):
    compared, failures = 0, []
    for info in list(operators().values())[shard::shards]:
        chosen = [*samples(info, torch.float64, 3), *samples(info, torch.complex128, 1)]
        for sample, trains, in_place in product(chosen, (False, True), {False, bool(info.inplace_variant)}):
            if trains and in_place and info.full_name.startswith(_HAVE_NO_DERIVATIVE):
                continue
            try:
                compared += sample.check(AMPLE, trains, in_place)
            except Exception as error:
                failures.append(f"{' '.join(error.__notes__)}: {error!r}"[:700])
    print(*failures, f"{compared} were compared", sep="\n")
    return bool(failures) or compared < 2000 / shards


if __name__ == "__main__":
    net.CAUGHT = ()
    sys.exit(main(*map(int, sys.argv[1:])))
