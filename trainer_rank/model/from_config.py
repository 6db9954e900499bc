"""A model with dummy weights, built from a configuration alone, for measuring its memory.

Memory does not depend on the values of the weights. So every matrix here is a view of one block of
random numbers: no weight is downloaded, and a model of any size takes the memory of its largest
matrix.
"""

import copy
import importlib.util
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.four_bits import FourBits

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_WEIGHT_STD = 0.02  # what most models are initialised with


def read_config(name: str) -> "PreTrainedConfig":
    """Reads it from a name on the hub, a folder or a file. A repository's code is never run."""
    name = os.path.expanduser(name)
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        message = f"{name} has no config.json."
        if os.path.isfile(os.path.join(name, "adapter_config.json")):
            message += " It is an adapter: name its base model, and pass --lora."
        raise ValueError(message)
    if not os.path.exists(name) and (name.startswith((".", "/")) or name.count("/") > 1):
        raise ValueError(f"{name} does not exist.")
    with _quiet_transformers() as transformers:
        try:
            entries, _ = transformers.PreTrainedConfig.get_config_dict(name)
            known = entries.get("model_type") in transformers.CONFIG_MAPPING
            if known or "auto_map" not in entries:
                return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # the hub's client and each config have errors of their own
            cause = _first_paragraph(error)
            raise ValueError(f"Cannot read the configuration of {name}: {cause}") from None
    raise ValueError(
        f"{name} needs its repository's own code, which this command never runs. Load the model "
        "yourself, and pass it to TrainerRank with a memory_budget."
    )


def tiny_config() -> "PreTrainedConfig":
    """A two-layer Llama that runs in milliseconds."""
    with _quiet_transformers() as transformers:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 257}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        return transformers.LlamaConfig(num_hidden_layers=2, **sizes, **heads)


def with_dummy_weights(
    config: "PreTrainedConfig",
    device: torch.device,
    dtype: torch.dtype | None = None,
    *,
    lora_rank: int | None = None,
    four_bits: FourBits | None = None,
    checkpointing: bool = False,
) -> nn.Module:
    """The model in train mode. Its default `dtype` is the one that `from_pretrained` would use.

    On the meta device it takes no memory and little time, and serves only for counting.
    """
    config = copy.deepcopy(config)  # transformers writes the dtype into it
    if lora_rank is not None:
        _require("peft")
    with _quiet_transformers() as transformers, device if device.type == "meta" else nullcontext():
        auto_class = _auto_class(transformers, config)
        try:
            # torch's annotation leaves out that the hook may return a replacement.
            with register_module_parameter_registration_hook(_without_storage):  # type: ignore[arg-type]
                model = auto_class.from_config(
                    config, dtype=dtype or config.dtype or torch.float32, trust_remote_code=False
                )
        except Exception as error:
            raise ValueError(
                f"Cannot make a model of this configuration: {_first_paragraph(error)}"
            ) from None
        if four_bits is not None:
            four_bits.replace_layers(model)
        if device.type != "meta":
            _fill_from_one_block(model, device)
        model.to(device)
        if checkpointing:
            newer = getattr(model, "activation_checkpointing_enable", None)
            (newer or model.gradient_checkpointing_enable)()
        if lora_rank is not None:
            from peft import LoraConfig, get_peft_model

            excluded = _cannot_take_lora(model) or None
            lora = LoraConfig(r=lora_rank, target_modules="all-linear", exclude_modules=excluded)
            model = get_peft_model(model, lora)
    trained: nn.Module = model.train()
    return trained


def has_vision_encoder(model: nn.Module) -> bool:
    return getattr(model.config, "vision_config", None) is not None


def trained_on_text(model: Any) -> list[nn.Parameter]:
    """The parameters to which text gives a gradient, which those of a vision encoder are not."""
    if has_vision_encoder(model):
        parts = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
        model = nn.ModuleList(parts)
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def layers_without_lora(model: nn.Module) -> list[str]:
    """The names of the linear layers that `with_dummy_weights` left out of the LoRA."""
    configs = getattr(model, "peft_config", {}).values()
    return sorted(name for config in configs for name in config.exclude_modules or ())


def _auto_class(transformers: ModuleType, config: "PreTrainedConfig") -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    # On text alone, a vision-language model is a causal LM.
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if reads_images and not config.is_encoder_decoder:
        return transformers.AutoModelForImageTextToText
    raise ValueError(
        f"A model of type {config.model_type!r} is not a causal LM, nor a vision-language model "
        "that is built on one."
    )


def _cannot_take_lora(model: nn.Module) -> list[str]:
    """The names of the linear layers on which a LoRA would fail, found by trying one of each.

    PEFT refuses a layer whose weight the model may read without calling it, as Mamba's kernels do.
    Its wrapper breaks on a layer that returns more than one tensor, as Llama 4's router does.
    """
    from peft import LoraConfig, inject_adapter_in_model

    def takes_lora(name: str, layer: nn.Linear) -> bool:
        holder = nn.Module()
        holder.config = model.config
        holder.add_module(name, nn.Linear(1, 1))
        try:
            inject_adapter_in_model(LoraConfig(r=1, target_modules=[name]), holder)
        except ValueError:
            return False
        if type(layer).forward is nn.Linear.forward:
            return True
        with torch.no_grad():
            return isinstance(layer(layer.weight.new_zeros(1, layer.in_features)), torch.Tensor)

    layers = {
        path.rpartition(".")[2]: layer
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    }
    return [name for name, layer in layers.items() if not takes_lora(name, layer)]


def _without_storage(_: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    """Moves each matrix to the meta device as it is registered.

    Norms, biases and buffers are small, so they keep the values that the model gives them.
    """
    if parameter.ndim < 2 or parameter.is_meta or not parameter.is_floating_point():
        return None
    return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)


def _fill_from_one_block(model: nn.Module, device: torch.device) -> None:
    """Replaces every meta parameter by a view of one random block of its dtype."""
    empty = [parameter for parameter in model.parameters() if parameter.is_meta]
    blocks = {}
    for dtype in {parameter.dtype for parameter in empty}:
        count = max(parameter.numel() for parameter in empty if parameter.dtype == dtype)
        block = torch.empty(count, dtype=dtype, device=device)
        generator = torch.Generator(device).manual_seed(0)
        blocks[dtype] = block.normal_(0, _WEIGHT_STD, generator=generator)
    # `.data` gives each view its own version counter. Otherwise an in-place operation on one, as
    # PEFT does on experts, would invalidate every weight that autograd has saved.
    views = {
        id(p): nn.Parameter(blocks[p.dtype][: p.numel()].view(p.shape).data, p.requires_grad)
        for p in empty
    }
    for module in model.modules():  # by identity, so that ties are kept
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, views.get(id(parameter), parameter))


@contextmanager
def _quiet_transformers() -> Iterator[ModuleType]:
    """Imports transformers and silences it, since its advice is meant for a model that trains."""
    _require("transformers")
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)


def _require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise TrainerRankRuntimeSupportError(f"This needs {package}: pip install {package}")


def _first_paragraph(error: Exception) -> str:
    """The cause. What follows it is advice on Python arguments, which a command does not have."""
    return str(error).strip().partition("\n\n")[0] or type(error).__name__
