"""From `--quantize` to transformers' `quantization_config`."""

from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig, TorchAoConfig

from ..checkpoints.reading import Checkpoint


def check_quantization(name: str | None, checkpoint: Checkpoint) -> None:
    if name and checkpoint.is_quantized:
        raise ValueError(f"{checkpoint.source} is quantised already: leave out --quantize")
    package = "bitsandbytes" if name == "nf4" else "torchao"
    if name and find_spec(package) is None:
        raise ValueError(f"--quantize {name} needs another package: pip install {package}")


def torchao_settings(name: str) -> Any:
    from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig

    kind = {"int8": Int8WeightOnlyConfig, "fp8": Float8WeightOnlyConfig}[name]
    return kind(set_inductor_config=False)  # Otherwise it turns on TF32 for the whole process.


def quantization_options(name: str | None, checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Any]:
    check_quantization(name, checkpoint)
    if name is None:
        return {}
    if name == "nf4":
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    else:
        config = TorchAoConfig(torchao_settings(name))
    return {"quantization_config": config}
