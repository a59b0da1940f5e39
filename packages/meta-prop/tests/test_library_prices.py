"""Convolution and attention, measured under torch's settings, and worked out for other cards."""

import pytest
import torch
import torch.nn.functional as F

import snugfit
from library_calls import BACKENDS, MODES, LibraryCall, attentions, convolutions, settings
from snugfit._graph import layouts
from snugfit._hardware.cards import CARDS, assuming
from snugfit.plugin import OpCall, TensorMetadata

MIB = 2**20
SDPA = torch.ops.aten.scaled_dot_product_attention.default


def too_low(calls):
    sizes = ((call.label, call.predicted(), call.measured()) for call in calls)
    return [(label, predicted, measured) for label, predicted, measured in sizes if predicted < measured]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_convolutions_take_no_more_than_their_price(mode):
    with settings(mode):
        assert too_low(call for seed in range(25) for call in convolutions(seed, "cuda")) == []


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "deterministic"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_takes_no_more_than_its_price(backend, mode):
    with settings(mode, backend):
        assert too_low(call for seed in range(12) for call in attentions(seed, "cuda")) == []


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES[:4])
@pytest.mark.parametrize("shape", [(8, 512, 14, 14), (1, 256, 28, 28), (1, 16, 46, 40, 36)], ids=str)
def test_the_price_is_that_of_the_engine_that_cudnn_chooses(shape, mode):
    """With TF32 off, a small image with many channels may get an FFT whose workspace dwarfs it."""
    image = torch.zeros(shape, device="cuda")
    weight = image.new_zeros(shape[1], shape[1], *[3] * (len(shape) - 2))
    convolve = F.conv2d if len(shape) == 4 else F.conv3d
    call = LibraryCall("", lambda *tensors: convolve(*tensors, padding=1), (image, weight))
    with settings(mode):
        predicted, measured = call.predicted(), call.measured()
    assert measured <= predicted <= measured + 3 * MIB


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("image", "weight", "stride", "dilation"),
    [
        ((1, 16, 28, 31), (48, 1, 3, 3), 3, 2),
        ((1, 8, 21, 45), (128, 1, 5, 5), 2, 1),
        ((1, 64, 40, 33), (32, 2, 2, 2), 1, 1),
        ((1, 32, 28, 14), (128, 1, 3, 3), 2, 1),
        ((2, 32, 32, 12), (32, 1, 5, 5), 1, 2),
        ((2, 32, 39, 48), (512, 1, 5, 5), 3, 1),
        ((1, 3, 13, 11, 13), (3, 1, 5, 5, 5), 2, 2),
        ((1, 16, 10, 10, 13), (16, 1, 3, 3, 3), 1, 1),
    ],
    ids=str,
)
def test_the_cpu_pads_each_of_many_small_groups(image, weight, stride, dilation, dtype):
    x = torch.zeros(image, dtype=dtype).movedim(1, -1).contiguous().movedim(-1, 1)
    w, rank = torch.zeros(weight, dtype=dtype), len(image) - 2
    rest = None, [stride] * rank, [0] * rank, [dilation] * rank, False, [0] * rank, image[1] // weight[1]
    y, backward = torch.convolution(x, w, *rest), torch.ops.aten.convolution_backward
    calls = [LibraryCall("result", lambda *tensors: torch.convolution(*tensors, *rest), (x, w))]
    for mask in ([True, False, False], [False, True, False]):
        calls.append(LibraryCall(str(mask), lambda *each, mask=mask: backward(*each, *rest, mask), (y, x, w)))
    assert too_low(calls) == []


def test_a_complex_convolution_holds_three_real_ones(device):
    shapes = (2, 16, 256, 256), (16, 16, 3, 3)
    call = LibraryCall("", F.conv2d, tuple(torch.zeros(n, dtype=torch.cfloat, device=device) for n in shapes))
    assert call.measured() <= call.predicted() <= 1.5 * call.measured()


def spelled_out(device):
    def r(*shape):
        return torch.zeros(shape, device=device)

    query, key, turned = r(2, 4, 300, 32), r(2, 4, 900, 32), r(2, 900, 4, 32).transpose(1, 2)
    return {
        "plain": ((query, key, key), {}),
        "one query": ((query[:, :, :1], turned, turned), {}),
        "grouped": ((query[:, :, :1], turned[:, :2], turned[:, :2]), {"enable_gqa": True}),
        "broadcast": ((query[:, :, :9], key[:1], key[:1]), {}),
        "causal": ((r(1, 700, 16),) * 3, {"is_causal": True}),
        "dropout": ((query, key, key), {"dropout_p": 0.1}),
        "masked": ((query, key, r(2, 4, 900, 512), r(2, 1, 300, 900) == 0), {}),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", spelled_out("meta"))
def test_the_math_kernels_price_is_close_to_its_peak(name, dtype, device):
    """It decides what a card with no fused kernel needs."""
    tensors, options = spelled_out(device)[name]
    tensors = tuple(each.to(dtype) if each.is_floating_point() else each for each in tensors)
    call = LibraryCall(name, lambda *each: F.scaled_dot_product_attention(*each, **options), tensors)
    with settings("default", "math"):
        predicted, measured = call.predicted(), call.measured()
    assert measured <= predicted <= 1.25 * measured + 8 * MIB * (device == "cuda")


def attention(card, heads, queries, keys, width, dtype=torch.bfloat16, trains=False, **options):
    tensors = [
        torch.empty(1, heads, length, width, dtype=dtype, device="meta", requires_grad=trains)
        for length in (queries, keys, keys)
    ]
    call = LibraryCall("", lambda *each: F.scaled_dot_product_attention(*each, **options), tuple(tensors))
    return call.predicted(card=card)


@pytest.mark.parametrize(
    ("card", "heads", "splits"),
    [
        *[("RTX3060", 8, 6), ("RTX3090", 8, 18), ("H100", 8, 29), ("RTX5090", 8, 32)],
        *[
            ("RTX3060", 128, 0),
            ("RTX3090", 128, 5),
            ("RTX4090", 192, 4),
            ("H100", 256, 0),
            ("RTX5090", 256, 5),
        ],
    ],
)
def test_flash_attention_splits_the_keys_as_torch_does_on_that_card(card, heads, splits):
    """`splits` is what torch's `num_splits_heuristic` gives for 256 tiles of keys, or 0 for one part."""
    result = heads * 64 * 256
    least = 2 * result + splits * 4 * result
    assert least <= attention(card, heads, 64, 16384, 256) <= 1.01 * least + 2 * MIB


@pytest.mark.parametrize(
    ("card", "dtype", "is_fused"),
    [("T4", torch.bfloat16, False), ("T4", torch.float16, True), ("A10", torch.bfloat16, True)],
)
@pytest.mark.parametrize("trains", [False, True])
def test_a_card_from_before_ampere_holds_bfloat16_scores_whole(card, dtype, is_fused, trains):
    scores = 8 * 4096 * 4096 * 4
    peak = attention(card, 8, 4096, 4096, 64, dtype, trains, is_causal=True)
    assert peak < scores / 4 if is_fused else peak > 2 * scores


def described(heads, width):
    tensor = torch.empty(1, heads, 2048, width, dtype=torch.bfloat16, device="meta")
    return TensorMetadata.of(tensor)._replace(device=torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("card", "width", "dropout", "expected"),
    [
        *[(card, 224, 0.0, "efficient") for card in ("RTX3090", "RTX4090", "RTX5090")],
        *[("L4", 256, 0.1, "efficient"), ("L4", 256, 0.0, "flash"), ("L4", 192, 0.1, "flash")],
        *[("A100-40GB", 224, 0.0, "flash"), ("H100", 256, 0.1, "flash")],
    ],
)
def test_gradients_rule_out_flash_attention_for_wide_heads_on_some_cards(card, width, dropout, expected):
    call = OpCall(SDPA, (*[described(8, width)] * 3, None, dropout))
    with assuming(CARDS[card]):
        assert layouts.attention_backend(call) == "flash"
        assert layouts.attention_backend(call, [False, True, False]) == expected


def test_grouped_wide_heads_are_then_trained_with_whole_scores():
    """The memory-efficient kernel takes no groups, so only the math kernel is left."""
    query, key = (torch.empty(1, n, 2048, 224, dtype=torch.bfloat16, device="meta") for n in (8, 2))
    tensors = query.requires_grad_(), key, key
    call = LibraryCall("", lambda *each: F.scaled_dot_product_attention(*each, enable_gqa=True), tensors)
    assert call.predicted(card="A100") < 8 * 2048 * 2048 * 4 < call.predicted(card="RTX 4090") / 2


def test_torch_is_told_which_inputs_require_a_gradient(device):
    """No fused kernel but the memory-efficient one, which the CPU lacks, gives a mask's gradient."""
    query = described(8, 64)._replace(device=torch.zeros(1, device=device).device)
    call = OpCall(SDPA, (query, query, query, described(8, 2048)._replace(device=query.device)))
    with torch.inference_mode(), settings("default", "flash" if device == "cpu" else "cudnn"):
        assert layouts._chosen_by_torch(call, [False] * 4) != "math"
        assert layouts._chosen_by_torch(call, [False, False, False, True]) == "math"


def test_deterministic_flash_attention_sums_the_querys_gradient_once_for_each_share_of_the_card():
    usual = attention("RTX3090", 2, 4096, 4096, 64, trains=True)
    with settings("deterministic"):
        deterministic = attention("RTX3090", 2, 4096, 4096, 64, trains=True)
    sums = 82 // 2 * 2 * 4096 * 64 * 4
    assert 4 * usual < sums < deterministic < sums + usual


def test_a_t4_unfolds_a_bfloat16_image():
    image, weight = torch.empty(1, 32, 256, 256, device="meta"), torch.empty(32, 32, 3, 3, device="meta")

    def peak(card, dtype):
        tensors = image.to(dtype), weight.to(dtype)
        return snugfit.estimate(F.conv2d, tensors, {"padding": 1}, card=card).peak_bytes

    assert max(peak("T4", torch.float16), peak("A10", torch.bfloat16)) < 9 * image.numel() * 2
    assert peak("T4", torch.bfloat16) > 10 * image.numel() * 2
