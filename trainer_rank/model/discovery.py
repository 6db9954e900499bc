"""Finds the parts and the limits of a Hugging Face model, and refuses one that lacks them."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model import hf_internals
from trainer_rank.sharding.wrappers import unsupported
from trainer_rank.utils.modules import having, instances
from trainer_rank.utils.torch_internals import buffer_table

_FORWARD_KEYWORDS = ("input_ids", "attention_mask", "position_ids", "use_cache", "return_dict")
# Some tables of position embeddings, such as OPT's, keep their first rows for padding.
_RESERVED_POSITION_ROWS = 2
# What transformers' classification models call their last layer. PEFT goes by the same names.
_CLASSIFICATION_HEADS = ("score", "classifier")


def without_peft(model: nn.Module) -> Any:
    """The transformers model inside PEFT's wrapper, or `model` if it has none."""
    return getattr(model, "get_base_model", lambda: model)()


def name_of(model: nn.Module) -> str:
    """The name of the model's class, looking through PEFT's wrapper."""
    return type(without_peft(model)).__name__


def check_modules(model: nn.Module, modules: Sequence[nn.Module]) -> None:
    """Refuses a model that cannot be called, or patched, as transformers' own can."""
    if not any(map(is_pretrained, modules)):
        raise TypeError(f"model must be a Hugging Face causal LM; found {name_of(model)}")
    for name in ("config", "get_input_embeddings", "get_output_embeddings"):
        if not hasattr(model, name):
            raise not_a_causal_lm(model, f"has no {name}")
    if not is_pretrained(model):
        try:
            inspect.signature(model.forward).bind_partial(**dict.fromkeys(_FORWARD_KEYWORDS))
        except TypeError as error:
            raise not_a_causal_lm(model, f"has another forward ({error})") from None
    inner = next(filter(is_pretrained, modules))
    for name, parameter in inspect.signature(type(inner).forward).parameters.items():
        if name.startswith("pixel_values") and parameter.default is parameter.empty:
            raise TrainerRankRuntimeSupportError(
                f"{name_of(model)} cannot run without {name}, and a model is checked and measured "
                "on text alone."
            )
    # By name, since TorchScript is being taken out of torch.
    kinds = set(map(type, modules))
    if any(base.__name__ == "ScriptModule" for kind in kinds for base in kind.__mro__):
        raise TrainerRankRuntimeSupportError(
            f"{name_of(model)} has a TorchScript module, whose parameters and train mode cannot be "
            "reached. Use the module as it was before torch.jit.script() or torch.jit.trace()."
        )


def not_a_causal_lm(model: nn.Module, fault: str) -> TrainerRankRuntimeSupportError:
    """The refusal of a wrapper or a subclass of the user's own, such as one with a value head."""
    instead = "transformers' own class for it"
    for path, module in model.named_modules():
        if path and _declared_head(module) is not None:
            instead = f"its {path}"
            break
    return TrainerRankRuntimeSupportError(
        f"{type(model).__name__} does not behave as a Hugging Face causal LM: it {fault}. Pass "
        f"{instead} instead. Whatever else it computes is then left out, so for a value head, ask "
        "for hidden_states=True and apply that head in your loss."
    )


def not_a_causal_classifier(model: nn.Module, fault: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"{name_of(model)} {fault}. A classification model must score every position with one "
        "linear layer on a causal backbone, as Llama's and Qwen's do. A bidirectional encoder, "
        "such as BERT, is not supported."
    )


def find_head(model: Any, modules: Sequence[nn.Module]) -> tuple[nn.Module, bool]:
    """The module that turns hidden states into logits, and whether those are a classification
    model's scores, and not one for each token of the vocabulary."""
    if model.config.is_encoder_decoder:
        raise TrainerRankRuntimeSupportError(
            f"{name_of(model)} is an encoder-decoder. Only a decoder with a vocabulary head is "
            "supported."
        )
    # Some multimodal models declare no head of their own, and call a whole causal LM inside them.
    for head in map(_declared_head, modules):
        if head is not None:
            return head, False
    outermost = next(filter(is_pretrained, modules))
    for name, head in outermost.named_children():
        if name in _CLASSIFICATION_HEADS:
            if not hasattr(head, "out_features"):
                raise not_a_causal_classifier(model, f"has a {type(head).__name__} for its head")
            return head, True
    message = f"{name_of(model)} is not a decoder with a vocabulary head."
    loaded = sys.modules["transformers"].MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    if loaded is not None and not any(isinstance(module, loaded) for module in modules):
        message += " Load it with AutoModelForCausalLM."
    raise TrainerRankRuntimeSupportError(message)


def find_embeddings(model: Any) -> nn.Module:
    try:
        embeddings: nn.Module = model.get_input_embeddings()
    except NotImplementedError:  # a model that is several models, such as Qwen2.5-Omni
        raise not_a_causal_lm(model, "has no input embeddings") from None
    return embeddings


def find_device(
    model: nn.Module, parameters: Mapping[str, nn.Parameter], *, under_fsdp2: bool
) -> torch.device:
    """The one device of all the parameters."""
    for name, parameter in parameters.items():
        if not under_fsdp2 and hasattr(parameter, "device_mesh"):
            raise unsupported("tensor parallelism (DTensor weights)")
        if nn.parameter.is_lazy(parameter):
            raise TrainerRankRuntimeSupportError(
                f"{name} is a lazy parameter that has no shape yet. Call the model once first."
            )
    devices = {parameter.device for parameter in parameters.values()}
    if len(devices) == 1 and next(iter(devices)).type in ("cpu", "cuda"):
        return devices.pop()
    types = {device.type for device in devices}
    if "meta" in types and any(map(hf_internals.is_offloaded, model.modules())):
        raise TrainerRankRuntimeSupportError(
            "The model's device_map offloads weights to the CPU or to disk, which works only for "
            "inference. Load it without a device_map, or with one that names a single device. If "
            "it does not fit there, quantise it or shard it with fully_shard (FSDP2)."
        )
    cure = "Move it with model.to(device), or shard it with fully_shard (FSDP2)."
    if "meta" in types:
        cure = "Parameters on the meta device have no values: load the weights first."
    raise TrainerRankRuntimeSupportError(
        f"The model must be on one CPU or CUDA device; found {sorted(map(str, devices))}. {cure}"
    )


def find_vocabulary(head: nn.Module, config: Any) -> int:
    """How many logits the head declares. The self-check confirms it by calling the head."""
    weight = getattr(head, "weight", None)
    # A packed 4-bit weight is one long column, so its shape says nothing of the vocabulary.
    if isinstance(weight, torch.Tensor) and weight.is_floating_point() and weight.shape[-1] > 1:
        return len(weight)
    return int(getattr(head, "out_features", config.vocab_size))


def find_max_positions(
    modules: Sequence[nn.Module], embeddings: nn.Module, config: Any
) -> int | None:
    """The longest sequence that the model can take, or None if nothing limits it.

    A model with RoPE runs past its configured length. So that length counts as a limit only where
    a table, learned or fixed, has one row for each position.
    """
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if not limit:
        return None
    token_tables = set(embeddings.modules())
    tables = [m for m in instances(modules, nn.Embedding) if m not in token_tables]
    learned = any(0 <= table.num_embeddings - limit <= _RESERVED_POSITION_ROWS for table in tables)
    buffers = (b for table in filter(None, map(buffer_table, modules)) for b in table.values())
    fixed = any(b is not None and b.ndim == 2 and len(b) == limit for b in buffers)
    return limit if learned or fixed else None


def configured_size(config: Any, name: str) -> int | None:
    """None if `config` lacks this size, or has one for each layer."""
    try:
        size = getattr(config, name, None)
    except RuntimeError:  # transformers refuses to give one value for layers that differ
        return None
    return size if isinstance(size, int) and size > 0 else None


def find_position_tables(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The tables of position embeddings that can be told which positions to look up."""
    tables = instances(modules, nn.Embedding)
    return [m for m in tables if "position_ids" in inspect.signature(m.forward).parameters]


def is_pretrained(module: nn.Module) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(module, transformers.PreTrainedModel)


def _declared_head(module: nn.Module) -> nn.Module | None:
    """The output embeddings, if this is a causal LM or a wrapper that passes for one."""
    head = getattr(module, "get_output_embeddings", lambda: None)()
    return head if isinstance(head, nn.Module) else None


def find_length_dependence(modules: Sequence[nn.Module]) -> tuple[int | None, list[nn.Module]]:
    """The length up to which every forward uses the same rotary frequencies, and the modules that
    also remember the longest sequence that they have seen.

    Past the model's original context, LongRoPE switches to other factors and dynamic RoPE rescales.
    A request's result then depends on its neighbours' lengths, so plans keep such requests apart.
    """
    limits, dynamic_ropes = [], []
    for module in having(modules, "rope_type"):
        attributes = vars(module)
        # A model with several types of layer has a dict of RoPE types, one for each.
        declared = attributes["rope_type"]
        rope_types = declared if isinstance(declared, dict) else {None: declared}
        for layer_type, rope_type in rope_types.items():
            if rope_type == "longrope":
                parameters = attributes["config"].rope_parameters
                if layer_type is not None:
                    parameters = parameters[layer_type]
                limits.append(parameters["original_max_position_embeddings"])
            elif "dynamic" in str(rope_type):
                limits.append(attributes["original_max_seq_len"])
                dynamic_ropes.append(module)
    return min(limits, default=None), dynamic_ropes
