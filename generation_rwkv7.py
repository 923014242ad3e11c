"""How `generate()` meets a recurrent model: its cache, its prompt, its own settings, and the decode loop."""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput, StopStringCriteria
from transformers.modeling_outputs import CausalLMOutputWithPast

from .cache_rwkv7 import Rwkv7Cache
from .cpu_decoder_rwkv7 import cpu_decoder_under
from .cpu_sampling_rwkv7 import process
from .decoder_rwkv7 import decoder_under, release_decoder
from .device_loop_rwkv7 import Call, compile_side_by_side, decode_on_device
from .fingerprint_rwkv7 import UNKNOWN, unread
from .graphs_rwkv7 import GRAPH_LOCK
from .inputs_rwkv7 import EMPTY_PROMPT, read_tokens
from .linear_rwkv7 import linear
from .processors_rwkv7 import PENALTY_DEFAULTS, Rwkv7Penalties, Stops, TurnEnd

# transformers 5.24 renamed the argument. Users may give either name on any version.
CACHE_NAME = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class Rwkv7GenerationMixin(GenerationMixin):
    @functools.wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        for name in ("past_key_values", "cache"):
            if (cache := kwargs.pop(name, None)) is not None:
                kwargs[CACHE_NAME] = cache
        try:
            return super().generate(*args, **kwargs)
        finally:
            if self.training:  # An optimizer step may come next.
                release_decoder(self.base_model)

    # Settings

    def _prepare_generation_config(
        self, generation_config: GenerationConfig | None, **kwargs: Any
    ) -> tuple[GenerationConfig, dict]:
        penalties = {name: kwargs.pop(name) for name in PENALTY_DEFAULTS if name in kwargs}
        generation_config, model_kwargs = super()._prepare_generation_config(generation_config, **kwargs)
        for name, default in PENALTY_DEFAULTS.items():
            value = penalties.get(name, getattr(generation_config, name, None))
            setattr(generation_config, name, default if value is None else value)
        return generation_config, model_kwargs

    def _get_logits_processor(
        self,
        generation_config: GenerationConfig,
        input_ids_seq_length: int = 0,
        logits_processor: LogitsProcessorList | None = None,
        **kwargs: Any,
    ) -> LogitsProcessorList:
        presence, frequency, decay = (getattr(generation_config, *setting) for setting in PENALTY_DEFAULTS.items())
        if (presence or frequency) and not generation_config.is_assistant:  # A draft is handed its target's.
            penalties = Rwkv7Penalties(presence, frequency, decay, input_ids_seq_length)
            logits_processor = LogitsProcessorList([penalties, *(logits_processor or [])])
        return super()._get_logits_processor(
            generation_config, input_ids_seq_length, logits_processor=logits_processor, **kwargs
        )

    def _get_stopping_criteria(
        self, generation_config: GenerationConfig, stopping_criteria: StoppingCriteriaList, tokenizer: Any = None
    ) -> StoppingCriteriaList:
        strings = generation_config.stop_strings
        if strings is not None and tokenizer is not None:
            strings = (strings,) if isinstance(strings, str) else tuple(strings)
            matcher = copy.copy(_stop_string_criterion(tokenizer, len(tokenizer), strings))
            stopping_criteria = StoppingCriteriaList([*(stopping_criteria or []), matcher])
            generation_config = copy.copy(generation_config)
            generation_config.stop_strings = None
        return super()._get_stopping_criteria(generation_config, stopping_criteria, tokenizer)

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """The model has no use for positions."""

    # The cache and the prompt

    def _prepare_model_inputs(self, *args: Any, **kwargs: Any) -> tuple[Tensor, str, dict]:
        prompt, name, model_kwargs = super()._prepare_model_inputs(*args, **kwargs)
        if prompt.numel() == 0:
            raise ValueError(EMPTY_PROMPT)
        return prompt, name, model_kwargs

    def _prepare_attention_mask_for_generation(
        self, prompt: Tensor, generation_config: GenerationConfig, model_kwargs: dict
    ) -> Tensor:
        """With no mask given, transformers may take the pad id for padding. Ours also starts every document."""
        mask = super()._prepare_attention_mask_for_generation(prompt, generation_config, model_kwargs)
        return torch.ones_like(mask) if generation_config.pad_token_id == generation_config.bos_token_id else mask

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict, mode: Any, batch_size: int, *args: Any
    ) -> None:
        if (cache := model_kwargs.get(CACHE_NAME)) is not None:
            cache = Rwkv7Cache.adopt(cache)
            cache.check(self.config, batch_size)
            copies = max(generation_config.num_beams, generation_config.num_return_sequences)
            cache = cache if copies == 1 else cache.expand(copies)
            cache._is_user_defined = generation_config.use_cache = True
        elif generation_config.use_cache:
            cache = Rwkv7Cache()
        else:
            return
        if generation_config.is_assistant:
            cache.activate_past_recording()
        model_kwargs[CACHE_NAME] = cache

    def _prefill(
        self,
        input_ids: Tensor,
        generation_config: GenerationConfig,
        model_kwargs: dict,
        is_first_iteration: bool = True,
    ) -> CausalLMOutputWithPast:
        if (cache := model_kwargs.get(CACHE_NAME)) is None:
            return super()._prefill(input_ids, generation_config, model_kwargs, is_first_iteration)
        embeds = model_kwargs.get("inputs_embeds") if is_first_iteration else None
        prompt = input_ids if embeds is None else embeds
        mask, length = _unread_part(prompt, generation_config, model_kwargs)
        width = prompt.shape[1]
        # If nothing is unread, one masked column is left, and the model answers it from `cache.hidden`.
        first = int(mask.any(0).byte().argmax()) if mask.any() else width - 1
        chunk = generation_config.prefill_chunk_size or width
        for start in range(first, width, chunk):
            stop = min(start + chunk, width)
            piece = {"attention_mask": mask[:, :stop], "inputs_embeds": None if embeds is None else embeds[:, :stop]}
            inputs = self.prepare_inputs_for_generation(
                input_ids[:, :stop],
                next_sequence_length=stop - start,
                is_first_iteration=is_first_iteration,
                **model_kwargs | piece,
            )
            outputs = self(**inputs, return_dict=True)
        cache.length = length
        return outputs

    # Decoding methods

    def _get_candidate_generator(self, *, model_kwargs: dict, **kwargs: Any) -> Any:
        """Assisted decoding feeds the whole prompt whatever the cache holds, so what it has read is masked out.

        This is the one moment to do that: after the draft has copied the mask, and before the first pass.
        """
        generator = super()._get_candidate_generator(model_kwargs=model_kwargs, **kwargs)
        prompt = kwargs["inputs_tensor"]
        mask, length = _unread_part(prompt, kwargs["generation_config"], model_kwargs)
        model_kwargs["attention_mask"] = mask.to(prompt.device, torch.long)
        model_kwargs[CACHE_NAME].length = length - prompt.shape[1]
        return generator

    @functools.wraps(GenerationMixin._assisted_decoding)
    def _assisted_decoding(self, input_ids: Tensor, **kwargs: Any) -> Any:
        _stop_chats(input_ids, kwargs["stopping_criteria"], kwargs["generation_config"])
        try:
            return super()._assisted_decoding(input_ids, **kwargs)
        finally:
            if CACHE_NAME in kwargs:
                kwargs[CACHE_NAME].tape = None

    def _beam_search(self, input_ids: Tensor, **kwargs: Any) -> Any:
        _stop_chats(input_ids, kwargs["stopping_criteria"], kwargs["generation_config"])
        return super()._beam_search(input_ids, **kwargs)

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> GenerateDecoderOnlyOutput | Tensor:
        """Greedy search and sampling. A row that has finished stops feeding the cache."""
        config, cache = generation_config, model_kwargs.get(CACHE_NAME)
        if not config.is_assistant:
            _stop_chats(input_ids, stopping_criteria, config)
        if cache is None or synced_gpus or config.output_hidden_states:
            return super()._sample(
                input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **model_kwargs
            )

        compile_side_by_side(self, len(input_ids))
        cpu_decoder_under(self)  # Weights move before the prompt, so that the first call rounds as later ones do.
        logits = self._prefill(input_ids, config, model_kwargs, not config.is_assistant).logits[:, -1]
        cache_is_kept = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        records: dict[str, list[Tensor]] = {
            name: []
            for name in ("scores", "logits")
            if config.return_dict_in_generate and getattr(config, f"output_{name}")
        }
        pad = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
        stops = Stops.of(stopping_criteria)
        call = Call(input_ids, logits, cache, cache_is_kept, logits_processor, stops, config.do_sample, pad, streamer)
        sequences = None if records else decode_on_device(self, call)
        if sequences is None:
            sequences = self._decode_on_host(call, records)
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return sequences
        kept = {name: tuple(steps) for name, steps in records.items()}
        return GenerateDecoderOnlyOutput(sequences=sequences, **kept, **{CACHE_NAME: cache})

    def _decode_on_host(self, call: Call, records: dict[str, list[Tensor]]) -> Tensor:
        """The loop for any device, processor and criterion: one step of the model and one wait a token."""
        ids, logits, cache, stops = call.prompt, call.logits, call.cache, call.stops
        live, vocab_size = torch.ones(len(ids), dtype=torch.bool, device="cpu"), self.config.vocab_size
        device = ids.device if self.device.type == "meta" else self.device  # An offloaded embedding moves its input.
        decoder, is_stock = None, call.is_stock
        while True:
            scores = logits.to(ids.device, torch.float32)
            if "logits" in records:
                records["logits"].append(scores.clone())
            for processor in call.processors:
                scores = process(processor, ids, scores)
            if "scores" in records:
                records["scores"].append(scores)
            if call.do_sample:
                with GRAPH_LOCK:  # PyTorch's CUDA generator cannot be used while another thread captures.
                    tokens = torch.multinomial(F.softmax(scores, dim=-1), 1)
            else:
                tokens = scores.argmax(-1, keepdim=True)
            if not live.all():
                tokens = tokens.where(live[:, None].to(ids.device, non_blocking=True), call.pad)
            ids = torch.cat([ids, tokens], dim=1)
            stopped = stops.others and stops.others(ids, tuple(records["scores"]) if "scores" in records else None)
            if not (is_stock and decoder and decoder is self.base_model._fused):
                # The decoder is checked before the wait, while the card is still busy.
                decoder = (decoder_under(self) or cpu_decoder_under(self)) if cache.tape is None else None

            chosen = tokens.cpu()
            live = live & (chosen != stops.eos).all(1)
            if stops.others:
                live = live & ~stopped.cpu()
            if call.streamer is not None:
                call.streamer.put(chosen[:, 0])
            if ids.shape[1] >= stops.max_length or not live.any():
                return ids
            mask = live[:, None] if call.cache_is_kept else None
            if decoder is None:
                logits = self(tokens.to(device), mask, cache=cache, return_dict=True).logits[:, -1]
            else:
                hidden = decoder.step(self.base_model, read_tokens(chosen, None, mask, vocab_size), cache)
                logits = linear(self.head, hidden[:, 0], self.config.backend)


@functools.lru_cache(8)
def _stop_string_criterion(tokenizer: Any, vocab_size: int, strings: tuple[str, ...]) -> StopStringCriteria:
    """Building one sorts the whole vocabulary, which takes as long as a hundred steps."""
    return StopStringCriteria(tokenizer, list(strings))


def _stop_chats(prompt: Tensor, criteria: StoppingCriteriaList, config: GenerationConfig) -> None:
    if getattr(config, "turn_ends", None):
        turn_end = TurnEnd(prompt, config.chat_marker, config.turn_ends)
        if turn_end.chats.any():
            criteria.append(turn_end)


def _unread_part(prompt: Tensor, config: GenerationConfig, model_kwargs: dict) -> tuple[Tensor, Tensor]:
    """Which of the prompt's tokens the cache has yet to read, and its length once it has."""
    cache, mask = model_kwargs[CACHE_NAME], model_kwargs.get("attention_mask")
    batch, width = prompt.shape[:2]
    real = torch.ones(batch, width, dtype=torch.bool, device="cpu") if mask is None else mask[:, -width:].cpu() != 0
    if not (cache or real.any(1).all()):
        raise ValueError(EMPTY_PROMPT)
    # A mask that is wider than the prompt says that the prompt is all new. Newer transformers keep only its width.
    mask_width = getattr(config, "_mask_length", width) if mask is None else mask.shape[1]
    if not cache or mask_width > width:
        new = real
    elif prompt.ndim == 2 and not config.is_assistant and (cache.fingerprint[:, 0] != UNKNOWN).all():
        new = unread(cache.fingerprint, prompt.cpu(), real)
    else:  # There are no ids to compare, so a prompt that is long enough is taken to be the whole history.
        new = real if width < cache.length else real & (torch.arange(width, device="cpu") >= cache.length)
    return new, cache.length + width if torch.equal(new, real) else torch.tensor(width, device="cpu")
