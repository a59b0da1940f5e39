"""Small models in float64, with awkward sizes and random weights, and their comparison with dense ones."""

import functools

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from snugfit._call.call import Call


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (
            nn.Conv2d(width, width, 3, padding=1),
            nn.Conv2d(width, width, 3, 1, 1, groups=3),
        )
        self.norm1, self.norm2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x):
        out = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        out += x
        return out.relu_()


def resnet(rows):
    stem = nn.Conv2d(3, 6, 3, 2, bias=False), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*stem, Residual(6), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 7))
    return model, {"input": torch.randn(rows, 3, 13, 13, dtype=torch.float64, requires_grad=True)}


class Norm(nn.RMSNorm):
    """Llama's, without its detour through float32."""

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def _language(model, rows):
    tokens = torch.randint(23, (rows, 6))
    return model, {"input_ids": tokens, "use_cache": False}


def gpt2(rows):
    from transformers import GPT2Config, GPT2LMHeadModel

    plain = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0)
    config = GPT2Config(vocab_size=23, n_positions=8, n_embd=12, n_layer=1, n_head=3, **plain)
    return _language(GPT2LMHeadModel(config), rows)


def llama(rows):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=23, num_hidden_layers=1, pad_token_id=9, **sizes))
    for name in [name for name, _ in model.named_modules() if name.endswith("norm")]:
        model.set_submodule(name, Norm(16))
    return _language(model, rows)


def evoformer(rows):
    from snugfit_models import Evoformer

    inputs = {"node": torch.randn(1, rows, 5, 16).double(), "pair": torch.randn(1, 5, 5, 8).double()}
    return Evoformer(16, 8), inputs


class Masked(nn.Module):
    """An addend with infinities, a norm that is called twice, and a loss with ignored labels."""

    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(6, 2), nn.BatchNorm1d(6)

    def forward(self, x, labels):
        mask = torch.ones(len(x), len(x), dtype=torch.bool, device=x.device).triu(1)
        y = self.attention(x, x, x, attn_mask=mask)[0].flatten(0, 1)
        return nn.functional.cross_entropy(self.norm(self.norm(y).sin()), labels, ignore_index=2)


def masked(rows):
    return Masked(), {"x": torch.randn(rows, 3, 6).double(), "labels": torch.randint(6, (3 * rows,))}


def build(family, rows=5, device="cpu"):
    torch.manual_seed(0)
    model, inputs = globals()[family](rows)
    for weight in model.double().parameters():
        nn.init.normal_(weight, std=0.3)
    return model.to(device), {k: v.to(device) if torch.is_tensor(v) else v for k, v in inputs.items()}


def tensors_of(result):
    return Call(None, [result], {}).tensors


def loss_of(result):
    return sum(whole(each).sin().sum() for each in tensors_of(result))


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.device_mesh.device_type == "cpu":
        return tensor.full_tensor()
    # Over gloo, full_tensor crashes on CUDA tensors.
    layout = {"run_check": False, "shape": tensor.shape, "stride": tensor.stride()}
    mesh = _on_host(tensor.device_mesh.shape)
    return DTensor.from_local(tensor.to_local().cpu(), mesh, tensor.placements, **layout).full_tensor().cuda()


@functools.cache
def _on_host(shape):
    return init_device_mesh("cpu", shape)


def outcome(model, inputs):
    """The results, and after a backward pass the gradients and the buffers."""
    model.zero_grad()
    inputs = {
        k: v.detach().requires_grad_(v.requires_grad) if torch.is_tensor(v) else v for k, v in inputs.items()
    }
    result = model(**inputs)
    if torch.is_grad_enabled():
        loss_of(result).backward()
    learners = [*model.named_parameters(), *((k, v) for k, v in inputs.items() if torch.is_tensor(v))]
    for name, each in learners:
        assert not isinstance(each.grad, DTensor) or each.grad.placements == each.placements, name
    gradients = {name: whole(each.grad) for name, each in learners if each.grad is not None}
    return list(map(whole, tensors_of(result))), gradients, dict(model.named_buffers())


def assert_same(sharded, dense, inputs, tolerance=1e-10):
    assert_close(outcome(sharded, inputs), outcome(dense, inputs), atol=tolerance, rtol=tolerance)
