"""The integer program of `_solver`, over a subset of its variables, as HiGHS takes it."""

import contextlib
import ctypes
import math
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from snugfit_autoparallel._solver.parts import Array
from snugfit_autoparallel._solver.variables import Assignment, Variables

# HiGHS's tolerances are absolute and near 1e-6, so the objective and the budget are scaled up to these.
_OBJECTIVE_SCALE = 1e5
_BUDGET_SCALE = 1e3
# A binary within 1e-6 of 1 counts as 1, so a plan can be over the budget by about this share of it.
_TOLERANCE = 2e-6
_INFEASIBLE = 2
_STRAY_LINE = re.compile(rb"Highs\w+::.*\n")
_STDOUT_LOCK = threading.Lock()


@dataclass(frozen=True)
class Effort:
    """When to stop. `retries` plans that pass the budget by rounding are excluded before it is lowered."""

    gap: float
    retries: int
    deadline: float = math.inf
    node_limit: int | None = None


class IntegerProgram:
    """Minimises the seconds, or else the peak, over the plans that take only `allowed` variables.

    The columns are the allowed variables and then the peak. `steps` are the time steps that have a
    memory row; it grows in place, so that the next program starts with them.
    """

    def __init__(self, variables: Variables, allowed: Array, steps: set[int], budget: int) -> None:
        self._variables = variables
        self._steps = steps
        self._budget = budget
        self._unit_bytes = max(budget, 1) / _BUDGET_SCALE
        self._columns = np.flatnonzero(allowed)
        self._width = len(self._columns) + 1
        self._owners = np.searchsorted(variables.offsets, self._columns, side="right") - 1
        self._entries = self._columns - variables.offsets[self._owners]
        self._choice_count = int(np.searchsorted(self._owners, len(variables.sizes)))

    def minimise(self, is_peak: bool, typical: float, effort: Effort) -> tuple[Assignment | None, float]:
        """The best plan found that fits, and a lower bound. `typical` is the size of the objective."""
        unit = (typical or 1.0) / _OBJECTIVE_SCALE
        objective = np.zeros(self._width)
        if is_peak:
            objective[-1] = self._unit_bytes / unit
        else:
            objective[:-1] = self._variables.seconds[self._columns] / unit
        fixed = [self._one_choice_a_vertex(), self._flows_match_choices()]
        bound, margin, retries = 0.0, 0.0, effort.retries
        while time.monotonic() < effort.deadline:
            result = self._run(objective, [*fixed, self._memory_within_peak()], margin, effort)
            if not margin:  # A lowered budget bounds another problem.
                found = math.inf if result.status == _INFEASIBLE else result.get("mip_dual_bound") or 0.0
                bound = max(bound, found * unit)
            if result.x is None:
                break
            chosen = np.flatnonzero(result.x[: self._choice_count] > 0.5)
            plan = self._variables.plan(self._entries[chosen].tolist())
            if plan.peak_bytes <= self._budget and not is_peak:
                return plan, bound
            if plan.peak_step not in self._steps:
                self._steps.update([plan.peak_step, *plan.steps_over(result.x[-1] * self._unit_bytes)])
            elif plan.peak_bytes <= self._budget:
                return plan, bound
            elif retries:
                retries -= 1
                fixed.append(self._smaller_somewhere_than(plan))
            else:
                margin = 4 * margin or _TOLERANCE
        return None, bound

    def _one_choice_a_vertex(self) -> LinearConstraint:
        choices = np.arange(self._choice_count)
        shape = len(self._variables.sizes), self._width
        matrix = sparse.coo_array((np.ones(len(choices)), (self._owners[choices], choices)), shape=shape)
        return LinearConstraint(matrix, 1, 1)

    def _flows_match_choices(self) -> LinearConstraint:
        variables, sizes = self._variables, np.asarray(self._variables.sizes)
        flows = np.arange(self._choice_count, len(self._columns))
        edges = self._owners[flows] - len(sizes)
        # Each end of each edge has a row for each choice of the vertex there.
        ends = np.concatenate([variables.sources, variables.targets])
        first_rows = np.concatenate([[0], sizes[ends].cumsum()])
        at_source, at_target = np.divmod(self._entries[flows], sizes[variables.targets[edges]])
        flow_rows = first_rows[edges] + at_source, first_rows[edges + len(variables.sources)] + at_target
        choices = np.arange(first_rows[-1]) + np.repeat(
            variables.offsets[ends] - first_rows[:-1], sizes[ends]
        )
        choice_rows = np.flatnonzero(np.isin(choices, self._columns))
        rows = np.concatenate([*flow_rows, choice_rows])
        columns = np.concatenate([flows, flows, np.searchsorted(self._columns, choices[choice_rows])])
        signs = np.repeat([1.0, -1.0], [2 * len(flows), len(choice_rows)])
        used, rows = np.unique(rows, return_inverse=True)
        return LinearConstraint(sparse.coo_array((signs, (rows, columns)), (len(used), self._width)), 0, 0)

    def _memory_within_peak(self) -> LinearConstraint:
        matrix = np.full((len(self._steps), self._width), -1.0)
        for row, step in zip(matrix, sorted(self._steps), strict=True):
            row[:-1] = self._variables.bytes_at(step, self._columns) / self._unit_bytes
        return LinearConstraint(sparse.coo_array(matrix), -np.inf, 0)

    def _peak_within_budget(self, margin: float) -> Bounds:
        upper = np.ones(self._width)
        # The half byte admits no other plan, and keeps one that fits exactly clear of rounding.
        upper[-1] = (self._budget + 0.5) * (1 - margin) / self._unit_bytes
        return Bounds(0, upper)

    def _smaller_somewhere_than(self, plan: Assignment) -> LinearConstraint:
        """Some vertex or edge holds less than in `plan` at its peak. No tolerance blurs this row."""
        nbytes = self._variables.bytes_at(plan.peak_step, self._columns)
        is_smaller = nbytes < self._variables.bytes_at(plan.peak_step, plan.taken)[self._owners]
        return LinearConstraint(sparse.coo_array(np.append(is_smaller, 0.0)[None]), 1, np.inf)

    def _run(self, objective: Array, rows: list[LinearConstraint], margin: float, effort: Effort) -> Any:
        options = {
            "mip_rel_gap": effort.gap,
            "time_limit": max(effort.deadline - time.monotonic(), 0.0),
            "node_limit": effort.node_limit,
        }
        is_binary = np.arange(self._width) < self._choice_count
        bounds = self._peak_within_budget(margin)
        with _without_stray_lines():
            return milp(objective, integrality=is_binary, bounds=bounds, constraints=rows, options=options)


@contextlib.contextmanager
def _without_stray_lines() -> Iterator[None]:
    """Filters the debugging lines that HiGHS prints from C whatever its options say.

    What other threads print meanwhile comes out afterwards.
    """
    with _STDOUT_LOCK, contextlib.ExitStack() as stack:
        try:
            flush = ctypes.CDLL(None).fflush
            stdout = stack.enter_context(open(os.dup(1), "wb"))
            capture = stack.enter_context(tempfile.TemporaryFile())
        except (OSError, TypeError):  # No standard output, no temporary folder, or no C library to flush.
            capture = None
        if capture is None:
            yield
            return
        os.dup2(capture.fileno(), 1)
        try:
            yield
        finally:
            flush(None)
            os.dup2(stdout.fileno(), 1)
            capture.seek(0)
            stdout.write(_STRAY_LINE.sub(b"", capture.read()))
