"""Models of real sizes for the simulated card, where weights take no host memory and no time."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    Qwen3_5TextConfig,
    Qwen3Config,
    Qwen3VLConfig,
)

from simulated_card.four_bits import FourBitLinear

_QWEN3_SHARED = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936}
QWEN3_SIZES = {
    "0.6B": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "8B": {
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "tie_word_embeddings": False,
    },
}
# Hybrids, in which three layers in four are Gated DeltaNets. The configuration's defaults are 9B's.
QWEN3_5_SIZES = {
    "3.5-0.8B": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "3.5-9B": {},
}


def qwen3_config(size: str, **overrides: Any) -> PreTrainedConfig:
    if size in QWEN3_5_SIZES:
        return Qwen3_5TextConfig(**QWEN3_5_SIZES[size] | overrides)
    settings = {"max_position_embeddings": 40_960, **_QWEN3_SHARED, **QWEN3_SIZES[size]}
    return Qwen3Config(**settings | overrides)


def qwen3(
    size: str,
    *,
    lora: bool = False,
    four_bits: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    **overrides: Any,
) -> nn.Module:
    """On the card and in train mode. With `four_bits`, the layers that LoRA adapts allocate as
    QLoRA's do. The overrides are the configuration's."""
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(qwen3_config(size, **overrides), dtype=dtype)
        if lora:
            model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
        if four_bits:
            for module in list(model.modules()):
                if isinstance(module, LoraLayer):
                    module.base_layer = FourBitLinear(module.base_layer)
    return model.train()


def qwen3_vl(*, trains_tower: bool = False, tower_layers: int = 27, **overrides: Any) -> nn.Module:
    """Qwen3-VL-8B in bfloat16, with LoRA on its language model, and with `trains_tower` on its
    tower too. It runs only under `simulated_card.integers.integer_values()`. The overrides are
    those of the text's configuration."""
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    text = {**_QWEN3_SHARED, **QWEN3_SIZES["8B"], "rope_parameters": rope} | overrides
    tapped = [tower_layers * layer // 27 for layer in (8, 16, 24)]
    vision = {"depth": tower_layers, "out_hidden_size": 4096, "deepstack_visual_indexes": tapped}
    config = Qwen3VLConfig(text_config=text, vision_config=vision)
    adapted = r".*\.\w+_proj" + (r"|.*\.(qkv|attn\.proj|linear_fc\d)" if trains_tower else "")
    with torch.device("cuda"):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        return get_peft_model(model, LoraConfig(r=16, target_modules=adapted)).train()
