"""RWKV-7: its layers, the backbone, and the heads for language modelling and classification."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
)
from transformers.utils import can_return_tuple

from .cache_rwkv7 import ROLLBACK_WINDOW, LayerState, Rwkv7Cache
from .configuration_rwkv7 import Rwkv7Config
from .cpu_decoder_rwkv7 import CpuDecoder, cpu_decoder_for, cpu_piece
from .decoder_rwkv7 import Decoder, decoder_for, release_decoder
from .generation_rwkv7 import CACHE_NAME, Rwkv7GenerationMixin
from .initialization_rwkv7 import channel_mix_values, orthogonal, time_mix_values
from .inputs_rwkv7 import Packing, Tokens, is_tracing, read_tokens
from .linear_rwkv7 import add_linear, fused_projections, linear, low_rank
from .loss_rwkv7 import causal_lm_loss
from .rwkv7_kernels import rwkv7
from .rwkv7_mixing import (
    fuses,
    mix_heads,
    norm_shift_mix,
    saving_memory,
    squared_relu,
    trains_fused,
    wkv_inputs,
    wkv_output,
)

PIECE_TOKENS = 8192  # Without gradients, longer input is read in pieces, so memory does not grow with its length.


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def _linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    module = nn.Linear(inputs, outputs, bias=False)
    module.initial_gain = gain  # type: ignore[assignment]
    return module


def _float(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


class Rwkv7LayerNorm(nn.LayerNorm):
    """Returns FP32, whatever the dtype of its input and parameters."""

    def __init__(self, config: Rwkv7Config) -> None:
        super().__init__(config.hidden_size, eps=config.norm_eps, bias=config.norm_bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.normalized_shape, self.weight.float(), _float(self.bias), self.eps)


class Rwkv7GroupNorm(nn.GroupNorm):
    """Normalises each head by itself, and returns FP32."""

    def __init__(self, config: Rwkv7Config, layer: int) -> None:
        super().__init__(config.num_heads, config.hidden_size, eps=config.norm_eps * config.head_dim)
        self.initial_gain = ((layer + 1) / config.num_hidden_layers) ** 0.7

    def forward(self, x: Tensor) -> Tensor:
        heads = x.float().unflatten(-1, (self.num_groups, -1))  # On a CPU, `F.group_norm` is several times slower.
        normed = F.layer_norm(heads, heads.shape[-1:], eps=self.eps).flatten(-2)
        return torch.addcmul(self.bias.float(), normed, self.weight.float())


class Rwkv7TimeMix(nn.Module):
    """Mixes across tokens, through a matrix-valued state for each head."""

    def __init__(self, config: Rwkv7Config, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        width, heads, size = config.hidden_size, config.num_heads, config.head_dim

        def factors(rank: int) -> tuple[nn.Parameter, nn.Parameter]:
            return _parameter(width, rank), _parameter(rank, width)

        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (_parameter(1, 1, width) for _ in range(6))
        self.w0, self.a0, self.v0, self.k_k, self.k_a = (_parameter(1, 1, width) for _ in range(5))
        self.w1, self.w2 = factors(config.decay_low_rank_dim)
        self.a1, self.a2 = factors(config.a_low_rank_dim)
        self.v1, self.v2 = factors(config.v_low_rank_dim)
        self.g1, self.g2 = factors(config.gate_low_rank_dim)
        self.r_k = _parameter(heads, size)
        self.time_state = _parameter(heads, size, size) if config.tuned_state else None
        self.receptance = _linear(width, width, gain=1)
        self.key = _linear(width, width, gain=0.1)
        self.value = _linear(width, width, gain=1)
        self.output = _linear(width, width, gain=0)
        self.ln_x = Rwkv7GroupNorm(config, layer)

    @property
    def mixers(self) -> tuple[Tensor, ...]:
        return self.x_r, self.x_k, self.x_v, self.x_w, self.x_a, self.x_g

    @property
    def projections(self) -> tuple[nn.Module, ...]:
        return self.receptance, self.key, self.value

    @property
    def reductions(self) -> tuple[Tensor, ...]:
        return self.w1, self.a1, self.v1, self.g1

    @property
    def expansions(self) -> tuple[Tensor, ...]:
        return self.w2, self.a2, self.v2, self.g2

    def project_rkv(self, blends: Sequence[Tensor]) -> Sequence[Tensor]:
        return [linear(module, x, self.config.backend) for module, x in zip(self.projections, blends[:3], strict=True)]

    def project(self, blends: Sequence[Tensor]) -> Sequence[Tensor]:
        """r, k and v; the decay, the learning rate and the value mix, before their biases; and the output gate."""
        if fused := fused_projections(self, blends):
            return fused
        backend, (xv, xw, xa, xg) = self.config.backend, blends[2:]
        w, a, v, g = (low_rank(x, weight, backend) for x, weight in zip((xw, xa, xv, xg), self.reductions, strict=True))
        reduced = zip((torch.tanh(w), a, v, torch.sigmoid(g)), self.expansions, strict=True)
        return *self.project_rkv(blends), *(low_rank(x, weight, backend) for x, weight in reduced)

    def forward(
        self,
        hidden: Tensor,
        v_first: Tensor | None,
        shift: Tensor | None,
        state: Tensor | None,
        cu_seqlens: Tensor | None,
        keep_state: bool,
        *,
        norm: nn.Module,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        """Returns an update, the residual to add it to, the first layer's values, and the new shift and WKV states."""
        backend = self.config.backend
        hidden, blends, shift = norm_shift_mix(hidden, None, norm, self.mixers, shift, cu_seqlens, backend)
        if state is None and self.time_state is not None:
            sequences = len(hidden) if cu_seqlens is None else len(cu_seqlens) - 1
            state = self.time_state.expand(sequences, -1, -1, -1)
        fused = trains_fused(self, hidden)
        r, k, v, *gates = self.project_rkv(blends) if fused else self.project(blends)
        # Layer 0 mixes its values with themselves, so it needs no special case and leaves no parameter unused.
        v_first = v if v_first is None else v_first
        projections, state = (r, k, v, v_first), _float(state)
        if fused:
            xv, xw, xa, xg = blends[2:]
            y, state = mix_heads(self, projections, (xw, xa, xv, xg), state, keep_state, cu_seqlens)
        else:
            y, state = self._mix_heads(projections, gates, state, keep_state, cu_seqlens)
        return linear(self.output, y, backend), hidden, v_first, shift, state

    def _mix_heads(
        self,
        projections: Sequence[Tensor],
        gates: Sequence[Tensor],
        state: Tensor | None,
        keep_state: bool,
        cu_seqlens: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """The gated output and the final state, a stage at a time."""
        (r, k, v, v_first), backend, size = projections, self.config.backend, self.config.head_dim
        r, biases = r.unflatten(-1, (-1, size)), (self.w0, self.a0, self.v0)
        w_log, k, v, a, b = wkv_inputs(k, v, v_first, gates[:3], biases, self.k_k, self.k_a, size, backend)
        result = rwkv7(r, w_log, k, v, a, b, state, keep_state, backend, cu_seqlens)
        y, state = result if isinstance(result, tuple) else (result, None)
        return wkv_output(y, r, k, v, gates[3], self.ln_x, self.r_k, backend), state


class Rwkv7ChannelMix(nn.Module):
    """The feed-forward layer: a squared ReLU between two projections."""

    def __init__(self, config: Rwkv7Config, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.x_k = _parameter(1, 1, config.hidden_size)
        self.key = _linear(config.hidden_size, config.intermediate_size, gain=1)
        self.value = _linear(config.intermediate_size, config.hidden_size, gain=0)

    def feed_forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The update, or its sum with `residual`, which may be overwritten."""
        backend = self.config.backend
        activations, scale = squared_relu(linear(self.key, x, backend), backend)
        if scale is None and residual is not None:
            return add_linear(residual, self.value, activations, backend)
        update = linear(self.value, activations, backend)
        if scale is None:
            return update
        return update * scale if residual is None else torch.addcmul(residual, update, scale)

    def forward(
        self, hidden: Tensor, update: Tensor, shift: Tensor | None, cu_seqlens: Tensor | None, *, norm: nn.Module
    ) -> tuple[Tensor, Tensor]:
        """Adds the time mix's `update` to the residual, then its own. Returns that and the new shift state."""
        hidden, (x,), shift = norm_shift_mix(hidden, update, norm, [self.x_k], shift, cu_seqlens, self.config.backend)
        if fuses(self.config.backend, hidden, norm):  # Otherwise a hook on the norm may have kept the residual.
            return self.feed_forward(x, hidden), shift
        return hidden + self.feed_forward(x), shift


class Rwkv7Block(GradientCheckpointingLayer):
    """One layer. Each mix is handed its norm, to fuse it with the token shift."""

    def __init__(self, config: Rwkv7Config, layer: int) -> None:
        super().__init__()
        self.ln0 = Rwkv7LayerNorm(config) if layer == 0 else None
        self.ln1 = Rwkv7LayerNorm(config)
        self.ln2 = Rwkv7LayerNorm(config)
        self.att = Rwkv7TimeMix(config, layer)
        self.ffn = Rwkv7ChannelMix(config, layer)

    def forward(
        self,
        hidden: Tensor,
        v_first: Tensor | None,
        cu_seqlens: Tensor | None,
        keep_state: bool,
        att_shift: Tensor | None = None,
        wkv: Tensor | None = None,
        ffn_shift: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
        """Takes and returns bare tensors, which reentrant checkpointing needs in order to see them."""
        hidden = hidden.float() if self.ln0 is None else self.ln0(hidden)
        update, hidden, v_first, att_shift, wkv = self.att(
            hidden, v_first, att_shift, wkv, cu_seqlens, keep_state, norm=self.ln1
        )
        hidden, ffn_shift = self.ffn(hidden, update, ffn_shift, cu_seqlens, norm=self.ln2)
        return hidden, v_first, att_shift, wkv, ffn_shift


class Rwkv7PreTrainedModel(PreTrainedModel):
    config_class = Rwkv7Config
    base_model_prefix = "rwkv7"
    supports_gradient_checkpointing = True
    _no_split_modules = ("Rwkv7Block",)
    _skip_keys_device_placement = ("past_key_values", "cache", "norm")

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        gain = getattr(module, "initial_gain", 1)
        if isinstance(module, Rwkv7TimeMix | Rwkv7ChannelMix):
            recipe = time_mix_values if isinstance(module, Rwkv7TimeMix) else channel_mix_values
            values = recipe(self.config, module.layer)
            for name, parameter in module.named_parameters(recurse=False):
                init.copy_(parameter, values[name] if name in values else orthogonal(parameter.shape, 0.1))
        elif isinstance(module, nn.Linear):
            init.copy_(module.weight, orthogonal(module.weight.shape, gain))
        elif isinstance(module, nn.Embedding):
            if self.config.tie_word_embeddings:
                init.copy_(module.weight, orthogonal(module.weight.shape, _head_gain(self.config)))
            else:
                init.uniform_(module.weight, -1e-4, 1e-4)
        elif isinstance(module, nn.LayerNorm | nn.GroupNorm):
            init.constant_(module.weight, gain)
            if module.bias is not None:
                init.zeros_(module.bias)

    def _adjust_missing_and_unexpected_keys(self, loading_info: Any) -> None:
        """Refuses a folder that does not fill the model or holds more of one; transformers would only warn."""
        super()._adjust_missing_and_unexpected_keys(loading_info)
        missing = [key for key in loading_info.missing_keys if not key.endswith(("score.weight", "time_state"))]
        extra = [key for key in loading_info.unexpected_keys if "blocks." in key]
        if self.name_or_path and (missing or extra):
            fault = f"lacks {min(missing)}" if missing else f"holds {min(extra)}, which this model has no place for"
            raise ValueError(f"{self.name_or_path} {fault}. rwkv7.load() reads the other checkpoint layouts")


def _head_gain(config: Rwkv7Config) -> float:
    return 0.5 * max(config.vocab_size / config.hidden_size, 1) ** 0.5


class Rwkv7Model(Rwkv7PreTrainedModel):
    _input_embed_layer = "emb"
    _keys_to_ignore_on_load_unexpected = (r"^head\.weight$",)

    def __init__(self, config: Rwkv7Config) -> None:
        super().__init__(config)
        self.emb = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Rwkv7Block(config, layer) for layer in range(config.num_hidden_layers))
        self.ln_out = Rwkv7LayerNorm(config)
        self._fused: Decoder | CpuDecoder | None = None
        self.post_init()

    # Decoding re-strides some weights in place. Whatever trains, saves, copies or moves them finds them as they were.

    def train(self, mode: bool = True) -> "Rwkv7Model":
        if mode:
            release_decoder(self)
        return super().train(mode)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        release_decoder(self)
        return super().state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        release_decoder(self)
        return super().__getstate__()

    def _apply(self, *args: Any, **kwargs: Any) -> "Rwkv7Model":
        release_decoder(self)
        return super()._apply(*args, **kwargs)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Rwkv7Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        cache: Rwkv7Cache | None = None,
        last_columns: int = 0,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """
        Args:
            attention_mask: 0 on padding, anywhere in a row. It may also cover earlier tokens.
            position_ids: Only marks packed documents: each starts at 0. `cu_seq_lens_q` or `seq_idx` does the same.
            past_key_values, cache: Two names for the state to continue from. It is advanced in place.
            last_columns: How many columns of `last_hidden_state` to return; 0 returns them all.
        """
        cache = past_key_values if cache is None else cache
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        # This comes before the ids are read, which waits for the card.
        decoder = decoder_for(self, wanted=(use_cache or cache is not None) and not output_hidden_states)
        boundaries = {name: kwargs.get(name) for name in ("cu_seq_lens_q", "seq_idx")}
        if cache is None or not is_tracing():
            boundaries["position_ids"] = position_ids
        tokens = read_tokens(input_ids, inputs_embeds, attention_mask, self.config.vocab_size, **boundaries)

        if cache is not None:
            if tokens.starts is not None:
                raise ValueError("Packed documents cannot continue from a cache: pass each as a row of a padded batch")
            cache = Rwkv7Cache.adopt(cache)
            cache.check(self.config, tokens.batch)
        elif use_cache and tokens.starts is None:
            cache = Rwkv7Cache()

        if output_hidden_states:
            layers: list[Tensor] = []
            hidden = self._read(tokens, cache, None, 0, layers)
            hidden, hidden_states = hidden[:, -last_columns:] if last_columns else hidden, (*layers, hidden)
        else:
            hidden, hidden_states = self._read_in_pieces(tokens, cache, decoder, last_columns), None
        return BaseModelOutputWithPast(last_hidden_state=hidden, hidden_states=hidden_states, **{CACHE_NAME: cache})

    def _read_in_pieces(
        self, tokens: Tokens, cache: Rwkv7Cache | None, decoder: Decoder | None, last_columns: int
    ) -> Tensor:
        if torch.is_grad_enabled() or tokens.starts is not None or is_tracing():
            return self._read(tokens, cache, decoder, last_columns)
        piece = min(PIECE_TOKENS, cpu_piece(self.config.hidden_size)) if self.ln_out.weight.is_cpu else PIECE_TOKENS
        cuts = {*range(0, tokens.width, max(piece // tokens.batch // 64, 1) * 64), tokens.width}
        if cache is not None and cache.tape is not None and tokens.width >= 2 * ROLLBACK_WINDOW:
            cuts.add(tokens.width - ROLLBACK_WINDOW)
        if len(cuts) == 2:
            return self._read(tokens, cache, decoder, last_columns)

        cache = Rwkv7Cache() if cache is None else cache
        first_wanted = tokens.width - (last_columns or tokens.width)
        outputs = []
        for start, stop in pairwise(sorted(cuts)):
            hidden = self._read(tokens.columns(start, stop), cache, decoder, max(stop - first_wanted, 1))
            if stop > first_wanted:
                outputs.append(hidden)
        return torch.cat(outputs, dim=1)

    def _read(
        self,
        tokens: Tokens,
        cache: Rwkv7Cache | None,
        decoder: Decoder | None,
        last_columns: int,
        layers: list[Tensor] | None = None,
    ) -> Tensor:
        """Advances `cache` over `tokens` and returns the output's last columns. `layers` gets each layer's input."""
        if cache is not None and cache.tape is not None:
            cache.tape.mark(cache, lambda tokens, cache: self._read(tokens, cache, decoder_for(self), 1))
        if cache is not None and decoder is not None and decoder.can_step(tokens, cache):
            return decoder.step(self, tokens, cache)[:, -last_columns:]
        is_step = tokens.ids is not None and tokens.width == 1 and layers is None and bool(cache)
        if (on_cpu := cpu_decoder_for(self, wanted=is_step)) and cache is not None:
            return on_cpu.step(self, tokens, cache)

        packing, dtype = Packing(tokens, tokens.values.device), self.ln_out.weight.dtype
        hidden = packing.pack(tokens.values)
        if hidden.ndim == 2:
            hidden = self.emb(hidden) if decoder is None else decoder.embed(hidden)
        states = None if cache is None else cache.states
        if states is not None and decoder is not None:
            hidden, states = decoder.prompts.run(self._run_blocks, hidden, packing.cu_seqlens, states)
        else:
            hidden, states = self._run_blocks(hidden, packing.cu_seqlens, states, layers)
        if layers is not None:
            layers[:] = [packing.unpack(layer).to(dtype) for layer in layers]

        if packing.cu_seqlens is None and last_columns:
            hidden = hidden[:, -last_columns:]
        hidden = packing.unpack(self.ln_out(hidden), cache.hidden if cache else None, last_columns)
        if cache is not None:
            cache.states, cache.hidden = states, hidden[:, -1].clone()
            cache.advance(tokens)
        return hidden.to(dtype)

    def _run_blocks(
        self, hidden: Tensor, cu_seqlens: Tensor | None, states: list[LayerState] | None, layers: list | None = None
    ) -> tuple[Tensor, list[LayerState]]:
        """`states` is empty at the start of a text, and None if no state is wanted either."""
        v_first, new_states = None, []
        for index, block in enumerate(self.blocks):
            if layers is not None:
                layers.append(hidden)
            state = states[index] if states else ()
            with saving_memory(self.config.backend, hidden):
                hidden, v_first, *state = block(hidden, v_first, cu_seqlens, states is not None, *state)
            if states is not None:
                new_states.append(LayerState(*state))
        return hidden, new_states


class Rwkv7ForCausalLM(Rwkv7PreTrainedModel, Rwkv7GenerationMixin):
    _tied_weights_keys = {"head.weight": "rwkv7.emb.weight"}  # noqa: RUF012

    def __init__(self, config: Rwkv7Config) -> None:
        super().__init__(config)
        self.rwkv7 = Rwkv7Model(config)
        self.head = _linear(config.hidden_size, config.vocab_size, _head_gain(config))
        self.loss_function = causal_lm_loss
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        return self.head

    def set_output_embeddings(self, head: nn.Linear) -> None:
        self.head = head

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Rwkv7Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Rwkv7Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """See `Rwkv7Model.forward`. `logits_to_keep` is a number of last columns (0 for all) or a tensor of columns."""
        outputs = self.rwkv7(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            output_hidden_states=output_hidden_states,
            cache=past_key_values if cache is None else cache,
            last_columns=0 if isinstance(logits_to_keep, Tensor) else logits_to_keep,
            return_dict=True,
            **kwargs,
        )
        hidden = outputs.last_hidden_state
        hidden = hidden[:, logits_to_keep] if isinstance(logits_to_keep, Tensor) else hidden
        logits = linear(self.head, hidden, self.config.backend)
        loss = None
        if labels is not None or kwargs.get("shift_labels") is not None:
            settings = {"vocab_size": self.config.vocab_size, "backend": self.config.backend}
            loss = self.loss_function(logits=logits, labels=labels, **settings, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, **{CACHE_NAME: outputs.get(CACHE_NAME)}
        )


class Rwkv7ForSequenceClassification(Rwkv7PreTrainedModel):
    """Scores each row from its last real token."""

    _keys_to_ignore_on_load_unexpected = (r"^head\.weight$",)

    def __init__(self, config: Rwkv7Config) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.rwkv7 = Rwkv7Model(config)
        self.score = _linear(config.hidden_size, config.num_labels, gain=0.5)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutputWithPast:
        outputs = self.rwkv7(
            input_ids, attention_mask, inputs_embeds=inputs_embeds, last_columns=1, return_dict=True, **kwargs
        )
        logits = self.score(outputs.last_hidden_state[:, -1])
        loss = None
        if labels is not None:
            loss = self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutputWithPast(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, **{CACHE_NAME: outputs.get(CACHE_NAME)}
        )


# Registered classes take their code along when they are saved.
Rwkv7Model.register_for_auto_class("AutoModel")
Rwkv7ForCausalLM.register_for_auto_class("AutoModelForCausalLM")
Rwkv7ForSequenceClassification.register_for_auto_class("AutoModelForSequenceClassification")
