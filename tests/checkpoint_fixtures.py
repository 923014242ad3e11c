"""Small checkpoints in the original layout, built without our model, and PyPI `rwkv` to say what they compute."""

import os
from unittest import mock

import torch

IDS = [3, 14, 15, 92, 65, 35, 89, 79, 3]


def original_weights(vocab=300, width=128, head=64, layers=2, ranks=(8, 12, 16, 20), dtype=torch.bfloat16):
    """Every tensor is random. Like most released files, it has no v0, v1 or v2 in layer 0."""
    shapes = {"emb.weight": (vocab, width), "head.weight": (vocab, width)}
    norms = ["blocks.0.ln0", "ln_out"]
    for layer in range(layers):
        block = f"blocks.{layer}"
        norms += [f"{block}.ln1", f"{block}.ln2", f"{block}.att.ln_x"]
        vectors = [*(f"att.x_{letter}" for letter in "rwkvag"), "att.w0", "att.a0", "att.v0", "att.k_k", "att.k_a"]
        shapes |= {f"{block}.{name}": (1, 1, width) for name in (*vectors, "ffn.x_k")}
        for letter, rank in zip("wavg", ranks, strict=True):
            shapes |= {f"{block}.att.{letter}1": (width, rank), f"{block}.att.{letter}2": (rank, width)}
        shapes |= {f"{block}.att.{name}.weight": (width, width) for name in ("receptance", "key", "value", "output")}
        shapes |= {f"{block}.ffn.key.weight": (4 * width, width), f"{block}.ffn.value.weight": (width, 4 * width)}
        shapes[f"{block}.att.r_k"] = (width // head, head)
    shapes |= {f"{norm}.{kind}": (width,) for norm in norms for kind in ("weight", "bias")}
    return {
        name: (torch.randn(shape) / shape[1] ** 0.5 if len(shape) == 2 else torch.rand(shape)).to(dtype)
        for name, shape in shapes.items()
        if name not in ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")
    }


def save(contents, path, **options):
    torch.save(contents, path, **options)
    return path


def pypi_model(path):
    # Its RWKV-7 always asks for TorchScript, which newer torch lacks.
    eager = {"ScriptModule": torch.nn.Module, "script_method": lambda f: f, "script": lambda f: f}
    with mock.patch.dict(os.environ, RWKV_V7_ON="1"), mock.patch.multiple(torch.jit, create=True, **eager):
        from rwkv.model import RWKV

        torch.backends.cuda.matmul.allow_tf32 = False  # Importing it turns that on for the whole process.
        return RWKV(str(path.with_suffix("")), "cpu fp32")


def pypi_logits(path, wkv_states=()):
    model = pypi_model(path)
    state = model.generate_zero_state()
    for layer, wkv in enumerate(wkv_states):
        state[3 * layer + 1] = wkv.float()
    return model.forward(IDS, state, full_output=True)[0]


@torch.no_grad()
def logits(model):
    return model(torch.tensor([IDS])).logits[0]


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name].view(torch.uint8), tensor.view(torch.uint8)), name


def assert_holds(model, weights):
    """The model's tensors are `weights`, and zeros for what layer 0 does not use."""
    held = {name.removeprefix("rwkv7."): tensor for name, tensor in model.state_dict().items()}
    unused = {f"blocks.0.att.v{index}" for index in range(3)} - weights.keys()
    assert not any(held.pop(name).any() for name in unused)
    assert_same_bits(held, weights)


def world_checkpoint(folder):
    """A very small model with the World vocabulary."""
    torch.manual_seed(0)
    weights = original_weights(vocab=65536, width=64, dtype=torch.float32)
    return save(weights | {"head.weight": 4 * weights["head.weight"]}, folder / "world.pth")
