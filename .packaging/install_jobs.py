"""The main job of each package. `installs.py` runs one in an environment that has only that package."""

import copy
import json
import subprocess
import sys
import warnings
from importlib.metadata import entry_points
from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close


def mlp():
    return nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16)), torch.randn(509, 16)


def command(*arguments):
    program = Path(sys.executable).with_name("snugfit")
    return subprocess.run([program, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def model_source(distribution, name):
    (entry,) = entry_points(group="snugfit", name=distribution)
    source = entry.load().snugfit_model_source(name)
    args, kwargs = source.make_inputs(dict.fromkeys(source.sizes, 4))
    return source.build()(*args, **kwargs)


def core():
    """With no provider, its job is to say what to install."""
    import snugfit

    model, batch = mlp()
    try:
        snugfit.estimate(model, (batch,))
    except snugfit.SnugfitError as error:
        assert "Install snugfit-fx-tracing" in str(error), error
    else:
        raise AssertionError("Core alone made an estimate, so the environment is not clean.")


def kernels():
    from snugfit_kernels import attention, attention_twin

    arguments = (*torch.randn(3, 2, 4, 37, 32), [torch.randn(1, 4, 37, 37)], None, 0.0, 0.2)
    assert_close(attention(*arguments), attention_twin(*arguments))


def fx_tracing():
    from snugfit_fx_tracing import symbolic_trace

    model, batch = mlp()
    assert_close(symbolic_trace(model, meta_args={"input": batch.to("meta")})(batch), model(batch))


def meta_prop():
    from snugfit.plugin import TensorMetadata, check_axis_rules
    from snugfit_meta_prop import MetaInfoProp

    left, right = torch.randn(50, 30, dtype=torch.float64), torch.randn(30, 70, dtype=torch.float64)
    module = torch.fx.symbolic_trace(lambda left, right: torch.ops.aten.mm.default(left, right))
    for node, tensor in zip(module.graph.find_nodes(op="placeholder"), (left, right), strict=True):
        node.meta["tensor_meta"] = TensorMetadata.of(tensor)
    facts = MetaInfoProp(module).run()
    assert facts.flops == 2 * 50 * 30 * 70 and facts.peak_bytes >= 50 * 70 * 8
    assert len(check_axis_rules(torch.ops.aten.mm.default, left, right)) == 3


def autochunk():
    import snugfit

    model, batch = mlp()
    fitted = snugfit.fit(model, "1MiB")
    with torch.no_grad():
        plan = fitted.plan(batch)
        assert plan.peak_bytes <= 2**20 < plan.eager_peak_bytes
        assert_close(fitted(batch), model(batch))
    (found,), (expected,) = (torch.autograd.grad(f(batch).mean(), model[0].weight) for f in (fitted, model))
    assert_close(found, expected)


def autoparallel():
    import snugfit

    model, batch = mlp()
    alone, shared = (snugfit.plan_sharding(model, (batch.repeat(8, 1),), mesh=(size,)) for size in (1, 2))
    assert shared.peak_bytes < alone.peak_bytes


def elixir_chunk():
    import snugfit

    plain, batch = mlp()
    model = copy.deepcopy(plain)
    offloaded = snugfit.offload(model, torch.optim.SGD(model.parameters(), lr=0.1), (batch,))
    for each, optimizer in (offloaded, (plain, torch.optim.SGD(plain.parameters(), lr=0.1))):
        each(batch).square().mean().backward()
        optimizer.step()
    assert_close(offloaded[0](batch), plain(batch))


def monitor():
    import snugfit

    with snugfit.watch("8MiB", device="cpu") as usage:
        torch.ones(1024, 1024)
    assert usage.peak_bytes == 4 * 2**20


def cli():
    listed = json.loads(command("plugins", "--json"))["plugins"]
    assert {each["status"] for each in listed} == {"loaded"}, listed
    assert "fitted" in command("demo", "--device=cpu", "--sequences=16", "--residues=48")


def models():
    assert all(each.isfinite().all() for each in model_source("snugfit-models", "evoformer"))


def transformers_model():
    from transformers import GPT2Config

    GPT2Config(n_layer=1, n_embd=16, n_head=2, architectures=["GPT2LMHeadModel"]).save_pretrained("tiny")
    assert model_source("snugfit-transformers", "hf:tiny").logits.shape == (4, 4, 50257)


def transformers():
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    import snugfit

    transformers_model()
    config = LlamaConfig(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    model, ids = LlamaForCausalLM(config), torch.randint(config.vocab_size, (256,))
    expected = model(ids[None], labels=ids[None]).loss.item()
    args = TrainingArguments("run", max_steps=1, save_strategy="no", use_cpu=True)
    trainer = Trainer(model, args, train_dataset=[{"input_ids": ids, "labels": ids}])
    found = snugfit.fit(trainer, device_budget="40MiB").train().training_loss
    assert snugfit.report(trainer).plans > 0 and abs(found - expected) < 1e-4


def bitsandbytes():
    import bitsandbytes  # noqa: F401  It defines the operators.

    from snugfit.plugin import OpCall, TensorMetadata

    (entry,) = entry_points(group="snugfit", name="snugfit-bitsandbytes")
    rows, packed, scales = map(TensorMetadata.of, (torch.ones(5, 64), torch.ones(2048, 1), torch.ones(64)))
    call = OpCall(torch.ops.bitsandbytes.gemm_4bit.default, (rows, packed, [64, 64], scales, 64, "nf4"))
    assert [axis.size for axis in entry.load().snugfit_axis_rules(call)] == [5]


def diffusers():
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    import snugfit

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    plain = DDIMPipeline(UNet2DModel(8, block_out_channels=[64], **blocks), DDIMScheduler())
    pipes = plain, snugfit.fit(copy.deepcopy(plain), device_budget="2MiB", device="cpu")
    call = {"num_inference_steps": 2, "output_type": "np"}
    assert_close(*(each(generator=torch.Generator().manual_seed(0), **call).images for each in pipes))


def lightning():
    from lightning import LightningModule, Trainer

    import snugfit

    class Module(LightningModule):
        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    plain = Module()
    plain.model, batch = mlp()
    modules = plain, snugfit.fit(copy.deepcopy(plain), device_budget="2MiB")
    for each in modules:
        Trainer(accelerator="cpu", max_steps=1, barebones=True).fit(each, iter([batch]))
    assert snugfit.report(modules[1]).plans > 0
    assert_close(*(each.state_dict() for each in modules))


def accelerate():
    from accelerate import Accelerator

    import snugfit

    plain, batch = mlp()
    models = []
    for accelerator in (Accelerator(cpu=True), snugfit.fit(Accelerator(cpu=True), device_budget="2MiB")):
        model = copy.deepcopy(plain)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        models.append(model)
    assert snugfit.report(models[1]).plans > 0
    assert_close(*(each.state_dict() for each in models))


def pytest_plugin():
    tests = [
        f"@pytest.mark.memory_budget('{budget}', device='cpu')\ndef test_{name}(): torch.ones(1024, 1024)\n"
        for name, budget in (("fits", "8MiB"), ("is_over", "1MiB"))
    ]
    Path("test_budgets.py").write_text("".join(["import pytest, torch\n", *tests]))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--strict-markers", "test_budgets.py"],
        capture_output=True,
        text=True,
    )
    assert "1 failed, 1 passed" in done.stdout and "::test_is_over" in done.stdout, done.stdout + done.stderr


def everything():
    for job in (cli, autochunk, autoparallel, elixir_chunk, monitor, transformers_model):
        job()


JOBS = {
    "snugfit-all": everything,
    "snugfit": core,
    "snugfit-accelerate": accelerate,
    "snugfit-autochunk": autochunk,
    "snugfit-autoparallel": autoparallel,
    "snugfit-bitsandbytes": bitsandbytes,
    "snugfit-cli": cli,
    "snugfit-diffusers": diffusers,
    "snugfit-elixir-chunk": elixir_chunk,
    "snugfit-fx-tracing": fx_tracing,
    "snugfit-kernels": kernels,
    "snugfit-lightning": lightning,
    "snugfit-meta-prop": meta_prop,
    "snugfit-models": models,
    "snugfit-monitor": monitor,
    "snugfit-transformers": transformers,
    "pytest-snugfit": pytest_plugin,
}

if __name__ == "__main__":
    warnings.filterwarnings("error", "The snugfit plugin")
    torch.manual_seed(0)
    JOBS[sys.argv[1]]()
    ours = [module for name, module in sys.modules.items() if "snugfit" in name.partition(".")[0]]
    strays = [each.__file__ for each in ours if not Path(each.__file__).is_relative_to(sys.prefix)]
    assert not strays, f"These were imported from outside the environment: {strays}"
