"""`snugfit.fit(trainer)`, beside the plain trainer."""

import os
from functools import partial

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers as hf
import trl
from torch.testing import assert_close

import snugfit
from real_ranks import on_ranks

pytestmark = [
    pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning"),
    pytest.mark.filterwarnings("ignore:.*generate.*between modules"),
]
slow = pytest.mark.slow
WORDS = 6007
OTHER_TRL_RUNS = [("SFT", True), ("DPO", True), ("DPO", False), ("GRPO", True), ("GRPO", False)]
CLOCKS = ("runtime", "per_second", "time")


def llama(seed=0, **sizes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 1} | sizes
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=WORDS, num_attention_heads=2, **sizes))


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1", pad_token="w2")


def text(start, count):
    return "".join(f" w{start + 7 * at}" for at in range(count))


def arguments(folder, device, **more):
    return {
        "output_dir": str(folder),
        "use_cpu": device == "cpu",
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        "max_grad_norm": 0.1,
        "logging_steps": 1,
        "bf16": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        **more,
    }


def plain_trainer(folder, device, cls=hf.Trainer, model=None, given=None, length=150, **more):
    words = tokenizer()
    rows = [words(text(at, length + length // 16 * at), return_token_type_ids=False) for at in range(3, 15)]
    return cls(
        model or llama(),
        hf.TrainingArguments(**arguments(folder, device, **more)),
        hf.DataCollatorForLanguageModeling(words, mlm=False),
        rows,
        rows[:3],
        **given or {},
    )


def trained(build, device, wrap=lambda trainer: trainer):
    """The trainer, and the peak since before its models were built."""
    with snugfit.watch(device=device) as usage:
        (trainer := wrap(build())).train()
    return trainer, usage.peak_bytes


def check(build, device, share=0.3, tolerance=1e-3, **options):
    plain, peak = trained(build, device)
    budget = int(share * peak)
    trainer, peak = trained(build, device, lambda each: snugfit.fit(each, device_budget=budget, **options))
    assert peak <= budget
    assert_same_run(trainer, plain, tolerance)
    return trainer


def assert_same_run(found, expected, tolerance=1e-3):
    def logs(trainer):
        history = trainer.state.log_history
        return [{k: v for k, v in each.items() if not any(x in k for x in CLOCKS)} for each in history]

    assert len(logs(expected)) > 1
    assert logs(found) == [pytest.approx(each, rel=tolerance, abs=tolerance / 10) for each in logs(expected)]
    weights = (each.model.state_dict() for each in (found, expected))
    assert_close(*weights, rtol=tolerance, atol=tolerance / 2, check_device=False)


def accuracy(predictions):
    return {"hits": float((predictions.predictions[:, :-1] == predictions.label_ids[:, 1:]).mean())}


METRICS = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda x, _: x.argmax(-1)}


def test_a_whole_run_with_changing_lengths_is_the_plain_one(tmp_path, device, asked):
    more = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "max_steps": 4}
    trainer = check(lambda: plain_trainer(tmp_path, device, given=METRICS, **more), device)
    assert isinstance(trainer, hf.Trainer) and type(trainer).__name__ == "Trainer"
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].is_cpu
    assert asked.captures <= 8, "for 8 batches of different lengths, and 3 evaluations"


class Distilling(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"])
        with torch.no_grad():
            target = self.teacher(input_ids=inputs["input_ids"]).logits.softmax(-1)
        loss = -(target * outputs.logits.log_softmax(-1)).sum(-1).mean() * getattr(self, "factor", 1)
        return (loss, outputs) if return_outputs else loss


def test_a_users_own_loss_is_inside_the_budget(tmp_path, device):
    class Doubling(hf.TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            self.trainer.factor = 2

    def build():
        trainer = plain_trainer(tmp_path, device, Distilling, gradient_accumulation_steps=1, max_steps=2)
        trainer.teacher, trainer.factor = llama(1).eval().to(device), 1
        trainer.add_callback(callback := Doubling())
        callback.trainer = trainer
        return trainer

    check(build, device)


def test_a_model_larger_than_the_device_is_saved_and_resumed(tmp_path, device):
    def build(cls, name):
        model = llama(hidden_size=256, intermediate_size=1024, num_hidden_layers=2)
        return plain_trainer(
            tmp_path / name, device, cls, model, None, 8, save_strategy="steps", save_steps=2
        )

    (plain := build(hf.Trainer, "plain")).train()
    budget = 2 * sum(each.nbytes for each in plain.model.parameters())  # Half of all its state.
    trainer = build(small := snugfit.fit(hf.Trainer, device_budget=budget), "fitted")
    assert {each.device.type for each in trainer.model.parameters()} == {"cpu"}
    trainer.train()
    assert_same_run(trainer, plain)
    with snugfit.watch(budget, device=device):
        trainer.evaluate()
    for cls in (hf.Trainer, small):
        (resumed := build(cls, "resumed")).train(str(tmp_path / "fitted" / "checkpoint-2"))
        resumed.state.log_history[-1] = plain.state.log_history[-1]  # Its mean loss is over fewer steps.
        assert_same_run(resumed, plain)


def trl_trainer(kind, folder, device, lora=False, wrap=lambda cls: cls, model=llama, **more):
    rows, given = [{"prompt": text(at, 9)} for at in range(3, 15)], {}
    if kind == "SFT":
        rows = [{"text": text(at, 150 + 9 * at)} for at in range(3, 15)]
    elif kind == "DPO":
        rows = [x | {"chosen": text(9, 70 + at), "rejected": text(5, 60)} for at, x in enumerate(rows)]
        given = {} if lora else {"ref_model": model(2)}
    else:
        more |= {"num_generations": 2, "max_completion_length": 12, "beta": 0.1 * lora}
        given = {"reward_funcs": lambda completions, **_: [float(each.count("7")) for each in completions]}
    data, model = datasets.Dataset.from_list(rows), model()
    return wrap(getattr(trl, f"{kind}Trainer"))(
        model,
        args=getattr(trl, f"{kind}Config")(**arguments(folder, device, **more)),
        train_dataset=data,
        eval_dataset=data.select(range(2)),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear") if lora else None,
        **given,
    )


@pytest.fixture
def as_on_a_gpu(monkeypatch, device):
    """There TRL scores only the labelled tokens, and its head is traced as two operators."""
    if device == "cpu":
        monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: True)
        monkeypatch.setattr("snugfit_transformers._trl_head.launches_triton", lambda device: True)


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("SFT", False), *(pytest.param(*each, marks=slow) for each in OTHER_TRL_RUNS)],
)
def test_trl_logs_and_learns_as_plainly(kind, lora, tmp_path, device, as_on_a_gpu):
    def build():
        return trl_trainer(kind, tmp_path, device, lora, eval_strategy="steps", eval_steps=2, max_steps=2)

    trainer, _ = trained(build, device, lambda each: snugfit.fit(each, fuse=True))
    assert_same_run(trainer, trained(build, device)[0])


@slow
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_and_its_reference_are_inside_the_budget(kind, tmp_path, device):
    """The plain run has its checkpoints and its fused head."""
    model = partial(llama, intermediate_size=4096 if device == "cpu" else 1 << 17)
    check(lambda: trl_trainer(kind, tmp_path, device, model=model, max_steps=2), device, share=0.6)


@slow
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("budget", [None, "12MiB"])
def test_mixed_precision(precision, budget, tmp_path, device):
    def build():
        return plain_trainer(
            tmp_path, device, model=llama(hidden_size=64), learning_rate=1e-3, **{precision: True}
        )

    trainer, _ = trained(build, device, lambda each: snugfit.fit(each, device_budget=budget))
    assert_same_run(trainer, trained(build, device)[0], 3e-2)


def test_a_step_that_fits_is_the_plain_one_bit_for_bit(tmp_path):
    build = partial(plain_trainer, tmp_path, "cpu", max_steps=1, max_grad_norm=0)
    assert_same_run(trained(build, "cpu", snugfit.fit)[0], trained(build, "cpu")[0], 0)


class Signs(hf.TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        model.lm_head.weight.grad.sign_()


@pytest.mark.parametrize("kind", ["a callback", "fewer weights", "more weights"])
def test_clipping_that_the_optimizer_could_not_do_is_left_to_the_trainer(kind, tmp_path):
    def build():
        model = llama()
        weights = list(model.parameters())[kind == "fewer weights" :]
        weights += [torch.zeros(1, requires_grad=True)] * (kind == "more weights")
        given = {
            "optimizers": (torch.optim.SGD(weights, 1.0), None),
            "callbacks": [Signs] * (kind == "a callback"),
        }
        return plain_trainer(tmp_path, "cpu", hf.Trainer, model, given, 8, max_steps=1)

    assert_same_run(trained(build, "cpu", snugfit.fit)[0], trained(build, "cpu")[0], 0)


def test_generation_is_not_traced_for_each_token(asked):
    model = llama()
    model.enable_input_require_grads()
    prompt, options = torch.arange(3, 9)[None], {"min_new_tokens": 20, "max_new_tokens": 20}
    assert torch.equal(snugfit.fit(model).generate(prompt, **options), model.generate(prompt, **options))
    assert asked.captures < 8


def two_ranks(folder):
    rank = str(torch.distributed.get_rank())
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )

    def build():
        return plain_trainer(folder, "cpu", label_smoothing_factor=0.1, ddp_backend="gloo", max_steps=2)

    plain, peak = trained(build, "cpu")
    trainer, found = trained(build, "cpu", lambda each: snugfit.fit(each, peak // 5))
    assert trainer.args.world_size == 2 and found <= peak // 3
    assert_same_run(trainer, plain)
    with pytest.raises(snugfit.SnugfitError, match="In several processes"):
        snugfit.fit(build(), device_budget="1GiB")


@slow
def test_two_processes_share_gradients_and_fit_the_loss(tmp_path):
    on_ranks(2, two_ranks, tmp_path)


@pytest.mark.parametrize(
    ("more", "options", "error", "message"),
    [
        ({}, {"outputs": ("loss",)}, TypeError, "needs no outputs"),
        ({}, {"device": "cuda"}, snugfit.SnugfitError, "It runs on cpu, not on cuda"),
        ({"torch_compile": True}, {}, snugfit.SnugfitError, "Pass compile=True"),
    ],
)
def test_what_cannot_be_fitted_is_named(more, options, error, message, tmp_path):
    trainer = plain_trainer(tmp_path, "cpu")
    vars(trainer.args).update(more)
    with pytest.raises(error, match=message):
        snugfit.fit(trainer, **options)
    assert type(trainer) is hf.Trainer
