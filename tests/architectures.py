"""Tiny random-weight causal LMs that make packing and head mistakes visible.

Windows and chunks are 8 tokens and the longrope switch is at 32, so use sequences of 20+ tokens.
Scales and softcaps are deliberately not neutral.
"""

import copy

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

VOCAB = 257

_IDS = dict(vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_MHA = dict(
    _IDS, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=512
)
_GQA = dict(_MHA, intermediate_size=64, num_key_value_heads=2)
_HD = dict(_GQA, head_dim=8)
_LOCAL = dict(sliding_window=8, layer_types=["sliding_attention", "full_attention"])
_MOE = dict(num_experts_per_tok=2, moe_intermediate_size=16)
_GDN = dict(
    _GQA,
    head_dim=16,
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)

ARCHITECTURES = {
    "llama": ("llama", _GQA),
    "qwen2": ("qwen2", dict(_GQA, tie_word_embeddings=True)),
    "qwen3": ("qwen3", _HD),
    "qwen3_moe": ("qwen3_moe", dict(_HD, **_MOE, num_experts=4)),
    "qwen3_next": (
        "qwen3_next",
        dict(_GDN, **_MOE, num_experts=4, shared_expert_intermediate_size=16),
    ),
    "qwen3_5_text": (
        "qwen3_5_text",
        dict(
            _GDN,
            rope_parameters=dict(
                rope_type="default",
                rope_theta=1e4,
                partial_rotary_factor=0.5,
                mrope_section=[2, 1, 1],
            ),
        ),
    ),
    "mistral": ("mistral", dict(_HD, sliding_window=8)),
    "mixtral": ("mixtral", dict(_HD, num_local_experts=4, num_experts_per_tok=2)),
    "gemma2": (
        "gemma2",
        dict(
            _HD,
            **_LOCAL,
            query_pre_attn_scalar=4,
            attn_logit_softcapping=2.0,
            final_logit_softcapping=3.0,
        ),
    ),
    "gemma3_text": (
        "gemma3_text",
        dict(_HD, **_LOCAL, query_pre_attn_scalar=4, final_logit_softcapping=3.0),
    ),
    "gpt2": (
        "gpt2",
        dict(
            _IDS,
            n_embd=32,
            n_layer=2,
            n_head=4,
            n_positions=512,
            scale_attn_by_inverse_layer_idx=True,
        ),
    ),
    "gpt_neox": ("gpt_neox", dict(_MHA, intermediate_size=64)),
    "phi3": ("phi3", _GQA),
    "phi": ("phi", _GQA),
    "granite": (
        "granite",
        dict(
            _GQA,
            logits_scaling=2.0,
            embedding_multiplier=3.0,
            residual_multiplier=0.7,
            attention_multiplier=0.5,
        ),
    ),
    "cohere": ("cohere", dict(_GQA, logit_scale=0.5)),
    "olmo2": ("olmo2", _GQA),
    "smollm3": ("smollm3", dict(_GQA, no_rope_layers=[1, 0])),
    "gpt_oss": (
        "gpt_oss",
        dict(
            _HD,
            **_LOCAL,
            num_local_experts=4,
            num_experts_per_tok=2,
            rope_parameters=dict(
                rope_type="yarn", rope_theta=1.5e5, factor=4.0, original_max_position_embeddings=128
            ),
        ),
    ),
    "deepseek_v3": (
        "deepseek_v3",
        dict(
            _GQA,
            **_MOE,
            num_key_value_heads=4,
            n_routed_experts=4,
            n_group=2,
            topk_group=1,
            first_k_dense_replace=1,
            kv_lora_rank=16,
            q_lora_rank=16,
            qk_rope_head_dim=4,
            qk_nope_head_dim=8,
            v_head_dim=6,
        ),
    ),
    "falcon_h1": (
        "falcon_h1",
        dict(
            _HD,
            mamba_d_ssm=32,
            mamba_n_heads=4,
            mamba_d_head=8,
            mamba_d_state=8,
            mamba_chunk_size=8,
            lm_head_multiplier=0.5,
        ),
    ),
    "lfm2": (
        "lfm2",
        dict(_GQA, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
    ),
    "mamba2": (
        "mamba2",
        dict(
            _IDS,
            hidden_size=32,
            num_hidden_layers=2,
            num_heads=8,
            head_dim=8,
            n_groups=2,
            state_size=8,
            chunk_size=8,
        ),
    ),
    "opt": ("opt", dict(_MHA, ffn_dim=64, word_embed_proj_dim=16)),  # head width != hidden_size
    "bloom": ("bloom", dict(_IDS, hidden_size=32, n_layer=2, n_head=4)),
    "llama4_text": (
        "llama4_text",
        dict(
            _HD,
            intermediate_size_mlp=64,
            num_local_experts=4,
            no_rope_layers=[1, 0],
            attention_chunk_size=8,
            floor_scale=8,
            attn_scale=0.5,
        ),
    ),
    # Variants that isolate one trap each.
    "llama4_no_temp": (
        "llama4_text",
        dict(
            _HD,
            intermediate_size_mlp=64,
            num_local_experts=4,
            no_rope_layers=[1, 0],
            attention_chunk_size=8,
            attn_temperature_tuning=False,
        ),
    ),
    "phi3_longrope": (
        "phi3",
        dict(
            _GQA,
            original_max_position_embeddings=32,
            rope_parameters=dict(
                rope_type="longrope",
                rope_theta=1e4,
                short_factor=[1.0] * 4,
                long_factor=[4.0] * 4,
                original_max_position_embeddings=32,
            ),
        ),
    ),
    "llama_dynamic_rope": (
        "llama",
        dict(
            _GQA,
            max_position_embeddings=32,
            rope_parameters=dict(rope_type="dynamic", rope_theta=1e4, factor=4.0),
        ),
    ),
}


def own_config(model_type, **options):
    """transformers' own. Importing fla registers other classes for some types, such as Mamba."""
    return getattr(transformers, CONFIG_MAPPING_NAMES[model_type])(**options)


def build(name, seed=0, attention="eager", auto=AutoModelForCausalLM, **overrides):
    """An fp32, eval-mode, eager-attention model. Leaves the global RNG untouched.

    Eager is the reference on purpose: gemma2, gpt_oss and mamba2 refuse sdpa.
    """
    model_type, kwargs = ARCHITECTURES[name]
    config = own_config(model_type, **copy.deepcopy(kwargs | overrides))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = auto.from_config(config, dtype=torch.float32, attn_implementation=attention)
    return randomize(model, seed).eval()


def randomize(model, seed=0, width=32):
    """Gives `model` weights under which every layer matters. `width` is its hidden size."""
    gen = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for key, p in sorted(model.named_parameters()):
            noise = torch.randn(p.shape, generator=gen)
            if key.endswith(
                "A_log"
            ):  # slow decay, so leaked recurrent state outlives the conv kernel
                p.copy_(0.3 * noise - 2.0)
            elif key.endswith(("sinks", "dt_bias")):
                p.copy_(noise)
            elif "conv" in key and p.ndim == 3:
                p.copy_(0.5 * noise)
            elif p.ndim >= 2:
                p.copy_(noise * width**-0.5)
            else:  # norms stay near their own neutral value (0 or 1); biases become nonzero
                p.add_((0.3 if key == "lm_head.bias" else 0.1) * noise)
    return model
