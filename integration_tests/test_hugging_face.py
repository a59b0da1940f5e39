"""A fitted model in transformers' own `Trainer` and `pipeline`."""

import copy

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import snugfit


def trained(model, folder, data):
    """The losses, the evaluation, and the measured peak of a step with its optimizer."""
    arguments = hf.TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.5,
        logging_steps=1,
        save_steps=3,
        use_cpu=True,
        disable_tqdm=True,
        prediction_loss_only=True,
    )
    trainer = hf.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4])
    with snugfit.watch(device="cpu") as usage:
        trainer.train()
        evaluation = trainer.evaluate()["eval_loss"]
    return (
        [each["loss"] for each in trainer.state.log_history if "loss" in each],
        evaluation,
        usage.peak_bytes,
    )


def test_trainer(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    plain = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=3001, **sizes))
    fitted = snugfit.fit(copy.deepcopy(plain), "4MiB", outputs=("loss",))
    data = [{"input_ids": row, "labels": row, "unused": "text"} for row in torch.randint(3001, (16, 127))]
    *expected, plain_bytes = trained(plain, tmp_path / "plain", data)
    *found, fitted_bytes = trained(fitted, tmp_path / "fitted", data)
    assert_close(found, expected, atol=1e-4, rtol=0)
    assert fitted_bytes < 5 * 2**20 < plain_bytes / 3
    saved = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "fitted/checkpoint-3")
    assert_close(saved.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.pretrained
def test_pipeline():
    plain = hf.pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    text = " ".join(f"Sentence {number} is about memory." for number in range(70))
    with snugfit.watch(device="cpu") as usage:
        expected = plain(text, return_tensors=True)
    budget = usage.peak_bytes // 2
    fitted = hf.pipeline(
        plain.task, snugfit.fit(plain.model, budget), tokenizer=plain.tokenizer, device="cpu"
    )
    with snugfit.watch(budget + 100_000, device="cpu"):  # The pipeline makes the inputs.
        assert_close(fitted(text, return_tensors=True), expected, atol=1e-4, rtol=0)
