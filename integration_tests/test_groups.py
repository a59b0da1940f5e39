"""Models and functions that are fitted together, and the objects around a call that it hardly reads."""

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import snugfit
from offload_models import net, tokens
from snugfit.plugin import hookimpl

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")


def distil(teacher, loss_of, optimizer, device):
    for at in range(3):
        batch = tokens(at, device=device)
        with torch.no_grad():
            target = teacher(batch)
        loss_of(batch, target).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("budget", [800_000, 50_000_000])
def test_a_list_shares_one_device(budget, device):
    def parts():
        student, teacher = net(), net().requires_grad_(False)
        teacher.get_submodule(next(name for name, _ in teacher.named_children())).weight.mul_(2)
        members = [student, teacher, lambda batch, target: (student(batch) - target).square()]
        return members, optim.AdamW(student.parameters(), eps=1e-4)

    members, optimizer = parts()
    plain = members[0].to(device)
    distil(members[1].to(device), members[2], optimizer, device)
    members, optimizer = parts()
    with snugfit.watch(budget, device=device):
        fitted = snugfit.fit(members, device_budget=budget, optimizer=optimizer, device=device)
        distil(*fitted[1:], optimizer, device)
    assert_close(fitted[0].state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5, check_device=False)
    assert (fitted[1].offload_plan.host_bytes > 0) == (budget < 1_000_000)


def test_each_member_of_a_list_has_the_activation_budget():
    wide = nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 8))
    model, twice = snugfit.fit([wide, lambda x: model(model(x))], "1MiB")
    x = torch.randn(997, 8)
    with torch.no_grad():
        with snugfit.watch("1MiB"):
            found = model(x), twice(x)
        assert_close(found, (wide(x), wide(wide(x))))


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ([], {}, "an empty list"),
        ([nn.ReLU(), 3], {}, "but got int"),
        ([torch.sin], {"device": "cpu"}, "nn.Module that has the weights"),
    ],
)
def test_a_wrong_list_is_refused(members, options, message):
    with pytest.raises(TypeError, match=message):
        snugfit.fit(members, **options)


class Context:
    def __init__(self):
        self.layer, self.factor, self.count, self.rows = nn.Linear(8, 2048), 2.0, 0, iter(range(9))

    def spelled_out(self, x):
        self.latest = self.layer(x).tanh().sum() * getattr(self, "factor", 1)
        return self.latest

    def computed(self, x):
        return self.layer(x).tanh().sum() * getattr(self, "rotcaf"[::-1])


@pytest.mark.parametrize("method", ["spelled_out", "computed"])
def test_only_what_a_call_names_in_a_context_counts(method, plugin, asked):
    class Contexts:
        @hookimpl
        def snugfit_context_types(self):
            return [Context]

    plugin(Contexts())
    context, x = Context(), torch.randn(997, 8)
    if method == "computed":
        del context.rows
    fitted = snugfit.fit(getattr(context, method), "1MiB")

    @torch.no_grad()
    def traces_after(**changes):
        vars(context).update(changes)
        before = asked.captures
        with snugfit.watch("1MiB"):
            found = fitted(x)
        assert method == "computed" or context.latest is found
        assert_close(found, context.layer(x).tanh().sum() * context.factor, rtol=1e-4, atol=0)
        return asked.captures - before

    traces_after(), traces_after()
    assert bool(traces_after(count=1)) == (method == "computed")
    assert traces_after(factor=3.0)
    assert traces_after(layer=nn.Linear(8, 2048))
