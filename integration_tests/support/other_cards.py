"""Compiles Triton kernels for cards that are not there. It changes Triton for the rest of the process."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

# By compute capability, the most that one program can have.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


def resources(compiled):
    """A thread's registers and spilled bytes, and a program's shared memory."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return *map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()), compiled.metadata.shared


def pretend(capability, on_compiled):
    """Every launch from here on compiles for that card and runs nothing. One that is too large raises."""

    def instead(kernel, grid):
        def launch(*args, **options):
            on_compiled(compiled := kernel.run(*args, grid=grid, warmup=True, **options))
            if (shared := compiled.metadata.shared) > SHARED_BYTES[capability]:
                raise triton.OutOfResources(shared, SHARED_BYTES[capability], "shared memory")

        return launch

    card = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(card)
    triton.JITFunction.__getitem__ = instead
