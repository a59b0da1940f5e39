"""Pretrained models on real input, on the CPU."""

import math
import pydoc_data.topics

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import snugfit

pytestmark = pytest.mark.pretrained
GPT2 = "openai-community/gpt2"


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def gpt2():
    return hf.AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager")


@pytest.fixture(scope="module")
def text():
    """1,024 tokens of the Python language reference."""
    tokenizer = hf.AutoTokenizer.from_pretrained(GPT2)
    prose = " ".join(pydoc_data.topics.topics["execmodel"].split())
    ids = tokenizer(prose, return_tensors="pt", truncation=True, max_length=1024).input_ids
    assert ids.shape == (1, 1024)
    return ids


def eager_and_fitted(model, fraction, *args, **kwargs):
    with snugfit.watch() as eager:
        expected = model(*args, **kwargs)
    with snugfit.watch(budget := int(eager.peak_bytes * fraction)):
        got = snugfit.fit(model, budget)(*args, **kwargs)
    return got, expected


@pytest.mark.slow
def test_gpt2_logits(gpt2, text):
    # The logits are nearly all of eager's peak, so no budget can bind. `fuse` asks for a plan anyway.
    expected = gpt2(text, use_cache=False).logits
    with snugfit.watch(budget := expected.nbytes + (8 << 20)):
        got = snugfit.fit(gpt2, budget, fuse=True)(text, use_cache=False).logits
    # Logits reach hundreds, and float32 eager is itself a few thousandths from float64.
    assert (got - expected).abs().max() < 5e-3


def test_gpt2_loss_in_a_quarter_of_the_memory(gpt2, text):
    with snugfit.watch() as eager:
        logits = gpt2(text, labels=text).logits
    with snugfit.watch(budget := eager.peak_bytes // 4):
        got = snugfit.fit(lambda ids: gpt2(ids, labels=ids).loss, budget)(text)
    # With AVX2, eager's own float32 loss is 2e-5 from this one.
    assert_close(got, torch.nn.functional.cross_entropy(logits[0, :-1].double(), text[0, 1:]).float())
    assert got < 5  # Guessing gives 10.8.


def test_gpt2_generate(gpt2, text, asked):
    options = {"max_new_tokens": 40, "do_sample": False, "pad_token_id": 0}
    expected = gpt2.generate(text[:, :64], **options)
    fitted = snugfit.fit(gpt2, "256MiB")
    with pytest.warns(UserWarning, match=r"generate\(\)"):
        got = fitted.generate(text[:, :64], **options)
    assert got.shape == (1, 104) and torch.equal(got, expected)
    assert 0 < (first := asked.captures) <= 8
    assert torch.equal(fitted.generate(text[:, :64], **options), expected)
    assert asked.captures == first


@pytest.mark.slow
@torch.enable_grad()
def test_distilgpt2_learns_as_it_does_plainly_when_fitted_or_offloaded():
    name = "distilbert/distilgpt2"
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:4000]
    batches = hf.AutoTokenizer.from_pretrained(name)(prose, return_tensors="pt").input_ids[0, : 5 * 128]

    def train(budget=None, device_budget=None):
        model = hf.AutoModelForCausalLM.from_pretrained(name).train()
        # Its gradient alone, 147 MiB, is more than all the activations of a batch this short.
        model.transformer.wte.requires_grad_(False)
        run = snugfit.fit(model, budget, outputs=("loss",)) if budget else model
        optimizer, losses, peaks = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), [], []
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        if device_budget:
            example = dict.fromkeys(("input_ids", "labels"), batches[None, :128]) | {"use_cache": False}
            run, _ = snugfit.offload(model, optimizer, (), example, device_budget=device_budget)
            assert run.offload_plan.host_bytes > 2**28
        torch.manual_seed(0)
        for ids in batches.view(5, 1, -1).repeat(4, 1, 1):
            with snugfit.watch(budget) as usage:
                (loss := run(ids, labels=ids, use_cache=False).loss).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            losses.append(loss.item())
            peaks.append(usage.peak_bytes)
        return torch.tensor(losses), max(peaks)

    expected, peak = train()
    assert_close(train(peak // 3)[0], expected, atol=1e-3, rtol=0)
    assert_close(train(device_budget="450MiB")[0], expected, atol=1e-3, rtol=0)
    assert expected[-5:].mean() < 0.7 * expected[:5].mean()


def test_whisper():
    name = "openai/whisper-tiny"
    seconds = torch.arange(5 * 16000) / 16000
    chirp = torch.sin(2 * math.pi * (200 + 90 * seconds) * seconds)
    features = hf.AutoFeatureExtractor.from_pretrained(name)(chirp, sampling_rate=16000, return_tensors="pt")
    model = hf.WhisperForConditionalGeneration.from_pretrained(name, attn_implementation="eager")
    prompt = torch.tensor([[50258, 50259, 50359, 50363]])
    got, expected = eager_and_fitted(model, 0.4, features.input_features, decoder_input_ids=prompt)
    for field in ("logits", "encoder_last_hidden_state"):
        assert_close(got[field], expected[field], atol=5e-3, rtol=1e-3)


@pytest.mark.slow
def test_vit():
    model = hf.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    noise = torch.rand(2, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    images = torch.nn.functional.interpolate(noise, size=224, mode="bicubic") * 2 - 1
    got, expected = eager_and_fitted(model, 0.6, images)
    assert_close(got.logits, expected.logits, atol=1e-4, rtol=1e-4)
