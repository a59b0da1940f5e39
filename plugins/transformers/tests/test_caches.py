"""Every kind of cache is updated once a call, and counts against the budget of `generate`."""

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import snugfit

SIZES = {"hidden_size": 16, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
BUDGET = 1 << 19


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def decoder(window=None, **sizes):
    options = {**SIZES, "num_hidden_layers": 2, "vocab_size": 53, "initializer_range": 0.3, **sizes}
    return hf.MistralForCausalLM(hf.MistralConfig(sliding_window=window, eos_token_id=None, **options)).eval()


def contents(cache):
    return [(layer.keys, layer.values, int(layer.get_seq_length())) for layer in cache.layers]


@pytest.mark.filterwarnings("error:The budget is unverified")
@pytest.mark.parametrize("window", [None, 37], ids=["full", "sliding"])
@pytest.mark.parametrize("kind", [hf.DynamicCache, hf.StaticCache])
def test_a_cache_is_filled_as_by_the_plain_model(kind, window, device):
    model = decoder(window).to(device)
    options = {"max_cache_len": 230} if kind is hf.StaticCache else {}
    mine, theirs = (kind(config=model.config, **options) for _ in range(2))
    fitted = snugfit.fit(model, BUDGET)
    for length in (113, 101, 1, 1):
        ids = torch.randint(53, (1, length), device=device)
        expected = model(ids, past_key_values=theirs)
        with snugfit.watch(BUDGET, device=device):
            got = fitted(ids, past_key_values=mine)
        assert got.past_key_values is mine
        assert_close((got.logits, contents(mine)), (expected.logits, contents(theirs)), atol=1e-4, rtol=1e-4)


GENERATIONS = {
    "greedy": {},
    "sampled": {"do_sample": True},
    "beams": {"num_beams": 2},
    "static": {"cache_implementation": "static"},
}


@pytest.mark.parametrize("name", GENERATIONS)
def test_generate_gives_the_same_tokens_within_the_budget(name):
    model, ids, mask = decoder(), torch.randint(53, (2, 113)), torch.ones(2, 113, dtype=torch.long)
    mask[0, :17] = 0
    options = {"attention_mask": mask, "max_new_tokens": 9, **GENERATIONS[name]}
    torch.manual_seed(1)
    with snugfit.watch() as eager:
        expected = model.generate(ids, **options)
    torch.manual_seed(1)
    budget = eager.peak_bytes // 2
    # The beams' own bookkeeping never reaches a module: it is the part that the warning names.
    unseen = 24 << 10 if name == "beams" else 0
    with pytest.warns(UserWarning, match=r"generate\(\)"), snugfit.watch(budget + unseen):
        got = snugfit.fit(model, budget).generate(ids, **options)
    assert torch.equal(got, expected)


@pytest.mark.filterwarnings("ignore:The budget is unverified")
def test_an_encoder_decoder_generates_the_same_tokens():
    config = hf.T5Config(vocab_size=53, d_model=16, d_kv=8, d_ff=512, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    model, ids = hf.T5ForConditionalGeneration(config).eval(), torch.randint(53, (1, 211))
    options = {
        "max_new_tokens": 6,
        "min_new_tokens": 6,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with snugfit.watch() as eager:
        expected = model.generate(ids, **options)
    with snugfit.watch(budget := eager.peak_bytes * 2 // 3):
        got = snugfit.fit(model, budget).generate(ids, **options)
    assert_close((got.sequences, got.logits), (expected.sequences, expected.logits), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The budget is unverified")
def test_a_cache_that_outgrows_the_budget_is_refused_before_it_does():
    model, ids = decoder(head_dim=512, intermediate_size=16), torch.randint(53, (1, 3))
    with snugfit.watch(1 << 18), pytest.raises(snugfit.BudgetError, match="does not fit"):
        snugfit.fit(model, 1 << 18).generate(ids, max_new_tokens=60)


@pytest.mark.filterwarnings("ignore:The budget is unverified")
def test_a_streamer_gets_each_token_once():
    class Digits:
        def decode(self, ids):
            return "".join(f"{each} " for each in ids)

    model, ids, streamer = decoder(), torch.randint(53, (1, 5)), hf.TextIteratorStreamer(Digits())
    tokens = snugfit.fit(model, BUDGET).generate(ids, max_new_tokens=4, streamer=streamer)
    assert "".join(streamer) == Digits().decode(tokens[0].tolist())
