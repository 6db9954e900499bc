"""Real processors for some of the tiny models, and images for them."""

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.media.families import PLACEHOLDER

TEMPLATE = (
    "{% for message in messages %} {{ 3 if message.role == 'user' else 4 }} "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %} </s>{% endfor %}{% if add_generation_prompt %} 4 {% endif %}"
)


class QwenWithoutVideo(transformers.Qwen2_5_VLProcessor):
    """Its video processor would need torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template=None):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


def tokenizer(*special, **named):
    """Its words are numbers. The special tokens have the ids from `PLACEHOLDER` on."""
    special = [*named.values(), *special]
    words = ["<pad>", "<s>", "</s>", *map(str, range(3, 256))]
    words[PLACEHOLDER : PLACEHOLDER + len(special)] = special
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<s>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="</s>",
        bos_token="<s>",
        padding_side="left",
        extra_special_tokens=named,
        model_input_names=["input_ids", "attention_mask"],
    )


def processor(family):
    if family == "idefics3":
        sizes = dict(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return transformers.Idefics3Processor(
            Idefics3ImageProcessorPil(**sizes),
            tokenizer("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"),
            image_seq_len=4,
            chat_template=TEMPLATE.replace("IMAGE", "<image>"),
        )
    if family == "gemma3":
        return transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16}),
            tokenizer(image_token="<soft>", boi_token="<start>", eoi_token="<end>"),
            image_seq_length=4,
            chat_template=TEMPLATE.replace("IMAGE", "<start>"),
        )
    areas = {"shortest_edge": 64, "longest_edge": 4096}
    return QwenWithoutVideo(
        transformers.Qwen2VLImageProcessorPil(patch_size=4, size=areas),
        tokenizer("<|image_pad|>", "<|video_pad|>", "<start>", "<end>"),
        chat_template=TEMPLATE.replace("IMAGE", "<start><|image_pad|><end>"),
    )


def image(seed):
    """Noise, in one of three shapes."""
    shape = [(16, 32), (32, 32), (24, 8)][seed % 3]
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype="u1"))
