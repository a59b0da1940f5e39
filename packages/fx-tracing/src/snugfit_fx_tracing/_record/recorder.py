"""Turns the operators that a model calls into graph nodes, and gives it data-less tensors back."""

import operator
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from snugfit import SnugfitError
from snugfit.internal.calls import Fetched, storage_id
from snugfit.internal.effects import NO_GRADIENT, is_foreign, is_random, written_arguments
from snugfit.internal.graphs import NodeInfo, node_name
from snugfit.internal.layouts import lazy_bits, lazy_bits_after
from snugfit.internal.operators import (
    Inferred,
    MixedDevices,
    infer,
    instances,
    named_arguments,
    operators,
    substitute,
)
from snugfit.internal.sizes import from_torch, to_torch
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._provenance import source_line
from snugfit_fx_tracing._record.answers import answer
from snugfit_fx_tracing._record.canonical import CANONICAL, WHOLE_UNDER_AUTOCAST
from snugfit_fx_tracing._record.guesses import WITH_ERROR_CODES, Guesses
from snugfit_fx_tracing._record.nodes import RecordInfo
from snugfit_fx_tracing._record.questions import Question
from snugfit_fx_tracing._record.selections import COUNTED, DEPEND_ON_DATA, Selections
from snugfit_fx_tracing._record.tensors import gradient_state, metadata_of
from snugfit_fx_tracing._record.views import history, lazy_bits_of
from snugfit_fx_tracing._traced import (
    NeedsAutograd,
    NeedsValues,
    Storage,
    Traced,
    Untraceable,
    traced_of,
    without_data,
)

aten = torch.ops.aten

MOST_NODES = 100_000
_KINDS_OF_READING = {
    **dict.fromkeys(operators("_local_scalar_dense.default item.default"), "item"),
    aten.is_nonzero.default: "bool",
    **dict.fromkeys(operators("allclose.default equal.default")),
}
_REPEATS = operators("repeat_interleave.Tensor repeat_interleave.self_Tensor")
_FAILS_ON_VALUES = {*WITH_ERROR_CODES, aten.linalg_eigh.default}
_RESOLVES = {aten.resolve_conj.default: 0, aten.resolve_neg.default: 1}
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
    guesses: Guesses | None = None
    depends_on_data = False
    """It stopped at something that `guesses` might have got past."""
    fixed_selections = 0
    """How many were made by constants alone. Where sizes are symbols, they may need `guesses`."""
    specially: Callable[[Any, Sequence[Any], dict[str, Any]], Any] | None = None
    """It sees each operator first, and may give its result."""
    is_aside = False
    """The model's code is running on real tensors, and nothing is recorded."""

    def __init__(self, name_of: Callable[[object], str | None], has_autograd: bool = False) -> None:
        """With `has_autograd`, autograd runs above it, and gives its tensors their histories."""
        self.has_autograd = has_autograd
        self.mode = private.RecordingMode(self._dispatch)
        self._precision = private.float32_precision()
        self._way_out = private.WayOut()
        self.outside = self._way_out.plainly
        self.name_of = name_of
        self.modules: list[str] = []
        self.alive: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.hook_handles: weakref.WeakSet[Any] = weakref.WeakSet()
        self.guards: list[tuple[Question, Any]] = []
        self.answers: list[Any] = []
        """What Python has read from tensors."""
        self.constant_bytes = 0
        self.read_by_functions: list[fx.Node] = []
        """The model's tensors that a custom `Function` reads without being given them."""
        self._shared: list[tuple[torch.Tensor, int]] = []
        self.stopped_at: str | None = None
        self.start_graph()

    def start_graph(self) -> None:
        self.graph = fx.Graph()
        self.inputs: dict[fx.Node, torch.Tensor] = {}
        self.values: dict[fx.Node, torch.Tensor] = {}
        """The placeholders whose data can be read."""
        self.constants: set[fx.Node] = set()
        """Those whose data is the same in every call."""
        self._placeholders: dict[int, tuple[fx.Node, Storage]] = {}
        self._external: dict[int, Storage] = {}
        self._last_placeholder: fx.Node | None = None

    def interrupt(self, reason: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Called where `function(*args, **kwargs)` cannot be recorded."""
        self._stop(NeedsValues(reason))

    def _stop(self, stop: NeedsValues) -> None:
        self.stopped_at = self.stopped_at or self.place()
        raise stop

    def backward(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The call runs a backward pass of its own."""
        if kwargs.get("create_graph"):
            reason = "the call differentiates twice, so what leads up to that is not fitted,"
            return self.interrupt(reason, function, args, kwargs)
        self._stop(Untraceable("the call runs a backward pass"))

    def ask_for_autograd(self) -> None:
        if not (self.has_autograd or self.runs_as_it_goes):
            raise NeedsAutograd("the call takes a gradient")

    def make_real(self) -> None:
        """Turns each tensor that has been computed into its value."""

    def note_irreversible(self, reason: str) -> None:
        """The call has done something that cannot be taken back."""

    def step_aside(self, reason: str) -> None:
        """Nothing of the call can be recorded from here on."""
        self._stop(Untraceable(reason))

    def share_with_numpy(self, tensor: torch.Tensor) -> None:
        """Python can change or read the memory of `tensor` with no operator."""
        self._shared.append((tensor, _checksum(tensor)))

    def why_not_replayable(self) -> str | None:
        """Writes that a graph would not keep in order, or would pile up from call to call."""
        if self.hook_handles:
            return "the call keeps the handle of a tensor hook"
        if any(RecordInfo(node).storage_writes for node in self.read_by_functions):
            return "the call writes into a tensor that an autograd Function has read"
        if any(_checksum(tensor) != before for tensor, before in self._shared):
            return "the call changes a NumPy array"
        for node, tensor in self.inputs.items():
            if RecordInfo(node).storage_writes and NodeInfo(node).state and self.name_of(tensor) is None:
                return "the call writes into memory from elsewhere, such as a NumPy array,"
        return None

    def place(self) -> str:
        line = source_line()
        return f"in {self.module_path or 'the top level'}" + (f" ({line})" if line else "")

    @property
    def module_path(self) -> str:
        return self.modules[-1] if self.modules else ""

    def again(self, node: fx.Node) -> torch.Tensor:
        """A second tensor for a result that nothing writes into."""
        return self.wrap(node, NodeInfo(node).tensor_meta, Storage(node, external=True), False)

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        return self.locate(tensor)[0]

    def locate(self, tensor: torch.Tensor) -> tuple[fx.Node, Storage]:
        if traced := traced_of(tensor):
            if traced.node and traced.memory and traced.node.graph is self.graph:
                return traced.node, traced.memory
            if traced.computed is None:
                raise SnugfitError("The model uses a tensor that it stored during an earlier trace.")
            tensor = traced.computed
        if id(tensor) not in self._placeholders:
            self.input(tensor, self.name_of(tensor))
        return self._placeholders[id(tensor)]

    def input(self, tensor: torch.Tensor, name: str | None) -> fx.Node:
        with private.without_torch_function():
            node = self.placeholder(tensor, TensorMetadata.of(tensor), name)
            memory = self._external.setdefault(storage_id(tensor), Storage(node, external=True))
            if not tensor.is_meta and not private.is_fake(tensor):
                self.values[node] = tensor
        RecordInfo(node).storage_writes = memory.writes
        self._placeholders[id(tensor)] = node, memory
        return node

    def placeholder(self, tensor: torch.Tensor, metadata: TensorMetadata, name: str | None) -> fx.Node:
        after = self._last_placeholder
        with self.graph.inserting_before(None) if after is None else self.graph.inserting_after(after):
            node = self.graph.create_node("placeholder", "tensor", name=name or "constant")
        node.target = node.name
        info = NodeInfo(node)
        info.is_input, info.tensor_meta, info.state = True, metadata, name or node.name
        info.requires_grad, info.lazy_bits = tensor.requires_grad, lazy_bits(tensor)
        info.is_leaf, info.has_gradient = gradient_state(tensor)
        info.is_parameter = isinstance(tensor, torch.nn.Parameter)
        if isinstance(tensor, Fetched):
            info.is_fetched, info.weight_name = True, tensor._weight_name()
        self._last_placeholder, self.inputs[node] = node, tensor
        return node

    def stand_in(
        self, tensor: torch.Tensor, device: torch.device, name: str | None, seen: TensorMetadata | None = None
    ) -> torch.Tensor:
        """An input that looks to the model as if it were on `device`, and had the sizes of `seen`."""
        metadata = (seen or from_torch(TensorMetadata.of(tensor)))._replace(device=device)
        node = self.placeholder(tensor, metadata, name)
        return self.wrap(node, metadata, Storage(node, external=True), tensor.requires_grad)

    def with_symbols(self, tensor: torch.Tensor, metadata: TensorMetadata, name: str) -> torch.Tensor:
        """An input whose sizes the model sees as those of `metadata`."""
        node = self.input(tensor, name)
        NodeInfo(node).tensor_meta = metadata
        return self.wrap(node, metadata, self._placeholders.pop(id(tensor))[1], tensor.requires_grad)

    def wrap(
        self, node: fx.Node, metadata: TensorMetadata, memory: Storage, requires_grad: bool
    ) -> torch.Tensor:
        tensor = without_data(Traced(node, metadata, memory), requires_grad)
        RecordInfo(node).storage_writes = memory.writes
        self.alive[id(tensor)] = tensor
        return tensor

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
        info = NodeInfo(node)
        info.module, info.source = self.module_path, source_line()
        info.grad_enabled, info.checkpoint = torch.is_grad_enabled(), self.checkpoint
        return node

    def _dispatch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.is_aside or op.namespace == "profiler":
            return op(*args, **kwargs)
        if self.specially and (found := self.specially(op, args, kwargs)) is not None:
            return found
        if op is aten.equal.default and args[0].dtype == args[1].dtype:
            with private.without_torch_function():
                if args[0].shape != args[1].shape:
                    return False
                same = self.record(aten.all.default, (self.record(aten.eq.Tensor, args, {}),), {})
            return answer(self, aten.is_nonzero.default, (same,), "bool")
        if op in _KINDS_OF_READING:
            return answer(self, lambda *tensors: op(*tensors, **kwargs), args, _KINDS_OF_READING[op])
        if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            # Python can make or seed a generator unseen, so its draws cannot wait.
            return self.interrupt(f"{op} draws from a generator of its own", op, args, kwargs)
        if op in _FAILS_ON_VALUES:
            if self.guesses and op in WITH_ERROR_CODES:
                with private.without_torch_function():
                    return self.guesses.succeeding(op, args, kwargs)
            self.depends_on_data |= op in WITH_ERROR_CODES
            return self.interrupt(f"{op} may raise an error that the model catches", op, args, kwargs)
        if private.float32_precision() != self._precision:
            if not self.runs_as_it_goes:
                self.step_aside("the call switches TF32 on or off")
            return self.interrupt("the call switches TF32 on or off", op, args, kwargs)
        if op is aten.sum_to_size.default or (
            op not in WHOLE_UNDER_AUTOCAST and private.autocasts_inside(op)
        ):
            return self.mode.decompose(op, args, kwargs)
        with private.without_torch_function():
            if op is aten.lift_fresh.default:
                return self.constant(args[0])
            if op in _RESOLVES and lazy_bits_of(self.node_of(args[0]))[_RESOLVES[op]]:
                op = aten.clone.default
            if op is aten.detach_.default and not args[0].requires_grad:
                return args[0]
            if torch.Tag.inplace_view in op.tags:
                return self._change_view(op, args, kwargs)
            if op is aten.fill_diagonal_.default and _fills_one_diagonal(named_arguments(op, args, kwargs)):
                diagonal = self.record(aten.diagonal.default, args[:1], {})
                self.record(aten.fill_.Scalar, (diagonal, args[1]), {})
                return args[0]
            if op in _REPEATS and kwargs.get("output_size") is None:
                kwargs = {**kwargs, "output_size": self._repeated(named_arguments(op, args, kwargs))}
            found = (self.guesses.spelled if self.guesses else self._selected_by_constants)(op, args, kwargs)
            return self.record(op, args, kwargs) if found is None else found

    def _selected_by_constants(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op not in DEPEND_ON_DATA or self.runs_as_it_goes:
            return None
        if (found := Selections(self).spelled(op, args, kwargs, None)) is not None and op in COUNTED:
            self.answers.append(None)  # A later trace that guesses takes one here.
        return found

    def _repeated(self, named: dict[str, Any]) -> Any:
        """The length of the result of `repeat_interleave`."""
        repeats, source, dim = named["repeats"], named.get("self"), named.get("dim")
        total = answer(self, torch.Tensor.item, (self.record(aten.sum.default, (repeats,), {}),), "item")
        if source is None or repeats.numel() != 1:
            return total
        return total * (source.numel() if dim is None else source.shape[dim])

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = from_torch((args, kwargs))
        try:
            call, found = self._infer(op, args, kwargs)
        except MixedDevices as error:
            raise SnugfitError(
                f"{error} {self.place()}. Move the model and its inputs to one device."
            ) from None
        except Exception as error:
            cause = "it depends on data" if op in DEPEND_ON_DATA else str(error).partition("\n")[0][:120]
            self.depends_on_data |= op in DEPEND_ON_DATA
            return self.interrupt(f"the result of {op} cannot be predicted ({cause})", op, args, kwargs)
        tensors = list(instances((args, kwargs), torch.Tensor))
        written = list(instances(written_arguments(op, args, kwargs), torch.Tensor))
        if found.returns_input and not written:
            return tensors[0]
        if op in CANONICAL:
            source = call.inputs[0] if call.inputs else found.output
            spelling = CANONICAL[op](named_arguments(op, args, kwargs), source, found.output)
            if spelling is not None:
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
        info = RecordInfo(node)
        info.tensor_meta, info.requires_grad, info.allocates = found.output, tracked, None in found.aliases
        info.draws = is_random(op, args, kwargs)
        info.unrepeatable = info.draws or is_foreign(op)
        if self.left_fast_path and op in _ATTENTION:
            NodeInfo(node).eager_stores_scores, self.left_fast_path = op is not aten.softmax.int, False
        for target in written:
            self.locate(target)[1].writes.append(node)
            if tracked and not self.has_autograd and traced_of(target) and _is_inexact(metadata_of(target)):
                self._require_gradient(target)

        given = [lazy_bits_of(each) for each in instances((node.args, node.kwargs), fx.Node)]
        bits = iter(found.lazy_bits)

        def result(owner: fx.Node, metadata: TensorMetadata, alias: int | None) -> torch.Tensor:
            NodeInfo(owner).lazy_bits = lazy_bits_after(op, next(bits), alias, given)
            # A write is a statement: the tensor stays the node that it was.
            if alias is not None and any(tensors[alias] is target for target in written):
                return tensors[alias]
            memory = Storage(owner, external=False) if alias is None else self.locate(tensors[alias])[1]
            return self.wrap(
                owner, metadata, memory, tracked and _is_inexact(metadata) and not self.has_autograd
            )

        if isinstance(found.output, TensorMetadata):
            return result(node, found.output, found.aliases[0])
        if not isinstance(found.output, list | tuple):
            return to_torch(found.output)
        aliases = iter(found.aliases)
        return type(found.output)(
            result(self.item_of(node, at, each), each, next(aliases))
            if isinstance(each, TensorMetadata)
            else each
            for at, each in enumerate(found.output)
        )

    def _require_gradient(self, target: torch.Tensor) -> None:
        """A write gives a gradient to the base of a view too, and so to its other views."""
        if not target.requires_grad:
            written = self.record_of(target)
            for tensor in list(self.alive.values()):
                other = self.record_of(tensor)
                if other.memory is written.memory and history(other.node) is history(written.node):
                    tensor.requires_grad = _is_inexact(other.metadata)

    def record_of(self, tensor: torch.Tensor) -> Traced:
        """Of one that is `alive`."""
        traced = traced_of(tensor)
        assert traced is not None
        return traced

    def item_of(self, node: fx.Node, index: int, metadata: TensorMetadata) -> fx.Node:
        item = self.graph.create_node(
            "call_function", operator.getitem, (node, index), {}, f"{node.name}_{index}"
        )
        (info := RecordInfo(item)).update(NodeInfo(node))
        info.tensor_meta, info.allocates, info.function, info.pending = metadata, False, None, None
        return item

    def constant(self, tensor: torch.Tensor) -> torch.Tensor:
        """What `torch.tensor(data)` made. Each call gets its own copy, unless it shares a NumPy array."""
        if tensor.is_meta:
            return tensor
        if not tensor.untyped_storage().resizable():
            self.share_with_numpy(tensor)
            return tensor
        self.constant_bytes += -(-tensor.nbytes // 512) * 512 if tensor.is_cuda else tensor.nbytes
        self.constants.add(self.node_of(tensor))
        return self.record(aten.clone.default, (tensor,), {})  # type: ignore[no-any-return]

    def _change_view(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`x.unsqueeze_(0)` and its kind: `x` becomes the view."""
        target, name = args[0], op.overloadpacket.__name__.rstrip("_")
        view_op = getattr(getattr(aten, name, None), op._overloadname, None)
        if view_op is None and name == "transpose":
            view_op = aten.transpose.int
        if not traced_of(target) or view_op is None or not view_op.is_view:
            return self.interrupt(f"{op} changes a tensor's shape in place", op, args, kwargs)
        view = self.record(view_op, args, kwargs)
        if view is not target:
            private.take_shape(target, view)
            old, new = self.record_of(target), self.record_of(view)
            old.node, old.metadata, old.memory, old.computed = new.node, new.metadata, new.memory, None
        return target


def _fills_one_diagonal(named: dict[str, Any]) -> bool:
    return bool(named["self"].ndim == 2 and not named["wrap"])


def _checksum(tensor: torch.Tensor) -> int:
    with private.without_torch_function(), private.without_dispatch():
        return zlib.crc32(tensor.numpy().tobytes()) if tensor.dtype != torch.bfloat16 and tensor.is_cpu else 0


def _is_inexact(metadata: TensorMetadata) -> bool:
    return metadata.dtype.is_floating_point or metadata.dtype.is_complex
