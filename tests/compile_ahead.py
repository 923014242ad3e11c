"""Compile Triton kernels for a card that is not here, through their ordinary launchers.

def launch(width):                      # at module level; makes "meta" tensors and calls a launcher
    mix(torch.empty(8, width, device="meta"))

for kernel in compile_ahead(75, launch, 768):
    assert kernel.shared <= SHARED_MEMORY[75] and kernel.spills == 0

With a GPU, `running_as(75)` runs what that card would select.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import pkgutil
import re
import subprocess
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from races import races

import rwkv7
from rwkv7.rwkv7_step_settings import Card

SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # a program's
MEMORY = {75: 15, 80: 40, 86: 24, 89: 24, 90: 80, 120: 32}  # GiB
PROCESSORS = {75: 40, 80: 108, 86: 82, 89: 128, 90: 132, 120: 170}


class Compiled(NamedTuple):
    name: str
    shared: int  # bytes a program
    registers: int  # a thread
    spills: int  # bytes of stack a thread
    races: list  # see `races.py`
    asm: dict  # "ttgir", "ptx", "cubin" and the other stages


def compile_ahead(capability, function, *args):
    """The distinct kernels that `function(*args)` launches on a card of `capability` (90 for sm90).

    It runs in a second process, because one that has imported Triton as an interpreter cannot compile.
    """
    return _worker().submit(_compile, capability, function, args).result()


@contextlib.contextmanager
def _posing_as(capability):
    """`torch.cuda` describes that card, so the launchers choose its kernels."""
    from rwkv7.rwkv7_triton_chunk import settings

    properties = SimpleNamespace(
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=PROCESSORS[capability],
        shared_memory_per_block_optin=SHARED_MEMORY[capability],
        total_memory=MEMORY[capability] << 30,
    )
    with (  # A mock would record every call, which a benchmark would feel.
        mock.patch("torch.cuda.get_device_capability", lambda device=None: divmod(capability, 10)),  # noqa: PT008
        mock.patch("torch.cuda.get_device_properties", lambda device=None: properties),  # noqa: PT008
        contextlib.ExitStack() as stack,
    ):
        settings.cache_clear()
        stack.callback(settings.cache_clear)
        yield


def can_run_as(capability):
    """Whether the GPU that is here has that card's instructions and shared memory."""
    card = Card.of(torch.device("cuda"))
    return card.capability >= min(capability, 90) and card.shared_memory >= SHARED_MEMORY[capability]


@contextlib.contextmanager
def running_as(capability):
    """That card's kernels and tiles run on the GPU that is here. Only sm90's use Hopper's own matrix instructions."""
    from triton.runtime import JITFunction, driver

    target = driver.active.get_current_target()
    names = [module.name for module in pkgutil.iter_modules(rwkv7.__path__) if module.name.startswith("rwkv7_triton")]
    members = [x for name in names for x in vars(importlib.import_module(f"rwkv7.{name}")).values()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(driver.active, "get_current_target", return_value=target))
        stack.enter_context(_posing_as(capability))
        if capability != 90:
            stack.enter_context(mock.patch.dict(os.environ, DISABLE_MMA_V3="1"))
            for kernel in [x for x in members if isinstance(x, JITFunction)]:  # Their builds ignore that variable.
                stack.enter_context(mock.patch.object(kernel, "device_caches", defaultdict(kernel.create_binder)))
        yield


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
    with (
        mock.patch.object(driver, "_active", card),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("rwkv7.rwkv7_kernels.why_no_triton", return_value=None),
        mock.patch("torch.is_autocast_enabled", return_value=False),  # which refuses meta tensors
        mock.patch.object(torch.Tensor, "is_meta", False),  # or the model would take its weights to be offloaded
        _posing_as(capability),
    ):
        yield kernels


def _describe(kernel):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        options = ["-res-usage", "-sass"] if "wgmma" in kernel.asm["ptx"] else ["-res-usage"]
        dump = subprocess.check_output([knobs.nvidia.cuobjdump.path, *options, file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dump).groups()
    return Compiled(kernel.name, kernel.metadata.shared, int(registers), int(stack), races(dump), dict(kernel.asm))


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_leave_interpreter)


def _leave_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


def _compile(capability, function, args):
    with compiling_for(capability) as kernels:
        function(*args)
    return kernels
