"""Rewrites that keep a graph's results, and make it easier to loop over or faster to run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from pluggy import HookImpl
from torch import fx

from snugfit._graph.effects import prune
from snugfit._registry import manager
from snugfit.plugin import GraphFacts
from snugfit_autochunk._hooks import analyse
from snugfit_autochunk._passes.contractions import lower_einsums
from snugfit_autochunk._passes.copies import spell_out_copies
from snugfit_autochunk._passes.functionalise import functionalise
from snugfit_autochunk._passes.layouts import (
    Layouts,
    keep_observed_copies,
    pin_observed_storages,
    remove_pins,
)
from snugfit_autochunk._passes.losses import spell_out_losses
from snugfit_autochunk._passes.norms import split_group_norms
from snugfit_autochunk._passes.slices import push_slices_up
from snugfit_autochunk._passes.tidy import expand_broadcasts, merge_views
from snugfit_autochunk._passes.tiled_copies import use_tiled_copies


def prepared(source: fx.Graph, device: torch.device, fuse: bool) -> tuple[fx.Graph, GraphFacts]:
    """A rewritten copy of `source`, with its facts."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(source, {}))
    for node in graph.nodes:
        node.meta.pop("held_until", None)
    facts = analyse(graph, device)

    def run(*rewrites: Callable[[fx.Graph, GraphFacts], object]) -> None:
        """Rewrites that are run together do not depend on each other's changes."""
        nonlocal facts
        changes = [*(rewrite(graph, facts) for rewrite in rewrites), merge_views(graph), prune(graph)]
        if any(changes):
            facts = analyse(graph, device)

    run(expand_broadcasts)
    run(functionalise)
    run(keep_observed_copies)
    run(pin_observed_storages)
    layouts = Layouts(graph, facts)
    run(lower_einsums, split_group_norms, spell_out_losses)
    for plugin in reversed(manager().hook.snugfit_rewrite.get_hookimpls()) if fuse else ():
        run(partial(_ask, plugin))
    run(push_slices_up)
    while layouts.restore(facts):
        facts = analyse(graph, device)
    run(spell_out_copies, remove_pins)
    return graph, facts


def prepared_joint(graph: fx.Graph, device: torch.device, fuse: bool) -> GraphFacts:
    """Rewrites, in place, a joint graph whose forward pass was `prepared`."""
    merge_views(graph)
    prune(graph)
    facts = analyse(graph, device)
    for rewrite in (spell_out_copies, *[use_tiled_copies] * fuse):
        if rewrite(graph, facts):
            prune(graph)
            facts = analyse(graph, device)
    return facts


def _ask(plugin: HookImpl, graph: fx.Graph, facts: GraphFacts) -> object:
    """One plugin at a time, so that each sees the facts of the graph as the one before left it."""
    arguments = {"graph": graph, "facts": facts}
    return plugin.function(*(arguments[name] for name in plugin.argnames))
