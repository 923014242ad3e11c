"""The PyTorch path asks for nothing that MPS lacks, going by the list of kernels that PyTorch is built from."""

import functools
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from helpers import random_ids, random_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ANY_DEVICE = {"CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd"}


@functools.cache
def native_functions():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(path.read_text(), yaml.CSafeLoader)}


def runs_on_mps(name):
    if (entry := native_functions().get(name)) is None:
        return False
    keys = {key.strip() for group in entry.get("dispatch", {}) for key in group.split(",")}
    if "structured_delegate" in entry:
        return "MPS" in keys or runs_on_mps(entry["structured_delegate"])
    return not keys or bool(keys & {"MPS", *ANY_DEVICE})


class Lacking(TorchDispatchMode):
    """Under any such mode the CPU's own routines step aside, which leaves what MPS would run."""

    def __init__(self):
        super().__init__()
        self.called, self.lacking = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.name().removeprefix("aten::")
        self.called.add(name)
        if not runs_on_mps(name):
            self.lacking.add(name)
        if any(getattr(x, "dtype", None) == torch.float64 for x in tree_leaves((args, result))):
            self.lacking.add(f"{name} in float64")
        return result


def test_the_check_finds_what_is_lacking():
    x = torch.ones(2, 2)
    with Lacking() as mode:
        x.double(), x.exp()
    assert "_to_copy in float64" in mode.lacking
    assert "exp" in mode.called - mode.lacking
    assert not runs_on_mps("mkldnn_linear")
    assert not runs_on_mps("cudnn_convolution")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_generating_and_training(dtype):
    model = random_model(dtype=dtype, tuned_state=True)
    ids, mask = random_ids(model, 2, 40), torch.ones(2, 40, dtype=torch.long)
    mask[0, :7] = 0
    sampling = {"do_sample": True, "top_p": 0.9, "top_k": 20, "presence_penalty": 0.3, "frequency_penalty": 0.3}
    with Lacking() as mode:
        model.generate(ids, max_new_tokens=3, **sampling)
        model.generate(ids, attention_mask=mask, max_new_tokens=3, num_beams=2)
        for layout in ({}, {"attention_mask": mask}, {"position_ids": torch.arange(40)[None] % 25}):
            model(ids, labels=ids, **layout).loss.backward()
    assert {"linalg_solve_triangular", "multinomial", "native_layer_norm_backward"} <= mode.called
    assert not mode.lacking
