"""Finds the MLPs of a module-level graph whose hidden values can be cut along their last axis.

From a linear, the search walks back through element-wise operators until every path has ended at a linear.
What it has passed is closed if nothing else flows in and nothing flows out.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import fx, nn

from snugfit_autoparallel._mlp.operators import is_element_wise

_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


@dataclass(frozen=True)
class Mlp:
    columns: tuple[nn.Linear, ...]
    """One, or several in a gated MLP."""
    dropouts: tuple[nn.Dropout, ...]
    """Those that see the hidden value and nothing else."""
    row: nn.Linear


def find_mlps(graph_module: fx.GraphModule, ranks: int) -> list[Mlp]:
    """In the graph's order. No linear is in two of them."""
    nodes = graph_module.graph.nodes
    held = {
        node: attrgetter(node.target)(graph_module)
        for node in nodes
        if node.op in ("call_module", "get_attr")
    }
    uses = Counter(part for value in held.values() for part in set(_parts(value)))
    plain = {node: value for node, value in held.items() if node.op == "call_module" and _is_plain(value)}
    alone = {node for node, module in plain.items() if all(uses[part] == 1 for part in _parts(module))}
    free = {node: plain[node] for node in plain if node in alone and _is_dense_linear(plain[node])}
    found = []
    for node, row in list(free.items()):
        if not _has_a_part_for_each(row.in_features, ranks) or not (hidden := _hidden(node, free, plain)):
            continue
        columns = [each for each in hidden if each in free]
        dropouts = [each for each in hidden if isinstance(plain.get(each), nn.Dropout)]
        if any(free[each].out_features != row.in_features for each in columns):  # It would be broadcast.
            continue
        if any(plain[each].p and each not in alone for each in dropouts):
            continue
        own_dropouts = tuple(plain[each] for each in dropouts if each in alone)
        found.append(Mlp(tuple(free.pop(each) for each in columns), own_dropouts, free.pop(node)))
    return found


def _hidden(
    row: fx.Node, linears: dict[fx.Node, nn.Linear], plain: dict[fx.Node, nn.Module]
) -> list[fx.Node]:
    """The nodes whose values would be shards, or none if they are not closed."""
    hidden: list[fx.Node] = []
    waiting, readers = list(row.all_input_nodes), {row}
    while waiting:
        if (node := waiting.pop()) in hidden:
            continue
        hidden.append(node)
        if node not in linears:
            if not is_element_wise(node, plain.get(node)):
                return []
            readers.add(node)
            waiting += node.all_input_nodes
    return hidden if all(readers.issuperset(node.users) for node in hidden) else []


def _parts(value: object) -> Iterator[object]:
    """The modules and the memory that a node reaches through `value`."""
    if isinstance(value, nn.Module):
        yield from value.modules()
        for tensor in (*value.parameters(), *value.buffers()):
            yield from _parts(tensor)
    elif isinstance(value, torch.Tensor):
        has_storage = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
        yield value.untyped_storage() if has_storage else id(value)


def _is_plain(module: nn.Module) -> bool:
    """A call runs the forward of its class and nothing else."""
    return "forward" not in vars(module) and not any(getattr(module, name) for name in _MODULE_HOOKS)


def _is_dense_linear(module: nn.Module) -> bool:
    return (
        type(module) is nn.Linear
        and module.weight.shape == (module.out_features, module.in_features)
        and (module.bias is None or module.bias.shape == (module.out_features,))
        and all(
            type(each) is nn.Parameter and not any(getattr(each, name) for name in _TENSOR_HOOKS)
            for each in (module.weight, module.bias)
            if each is not None
        )
    )


def _has_a_part_for_each(width: int, ranks: int) -> bool:
    """DTensor rounds shards up, so 4 on 3 ranks is 2, 2 and 0."""
    return -(-width // ranks) * (ranks - 1) < width
