"""Derivatives that the call itself takes, by `autograd.grad` or `torch.func`.

Such a call is traced a second time, with autograd running above the recorder as it does in eager. Its
backward passes then arrive as ordinary operators, which can be differentiated in their turn.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx

from snugfit.internal.effects import written_arguments
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import instances, named_arguments
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._record.autograd import record_requires_grad
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.tensors import metadata_of
from snugfit_fx_tracing._traced import traced_of

aten = torch.ops.aten
_Tensor: Any = torch.Tensor


@contextmanager
def with_autograd(recorder: Recorder, interceptor: AbstractContextManager[Any]) -> Iterator[None]:
    def run_engine(original: Any, *args: Any, **kwargs: Any) -> Any:
        """A custom backward is the model's code too."""
        with interceptor:
            return original(*args, **kwargs)

    try:
        recorder.specially = partial(_specially, recorder)
        with private.above_autograd(), private.ENGINE_RUNS.handled_by(run_engine):
            yield
    finally:
        recorder.specially = None
        with private.without_torch_function():
            for node, tensor in recorder.inputs.items():
                if NodeInfo(node).is_made_a_leaf:
                    tensor.requires_grad_(False)


def _batch_norm(record: Any, named: dict[str, Any]) -> Any:
    given = [named[name] for name in ("input", "weight", "bias", "running_mean", "running_var", "training")]
    result = record(aten.native_batch_norm.default, (*given, *list(named.values())[-2:]), {})
    reserve = record(aten.empty.memory_format, ([0],), {"dtype": torch.uint8, "device": given[0].device})
    return *result, reserve


def _batch_norm_backward(record: Any, named: dict[str, Any]) -> Any:
    names = ("grad_output", "input", "weight", "running_mean", "running_var", "save_mean", "save_var")
    given = *map(named.__getitem__, names), True, named["epsilon"], [True] * 3
    return record(aten.native_batch_norm_backward.default, given, {})


_PORTABLE = {
    aten.cudnn_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm_backward.default: _batch_norm_backward,
}
"""Autograd calls these in place of a composite. They keep a state that cannot be predicted."""
_NOT_PORTABLE = ("as_strided", "cudnn_rnn", "miopen", "mkldnn")


def _specially(recorder: Recorder, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of an operator that autograd calls and a model does not. None for any other."""
    if op is aten.detach.default and private.is_autograds_own_detach():
        with private.without_torch_function():
            node, memory = recorder.locate(args[0])
            return recorder.wrap(node, metadata_of(args[0]), memory, False)
    name, written = (
        op.overloadpacket.__name__,
        instances(written_arguments(op, args, kwargs), torch.Tensor),
    )
    if op in _PORTABLE:
        with private.without_torch_function():
            return _PORTABLE[op](recorder.record, named_arguments(op, args, kwargs))
    if name.lstrip("_").startswith(_NOT_PORTABLE):
        return recorder.interrupt(f"{op} is in a call that takes a gradient", op, args, kwargs)
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in instances(args, torch.Tensor))
    if is_tracked and op._schema.is_mutable and any(recorder.locate(each)[1].external for each in written):
        return recorder.interrupt("a call that takes a gradient writes one into an input", op, args, kwargs)
    return None


def _grad(recorder: Recorder, func: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    goals = list(instances(inputs, torch.Tensor))
    real = [each for each in goals if not traced_of(each) or recorder.node_of(each).op == "placeholder"]
    real = [each for each in real if not private.is_in_a_transform(each)]
    given = {recorder.node_of(each) for each in real}
    learning = (node for node in recorder.inputs if NodeInfo(node).requires_grad)
    # An input with a history may stem from a goal, and autograd would follow it out of the call.
    earlier = [node for node in learning if not NodeInfo(node).is_leaf and given - {node}]
    if earlier or len(goals) != len(inputs if isinstance(inputs, list | tuple) else [inputs]):
        recorder.backward(func, (outputs, inputs, *args), kwargs)
    retains = kwargs.get("retain_graph")
    if not (kwargs.get("create_graph") if retains is None else retains):
        for each in filter(traced_of, instances(outputs, torch.Tensor)):
            NodeInfo(recorder.node_of(each)).is_spent = True
    return func(outputs, inputs, *args, **kwargs)


def _requires_grad(recorder: Recorder, func: Any, tensor: torch.Tensor, requires_grad: bool = True) -> Any:
    node, memory = recorder.locate(tensor)
    if node.op != "placeholder":
        record_requires_grad(recorder, tensor, requires_grad)
    elif tensor.requires_grad != requires_grad:
        if not requires_grad or memory.writes:
            recorder.interrupt(
                "requires_grad is set on an input or a weight", func, (tensor, requires_grad), {}
            )
        tensor.requires_grad_()
        if readers := list(node.users):
            with node.graph.inserting_before(min(readers)):
                before = recorder.add_node(aten.detach.default, (node,), {}, "detach")
            NodeInfo(before).tensor_meta, NodeInfo(before).lazy_bits = (
                NodeInfo(node).tensor_meta,
                NodeInfo(node).lazy_bits,
            )
            node.replace_all_uses_with(before, lambda user: user in readers)
        info = NodeInfo(node)
        info.requires_grad = info.is_leaf = info.is_made_a_leaf = True
    return tensor if func is _Tensor.requires_grad_ else None


def _real(recorder: Recorder, func: Any, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _watched(recorder: Recorder, func: Any, *args: Any, **kwargs: Any) -> Any:
    return recorder.interrupt(
        "a call that takes a gradient also has a hook or retain_grad", func, args, kwargs
    )


WITH_AUTOGRAD: dict[Any, Callable[..., Any]] = {
    torch.autograd.grad: _grad,
    **dict.fromkeys((_Tensor.requires_grad_, _Tensor.requires_grad.__set__), _requires_grad),
    **dict.fromkeys((_Tensor.is_leaf.__get__, _Tensor.grad_fn.__get__), _real),
    **dict.fromkeys((_Tensor.register_hook, _Tensor.retain_grad), _watched),
    _Tensor.data.__get__: lambda recorder, func, tensor: tensor.detach(),
}
"""What is called in place of each of these functions, with the recorder and that function first."""


def drop_unused_gradients(graph: fx.Graph) -> None:
    """Where no gradient can be taken after the call, its graph is one of inference."""
    learning = [node for node in graph.nodes if NodeInfo(node).requires_grad]
    if any(NodeInfo(node).function for node in learning):
        return
    for node in learning:
        if NodeInfo(node).statement == "requires_grad":
            graph.erase_node(node)
        elif node.op != "placeholder":
            NodeInfo(node).requires_grad = False
