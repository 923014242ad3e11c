"""Reads a call's logits processors into the numbers that the sampling kernels take."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import generation as stock

from .processors_rwkv7 import Rwkv7Penalties

IDLE = -1  # In place of a row's slot or token: it has finished, or there is no such row.
RING = 4  # Steps of chosen tokens that the host's buffer holds.
MAX_EOS = 16
NEVER_SEEN, IN_PROMPT = -2.0, -1.0  # In place of a count, for a token that has not been generated.

# What the kernels implement, in the order that they apply it.
SUPPORTED = (
    stock.RepetitionPenaltyLogitsProcessor,
    stock.MinLengthLogitsProcessor,
    stock.MinNewTokensLengthLogitsProcessor,
    Rwkv7Penalties,
    stock.TemperatureLogitsWarper,
    stock.TopKLogitsWarper,
    stock.TopPLogitsWarper,
    stock.MinPLogitsWarper,
)


@dataclass
class Sampling:
    eos: Tensor
    ring: Tensor  # [RING, batch] in host memory, which the kernel writes each token to
    counts: Tensor | None = None  # [batch, vocabulary], only under a penalty
    seed: int | None = None  # None is greedy search
    min_new_tokens: int = 0
    top_k: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    decay: float = 1.0


def read_sampling(prompt: Tensor, logits: Tensor, processors: list, eos: Tensor, do_sample: bool) -> Sampling | None:
    """None if the kernels would not do just what these processors do."""
    remaining = iter(SUPPORTED)
    if not all(type(processor) in remaining for processor in processors) or len(eos) > MAX_EOS:
        return None

    ring = torch.full((RING, len(prompt)), IDLE, device="cpu", pin_memory=logits.is_cuda)
    sampling = Sampling(eos, ring)
    for processor in processors:
        if (
            getattr(processor, "min_tokens_to_keep", 1) != 1
            or getattr(processor, "filter_value", -math.inf) != -math.inf
        ):
            return None
        match processor:
            case stock.RepetitionPenaltyLogitsProcessor():
                sampling.repetition = processor.penalty
                # The processor itself shows which of the prompt's tokens it counts.
                counted = processor(prompt.to(logits.device), torch.ones_like(logits, dtype=torch.float32)) != 1
                sampling.counts = torch.where(counted, IN_PROMPT, NEVER_SEEN).float()
            case stock.MinLengthLogitsProcessor() | stock.MinNewTokensLengthLogitsProcessor():
                if processor.eos_token_id.view(-1).tolist() != eos.tolist():
                    return None
                total = getattr(processor, "min_length", None)
                total = processor.prompt_length_to_skip + processor.min_new_tokens if total is None else total
                sampling.min_new_tokens = max(sampling.min_new_tokens, total - prompt.shape[1])
            case Rwkv7Penalties():
                sampling.presence, sampling.frequency = processor.presence, processor.frequency
                sampling.decay = processor.decay
                if sampling.counts is None:
                    sampling.counts = torch.full_like(logits, NEVER_SEEN, dtype=torch.float32)
            case stock.TemperatureLogitsWarper():
                sampling.temperature = processor.temperature
            case stock.TopKLogitsWarper():
                sampling.top_k = processor.top_k if processor.top_k < logits.shape[1] else 0
            case stock.TopPLogitsWarper():
                sampling.top_p = processor.top_p
            case stock.MinPLogitsWarper():
                sampling.min_p = processor.min_p
    if do_sample:
        sampling.seed = int(torch.randint(2**62, (), device="cpu"))
    return sampling
