"""Rewrites that keep a graph's results, and make it easier to loop over or faster to run."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from pluggy import HookImpl
from torch import fx

from snugfit.internal.effects import prune
from snugfit.internal.graphs import Matcher, NodeInfo, takes_gradients
from snugfit.internal.planning import analyse
from snugfit.internal.plugins import manager
from snugfit.plugin import GraphFacts, Rewrite
from snugfit_autochunk._rewrite.contractions import EINSUM
from snugfit_autochunk._rewrite.copies import spell_out_copies
from snugfit_autochunk._rewrite.functionalise import functionalise
from snugfit_autochunk._rewrite.gradients import split_gradients
from snugfit_autochunk._rewrite.layouts import (
    Layouts,
    keep_observed_copies,
    pin_observed_storages,
    remove_pins,
)
from snugfit_autochunk._rewrite.losses import REDUCED_LOSS
from snugfit_autochunk._rewrite.norms import GROUP_NORM
from snugfit_autochunk._rewrite.picks import PICKED_FROM_ROWS
from snugfit_autochunk._rewrite.slices import copy_diagonals, push_slices_up
from snugfit_autochunk._rewrite.tails import sink_tails
from snugfit_autochunk._rewrite.tidy import expand_broadcasts, merge_views, put_time_first


def prepared(source: fx.Graph, device: torch.device, fuse: bool) -> tuple[fx.Graph, GraphFacts]:
    """A rewritten copy of `source`, with its facts."""
    graph = fx.Graph()
    NodeInfo(graph.output(graph.graph_copy(source, {}))).takes_gradients = takes_gradients(source)
    for node in graph.nodes:
        NodeInfo(node).held_until = None
    facts = analyse(graph, device)

    def run(*rewrites: Callable[[fx.Graph, GraphFacts], object]) -> None:
        """Rewrites that are run together do not depend on each other's changes."""
        nonlocal facts
        changes = [*(rewrite(graph, facts) for rewrite in rewrites), merge_views(graph), prune(graph)]
        if any(changes):
            facts = analyse(graph, device)

    run(expand_broadcasts, put_time_first)
    run(split_gradients)
    run(functionalise)
    run(keep_observed_copies)
    run(pin_observed_storages)
    layouts = Layouts(graph, facts)
    run(partial(_apply, [EINSUM, GROUP_NORM, REDUCED_LOSS, PICKED_FROM_ROWS]))
    for plugin in reversed(manager().hook.snugfit_rewrite.get_hookimpls()) if fuse else ():
        run(partial(_ask, plugin))
    run(partial(_apply, _declared("forward") if fuse else []))
    run(push_slices_up)
    run(copy_diagonals)
    while layouts.restore(facts):
        facts = analyse(graph, device)
    run(spell_out_copies, remove_pins)
    run(sink_tails)
    return graph, facts


def prepared_joint(graph: fx.Graph, device: torch.device, fuse: bool) -> GraphFacts:
    """Rewrites, in place, a joint graph whose forward pass was `prepared`."""
    merge_views(graph)
    prune(graph)
    facts = analyse(graph, device)
    for rewrite in (split_gradients, spell_out_copies):
        if rewrite(graph, facts):
            prune(graph)
            facts = analyse(graph, device)
    return _applied(Matcher(graph, facts), graph, _declared("last") if fuse else [])


def _ask(plugin: HookImpl, graph: fx.Graph, facts: GraphFacts) -> object:
    """One plugin at a time, so that each sees the facts of the graph as the one before left it."""
    arguments = {"graph": graph, "facts": facts}
    return plugin.function(*(arguments[name] for name in plugin.argnames))


def with_kernels(
    graph: fx.Graph, facts: GraphFacts, workspace_bytes: int, compile: bool
) -> tuple[GraphFacts, bool]:
    """The last rewrites of a graph with no gradients. It also says whether any took a workspace."""
    matcher = Matcher(graph, facts, workspace_bytes)
    rewrites = [
        each for each in (*_declared("inference"), *_declared("last")) if each.with_inductor or not compile
    ]
    return _applied(matcher, graph, rewrites), matcher.took_workspace


def _declared(stage: str) -> list[Rewrite]:
    return [each for own in manager().hook.snugfit_patterns() for each in own if each.stage == stage]


def _apply(rewrites: Sequence[Rewrite], graph: fx.Graph, facts: GraphFacts) -> bool:
    return Matcher(graph, facts).apply(rewrites)


def _applied(matcher: Matcher, graph: fx.Graph, rewrites: Sequence[Rewrite]) -> GraphFacts:
    return analyse(graph, matcher.facts.device) if matcher.apply(rewrites) | prune(graph) else matcher.facts
