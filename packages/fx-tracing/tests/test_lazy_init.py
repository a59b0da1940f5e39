"""`LazyInitContext` and its hook, against the same constructors run eagerly."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import snugfit
from snugfit._registry import manager
from snugfit_fx_tracing import LazyInitContext

MIB = 2**20


def lazily(build, seed=0):
    torch.manual_seed(seed)
    with LazyInitContext() as context:
        return context, build()


def tensors(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def hook(model):
    return manager().hook.snugfit_lazy_values(model=model)


def values(model):
    return {name: make() for name, make in hook(model).items()}


def holding(tensor):
    module = nn.Module()
    module.register_buffer("value", tensor)
    return module


def grid():
    return torch.arange(35.0).reshape(5, 7)


def changed(change):
    def make():
        tensor = grid()
        change(tensor)
        return tensor

    return make


def read_between_writes():
    a = torch.ones(3)
    b = a * 2
    a.add_(b)
    return torch.cat([a, b, a.mul_(2)])


def real_input_that_changes_later():
    array = np.ones(3, dtype=np.float32)
    result = torch.ones(3) + torch.from_numpy(array)
    array[:] = 9
    return result


def statistics_of_a_trial_run():
    norm = nn.BatchNorm1d(7)
    norm(grid())
    return norm.running_var + norm.num_batches_tracked


def in_another_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return torch.arange(5) / 3 + torch.linspace(0, 1, 5)
    finally:
        torch.set_default_dtype(torch.float32)


def in_inference_mode():
    with torch.inference_mode():
        return grid().t().contiguous().to("cpu", torch.float64).add_(1)


EXACT = {
    "rotary": lambda: 1.0 / 10000 ** (torch.arange(0, 14, 2).float() / 14),
    "causal mask": lambda: torch.ones(5, 5, dtype=torch.bool).tril().view(1, 1, 5, 5),
    "literal": lambda: torch.tensor([[1, 2], [3, 5]]),
    "legacy literal": lambda: torch.Tensor([1, 2]) + torch.Tensor(2).fill_(3),
    "new_tensor": lambda: grid().new_tensor([4, 5]) + grid().new([1, 2]),
    "list of tensors": lambda: torch.tensor([grid().sum(), grid()[1, 1]]),
    "expanded": lambda: torch.arange(7).expand(3, -1),
    "slice": lambda: grid()[1:4, ::2].t(),
    "tolist": lambda: torch.tensor(torch.linspace(0, 0.3, 4).tolist()),
    "item": lambda: torch.full((int(grid()[0, 3]),), grid().max().item()),
    "numpy": lambda: torch.tensor(grid().numpy().sum(0).tolist()),
    "branch": lambda: grid() if grid().sum() > 3 and torch.equal(grid(), grid()) else -grid(),
    "shape from data": lambda: grid()[grid() > 30].long().repeat_interleave(torch.tensor([1, 0, 2, 1])),
    "several results": lambda: grid().flip(1).sort(1).indices,
    "complex": lambda: torch.polar(grid(), grid()).conj(),
    "bits": lambda: grid().view(torch.int32),
    "out": lambda: torch.add(grid(), 1, out=torch.empty(0)),
    "like": lambda: torch.ones_like(grid().t(), dtype=torch.int8) + grid().new_full((5,), 2),
    "device of another": lambda: torch.ones(3, device=grid().device).type_as(torch.arange(2)),
    "real to lazy": lambda: torch.from_numpy(np.arange(3.0)).to(grid()) + grid()[0, :3],
    "row": changed(lambda t: t[2].zero_()),
    "data": changed(lambda t: t.data[:, 1::2].mul_(-1)),
    "set data": changed(lambda t: setattr(t, "data", t.data * 2)),
    "set data from numpy": changed(lambda t: setattr(t, "data", torch.from_numpy(np.ones(3)))),
    "set scalar": changed(lambda t: t.__setitem__((1, slice(2, 4)), 0.5)),
    "set by list": changed(lambda t: t.__setitem__(([0, 3], [1, 2]), -1)),
    "set by mask": changed(lambda t: t.__setitem__(t > 20, 7)),
    "get by list": lambda: grid()[[3, 1]][:, [True] * 2 + [False] * 5][np.array([1, 0])],
    "write after cpu": changed(lambda t: t.cpu().to("cpu").neg_()),
    "transpose in place": changed(lambda t: t.t_().unsqueeze_(0)[0, 1].fill_(3)),
    "foreach": changed(lambda t: torch._foreach_mul_([t[0], t[3]], 2)),
    "set_": changed(lambda t: t.set_(t + 1)),
    "eye": changed(nn.init.eye_),
    "dirac": lambda: nn.init.dirac_(torch.empty(3, 2, 3)),
    "deepcopy": lambda: copy.deepcopy(grid()).add_(1),
    "rounding": lambda: (grid() / 3).bfloat16().float(),
    "read between writes": read_between_writes,
    "real input": real_input_that_changes_later,
    "trial run": statistics_of_a_trial_run,
    "default dtype": in_another_default_dtype,
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("make", EXACT.values(), ids=EXACT)
def test_a_computed_value_equals_eager(make):
    context, model = lazily(lambda: holding(make()))
    assert model.value.is_meta
    torch.testing.assert_close(values(model)["value"], make(), rtol=0, atol=0)
    torch.testing.assert_close(context.lazy_init_parameters(model).value, make(), rtol=0, atol=0)


RANDOM = {
    "trunc_normal": lambda t: nn.init.trunc_normal_(t, 1, 2, 0, 3),
    "orthogonal": lambda t: nn.init.orthogonal_(t, 3),
    "sparse": lambda t: nn.init.sparse_(t, 0.4),
    "kaiming": nn.init.kaiming_uniform_,
    "data": lambda t: t.data.normal_(2, 3),
    "two draws": lambda t: torch.randn(t.shape) - torch.randn_like(t),
    "normal": lambda t: torch.normal(1.0, 2.0, t.shape) + torch.normal(t.zero_(), 3.0),
    "randint": lambda t: torch.randint(3, 90, t.shape).float(),
    "generator": lambda t: t.uniform_(generator=torch.Generator().manual_seed(1)),
}


@pytest.mark.parametrize("draw", RANDOM.values(), ids=RANDOM)
def test_a_draw_has_eagers_distribution(draw):
    _, model = lazily(lambda: holding(draw(torch.empty(701, 31))))
    state, expected = torch.get_rng_state(), draw(torch.empty(701, 31))
    torch.set_rng_state(state)
    value, levels = values(model)["value"], torch.linspace(0.02, 0.98, 9)
    assert (value.quantile(levels) - expected.quantile(levels)).abs().max() < 0.1 * expected.std()
    assert torch.equal(value, values(model)["value"])
    assert torch.equal(state, torch.get_rng_state())


def small():
    model = nn.Sequential(nn.Embedding(11, 7, padding_idx=2), nn.Linear(7, 7), nn.BatchNorm1d(7))
    model.extend([copy.deepcopy(model[1]), nn.Linear(7, 11)])
    model[4].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    return model


def test_values_depend_on_the_seed_and_not_on_the_order():
    context, model = lazily(small)
    backwards = {name: make() for name, make in reversed(hook(lazily(small)[1]).items())}
    torch.manual_seed(5)
    context.lazy_init_parameters(model[3])
    torch.testing.assert_close(tensors(context.lazy_init_parameters(model)), backwards, rtol=0, atol=0)
    assert not torch.equal(values(lazily(small, seed=1)[1])["1.weight"], model[1].weight)


def test_parameters_stay_the_same_plain_objects(device):
    context, model = lazily(small)
    before, calls = tensors(model), []
    assert {type(each) for each in before.values()} == {nn.Parameter, torch.Tensor}
    assert not any(vars(each) or weakref.getweakrefs(each) for each in before.values())
    model[1].weight.register_hook(calls.append)
    assert context.lazy_init_parameters(model, device) is model
    assert all(each is before[name] and each.device.type == device for name, each in tensors(model).items())
    assert model[4].weight is model[0].weight
    assert not model[0].weight[2].any()
    assert torch.equal(model[3].weight, model[1].weight)
    assert model[3].weight.data_ptr() != model[1].weight.data_ptr()
    assert vars(model[1]).keys() == vars(nn.Linear(1, 1)).keys()
    model(torch.arange(5, device=device)).square().sum().backward()
    assert len(calls) == 1 and model[1].bias.grad is None and model[1].weight.grad.any()


def test_attributes_and_views_are_made_and_real_tensors_left():
    def build():
        model = nn.LSTM(3, 5)
        model.row, model.tables = model.weight_hh_l0.detach()[1], {"a": [torch.arange(3)]}
        return model

    context, model = lazily(build)
    model.real = nn.Parameter(real := torch.ones(2))
    context.lazy_init_parameters(model)(torch.ones(2, 3))
    assert model.row.data_ptr() == model.weight_hh_l0[1].data_ptr()
    assert model.tables["a"][0].tolist() == [0, 1, 2] and model.real.data_ptr() == real.data_ptr()


def test_a_parametrisation_is_recorded():
    context, model = lazily(lambda: nn.utils.parametrizations.orthogonal(nn.Linear(5, 5)))
    weight = context.lazy_init_parameters(model).weight
    torch.testing.assert_close(weight @ weight.T, torch.eye(5))


def test_building_takes_no_memory_and_a_value_only_its_own():
    def build():
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(6)))
        nn.init.trunc_normal_(model[0].weight)
        nn.init.orthogonal_(model[1].weight)
        model[2].weight.data.copy_(torch.randn(8, 512, 512).sum(0))
        for layer in model[:3]:
            nn.init.normal_(layer.weight)  # What came before is dead work.
        return model

    with snugfit.watch(device="cpu") as building:
        context, model = lazily(build)
    with snugfit.watch(device="cpu") as one:
        hook(model)["2.weight"]()
    with snugfit.watch(device="cpu") as whole:
        context.lazy_init_parameters(model)
    assert building.peak_bytes < 0.01 * MIB
    assert MIB <= one.peak_bytes < 1.1 * MIB
    assert 6 * MIB <= whole.peak_bytes < 6.1 * MIB


def set_data(model):
    model[1].weight.data = model[1].weight.data * 2


def replace(model):
    model[1].weight = nn.Parameter(model[1].weight * 2)


def write_through_a_data_tie(model):
    other = model[3].weight.detach()
    model[1].weight.data = other
    model[3].weight = None
    other.zero_()


CHANGES = {
    "init": lambda model: nn.init.zeros_(model[1].weight),
    "data": lambda model: model[1].weight.data.zero_(),
    "view of data": lambda model: model[1].weight.data[2].fill_(1),
    "skipped on meta": lambda model: nn.init.orthogonal_(model[1].weight),
    "dtype": lambda model: model[1].bfloat16(),
    "set data": set_data,
    "replace": replace,
    "data tie": write_through_a_data_tie,
    "state dict": lambda model: model[1].load_state_dict({"weight": torch.ones(7, 7)}, strict=False),
}


@pytest.mark.filterwarnings("ignore:for weight")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_refused_outside_the_context_and_honoured_inside(change):
    context, model = lazily(small)
    change(model)
    with context:
        model[1].weight.data.add_(0)
    for use in (hook, context.lazy_init_parameters):
        with pytest.raises(snugfit.SnugfitError, match=r"1\.weight was .* outside LazyInitContext"):
            use(model)
    assert all(each.is_meta for each in tensors(model).values())

    context, model = lazily(small)
    before = values(model)["1.weight"]
    with context:
        change(model)
    assert not torch.equal(context.lazy_init_parameters(model)[1].weight.float(), before)


@pytest.mark.parametrize("lose", [copy.deepcopy, nn.Module.half])
def test_initialisers_do_not_stand_in_for_lost_recipes(lose):
    with pytest.raises(snugfit.SnugfitError, match="weight was made, copied or converted outside"):
        hook(lose(lazily(lambda: nn.Linear(3, 3))[1]))


def test_an_attribute_with_no_recipe_is_refused():
    context, model = lazily(small)
    model[2].scale = model[2].running_var * 2
    with pytest.raises(snugfit.SnugfitError, match=r"^2\.scale was made"):
        context.lazy_init_parameters(model)


def test_a_later_tie_view_or_truncated_normal_is_honoured():
    context, model = lazily(small)
    model[1].weight = nn.Parameter(model[3].weight.t())
    model[1].bias = model[3].bias
    nn.init.trunc_normal_(model[3].weight, 5, 1, 4, 6)
    context.lazy_init_parameters(model)
    assert model[1].bias is model[3].bias and model[3].weight.min() >= 4
    assert torch.equal(model[1].weight, model[3].weight.t())


def test_functions_outlive_the_model_and_nothing_else_does():
    _, model = lazily(small)
    made, expected = hook(model), values(model)
    storage = weakref.ref(model[1].weight.untyped_storage())
    model.to_empty(device="cpu")
    del model
    gc.collect()
    assert storage() is None
    torch.testing.assert_close({name: make() for name, make in made.items()}, expected, rtol=0, atol=0)


def test_a_module_imported_by_the_constructor_keeps_real_constants(tmp_path, monkeypatch):
    (tmp_path / "lazy_constants.py").write_text("import torch\nTABLE = torch.arange(3) + torch.tensor(1)")
    monkeypatch.syspath_prepend(tmp_path)
    with LazyInitContext():
        import lazy_constants
    assert lazy_constants.TABLE.tolist() == [1, 2, 3]


def test_other_code_still_compiles_and_the_patches_go_with_the_model():
    _, model = lazily(small)
    double = torch.compile(lambda x: x if (x + 1).is_meta else x.data * 2, backend="eager", fullgraph=True)
    assert double(torch.ones(1)) == 2
    del model
    gc.collect()
    assert not {"data", "is_meta"} & vars(torch.Tensor).keys()


def test_an_error_in_the_constructor_ends_the_recording():
    with pytest.raises(RuntimeError, match="size"), LazyInitContext():
        torch.ones(3) @ torch.ones(4)
    assert not torch.ones(1).is_meta


def test_estimate_sees_a_lazy_model_as_it_does_a_real_one():
    context, model = lazily(small)
    lazy = snugfit.estimate(model, (torch.arange(5),))
    assert lazy == snugfit.estimate(context.lazy_init_parameters(model), (torch.arange(5),))


def test_a_plain_meta_model_gets_its_initialisers_values_and_is_left_alone():
    with torch.device("meta"):
        model = small().append(nn.MultiheadAttention(8, 2))
    before, made = tensors(model), values(model)
    assert made.keys() == before.keys()
    assert all(each is before[name] and each.is_meta for name, each in tensors(model).items())
    assert not made["0.weight"][2].any() and made["0.weight"].std() > 0.7  # The embedding's, not the head's.
    assert made["2.running_var"].eq(1).all() and not made["5.out_proj.bias"].any()


def test_what_no_initialiser_fills_is_refused():
    class Gates(nn.Module):
        def __init__(self):
            super().__init__()
            self.whole, self.half_filled, self.scaled = (nn.Parameter(torch.ones(4)) for _ in range(3))

        def reset_parameters(self):
            for part in (*self.whole.chunk(2), self.half_filled[:2]):
                nn.init.ones_(part)
            self.scaled.data.mul_(2)

    with torch.device("meta"):
        model = Gates()
    with pytest.raises(snugfit.SnugfitError, match=r"^half_filled .*LazyInitContext.* goes for scaled\.$"):
        hook(model)


def language_model(name):
    import transformers

    sizes = {"num_hidden_layers": 1, "hidden_size": 48, "num_attention_heads": 2, "vocab_size": 101}
    config = transformers.AutoConfig.for_model(name, intermediate_size=64, pad_token_id=3, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def resnet(_):
    from torchvision.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=7, zero_init_residual=True)


def vit(name):
    import timm

    return timm.create_model(name, depth=2, embed_dim=48, img_size=32, drop_path_rate=0.1)


def assert_alike(made, model):
    """Constants are equal; draws have the same spread and the same rows of zeros."""
    eager, again = tensors(model()), tensors(model())
    assert made.keys() == eager.keys()
    for name, expected in eager.items():
        if torch.equal(expected, again[name]):
            assert torch.equal(made[name], expected), name
        else:
            assert abs(made[name].std() / expected.std() - 1) < 5 / expected.numel() ** 0.5, name
            assert torch.equal(made[name].any(-1), expected.any(-1)), name


@pytest.mark.parametrize(
    ("build", "name"),
    [
        *((language_model, name) for name in ("gpt2", "llama", "bert")),
        (resnet, ""),
        (vit, "vit_tiny_patch16_224"),
    ],
)
def test_a_library_model_gets_its_own_initialisation(build, name):
    context, model = lazily(lambda: build(name))
    assert all(each.is_meta for each in tensors(model).values())
    assert_alike(tensors(context.lazy_init_parameters(model)), lambda: build(name))
    if build is language_model:
        with torch.device("meta"):
            model = build(name)
        assert_alike(values(model), lambda: build(name))


def test_resizing_embeddings():
    context, model = lazily(lambda: language_model("gpt2"))
    before = values(model)["transformer.wte.weight"]
    with context:
        model.resize_token_embeddings(107, mean_resizing=False)
    assert torch.equal(values(model)["transformer.wte.weight"][:101], before)
    model.resize_token_embeddings(109, mean_resizing=False)
    with pytest.raises(snugfit.SnugfitError, match=r"transformer\.wte\.weight"):
        hook(model)
