"""Plans shardings on one core, and measures the first rank's peak under a fake process group, with no GPU.

python benchmarks/sharding.py [resnet|llama|peers|evoformer]

`spread.py` measures `snugfit.fit` on a mesh.
"""

import os
import resource
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import snugfit
from snugfit_fx_tracing import LazyInitContext


def planned(model, *args, **options):
    began = time.process_time()
    plan = snugfit.plan_sharding(model, *args, **options)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{plan}\nplanned in {time.process_time() - began:.1f} s, in a process of {resident:.2f} GB",
        flush=True,
    )
    return plan


def measured(model, plan, make_inputs, step):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=plan.mesh.size)
    with snugfit.watch() as usage:
        sharded = snugfit.shard(model, plan, init_device_mesh("cpu", plan.mesh.shape))
        step(sharded, make_inputs())
    dist.destroy_process_group()
    print(f"measured {usage.peak_bytes:,} bytes, predicted {plan.peak_bytes:,}", flush=True)


def resnet():
    import torchvision

    def steps(sharded, images):
        optimizer = torch.optim.AdamW(sharded.parameters())
        for _ in range(2):
            torch.nn.functional.cross_entropy(sharded(images), torch.arange(128)).backward()
            optimizer.step()
            optimizer.zero_grad()

    with LazyInitContext():
        model = torchvision.models.resnet50(num_classes=100_000)
    images = torch.empty(128, 3, 224, 224, device="meta")
    options = {"mesh": (2, 4), "device_budget": 1_620_017_824, "optimizer": torch.optim.AdamW}
    measured(model, planned(model, images, **options), lambda: torch.randn(images.shape), steps)
    with torch.device("meta"):
        model = torchvision.models.resnet50(num_classes=100_000)
    replicas = {name: [Replicate()] * 2 for name, _ in model.named_parameters()}
    try:
        snugfit.plan_sharding(model, images, placements=replicas, **options)
    except snugfit.BudgetError as error:
        print(f"With every parameter replicated: {error}")


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=32)).bfloat16()
    tokens = torch.zeros(64, 2048, dtype=torch.long)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    planned(model, (), inputs, mesh=(8, 8), device_budget="70GiB", device="cuda", optimizer=torch.optim.AdamW)


def peers():
    """Each peer fixes only where the parameters lie. The solver does the rest, which can only help it."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2)).bfloat16()
    tokens = torch.zeros(8, 2048, dtype=torch.long)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}

    def megatron(name, weight):
        is_row = name.endswith(("o_proj.weight", "down_proj.weight"))
        return [Replicate(), Shard(int(is_row)) if weight.ndim == 2 else Replicate()]

    ways = {
        "data parallel": lambda *_: [Replicate()] * 2,
        "FSDP": lambda *_: [Shard(0)] * 2,
        "Megatron": megatron,
    }
    for title, place in {**ways, "snugfit": None}.items():
        pins = place and {name: place(name, each) for name, each in model.named_parameters()}
        options = {"device_budget": "16GiB", "optimizer": torch.optim.AdamW, "device": "cuda"}
        plan = snugfit.plan_sharding(model, (), inputs, mesh=(2, 8), placements=pins, **options)
        print(f"{title:14}{plan.seconds * 1e3:7.1f} ms {plan.peak_bytes / 2**30:6.2f} GiB", flush=True)


@torch.no_grad()
def evoformer():
    from snugfit_models import Evoformer

    def inputs():
        return torch.randn(1, 64, 256, 256), torch.randn(1, 256, 256, 128)

    with snugfit.watch() as alone:
        Evoformer().eval()(*inputs())
    print(f"One device: {alone.peak_bytes:,} bytes")
    for share in (0.4, 0.2):
        plan = planned(model := Evoformer().eval(), inputs(), mesh=4, device_budget=share * alone.peak_bytes)
        measured(model, plan, inputs, lambda sharded, given: sharded(*given))


if __name__ == "__main__":
    os.environ["SNUGFIT_DISABLE_CACHE"] = "1"  # A stored plan would hide the time to plan.
    torch.set_num_threads(1)
    {"resnet": resnet, "llama": llama, "peers": peers, "evoformer": evoformer}[
        sys.argv[1] if sys.argv[1:] else "resnet"
    ]()
