"""Builds of torch without CUDA, and versions that snugfit was not tested with."""

import ast
import pkgutil
import re
import subprocess
import sys
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import pytest
import torch

from snugfit._torch_names import missing_names, name_in, private_names

ROOT = Path(__file__).parents[1]


def run(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


# What torch._C has in PyPI's build for Linux, and lacks in conda-forge's for the CPU.
WITHOUT_CUDA = """
import re, warnings
import torch, torch._dynamo

CUDA_ONLY = (
    "_?cu(da|dnn|sparse|uuid)|_nccl|_gds|_nvtx|_(broadcast|gather|scatter)(_out|_coalesced)?$|_host_emptyCache"
    "|.*storage(_data_ptr)?_access_error_msg|.*CudaLauncher|_construct_CUDA|_has_Standard_Deleter|_free_And"
)
for name in dir(torch._C):
    if re.match(CUDA_ONLY, name, re.IGNORECASE):
        delattr(torch._C, name)
torch._C._has_cuda = torch._C._has_cudnn = False
torch.version.cuda = None
"""
MAIN_JOBS = """
import copy, snugfit
from snugfit_fx_tracing import LazyInitContext
from torch import nn
from torch.testing import assert_close

warnings.simplefilter("error", UserWarning)
build = lambda: nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16))
plain, x = build(), torch.randn(509, 16)
model = copy.deepcopy(plain)
fitted, expected = snugfit.fit(model, "1MiB"), plain(x)
with torch.no_grad(), snugfit.watch("1MiB"):
    assert_close(fitted(x), expected)
with snugfit.watch("1MiB"):
    fitted(x).square().mean().backward()
expected.square().mean().backward()
assert_close(model[0].weight.grad, plain[0].weight.grad)

with LazyInitContext():
    lazy = build()
assert snugfit.estimate(lazy, (x,), device="cuda").peak_bytes > 2 * 509 * 1024 * 4
assert snugfit.plan_sharding(lazy, (x,), mesh=(2,)).peak_bytes > 0
offloaded, optimizer = snugfit.offload(lazy, torch.optim.AdamW(lazy.parameters()), (x,))
(loss := offloaded(x).square().mean()).backward()
optimizer.step()
assert offloaded(x).square().mean() < loss
"""


def test_the_main_jobs_need_no_name_of_a_cuda_build():
    """It claims to be a later version too, on which nothing is missing, so nothing may be said."""
    run(f"{WITHOUT_CUDA}\ntorch.__version__ = type(torch.__version__)('2.99.0')\n{MAIN_JOBS}")


def test_an_untested_version_is_told_what_it_lacks():
    done = run("""
import torch
torch.__version__ = type(torch.__version__)("2.99.0")
del torch._C._jit_interpret_graph, torch._C._disabled_torch_function_impl
try:
    from snugfit_fx_tracing import symbolic_trace
except Exception as error:
    print(type(error).__name__, error)

torch._C._disabled_torch_function_impl = torch.nn.Parameter.__torch_function__
from snugfit_fx_tracing import symbolic_trace
""")
    assert done.stdout.startswith("SnugfitError torch 2.99.0 has no torch._C._disabled_torch_function_impl")
    assert done.stderr.count("torch 2.99.0 has no torch._C._jit_interpret_graph, so") == 1


@pytest.fixture(scope="module")
def sources():
    """Every module's text, with the private names that are found in it."""
    files = [*ROOT.glob("kernels/src/**/*.py"), *ROOT.glob("p*/*/src/**/*.py")]
    assert len(files) > 200
    return {each: (text := each.read_text("utf-8"), private_names(text)) for each in files}


def test_this_torch_has_every_private_name(sources):
    for name in {name for _, names in sources.values() for name in names}:
        with suppress(AttributeError):  # The search itself looks only into modules that are imported.
            pkgutil.resolve_name(name)
    found = {each: missing_names(text) for each, (text, names) in sources.items() if names}
    assert {each: missing for each, missing in found.items() if missing} == {}


def test_the_search_finds_each_private_name_that_the_text_shows(sources):
    """So a new way to reach one, such as an alias from another module, cannot go unchecked."""
    written = re.compile(r"\b(?:torch|aten|_C|_Tensor|Tensor)(?:\.[a-zA-Z]\w*)*\.(_[a-zA-Z]\w*)|\b_C\.(\w+)")
    count, unseen = 0, []
    for file, (text, names) in sources.items():
        code = re.sub(r'(?s)""".*?"""|"[^"\n]*"|#[^\n]*', "", text)
        parts = {part for name in names for part in name.split(".")} | set(
            re.findall(r'attr\(.*"(\w+)"', text)
        )
        used = {private or in_c for private, in_c in written.findall(code)}
        count, unseen = count + len(used), unseen + [f"{file.name}: {each}" for each in used - parts]
    assert count > 100 and unseen == []


@pytest.mark.parametrize("name", ["torch.ops.aten._gone", "torch.ops.aten._softmax.gone", "torch._C._gone"])
def test_a_name_that_a_table_holds_as_a_string_is_read_from_its_error(name):
    with pytest.raises(AttributeError) as caught:
        attrgetter(name.removeprefix("torch."))(torch)
    assert name_in(caught.value) == [name] and name_in(AttributeError(obj=re, name="gone")) == []


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("def f():\n    return torch._C._gone(1).real", ["torch._C._gone"]),
        (
            "_C: Any = torch._C\ndef f():\n    own = _C._autograd\n    own._gone()",
            ["torch._C._autograd._gone"],
        ),
        ("from torch.utils._pytree import gone, tree_map", ["torch.utils._pytree.gone"]),
        ("import torch._gone.away", ["torch._gone.away"]),
        ("import torch.nn as layers\nlayers.Module._gone", ["torch.nn.Module._gone"]),
        ("ops, _ = torch.ops.aten, 1\nops._gone.default", ["torch.ops.aten._gone.default"]),
        ("from ours import aten\naten._softmax.gone", ["torch.ops.aten._softmax.gone"]),
        ("if hasattr(torch._C, '_gone'):\n    torch._C._gone()", []),
        ("getattr(torch._C, '_gone'), getattr(torch._C, '_spare', None)", ["torch._C._gone"]),
        ("hasattr(other, 'default'), aten._gone.default", ["torch.ops.aten._gone.default"]),
        ("self._gone, torch.__gone__, torch._C._DisableAutocast", []),
    ],
)
def test_each_way_to_write_a_name_is_followed(source, names):
    assert missing_names(source) == names


def test_the_kernels_use_no_private_name_as_they_are_imported():
    """They install without core, which could then not say what is missing. Only core loads their rules."""
    files = (each for each in ROOT.glob("kernels/src/**/*.py") if each.stem not in ("rules", "pattern"))
    for file in files:
        tree = ast.parse(file.read_text("utf-8"))
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                node.body = [ast.Pass()]
        assert not private_names(ast.unparse(tree)), file
