"""The operators that may stand between a column and a row shard. Whatever is not listed keeps a pair dense.

Each treats every element alone and has no weights. Even a PReLU with one weight is absent: each rank would
hold only a part of its gradient.
"""

import operator
from collections.abc import Callable

import torch
from torch import fx, nn
from torch.nn import functional

_MODULES = {
    *(nn.CELU, nn.ELU, nn.GELU, nn.Hardshrink, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh, nn.Identity),
    *(nn.LeakyReLU, nn.LogSigmoid, nn.Mish, nn.ReLU, nn.ReLU6, nn.SELU, nn.SiLU, nn.Sigmoid, nn.Softplus),
    *(nn.Softshrink, nn.Softsign, nn.Tanh, nn.Tanhshrink, nn.Threshold),
    nn.Dropout,  # Its mask is the matcher's concern.
}
_ACTIVATIONS = (
    *("celu", "elu", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu"),
    *("logsigmoid", "mish", "relu", "relu6", "selu", "silu", "softplus", "softshrink", "softsign"),
    *("tanhshrink", "threshold"),
)
_MATHS = (
    *("abs", "add", "clamp", "cos", "div", "erf", "exp", "log", "log1p", "mul", "neg", "pow", "relu"),
    *("rsqrt", "sigmoid", "sin", "sqrt", "square", "sub", "tanh"),
)
_FUNCTIONS = {
    *(getattr(functional, name) for name in _ACTIVATIONS),
    *(getattr(torch, name) for name in _MATHS),
    *(operator.add, operator.mul, operator.neg, operator.pow, operator.sub, operator.truediv),
}
_METHODS = {
    *_MATHS,
    *(f"{name}_" for name in _MATHS),
    *("bfloat16", "clone", "contiguous", "double", "float", "half"),
}
_ONLY_IF: dict[object, Callable[[fx.Node], bool]] = {
    # The model's own forward shares no object with this call, so it could not be given a shard's mask.
    functional.dropout: lambda node: bool(node.kwargs.get("p") == 0)
}


def is_element_wise(node: fx.Node, module: nn.Module | None) -> bool:
    """`module` is the one that `node` calls, if it calls one."""
    if node.op == "call_function":
        return _ONLY_IF[node.target](node) if node.target in _ONLY_IF else node.target in _FUNCTIONS
    return node.target in _METHODS if node.op == "call_method" else type(module) in _MODULES
