"""The operator as others meet it: refusals, the choice of backend, torch.library, and the Kernel Hub."""

import functools
import importlib
import logging
import os
import runpy
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, error
from recurrence import draw, with_gradients
from torch.fx.experimental.proxy_tensor import make_fx

from rwkv7 import rwkv7_kernels
from rwkv7.rwkv7_kernels import is_available, rwkv7, use_triton, why_no_triton, wkv

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def exported(tmp_path):
    runpy.run_path(ROOT / "tools" / "export_kernel.py")["export"](tmp_path)
    return tmp_path


@pytest.fixture
def undecided():
    """Forgets what is known of this machine, before the test and after it."""
    caches = why_no_triton, rwkv7_kernels._choose_triton
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"r": torch.zeros(3, 2, 64)}, ValueError, r"r must be \[B, T, H, N\]"),
        ({"v": torch.zeros(1, 4, 2, 64)}, ValueError, "v must have r's shape"),
        ({"k": torch.zeros(1, 3, 2, 64).half()}, TypeError, "k must have r's dtype"),
        ({"w_log": torch.zeros(1, 3, 2, 64).double()}, TypeError, "w_log must be float16"),
        ({"a": torch.zeros(1, 3, 2, 64, device="meta")}, ValueError, "a must be on r's device"),
        ({"state": torch.zeros(2, 2, 64, 64)}, ValueError, r"state must be \[1, 2, 64, 64\]"),
        ({"state": torch.zeros(1, 2, 64, 64).half()}, TypeError, "state must be float32"),
        ({"state": torch.zeros(1, 2, 64, 64, device="meta")}, ValueError, "state must be on"),
        ({"state": torch.zeros(1, 2, 64, 64), "cu_seqlens": torch.arange(3)}, ValueError, r"state must be \[2,"),
        ({"cu_seqlens": torch.tensor([0.0, 3.0])}, TypeError, "int32 or int64"),
        ({"cu_seqlens": torch.tensor([0])}, ValueError, "two offsets or more"),
        ({"cu_seqlens": torch.arange(2, device="meta")}, ValueError, "cu_seqlens must be on"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
    ],
)
def test_refusals(change, kind, message):
    inputs = dict(zip(("r", "w_log", "k", "v", "a", "b"), draw(1, 3), strict=True))
    with pytest.raises(kind, match=message):
        rwkv7(**inputs | change)


def test_packing_takes_one_row():
    with pytest.raises(ValueError, match="one row"):
        rwkv7(*draw(2, 3), cu_seqlens=torch.tensor([0, 6]))


def test_huge_heads_step_aside(device):
    x = draw(1, 2, 1, 300, device=device)
    assert torch.equal(rwkv7(*x), rwkv7(*x, backend="torch"))
    with pytest.raises(RuntimeError, match="head size"):
        rwkv7(*x, backend="triton")


def test_the_cpu_says_why_once_and_quietly(undecided, caplog, monkeypatch):
    with caplog.at_level(logging.INFO):
        assert not use_triton("auto", CPU)
        assert not use_triton("auto", CPU)
    assert [(r.levelname, why_no_triton(CPU) in r.message) for r in caplog.records] == [("INFO", True)]
    assert is_available() == torch.cuda.is_available()
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(RuntimeError, match="cannot run"):
        use_triton("triton", CPU)


def test_a_gpu_without_a_c_compiler_warns_once(undecided, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert not use_triton("auto", CUDA)
    assert not use_triton("auto", CUDA)
    assert [(r.levelname, "C compiler" in r.message) for r in caplog.records] == [("WARNING", True)]
    with pytest.raises(RuntimeError, match="C compiler"):
        use_triton("triton", CUDA)


def test_runs_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch; from rwkv7.rwkv7_kernels import rwkv7, why_no_triton\n"
        "print(rwkv7(*torch.zeros(6, 1, 3, 1, 8)).shape, why_no_triton(torch.device('cuda')))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=os.sep)
    assert output == "torch.Size([1, 3, 1, 8]) Triton is not installed\n"


@pytest.mark.parametrize("packed", [False, True])
def test_opcheck(device, packed):
    x = [t.requires_grad_() for t in draw(1, 5, dtype=torch.float16, device=device)]
    cu_seqlens = torch.tensor([0, 2, 5], device=device) if packed else None
    state = torch.randn(2, 2, 64, 64, device=device, requires_grad=True) if packed else None
    results = torch.library.opcheck(wkv, (x, state, cu_seqlens, packed, True))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_compiles_whole(device, backend):
    cu_seqlens = torch.tensor([0, 3, 3, 68], device=device)
    x = [*draw(1, 70, dtype=torch.float16, device=device), torch.randn(3, 2, 64, 64, device=device)]
    cotangents = torch.randn_like(x[0]), torch.randn_like(x[6])

    def operator(*inputs):
        return rwkv7(*inputs, True, backend, cu_seqlens)

    compiled = torch.compile(operator, fullgraph=True, backend="aot_eager")
    for ours, theirs in zip(*(with_gradients(f, x, cotangents) for f in (compiled, operator)), strict=True):
        assert error(ours, theirs) < 1e-4


def test_exports_for_any_length(device):
    class Module(torch.nn.Module):
        def forward(self, inputs):
            return (rwkv7(*inputs, backend="triton"),)

    sample = functools.partial(draw, 1, dtype=torch.float16, device=device)
    lengths = ([{1: torch.export.Dim("length")}] * 6,)
    program = torch.export.export(Module(), (sample(5),), dynamic_shapes=lengths).module()
    x = sample(70)
    results = (with_gradients(lambda *t, f=f: f(list(t)), x, x[:1]) for f in (program, Module()))
    assert all(map(torch.equal, *results))


def test_tracers_see_the_operator(device):
    def operator(*inputs):
        return rwkv7(*inputs, backend="triton")

    first, second = (draw(1, 3, dtype=torch.float16, device=device) for _ in range(2))
    assert torch.equal(make_fx(operator)(*first)(*second), operator(*second))


def test_two_copies_do_not_collide(device, exported, monkeypatch):
    monkeypatch.syspath_prepend(exported / "build")
    copy = importlib.import_module("torch-cuda")
    assert copy.rwkv7_kernels.NAMESPACE != rwkv7_kernels.NAMESPACE
    x = draw(1, 5, dtype=torch.float16, device=device)
    assert torch.equal(copy.rwkv7(*x, backend="triton"), rwkv7(*x, backend="triton"))


def test_kernel_hub_loads_the_export(device, exported):
    kernels = pytest.importorskip("kernels")
    benchmark = runpy.run_path(exported / "benchmarks" / "benchmark.py")["Rwkv7Benchmark"]()
    benchmark.kernel, benchmark.device = kernels.get_local_kernel(exported), device
    benchmark.setup()
    benchmark.benchmark_base()
    assert error(benchmark.out, benchmark.verify_base()) < 5e-3
    assert benchmark.kernel.is_available() == is_available()
