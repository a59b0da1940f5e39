import copy

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import snugfit
from offload_models import engine_of, tokens
from snugfit_fx_tracing import LazyInitContext


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 6, "num_attention_heads": 4}
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=101, tie_word_embeddings=True, **sizes))


def test_a_checkpoint_is_loaded_lazily_trained_and_saved(tmp_path, device):
    (plain := llama()).save_pretrained(tmp_path / "before")
    with LazyInitContext() as context:
        model = llama()
    context.load_safetensors(model, tmp_path / "before")
    batch = {"input_ids": tokens(device=device), "labels": tokens(1, device=device), "use_cache": False}
    optimizer, reference = (torch.optim.SGD(each.parameters(), 0.5) for each in (model, plain.to(device)))
    model = snugfit.fit(model, outputs=("loss",))
    model, optimizer = snugfit.offload(model, optimizer, (), batch, device_budget="1.8MB")
    for each, its in ((model, optimizer), (plain, reference)):
        for _ in range(2):
            each(**batch).loss.backward(), its.step(), its.zero_grad()
    assert engine_of(model).cache.evictions and not torch.ones(1).is_meta
    model.save_pretrained(tmp_path / "after")
    saved = hf.LlamaForCausalLM.from_pretrained(tmp_path / "after")
    assert_close(saved.state_dict(), plain.state_dict(), check_device=False)


def test_generation_streams_the_weights_and_makes_room_for_its_cache(device):
    plain, prompt = llama().eval(), tokens(rows=1, device=device)
    options = {"max_new_tokens": 30, "min_new_tokens": 30, "do_sample": False, "pad_token_id": 0}
    model = copy.deepcopy(plain)
    with snugfit.watch(budget := 700_000, device=device), pytest.warns(UserWarning, match="unverified"):
        model, _ = snugfit.offload(model, None, prompt, device_budget=budget)
        found = model.generate(prompt, **options)
    assert torch.equal(found, plain.to(device).generate(prompt, **options))
