"""Derivatives against autograd: their numbers, their memory and their random draws."""

import contextlib
import functools
import math

import pytest
import torch
from torch import fx

import snugfit
from derivative_checks import NORMS, WINDOWS, check_derivative, derivative_graph, filed
from snugfit._graph.effects import is_operator, is_random
from snugfit._graph.emitter import Emitter
from snugfit._graph.layouts import attention_backend
from snugfit._hardware.devices import hardware
from snugfit._operators.values import has_strides, instances, substitute
from snugfit._torch_private import plain_dispatch
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._analysis.propagate import analyse
from snugfit_meta_prop._calls.axes import axes_of
from snugfit_meta_prop._calls.derivative import linearise
from snugfit_meta_prop._derivatives import recording
from snugfit_meta_prop._ops.libraries.attention import taped_attention
from snugfit_meta_prop._ops.shapes import added
from snugfit_meta_prop._tables.derivatives import DERIVATIVES, Form, Site

aten = torch.ops.aten
SDPA = "scaled_dot_product_attention"


def operator_of(name):
    packet, _, overload = name.split()[0].partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def cases(r, i):
    """`r(*shape)` makes floats and `i(high, *shape)` integers. A trailing dict holds keyword arguments."""

    def w(*shape):
        return r(*shape).requires_grad_()

    def turned(*shape):
        return r(shape[1], shape[0], *shape[2:]).transpose(0, 1).requires_grad_()

    def p(*shape):
        return (r(*shape).sigmoid() * 0.9 + 0.05).requires_grad_()

    x, labels, weights = w(7, 31, 37), i(43, 61) - 1, r(42).abs()
    labels = labels.masked_fill(labels % 5 == 4, -100)
    q, k, v = (r(2, n, 4, 16).transpose(1, 2).requires_grad_() for n in (31, 37, 37))
    dense_q, hides_a_row = w(2, 4, 31, 16), (r(31, 37) > 0) & (i(4, 31, 1) > 0)
    return {
        "linear": (x, w(29, 37), w(29)),
        "linear turned": (turned(7, 31, 37), turned(29, 37)),
        "linear frozen": (x, r(29, 37)),
        "linear vector": (w(37), w(29, 37)),
        "matmul": (w(2, 3, 31, 17), w(2, 3, 29, 17).detach().mT.requires_grad_()),
        "matmul broadcast": (w(5, 1, 31, 17), w(3, 17, 29)),
        "matmul shared": (w(67, 71), w(5, 71, 3)),
        "mm": (turned(31, 37), w(37, 29)),
        "bmm": (x, w(7, 37, 5)),
        "addmm": (w(29), w(31, 37), w(37, 29), {"beta": 0.5, "alpha": 2}),
        "baddbmm": (w(31, 1), x, w(7, 37, 29)),
        "einsum": ("bik,bjk,k->bij", [x, w(7, 29, 37), w(37)]),
        "_grouped_mm": (
            w(40, 16),
            w(3, 32, 16).detach().mT.requires_grad_(),
            (i(1, 3) + 20).cumsum(0).clamp(max=40).int(),
        ),
        "cdist": (w(2, 31, 5), w(37, 5)),
        "slice.Tensor": (x, 1, 3, -2),
        "slice.Tensor stepped": (x, -1, 1, None, 2),
        "select.int": (x, 1, -2),
        "trace": (w(31, 37),),
        "diagonal_scatter": (x, w(7, 31), 2, 1, 2),
        "expand": (w(31, 1), [7, 31, 37]),
        "cat": ([x, turned(7, 5, 37), r(7, 2, 37)], 1),
        "stack": ([x, turned(7, 31, 37)], 1),
        "pad": (x, [2, -1, 0, 3]),
        "roll": (x, [2, -3], [1, 2]),
        "repeat": (x, [2, 1, 3]),
        "repeat_interleave.self_int": (x, 2, 1),
        "slice_scatter": (x, w(7, 4, 37), 1, 3, 7),
        "select_scatter": (x, w(7, 37), 1, 3),
        "embedding": (w(11, 37), i(11, 7, 31), 3),
        "embedding by frequency": (w(11, 37), i(11, 7, 31), -1, True),
        "index.Tensor": (x, [None, i(31, 5, 3)]),
        "index_select": (x, 1, i(31, 40)),
        "index_put": (x, [torch.arange(3, device=x.device)], w(31, 37)),
        "gather": (x, 1, i(31, 7, 5, 37)),
        "scatter_add": (x, 1, i(31, 7, 5, 37), w(7, 5, 37)),
        "topk": (x, 3),
        "sort": (x, 1),
        "max.dim": (x, 1),
        "amax": (x, [1]),
        "var.correction": (x, [1]),
        "logsumexp": (x, [1]),
        "linalg_vector_norm": (x, 2, [-1], True),
        "mean": (x,),
        "mean.dim": (x, [0, -1]),
        "square": (x,),
        "pow.Tensor_Scalar": (x, 2),
        "pow.Tensor_Scalar cube": (x, 3.0),
        "mul.Tensor": (x, w(31, 1)),
        "div.Tensor": (x, 0.07),
        "where.self": (r(31, 1) > 0, x, w(37)),
        **dict.fromkeys(("gelu", "silu", "relu", "tanh", "sigmoid", "elu", "softplus", "mish"), (x,)),
        **dict.fromkeys(("leaky_relu", "hardswish", "hardtanh", "hardsigmoid"), (x,)),
        "log_sigmoid": (x,),
        "prelu": (x, w(31)),
        "glu": (w(7, 31, 38),),
        "softmax.int": (turned(7, 31, 37), 1),
        "log_softmax.int widened": (x, -1, torch.promote_types(x.dtype, torch.float32)),
        **{f"cross_entropy_loss {n}": (w(61, 42), labels, None, n) for n in range(3)},
        "cross_entropy_loss smoothed": (w(61, 42), labels, weights, 1, -100, 0.1),
        "cross_entropy_loss turned": (turned(61, 42), labels, weights),
        "cross_entropy_loss ignored": (w(61, 42), labels * 0 - 100),
        "cross_entropy_loss images": (w(3, 42, 5, 7), i(42, 3, 5, 7), weights, 1, 2),
        "cross_entropy_loss soft": (w(3, 42, 35), p(3, 42, 35), weights, 1, -100, 0.1),
        "nll_loss": (w(61, 42), labels, weights),
        "nll_loss_nd": (w(3, 42, 35), i(42, 3, 35), None, 2),
        **{name: (x, w(7, 31, 37)) for name in ("mse_loss", "smooth_l1_loss", "huber_loss", "l1_loss")},
        "binary_cross_entropy": (p(31, 37), p(31, 37), r(37).abs(), 2),
        "binary_cross_entropy_with_logits": (x, p(7, 31, 37).detach()),
        "dropout": (x, 0.3, True),
        "dropout turned": (turned(7, 31, 37), 0.1, True),
        "dropout everything": (x, 1.0, True),
        "dropout off": (x, 0.3, False),
        "feature_dropout": (x, 0.3, True),
        f"{SDPA} five dims": (w(2, 1, 3, 31, 16), w(2, 2, 3, 37, 16), w(3, 37, 8), hides_a_row),
        f"{SDPA} causal dropout": (w(4, 31, 16), w(4, 37, 16), w(4, 37, 16), None, 0.2, True),
        f"{SDPA} cpu": (q, k, v, hides_a_row, {"scale": 0.3}),
        f"{SDPA} cpu grouped": (q, w(2, 2, 37, 16), r(2, 2, 37, 16), None, 0.0, True, {"enable_gqa": True}),
        f"{SDPA} cpu dropout": (q, w(2, 2, 37, 16), w(2, 2, 37, 16), hides_a_row, 0.2, {"enable_gqa": True}),
        f"{SDPA} cpu bias": (dense_q, k, v, w(4, 31, 37)[None].detach().requires_grad_()),
    }


@functools.cache
def made(dtype, device):
    torch.manual_seed(0)
    return cases(
        lambda *shape: torch.randn(shape, dtype=dtype, device=device),
        lambda high, *shape: torch.randint(high, shape, device=device),
    )


NAMES = list(made(torch.float32, "meta"))
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.bfloat16: 3e-2}


def split(arguments):
    return (arguments[:-1], arguments[-1]) if isinstance(arguments[-1], dict) else (arguments, {})


def run(graph, *tensors):
    with plain_dispatch():
        return fx.GraphModule(torch.nn.Module(), graph)(*tensors)


def targets(graph):
    return [node.target for node in graph.nodes if is_operator(node.target)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_a_derivative_matches_autograd(name, dtype, device):
    if " cpu" in name and device != "cpu":
        pytest.skip("CUDA's fused attention is left to autograd")
    if (name, dtype, device) == ("trace", torch.bfloat16, "cpu") and torch.__version__ < "2.12":
        pytest.skip("this torch has no such kernel")
    # These have no kernel for float64, or the meta device describes it wrongly.
    if name in ("_grouped_mm", f"{SDPA} cpu", f"{SDPA} cpu grouped") and dtype == torch.float64:
        dtype = torch.float32
    args, kwargs = split(made(dtype, device)[name])
    check_derivative(operator_of(name), *args, tolerance=TOLERANCES[dtype], **kwargs)


def test_every_entry_has_a_case():
    own = DERIVATIVES.keys() - filed(
        DERIVATIVES, *NORMS, *WINDOWS, "fourier", "scans", "recurrent"
    )  # Those have test files of their own.
    assert own <= set(map(operator_of, NAMES))


@pytest.mark.parametrize(
    "name", [name for name in NAMES if not name.startswith(("_grouped_mm", "embedding by"))]
)
def test_every_large_step_can_be_divided(name):
    args, kwargs = split(made(torch.float32, "cpu")[name])
    for node in derivative_graph(operator_of(name), args, kwargs, Form.DIVIDED).nodes:
        if is_operator(node.target) and not is_random(node.target, node.args, node.kwargs):
            values = substitute((node.args, node.kwargs), fx.Node, lambda each: each.meta["tensor_meta"])
            call = OpCall(node.target, *values)
            assert axes_of(call) or all(each.numel < 100 for each in call.inputs), call


def placeholder(graph, value):
    node = graph.placeholder(f"input_{len(graph.nodes)}")
    node.meta["tensor_meta"] = value
    return node


def linearised(graph, call, wanted, form):
    given = substitute((call.args, call.kwargs), TensorMetadata, lambda value: placeholder(graph, value))
    return linearise(Site(Emitter(graph), call, *given, wanted, form))


@pytest.mark.parametrize("name", NAMES)
def test_a_derivative_is_priced_for_cuda_with_no_card(name):
    arguments, cuda = split(made(torch.bfloat16, "cpu")[name]), torch.device("cuda", 0)
    wanted = tuple(each.requires_grad for each in instances(arguments, torch.Tensor))
    values = substitute(arguments, torch.Tensor, lambda each: TensorMetadata.of(each)._replace(device=cuda))
    for form in Form:
        graph, call = fx.Graph(), OpCall(operator_of(name), *values)
        if (found := linearised(graph, call, wanted, form)) is None:
            assert all(taped_attention(call, wanted))
            continue
        result, *others = instances(found.result, fx.Node)
        gradients = found.pull_back([placeholder(graph, result.meta["tensor_meta"]), *[None] * len(others)])
        graph.output(gradients)
        assert {each.meta["tensor_meta"].device for each in gradients if each} == {cuda}
        analyse(graph, cuda)


@pytest.mark.parametrize(
    "name", ["relu", "elu", "gelu", "log_softmax.int widened", "linear", "dropout", "mean.dim"]
)
def test_a_cotangent_may_have_any_strides(name, device):
    (source, *rest), op = made(torch.float32, device)[name], operator_of(name)
    tensors, dense = list(instances((source, rest), torch.Tensor)), torch.randn_like(op(source, *rest))
    turned = dense.transpose(0, -1).contiguous().transpose(0, -1)
    for seed in (turned, dense[..., :1].expand_as(dense)):
        graph, call = fx.Graph(), OpCall(op, substitute((source, *rest), torch.Tensor, TensorMetadata.of))
        found = linearised(graph, call, (True,) * len(tensors), Form.PLANNED)
        graph.output(gradients := found.pull_back([placeholder(graph, TensorMetadata.of(seed))]))
        torch.manual_seed(0)
        expected = torch.autograd.grad(op(source, *rest), tensors, seed)
        torch.manual_seed(0)
        for ours, theirs, node in zip(run(graph, *tensors, seed), expected, gradients, strict=True):
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
            assert has_strides(node.meta["tensor_meta"], ours.stride())


@pytest.mark.parametrize(
    ("ranges", "sums"),
    [
        ([(5, 7), (2, 5), (0, 2)], 0),
        ([(1, 3), (3, 6)], 0),
        ([(0, 2), (5, 7), (2, 5)], 2),
        ([(0, 4), (3, 7)], 1),
    ],
)
def test_the_gradients_of_adjacent_slices_are_joined(ranges, sums):
    graph, total, expected = fx.Graph(), None, torch.zeros(3, 7, 7)
    seeds = [torch.randn(3, stop - start, 7) for start, stop in ranges]
    nodes = [placeholder(graph, TensorMetadata.of(seed)) for seed in seeds]
    for (start, stop), seed, node in zip(ranges, seeds, nodes, strict=True):
        gradient = Emitter(graph)(aten.constant_pad_nd.default, node, [0, 0, start, 7 - stop])
        total = added(Emitter(graph), total, gradient) if total else gradient
        expected[:, start:stop] += seed
    graph.output(total)
    assert torch.equal(run(graph, *seeds), expected) and targets(graph).count(aten.add.Tensor) == sums


def test_a_loss_on_transposed_scores_is_as_accurate_as_eager():
    scores, labels = (torch.randn(211, 307) * 5).T.requires_grad_(), torch.randint(211, (307,))
    op = aten.cross_entropy_loss.default
    ours = run(derivative_graph(op, (scores, labels), {}, Form.PLANNED), scores, labels, torch.ones(()))[1][0]
    eager, exact = (torch.autograd.grad(op(each, labels), each)[0] for each in (scores, scores.double()))
    assert (ours - exact).norm() <= 2 * (eager - exact).norm()


def test_complex_numbers():
    def z(*shape):
        return torch.randn(shape, dtype=torch.complex128, requires_grad=True)

    for op, *args in [(aten.mul.Tensor, z(5, 7), z(7)), (aten.matmul.default, z(5, 7), z(7, 3))]:
        check_derivative(op, *args)


def test_a_tensor_that_is_passed_three_times_has_three_gradients():
    x = torch.randn(3, 7, 5, dtype=torch.float64)
    args = (x.clone().requires_grad_(), x.clone().requires_grad_(), x)
    graph = derivative_graph(operator_of(SDPA), args, {}, Form.PLANNED, one_node=True)
    expected = torch.autograd.grad(operator_of(SDPA)(*args), args[:2], x)
    torch.testing.assert_close(run(graph, x, x)[1][:2], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_gives_the_same_bits_and_keeps_a_byte(dtype, device):
    x = torch.randn(67, 131, dtype=dtype, device=device).T.requires_grad_()
    graph = check_derivative(aten.dropout.default, x, 0.1, True, tolerance=0)
    (scaling,) = graph.find_nodes(op="call_function", target=aten.native_dropout_backward.default)[-1:]
    assert scaling.args[1].meta["tensor_meta"].dtype == torch.bool


@pytest.mark.parametrize("shape", [(20011,), (1, 20011), (20011, 1), (7, 53, 59)])
def test_a_divided_dropout_draws_only_keys(shape, device):
    x = torch.ones(shape, device=device, requires_grad=True)
    graph = derivative_graph(aten.dropout.default, (x, 0.25, True), {}, Form.DIVIDED)
    assert torch.ops.snugfit.keyed_mask.default in targets(graph)
    (result,), (gradient,) = run(graph, x, x)
    assert torch.equal(result, gradient) and result.unique().tolist() == pytest.approx([0, 4 / 3])
    assert result.mean().item() == pytest.approx(1, abs=0.03)
    assert not torch.equal(result, run(graph, x, x)[0][0])


def test_a_divided_attention_with_a_mask_is_spelled_out(device):
    args, kwargs = split(made(torch.float32, device)[f"{SDPA} cpu"])
    op, tensors = operator_of(SDPA), list(instances(args, torch.Tensor))
    graph, seed = derivative_graph(op, args, kwargs, Form.DIVIDED), torch.randn_like(args[0])
    assert aten._safe_softmax.default in targets(graph)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.autograd.grad(op(*args, **kwargs), tensors[:3], seed)
    torch.testing.assert_close(run(graph, *tensors, seed)[1][:3], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["cpu", "cpu grouped"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_taped_attention_needs_no_more_than_predicted(name, dtype, device):
    args, kwargs = split(made(dtype, device)[f"{SDPA} {name}"])
    op, tensors, seed = operator_of(SDPA), list(instances(args, torch.Tensor)), torch.randn_like(args[0])
    call = OpCall(op, *substitute((args, kwargs), torch.Tensor, TensorMetadata.of))
    if attention_backend(call) == "math":
        pytest.skip("no fused kernel takes this call")
    saved, backward = taped_attention(call, [each.requires_grad for each in tensors])
    wanted, result = [each for each in tensors if each.requires_grad], op(*args, **kwargs)
    with snugfit.watch(device=device) as usage:
        torch.autograd.grad(result, wanted, seed)
    sizes = [*backward, *(each.nbytes for each in wanted)]
    assert saved and usage.peak_bytes <= sum(hardware(seed.device).rounded(size) for size in sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 4), (torch.float32, 16), (torch.bfloat16, 12)])
def test_a_tape_is_predicted_closely(dtype, width, masked):
    operands = [torch.randn(4, 8, 4099, width, device="cuda", dtype=dtype).requires_grad_() for _ in range(3)]
    mask = torch.rand(4099, 4099, device="cuda") > 0.1 if masked else None
    call = OpCall(operator_of(SDPA), substitute((*operands, mask), torch.Tensor, TensorMetadata.of))
    if attention_backend(call) == "math":
        pytest.skip("no fused kernel takes this call")
    saved, backward = (
        sum(hardware(operands[0].device).rounded(size) for size in part)
        for part in taped_attention(call, [True, True, True, False])
    )
    before = torch.cuda.memory_allocated()
    result = call.op(*operands, mask)
    kept, seed = torch.cuda.memory_allocated() - before - result.nbytes, torch.randn_like(result)
    assert kept - 2**20 <= saved <= 1.1 * kept + 6 * 2**20
    with snugfit.watch(backward + 3 * hardware(seed.device).rounded(seed.nbytes), device="cuda"):
        torch.autograd.grad(result, operands, seed)


def _inside_a_backward_pass(function):
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: function() and None)
    (x * 2).backward()


def _refuse(tensor):
    raise AssertionError("a hook of the user's saw a meta tensor")


@pytest.mark.filterwarnings("ignore:Anomaly")
@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: torch.autograd.graph.saved_tensors_hooks(_refuse, _refuse),
        torch.autograd.detect_anomaly,
        None,
    ],
)
def test_tracing_ignores_the_callers_state(context):
    args, state = (torch.randn(5, 7, requires_grad=True), 0.3, True), torch.get_rng_state()
    found = []

    def trace():
        recording._recorded.cache_clear()
        found.append(targets(derivative_graph(aten.alpha_dropout.default, args, {}, Form.PLANNED)))

    trace()
    with context() if context else contextlib.nullcontext():
        trace() if context else _inside_a_backward_pass(trace)
    assert found[0] == found[1] and torch.equal(state, torch.get_rng_state())


def test_what_cannot_be_traced_is_declined():
    x, index = torch.randn(5, 7, requires_grad=True), torch.tensor([1, 2])
    for op, *args in [
        (aten.embedding.default, x, index, -1, False, True),
        (aten.masked_select.default, x, x > 0),
        (aten.as_strided.default, x, [2, 2], [1, 3]),
        (aten.rrelu.default, x, 0.1, 0.3, True),
        (aten.linalg_inv.default, torch.eye(3, requires_grad=True)),
    ]:
        with pytest.raises(AssertionError, match="has no derivative"):
            derivative_graph(op, args, {}, Form.PLANNED)


def test_an_infinite_score_in_an_ignored_row_or_another_class_is_harmless():
    scores = torch.randn(5, 7, dtype=torch.float64)
    scores[:, 0] = -math.inf
    for each in (scores, scores.T.contiguous().T):
        check_derivative(
            aten.cross_entropy_loss.default, each.requires_grad_(), torch.tensor([1, -100, 3, 4, 2])
        )
