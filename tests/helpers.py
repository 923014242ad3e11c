"""What several test modules share."""

from pathlib import Path

import torch

from rwkv7 import Rwkv7Cache, Rwkv7Config, Rwkv7ForCausalLM
from rwkv7.decoder_rwkv7 import decoder_for

ROOT = Path(__file__).parent.parent


def error(actual, expected):
    """Relative L2 error. NaN fails every `<`."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def random_model(device="cpu", dtype=torch.float32, seed=0, **settings):
    """Every weight is random: the official initialisation zeroes the output projections, which hides most faults."""
    sizes = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 2, "intermediate_size": 256}
    ranks = {"decay_low_rank_dim": 16, "a_low_rank_dim": 24, "v_low_rank_dim": 8, "gate_low_rank_dim": 48}
    with torch.device("meta"):
        model = Rwkv7ForCausalLM(Rwkv7Config(**sizes | ranks | settings))
    model.to_empty(device="cpu").tie_weights()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            kind = name.rpartition(".")[2]
            if kind.startswith(("x_", "k_")):
                parameter.uniform_(0, 1, generator=generator)
            elif kind == "w0":
                parameter.uniform_(-6, 2, generator=generator)
            elif ".ln" in f".{name}":
                parameter.normal_(kind == "weight", 0.2, generator=generator)
            elif "receptance" in name:  # Heads' outputs near the group norm's epsilon make that epsilon count.
                parameter.normal_(0, 0.1 * parameter.shape[-1] ** -0.5, generator=generator)
            elif kind[-1] in "12":
                parameter.normal_(0, len(parameter) ** -0.5, generator=generator)
            else:
                parameter.normal_(0, parameter.shape[-1] ** -0.5 if kind == "weight" else 0.3, generator=generator)
    model.generation_config.eos_token_id = None
    return model.to(device, dtype).eval()


def random_ids(model, batch, length):
    return torch.randint(1, model.config.vocab_size, (batch, length)).to(model.device)


def read(model, ids, cache=None, **kwargs):
    """The logits for `ids` and the cache after them."""
    cache = Rwkv7Cache() if cache is None else cache
    with torch.no_grad():
        return model(ids, past_key_values=cache, **kwargs).logits, cache


@torch.no_grad()
def decoder_of(model):
    return decoder_for(model.rwkv7)


def state_error(actual, expected):
    """The worst error among the tensors of two caches."""
    return max(error(a, b) for a, b in zip(actual.tensors(), expected.tensors(), strict=True))
