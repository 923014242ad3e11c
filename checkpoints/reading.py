"""A whole checkpoint, read and checked, and the model made from it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedTokenizerFast

from ..configuration_rwkv7 import Rwkv7Config
from ..modeling_rwkv7 import Rwkv7ForCausalLM
from .files import read_json, read_tensors
from .layouts import official_name, to_original_layout
from .sources import HUB_OPTIONS, locate
from .tokenizer import SPECIAL_IDS, find_tokenizer, generation_settings, read_tokenizer
from .weights import fit_model, fit_state, quantized_config


@dataclass
class Checkpoint:
    """Weights under the names of the original `.pth` files. Most are views of the files, and take no memory.

    A quantised model's weights are left in its folder for transformers to read, so `tensors` holds at most a state.
    """

    source: str | Path
    path: Path
    config: Rwkv7Config
    tensors: dict[str, Tensor]
    hub_options: dict[str, Any]  # For what else it needs from the Hub, so without the source's revision.
    tokenizer: PreTrainedTokenizerFast | None = None
    generation_config: GenerationConfig = field(
        default_factory=lambda: GenerationConfig(**dict.fromkeys(SPECIAL_IDS, 0))
    )

    @classmethod
    def read(cls, source: str | Path, state: str | Path | None, **hub_options: Any) -> "Checkpoint":
        path = locate(source, **hub_options)
        hub_options.pop("revision", None)
        stated, tensors = read_json(path / "config.json"), dict[str, Tensor]()
        if (config := quantized_config(stated)) is None:
            config, tensors = fit_model(source, to_original_layout(source, read_tensors(path)), stated)
        if state is not None:
            tensors |= fit_state(state, to_original_layout(state, read_tensors(locate(state, **hub_options))), config)
            config.tuned_state = True
        return cls(source, path, config, tensors, hub_options)

    @property
    def is_quantized(self) -> bool:
        return hasattr(self.config, "quantization_config")

    def attach_tokenizer(self, chosen: str | Path | None) -> None:
        """Sets the `chosen` tokenizer or the checkpoint's own, with generation settings and special ids to match."""
        if chosen is None:
            self.tokenizer = find_tokenizer(self.source, self.path, self.config.vocab_size, **self.hub_options)
        else:
            self.tokenizer = read_tokenizer(chosen, self.config.vocab_size, **self.hub_options)
        if self.tokenizer is not None:
            settings = read_json(self.path / "generation_config.json")
            if chosen is not None or "chat_marker" not in settings:  # Other projects' settings often have wrong ids.
                settings = generation_settings(self.tokenizer)
            self.generation_config = GenerationConfig(**settings)
            self.config.update({name: getattr(self.tokenizer, name) for name in SPECIAL_IDS})

    def save_settings(self, folder: Path) -> None:
        """Everything of a model folder but the weights and the code."""
        self.config.to_json_file(folder / "config.json")
        self.generation_config.save_pretrained(folder)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)

    def official_tensors(self) -> dict[str, Tensor]:
        return {official_name(name): tensor for name, tensor in self.tensors.items()}

    def model(self, **kwargs: Any) -> Rwkv7ForCausalLM:
        settings = self.config.to_dict().keys() - {"dtype", "quantization_config"}
        self.config.update({name: kwargs.pop(name) for name in settings & kwargs.keys()})
        kwargs.setdefault("generation_config", self.generation_config)
        if self.is_quantized:
            model = Rwkv7ForCausalLM.from_pretrained(self.path, config=self.config, use_safetensors=True, **kwargs)
            for name, state in self.official_tensors().items():
                model.get_parameter(name).data.copy_(state)
        else:
            tensors = self.official_tensors()
            model = Rwkv7ForCausalLM.from_pretrained(None, config=self.config, state_dict=tensors, **kwargs)
        model.name_or_path = model.config.name_or_path = str(self.source)
        mapped = {tensor.data_ptr() for tensor in self.tensors.values()}
        for parameter in model.parameters():
            # A view of the file would break if the file were saved over.
            if type(parameter) is nn.Parameter and parameter.data_ptr() in mapped:
                parameter.data = parameter.data.clone()
        return model


def load(
    source: str | Path, *, state: str | Path | None = None, tokenizer: str | Path | None = None, **kwargs: Any
) -> tuple[Rwkv7ForCausalLM, PreTrainedTokenizerFast | None]:
    """The model and the tokenizer of an RWKV-7 checkpoint in any layout. Nothing is converted on disk.

    Args:
        source: A file, a folder, a Hub repository (`owner/repo`) or a file or folder in one (`owner/repo/name.pth`).
        state: An RWKV-PEFT tuned state for the model to start from, named like a source.
        tokenizer: A tokenizer.json, or a folder or Hub repository with one, for a vocabulary that is neither the
            World's nor the Pile's. Without it, such a checkpoint's tokenizer is None.
        kwargs: As for `from_pretrained`: `dtype`, `device_map`, `quantization_config`, `revision`, and config
            settings such as `backend`.
    """
    if subfolder := kwargs.pop("subfolder", None):
        source = f"{source}/{subfolder}"
    checkpoint = Checkpoint.read(source, state, **{name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs})
    checkpoint.attach_tokenizer(tokenizer)
    return checkpoint.model(**kwargs), checkpoint.tokenizer
