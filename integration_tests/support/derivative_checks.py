"""Checks one operator's derivative against autograd: its numbers, its memory and its axis rules."""

import re

import torch
from torch import fx

import snugfit
from snugfit._graph.effects import is_operator, prune, written_arguments
from snugfit._graph.emitter import Emitter
from snugfit._operators.values import has_strides, instances, substitute
from snugfit._torch_private import plain_dispatch
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._analysis.propagate import analyse
from snugfit_meta_prop._calls.derivative import linearise
from snugfit_meta_prop._tables.derivatives import Form, Site


def _is_continuous(value):
    return value.dtype.is_floating_point or value.dtype.is_complex


def derivative_graph(op, args, kwargs, form, one_node=False):
    """A graph from the tensors and the results' gradients to the results and the tensors' gradients.

    With `one_node`, the first tensor stands for them all.
    """
    graph, tensors = fx.Graph(), list(instances((args, kwargs), torch.Tensor))

    def placeholder(value):
        node = graph.placeholder(f"input_{len(graph.nodes)}")
        node.meta["tensor_meta"] = value
        return node

    call = OpCall(op, *substitute((args, kwargs), torch.Tensor, TensorMetadata.of))
    only = placeholder(call.inputs[0]) if one_node else None
    given = substitute((call.args, call.kwargs), TensorMetadata, lambda value: only or placeholder(value))
    wanted = tuple(tensor.requires_grad for tensor in tensors)
    found = linearise(Site(Emitter(graph), call, *given, wanted, form))
    assert found is not None, f"{op} has no derivative"
    results = list(instances(found.result, fx.Node))
    values = [node.meta["tensor_meta"] for node in results]
    seeds = [placeholder(value) if _is_continuous(value) else None for value in values]
    gradients = found.pull_back(seeds)
    graph.output((results, [each if want else None for each, want in zip(gradients, wanted, strict=True)]))
    prune(graph)
    for node in graph.nodes:
        assert not (is_operator(node.target) and written_arguments(node.target, node.args, node.kwargs))
    return graph


def _by_autograd(op, args, kwargs, seeds):
    tensors = list(instances((args, kwargs), torch.Tensor))
    results = list(instances(op(*args, **kwargs), torch.Tensor))
    floating = [each for each in results if _is_continuous(each)]
    if seeds is None:
        seeds = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in floating]
        seeds = [seed.as_strided([seed.untyped_storage().nbytes() // seed.itemsize], [1]) for seed in seeds]
        return [s.normal_().as_strided(t.shape, t.stride()) for s, t in zip(seeds, floating, strict=True)]
    pairs = [(result, seed) for result, seed in zip(floating, seeds, strict=True) if result.requires_grad]
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    found = iter(torch.autograd.grad([r for r, _ in pairs], wanted, [s for _, s in pairs], allow_unused=True))
    return results, [next(found) if tensor.requires_grad else None for tensor in tensors]


def check_derivative(op, *args, tolerance=1e-9, is_taped_in_eager=False, **kwargs):
    """Tensors that require a gradient get one. `tolerance` is relative to each tensor's largest value.

    Returns the graph of the planned form.
    """
    tensors = list(instances((args, kwargs), torch.Tensor))
    device, seeds = tensors[0].device, _by_autograd(op, args, kwargs, None)
    torch.manual_seed(0)
    with snugfit.watch(device=device) as usage:
        expected = _by_autograd(op, args, kwargs, seeds)
    if not is_taped_in_eager:  # The operator sweep measures a tape.
        predicted = analyse(derivative_graph(op, args, kwargs, Form.EAGER), device).peak_bytes
        assert usage.peak_bytes <= predicted, f"autograd took {usage.peak_bytes}, predicted {predicted}"

    graph = derivative_graph(op, args, kwargs, Form.PLANNED)
    module, predicted = fx.GraphModule(torch.nn.Module(), graph), analyse(graph, device).peak_bytes
    torch.manual_seed(0)
    with plain_dispatch(), snugfit.watch(device=device) as usage:
        found = module(*tensors, *seeds)
    assert usage.peak_bytes <= predicted, f"the graph took {usage.peak_bytes}, predicted {predicted}"
    for ours, theirs in zip([*found[0], *found[1]], [*expected[0], *expected[1]], strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None and theirs.numel():
            scale = theirs.abs().nan_to_num(0, 0, 0).max().item() if _is_continuous(theirs) else 0
            torch.testing.assert_close(
                ours, theirs, rtol=0, atol=tolerance * max(scale, 1e-3), equal_nan=True
            )
    for ours, theirs in zip(found[0], expected[0], strict=True):
        assert has_strides(TensorMetadata.of(ours), theirs.stride())
    return graph


NORMS, WINDOWS = ("row_norms", "channel_norms"), ("convolutions", "pooling", "resampling")


def filed(table, *families):
    """The operators that those files of `_ops` have an entry for."""
    return {op for op, entry in table.items() if entry.__module__.rpartition(".")[2] in families}


def is_for_gradients(op):
    """Derivatives are made of it, and models do not call it."""
    words = r"backward|::native_|::_fused|::_safe|flash|(slice|select)_scatter|index_(add|put)|unshuffle"
    return op.namespace == "snugfit" or bool(re.search(words, op.name()))
