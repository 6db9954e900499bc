"""Supervised fine-tuning of SmolVLM with LoRA, on pictures that this script draws with Pillow.

Each picture has a few copies of one coloured shape, and three questions about them. Those are one
item, so the picture is encoded once, and its rows in the language model are computed once.
"""

import random
from typing import Any

import common
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from trainer_rank import ForwardInput, MicroBatchStats, TrainerRank, count_targets

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ["red", "green", "blue", "orange", "purple"]
CORNERS = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 60}


def accumulate_gradients(
    rank: TrainerRank, pictures: list[list[ForwardInput]]
) -> tuple[float, list[MicroBatchStats]]:
    total = count_targets(pictures)
    step_loss, stats = torch.zeros(()), []
    for batch in rank.forward_micro_batches(pictures):
        logprobs = [output.target_logprobs for picture in batch.outputs for output in picture]
        loss = -torch.cat(logprobs).sum() / total
        loss.backward()
        step_loss = step_loss + loss.detach()
        stats.append(batch.stats)
    return rank.reduce(step_loss).item(), stats


def draw() -> tuple[Image.Image, dict[str, str]]:
    """A picture, and the answer to each question about it."""
    colour, shape, count = random.choice(COLOURS), random.choice([*CORNERS]), random.randint(1, 5)
    picture = Image.new("RGB", (384, 384), "white")
    for cell in random.sample(range(9), count):
        circle = 64 + 128 * (cell % 3), 64 + 128 * (cell // 3), random.randint(36, 56)
        ImageDraw.Draw(picture).regular_polygon(circle, CORNERS[shape], fill=colour)
    return picture, {"Which colour?": colour, "Which shape?": shape, "How many?": str(count)}


def exchange(processor: Any, picture: Image.Image, question: str, answer: str) -> ForwardInput:
    """The processor's output for this one prompt is the request's `media`."""
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    prompt = processor(text=text, images=[picture], return_tensors="pt")
    tokenizer = processor.tokenizer
    completion = [*tokenizer.encode(f" {answer}", add_special_tokens=False), tokenizer.eos_token_id]
    return ForwardInput.from_completion(prompt["input_ids"], completion, media=prompt)


def main() -> None:
    args = common.start(common.flags(__doc__, None, per_step=4, model=MODEL))
    processor = AutoProcessor.from_pretrained(args.model, do_image_splitting=False)  # one tile
    dtype = common.dtype_on(args.device)
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=dtype).to(args.device)
    # Without `exclude_modules` the tower is trained too, and replayed if it does not fit.
    frozen = r".*\.vision_model\..*"
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", exclude_modules=frozen)
    model = get_peft_model(model, config)

    rank = TrainerRank(common.distributed(model.train()), memory_budget=args.budget)
    steps = common.Steps(model, args, "loss")
    for _ in range(args.steps):
        pictures = []
        for picture, answers in (draw() for _ in range(args.per_step)):
            pictures.append([exchange(processor, picture, *pair) for pair in answers.items()])
        steps.take(accumulate_gradients, rank, pictures)


if __name__ == "__main__":
    common.run(main)
