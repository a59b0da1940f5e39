"""`--card` changes each command's answer, and each says what it assumed."""

import pytest

from snugfit_kernels._common.switch import assumed_capability

CALL = "nets.py:Attends -i 1x16384x16 --dtype bf16"
SCORES = 8 * 16384**2 * 4


def test_a_step_that_fits_an_ampere_card_does_not_fit_a_t4_of_that_size(as_json):
    ampere = as_json(f"estimate {CALL} --train --card 'NVIDIA A10' --device-memory 15GiB")
    turing = as_json(f"estimate {CALL} --train --card 'Tesla T4' --no-check", 1)
    assert ampere["available_bytes"] == turing["available_bytes"] == 15 * 2**30 - (768 << 20)
    assert 10 * ampere["total_bytes"] < SCORES < turing["total_bytes"] / 2
    assert turing["card"] == {"name": "T4", "capability": [7, 5], "multiprocessors": 40, "source": "named"}
    assert assumed_capability.get() is None


@pytest.mark.parametrize("start", ["estimate", "plan", "limit --budget 1MiB", "shard --mesh 2"])
def test_each_command_says_what_it_assumed(command, start):
    line = f"{start} nets.py:wide --card l4"
    assert "L4 (sm_89, 58 multiprocessors), as named" in command(line).stdout


def test_a_size_alone_says_that_the_card_was_assumed(command):
    report = command("estimate nets.py:wide --device cuda:99 --device-memory 8GiB").stdout
    assert "H100 (sm_90, 132 multiprocessors), as no card was named" in report
    assert "--card" in report
    assert "Assumed" not in command("estimate nets.py:wide --device cpu").stdout


def test_a_plan_has_only_the_kernels_that_run_on_the_card(as_json, tmp_path):
    (tmp_path / "tall.py").write_text(
        "import torch\n"
        "def make():\n"
        "    layers = torch.nn.Linear(1024, 4096), torch.nn.Tanh(), torch.nn.Linear(4096, 1024)\n"
        "    return torch.nn.Sequential(*layers), torch.randn(65536, 1024)\n"
    )
    codes = {
        card: as_json(f"plan tall.py:make --budget 1GiB --card {card}")["code"] for card in ("H100", "T4")
    }
    assert "snugfit.linear" in codes["H100"]
    assert "snugfit.linear" not in codes["T4"]
