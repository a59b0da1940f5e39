"""A whole run of TRL's SFTTrainer, with a new length at each step. Planning is part of the time.

python benchmarks/trainer.py

It needs trl, and liger-kernel for its last row. With no GPU it runs a small model, to show that it works.
"""

import os
import random
import statistics
import time
from functools import partial
from importlib.util import find_spec
from tempfile import TemporaryDirectory

import datasets
import tokenizers
import torch
import transformers
import trl
from measure import CAP_OVER_BUDGET, MIB, release
from sizes import DEVICE, ON_GPU, SMALL, llama
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import LLAMA_1B

import snugfit

STEPS, SETTLED = (40, 10) if ON_GPU else (4, 2)
BUDGET_MIB = 12_000 if ON_GPU else 400


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_log(self, *_, **__):
        """Logging reads the loss, and so waits for the step."""
        self.times.append(time.perf_counter())


def trainer_in(folder, **options):
    torch.manual_seed(0)
    model = llama(**(LLAMA_1B if ON_GPU else SMALL | {"num_attention_heads": 4}))
    counts = random.Random(0).sample(range(3000, 9000) if ON_GPU else range(100, 300), STEPS)
    rows = [{"input_ids": torch.randint(1000, (count,)).tolist()} for count in counts]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "end": 1}, "pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    options |= {"per_device_train_batch_size": 1, "max_length": None, "num_train_epochs": 1, "bf16": ON_GPU}
    options |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    config = trl.SFTConfig(folder, pad_to_multiple_of=None, **options)  # Padding would need a mask.
    trainer = trl.SFTTrainer(model, config, None, datasets.Dataset.from_list(rows), None, tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def show(name, prepare=lambda trainer: trainer, cap_bytes=None, **options):
    """Every way has flash attention, as cuDNN's would be set up anew for each length."""
    release()
    if ON_GPU:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((cap_bytes or total) / total)
    with TemporaryDirectory() as folder, snugfit.watch(device=DEVICE) as usage:
        (trainer := trainer_in(folder, **options)).add_callback(clock := Clock())
        began = time.perf_counter()
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            prepare(trainer).train()
    *times, ended = clock.times
    steps = [after - before for before, after in zip(times[SETTLED - 1 :], times[SETTLED:], strict=False)]
    figures = f"{statistics.mean(steps) * 1e3:,.0f} | {ended - began:.0f} | {usage.peak_bytes // MIB:,}"
    print(f"| {name} | {figures} | {trainer.state.log_history[STEPS - 1]['loss']:.3f} |", flush=True)
    return trainer


def main():
    datasets.disable_progress_bars()
    print(f"| Way | ms a step, after {SETTLED} | all {STEPS} steps, s | MiB | last loss |")
    print("|---|--:|--:|--:|--:|")
    show("TRL as it is, with checkpointing")
    budget = BUDGET_MIB * MIB
    fit = partial(snugfit.fit, device_budget=budget)
    report = str(snugfit.report(show(f"**snugfit, {BUDGET_MIB:,} MiB**", fit, CAP_OVER_BUDGET * budget)))
    show("**snugfit, the whole card**", snugfit.fit)
    if ON_GPU and find_spec("liger_kernel"):  # Last, as it patches transformers.
        show("Liger + checkpointing", use_liger_kernel=True)
    print(f"\n{report}")


if __name__ == "__main__":
    os.environ["SNUGFIT_DISABLE_CACHE"] = "1"
    main()
