"""Turns the operators that a model calls into graph nodes, and gives it data-less tensors back."""

from __future__ import annotations

import math
import operator
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from snugfit import SnugfitError
from snugfit._call.objects import Fetched
from snugfit._graph.effects import NO_GRADIENT, is_foreign, is_random, written_arguments
from snugfit._graph.facts import node_name
from snugfit._graph.infer import Inferred, MixedDevices, infer, storage_id
from snugfit._graph.values import instances, named_arguments, substitute
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._canonical import CANONICAL, WHOLE_UNDER_AUTOCAST
from snugfit_fx_tracing._provenance import source_line
from snugfit_fx_tracing._questions import Question, foregone, question_about
from snugfit_fx_tracing._traced import NeedsValues, Storage, Traced, Untraceable

aten = torch.ops.aten

MOST_NODES = 100_000
_READS_VALUES = {
    aten._local_scalar_dense.default,
    aten.allclose.default,
    aten.equal.default,
    aten.is_nonzero.default,
    aten.item.default,
}
_FAILS_ON_VALUES = {
    aten.inverse.default,
    aten.linalg_cholesky.default,
    aten.linalg_eigh.default,
    aten.linalg_inv.default,
    aten.linalg_lu_factor.default,
    aten.linalg_solve.default,
}
_ATTENTION = {aten.scaled_dot_product_attention.default, aten.softmax.int}


class GraphTooLarge(SnugfitError):
    pass


class Recorder:
    """Records one graph. Real tensors that the model uses become its placeholders, in `inputs`."""

    runs_as_it_goes = False
    checkpoint: object = None
    """The outermost of the model's own checkpoints that is running."""
    left_fast_path = False
    """Only tracing keeps the attention that comes next from running as torch's one fused operator."""

    def __init__(self, name_of: Callable[[object], str | None]) -> None:
        self.mode = private.DispatchMode(self._dispatch)
        self._precision = private.float32_precision()
        self.outside = private.way_out()
        self.name_of = name_of
        self.modules: list[str] = []
        self.alive: weakref.WeakValueDictionary[int, Traced] = weakref.WeakValueDictionary()
        self.guards: list[tuple[Question, Any]] = []
        self.constant_bytes = 0
        self._shared: list[tuple[torch.Tensor, int]] = []
        self.stopped_at: str | None = None
        self.start_graph()

    def start_graph(self) -> None:
        self.graph = fx.Graph()
        self.inputs: dict[fx.Node, torch.Tensor] = {}
        self.values: dict[fx.Node, torch.Tensor] = {}
        """The placeholders whose data can be read."""
        self._placeholders: dict[int, tuple[fx.Node, Storage]] = {}
        self._external: dict[int, Storage] = {}
        self._last_placeholder: fx.Node | None = None

    def interrupt(self, reason: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Called where `function(*args, **kwargs)` cannot be recorded."""
        self.stopped_at = self.stopped_at or self.place()
        raise NeedsValues(reason)

    def share_with_numpy(self, tensor: torch.Tensor) -> None:
        """Python can change or read the memory of `tensor` with no operator."""
        self._shared.append((tensor, _checksum(tensor)))

    def why_not_replayable(self) -> str | None:
        """Writes that a graph would not keep in order, or would pile up from call to call."""
        if any(_checksum(tensor) != before for tensor, before in self._shared):
            return "the call changes a NumPy array"
        for node, tensor in self.inputs.items():
            if node.meta.get("storage_writes") and node.meta["state"] and self.name_of(tensor) is None:
                return "the call writes into memory from elsewhere, such as a NumPy array,"
        return None

    def place(self) -> str:
        line = source_line()
        return f"in {self.module_path or 'the top level'}" + (f" ({line})" if line else "")

    @property
    def module_path(self) -> str:
        return self.modules[-1] if self.modules else ""

    def answer(self, function: Any, args: Sequence[Any]) -> Any:
        """`function(*args)`, which reads the values of tensors."""
        with self.outside():
            nodes = substitute(tuple(args), torch.Tensor, self.node_of)
            if (value := foregone(nodes)) is not None:
                return function(value)
            question = question_about(function, nodes)
            if (
                question
                and question.is_cheap(self._positions())
                and all(leaf in self.values for leaf in question.leaves)
            ):
                self.guards.append((question, question.ask(self.values)))
                return self.guards[-1][1]
        return self.interrupt("Python code reads the values of a tensor", function, args, {})

    def _positions(self) -> int:
        """How many tokens, pixels or rows the call's largest input has."""
        inputs = (node.meta["tensor_meta"] for node in self.inputs if node.meta["state"] is None)
        return max(
            (math.prod(m.shape[:-1] if m.dtype.is_floating_point else m.shape) for m in inputs), default=0
        )

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        return self.locate(tensor)[0]

    def locate(self, tensor: torch.Tensor) -> tuple[fx.Node, Storage]:
        if isinstance(tensor, Traced):
            if tensor.node and tensor.memory and tensor.node.graph is self.graph:
                return tensor.node, tensor.memory
            if tensor.computed is None:
                raise SnugfitError("The model uses a tensor that it stored during an earlier trace.")
            tensor = tensor.computed
        if id(tensor) not in self._placeholders:
            self.input(tensor, self.name_of(tensor))
        return self._placeholders[id(tensor)]

    def input(self, tensor: torch.Tensor, name: str | None) -> fx.Node:
        with private.without_torch_function():
            node = self.placeholder(tensor, TensorMetadata.of(tensor), name)
            memory = self._external.setdefault(storage_id(tensor), Storage(node, external=True))
            if not tensor.is_meta and not private.is_fake(tensor):
                self.values[node] = tensor
        node.meta["storage_writes"] = memory.writes
        self._placeholders[id(tensor)] = node, memory
        return node

    def placeholder(self, tensor: torch.Tensor, metadata: TensorMetadata, name: str | None) -> fx.Node:
        after = self._last_placeholder
        with self.graph.inserting_before(None) if after is None else self.graph.inserting_after(after):
            node = self.graph.create_node("placeholder", "tensor", name=name or "constant")
        node.target = node.name
        node.meta.update(tensor_meta=metadata, state=name or node.name, requires_grad=tensor.requires_grad)
        node.meta["is_leaf"], node.meta["has_gradient"] = gradient_state(tensor)
        node.meta["is_parameter"] = isinstance(tensor, torch.nn.Parameter)
        self._last_placeholder, self.inputs[node] = node, tensor
        return node

    def stand_in(self, tensor: torch.Tensor, device: torch.device, name: str | None) -> Traced:
        """An input that looks to the model as if it were on `device`."""
        metadata = TensorMetadata.of(tensor)._replace(device=device)
        node = self.placeholder(tensor, metadata, name)
        return self.wrap(node, metadata, Storage(node, external=True), tensor.requires_grad)

    def wrap(self, node: fx.Node, metadata: TensorMetadata, memory: Storage, requires_grad: bool) -> Traced:
        traced = private.without_data(Traced, metadata, requires_grad)
        traced.__dict__.update(node=node, metadata=metadata, memory=memory, computed=None, recorder=self)
        node.meta["storage_writes"] = memory.writes
        self.alive[id(traced)] = traced
        return traced

    def add_node(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> fx.Node:
        if len(self.graph.nodes) >= MOST_NODES:
            raise GraphTooLarge(
                f"The call runs more than {MOST_NODES:,} operators, too many to plan. "
                "If it is a Python loop over a model, fit the model and keep the loop outside."
            )
        args, kwargs = substitute((tuple(args), kwargs), torch.Tensor, self.node_of)
        node = self.graph.create_node(
            "call_function", target, args, kwargs, node_name(self.module_path, name)
        )
        node.meta.update(module=self.module_path, source=source_line(), grad_enabled=torch.is_grad_enabled())
        node.meta["checkpoint"] = self.checkpoint
        return node

    def _dispatch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op in _READS_VALUES:
            return self.answer(lambda *tensors: op(*tensors, **kwargs), args)
        if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            # Python can make or seed a generator unseen, so its draws cannot wait.
            return self.interrupt(f"{op} draws from a generator of its own", op, args, kwargs)
        if op in _FAILS_ON_VALUES:
            return self.interrupt(f"{op} may raise an error that the model catches", op, args, kwargs)
        if private.float32_precision() != self._precision:
            if not self.runs_as_it_goes:
                self.stopped_at = self.stopped_at or self.place()
                raise Untraceable("the call switches TF32 on or off")
            return self.interrupt("the call switches TF32 on or off", op, args, kwargs)
        if op not in WHOLE_UNDER_AUTOCAST and private.autocasts_inside(op):
            return self.mode.decompose(op, args, kwargs)
        with private.without_torch_function():
            if op is aten.lift_fresh.default:
                return self._constant(args[0])
            if op is aten.resolve_conj.default and _is_conjugated(self.node_of(args[0])):
                op = aten.clone.default
            if op is aten.detach_.default and not args[0].requires_grad:
                return args[0]
            if torch.Tag.inplace_view in op.tags:
                return self._change_view(op, args, kwargs)
            return self.record(op, args, kwargs)

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            call, found = self._infer(op, args, kwargs)
        except MixedDevices as error:
            raise SnugfitError(
                f"{error} {self.place()}. Move the model and its inputs to one device."
            ) from None
        except Exception as error:
            cause = str(error).partition("\n")[0][:120]
            return self.interrupt(f"the result of {op} cannot be predicted ({cause})", op, args, kwargs)
        tensors = list(instances((args, kwargs), torch.Tensor))
        written = list(instances(written_arguments(op, args, kwargs), torch.Tensor))
        if found.returns_input and not written:
            return tensors[0]
        if op in CANONICAL:
            source = call.inputs[0] if call.inputs else found.output
            if (
                spelling := CANONICAL[op](named_arguments(op, args, kwargs), source, found.output)
            ) is not None:
                spellings = spelling if isinstance(spelling, list) else [spelling]
                results = [self._emit(*each, self._infer(*each)[1], []) for each in spellings]
                return results if isinstance(spelling, list) else results[0]
        return self._emit(op, args, kwargs, found, written)

    def _infer(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[OpCall, Inferred]:
        call = OpCall(op, *substitute((tuple(args), kwargs), torch.Tensor, metadata_of))
        found = infer(call)
        for at, output in zip(found.aliases, instances(found.output, TensorMetadata), strict=True):
            if at is not None and op._schema.is_mutable and output.shape != call.inputs[at].shape:
                raise NotImplementedError("it resizes a tensor")
        return call, found

    def _emit(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        found: Inferred,
        written: list[torch.Tensor],
    ) -> Any:
        tensors: list[torch.Tensor] = list(instances((args, kwargs), torch.Tensor))
        node = self.add_node(op, args, kwargs, op.overloadpacket.__name__.strip("_"))
        tracked = torch.is_grad_enabled() and op not in NO_GRADIENT and any(t.requires_grad for t in tensors)
        node.meta.update(tensor_meta=found.output, requires_grad=tracked, allocates=None in found.aliases)
        node.meta["draws"] = is_random(op, args, kwargs)
        node.meta["unrepeatable"] = node.meta["draws"] or is_foreign(op)
        if self.left_fast_path and op in _ATTENTION:
            node.meta["eager_stores_scores"], self.left_fast_path = op is not aten.softmax.int, False
        for target in written:
            self.locate(target)[1].writes.append(node)
            if tracked and isinstance(target, Traced) and _is_inexact(target.metadata):
                self._require_gradient(target)

        def result(owner: fx.Node, metadata: TensorMetadata, alias: int | None) -> torch.Tensor:
            # A write is a statement: the tensor stays the node that it was.
            if alias is not None and any(tensors[alias] is target for target in written):
                return tensors[alias]
            memory = Storage(owner, external=False) if alias is None else self.locate(tensors[alias])[1]
            return self.wrap(owner, metadata, memory, tracked and _is_inexact(metadata))

        if isinstance(found.output, TensorMetadata):
            return result(node, found.output, found.aliases[0])
        if not isinstance(found.output, list | tuple):
            return found.output
        aliases = iter(found.aliases)
        return type(found.output)(
            result(self.item_of(node, at, each), each, next(aliases))
            if isinstance(each, TensorMetadata)
            else each
            for at, each in enumerate(found.output)
        )

    def _require_gradient(self, target: Traced) -> None:
        """A write gives a gradient to the base of a view too, and so to its other views."""
        if not target.requires_grad:
            for other in list(self.alive.values()):
                if other.memory is target.memory and _history(other.node) is _history(target.node):
                    other.requires_grad = _is_inexact(other.metadata)

    def item_of(self, node: fx.Node, index: int, metadata: TensorMetadata) -> fx.Node:
        item = self.graph.create_node(
            "call_function", operator.getitem, (node, index), {}, f"{node.name}_{index}"
        )
        item.meta.update(node.meta, tensor_meta=metadata, allocates=False)
        return item

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        """What `torch.tensor(data)` made. Each call gets its own copy, unless it shares a NumPy array."""
        if tensor.is_meta:
            return tensor
        if not tensor.untyped_storage().resizable():
            self.share_with_numpy(tensor)
            return tensor
        self.constant_bytes += -(-tensor.nbytes // 512) * 512 if tensor.is_cuda else tensor.nbytes
        return self.record(aten.clone.default, (tensor,), {})  # type: ignore[no-any-return]

    def _change_view(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`x.unsqueeze_(0)` and its kind: `x` becomes the view."""
        target, name = args[0], op.overloadpacket.__name__.rstrip("_")
        view_op = getattr(getattr(aten, name, None), op._overloadname, None)
        if view_op is None and name == "transpose":
            view_op = aten.transpose.int
        if not isinstance(target, Traced) or view_op is None or not view_op.is_view:
            return self.interrupt(f"{op} changes a tensor's shape in place", op, args, kwargs)
        view = self.record(view_op, args, kwargs)
        if view is not target:
            private.take_shape(target, view)
            target.__dict__.update(view.__dict__)
        return target


def metadata_of(tensor: torch.Tensor) -> TensorMetadata:
    if isinstance(tensor, Traced):
        if tensor.computed is None:
            return tensor.metadata
        tensor = tensor.computed
    if not is_ordinary(tensor):
        raise NotImplementedError("an input is sparse, nested, quantised or of a tensor subclass")
    return TensorMetadata.of(tensor)


def _is_conjugated(node: Any) -> bool:
    """Metadata leaves out the flag that `conj` sets on its view."""
    flipped = False
    while getattr(node.target, "is_view", False) and not node.meta["allocates"]:
        flipped, node = flipped != (node.target in (aten.conj.default, aten._conj.default)), node.args[0]
    return flipped


def _history(node: Any) -> Any:
    """The node that a chain of views begins at, as autograd sees it."""
    while getattr(node.target, "is_view", False) and node.target is not aten.detach.default:
        if node.meta["allocates"]:
            break
        node = node.args[0]
    return node


def gradient_state(tensor: torch.Tensor) -> tuple[bool, bool]:
    """Whether it is a leaf that collects a gradient, and whether it already has one to add to."""
    collects = tensor.requires_grad and tensor.is_leaf
    return collects, collects and (isinstance(tensor, Fetched) or tensor.grad is not None)


def is_ordinary(tensor: torch.Tensor) -> bool:
    odd = tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized
    return not (odd or private.has_own_dispatch(tensor) or torch.nn.parameter.is_lazy(tensor))


def _checksum(tensor: torch.Tensor) -> int:
    with private.without_torch_function(), private.without_dispatch():
        return zlib.crc32(tensor.numpy().tobytes()) if tensor.dtype != torch.bfloat16 and tensor.is_cpu else 0


def _is_inexact(metadata: TensorMetadata) -> bool:
    return metadata.dtype.is_floating_point or metadata.dtype.is_complex
