"""Runtime images have no C compiler, so neither Triton nor Inductor can build anything there."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import copy, sys, warnings
import torch, snugfit
from torch import nn
from torch.testing import assert_close

device, compile = sys.argv[1], sys.argv[2] == "True"
warnings.simplefilter("always", UserWarning)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.head = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 2003)

    def forward(self, x, labels):
        query, key, value = self.qkv(self.norm(x)).chunk(3, -1)
        mixed = (query @ key.mT / 6).softmax(-1) @ value
        return nn.functional.cross_entropy(self.head(mixed).flatten(0, 1), labels.flatten())


rows, length = (16, 2003) if device == "cuda" else (4, 401)
plain = Net().to(device)
batch = torch.randn(rows, length, 32, device=device), torch.randint(2003, (rows, length), device=device)
model = copy.deepcopy(plain)
with snugfit.watch(device=device) as eager:
    plain(*batch).backward()
fitted = snugfit.fit(model, budget := eager.peak_bytes // 3, compile=compile)
with snugfit.watch(budget, device=device):
    fitted(*batch).backward()
assert_close([each.grad for each in model.parameters()], [each.grad for each in plain.parameters()])
with torch.no_grad():
    assert_close(fitted(*batch), plain(*batch))

model = copy.deepcopy(plain)
offloaded = snugfit.offload(model, torch.optim.AdamW(model.parameters(), eps=1e-3), batch)
for each, optimizer in (offloaded, (plain, torch.optim.AdamW(plain.parameters(), eps=1e-3))):
    optimizer.zero_grad()
    each(*batch).backward()
    optimizer.step()
assert_close(offloaded[0].state_dict(), plain.state_dict(), check_device=False)
"""


@pytest.mark.parametrize(
    ("device", "compile", "is_off"),
    [
        pytest.param("cpu", True, False, marks=pytest.mark.slow),
        pytest.param("cuda", False, False, marks=pytest.mark.gpu),
        pytest.param("cuda", True, True, marks=pytest.mark.gpu),
    ],
)
def test_plans_hold_and_each_loss_is_told_once(device, compile, is_off, tmp_path):
    env = os.environ | dict.fromkeys(["CC", "CXX"], str(tmp_path / "no-compiler"))
    env |= dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], str(tmp_path))
    env["SNUGFIT_DISABLE_KERNELS"] = str(int(is_off))
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, program, device, str(compile)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("uncompiled") == compile and "with no budget" not in done.stderr, done.stderr
    assert done.stderr.count("cannot be built or launched") == (device == "cuda" and not is_off), done.stderr
