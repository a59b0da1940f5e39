"""Fits a graph that needs gradients: its forward and backward passes together."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product

import torch
from torch import fx

from snugfit import BudgetError, SnugfitError
from snugfit.internal.graphs import NEAR_MINIMUM, NodeInfo, takes_gradients
from snugfit.internal.memory import Memory
from snugfit.internal.planning import analyse
from snugfit.internal.sizes import followed
from snugfit.internal.text import format_seconds
from snugfit.plugin import FittedGraph, TrainingStep
from snugfit_autochunk._plan import building
from snugfit_autochunk._plan.higher_order import HigherOrder
from snugfit_autochunk._plan.sized import SizedGraph
from snugfit_autochunk._plan.step_plans import Made, StepPlans
from snugfit_autochunk._plan.teams import is_true_of_any
from snugfit_autochunk._rewrite import Workspace
from snugfit_autochunk._rewrite.remade import with_remade_tensors
from snugfit_autochunk._run.rng import devices_of
from snugfit_autochunk._run.runner import Runner

_SPLIT_DROPOUT = (
    "Dropout is split: it keeps its distribution, but it does not draw the numbers that eager draws."
)


def fit_step(
    source: fx.Graph,
    step: TrainingStep,
    device: torch.device,
    budget: int | None,
    host_bytes: int,
    fuse: bool,
    compile: bool,
    saves_nothing: bool,
) -> FittedGraph:
    if step.obstacle is not None:
        raise SnugfitError(f"The training step cannot be fitted: {step.obstacle}.")
    if followed():
        pure = analyse(source, device).purified(for_a_step=True)  # type: ignore[misc]
        step = replace(step, forward=pure.forward, epilogue=pure.epilogue, spelled=pure.spelled)
    options, team = (device, budget, host_bytes, fuse, compile), NodeInfo(source.output_node()).team
    plain = partial(StepPlans, step, *options, team=team)
    forms = [
        partial(StepPlans, x, *options, plain if step.spelled else None, team=team) for x in _forms(step)
    ]
    fastest = forms[0](workspace=(workspace := Workspace.within(budget)))
    others = [*forms[not is_true_of_any(team, workspace.is_taken) :], *[plain] * bool(step.spelled)]
    plans, (plan, sized) = _first_that_fits([lambda: fastest, *others], budget, not saves_nothing)
    graph = fx.Graph()
    inputs = [graph.placeholder(node.name) for node in source.find_nodes(op="placeholder")]
    epilogue, higher_order = building.module_of(step.epilogue).forward, HigherOrder(step, plans, budget, fuse)
    runner = Runner(plans.step, epilogue, plans, higher_order, devices_of(step.forward))

    def training_step(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return runner.forward(inputs)

    outputs = graph.call_function(training_step, tuple(inputs))
    count = len(step.epilogue.output_node().args[0])  # type: ignore[arg-type]
    graph.output(tuple(graph.call_function(operator.getitem, (outputs, at)) for at in range(count)))
    notes = [
        f"{plan.rematerialised} operators run again, for {format_seconds(plan.rematerialised_seconds)}."
    ] * bool(plan.rematerialised)
    notes += [_SPLIT_DROPOUT] * plans.splits_dropout
    module = fx.GraphModule(torch.nn.Module(), graph, "Fitted")
    figures = plan.timeline.peak_bytes(), plan.timeline.seconds, plan.loops, plan.decisions, notes, plan.code
    fitted = FittedGraph(
        module, *figures, plan.timeline.steps(), plan.timeline.forward_seconds, plans.unknown
    )
    fitted = replace(fitted, host_bytes=plan.timeline.peak_bytes(memory=Memory.HOST), fetches=plan.fetches)
    fitted = replace(fitted, recomputed=plan.rematerialised, account=plan.timeline)
    return replace(fitted, at_sizes=SizedGraph(fitted, sized) if sized else None)


def _forms(step: TrainingStep) -> list[TrainingStep]:
    """From the fastest. Custom `Function`s are operators in each."""
    if step.spelled is not None:
        step = replace(step, forward=step.spelled.forward, is_linear=step.spelled.is_linear)
    return (
        [step, replace(step, forward=with_remade_tensors(step.forward))]
        if takes_gradients(step.forward)
        else [step]
    )


def _first_that_fits(
    forms: Sequence[Callable[[], StepPlans]], budget: int | None, saves: bool
) -> tuple[StepPlans, Made]:
    """Or the smallest. A `Function`'s own code, which may work in place, can need less than its operators."""
    best, refusals, forms = None, [], list(map(cache, forms))
    # Finding a form's minimum is slow, so that waits until no other has fitted.
    for hasty, make in product((True, False) if budget is not None and forms[1:] else (False,), forms):
        try:
            made = make().first(saves, hasty)
        except BudgetError as error:
            refusals += [error] * (not hasty)
            continue
        if budget is not None:
            return make(), made
        if (
            best is None
            or made.plan.timeline.peak_bytes() * NEAR_MINIMUM < best[1].plan.timeline.peak_bytes()
        ):
            best = make(), made
    if best is None:
        raise min(refusals, key=lambda error: error.minimum_bytes or 0)
    return best
