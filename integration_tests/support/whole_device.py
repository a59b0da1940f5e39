"""What the tests of a `device_budget` share."""

from torch import nn, optim

CLOSE = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}


def adamw(model):
    return optim.AdamW(model.parameters(), eps=1e-4)


def is_plain(model):
    return {type(each) for each in model.parameters()} == {nn.Parameter}
