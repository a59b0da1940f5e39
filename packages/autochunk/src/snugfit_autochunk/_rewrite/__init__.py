"""Rewrites that keep a graph's results, and make it easier to loop over or faster to run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from pluggy import HookImpl
from torch import fx

from snugfit.internal.effects import prune
from snugfit.internal.graphs import Matcher, NodeInfo, takes_gradients
from snugfit.internal.planning import analyse
from snugfit.internal.plugins import manager
from snugfit.plugin import GraphFacts, Rewrite
from snugfit_autochunk._rewrite.channels_last import (
    drop_needless_copies,
    gains_from_channels_last,
    put_channels_last,
)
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
from snugfit_autochunk._rewrite.packing import pack_together
from snugfit_autochunk._rewrite.picks import PICKED_FROM_ROWS
from snugfit_autochunk._rewrite.slices import copy_diagonals, push_slices_up
from snugfit_autochunk._rewrite.tails import sink_tails
from snugfit_autochunk._rewrite.tidy import expand_broadcasts, merge_views, put_time_first

_WORKSPACE_SHARE = 16


@dataclass
class Workspace:
    """What a faster form of an operator may take beyond the usual one.

    That raises the smallest budget a little, so a plan that was refused is tried again with none.
    """

    limit_bytes: int = 0
    is_taken: bool = False

    @classmethod
    def within(cls, budget: int | None) -> "Workspace":
        return cls((budget or 0) // _WORKSPACE_SHARE)

    def applying(self, rewrites: Sequence[Rewrite], graph: fx.Graph, facts: GraphFacts) -> bool:
        matcher = Matcher(graph, facts, self.limit_bytes)
        has_changed = matcher.apply(rewrites)
        self.is_taken |= matcher.took_workspace and self.limit_bytes > 0
        return has_changed


class _Rewriter:
    def __init__(self, graph: fx.Graph, device: torch.device) -> None:
        self.graph, self.facts = graph, analyse(graph, device)

    def run(self, *rewrites: Callable[[fx.Graph, GraphFacts], object]) -> None:
        """Rewrites that are run together do not depend on each other's changes."""
        graph = self.graph
        if any([*(rewrite(graph, self.facts) for rewrite in rewrites), merge_views(graph), prune(graph)]):
            self.facts = analyse(graph, self.facts.device)

    @contextmanager
    def with_any_strides(self) -> Iterator[None]:
        """Those that can be observed are put back afterwards."""
        self.run(keep_observed_copies)
        self.run(pin_observed_storages)
        layouts = Layouts(self.graph, self.facts)
        yield
        while layouts.restore(self.facts):
            self.facts = analyse(self.graph, self.facts.device)
        self.run(spell_out_copies, remove_pins)


def prepared(
    source: fx.Graph, device: torch.device, fuse: bool, workspace: Workspace | None = None
) -> tuple[fx.Graph, GraphFacts]:
    """A rewritten copy of `source`, with its facts."""
    graph, workspace = fx.Graph(), workspace or Workspace()
    NodeInfo(graph.output(graph.graph_copy(source, {}))).takes_gradients = takes_gradients(source)
    for node in graph.nodes:
        NodeInfo(node).held_until = None
    run = (rewriter := _Rewriter(graph, device)).run
    run(expand_broadcasts, put_time_first)
    run(split_gradients)
    run(functionalise)
    with rewriter.with_any_strides():
        convolutions = gains_from_channels_last(rewriter.facts) if fuse and workspace.limit_bytes else []
        workspace.is_taken |= bool(convolutions)
        run(partial(put_channels_last, convolutions))
        run(partial(workspace.applying, [EINSUM, GROUP_NORM, REDUCED_LOSS, PICKED_FROM_ROWS]))
        run(drop_needless_copies)
        for plugin in reversed(manager().hook.snugfit_rewrite.get_hookimpls()) if fuse else ():
            run(partial(_ask, plugin))
        run(partial(workspace.applying, _declared("forward") if fuse else []))
        run(push_slices_up)
        run(copy_diagonals)
    run(pack_together)
    run(sink_tails)
    return graph, rewriter.facts


def prepared_joint(graph: fx.Graph, device: torch.device, fuse: bool, workspace: Workspace) -> GraphFacts:
    """Rewrites, in place, a joint graph whose forward pass was `prepared` with that workspace."""
    merge_views(graph)
    prune(graph)
    rewriter = _Rewriter(graph, device)
    for rewrite in (split_gradients, spell_out_copies):
        if rewrite(graph, rewriter.facts):
            prune(graph)
            rewriter.facts = analyse(graph, device)
    if workspace.is_taken and gains_from_channels_last(rewriter.facts):
        with rewriter.with_any_strides():
            rewriter.run(partial(put_channels_last, gains_from_channels_last(rewriter.facts)))
            rewriter.run(drop_needless_copies)
    return _applied(Workspace(), _declared("last") if fuse else [], graph, rewriter.facts)


def _ask(plugin: HookImpl, graph: fx.Graph, facts: GraphFacts) -> object:
    """One plugin at a time, so that each sees the facts of the graph as the one before left it."""
    arguments = {"graph": graph, "facts": facts}
    return plugin.function(*(arguments[name] for name in plugin.argnames))


def with_kernels(graph: fx.Graph, facts: GraphFacts, workspace: Workspace, compile: bool) -> GraphFacts:
    """The last rewrites of a graph with no gradients."""
    rewrites = [x for x in (*_declared("inference"), *_declared("last")) if x.with_inductor or not compile]
    return _applied(workspace, rewrites, graph, facts)


def _declared(stage: str) -> list[Rewrite]:
    return [each for own in manager().hook.snugfit_patterns() for each in own if each.stage == stage]


def _applied(
    workspace: Workspace, rewrites: Sequence[Rewrite], graph: fx.Graph, facts: GraphFacts
) -> GraphFacts:
    return (
        analyse(graph, facts.device) if workspace.applying(rewrites, graph, facts) | prune(graph) else facts
    )
