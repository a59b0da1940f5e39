import re
from pathlib import Path

import pytest
import torch

import snugfit
from snugfit._text.sizes import format_size, parse_size

MIB = 2**20


def pasted(advice, **names):
    names = {"snugfit": snugfit, "torch": torch, "kwargs": {}, **names}
    exec(advice["line"], names)
    return names


@pytest.mark.parametrize("rows", [2000, 2])
def test_the_total_of_a_training_step_is_what_is_measured(as_json, nets, rows):
    """With two rows, the optimizer's step sets the peak."""
    data = as_json(f"estimate nets.py:Wide -i 1x{rows}x16 --train --device cpu")
    with snugfit.watch(device="cpu") as usage:
        model, x = nets["Wide"](), torch.randn(1, rows, 16)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(x).backward(torch.ones_like(x))
            optimizer.step()
            optimizer.zero_grad()
    assert data["total_bytes"] == pytest.approx(usage.peak_bytes, rel=0.03)
    assert data["optimizer_bytes"] == 2 * data["weight_bytes"] == 2 * data["gradient_bytes"]
    assert (data["verdict"], data["advice"]) == ("fits", [])


def test_the_report_names_the_users_line_and_writes_a_page(command, nets):
    result = command("estimate nets.py:wide --device cpu --device-memory 2MiB --html out.html")
    assert result.exit_code == 1
    assert "It does not fit" in result.stdout
    assert "building" not in result.stdout
    assert f" {nets['line_of']('# the widest')}" in result.stdout
    assert "<svg" in Path("out.html").read_text()


def test_the_line_for_fit_holds_the_whole_model_within_the_device(as_json, nets):
    (advice,) = as_json("estimate nets.py:wide --device cpu --device-memory 2MiB", 1)["advice"]
    assert (advice["lever"], advice["helps"], advice["checked"]) == ("fit", True, True)
    with snugfit.watch("2MiB", device="cpu"), torch.no_grad():
        model, args = nets["wide"]()
        result = pasted(advice, model=model)["model"](*args)
    torch.testing.assert_close(result, model(*args))


def test_where_the_state_is_too_large_the_lines_for_offloading_and_sharding_work(as_json, nets):
    data = as_json(f"estimate nets.py:deep --train --device-memory {(768 << 20) + 6 * MIB}", 1)
    fit, offload, shard = data["advice"]
    assert (data["device"], data["available_bytes"]) == ("cuda:0", 6 * MIB)
    assert (fit["helps"], fit["line"], offload["helps"], offload["checked"]) == (False, None, True, False)
    assert (shard["helps"], shard["checked"]) == (True, True)
    model, x = nets["deep"]()
    assert pasted(shard, model=model, args=(x,))["plan"].peak_bytes <= 6 * MIB
    with snugfit.watch(6 * MIB, device="cpu"):
        names = pasted(offload, model=model, optimizer=torch.optim.AdamW(model.parameters()), args=(x,))
        for _ in range(2):
            names["model"](x).sum().backward()
            names["optimizer"].step()
            names["optimizer"].zero_grad()


def test_advice_that_was_not_planned_says_so(as_json):
    advice = as_json("estimate nets.py:wide --device cpu --device-memory 2MiB --no-check", 1)["advice"][0]
    assert (advice["helps"], advice["checked"]) == (None, False)
    assert "Not checked" in advice["reason"]


def test_results_that_fill_the_device_get_no_false_hope(as_json):
    advice = as_json("estimate nets.py:Scored -i 1x2000x16 --device cpu --device-memory 2MiB", 1)["advice"]
    assert [(each["helps"], each["line"]) for each in advice] == [(False, None)] * 3


def test_a_call_with_a_gap_is_not_said_to_fit(as_json):
    data = as_json("estimate nets.py:Picky -i 50x16 --device cpu", 3)
    assert (data["verdict"], data["verified"]) == ("unknown", False)


def test_a_size_with_little_to_spare_is_tight(as_json):
    total = as_json("estimate nets.py:wide --device cpu")["total_bytes"]
    assert as_json(f"estimate nets.py:wide --device cpu --device-memory {total}", 3)["verdict"] == "tight"


def test_a_plan_for_a_card_that_is_not_here(as_json):
    data = as_json("plan nets.py:wide -s dim1=1000000 --dtype bf16 --device-memory 1GiB")
    assert (data["device"], data["dtype"]) == ("cuda:0", "bfloat16")
    assert data["peak_bytes"] <= parse_size(data["budget"]) < 256 * MIB < data["eager_peak_bytes"]
    assert "for " in data["code"]


def test_a_refusal_gives_a_minimum_that_works(as_json):
    least = as_json("plan nets.py:wide --device cpu --budget 1KiB", 1)["minimum_bytes"]
    assert as_json(f"run nets.py:wide -s dim1=2000 --device cpu --budget {4 * least}")["within_budget"]
    assert as_json(f"plan nets.py:wide --device cpu --budget {least}")["peak_bytes"] <= least


def test_a_saved_sharding_plan_loads(as_json, nets):
    from snugfit_autoparallel import ShardingPlan

    data = as_json("shard nets.py:Wide -i 8x16 --mesh 1x2 --train --budget 300KiB --save plan.json")
    assert ShardingPlan.load("plan.json", nets["Wide"]()).peak_bytes == data["peak_bytes"] <= 300 * 1024
    assert "Shard" in data["placements"]["up.weight"][1]


def test_offloading_that_may_help_gives_a_line_to_try(as_json):
    data = as_json(f"estimate nets.py:deep --no-check --device-memory {(768 << 20) + MIB}", 1)
    offload = data["advice"][1]
    assert offload["helps"] is None
    assert "too little" not in offload["reason"]
    assert offload["line"].startswith('model = snugfit.fit(model, device_budget="')


def test_the_report_and_its_page_show_what_offloading_would_keep_where(as_json):
    options = f"nets.py:deep --train --device-memory {(768 << 20) + 6 * MIB}"
    data = as_json(f"estimate {options} --html out.html", 1)
    state, *others = data["advice"][1]["placements"]
    assert state["device_bytes"] + state["host_bytes"] == 4 * data["weight_bytes"] and state["host_bytes"]
    assert sum(each["device_bytes"] for each in (state, *others)) <= 6 * MIB
    assert "What lives where" in Path("out.html").read_text()
    assert format_size(state["host_bytes"]) in Path("out.html").read_text()


def test_the_report_shows_activations_that_must_wait_on_the_host(command):
    result = command("estimate nets.py:skips --device-memory 1600MiB")
    assert "fit helps" in result.stdout
    (row,) = re.findall(r"activations +([\d.]+ \w+) +([\d.]+ \w+)\n", result.stdout)
    assert parse_size(row[0]) <= 832 * MIB < sum(map(parse_size, row))


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adafactor", "Adagrad", "Muon"])
def test_the_total_with_another_optimizer_is_what_is_measured(as_json, nets, name):
    data = as_json(f"estimate nets.py:deep --optimizer {name} --device cpu")
    with snugfit.watch(device="cpu") as usage:
        model, x = nets["deep"]()
        optimizer = getattr(torch.optim, name)(
            model.parameters(), **{"momentum": 0.9} if name == "SGD" else {}
        )
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert 0.99 * usage.peak_bytes <= data["total_bytes"] <= 1.2 * usage.peak_bytes


def test_limit_takes_its_budget_from_what_the_state_leaves_of_a_card(as_json):
    data = as_json("limit nets.py:wide --device cpu --device-memory 8MiB")
    assert 6.5 * MIB < data["budget_bytes"] < 0.85 * 8 * MIB
    assert data["fitted"]["length"] > data["eager"]["length"] > 0
