"""The command's predictions, against whole traces, the planner, and runs of the printed call."""

import json
import shlex
import weakref

import pytest
import torch
from typer.testing import CliRunner

import snugfit
from snugfit.internal.planning import plan_of
from snugfit_cli._analysis.advice import with_gradients
from snugfit_cli._analysis.planning import trace_of
from snugfit_cli._app import app
from snugfit_cli._predict.calls import costs_of
from snugfit_cli._predict.growth import growth_of, whole_trace
from snugfit_cli._terminal.options import Request
from snugfit_cli._workloads.workload import prepare

transformers = pytest.importorskip("transformers")
slow = pytest.mark.slow
GIB = 2**30
SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "vocab_size": 1009}
LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256, "dtype": "bfloat16"}
OTHERS = ("GPT2LMHeadModel", "MixtralForCausalLM", "FalconForCausalLM", "T5ForConditionalGeneration")


def run(line, exit_code=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


def saved(folder, architecture, weights=False, **settings):
    cls = getattr(transformers, architecture)
    config = cls.config_class(**settings, architectures=[architecture])
    (cls(config) if weights else config).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.fixture
def llama_8b(tmp_path):
    pytest.importorskip("snugfit_bitsandbytes")
    return saved(tmp_path, "LlamaForCausalLM", **LLAMA_8B, max_position_embeddings=131072)


def test_an_8b_model_on_a_24_gib_card_gets_the_ways_and_one_call(llama_8b):
    data = run(f"estimate {llama_8b} --device-memory 24GiB --train --json", 1)
    full, lean, lora, qlora = data["ways"]
    assert [each["chosen"] for each in data["ways"]] == [False, False, True, False]
    assert full["host_bytes"] > 100 * GIB > lean["host_bytes"] > lora["host_bytes"] == 0
    assert qlora["device_bytes"] < lora["device_bytes"] <= data["device_budget_bytes"] < 24 * GIB
    assert lora["longest"] == 131072 and lora["host_bytes_at_longest"] > 32 * GIB
    assert "peft.get_peft_model" in data["call"] and "BitsAndBytes" not in data["call"]
    assert [(each["lever"], each["helps"]) for each in data["advice"][:2]] == [
        ("fit", False),
        ("offload", True),
    ]


@slow
def test_a_small_host_rules_ways_out_and_shortens_the_others(llama_8b):
    data = run(f"limit {llama_8b} --card 4090 --host-memory 16GiB --train --json")
    full, lean, lora, qlora = (each["longest"] for each in data["ways"])
    assert full == lean == 0 < lora < qlora < 131072
    assert max(each["host_bytes_at_longest"] or 0 for each in data["ways"]) <= 16 * GIB


@pytest.mark.slow
def test_a_named_way_is_planned_or_refused(llama_8b):
    report = run(f"plan {llama_8b} --card 4090 --lora 8 --quantise 4bit --optimizer muon")
    assert all(each in report for each in ("r=8", "load_in_4bit", "torch.optim.Muon", "are predictions"))
    assert "not predicted to fit" in run(f"plan {llama_8b} --card 4090 --host-memory 16GiB --lora 0", 1)
    assert "nothing to train" in run(f"plan {llama_8b} --train --quantise nf4", 2)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("LlamaForCausalLM", "--train"),
        pytest.param("LlamaForCausalLM", "", marks=slow),
        pytest.param("LlamaForCausalLM", "--lora 4 --quantise nf4", marks=slow),
        pytest.param("Gemma3ForCausalLM", "--lora 4", marks=slow),
        pytest.param("BertForMaskedLM", "--train", marks=slow),
    ],
)
def test_a_few_layers_tell_what_all_of_them_need(tmp_path, architecture, options):
    more = {"sliding_window": 64} if "Gemma" in architecture else {}
    name = saved(tmp_path, architecture, **SMALL, **more, num_hidden_layers=18)
    line = f"estimate {name} --card A100 -s batch=3 -s tokens=301 {options} --json"
    short, whole = run(line), run(f"{line} --check")
    assert (short["shortened"], whole["shortened"]) == (True, False)
    sizes = {key: size for key, size in whole.items() if key.endswith("_bytes") or key == "parameters"}
    assert {key: short[key] for key in sizes} == pytest.approx(sizes, rel=0.02)


@pytest.mark.parametrize(
    "way",
    [
        "--lora 4",
        pytest.param("--lora 4 --quantise nf4", marks=slow),
        pytest.param("--lora 4 --quantise int8", marks=slow),
        pytest.param("--lora 4 --optimizer adamw8bit", marks=slow),
        pytest.param("--optimizer adamw", marks=slow),
        pytest.param("--optimizer adafactor", marks=slow),
        pytest.param("--optimizer muon", marks=slow),
        pytest.param("--quantise nf4", marks=slow),
    ],
)
@pytest.mark.parametrize("host", ["--host-memory 16MiB", pytest.param("", marks=slow)])
def test_the_printed_call_runs_the_longest_input_within_the_device(tmp_path, way, host):
    pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    name = saved(
        tmp_path, "LlamaForCausalLM", True, **SMALL, num_hidden_layers=3, max_position_embeddings=8192
    )
    is_full = way.startswith("--optimizer")
    memory = "--device-memory 24MiB" if is_full else "--device-memory 12MiB"
    data = run(f"limit {name} --device cpu {memory} {host} {way} --json")
    (chosen,) = (each for each in data["ways"] if each["chosen"])
    assert 128 < chosen["longest"] < 8192  # Memory sets it.
    names, ids = {}, torch.randint(1009, (1, chosen["longest"]))
    *set_up, fit = data["call"].splitlines()
    exec("\n".join(set_up), names)
    # `watch` sees only what is new. bitsandbytes may replace a weight, to repack it for this CPU.
    old = weakref.WeakSet(each.untyped_storage() for each in names["model"].parameters())
    exec(fit.replace("device_budget", f"host_budget={data['host_budget_bytes']}, device_budget"), names)
    with snugfit.watch(device="cpu") as usage:
        for _ in range(2):
            if data["train"]:
                names["model"](input_ids=ids, labels=ids).loss.backward()
                names["optimizer"].step()
                names["optimizer"].zero_grad()
            else:
                result = names["model"](input_ids=ids)
                assert result.logits.isfinite().all()
    plain = sum(each.nbytes() for each in old)
    is_resident = "All of the state stays" in str(names["model"].offload_plan)
    assert (
        data["device_budget_bytes"] / 3
        < usage.peak_bytes + plain * is_resident
        <= data["device_budget_bytes"]
    )


@slow
@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", *OTHERS])
def test_the_stand_ins_are_as_large_as_the_real_layers(tmp_path, architecture):
    pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    from snugfit_elixir_chunk._offload.holdings import Holdings

    more = {"decoder_start_token_id": 0} if "T5" in architecture else {"num_key_value_heads": 2}
    name = saved(tmp_path, architecture, True, **SMALL, num_hidden_layers=3, **more)
    options = f"{name} --device cpu --device-memory 1GiB --lora 4 --quantise nf4 --json"
    data, names = run(f"estimate {options}"), {}
    exec(run(f"plan {options}")["call"].rpartition("\n")[0], names)
    model = names["model"]
    assert data["optimizer_bytes"] == 2 * sum(
        each.nbytes for each in model.parameters() if each.requires_grad
    )
    assert data["weight_bytes"] == pytest.approx(
        sum(x.nbytes for x in Holdings(model, True).tensors), rel=0.02
    )


@pytest.mark.parametrize(
    ("architecture", "settings", "tokens", "lora", "checkpoints"),
    [
        ("LlamaForCausalLM", LLAMA_8B, 8192, 0, 12),
        pytest.param("LlamaForCausalLM", LLAMA_8B, 8192, 16, 4, marks=slow),
        pytest.param("LlamaForCausalLM", LLAMA_8B, 8192, 16, 0, marks=slow),
        pytest.param("LlamaForCausalLM", LLAMA_8B, 131072, 16, 0, marks=slow),
        pytest.param("Gemma3ForCausalLM", {"dtype": "bfloat16"}, 32768, 16, 0, marks=slow),
        pytest.param("Qwen3MoeForCausalLM", {"dtype": "bfloat16"}, 8192, 0, 0, marks=slow),
    ],
)
def test_the_planner_meets_the_predicted_memory_and_time(
    tmp_path, architecture, settings, tokens, lora, checkpoints
):
    """With room for so many times the layers' inputs beyond the predicted least."""
    name = saved(tmp_path, architecture, **settings, num_hidden_layers=4, max_position_embeddings=131072)
    request = Request(name, {"tokens": tokens}, train=True, optimizer="adamw", lora=lora)
    short, whole = (prepare(request, torch.device("cuda", 0), short=each) for each in (True, False))
    costs = costs_of(short, trace := whole_trace(short))
    least = growth_of(short, ["tokens"], tokens, trace).at(tokens)
    room = costs.least_bytes(least) + checkpoints * least.checkpoint_bytes
    predicted = costs.within(room, least, has_host=True)
    with with_gradients(whole):
        plan = plan_of(trace_of(whole, ("loss",)), room, predicted.host_bytes)
    assert plan.peak_bytes <= room < plan.eager_peak_bytes
    assert 0.85 < predicted.seconds / plan.seconds < 1.35


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("flux", "--device-memory 16MiB"),
        pytest.param("stable_diffusion", "--device-memory 16MiB", marks=slow),
        pytest.param("sdxl", "--device-memory 16MiB", marks=slow),
        pytest.param("wan", "--device-memory 40MiB", marks=slow),
    ],
)
def test_the_printed_call_runs_a_pipeline_within_the_device(tmp_path, family, options):
    pytest.importorskip("diffusers")
    import tiny_pipelines

    tiny_pipelines.built(getattr(tiny_pipelines, family)).save_pretrained(tmp_path)
    sizes = "-s height=32 -s width=32" + " -s frames=17" * (family == "wan")
    line = f"diffusers:{tmp_path} --device cpu --host-memory 1GiB --dtype fp32 {sizes} {options} --json"
    data, names = run(f"limit {line}"), {}
    (chosen,) = (each for each in data["ways"] if each["chosen"])
    most = min(chosen["longest"], 125 if family == "wan" else 4096)  # Its table of positions ends there.
    longest = {"height": 32, "width": 32} | dict.fromkeys(data["along"], most)
    longest = {key.replace("frames", "num_frames"): size for key, size in longest.items()}
    assert chosen["longest"] >= 17
    exec(data["call"], names)
    with snugfit.watch(data["device_budget_bytes"], device="cpu") as usage:
        made = names["pipe"]("a cat", **longest, num_inference_steps=2, output_type="pt")[0]
    assert made.isfinite().all() and usage.peak_bytes > data["device_budget_bytes"] / 3
    assert "is a pipeline" in run(f"estimate {line} --train", 2)["error"]


@pytest.mark.gpu
def test_the_printed_call_runs_a_quantised_pipeline(tmp_path):
    """diffusers quantises only on a GPU."""
    pytest.importorskip("diffusers"), pytest.importorskip("bitsandbytes")
    import tiny_pipelines

    tiny_pipelines.built(tiny_pipelines.flux).save_pretrained(tmp_path)
    sizes = "-s height=64 -s width=64"
    data, names = run(f"plan diffusers:{tmp_path} --device-memory 1GiB {sizes} --quantise nf4 --json"), {}
    exec(data["call"], names)
    with snugfit.watch(data["device_budget_bytes"], device="cuda"):
        made = names["pipe"]("a cat", height=64, width=64, num_inference_steps=2, output_type="pt")[0]
    assert made.isfinite().all() and names["pipe"].transformer.is_quantized


def test_a_pipelines_estimate_covers_all_of_its_models(tmp_path):
    pytest.importorskip("diffusers")
    import tiny_pipelines

    pipe = tiny_pipelines.built(tiny_pipelines.stable_diffusion)
    pipe.save_pretrained(tmp_path)
    data = run(f"estimate diffusers:{tmp_path} --device cpu --dtype fp32 -s height=64 -s width=64 --json")
    weights = tiny_pipelines.weight_bytes(*tiny_pipelines.modules(pipe))
    with snugfit.watch(device="cpu") as usage:
        pipe("a cat", height=64, width=64, num_inference_steps=2, output_type="pt")
    assert data["weight_bytes"] == pytest.approx(weights, rel=0.01)
    assert 0.95 < data["total_bytes"] / (weights + usage.peak_bytes) < 1.25


@slow
def test_the_largest_batch_is_not_far_short_of_what_the_plain_step_allows(tmp_path):
    """From a batch of 1, whose tensors a card's allocator rounds up by more than their size."""
    name = saved(tmp_path, "ViTForImageClassification")
    plain = run(f"estimate {name} --card T4 --train -s batch=64 --json")
    assert plain["verdict"] == "fits"
    assert run(f"limit {name} --card T4 --train --host-memory 1GiB --json")["ways"][0]["longest"] > 4 * 64
