"""What the fused step may assume about a model that hooks, adapters and optimizers are free to change at any time."""

from collections.abc import Iterator
from itertools import chain, repeat
from operator import attrgetter, contains, is_
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedModel

from .matrix_rwkv7 import Matrix, quantized

ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling", "training")
TABLES = attrgetter("_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks")
CODES_AND_SCALE = attrgetter("qdata", "scale")
END = object()
LORA_MODULES = ("peft.tuners.lora.layer", "peft.tuners.lora.torchao")
GLOBAL_HOOKS = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
# Trainers leave these on a model. With no gradients and no labels, they change nothing but precision.
TRAINING_HOOK = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"
TRAINING_WRAPPERS = ("accelerate.utils.operations", "torch.amp.autocast_mode", "trl.trainer.utils")


class Snapshot:
    """A module tree as it was. `holds` runs before every replay, so its loops are all inside builtins."""

    def __init__(self, root: nn.Module) -> None:
        everything = list(root.modules())
        self.modules = everything[1:]  # Not the root, which holds this in turn.
        self.attributes = list(map(vars, self.modules))
        self.adapters = [vars(module) for module in everything if "base_layer" in module._modules]
        tables = [*GLOBAL_HOOKS, *chain.from_iterable(map(TABLES, everything))]
        self.empty = [table for table in tables if not table]
        self.views = [table.values() for table in tables if table]  # These show later changes too.
        self.parameters = [parameter for parameter in root.parameters() if type(parameter) is nn.Parameter]
        self.quantized = [parameter for parameter in root.parameters() if quantized(parameter)]
        # While these are held, nothing else can turn up with their identity or at their address.
        self.members, self.memory = [*chain.from_iterable(self.views), END], [x.data for x in self._tensors()]
        self.marks = self._marks(root)

    def _tensors(self) -> Iterator[Tensor]:
        return chain(self.parameters, chain.from_iterable(map(CODES_AND_SCALE, self.quantized)))

    def _marks(self, root: nn.Module) -> tuple:
        return (
            (type(root), "forward" in vars(root)),
            list(map(type, self.modules)),
            sum(map(contains, self.attributes, repeat("forward"))),
            list(map(Tensor.data_ptr, self._tensors())),
            repr([adapter.get(name) for adapter in self.adapters for name in ADAPTER_SWITCHES]),
        )

    def holds(self, root: nn.Module) -> bool:
        """Whether a graph captured back then still does what the modules would."""
        same_members = all(map(is_, chain(*self.views, [END]), self.members))
        return same_members and not any(self.empty) and self._marks(root) == self.marks


def is_untouched(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward`, on the parameters it holds, and nothing else."""
    if any(GLOBAL_HOOKS) or module._forward_pre_hooks:
        return False
    if any(getattr(hook, "__qualname__", None) != TRAINING_HOOK for hook in module._forward_hooks.values()):
        return False
    # With a device map, accelerate wraps `forward` to move the inputs. Offloaded parameters show as meta tensors.
    wrapped_by = type(getattr(module, "_hf_hook", None)).__name__
    return "forward" not in module.__dict__ or wrapped_by == "AlignDevicesHook" or _only_trainers_wrap(module)


def _only_trainers_wrap(module: nn.Module) -> bool:
    forward: Any = getattr(module.forward, "__func__", module.forward)
    while forward is not type(module).forward:
        # A wrapper takes on the `__module__` of what it wraps, but keeps its own globals.
        home = forward.__globals__["__name__"] if hasattr(forward, "__globals__") else type(forward).__module__
        if home not in TRAINING_WRAPPERS or not hasattr(forward, "__wrapped__"):
            return False
        forward = forward.__wrapped__
    return isinstance(module, PreTrainedModel)


def is_ours(module: nn.Module) -> bool:
    """Whether the module does just what this project wrote, so that a kernel can stand in for it."""
    ours = type(module).forward.__module__.endswith("modeling_rwkv7")
    return (ours or type(module) in (nn.ModuleList, nn.Embedding)) and is_untouched(module)


def matrix_of(module: nn.Module) -> Matrix | None:
    """The weight of a projection that a kernel can stand in for, or None."""
    if type(module) is not nn.Linear or module.bias is not None or not is_untouched(module):
        return None
    weight = module.weight
    return Matrix(weight) if type(weight) is nn.Parameter and not weight.is_meta else quantized(weight)


def matrices_of(*modules: nn.Module) -> list[Matrix]:
    """The `matrix_of` each, or none if any lacks one."""
    matrices = list(filter(None, map(matrix_of, modules)))
    return matrices if len(matrices) == len(modules) else []


def is_plain_linear(module: nn.Module) -> bool:
    """Whether calling the module is one product with an ordinary parameter."""
    return (matrix := matrix_of(module)) is not None and matrix.scale is None


def is_capturable(module: nn.Module) -> bool:
    """Whether a projection can be called inside a graph: a linear layer, or PEFT's LoRA around one, without dropout."""
    if type(module).__module__ in LORA_MODULES:
        inner = list(module.modules())
        dropping = any(isinstance(part, nn.Dropout) and part.training for part in inner)
        simple = not dropping and not getattr(module, "lora_variant", None)
        return simple and all(map(is_untouched, inner)) and is_capturable(module.get_submodule("base_layer"))
    return type(module) is nn.Linear and not module.weight.is_meta and is_untouched(module)


def embedding_table(embedding: nn.Module) -> Tensor:
    """The table itself, also where a device map keeps it on the CPU."""
    weight = embedding.get_parameter("weight")
    return embedding.__dict__["_hf_hook"].weights_map["weight"] if weight.is_meta else weight
