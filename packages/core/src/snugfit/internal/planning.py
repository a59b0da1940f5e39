"""Traces and plans, and the wrappers that run them."""

from snugfit._journal.entry import Way
from snugfit._journal.journal import Journal, ModelState, name_of
from snugfit._picture.contents import Placement
from snugfit._plan.backoff import Backoff
from snugfit._plan.budgets import USABLE, Budget, HostBudget, auto_host_bytes
from snugfit._plan.cache import contents_of
from snugfit._plan.choice import Chooser
from snugfit._plan.families import Families, Member
from snugfit._plan.hooks import analyse, capture_of, fit_graph
from snugfit._plan.ledger import Crowded, Ledger
from snugfit._plan.picture import picture_of
from snugfit._plan.ranges import Corner, SizeRange
from snugfit._plan.replay import as_it_stands
from snugfit._plan.report import Plan, plan_of, with_state
from snugfit._plan.traces import Analysed, Trace, TraceCache
from snugfit._report.parts import fitted_parts
from snugfit._run.by_modules import tensors_in
from snugfit._run.fit import FitOptions, FitRuntime, unfitted
from snugfit._run.outputs import Selecting
from snugfit._run.wrappers import unwrapped, window_onto
from snugfit._whole_device import DeviceOptions
