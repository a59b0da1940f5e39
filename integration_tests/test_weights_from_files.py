"""A model on the meta device loads from safetensors files, and frozen weights can stay in them."""

import hashlib
import json
import os
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn, optim
from torch.testing import assert_close

import snugfit
from offload_models import Lora, engine_of, net, take_steps, tokens
from real_ranks import on_ranks
from snugfit import BudgetError, SnugfitError
from snugfit._errors import SnugfitWarning
from snugfit_elixir_chunk import load_training_state, save_training_state
from snugfit_elixir_chunk._layout import Place
from snugfit_fx_tracing import LazyInitContext
from snugfit_fx_tracing._lazy import catalogue

CLOSE = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}
TIGHT, ROOMY = 700_000, 50_000_000
WIDTH, LAYERS = 128, 16
WEIGHT_BYTES = 4 * LAYERS * WIDTH * (WIDTH + 1)
slow = pytest.mark.slow


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


def sgd(model):
    return optim.SGD(model.parameters(), 0.1)


def is_meta(model):
    return all(each.is_meta and type(each) is nn.Parameter for each in model.parameters())


def save_in_shards(state, folder):
    names = {key: f"part-{at % 2}.safetensors" for at, key in enumerate(state)}
    for name in set(names.values()):
        save_file({key: state[key] for key in state if names[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


@pytest.mark.parametrize("budget", [TIGHT, 1_100_000])
def test_a_meta_model_trains_from_its_file(budget, device, tmp_path):
    save_model(plain := net("tied", seed=3), tmp_path / "model.safetensors")
    model = snugfit.load_safetensors(on_meta(net, "tied"), tmp_path)
    optimizer, weights = sgd(model), list(model.parameters())
    assert is_meta(model)
    with snugfit.watch(budget, device=device) as usage:
        fitted = snugfit.fit(model, device=device, device_budget=budget, optimizer=optimizer)
        losses = take_steps(fitted, optimizer, device=device)
    assert_close(losses, take_steps(plain.to(device), sgd(plain), device=device), **CLOSE)
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert model.head.weight is model.embed.weight
    assert (type(model.head.weight) is nn.Parameter) == (budget > TIGHT)
    assert usage.peak_bytes <= fitted.offload_plan.device_bytes


def test_a_meta_model_has_the_same_values_wherever_it_ends_up():
    def state(budget):
        model = on_meta(net, layers=2)
        with pytest.raises(BudgetError):
            snugfit.fit(model, device_budget=budget[0])(tokens())
        assert is_meta(model)
        snugfit.fit(model, device_budget=budget[1])(tokens())
        return type(model.head.weight) is nn.Parameter, model.state_dict()

    first, second = state((1, ROOMY)), state((1000, 130_000))
    assert (first[0], second[0]) == (True, False)
    assert_close(first[1], second[1], rtol=0, atol=0)


def test_a_call_that_does_not_fit_leaves_the_model_on_the_meta_device():
    class Sorting(nn.Linear):
        def forward(self, x):
            return super().forward(x).flatten().sort().values

    model, x = on_meta(Sorting, 4, 64), torch.ones(999, 4)
    with pytest.raises(BudgetError) as refusal:
        snugfit.fit(model, device_budget=100_000)(x)
    assert is_meta(model) and model.weight.requires_grad
    with snugfit.watch(budget := refusal.value.minimum_bytes):
        snugfit.fit(model, device_budget=budget)(x)


def test_files_that_do_not_suit_the_model_are_named(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))

    good, path, model = build().state_dict(), tmp_path / "model.safetensors", on_meta(build)
    model[1].running_var = torch.full([5], 7.0)  # Some tools leave buffers real.
    for change, message in [
        ({"2.weight": torch.ones(1)}, r"2\.weight is in .* but not in the model.* strict=False"),
        ({"0.bias": None}, r"0\.bias is missing"),
        ({"1.running_var": None}, r"1\.running_var is missing"),
        ({"0.weight": torch.ones(5, 4)}, r"0\.weight has shape \(5, 3\), but \(5, 4\)"),
        ({}, "cannot be read as a safetensors file"),
    ]:
        save_file({key: each for key, each in (good | change).items() if each is not None}, path)
        os.truncate(path, path.stat().st_size - (not change))
        with pytest.raises(SnugfitError, match=message):
            snugfit.load_safetensors(model, path)
        assert is_meta(model) and model[1].running_var[0] == 7
    save_file({"2.weight": torch.ones(1)} | {key: good[key] for key in good if key != "1.weight"}, path)
    with pytest.warns(SnugfitWarning, match=r"keep their initial values: 1\.weight\.") as caught:
        snugfit.load_safetensors(model, path, strict=False)
    assert caught[0].filename == __file__
    snugfit.fit(model.eval(), device="cpu")(torch.ones(2, 3))
    assert_close(model.state_dict(), good)


def test_a_tie_that_the_file_lacks_is_refused_at_once(tmp_path):
    save_model(net(), tmp_path / "model.safetensors")
    with pytest.raises(
        SnugfitError, match=r"embed\.weight and head\.weight are tied in the model, but differ"
    ):
        snugfit.load_safetensors(on_meta(net, "tied"), tmp_path)


def test_the_line_that_the_refusal_gives_unties_a_head(tmp_path):
    """As in Flan-T5, whose head is tied by its config and not in its file."""
    hf = pytest.importorskip("transformers")
    config = hf.T5Config(vocab_size=101, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    plain, ids = hf.T5ForConditionalGeneration(config).eval(), tokens()
    plain.lm_head.weight = nn.Parameter(torch.randn_like(plain.lm_head.weight))
    save_file({key: each.clone() for key, each in plain.state_dict().items()}, tmp_path / "model.safetensors")
    model = on_meta(hf.T5ForConditionalGeneration, config).eval()
    with pytest.raises(SnugfitError, match=r"model\.lm_head\.weight = ") as refusal:
        snugfit.load_safetensors(model, tmp_path)
    exec(str(refusal.value).splitlines()[-1].strip(), {"model": model, "torch": torch})
    fitted = snugfit.fit(snugfit.load_safetensors(model, tmp_path), device="cpu")
    assert_close(fitted(ids, decoder_input_ids=ids).logits, plain(ids, decoder_input_ids=ids).logits)
    assert model.encoder.embed_tokens.weight is model.shared.weight


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("kind", ["4-bit", "4-bit in bfloat16", "8-bit"])
def test_a_quantised_checkpoint_is_refused_as_such(kind, strict, tmp_path):
    layers = pytest.importorskip("bitsandbytes").nn
    build = {
        "4-bit": lambda: layers.Linear4bit(64, 64),
        "4-bit in bfloat16": lambda: layers.Linear4bit(64, 64, quant_storage=torch.bfloat16),
        "8-bit": lambda: layers.Linear8bitLt(64, 64, has_fp16_weights=False),
    }[kind]
    save_file(build().to("cpu").state_dict(), tmp_path / "model.safetensors")
    for model in (on_meta(build), on_meta(nn.Linear, 64, 64).requires_grad_(False)):
        with pytest.raises(SnugfitError, match=r"It is quantised there.* from_pretrained") as refusal:
            snugfit.load_safetensors(model, tmp_path, strict=strict)
        assert "strict=False" not in str(refusal.value) and model.weight.is_meta


@pytest.mark.parametrize("budget", [TIGHT // 4, ROOMY])
def test_a_file_that_changes_before_the_first_call_changes_nothing(budget, tmp_path):
    save_model(net(), path := tmp_path / "model.safetensors")
    model = snugfit.load_safetensors(on_meta(net), path)
    os.truncate(path, 99)
    with pytest.raises(SnugfitError, match="has changed or gone"):
        snugfit.fit(model, device_budget=budget)(tokens())
    assert is_meta(model) and all(each.requires_grad for each in model.parameters())


def layers(width=WIDTH):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))


def stored_layers(folder, dtype=torch.float32, width=WIDTH):
    torch.manual_seed(1)
    plain = layers(width).to(dtype)
    with torch.no_grad():
        for layer in plain:
            layer.weight.mul_(1.7)
    save_in_shards(plain.state_dict(), folder)
    return plain.float()


def batch(rows=3, device="cpu"):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(0)).to(device)


def mapped(folder, device="cpu", **options):
    model = snugfit.load_safetensors(on_meta(layers), folder)
    options = {"device_budget": WEIGHT_BYTES // 4, "host_budget": 0} | options
    fitted = snugfit.fit(model, device=device, **options)
    fitted.plan(batch(device=device))
    return fitted


def adapted(folder):
    model = snugfit.load_safetensors(on_meta(layers), folder)
    return with_adapters(model)


def with_adapters(model):
    torch.manual_seed(2)
    model.requires_grad_(False)
    model[0], model[9] = Lora(model[0]), Lora(model[9])
    return model


def train(model, optimizer, device="cpu"):
    for _ in range(2):
        optimizer.zero_grad()
        (loss := model(batch(device=device)).square().mean()).backward()
        optimizer.step()
    return loss.item(), [each.grad.to("cpu", copy=True) for each in model.parameters() if each.requires_grad]


def disk_bytes(fitted):
    return sum(each.spec.nbytes for each in engine_of(fitted).bundles if each.places.values is Place.DISK)


def digests(folder):
    return {each.name: hashlib.sha256(each.read_bytes()).digest() for each in folder.glob("*.safetensors")}


@pytest.mark.parametrize(("host", "stored"), [(0, torch.float32), (WEIGHT_BYTES // 2, torch.bfloat16)])
def test_what_the_host_cannot_hold_stays_on_the_disk(host, stored, device, tmp_path):
    plain, x = stored_layers(tmp_path, stored), batch(device=device)
    with snugfit.watch(WEIGHT_BYTES // 4, device=device), torch.inference_mode():
        found = (fitted := mapped(tmp_path, device, host_budget=host))(x)
    assert_close(found, plain.to(device)(x))
    assert_close(fitted.state_dict(), plain.state_dict(), check_device=False)
    plan = fitted.offload_plan
    assert host // 2 <= plan.host_bytes <= host and disk_bytes(fitted) >= 3 * WEIGHT_BYTES // 4 - host
    assert "Frozen weights on the disk, mapped from their files" in repr(plan)


def test_the_disk_is_only_for_what_the_host_cannot_hold(tmp_path):
    plain, fitted = stored_layers(tmp_path), mapped(tmp_path, host_budget="auto")
    for each in tmp_path.glob("*.safetensors"):
        os.truncate(each, 0)
    assert_close(fitted(batch()), plain(batch()))
    assert not disk_bytes(fitted) and "disk" not in repr(fitted.offload_plan)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_mapped_weights_take_none_of_the_hosts_memory(tmp_path):
    def anonymous_bytes():
        return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    plain, x = stored_layers(tmp_path, width=1024), torch.randn(3, 1024)
    model, before = snugfit.load_safetensors(on_meta(layers, 1024), tmp_path), anonymous_bytes()
    found = snugfit.fit(model, device_budget="9MiB", host_budget=0)(x)
    state = model.state_dict()
    assert all(torch.equal(state[key], each) for key, each in plain.state_dict().items())
    assert anonymous_bytes() - before < 32 << 20  # They have 64 MiB.
    assert_close(found, plain(x))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_write_never_reaches_the_file(stored, device, tmp_path):
    plain, before = stored_layers(tmp_path, stored).to(device), digests(tmp_path)
    fitted, x, new = mapped(tmp_path, device), batch(device=device), torch.randn(WIDTH, WIDTH) / 9
    earlier, expected = fitted.state_dict(), {key: each.clone() for key, each in plain.state_dict().items()}
    with torch.no_grad():
        for each in (fitted, plain):
            each[-1].weight.mul_(1.001)
            each[-2].weight[3, 5:] = 0.3
            each.load_state_dict({"13.weight": new}, strict=False)
        fitted.state_dict()["12.weight"].zero_()
    assert_close(fitted(x), plain(x))
    assert_close(fitted.state_dict(), plain.state_dict(), check_device=False)
    assert_close(earlier, expected, check_device=False)
    assert digests(tmp_path) == before


def test_a_mapped_file_may_be_replaced_but_not_rewritten(tmp_path):
    plain, fitted = stored_layers(tmp_path), mapped(tmp_path)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    second.unlink()
    assert_close(fitted(batch()), plain(batch()))
    os.truncate(first, 0)
    with pytest.raises(SnugfitError, match=r"part-0\.safetensors has changed"):
        fitted(batch())


def test_adapters_train_on_mapped_weights_and_resume(device, tmp_path):
    def start():
        model = adapted(tmp_path)
        options = {"device_budget": WEIGHT_BYTES // 2, "host_budget": 0}
        return snugfit.offload(model, sgd(model), (batch(device=device),), **options)

    plain, before = with_adapters(stored_layers(tmp_path)).to(device), digests(tmp_path)
    with snugfit.watch(WEIGHT_BYTES // 2, device=device):
        found = train(*(first := start()), device)
    assert_close(found, train(plain, sgd(plain), device), **CLOSE)
    save_training_state(tmp_path / "run", *first)
    load_training_state(tmp_path / "run", *(second := start()))
    assert_close(train(*second, device), train(plain, sgd(plain), device), **CLOSE)
    weights = [each for each in engine_of(second[0]).weights.values() if each.spec.kind.is_in_file]
    assert disk_bytes(second[0]) and not any(each.mapped[0]._is_changed for each in weights)
    assert digests(tmp_path) == before


def test_a_larger_call_sends_weights_back_to_their_files(tmp_path):
    class Sorting(nn.Sequential):
        def forward(self, x):
            return super().forward(x[:3]).sum() + x.flatten().sort().values[0]

    plain = Sorting(*stored_layers(tmp_path))
    model = snugfit.load_safetensors(on_meta(lambda: Sorting(*layers())), tmp_path)
    fitted = snugfit.fit(model, device_budget=WEIGHT_BYTES * 9 // 10, host_budget=0)
    fitted(batch())
    before = disk_bytes(fitted)
    with torch.no_grad():
        for each in (model, plain):
            for layer in each:
                layer.weight[0].add_(0.01)
    assert_close(fitted(batch(250)), plain(batch(250)))
    assert 0 < before < disk_bytes(fitted)


def test_the_smallest_host_budget_counts_on_the_disk(tmp_path):
    stored_layers(tmp_path)
    model = snugfit.load_safetensors(on_meta(layers), tmp_path)
    model[4:].requires_grad_(False)
    optimizer, options = optim.AdamW(model.parameters()), {"device_budget": WEIGHT_BYTES * 3 // 4}
    with pytest.raises(BudgetError, match="smallest host_budget") as refusal:
        snugfit.offload(model, optimizer, (batch(),), host_budget=0, **options)
    assert is_meta(model)
    fitted, _ = snugfit.offload(
        model, optimizer, (batch(),), host_budget=refusal.value.minimum_bytes, **options
    )
    assert disk_bytes(fitted) > WEIGHT_BYTES // 2


def _on_a_rank(folder):
    model, plain = adapted(Path(folder)), layers()
    for each in Path(folder).glob("*.safetensors"):
        plain.load_state_dict(load_file(each), strict=False)
    found = snugfit.offload(model, sgd(model), (batch(),), device_budget=WEIGHT_BYTES // 2, host_budget=0)
    assert_close(train(*found), train(with_adapters(plain), sgd(plain)), **CLOSE)
    assert_close(found[0].state_dict(), plain.state_dict(), **CLOSE)
    assert disk_bytes(found[0])


@slow
def test_each_rank_maps_its_own_shard(tmp_path):
    stored_layers(tmp_path)
    on_ranks(3, _on_a_rank, str(tmp_path))


@pytest.mark.parametrize("budget", [ROOMY, 900_000])
@slow
def test_lora_on_a_folder_that_transformers_saved(budget, device, tmp_path):
    hf, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 61, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 8}
    config = hf.LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True, use_cache=False)
    (plain := hf.LlamaForCausalLM(config)).save_pretrained(tmp_path, max_shard_size="500KB")
    model = snugfit.load_safetensors(on_meta(hf.AutoModelForCausalLM.from_config, config), tmp_path)
    with LazyInitContext():
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    plain, ids = peft.get_peft_model(plain, peft.LoraConfig(r=2)).to(device), tokens(device=device) % 61
    fitted = snugfit.fit(model, device=device, device_budget=budget, host_budget=0, optimizer=sgd(model))
    with snugfit.watch(budget, device=device):
        (loss := fitted(ids, labels=ids).loss).backward()
    fitted.save_pretrained(tmp_path / "adapter")
    peft.set_peft_model_state_dict(plain, peft.load_peft_weights(str(tmp_path / "adapter"), device=device))
    (expected := plain(ids, labels=ids).loss).backward()
    found, wanted = (
        [w.grad.clone() for w in each.parameters() if w.requires_grad] for each in (model, plain)
    )
    assert_close((loss, found), (expected, wanted), **CLOSE)
    assert ("on the disk" in repr(fitted.offload_plan)) == (budget < ROOMY)


def test_a_large_tensor_is_not_held_twice_as_it_loads(tmp_path):
    def build():
        return nn.Sequential(nn.Embedding(4001, WIDTH), *layers())

    save_model(plain := build(), tmp_path / "model.safetensors")
    model = snugfit.load_safetensors(on_meta(build), tmp_path)
    with snugfit.watch(budget := plain[0].weight.nbytes + WEIGHT_BYTES // 2):
        found = snugfit.fit(model, device_budget=budget)(tokens())
    assert_close(found, plain(tokens()))


def test_a_plugin_may_rename_join_and_drop_what_is_stored(tmp_path, monkeypatch):
    """Each weight is stored in four parts. The first is then reshaped, so that it has to be read in."""

    def joined(name, parts):
        halves = [torch.stack(parts[:2], dim=0), torch.stack(parts[2:], 0)]
        return {name: torch.cat(halves, dim=1).view(WIDTH, WIDTH)}

    def beside(name, parts):
        return {name: torch.cat([torch.cat(parts[:2], dim=0), torch.cat(parts[2:], 0)], dim=-1)}

    plain, state, conversions = layers(), {"junk": torch.ones(1)}, {("junk",): lambda _: {}}
    for at, layer in enumerate(plain):
        state[f"b{at}"] = layer.bias.detach()
        conversions[f"b{at}",] = lambda parts, at=at: {f"{at}.bias": parts[0]}
        parts = {f"w{at}.{n}": torch.randn(WIDTH // 2, WIDTH // 2) / 9 for n in range(4)}
        conversions[tuple(parts)] = partial(beside if at else joined, f"{at}.weight")
        layer.weight.data = conversions[tuple(parts)](list(parts.values()))[f"{at}.weight"]
        state |= parts
    save_in_shards(state, tmp_path)
    monkeypatch.setattr(catalogue, "first_answer", lambda hook, model, keys: conversions)
    fitted = mapped(tmp_path, host_budget=WEIGHT_BYTES // 8)
    assert_close(fitted(batch()), plain(batch()))
    assert_close(fitted.state_dict(), plain.state_dict())
    assert disk_bytes(fitted) > WEIGHT_BYTES // 2
    save_in_shards(state | {"w3.1": torch.ones(2, 2)}, tmp_path)
    with pytest.raises(SnugfitError, match=r"w3\.0, w3\.1, .* cannot be converted for this model"):
        mapped(tmp_path)


@pytest.mark.parametrize("budget", [pytest.param(ROOMY, marks=slow), 1_200_000])
def test_experts_that_transformers_stores_apart(budget, device, tmp_path):
    hf = pytest.importorskip("transformers")
    sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 6}
    config = hf.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=12)
    (plain := hf.MixtralForCausalLM(config).eval()).save_pretrained(tmp_path, max_shard_size="500KB")
    model = snugfit.load_safetensors(on_meta(hf.MixtralForCausalLM, config).eval(), tmp_path)
    fitted = snugfit.fit(model, device=device, device_budget=budget, host_budget=0)
    assert_close(fitted(tokens()).logits, plain(tokens()).logits, **CLOSE)
    assert_close(fitted.state_dict(), plain.state_dict(), rtol=0, atol=0, check_device=False)
    assert ("on the disk" in repr(fitted.offload_plan)) == (budget < ROOMY)
