"""A fitted model stands wherever the original did."""

import copy
import io
import pickle
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import snugfit

BUDGET = 1 << 20


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8))
        self.register_buffer("seen", torch.zeros(()))
        self.history = []

    @property
    def width(self):
        return self.net[0].out_features

    def forward(self, x):
        return self.net(x)

    def decode(self, x):
        return self.net(x * 2) + 1

    def remember(self, x):
        self.seen += len(x)
        self.history.append(self.net(x).mean())
        return self

    def export(self, x, path):
        with path.open("a") as file:
            file.write(f"{len(self.net(x))}\n")


def within_budget(function, *args, budget=BUDGET, **kwargs):
    with snugfit.watch(budget):
        return function(*args, **kwargs)


def test_state_and_attributes_are_the_models():
    fitted = snugfit.fit(model := Coder(), BUDGET)
    assert isinstance(fitted, Coder)
    assert list(fitted.state_dict()) == list(model.state_dict())
    assert list(map(id, fitted.parameters())) == list(map(id, model.parameters()))
    assert (repr(fitted), fitted.width, hasattr(fitted, "height")) == (repr(model), 512, False)
    fitted.load_state_dict(state := Coder().state_dict())
    assert_close(model.state_dict(), state)
    fitted.note, fitted.extra = "mine", nn.Linear(2, 2)
    assert model.note == "mine" and "extra.weight" in model.state_dict()
    del fitted.note
    assert not hasattr(model, "note")


def test_chained_calls_keep_the_budget():
    fitted, x = snugfit.fit(model := Coder(), BUDGET), torch.randn(1009, 8, dtype=torch.float64)
    assert fitted.eval().to(torch.float64).requires_grad_(False) is fitted
    assert not model.training
    assert_close(within_budget(fitted, x), model(x))


def test_hooks_on_the_fitted_model_run_once():
    fitted, x = snugfit.fit(model := Coder(), BUDGET), torch.randn(1009, 8)
    expected = model(x)
    with fitted.register_forward_hook(lambda module, args, out: out + 1):
        assert_close(within_budget(fitted, x), expected + 1)
        assert_close(within_budget(fitted.forward, x), expected)
    assert_close(within_budget(fitted, x), expected)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_a_copy_has_its_own_weights_and_the_same_budget(clone):
    fitted, x = snugfit.fit(model := Coder(), BUDGET), torch.randn(1009, 8)
    expected, other = fitted(x), clone(fitted)
    model.net[0].weight.zero_()
    assert_close(within_budget(other, x), expected)


def test_a_fitted_sequential_is_indexed():
    fitted = snugfit.fit(model := Coder().net, BUDGET)
    assert (len(fitted), fitted[0], list(fitted), len(fitted[:2])) == (3, model[0], list(model), 2)


def test_as_a_child_of_another_module():
    plain, x = nn.Sequential(Coder(), nn.Linear(8, 3)), torch.randn(1009, 8)
    parent = nn.Sequential(snugfit.fit(Coder(), BUDGET), nn.Linear(8, 3))
    parent.load_state_dict(plain.state_dict())
    assert [name for name, _ in parent.named_modules()] == [name for name, _ in plain.named_modules()]
    assert not parent.eval()[0].training
    for each in (parent, copy.deepcopy(parent), saved_and_loaded(parent), snugfit.fit(parent, BUDGET)):
        assert_close(within_budget(each, x, budget=BUDGET + (1 << 15)), plain(x))


def test_fitting_again_replaces_the_budget():
    model, x = Coder(), torch.randn(1009, 8)
    assert torch.equal(snugfit.fit(snugfit.fit(model, 1), "1GiB")(x), model(x))


def test_a_forward_replaced_by_its_fitted_self():
    model, x = Coder(), torch.randn(1009, 8)
    expected, model.forward = model(x), snugfit.fit(model.forward, BUDGET)
    assert_close([within_budget(model, x) for _ in range(2)], [expected] * 2)


def test_other_methods_are_budgeted():
    fitted, x = snugfit.fit(model := Coder(), BUDGET), torch.randn(1009, 8)
    assert_close(within_budget(fitted.decode, x), model.decode(x))
    assert_close(within_budget(fitted, x), model(x))


@pytest.mark.parametrize("budget", [BUDGET, 1 << 30])
def test_a_methods_side_effects_happen_once(budget, tmp_path):
    fitted, x = snugfit.fit(model := Coder(), budget), torch.randn(1009, 8)
    assert within_budget(fitted.remember, x, budget=budget).remember(x) is fitted
    assert_close((model.seen.item(), model.history), (2018.0, [model(x).mean()] * 2))
    with pytest.warns(UserWarning, match=r"export\(\).*a file is written"):
        within_budget(fitted.export, x, tmp_path / "rows", budget=budget)
    assert (tmp_path / "rows").read_text() == "1009\n"


def test_vae_decode_in_a_pipeline():
    from diffusers import AutoencoderKL, DiffusionPipeline

    class Pipeline(DiffusionPipeline):
        def __init__(self, vae):
            super().__init__()
            self.register_modules(vae=vae)

        def __call__(self, latents):
            latents = latents.to(self.device, self.vae.dtype) / self.vae.config.scaling_factor
            return self.vae.decode(latents, return_dict=False)[0]

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(block_out_channels=[16, 16], norm_num_groups=4, **blocks).eval()
    pipeline, latents = Pipeline(vae), torch.randn(4, 4, 23, 29)
    with snugfit.watch() as eager:
        expected = pipeline(latents)
    pipeline.vae = snugfit.fit(vae, budget := eager.peak_bytes * 2 // 3)
    assert_close(within_budget(pipeline.to("cpu"), latents, budget=budget), expected, atol=1e-4, rtol=1e-4)


def llama(layers):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 2003}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes)).eval()


def test_a_stock_model_sheds_its_logits():
    model, ids = llama(2), torch.randint(2003, (1, 509))
    result = within_budget(snugfit.fit(model, BUDGET, outputs=("loss",)), ids, labels=ids)
    expected = model(ids, labels=ids)
    assert isinstance(result, type(expected))
    assert_close([result.loss, result["loss"], result[0]], [expected.loss] * 3)
    for read in (lambda: result.logits, lambda: result["logits"], lambda: result[1], lambda: result[-1]):
        with pytest.raises(snugfit.SnugfitError, match="'logits' was not computed"):
            read()


def test_saving_a_fitted_transformer(tmp_path):
    model, ids = llama(1), torch.randint(2003, (1, 9))
    snugfit.fit(model, BUDGET).save_pretrained(tmp_path)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)


def test_a_planned_call_runs_no_more_python_for_more_layers(plugin):
    """Guards are checked in C loops, which keeps a call cheap. `benchmarks/overhead.py` times it."""

    class Instant:
        """Stands in for the operators, so that all the work that is left is snugfit's own."""

        @snugfit.plugin.hookimpl
        def snugfit_fit_graph(self, graph):
            module = torch.fx.GraphModule(nn.Module(), graph)
            module.forward = lambda *inputs: (loss,)
            return snugfit.plugin.FittedGraph(module, 0, 0.0)

    def functions_called(layers):
        fitted, events = snugfit.fit(llama(layers), BUDGET, outputs=("loss",)), []
        for _ in range(2):
            fitted(ids, labels=ids, use_cache=False)
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            result = fitted(ids, labels=ids, use_cache=False)
        finally:
            sys.setprofile(None)
        assert result.loss is loss
        return events.count("call")

    plugin(Instant())
    loss, ids = torch.zeros(()), torch.randint(2003, (1, 509))
    assert functions_called(12) == functions_called(2) < 1000
