"""Tensors and operator calls without their data, and what a call returns."""

from snugfit._graph.autograd import Saved, apart, saved_by_autograd
from snugfit._graph.infer import COPIES_STORAGE, Inferred, MixedDevices, infer, meta_arguments, output_device
from snugfit._operators.axes import Emit
from snugfit._operators.einsum import einsum_labels
from snugfit._operators.values import freeze, instances, named_arguments, operators, positional, substitute
