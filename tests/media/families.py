"""Tiny multimodal models, and made-up outputs of their processors."""

import copy
from typing import NamedTuple

import torch
import transformers

from tests.reference import tokens
from trainer_rank import ForwardInput

PLACEHOLDER, VIDEO, WIDTH = 200, 201, 48
TEXT = dict(vocab_size=256, hidden_size=WIDTH, intermediate_size=64, num_hidden_layers=2)
TEXT |= dict(num_attention_heads=2, num_key_value_heads=1, head_dim=24, initializer_range=0.1)
TEXT |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
LLAMA = TEXT | dict(model_type="llama")
VIT = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
VIT |= dict(image_size=16, patch_size=4)
HEADLESS = VIT | dict(vision_use_head=False)
GRID = dict(depth=2, hidden_size=32, intermediate_size=32, num_heads=2, patch_size=4)
GRID |= dict(out_hidden_size=WIDTH)
WINDOW = dict(sliding_window=7, layer_types=["sliding_attention", "full_attention"])
DELTA = dict(layer_types=["linear_attention", "full_attention"], linear_key_head_dim=8)
DELTA |= dict(linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
EXPERTS |= dict(shared_expert_intermediate_size=16)


class Family(NamedTuple):
    model_type: str
    config: dict
    draw: object  # given a size, it makes one image's entries and counts its placeholders
    per_token: str | None = None


def three_axes(*sections, **more):
    rope = dict(rope_type="default", rope_theta=100.0, mrope_section=list(sections), **more)
    return dict(rope_parameters=rope)


def grid(size):
    height, width = 4 * size, 6
    entries = dict(pixel_values=torch.randn(height * width, 96))
    return entries | dict(image_grid_thw=torch.tensor([[1, height, width]])), height * width // 4


def square(rows):
    return lambda size: (dict(pixel_values=torch.randn(size, 3, 16, 16)), size * rows)


def tiles(size):
    mask = torch.ones(1, 2 * size, 16, 16, dtype=torch.bool)
    return dict(
        pixel_values=torch.randn(1, 2 * size, 3, 16, 16), pixel_attention_mask=mask
    ), 8 * size


def any_resolution(size):
    sizes = torch.tensor([[16, 16]] * size)
    return dict(pixel_values=torch.randn(size, 2, 3, 16, 16), image_sizes=sizes), 36 * size


def placed_patches(size):
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).repeat(size, 1, 1)
    return dict(pixel_values=torch.rand(size, 16, 48), image_position_ids=places), 4 * size


def shaped_patches(size):
    entries = dict(pixel_values=torch.randn(size, 16, 48), spatial_shapes=torch.full((size, 2), 4))
    return entries | dict(pixel_attention_mask=torch.ones(size, 16, dtype=torch.int32)), 4 * size


def cross_attended(_size):
    entries = dict(
        pixel_values=torch.randn(1, 1, 4, 3, 16, 16), aspect_ratio_ids=torch.tensor([[1]])
    )
    return entries | dict(aspect_ratio_mask=torch.ones(1, 1, 4, dtype=torch.long)), 1


def recording(size):
    mask = torch.ones(size, 24, dtype=torch.long)
    return dict(input_features=torch.randn(size, 8, 24), feature_attention_mask=mask), 6 * size


def qwen(model_type, text, vision):
    ids = dict(image_token_id=PLACEHOLDER, video_token_id=VIDEO)
    ids |= dict(vision_start_token_id=202, vision_end_token_id=203)
    config = dict(text_config=TEXT | text, vision_config=vision, **ids)
    return Family(model_type, config, grid, "mm_token_type_ids")


def gemma4(**text):
    text |= dict(num_hidden_layers=4, sliding_window=7, layer_types=WINDOW["layer_types"] * 2)
    text |= dict(global_head_dim=24, vocab_size_per_layer_input=256)
    vision = dict(num_key_value_heads=2, head_dim=16, pooling_kernel_size=2)
    config = dict(
        text_config=TEXT | text, vision_config=VIT | vision | {"position_embedding_size": 16}
    )
    config |= dict(image_token_id=PLACEHOLDER, video_token_id=VIDEO, audio_token_id=204)
    return Family("gemma4", config, placed_patches, "mm_token_type_ids")


def family(model_type, text, vision, draw, per_token=None, token="image_token_index", **more):
    config = dict(text_config=text, vision_config=vision, **{token: PLACEHOLDER}, **more)
    return Family(model_type, config, draw, per_token)


CLIP = VIT | dict(model_type="clip_vision_model")
ON_THREE_AXES, HYBRID = three_axes(4, 4, 4), DELTA | three_axes(1, 1, 1, partial_rotary_factor=0.25)
POSITIONED = GRID | dict(num_position_embeddings=16)
FAMILIES = {
    "qwen2_vl": qwen(
        "qwen2_vl",
        ON_THREE_AXES,
        dict(depth=2, embed_dim=32, hidden_size=WIDTH, num_heads=2, patch_size=4),
    ),
    "qwen2_5_vl": qwen(
        "qwen2_5_vl", ON_THREE_AXES, GRID | dict(window_size=16, fullatt_block_indexes=[1])
    ),
    "qwen3_vl": qwen(
        "qwen3_vl",
        ON_THREE_AXES | dict(num_hidden_layers=3),
        POSITIONED | dict(deepstack_visual_indexes=[0, 1]),
    ),
    "qwen3_5": qwen("qwen3_5", HYBRID, POSITIONED),
    "qwen3_5_moe": qwen("qwen3_5_moe", HYBRID | EXPERTS, POSITIONED),
    "gemma3": family(
        "gemma3", TEXT | WINDOW, HEADLESS, square(4), "token_type_ids", mm_tokens_per_image=4
    ),
    "gemma4": gemma4(hidden_size_per_layer_input=8, num_kv_shared_layers=2),
    "gemma4_two_way": gemma4(hidden_size_per_layer_input=0, use_bidirectional_attention="vision"),
    "llava": family("llava", LLAMA, CLIP, square(16)),
    "llava_next": family(
        "llava_next", LLAMA, CLIP, any_resolution, image_grid_pinpoints=[[16, 16]]
    ),
    "idefics3": family("idefics3", LLAMA, VIT, tiles, token="image_token_id", pad_token_id=0),
    "smolvlm": family("smolvlm", LLAMA, VIT, tiles, token="image_token_id", pad_token_id=0),
    "lfm2_vl": family(
        "lfm2_vl",
        TEXT | dict(model_type="lfm2", layer_types=["conv", "full_attention"]),
        HEADLESS | dict(model_type="siglip2_vision_model", num_patches=16),
        shaped_patches,
        token="image_token_id",
        projector_hidden_size=32,
    ),
    "qwen2_audio": Family(
        "qwen2_audio",
        dict(
            text_config=TEXT | dict(model_type="qwen2"),
            audio_config=dict(num_mel_bins=8, encoder_layers=1, encoder_attention_heads=2)
            | dict(encoder_ffn_dim=32, d_model=32, max_source_positions=12),
            audio_token_index=PLACEHOLDER,
        ),
        recording,
    ),
    "paligemma": family(
        "paligemma",
        TEXT | dict(model_type="gemma"),
        HEADLESS | dict(model_type="siglip_vision_model"),
        square(16),
        projection_dim=WIDTH,
        hidden_size=WIDTH,
        vocab_size=256,
    ),
    "mllama": family(
        "mllama",
        TEXT | dict(num_hidden_layers=3, cross_attention_layers=[1]),
        dict(hidden_size=32, num_hidden_layers=2, num_global_layers=1, attention_heads=2)
        | dict(intermediate_size=32, vision_output_dim=64, image_size=16, patch_size=4)
        | dict(intermediate_layers_indices=[0]),
        cross_attended,
    ),
}
SHARING = [name for name in FAMILIES if name not in ("paligemma", "mllama")]


def build(name, attention=None, vision=None, text=None, **overrides):
    """In train mode. `vision` and `text` change those configs."""
    settings = copy.deepcopy(FAMILIES[name].config) | overrides
    for part, changes in {"vision_config": vision, "text_config": text}.items():
        if changes:
            settings[part] |= changes
    config = transformers.AutoConfig.for_model(FAMILIES[name].model_type, **settings)
    kind = getattr(
        transformers, type(config).__name__.replace("Config", "ForConditionalGeneration")
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = kind._from_config(config, attn_implementation=attention)
        for parameter in model.parameters():  # those that start at zero would hide the images
            if not parameter.any():
                torch.nn.init.normal_(parameter, std=0.1)
    return model.train()


def text(length, seed):
    return tokens(length, seed, vocabulary=190)


def prompt(name, seed, size=1, question=4, question_seed=1):
    """What a processor gives: three tokens, the image of this seed, and a question. A larger
    `size` is a larger image or more of them, whichever the family has."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        media, rows = FAMILIES[name].draw(size)
    ids = torch.cat([text(3, 0), torch.full((rows,), PLACEHOLDER), text(question, question_seed)])
    media |= dict(input_ids=ids[None], attention_mask=torch.ones_like(ids)[None])
    if FAMILIES[name].per_token:
        media[FAMILIES[name].per_token] = (ids == PLACEHOLDER).long()[None]
    return media


def group(media, lengths=(3, 6), seed=0, **fields):
    return [
        ForwardInput.from_completion(
            media["input_ids"], text(length, 100 * seed + index + 2), media=media, **fields
        )
        for index, length in enumerate(lengths)
    ]


def mixed(name, lengths=(3, 6)):
    """The first image has two questions, the second has the first's tokens, and the third is
    larger. The last request is text alone, with the others' beginning."""
    asked = [prompt(name, 0), prompt(name, 0, question_seed=7), prompt(name, 1), prompt(name, 2, 2)]
    requests = [request for media in asked for request in group(media, lengths)]
    return [*requests, ForwardInput.from_completion(text(3, 0), text(8, 9))]
