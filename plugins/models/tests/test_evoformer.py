import pytest
import torch
import torch.nn.functional as F

from snugfit_models import Evoformer
from snugfit_models._plugin import snugfit_model_source


@pytest.fixture
def block():
    torch.manual_seed(0)
    return Evoformer(width=12, pair_width=10).double()


def inputs(sequences=3, residues=5):
    return torch.randn(2, sequences, residues, 12).double(), torch.randn(2, residues, residues, 10).double()


@pytest.mark.parametrize(("sequences", "residues"), [(3, 5), (1, 7), (4, 4), (2, 1)])
def test_outputs_have_the_shapes_of_the_inputs_which_stay_unchanged(block, sequences, residues):
    args = inputs(sequences, residues)
    copies = [arg.clone() for arg in args]
    assert [out.shape for out in block(*args)] == [arg.shape for arg in args]
    assert all(map(torch.equal, args, copies))


def test_reordering_sequences_and_residues_reorders_the_outputs(block):
    node, pair = inputs()
    s, r = torch.tensor([2, 0, 1]), torch.tensor([3, 0, 4, 2, 1])

    def reorder(node, pair):
        return node[:, s][:, :, r], pair[:, r][:, :, r]

    torch.testing.assert_close(block(*reorder(node, pair)), reorder(*block(node, pair)))


def test_attention_matches_torchs_own(block):
    attention, x, bias = block.row.attention, inputs()[0], torch.randn(2, 8, 5, 5).double()
    q, k, v = (f(x).view(2, 3, 5, 8, 32).transpose(2, 3) for f in (attention.q, attention.k, attention.v))
    mixed = F.scaled_dot_product_attention(q, k, v, bias[:, None]).transpose(2, 3).flatten(3)
    torch.testing.assert_close(attention(x, bias), attention.out(mixed * attention.gate(x).sigmoid()))


def test_every_parameter_reaches_an_output(block):
    sum(out.square().sum() for out in block(*inputs())).backward()
    assert [name for name, p in block.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_the_source_builds_a_model_and_inputs_on_the_default_device(where):
    source = snugfit_model_source("evoformer")
    with torch.device(where):
        model = source.build()
        args, kwargs = source.make_inputs({**source.sizes, "residues": 3})
    node, pair = model(*args, **kwargs)
    assert (node.shape, pair.shape, pair.device.type) == ((1, 32, 3, 256), (1, 3, 3, 128), where)


def test_other_names_are_left_to_other_plugins():
    assert snugfit_model_source("hf:gpt2") is None
