"""The sizes and settings of an RWKV-7 model, under the names of the official repositories."""

from typing import Any

from transformers import PreTrainedConfig


class Rwkv7Config(PreTrainedConfig):
    """The defaults describe the released 0.1B model.

    Args:
        intermediate_size: Width of the channel mix. 0 means four times `hidden_size`.
        head_dim: Channels in a head. 64 is the tuned size.
        num_heads: Always `hidden_size / head_dim`, which 0 stands for.
        decay_low_rank_dim, a_low_rank_dim, v_low_rank_dim, gate_low_rank_dim: Widths of the four low-rank gates.
        norm_eps: Epsilon of the layer norms. The group norm's is `head_dim` times this.
        norm_bias: Whether the layer norms have a bias.
        tuned_state: Whether each layer starts from a learned WKV state, `att.time_state`, rather than from zero.
        backend: `"triton"`, `"torch"`, or `"auto"` for Triton wherever it can run.
    """

    model_type = "rwkv7"
    keys_to_ignore_at_inference = ["past_key_values", "cache"]  # noqa: RUF012

    vocab_size: int = 65536
    hidden_size: int = 768
    intermediate_size: int = 0
    num_hidden_layers: int = 12
    head_dim: int = 64
    num_heads: int = 0
    decay_low_rank_dim: int = 64
    a_low_rank_dim: int = 64
    v_low_rank_dim: int = 32
    gate_low_rank_dim: int = 128
    norm_eps: float = 1e-5
    norm_bias: bool = True
    tuned_state: bool = False
    tie_word_embeddings: bool = False
    use_cache: bool = True
    bos_token_id: int | None = 0
    eos_token_id: int | list[int] | None = 0
    pad_token_id: int | None = 0
    backend: str = "auto"

    def __post_init__(self, **kwargs: Any) -> None:
        self.intermediate_size = self.intermediate_size or 4 * self.hidden_size
        self.num_heads = self.num_heads or self.hidden_size // self.head_dim
        if self.num_heads * self.head_dim != self.hidden_size:
            raise ValueError(f"hidden_size {self.hidden_size} is not {self.num_heads} heads of {self.head_dim}")
        super().__post_init__(**kwargs)
        # A folder saved from any one class opens with every Auto class, and with this code whatever it came with.
        self.auto_map = {
            "AutoConfig": "configuration_rwkv7.Rwkv7Config",
            "AutoModel": "modeling_rwkv7.Rwkv7Model",
            "AutoModelForCausalLM": "modeling_rwkv7.Rwkv7ForCausalLM",
            "AutoModelForSequenceClassification": "modeling_rwkv7.Rwkv7ForSequenceClassification",
        }

    def to_diff_dict(self) -> dict[str, Any]:
        """What config.json holds, which leaves out `model_type`.

        `import fla` claims "rwkv7" for another layout, and the Auto classes prefer such a claim to a folder's own code.
        They would load our folders as fla's model, with every weight random.
        """
        return {key: value for key, value in super().to_diff_dict().items() if key != "model_type"}


Rwkv7Config.register_for_auto_class()
