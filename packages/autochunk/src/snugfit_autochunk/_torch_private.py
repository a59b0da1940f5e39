"""Every use of Inductor's private interfaces in this package."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from snugfit.internal.layouts import span_bytes
from snugfit.plugin import TensorMetadata

# Benchmarking would allocate, outside any plan, while compiling and on the first call.
_NO_BENCHMARKS = {"deterministic": True, "shape_padding": False, "triton.autotune_pointwise": False}


def inductor(
    module: fx.GraphModule, inputs: Sequence[Any], aligned: Sequence[bool], environment: Any = None
) -> tuple[Callable[..., Any], list[str]]:
    """The compiled function and the source of its wrappers. Nothing is run, and no activation is made.

    `inputs` are `TensorMetadata`, and symbols of the shape `environment`.
    """
    sources: list[str] = []
    # With no environment at all, Inductor keeps nothing for later processes.
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=environment or ShapeEnv()):
        examples = list(map(_example, inputs, aligned))
    saving = mock.patch.object(GraphLowering, "save_output_code", sources.append)
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast(), saving:
        function = torch._inductor.compile(module, examples, _NO_BENCHMARKS)
    return function, sources


def _example(value: Any, is_aligned: bool) -> Any:
    if not isinstance(value, TensorMetadata):
        return value
    memory = torch.empty(
        span_bytes(value) // value.dtype.itemsize + 1, dtype=value.dtype, device=value.device
    )
    return memory.as_strided(value.shape, value.stride, int(not is_aligned)).detach()
