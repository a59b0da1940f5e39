"""The 8-bit `Function`s, with a backward that does not refer to the layer's state.

Each call writes into that state. A plan that watched all of it would start its backward pass over.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch


@cache
def without_state(function: Any) -> type:
    class WithoutState(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            result = function.forward(ctx, *args)
            state = vars(ctx).pop("state", None)  # An empty input leaves none.
            ctx.weight = {name: getattr(state, name, None) for name in ("CB", "SCB", "threshold")}
            return result

        @staticmethod
        def backward(ctx: Any, *cotangents: Any) -> Any:
            ctx.state = SimpleNamespace(**ctx.weight)
            return function.backward(ctx, *cotangents)

    return WithoutState
