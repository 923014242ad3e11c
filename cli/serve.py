"""`rwkv7 serve`: `transformers serve`, pointed at any checkpoint with no copy of its weights.

That server reads a folder's config and tokenizer, then asks the class that the config names, which it looks up on the
`transformers` module, for the model. It gets a folder with no weights, and `ServedModel` for that class.
"""

import json
import os
import socket
import sys
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig, GenerationConfig
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.utils.import_utils import is_serve_available

from ..configuration_rwkv7 import Rwkv7Config
from ..modeling_rwkv7 import Rwkv7ForCausalLM
from .models import choose_device, open_checkpoint, open_model, prepare_sampling
from .quantization import check_quantization

NAME = "rwkv7"  # Clients name the model by the path that the server was given.


class ServedModel:
    @staticmethod
    def from_pretrained(folder: str, **ignored: Any) -> Rwkv7ForCausalLM:
        args = Namespace(**json.loads(Path(folder, "arguments.json").read_text()))
        model, _ = open_model(args)
        model.generation_config = GenerationConfig.from_pretrained(folder)
        prepare_sampling(args)
        return model


AutoConfig.register(Rwkv7Config.model_type, Rwkv7Config, exist_ok=True)
model_manager.transformers.ServedModel = ServedModel  # Importing transformers makes several copies of that module.
# Older servers list the Hub cache's models instead of the one that they serve.
model_manager.ModelManager.get_gen_models = lambda self: [{"id": NAME, "object": "model", "created": 0, "owned_by": ""}]


def run(args: Namespace) -> None:
    if not is_serve_available():
        raise ValueError("the server's packages are missing: pip install 'transformers[serving]'")
    # The server would find a busy port, or a missing device or package, only after a long start, and in many lines.
    socket.create_server((args.host, args.port), family=socket.AF_INET6 if ":" in args.host else socket.AF_INET).close()
    choose_device(args.device)
    checkpoint = open_checkpoint(args)
    check_quantization(args.quantize, checkpoint)
    checkpoint.config.architectures = [ServedModel.__name__]
    checkpoint.generation_config.update(allow_custom_entries=True, **prepare_sampling(args))
    paths = {name: Path(path).expanduser() for name in ("model", "state", "tokenizer") if (path := vars(args)[name])}
    arguments = vars(args) | {name: str(path.absolute()) for name, path in paths.items() if path.exists()}

    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.mkdir(NAME)
        checkpoint.save_settings(Path(NAME))
        checkpoint.config.to_json_file(Path(NAME, "config.json"), use_diff=False)  # This names the model type.
        Path(NAME, "arguments.json").write_text(json.dumps(arguments))
        # The server may load the model in a new process, which imports the main module and so must find this one.
        sys.modules["__main__"] = sys.modules[__name__]
        Serve(NAME, host=args.host, port=args.port)
