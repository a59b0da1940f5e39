"""A captured call as a stand-alone `GraphModule`, with the model's own signature and weights."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from snugfit import SnugfitError
from snugfit.internal.calls import with_leaves
from snugfit.internal.devices import CPU
from snugfit.internal.graphs import NodeInfo, named
from snugfit.plugin import Call, TensorMetadata
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._capture import RecordedCall
from snugfit_fx_tracing._record.questions import same_answer


def symbolic_trace(model: Callable[..., Any], meta_args: Mapping[str, Any] | None = None) -> fx.GraphModule:
    """`model` as a graph of ATen operators, for inputs like `meta_args`. No activation is allocated.

    `meta_args` maps parameter names to examples: real, meta or fake tensors, plain values, or containers of
    them. The result takes those parameters, shares the model's weights, and raises on inputs for which the
    model would have run other operators. With no `meta_args` it is torch's own module-level trace.
    """
    if meta_args is None:
        return fx.symbolic_trace(model)
    order, positional = _parameters(model, meta_args)

    def call_with(*values: Any) -> Call:
        return Call(
            model, values[:positional], dict(zip(order[positional:], values[positional:], strict=True))
        )

    example = call_with(*(meta_args[name] for name in order))
    capture = RecordedCall(example)
    if capture.gap is not None:
        raise SnugfitError(f"The model cannot be traced as one graph: {capture.gap}.") from capture.error
    replay = _Replay(capture, example, call_with)
    graph, attributes = fx.Graph(), {}
    parameters = [graph.placeholder(name) for name in order]
    call = graph.call_function(named(replay.check_arguments, "check_arguments"), tuple(parameters))
    copies: dict[fx.Node, fx.Node] = {}
    for node, place, tensor in capture.placeholders(example):
        if (state := NodeInfo(node).state) is None:
            copies[node] = graph.create_node("call_function", argument_tensor, (call, place), name=node.name)
        else:
            path = state if _is_attribute(model, state, tensor) else node.name
            attributes[path], copies[node] = tensor, graph.create_node("get_attr", path, name=node.name)
        NodeInfo(copies[node]).update(NodeInfo(node))
    if capture.guards:
        graph.call_function(named(replay.check_branches, "check_branches"), tuple(copies.values()))
    outputs = graph.graph_copy(capture.graph, copies)
    graph.output(graph.call_function(named(capture.finish, "build_result"), (call, outputs)))
    private.set_generated_body(graph, _guarded_body)
    return fx.GraphModule(attributes, graph, getattr(model, "__name__", type(model).__name__).strip("<>"))


def argument_tensor(call: Call, index: int) -> torch.Tensor:
    return call.tensors[index]


class _Replay:
    def __init__(self, capture: RecordedCall, example: Call, call_with: Callable[..., Call]) -> None:
        self._capture, self._call_with = capture, call_with
        self._expected = _outline(example)
        self._shapes = [tuple(tensor.shape) for tensor in example.tensors]
        self._keeps_gradients = torch.is_grad_enabled()
        self._weights_learn = any(
            NodeInfo(node).requires_grad for node in capture.graph.find_nodes(op="placeholder")
        )

    def check_arguments(self, *values: Any) -> Call:
        call = self._call_with(*values)
        if _outline(call) != self._expected:
            shapes = [tuple(tensor.shape) for tensor in call.tensors]
            raise SnugfitError(
                f"The graph was traced for other arguments: shapes {self._shapes} then, {shapes} now. "
                "Dtypes, nesting and plain values must be the same too. Trace again for these."
            )
        learns = self._weights_learn or any(tensor.requires_grad for tensor in call.tensors)
        if torch.is_grad_enabled() and learns and not self._keeps_gradients:
            raise SnugfitError(
                "The graph was traced with gradients off, so it lacks the model's hooks and custom backward "
                "functions. Call it under torch.no_grad(), or trace again with gradients on."
            )
        return call

    def check_branches(self, *inputs: torch.Tensor) -> None:
        values = dict(zip(self._capture.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for question, answer in self._capture.guards:
            if not same_answer(now := question.ask(values), answer):
                raise SnugfitError(
                    f"The model branches on a tensor's value, which was {answer!r} when it was traced and is "
                    f"{now!r} now. Trace again for these inputs."
                )


def _outline(call: Call) -> object:
    """The call without devices, strides, gradients or torch's settings."""

    def bare(tensor: torch.Tensor) -> str:
        return repr(TensorMetadata.of(tensor)._replace(stride=(), device=CPU))

    plain = with_leaves(call, bare)
    return plain._family[1:], plain._sizes


def _guarded_body(lines: list[str]) -> list[str]:
    """Autocast's casts are already nodes, and an error must not leave the grad mode switched."""
    header = f"with {private.WITHOUT_AUTOCAST}, torch.set_grad_enabled(torch.is_grad_enabled()):\n"
    return [header, *(f"    {line}\n" for line in "".join(lines).splitlines())]


def _parameters(model: Callable[..., Any], meta_args: Mapping[str, Any]) -> tuple[list[str], int]:
    """The names in the order of the model's signature, and how many of them are passed by position."""
    if not isinstance(meta_args, Mapping):
        raise TypeError(f"meta_args maps parameter names to examples, but got a {type(meta_args).__name__}.")
    signature = inspect.signature(getattr(model, "forward", model))
    known = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    order = [p.name for p in known if p.name in meta_args]
    order += [name for name in meta_args if name not in order]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()) and not known
    positional = (
        len(order) if variadic else sum(p.kind is p.POSITIONAL_ONLY for p in known if p.name in order)
    )
    try:
        signature.bind(*order[:positional], **dict.fromkeys(order[positional:]))
    except TypeError as error:
        raise SnugfitError(f"meta_args does not match the model's signature {signature}: {error}.") from None
    return order, positional


def _is_attribute(model: Any, path: str, tensor: torch.Tensor) -> bool:
    for name in path.split("."):
        model = getattr(model, name, None) if isinstance(model, torch.nn.Module) else None
    return model is tensor
