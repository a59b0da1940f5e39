"""`load_safetensors`, and the shards of a lazily built model."""

import json
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import snugfit
from snugfit._registry import manager
from snugfit_fx_tracing import LazyInitContext


class Model(nn.Module):
    base_model_prefix = "base"

    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(nn.Embedding(11, 7), nn.Linear(7, 7), nn.BatchNorm1d(7), nn.Linear(7, 1))
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.base[0].weight
        self.register_buffer("table", torch.arange(5) * 2, persistent=False)


def lazily(build=Model):
    torch.manual_seed(0)
    with LazyInitContext() as context:
        return context, build()


def state(without="head.weight"):
    return {
        name: each + torch.randint_like(each, 9)
        for name, each in Model().state_dict().items()
        if name != without
    }


def one_file(stored, folder):
    save_file(stored, folder / "model.safetensors")
    return folder / "model.safetensors"


def sharded(stored, folder):
    places = {name: f"part{at % 2}.safetensors" for at, name in enumerate(stored)}
    for file in set(places.values()):
        save_file({name: stored[name] for name in stored if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def no_prefix(stored, folder):
    return one_file({name.removeprefix("base."): each for name, each in stored.items()}, folder).parent


@pytest.mark.parametrize("without", ["head.weight", "base.0.weight"])
@pytest.mark.parametrize("save", [one_file, sharded, no_prefix])
def test_a_checkpoint_loads(save, without, tmp_path):
    stored = {name: each.half() if each.ndim == 2 else each for name, each in state(without).items()}
    context, model = lazily()
    context.load_safetensors(model, str(save(stored, tmp_path)))
    assert model.head.weight.is_meta
    loaded = context.lazy_init_parameters(model).state_dict()
    assert all(torch.equal(loaded[name], each.to(loaded[name].dtype)) for name, each in stored.items())
    assert model.head.weight is model.base[0].weight and model.head.weight.dtype == torch.float32
    assert model.table.tolist() == [0, 2, 4, 6, 8]


def test_a_checkpoint_is_read_one_tensor_at_a_time(tmp_path):
    path = one_file({f"{at}.weight": torch.full((512, 512), at + 1.0) for at in range(6)}, tmp_path)
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(6)))
    with snugfit.watch(device="cpu") as pointing:
        LazyInitContext().load_safetensors(model, path)
    with snugfit.watch(device="cpu") as reading:
        means = [make().mean().item() for make in manager().hook.snugfit_lazy_values(model=model).values()]
    assert means == [1, 2, 3, 4, 5, 6]
    assert pointing.peak_bytes < 1024 and 2**20 <= reading.peak_bytes < 1.1 * 2**20


def truncated(folder):
    part = sharded(state(), folder) / "part1.safetensors"
    part.write_bytes(part.read_bytes()[:-3])


BAD = {
    "base.3.bias is missing": lambda folder: one_file(state("base.3.bias"), folder),
    r"base.3.bias has shape \(1,\), but \(2,\)": lambda folder: one_file(
        state() | {"base.3.bias": torch.ones(2)}, folder
    ),
    "base.3.bias is torch.float32, but I8": lambda folder: one_file(
        state() | {"base.3.bias": torch.ones(1).char()}, folder
    ),
    "part1.safetensors cannot be read": truncated,
    "part0.safetensors cannot be read": lambda folder: (
        sharded(state(), folder) / "part0.safetensors"
    ).unlink(),
    "cannot be read as an index": lambda folder: (folder / "model.index.json").write_text("[]"),
    "deeper than the limit of 32": lambda folder: (folder / "model.index.json").write_text("[" * 5000),
    "holds neither": lambda folder: None,
}


@pytest.mark.parametrize(("message", "save"), BAD.items(), ids=range(len(BAD)))
def test_a_bad_checkpoint_is_refused_and_changes_nothing(message, save, tmp_path):
    save(tmp_path)
    context, model = lazily()
    with pytest.raises(snugfit.SnugfitError, match=message):
        context.load_safetensors(model, tmp_path)
    expected = context.lazy_init_parameters(lazily()[1]).state_dict()
    torch.testing.assert_close(context.lazy_init_parameters(model).state_dict(), expected, rtol=0, atol=0)


def test_what_only_reading_can_show_is_refused_then(tmp_path):
    context, model = lazily()
    context.load_safetensors(model, path := one_file(state(without=None), tmp_path))
    with pytest.raises(snugfit.SnugfitError, match="tied in the model, but differ"):
        context.lazy_init_parameters(model)
    path.unlink()
    with pytest.raises(snugfit.SnugfitError, match="has changed or gone"):
        context.lazy_init_parameters(model)


def test_without_safetensors_the_error_names_the_extra(tmp_path, monkeypatch):
    path, (context, model) = one_file(state(), tmp_path), lazily()
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(snugfit.SnugfitError, match=r"snugfit-fx-tracing\[safetensors\]"):
        context.load_safetensors(model, path)


@contextmanager
def as_rank(rank, world_size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield init_device_mesh("cpu", (world_size,))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("load", [False, True])
@pytest.mark.parametrize("world_size", [1, 3])
def test_each_rank_gets_its_shard_of_the_same_weights(world_size, load, tmp_path):
    from torch.distributed.fsdp import fully_shard

    path = one_file(state(), tmp_path)

    def made(mesh=None):
        context, model = lazily()
        if mesh:
            fully_shard(model.base[1], mesh=mesh)
            fully_shard(model, mesh=mesh)
        if load:
            context.load_safetensors(model, path)
        context.lazy_init_parameters(model)
        assert model.head.weight is model.base[0].weight and model.head.weight.requires_grad
        return model

    ranks = []
    for rank in range(world_size):
        with as_rank(rank, world_size) as mesh:
            ranks.append({name: each.to_local() for name, each in made(mesh).named_parameters()})
    for name, whole in made().named_parameters():
        assert torch.equal(torch.cat([rank[name] for rank in ranks]), whole), name
        assert all(rank[name].untyped_storage().nbytes() == rank[name].nbytes for rank in ranks)


@pytest.mark.parametrize("before_sharding", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: nn.init.zeros_(layer.weight),
        lambda layer: layer.weight.data.zero_(),
        lambda layer: layer.half().float(),
    ],
)
def test_a_change_around_sharding_is_refused(change, before_sharding):
    from torch.distributed.fsdp import fully_shard

    context, layer = lazily(lambda: nn.Linear(4, 4))
    with as_rank(0, 2) as mesh:
        steps = [lambda layer: fully_shard(layer, mesh=mesh), change]
        for step in steps[:: -1 if before_sharding else 1]:
            step(layer)
        with pytest.raises(snugfit.SnugfitError, match=r"^weight "):
            context.lazy_init_parameters(layer)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    manual = Path(__file__).parents[3] / "docs" / "lazy-init.md"
    monkeypatch.chdir(tmp_path)
    with as_rank(0, 2) as mesh:
        exec(
            "\n".join(re.findall(r"```py(?:thon)?\n(.*?)```", manual.read_text(), re.DOTALL)), {"mesh": mesh}
        )


@pytest.mark.pretrained
def test_distilgpt2_gives_the_logits_of_from_pretrained():
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    name, tokens = "distilbert/distilgpt2", torch.arange(7)[None]
    expected = AutoModelForCausalLM.from_pretrained(name)
    context, model = lazily(lambda: AutoModelForCausalLM.from_config(expected.config))
    context.load_safetensors(model, hf_hub_download(name, "model.safetensors"))
    with torch.no_grad():
        torch.testing.assert_close(
            context.lazy_init_parameters(model).eval()(tokens).logits, expected(tokens).logits
        )
