"""Compile Triton kernels for a card that is not here, through their ordinary launchers.

def launch(width):                      # at module level; makes "meta" tensors and calls a launcher
    mix(torch.empty(8, width, device="meta"))

for kernel in compile_ahead(75, launch, 768):
    assert kernel.shared <= SHARED_MEMORY[75] and kernel.spills == 0
"""

import contextlib
import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # a program's
PROCESSORS = {75: 40, 80: 108, 86: 82, 89: 128, 90: 132, 120: 170}


class Compiled(NamedTuple):
    name: str
    shared: int  # bytes a program
    registers: int  # a thread
    spills: int  # bytes of stack a thread
    asm: dict  # "ttgir", "ptx", "cubin" and the other stages


def compile_ahead(capability, function, *args):
    """The distinct kernels that `function(*args)` launches on a card of `capability` (90 for sm90).

    It runs in a second process, because one that has imported Triton as an interpreter cannot compile.
    """
    return _worker().submit(_compile, capability, function, args).result()


@contextlib.contextmanager
def compiling_for(capability):
    """Launches are compiled instead of run, and `torch.cuda` describes that card. Yields the list that they fill."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    kernels, seen, run = [], set(), JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            kernels.append(_describe(kernel))
        return kernel

    card = SimpleNamespace(
        get_current_device=lambda: f"sm{capability}",  # keys Triton's cache of compiled kernels
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    properties = SimpleNamespace(
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=PROCESSORS[capability],
        shared_memory_per_block_optin=SHARED_MEMORY[capability],
    )
    with (
        mock.patch.object(driver, "_active", card),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("torch.cuda.get_device_capability", return_value=divmod(capability, 10)),
        mock.patch("torch.cuda.get_device_properties", return_value=properties),
    ):
        yield kernels


def _describe(kernel):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return Compiled(kernel.name, kernel.metadata.shared, int(registers), int(stack), dict(kernel.asm))


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_leave_interpreter)


def _leave_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


def _compile(capability, function, args):
    with compiling_for(capability) as kernels:
        function(*args)
    return kernels
