"""The operator's kernels, compiled for cards that need not be here."""

import pytest
import torch
from compile_ahead import SHARED_MEMORY, compile_ahead

# Bytes of stack a thread, for the two walks and for the gradient kernel, with the worst of Triton 3.6 and 3.9.
SPILLS = {75: (0, 32), 80: (768, 1536), 86: (768, 1536), 90: (160, 320)}


def launch(dtype, shapes):
    """Forward and backward for each (batch, length, packed sequences, with states), with the model's FP32 `w_log`."""
    from rwkv7.rwkv7_triton_chunk_backward import backward
    from rwkv7.rwkv7_triton_chunk_walk import walk

    for batch, length, packed, stateful in shapes:
        inputs = [torch.empty(batch, length, 32, 64, dtype=dtype, device="meta")] * 6
        inputs[1] = inputs[1].float()
        cu_seqlens = torch.empty(packed + 1, dtype=torch.int32, device="meta") if packed else None
        state = torch.empty(packed or batch, 32, 64, 64, device="meta") if stateful else None
        walk(inputs, state, cu_seqlens, stateful, save=False)
        y, _, u, saved = walk(inputs, state, cu_seqlens, stateful, save=True)
        backward(inputs, u, saved, y, state, cu_seqlens, stateful)


@pytest.mark.parametrize(
    ("capability", "dtype"), [(75, torch.float16), (80, torch.bfloat16), (86, torch.float16), (90, torch.bfloat16)]
)
def test_kernels_fit(capability, dtype):
    kernels = compile_ahead(capability, launch, dtype, [(1, 128, 0, False)])
    assert len(kernels) == 3
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[capability]
        assert ("mma" in kernel.asm["ptx"]) == (capability >= 80)
        assert kernel.races == []
        assert kernel.spills <= SPILLS[capability][kernel.name == "_gradient_kernel"]


def test_new_shapes_compile_nothing():
    shapes = [(1, 1, 0, False), (16, 64, 0, True), (3, 1001, 0, False), (1, 1, 1, True), (1, 4096, 16, False)]
    names = [kernel.name for kernel in compile_ahead(90, launch, torch.bfloat16, shapes)]
    assert sorted(names) == ["_gradient_kernel", "_plan_kernel", "_walk_kernel", "_walk_kernel"]
