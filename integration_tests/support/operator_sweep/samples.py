"""Turns OpInfo's samples into cases. They have a few dozen elements, so each is scaled up."""

import math
import pickle
import random
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from operator_sweep.cases import LAYOUTS, Case, Operand, is_linear_algebra, operator_named
from operator_sweep.patterns import patterns
from snugfit._operators.values import freeze, instances, named_arguments, substitute
from snugfit_meta_prop._tables.operators import is_pointwise

_MOST_SAMPLES = 80
_DTYPES = {torch.float32, torch.float64, torch.complex64, torch.int64, torch.int32, torch.uint8, torch.bool}
_SIZES = {"size", "shape", "normalized_shape", "output_size", "input_size", "split_sizes", "sizes"}
_SIZES |= {"n", "m", "s", "steps", "window_length", "row", "col", "end", "N", "C"}
# They take minutes on a repeated sample. Only the first has a price, which is that of `polygamma`.
_UNSCALABLE = {"polygamma_", "multilabel_margin_loss", "multilabel_margin_loss_forward", "unbind_copy"}
# It names its input's dtype, which the variants change. The steps through softmax measure it.
_UNSCALABLE.add("_softmax_backward_data")


class _Calls(TorchDispatchMode):
    """In inference mode it sees composite operators whole, as snugfit's tracer does."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = list(instances((args, kwargs), torch.Tensor))
        if (
            all(t.layout is torch.strided and t.dtype in _DTYPES for t in tensors)
            and func.namespace == "aten"
        ):
            operands = substitute((args, kwargs or {}), torch.Tensor, _operand)
            self.seen.append(Case(str(func), *operands))
        return func(*args, **kwargs or {})


def _operand(tensor):
    return Operand(tensor.resolve_conj().clone(), tuple(tensor.shape))


def cases(seed=0, entries=None):
    """By operator. With `entries`, from only so many of OpInfo's entries and of the patterns."""
    # The import takes seconds, and freezes `torch.backends`' flags for the rest of the process.
    from torch.testing._internal.common_methods_invocations import op_db

    rng, found, written = random.Random(seed), defaultdict(dict), list(patterns())
    torch.manual_seed(seed)
    for info in op_db if entries is None else rng.sample(op_db, entries):
        for case in _calls_of(info):
            found[case.operator].setdefault(_signature(case), case)
    chosen = defaultdict(list)
    for name, small in sorted(found.items()):
        own = random.Random(f"{seed} {name}")
        op, pool = operator_named(name), own.sample(list(small.values()), len(small))
        count = 2 if is_pointwise(op) or op.is_view else 6
        firsts = {_rank(case): case for case in pool}
        pool.sort(key=lambda case, firsts=firsts: case is not firsts[_rank(case)])
        for case in islice(filter(None, (_scaled(each, own) for each in pool[:30])), count):
            chosen[name] += _variants(case, own)
    for case in written if entries is None else rng.sample(written, min(entries, len(written))):
        chosen[case.operator] += _variants(case, rng, every_layout=True)
    return dict(chosen)


def _rank(case):
    return len(case.operands[0].shape) if case.operands else 0


def _calls_of(info):
    supported = info.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float32, torch.int64, torch.complex64) if d in supported), None)
    calls, samples = _Calls(), []
    with warnings.catch_warnings(action="ignore"):
        with suppress(Exception):  # Some need a GPU, or a library that is not installed.
            samples += islice(info.sample_inputs("cpu", dtype), _MOST_SAMPLES)
        for sample in samples:
            for function in filter(None, (info.op, info.inplace_variant)):
                before = len(calls.seen)
                try:
                    with torch.inference_mode(), calls:
                        function(sample.input, *sample.args, **sample.kwargs)
                except Exception:
                    del calls.seen[before:]
    return list(filter(_can_repeat, calls.seen))


def _can_repeat(case):
    """Offsets must rise, which no kernel checks."""
    if case.operator.split(".")[1] in _UNSCALABLE:
        return False
    takes_offsets = any(each.name == "offsets" for each in operator_named(case.operator)._schema.arguments)
    return not takes_offsets and all(0 < each.seed.numel() <= 10_000 for each in case.operands)


def _signature(case):
    """Calls that differ only in their sizes or in a float are alike."""
    ranks = substitute(
        (case.args, case.kwargs), Operand, lambda each: ([min(n, 2) for n in each.shape], each.seed.dtype)
    )
    return freeze(substitute(ranks, float, lambda _: 0.5))


def _scaled(case, rng):
    """The first way of scaling that the operator accepts; None if there is none."""
    elements = 20_000 if is_linear_algebra(case.operator) else rng.choice((60_000, 250_000))
    lengths = [size for size in case.operands[0].shape if size > 1] if case.operands else []
    ways = [lambda at, dim, size: size > 1]
    if "conv" in case.operator:
        ways = [lambda at, dim, size: at == 0 or dim < 2, lambda at, dim, size: at == 0 and dim != 1]
    ways += [lambda at, dim, size, length=length: size == length for length in lengths]
    ways += [lambda at, dim, size: at == 0 and size > 1, lambda at, dim, size: at == dim == 0]
    for grows in ways:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            # The meta device goes first, as some kernels do not check their operands' shapes.
            few, more = _elements(_times(case, grows, 2)), _elements(_times(case, grows, 4))
            args, kwargs = _times(case, grows, 2).arguments("cpu")
            operator_named(case.operator)(*args, **kwargs)
            if more > few:
                factor = max(int(2 * (elements / few) ** (1 / math.log2(more / few))), 1)
                while factor > 1 and _elements(_times(case, grows, factor)) > 2 * elements:
                    factor //= 2
                return _times(case, grows, factor)
    return None


def _times(case, grows, factor):
    op, places = operator_named(case.operator), {id(each): at for at, each in enumerate(case.operands)}

    def grown(at, shape):
        return [
            size * factor if size > 0 and grows(at, dim, size) else size for dim, size in enumerate(shape)
        ]

    def scale(name, value):
        if name == "n" and case.operands and "fft" not in case.operator:  # It is an order or a power.
            return value
        if name in _SIZES and type(value) is int:
            return grown(0, [value])[0]
        if name in _SIZES and isinstance(value, list):
            return grown(0, value)
        return substitute(value, Operand, lambda t: Operand(t.seed, tuple(grown(places[id(t)], t.shape))))

    named = {name: scale(name, value) for name, value in named_arguments(op, case.args, case.kwargs).items()}
    if "HxW" in named:
        named["HxW"] = torch.Size(named["input"].shape[2:]).numel()
    given = [each.name for each in op._schema.arguments][: len(case.args)]
    return Case(case.operator, tuple(named[n] for n in given), {n: named[n] for n in case.kwargs})


def _elements(case):
    """Of the largest operand or result. It raises where the size of the result depends on values."""
    args, kwargs = substitute((case.args, case.kwargs), Operand, Operand.on_meta)
    args, kwargs = substitute((args, kwargs), torch.device, lambda _: torch.device("meta"))
    result = operator_named(case.operator)(*args, **kwargs)
    sizes = [each.numel() for each in instances((args, kwargs, result), torch.Tensor)]
    with suppress(RuntimeError):  # A distance is a small result of a large difference.
        sizes.append(torch.broadcast_shapes(*(each.shape for each in case.operands)).numel())
    return max(sizes)


def _variants(case, rng, every_layout=False):
    """Contiguous float32 always, and a draw from the other dtypes and layouts."""
    if not case.operands:
        return [case]
    rank = max(len(each.shape) for each in case.operands)
    others = [each for each in LAYOUTS[1:] if rank > (2 if "last" in each else 1 if "trans" in each else 0)]
    others = others or ["contiguous"]
    layouts = others if every_layout else rng.sample(others, min(3, len(others)))
    found = [case.variant("float32", layout) for layout in ("contiguous", *layouts)]
    floats = sum(each.seed.dtype == torch.float32 for each in case.operands)
    for dtype in ("bfloat16", "bfloat16", "int64", "bool", "complex64", "mixed")[: 5 + (floats > 1)] * (
        floats > 0
    ):
        found.append(case.variant(dtype, rng.choice(["contiguous", rng.choice(others)])))
    if floats:
        found.append(case.variant("float32", "contiguous", "weighted"))
        found.append(case.variant("float32", rng.choice(others), rng.choice(["sum", "weighted"])))
        dtype = rng.choice(["bfloat16", "bfloat16", "complex64"])
        found.append(
            case.variant(dtype, rng.choice(["contiguous", *others]), rng.choice(["sum", "weighted"]))
        )
    return list({(each.dtype, each.layout, each.loss): each for each in found}.values())


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(cases(entries=int(sys.argv[2]) or None)))
