"""Compares records with snugfit's predictions. It runs no kernel, so CUDA's records need no card."""

import enum
import warnings
from dataclasses import dataclass
from unittest import mock

import torch
from torch import fx

from operator_sweep.cases import loss_of, operator_named
from operator_sweep.measuring import Record
from snugfit._call.call import example_call
from snugfit._graph.emitter import Emitter
from snugfit._graph.infer import infer
from snugfit._hardware.devices import _Cuda, concrete_device
from snugfit._operators.values import OpCall, TensorMetadata, instances, substitute
from snugfit._plan.traces import Trace
from snugfit_meta_prop._analysis.propagate import analyse

MOST_RATIO = 1.25
# For scalars, and CUDA's blocks of 512 bytes. A float32 sample's largest tensor is 80 KB at least.
SLACK_BYTES = {"cpu": 4 << 10, "cuda": 16 << 10}


class Verdict(enum.IntEnum):
    EXACT = enum.auto()
    """The prediction is at least the peak, and at most `MOST_RATIO` times it."""
    BOUNDED = enum.auto()
    """It is higher, but says so: the least peak is within the ratio, so what fits is not refused."""
    UNVERIFIED = enum.auto()
    TOO_HIGH = enum.auto()
    TOO_LOW = enum.auto()


@dataclass(frozen=True)
class Comparison:
    record: Record
    peak_bytes: int
    least_bytes: int
    is_verified: bool

    @property
    def verdict(self):
        measured = self.record.peak_bytes
        most = MOST_RATIO * measured + SLACK_BYTES[self.record.device]
        if not self.is_verified:
            return Verdict.UNVERIFIED
        if self.least_bytes > most:
            return Verdict.TOO_HIGH
        if self.peak_bytes < measured:
            return Verdict.TOO_LOW
        return Verdict.EXACT if self.peak_bytes <= most else Verdict.BOUNDED

    def __str__(self):
        record = self.record
        args, kwargs = substitute((record.args, record.kwargs), TensorMetadata, _described)
        call = f"{record.operator}{args} {kwargs or ''}".replace("'", "")
        return (
            f"{self.verdict.name} {call} {f'step ({record.loss}) ' * bool(record.loss)}"
            f"{'deterministic ' * record.deterministic}measured "
            f"{record.peak_bytes} {list(record.at_peak)}, predicted {self.least_bytes} to {self.peak_bytes}"
        )


def _described(tensor):
    strides = "" if torch.empty(tensor.shape, device="meta").stride() == tensor.stride else tensor.stride
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{strides}".replace(" ", "")


def compare(record):
    torch.set_num_threads(record.threads)
    torch._C._set_deterministic_algorithms(record.deterministic)
    # The records are taken with an allocator that leaves no remainder in a block.
    with mock.patch.object(_Cuda, "_LARGE", 0), warnings.catch_warnings(action="ignore"):
        op = operator_named(record.operator)
        return Comparison(record, *(_step if record.loss else _forward)(op, record))


def _forward(op, record):
    try:
        infer(OpCall(op, record.args, record.kwargs))
    except Exception:  # The tracer makes a gap of it.
        return 0, 0, False
    emit = Emitter(fx.Graph())

    def placeholder(value):
        node = emit.graph.placeholder("operand")
        node.meta["tensor_meta"] = value
        return node

    args, kwargs = substitute((record.args, record.kwargs), TensorMetadata, placeholder)
    emit.graph.output(tuple(instances(emit(op, *args, **kwargs), fx.Node)))
    facts = analyse(emit.graph, concrete_device(torch.device(record.device)))
    return facts.peak_bytes, facts.least_peak_bytes, not facts.unknown


def trace_of(op, record):
    operands = substitute((record.args, record.kwargs), torch.device, lambda _: torch.device("cpu"))
    tensors = [
        torch.empty_strided(each.shape, each.stride, dtype=each.dtype, device="meta", requires_grad=wanted)
        for each, wanted in zip(instances(operands, TensorMetadata), record.wanted, strict=True)
    ]

    def model(*tensors):
        supply = iter(tensors)
        return loss_of(op, *substitute(operands, TensorMetadata, lambda _: next(supply)), weighted)

    weighted = record.loss == "weighted"
    return Trace(example_call(model, tensors, None), torch.device(record.device))


def _step(op, record):
    trace = trace_of(op, record)
    return trace.peak_bytes, trace.facts.least_peak_bytes, not trace.unverified
