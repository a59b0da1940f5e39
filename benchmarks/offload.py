"""snugfit.offload beside what a user gets today when AdamW's state does not fit, on a GPU.

python benchmarks/offload.py [--no-peers] [--plans] [--save FOLDER] [--steps N] [row ...]
python benchmarks/offload.py --device cpu --tiny    # Only shows that the code runs.
"""

import argparse
import importlib.util
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from measure import CAP_OVER_BUDGET

import snugfit

Options = argparse.Namespace
GIB = 2**30
LEARNING_RATE, MAX_NORM, WARM_UP_STEPS = 1e-4, 1.0, 3
# What the process gains after the host budget is chosen: kernels that load lazily, the trace, one weight.
LATER_HOST_BYTES = 3 * GIB // 2


@dataclass(frozen=True)
class Workload:
    title: str
    family: str
    sizes: dict[str, Any]
    tiny_sizes: dict[str, Any]
    batch: tuple[int, int]

    def builder(self, options: Options) -> Callable[[], Any]:
        """Imports now, so that a context around the build holds nothing else."""
        import transformers

        cls = getattr(transformers, self.family)
        config = cls.config_class(**self.sizes | (self.tiny_sizes if options.tiny else {}), use_cache=False)

        def build() -> Any:
            model = cls(config)
            model.gradient_checkpointing_enable()
            return model.train()

        return build

    def model(self, options: Options) -> Any:
        build = self.builder(options)
        with torch.device(options.device):
            return build()

    def inputs(self, options: Options) -> dict[str, torch.Tensor]:
        vocabulary = (self.tiny_sizes if options.tiny else self.sizes)["vocab_size"]
        tokens = torch.randint(vocabulary, (2, 16) if options.tiny else self.batch, device=options.device)
        return {"input_ids": tokens, "labels": tokens}


GPT2_XL = Workload(
    "GPT-2 XL, 8 × 1,024 tokens",
    "GPT2LMHeadModel",
    {"vocab_size": 50257, "n_embd": 1600, "n_layer": 48, "n_head": 25}
    | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    {"vocab_size": 211, "n_embd": 100, "n_layer": 4, "bos_token_id": 0, "eos_token_id": 0},
    (8, 1024),
)
LLAMA_10B = Workload(
    "Llama shape of 10.1 billion parameters, 8 × 2,048 tokens",
    "LlamaForCausalLM",
    {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 45}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    {"vocab_size": 211, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4},
    (8, 2048),
)


@dataclass(frozen=True)
class Training:
    step: Callable[[], torch.Tensor]
    """Returns the loss."""
    finish: Callable[[], None] = lambda: None
    """Waits for work that is on no stream."""
    afterwards: Callable[[], list[str]] = list
    """Runs after the clock but under the watch, and returns lines to print."""


def _step_of(model: Any, optimizer: Any, inputs: Any, autocast: str | None = None) -> Training:
    def step() -> torch.Tensor:
        with torch.autocast(autocast or "cpu", torch.bfloat16, enabled=autocast is not None):
            loss = model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Training(step)


def passes_alone(workload: Workload, inputs: Any, options: Options) -> Training:
    model = workload.model(options).bfloat16()

    def step() -> torch.Tensor:
        (loss := model(**inputs).loss).backward()
        model.zero_grad()
        return loss

    return Training(step)


def resident(workload: Workload, inputs: Any, options: Options) -> Training:
    model = workload.model(options)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    return _step_of(model, optimizer, inputs, options.device)


def _start_group(backend: str) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def fsdp2(workload: Workload, inputs: Any, options: Options) -> Training:
    from torch.distributed import fsdp

    _start_group("cpu:gloo,cuda:nccl")
    model = workload.model(options)
    for module in (*model.transformer.h, model):
        fsdp.fully_shard(
            module,
            mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16),
            offload_policy=fsdp.CPUOffloadPolicy(),
        )
    return _step_of(model, torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True), inputs)


def zero_offload(workload: Workload, inputs: Any, options: Options) -> Training:
    import deepspeed

    _start_group("nccl")
    model = workload.model(options)
    to_host = {"device": "cpu", "pin_memory": True}
    config = {
        "train_micro_batch_size_per_gpu": len(inputs["labels"]),
        "bf16": {"enabled": True},
        "gradient_clipping": MAX_NORM,
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE}},
        "zero_optimization": {"stage": 2, "overlap_comm": True, "offload_optimizer": to_host},
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    def step() -> torch.Tensor:
        engine.backward(loss := engine(**inputs).loss)
        engine.step()
        return loss

    return Training(step)


def offloaded(row: "Row", workload: Workload, inputs: Any, options: Options) -> Training:
    from snugfit_elixir_chunk import save_training_state
    from snugfit_elixir_chunk._offload.owner import runtime_of
    from snugfit_fx_tracing import LazyInitContext

    if options.device == "cuda":
        cap = CAP_OVER_BUDGET * row.device_bytes(options)
        torch.cuda.set_per_process_memory_fraction(min(cap / torch.cuda.mem_get_info()[1], 1.0))
    build = workload.builder(options)
    with LazyInitContext():
        model = build()
    host_budget = row.host_gib * GIB if row.host_gib else "auto"
    if row.process_gib:
        host_budget = row.process_gib * GIB - _peak_host_bytes() - LATER_HOST_BYTES
    model, optimizer = snugfit.offload(
        snugfit.fit(model, outputs=("loss",)),
        torch.optim.AdamW(model.parameters(), LEARNING_RATE),
        kwargs=inputs,
        device_budget=row.device_bytes(options),
        host_budget=host_budget,
        dtype=torch.bfloat16,
        max_grad_norm=MAX_NORM,
    )
    engine = runtime_of(model).engine

    def step() -> torch.Tensor:
        (loss := model(**inputs).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def finish() -> None:
        engine.lanes.finish(*(fence for bundle in engine.bundles for fence in bundle.fences))

    def afterwards() -> list[str]:
        plan = model.offload_plan
        lines = [
            f"predicted {plan.step_seconds * 1e3:.0f} ms and {plan.device_bytes / GIB:.2f} GiB, "
            f"with {plan.host_bytes / GIB:.1f} GiB of state on the host"
        ]
        if options.save:
            with tempfile.TemporaryDirectory(dir=options.save) as folder:
                began = time.perf_counter()
                save_training_state(folder, model, optimizer)
                lines.append(f"saved in {time.perf_counter() - began:.1f} s")
        return lines + str(plan).splitlines() * options.plans

    return Training(step, finish, afterwards)


@dataclass(frozen=True)
class Row:
    title: str
    peer: Callable[[Workload, Any, Options], Training] | None = None
    """None is snugfit."""
    workload: Workload = GPT2_XL
    device_gib: int | None = None
    host_gib: int | None = None
    process_gib: int | None = None
    """For all of the process's host memory."""

    def device_bytes(self, options: Options) -> int | None:
        return self.device_gib and self.device_gib * (2**19 if options.tiny else GIB)


ROWS = {
    "passes": Row("forward and backward alone", passes_alone),
    "resident": Row("all on the GPU, autocast", resident),
    "deepspeed": Row("DeepSpeed ZeRO-2 offload", zero_offload),
    "fsdp2": Row("FSDP2 CPU offload", fsdp2),
    "snugfit-6": Row("snugfit, 6 GiB", device_gib=6),
    "snugfit-9": Row("snugfit, 9 GiB, process in 24 GiB", device_gib=9, process_gib=24),
    "snugfit-32": Row("snugfit, 32 GiB", device_gib=32),
    "llama-10b": Row("snugfit, 67 GiB, host 106 GiB", workload=LLAMA_10B, device_gib=67, host_gib=106),
}


def _peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _timed(training: Training, steps: int, device: str) -> tuple[float, list[float]]:
    """Seconds a step, and the losses. Steps overlap, so only the last is waited for, with its update."""
    began = time.perf_counter()
    losses = [training.step().detach() for _ in range(steps)]
    training.finish()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps, [each.item() for each in losses]


def measure(row: Row, options: Options) -> None:
    """A budget is watched from before the model is built. A peer's peak is that of its steps alone."""
    torch.manual_seed(0)
    began, inputs = time.perf_counter(), row.workload.inputs(options)
    start = partial(row.peer or partial(offloaded, row), row.workload, inputs, options)
    training = start() if row.peer else None
    held = torch.cuda.memory_allocated() if options.device == "cuda" else 0
    with snugfit.watch(device=options.device) as usage:
        training = training or start()
        start_seconds = time.perf_counter() - began
        first_loss = _timed(training, WARM_UP_STEPS, options.device)[1][0]
        seconds, losses = _timed(training, options.steps, options.device)
        lines = training.afterwards()
    device_bytes, host_bytes = held + usage.peak_bytes, _peak_host_bytes()
    print(
        f"  {row.title:36}{seconds * 1e3:8.0f} ms {inputs['labels'].numel() / seconds:8,.0f} tokens/s"
        f"  device {device_bytes / GIB:6.2f} GiB  host {host_bytes / GIB:5.1f} GiB"
        f"  start-up {start_seconds:4.0f} s  loss {first_loss:.3f} to {losses[-1]:.3f}"
    )
    if options.records:
        figures = {"seconds": seconds, "device_bytes": device_bytes, "host_bytes": host_bytes}
        record = {"workload": "offload", "way": row.title, "start_seconds": start_seconds, **figures}
        with open(options.records, "a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)
    if usage.reserved_bytes is not None:
        lines.insert(0, f"the allocator reserves {usage.reserved_bytes / GIB:.2f} GiB")
    print("".join(f"    {line}\n" for line in lines), end="", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()
    for name, used, limit in (
        ("device", device_bytes, row.device_bytes(options)),
        ("host", host_bytes, row.process_gib and row.process_gib * GIB),
    ):
        if limit and used > limit:
            sys.exit(f"    OVER BUDGET on the {name}: {used:,} bytes, against {limit:,}")


def _why_skipped(row: Row, options: Options) -> str | None:
    if row.peer in (fsdp2, zero_offload) and options.device != "cuda":
        return "it needs a GPU"
    if row.peer is zero_offload and importlib.util.find_spec("deepspeed") is None:
        return "DeepSpeed is not installed: pip install deepspeed"
    return None


def _in_own_process(name: str, options: Options) -> bool:
    flags = [f"--device={options.device}", f"--steps={options.steps}", f"--save={options.save}"]
    flags += [f"--records={options.records}"]
    flags += ["--tiny"] * options.tiny + ["--plans"] * options.plans
    if code := subprocess.run([sys.executable, __file__, name, "--here", *flags]).returncode:
        print(f"  {ROWS[name].title:36}FAILED with exit code {code}", flush=True)
    return not code


def _options() -> Options:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="row", help=", ".join(ROWS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tiny", action="store_true", help="toy models, and device budgets to match")
    parser.add_argument("--steps", type=int, default=10, help="how many are timed")
    parser.add_argument("--save", default="", metavar="FOLDER", help="also save there, then delete the save")
    parser.add_argument("--records", default="", metavar="FILE", help="add the figures there, for report.py")
    parser.add_argument("--plans", action="store_true", help="print each plan")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True, help="the other ways")
    parser.add_argument("--here", action="store_true", help="run one row in this process")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row is named {', '.join(sorted(unknown))}; there are {', '.join(ROWS)}")
    if options.steps < 1 or (options.here and len(options.rows) != 1):
        parser.error("--steps must be 1 or more, and --here takes exactly one row")
    if options.save and not os.path.isdir(options.save):
        parser.error(f"--save needs a folder that exists, but got {options.save}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; --device cpu --tiny runs the code without one")
    return options


def main() -> None:
    options = _options()
    if options.here:
        measure(ROWS[options.rows[0]], options)
        return
    machine = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{machine}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}")
    workload, all_ran = None, True
    for name in options.rows or [name for name, row in ROWS.items() if options.peers or not row.peer]:
        if (row := ROWS[name]).workload is not workload:
            workload = row.workload
            title = f"A toy in place of {workload.title}" if options.tiny else workload.title
            print(f"\n{title}; bfloat16, checkpointing, AdamW, clipping at {MAX_NORM}", flush=True)
        if reason := _why_skipped(row, options):
            print(f"  {row.title:36}skipped, as {reason}", flush=True)
        else:
            all_ran &= _in_own_process(name, options)
    sys.exit(not all_ran)


if __name__ == "__main__":
    os.environ["SNUGFIT_DISABLE_CACHE"] = "1"  # A stored plan would hide the time to plan.
    main()
