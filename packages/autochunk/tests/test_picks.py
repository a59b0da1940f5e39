"""One element of each row, picked with `arange`, is looped over like any other work on rows."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import snugfit


def reversed_rows(x, labels):
    rows = torch.arange(len(x), device=x.device)
    return x[rows.neg_().sub_(1), labels]


GATHERED = {
    "labels": lambda x, labels: x[torch.arange(len(x), device=x.device), labels],
    "from the end": lambda x, labels: x[torch.arange(len(x)), labels - 3],
}
INDEXED = {
    "fewer rows": lambda x, labels: x[torch.arange(5), labels[:5]],
    "one label": lambda x, labels: x[torch.arange(len(x)), labels[:1]],
    "columns": lambda x, labels: x[labels[:7], torch.arange(7)],
    "other rows": reversed_rows,
}


@pytest.mark.parametrize("name", [*GATHERED, *INDEXED])
def test_results_and_gradients_are_eagers(name, device):
    function, labels = (GATHERED | INDEXED)[name], torch.randint(7, (53,), device=device)
    x = torch.randn(53, 7, dtype=torch.float64, device=device, requires_grad=True)
    fitted = snugfit.fit(function, "1GiB", fuse=True)
    found, expected = (each(x, labels) for each in (fitted, function))
    assert torch.equal(found, expected)
    assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in (found, expected)))
    assert ("aten.gather" in fitted.plan(x, labels).code) == (name in GATHERED)


def test_a_perplexity_shares_the_losss_loop_at_any_length():
    head = torch.nn.Linear(16, 1009)

    def step(x, labels):
        chances = (logits := head(x)).softmax(1)[torch.arange(x.shape[0]), labels]
        return chances.log().sum().detach(), logits.argmax(1), F.cross_entropy(logits, labels)

    fitted = snugfit.fit(step, budget := 1_500_000)
    for rows in (503, 601, 557):
        x, labels = torch.randn(rows, 16), torch.randint(1009, (rows,))
        with snugfit.watch(budget):
            (found := fitted(x, labels))[-1].backward()
        assert_close(found, step(x, labels))
        head.zero_grad()
