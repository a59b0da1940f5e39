"""Loops whose operands and results stay on the host, so that no tensor has to fit the device whole."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit
from host_memory import pinned_bytes
from simulated_streams import Side, simulated_card
from snugfit_autochunk._run import pieces, transfers

AMPLE = "1GiB"
pytestmark = [
    pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning"),
    pytest.mark.usefixtures("cheap_transfers", "host_of_its_own"),
]


class Decoder(nn.Module):
    """Each norm needs the statistics of a whole image, so no loop reaches across it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 1, 3, padding=1)
        self.block = nn.Sequential(nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1))
        self.norm = nn.GroupNorm(4, 32)

    def forward(self, x):
        x = self.first(x)
        return self.last(self.norm(x + self.block(x)))


def pairs(x):
    """One loop makes the pairs by rows, and the next must read them by columns."""
    by_rows = (x[:, None] * x).sort(1).values.sort(2).values
    return by_rows.sort(0).values.sort(2).values.cumsum(0).amax(0)


def image(device, height=211, batch=1):
    return torch.randn(
        batch, 1, height * (16 if device == "cuda" else 1), 203 if device == "cuda" else 61, device=device
    )


def check(function, fitted, x, budget):
    expected = function(x)
    for _ in range(2):
        with snugfit.watch(budget, device=x.device):
            found = fitted(x)
        assert_close(found, expected, rtol=1e-3, atol=1e-3)
    return fitted.plan(x)


@pytest.mark.parametrize(("batch", "layout"), [(1, torch.contiguous_format), (2, torch.channels_last)])
@torch.no_grad()
def test_a_decoder_runs_in_less_than_one_of_its_images(device, batch, layout):
    model, x = Decoder().to(device, memory_format=layout), image(device, batch=batch)
    budget = 24 * x.nbytes
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        plan = check(model, snugfit.fit(model, budget, host_budget=AMPLE), x, budget)
    assert "pieces_from" in plan.code and 32 * x.nbytes <= pinned_bytes() == plan.host_bytes


@torch.no_grad()
def test_a_host_that_is_too_small_for_an_image_is_not_overdrawn():
    model, x = Decoder(), image("cpu")
    with pytest.raises(snugfit.BudgetError):
        snugfit.fit(model, 24 * x.nbytes, host_budget=31 * x.nbytes)(x)


def test_a_tensor_is_read_along_another_axis_than_it_was_made(device):
    x = torch.randn(307 if device == "cuda" else 67, 61, device=device)
    budget = len(x) * x.nbytes // 2
    assert check(pairs, snugfit.fit(pairs, budget, host_budget=AMPLE), x, budget).host_bytes


@torch.no_grad()
def test_one_plan_streams_every_height(asked):
    model, budget = Decoder(), 24 * image("cpu").nbytes
    fitted = snugfit.fit(model, budget, host_budget=AMPLE)
    for height in (211, 199, 187, 205):
        assert check(model, fitted, image("cpu", height), budget).host_bytes
    assert asked.captures == 2


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_loop_streams(device):
    model, x = Decoder().to(device), image(device)
    fitted = snugfit.fit(model, budget := 24 * x.nbytes, host_budget=AMPLE, compile=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert "pieces_from" in check(model, fitted, x, budget).code


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("place", [(0, 1, 1), (1, 1, 2), (1, 3, 1), (2, 1, 1)])
def test_pieces_travel_whatever_the_layout_and_however_the_host_is_cut_up(device, order, place):
    tensor = torch.randn([(5, 21, 7)[at] for at in order], device=device)
    tensor, host = tensor.permute([order.index(at) for at in range(3)]), transfers.HostMemory(tensor.device)
    small = [transfers.on_host(host, size, [size], [1]) for size in (3, 1, 1301, 1, 9, 1, 700)]
    del small[::2]
    dim, blocks, inner = place
    there, in_blocks = (
        transfers.on_host(host, tensor.nbytes, tensor.shape, tensor.stride()),
        (dim, (blocks, -1)),
    )
    size = tensor.shape[dim] // blocks
    extent = size // inner

    def slot(units):
        shape = [*tensor.shape[:dim], blocks * (units * inner + size % inner), *tensor.shape[dim + 1 :]]
        return torch.empty_permuted(shape, order, device=device)

    def part(first, last):
        return tensor.unflatten(*in_blocks).tensor_split(
            [first * inner, last * inner if last < extent else size], dim + 1
        )[1]

    sent = pieces.pieces_to(there, out := slot(3), place, (extent, 3, 0, 0))
    for start in range(0, extent, 3):
        out.unflatten(*in_blocks).narrow(dim + 1, 0, (piece := part(start, start + 3)).shape[dim + 1]).copy_(
            piece
        )
        pieces.copy_next(sent, out)
        transfers.wait(sent, out)
    assert len(there.extents) == 5
    coming = pieces.pieces_from(there, back := slot(4).contiguous(), place, (extent, 2, 1, 1))
    for start in range(0, extent, 2):
        transfers.wait(coming, back)
        piece = part(max(start - 1, 0), start + 3)
        assert torch.equal(back.unflatten(*in_blocks).narrow(dim + 1, 0, piece.shape[dim + 1]), piece)
        pieces.copy_next(coming, back)


@torch.no_grad()
def races():
    x = torch.randn(37, 61)
    fitted = snugfit.fit(pairs, len(x) * x.nbytes // 2, host_budget=AMPLE)
    assert "pieces_to" in fitted.plan(x).code
    with simulated_card() as card:
        card.adopt(x, Side.CARD)
        for _ in range(2):
            fitted(x)
        return card.findings


def test_no_piece_races():
    assert not races()


def test_the_simulation_finds_a_piece_that_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(pieces.PieceCopies, "wait", lambda self: setattr(self, "_pending", None))
    assert any("race" in each for each in races())
