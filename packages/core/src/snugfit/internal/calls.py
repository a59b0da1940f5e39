"""Calls of the user's Python, and the state of Python and torch around them."""

from snugfit._call.call import example_call, with_leaves
from snugfit._call.capture import RunPart
from snugfit._call.gaps import UNTRACED_CALLS
from snugfit._call.varying import with_sizes
from snugfit._lazy_model import FileRange, file_ranges, take_lazy_values
from snugfit._python import objects
from snugfit._python.collector import without_collections
from snugfit._python.interrupts import ACTIVITY, between, interrupt_behind, interruptible, set_profiler
from snugfit._python.objects import Fetched, Lease, Sealed, leaf_behind, lease_of, standing_for_leaf
from snugfit._python.patches import MODULE_CALLS, ThreadPatch, patched_names
from snugfit._python.switches import Switch
from snugfit._registry import first_answer
from snugfit._run.inputs import Inputs
from snugfit._torch_private import (
    DispatchMode,
    after_backward,
    allow_writes_with_gradients,
    buffers_of,
    dispatches_itself,
    has_running_statistics,
    has_storage,
    is_traceable,
    plain_dispatch,
    storage_id,
    tensor_without_memory,
    unobserved,
    uses_tf32,
)
