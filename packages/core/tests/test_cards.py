"""Naming the GPU that an estimate is for."""

import pytest
import torch

import snugfit
from snugfit._hardware.cards import CARDS, assumed_card, card_named

SPELLINGS = {
    "T4": ["t4", " Tesla T4\n", "nvidia-tesla-t4", "T4 16GB", "T4 GPU", "Ｔ４"],  # noqa: RUF001
    "RTX4090": ["NVIDIA GeForce RTX 4090", "4090", "rtx_4090", "RTX\u20114090", "RTX\u00a04090 (24 GB)"],
    "RTX4070TiSuper": ["NVIDIA GeForce RTX 4070 Ti SUPER"],
    "RTX4060Ti-16GB": ["4060 ti 16g", "RTX 4060 Ti, 16 GiB"],
    "A100-40GB": ["A100", "NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"],
    "A100-80GB": ["NVIDIA A100 80GB PCIe", "a100 sxm 80 gb", "a100-80g"],
    "V100-32GB": ["Tesla V100-SXM2-32GB"],
    "P100": ["Tesla P100-PCIE-16GB"],
    "A10G": ["NVIDIA A10G", "a10g 24gb"],
    "A6000": ["NVIDIA RTX A6000"],
    "RTX6000Ada": ["NVIDIA RTX 6000 Ada Generation"],
    "RTXPRO6000": ["NVIDIA RTX PRO 6000 Blackwell Server Edition"],
    "H100": ["NVIDIA H100 80GB HBM3", "h100-sxm5"],
    "H100-PCIe": ["NVIDIA H100 PCIe"],
    "H200": ["NVIDIA H200", "H200 141GB"],
}


def test_cards_are_known_as_people_write_them():
    expected = {text: name for name in CARDS for text in (name, *SPELLINGS.get(name, ()))}
    assert {text: card_named(text).name for text in expected} == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("RTX 4095", "Did you mean RTX4090"),
        ("RTX 4090 Laptop GPU", "name one of its generation"),
        ("MI300X", "Unknown card 'MI300X'"),
        ("", "Unknown card ''"),
        ("A100 64GB", "not known in that size. Name A100-40GB or A100-80GB"),
        ("T4 0GB", "not known in that size"),
    ],
)
def test_another_card_is_never_taken_for_a_known_one(name, message):
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.estimate(torch.sin, (torch.ones(1),), card=name)


def test_a_card_is_a_name_and_a_gpu():
    with pytest.raises(TypeError, match="must be a name"):
        snugfit.estimate(torch.sin, (torch.ones(1),), card=4090)
    with pytest.raises(snugfit.SnugfitError, match="device is cpu"):
        snugfit.estimate(torch.sin, (torch.ones(1),), card="T4", device="cpu")


def test_an_estimate_says_which_card_it_assumed_and_then_forgets_it():
    report = repr(snugfit.estimate(torch.sin, (torch.ones(1),), card="tesla t4"))
    assert "T4 (sm_75, 40 multiprocessors), as named" in report
    assert assumed_card() is None
    assert "Assumed" not in repr(snugfit.estimate(torch.sin, (torch.ones(1),)))
    assert "as no card was named" in repr(snugfit.estimate(torch.sin, (torch.ones(1),), device="cuda:99"))


@pytest.mark.gpu
def test_the_table_agrees_with_the_card_that_is_here():
    found = torch.cuda.get_device_properties(0)
    card = card_named(found.name)
    assert (card.capability, card.multiprocessors) == (
        (found.major, found.minor),
        found.multi_processor_count,
    )
    assert card.memory_bytes == pytest.approx(found.total_memory, rel=0.03)
