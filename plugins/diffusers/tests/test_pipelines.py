"""`snugfit.fit` on real diffusers pipelines, against the plain pipeline with the same seed."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import snugfit

diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
from tiny_pipelines import built, flux, modules, picture, sdxl, stable_diffusion, wan, weight_bytes  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:The budget is unverified", "error:The model is traced again")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def same(found, expected):
    assert expected.std() > 0.05
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def pair(family, device, **options):
    """By default the budget is a third of the weights. cuDNN's workspaces need more for a small UNet."""
    plain = built(family, device).to(device)
    thirds = 2 if device == "cuda" and family in (stable_diffusion, sdxl) else 1
    budget = options.pop("device_budget", weight_bytes(*modules(plain)) * thirds // 3)
    return plain, snugfit.fit(built(family, device), device_budget=budget, device=device, **options), budget


def lora(pipeline, seed, component="transformer"):
    """In PEFT's format, for every query and value projection."""
    random, found = torch.Generator().manual_seed(seed), {}
    for name, layer in getattr(pipeline, component).named_modules():
        if name.endswith(("to_q", "to_v", "q_proj", "v_proj")):
            shapes = {"A": (4, layer.in_features), "B": (layer.out_features, 4)}
            for side, shape in shapes.items():
                found[f"{component}.{name}.lora_{side}.weight"] = (
                    torch.randn(shape, generator=random) / shape[1] ** 0.5
                )
    return found


@pytest.mark.parametrize(
    "family", [pytest.param(stable_diffusion, marks=slow), pytest.param(sdxl, marks=slow), flux, wan]
)
def test_a_third_of_the_weights_gives_the_same_picture(family, device):
    plain, pipe, budget = pair(family, device)
    expected = [picture(plain, seed_on) for seed_on in ("cpu", device)]
    with snugfit.watch(budget, device=device) as usage:
        found = [picture(pipe, seed_on) for seed_on in ("cpu", device)]
    assert usage.peak_bytes > budget / (2 if device == "cpu" else 4)
    assert max(map(weight_bytes, modules(plain))) > budget
    assert pipe._execution_device.type == pipe.device.type == device
    same(np.stack(found), np.stack(expected))


def test_a_pipeline_that_fits_runs_as_it_is_and_stays_on_the_device(device):
    plain, pipe, _ = pair(flux, device, device_budget="1GiB")
    assert np.array_equal(picture(pipe), picture(plain))
    places = [weight.data_ptr() for each in modules(pipe) for weight in each.parameters()]
    picture(pipe)
    assert places == [weight.data_ptr() for each in modules(pipe) for weight in each.parameters()]
    assert {each.device.type for each in modules(pipe)} == {device}


def test_later_calls_trace_nothing():
    _, pipe, _ = pair(flux, "cpu")
    expected, first = picture(pipe), snugfit.report(pipe)
    assert np.array_equal(picture(pipe), expected)
    second = snugfit.report(pipe)
    assert len(second.parts) == 4 and second.calls == 2 * first.calls and second.traces == first.traces > 0


def test_loras_are_loaded_swapped_scaled_fused_and_unloaded(device):
    plain, pipe, budget = pair(flux, device)
    first, second = lora(plain, 1) | lora(plain, 2, "text_encoder"), lora(plain, 3)
    steps = [
        lambda each: None,
        lambda each: each.load_lora_weights(dict(first), adapter_name="first"),
        lambda each: each.transformer.load_lora_adapter(dict(second), adapter_name="second"),
        lambda each: each.set_adapters(["first", "second"], [0.3, 0.8]),
        lambda each: each.set_adapters("first", 2.0),
        lambda each: each.disable_lora(),
        lambda each: (each.enable_lora(), each.fuse_lora(lora_scale=0.7)),
        lambda each: (each.unfuse_lora(), each.unload_lora_weights()),
    ]
    before = 0
    for step in steps:
        step(plain), step(pipe)
        expected = picture(plain)
        with snugfit.watch(budget, device=device):
            found = picture(pipe)
        same(found, expected)
        assert abs(found - before).max() > 1e-3
        before = found


def test_a_lora_can_be_scaled_for_one_call_and_turned_off_by_a_callback():
    def turn_off(pipeline, step, timestep, values):
        pipeline.disable_lora()
        return values

    plain, pipe, _ = pair(flux, "cpu")
    for each in (plain, pipe):
        each.load_lora_weights(lora(each, 1))
    for arguments in ({"joint_attention_kwargs": {"scale": 0.4}}, {"callback_on_step_end": turn_off}):
        same(picture(pipe, **copy.deepcopy(arguments)), picture(plain, **arguments))


def test_layerwise_casting_keeps_its_weights_in_float8(device):
    plain, pipe, budget = pair(flux, device, device_budget=(1 if device == "cpu" else 20) << 20)
    for each in (plain, pipe):
        each.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    expected = picture(plain)
    with snugfit.watch(budget, device=device):
        found, traces = picture(pipe), snugfit.report(pipe).traces
    same(found, expected)
    same(picture(pipe), expected)
    assert snugfit.report(pipe).traces == traces
    assert weight_bytes(pipe.transformer) == weight_bytes(plain.transformer)


def test_what_is_saved_is_the_plain_pipeline(tmp_path, device):
    plain, pipe, _ = pair(flux, device)
    expected = picture(plain)
    picture(pipe)
    pipe.save_pretrained(tmp_path / "fitted", max_shard_size="1MB")
    plain.save_pretrained(tmp_path / "plain", max_shard_size="1MB")
    fitted, usual = (
        {each.relative_to(folder): each.read_bytes() for each in folder.rglob("*.*")}
        for folder in (tmp_path / "fitted", tmp_path / "plain")
    )
    assert fitted == usual
    loaded = type(pipe).from_pretrained(tmp_path / "fitted")
    assert type(loaded) is diffusers.FluxPipeline
    same(picture(loaded.to(device)), expected)


def test_it_is_used_as_before(device):
    plain, pipe, budget = pair(stable_diffusion, device)
    assert isinstance(pipe, diffusers.StableDiffusionPipeline) and pipe.to(device) is pipe
    assert type(pipe.unet) is diffusers.UNet2DConditionModel
    for each in (plain, pipe):
        each.scheduler = diffusers.EulerDiscreteScheduler.from_config(each.scheduler.config)
    same(picture(pipe), picture(plain))
    assert pipe.guidance_scale == 7.5
    with torch.no_grad():
        found, expected = (each.encode_prompt("a dog", device, 1, False)[0] for each in (pipe, plain))
    torch.testing.assert_close(found, expected)

    arguments = {"image": torch.rand(1, 3, 16, 16), "strength": 0.7}
    other, usual = map(diffusers.AutoPipelineForImage2Image.from_pipe, (pipe, plain))
    expected = picture(usual, **arguments)
    same(picture(other, **arguments), expected)
    other = snugfit.fit(other, device_budget=budget)
    with snugfit.watch(budget, device=device):
        found = picture(other, **arguments), picture(pipe)
    same(found[0], expected)
    same(found[1], picture(plain))


def test_components_can_be_replaced_and_cast_and_the_fit_undone(device):
    plain, pipe, budget = pair(flux, device)
    picture(pipe)
    for each in (plain, pipe):
        torch.manual_seed(5)
        each.vae = diffusers.AutoencoderKL.from_config(each.vae.config).to(device if each is plain else "cpu")
    same(picture(pipe), picture(plain))
    for each in (plain, pipe):
        each.to(torch.bfloat16).to(torch.float32)
    with snugfit.watch(budget, device=device):
        found = picture(pipe)
    same(found, picture(plain))
    with pytest.raises(snugfit.SnugfitError, match=r"takes turns on .*, so .to\(\) to meta is refused"):
        pipe.to("meta")
    with pytest.raises(snugfit.SnugfitError, match="cannot be pickled or copied"):
        copy.deepcopy(pipe.vae)
    pipe.remove_all_hooks()
    assert not any({"forward", "to", "_hf_hook"} & vars(each).keys() for each in modules(pipe))
    same(picture(copy.deepcopy(pipe._snugfit_plain).to(device)), found)


@slow
@pytest.mark.parametrize("family", [flux, sdxl, wan])
def test_a_refusal_names_a_budget_for_the_whole_pipeline(family, device):
    plain, pipe, _ = pair(family, device, device_budget="16KiB")
    steps, generator = [], torch.Generator().manual_seed(1)
    state = generator.get_state()
    with pytest.raises(snugfit.BudgetError, match="smallest device_budget that works") as refusal:
        picture(pipe, generator=generator, callback_on_step_end=lambda *_: steps.append(1))
    assert not steps and torch.equal(generator.get_state(), state)
    assert "text_encoder" not in str(refusal.value)  # It was refused first, but another needs more.
    pipe, expected = snugfit.fit(pipe, device_budget=refusal.value.minimum_bytes), picture(plain)
    with snugfit.watch(refusal.value.minimum_bytes, device=device):
        found = picture(pipe), picture(pipe)
    same(found[1], expected)


def test_a_refusal_looks_past_the_component_that_was_refused(device):
    """The denoiser is refused first. The picture needs more, and is made last."""
    call = {"batch_size": 2, "num_inference_steps": 2}
    plain, pipe, _ = pair(upscaling, device, device_budget="4KiB")
    with pytest.raises(snugfit.BudgetError, match="smallest device_budget that works") as refusal:
        picture(pipe, **call)
    assert "unet" not in str(refusal.value)
    pipe, expected = snugfit.fit(pipe, device_budget=refusal.value.minimum_bytes), picture(plain, **call)
    with snugfit.watch(refusal.value.minimum_bytes, device=device):
        found = picture(pipe, **call), picture(pipe, **call)
    same(found[1], expected)


class Upscaling(diffusers.DiffusionPipeline):
    """A user's own pipeline, of modules that are quick to plan."""

    def __init__(self, unet, vae):
        self.register_modules(unet=unet, vae=vae)

    @torch.no_grad()
    def __call__(self, batch_size, num_inference_steps, generator, **_):
        latents = torch.randn(batch_size, 4, 8, 8, generator=generator).to(self._execution_device)
        for _ in range(num_inference_steps):
            latents = latents - self.unet(latents)
        return (self.vae(latents).clamp(-1, 1).cpu().numpy(),)


class Layers(nn.Sequential, diffusers.ModelMixin):
    pass


def upscaling(scale):
    return Upscaling(
        Layers(nn.Linear(8, 256), nn.Linear(256, 8)), Layers(nn.Linear(8, 8), nn.Upsample(scale_factor=16))
    )


def test_a_plain_budget_holds_the_activations():
    plain = built(flux)
    arguments = {"height": 48, "width": 48, "num_inference_steps": 1}
    with snugfit.watch(device="cpu") as usage:
        expected = picture(plain, **arguments)
    budget = usage.peak_bytes // 2
    pipe = snugfit.fit(plain, budget)
    with warnings.catch_warnings(), snugfit.watch(budget, device="cpu"):
        warnings.simplefilter("error", UserWarning)
        found = picture(pipe, **arguments)
    same(found, expected)
    assert not any("decode" in vars(each) for each in modules(plain))
    again = pickle.loads(pickle.dumps(pipe))
    assert type(again) is type(pipe) and again.vae is not pipe.vae
    pipe.load_lora_weights(lora(plain, 1))
    same(picture(pipe), picture(plain))
    with pytest.raises(snugfit.BudgetError):
        picture(snugfit.fit(pipe, 100))


def test_what_makes_no_sense_is_refused():
    pipe = built(flux)
    optimizer = torch.optim.SGD(pipe.transformer.parameters())
    for name, value in {"optimizer": optimizer, "dtype": torch.bfloat16, "outputs": ("images",)}.items():
        with pytest.raises(ValueError, match=f"takes no {name} for a FluxPipeline"):
            snugfit.fit(pipe, device_budget="1GiB", **{name: value})
    with pytest.raises(snugfit.BudgetError, match="smallest host_budget"):
        snugfit.fit(pipe, device_budget="1MiB", host_budget="1MiB")
    with pytest.raises(snugfit.SnugfitError, match="have a device_budget already"):
        snugfit.fit(snugfit.fit(built(flux), device_budget="1GiB"), "1GiB")
    pipe.transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    with pytest.raises(snugfit.SnugfitError, match="its transformer has group offloading"):
        snugfit.fit(pipe, device_budget="1GiB")
    (pipe := snugfit.fit(built(flux), device_budget="1GiB")).enable_model_cpu_offload(device="cpu")
    with pytest.raises(snugfit.SnugfitError, match="accelerate's hooks"):
        snugfit.fit(pipe, device_budget="1GiB")
    with pytest.raises(snugfit.SnugfitError, match="accelerate's hooks"):
        picture(pipe)


@pytest.mark.gpu
def test_a_pipeline_on_the_cpu_computes_on_the_card():
    pipe = snugfit.fit(built(flux), device_budget="1GiB")
    assert picture(pipe, output_type="pt").is_cuda
