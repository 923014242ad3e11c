"""The CPU's matrix products against float64, on each kind of processor that they tell apart."""

import pytest
import torch
from helpers import error
from torch.utils._python_dispatch import TorchDispatchMode

from rwkv7 import rwkv7_cpu_matmul
from rwkv7.cli.models import choose_dtype
from rwkv7.matrix_rwkv7 import Matrix
from rwkv7.rwkv7_cpu_matmul import product, scaled_product, sparse_product

BOUNDS = {torch.float32: 1e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3}
each_dtype = pytest.mark.parametrize("dtype", BOUNDS, ids=str)


@pytest.fixture(params=["this one", "emulated bf16", "AVX2", "no oneDNN", "ARM"])
def processor(request, monkeypatch):
    if request.param == "AVX2":
        if not rwkv7_cpu_matmul.ISA.startswith("AVX"):
            pytest.skip("needs an x86 processor")
        monkeypatch.setattr(rwkv7_cpu_matmul, "ISA", "AVX2")
        monkeypatch.setattr(rwkv7_cpu_matmul, "_has_blas", lambda dtype: dtype == torch.float32)
    elif request.param == "emulated bf16":
        monkeypatch.setattr(rwkv7_cpu_matmul, "HAS_BF16", False)
    elif request.param == "no oneDNN":
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    elif request.param == "ARM":
        monkeypatch.setattr(rwkv7_cpu_matmul, "ISA", "DEFAULT")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)  # Rows are cut into uneven parts.
    monkeypatch.setattr(rwkv7_cpu_matmul, "PIECE_ELEMENTS", 300_000)


def layouts(matrix):
    return matrix, matrix.t().contiguous().t(), matrix.repeat_interleave(2, 1)[:, ::2]


@each_dtype
@pytest.mark.parametrize("shape", [(70, 33), (1001, 530)])
def test_products(processor, dtype, shape):
    for matrix in layouts(torch.randn(shape).to(dtype)):
        for rows in (0, 1, 2, 3, 8, 20):
            x = torch.randn(rows, 2, shape[0]).to(dtype)[:, 0]
            y = product(matrix, rows)(x)
            assert y.dtype == dtype
            assert error(y, x.double() @ matrix.double()) < BOUNDS[dtype]


@each_dtype
@pytest.mark.parametrize("rows", [1, 2, 5, 9])
def test_sparse_products(processor, dtype, rows):
    x = (torch.randn(rows, 1001) - 1).relu().to(dtype)
    x[1:2], x[0, :400] = 0, 0
    for matrix in layouts(torch.randn(1001, 530).to(dtype)):
        multiply = sparse_product(matrix, rows)
        assert error(multiply(x), x.double() @ matrix.double()) < BOUNDS[dtype]
        assert torch.equal(multiply(x * 0), x.new_zeros(rows, 530))


def test_the_weights_of_zeros_are_not_read():
    matrix, x = torch.ones(4, 3), torch.tensor([[2.0, 0, 1, 0]])
    matrix[1::2] = torch.nan
    assert sparse_product(matrix, 1)(x).tolist() == [[3, 3, 3]]


@each_dtype
@pytest.mark.parametrize("kind", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("inputs", "offset"), [(1024, 0), (1024, 8), (100, 0)])
def test_scaled_products(processor, dtype, kind, inputs, offset):
    """The sums of the bare codes are past fp16's range. A file's tensors may be aligned to only 8 bytes."""
    codes = (torch.randn(offset + 301 * inputs) * 40).clamp(-127, 127).to(kind)[offset:].view(301, inputs).t()
    scale = torch.rand(1, 301) / 1000
    for rows in (1, 3, 20):
        x = (torch.randn(1 + rows * inputs) * 100).to(dtype)[1:].view(rows, inputs)
        y = scaled_product(Matrix(codes.t(), scale.t()), rows, dtype)(x)
        assert y.dtype == dtype
        assert error(y, x.double() @ codes.double() * scale) < BOUNDS[dtype]


def test_every_fp8_code_is_widened_exactly():
    codes = torch.arange(256).to(torch.uint8)
    codes = codes[codes % 128 != 127].view(torch.float8_e4m3fn)[None]
    multiply = scaled_product(Matrix(codes.t(), torch.ones(codes.shape[1], 1)), 1, torch.float32)
    assert torch.equal(multiply(torch.ones(1, 1)), codes.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_keep_off_the_scalar_loops(monkeypatch, dtype):
    """Without oneDNN, PyTorch is 4 to 30 times slower but for a few rows against a matrix that lies by outputs."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.default and args[1].dtype == dtype:
                seen.append((len(args[0]), args[1].stride()))
            return func(*args, **kwargs or {})

    with Record():
        for matrix in layouts(torch.ones(64, 32, dtype=dtype))[:2]:
            for rows in (1, 9, 512):
                product(matrix, rows)(torch.ones(rows, 64, dtype=dtype))
    assert seen == [(1, (1, 64))]


@each_dtype
def test_the_commands_keep_a_large_checkpoints_dtype(dtype):
    def chosen(name, size):
        weights = torch.empty(size, dtype=dtype, device="meta"), torch.empty(1000)
        return choose_dtype(name, torch.device("cpu"), weights)

    assert chosen(None, 190_000_000) == dtype
    assert chosen(None, 10_000_000) == chosen("float32", 190_000_000) == torch.float32
