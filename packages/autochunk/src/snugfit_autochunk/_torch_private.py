"""Every use of Inductor's private interfaces in this package."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode

from snugfit.internal.layouts import span_bytes
from snugfit.plugin import TensorMetadata

# Benchmarking would allocate, outside any plan, while compiling and on the first call.
_NO_BENCHMARKS = {"deterministic": True, "shape_padding": False, "triton.autotune_pointwise": False}


def inductor(
    module: fx.GraphModule, inputs: Sequence[TensorMetadata], aligned: Sequence[bool]
) -> tuple[Callable[..., Any], list[str]]:
    """The compiled function and the source of its wrappers. Nothing is run, and no activation is made."""
    sources: list[str] = []
    with FakeTensorMode(allow_non_fake_inputs=True):
        examples = [
            torch.empty(span_bytes(each) // each.dtype.itemsize + 1, dtype=each.dtype, device=each.device)
            .as_strided(each.shape, each.stride, int(not is_aligned))
            .detach()
            for each, is_aligned in zip(inputs, aligned, strict=True)
        ]
    saving = mock.patch.object(GraphLowering, "save_output_code", sources.append)
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast(), saving:
        function = torch._inductor.compile(module, examples, _NO_BENCHMARKS)  # type: ignore[arg-type]
    return function, sources
