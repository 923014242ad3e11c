"""What the fused step may assume about a model that hooks, adapters and optimizers are free to change at any time."""

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling", "training")


def signature(model: nn.Module) -> list:
    """Differs whenever a captured graph may no longer do what the modules would. Runs before every replay."""
    marks: list = [len(torch_module._global_forward_hooks), len(torch_module._global_forward_pre_hooks)]
    modules: list = [model]
    for module in modules:
        if module is None:
            continue
        own = module.__dict__
        marks += (type(module), len(own["_forward_hooks"]) + len(own["_forward_pre_hooks"]), "forward" in own)
        if children := own["_modules"]:
            modules += children.values()
            if "base_layer" in children:
                marks.append(repr([own.get(name) for name in ADAPTER_SWITCHES]))
        marks += [p.data_ptr() if type(p) is nn.Parameter else id(p) for p in own["_parameters"].values()]
    return marks


def is_untouched(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward`, on the parameters it holds, and nothing else."""
    hooks = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
    if any(hooks) or module._forward_hooks or module._forward_pre_hooks:
        return False
    # With a device map, accelerate wraps `forward` to move the inputs. Offloaded parameters show as meta tensors.
    wrapped_by = type(getattr(module, "_hf_hook", None)).__name__
    return "forward" not in module.__dict__ or wrapped_by == "AlignDevicesHook"


def is_ours(module: nn.Module) -> bool:
    """Whether the module does just what this project wrote, so that a kernel can stand in for it."""
    ours = type(module).forward.__module__.endswith("modeling_rwkv7")
    return (ours or type(module) in (nn.ModuleList, nn.Embedding)) and is_untouched(module)


def is_plain_linear(module: nn.Module) -> bool:
    plain = type(module) is nn.Linear and type(module.weight) is nn.Parameter and module.bias is None
    return plain and is_untouched(module)


def is_capturable(module: nn.Module) -> bool:
    """Whether a projection can be called inside a graph: a linear layer, or PEFT's LoRA around one, without dropout."""
    if type(module).__module__ == "peft.tuners.lora.layer":
        inner = list(module.modules())
        dropping = any(isinstance(part, nn.Dropout) and part.training for part in inner)
        simple = not dropping and not getattr(module, "lora_variant", None)
        return simple and all(map(is_untouched, inner)) and is_capturable(module.get_submodule("base_layer"))
    return type(module) is nn.Linear and not module.weight.is_meta and is_untouched(module)


def embedding_table(embedding: nn.Module) -> Tensor:
    """The table itself, also where a device map keeps it on the CPU."""
    weight = embedding.get_parameter("weight")
    return embedding.__dict__["_hf_hook"].weights_map["weight"] if weight.is_meta else weight
