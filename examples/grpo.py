"""GRPO with LoRA, and no batch size: teach a small chat model to answer sums briefly and correctly.

Each step samples a group of completions for a few questions, rewards them, and moves the policy
towards the better ones of each group. `accumulate_gradients` is the part that uses trainer_rank.
"""

import argparse
import json
import random
import re
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer_rank import (
    ForwardInput,
    MicroBatchStats,
    PeakTracker,
    TrainerRank,
    TrainerRankMemoryError,
    count_targets,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BUDGET = "192MiB"  # small enough to force several micro-batches on the default model
QUESTIONS_PER_STEP = 6
GROUP_SIZE = 8
MAX_NEW_TOKENS = 16


def accumulate_gradients(
    rank: TrainerRank, groups: list[list[ForwardInput]], rewards: torch.Tensor
) -> list[MicroBatchStats]:
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    # Dividing by the whole step's tokens makes the gradient the same under any budget.
    total = count_targets(groups)
    stats = []
    for batch in rank.forward_micro_batches(groups):
        logprobs = torch.stack([o.target_logprobs.sum() for group in batch.outputs for o in group])
        # Each sample is used once, so the importance ratio is 1 and needs no clipping.
        loss = -(batch.select(advantages).flatten() * logprobs).sum() / total
        loss.backward()
        stats.append(batch.stats)
    return stats


def reward(text: str, answer: int) -> float:
    """Three quarters for ending on the right number, and a quarter for brevity."""
    numbers = re.findall(r"\d+", text)
    correct = bool(numbers) and int(numbers[-1]) == answer
    return 0.75 * correct + 0.25 * max(0.0, 1 - len(text) / 40)


def sample_groups(
    model: Any, tokenizer: Any, problems: list[dict[str, Any]]
) -> tuple[list[list[ForwardInput]], torch.Tensor]:
    texts = [f"{problem['question']} Answer with just the number." for problem in problems]
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in texts]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts = tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")
    sequences = model.generate(
        **prompts.to(model.device),
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        num_return_sequences=GROUP_SIZE,
        max_new_tokens=MAX_NEW_TOKENS,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    sampled = sequences[:, prompts.input_ids.shape[1] :].unflatten(0, (-1, GROUP_SIZE)).tolist()

    groups, rewards = [], []
    for i, problem in enumerate(problems):
        prompt = prompts.input_ids[i][prompts.attention_mask[i].bool()]
        completions = [until(tokenizer.eos_token_id, tokens) for tokens in sampled[i]]
        groups.append([ForwardInput.from_completion(prompt, tokens) for tokens in completions])
        replies = tokenizer.batch_decode(completions, skip_special_tokens=True)
        rewards.append([reward(reply, problem["answer"]) for reply in replies])
    return groups, torch.tensor(rewards, device=model.device)


def until(end: int, tokens: list[int]) -> list[int]:
    return tokens[: tokens.index(end) + 1] if end in tokens else tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder")
    parser.add_argument(
        "--budget",
        help=f"such as 2GiB; {DEFAULT_BUDGET} for the default model, else all that is free",
    )
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    torch.manual_seed(args.seed)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" and torch.cuda.is_bf16_supported() else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    lines = Path(__file__).with_name("arithmetic.jsonl").read_text().splitlines()
    problems = [json.loads(line) for line in lines]

    budget = args.budget or (DEFAULT_BUDGET if args.model == DEFAULT_MODEL else None)
    try:
        rank = TrainerRank(model, memory_budget=budget)
    except ValueError as error:
        parser.error(str(error))

    print(f"{args.model} on {device}, budget {budget or 'all that is free'}")
    print("step  reward  micro-batches  predicted MiB  measured MiB  tokens/s")
    for step in range(1, args.steps + 1):
        groups, rewards = sample_groups(
            model, tokenizer, random.sample(problems, QUESTIONS_PER_STEP)
        )
        start = time.perf_counter()
        with PeakTracker(device) as tracker:
            stats = accumulate_gradients(rank, groups, rewards)
        optimizer.step()
        optimizer.zero_grad()
        mean_reward = rewards.mean().item()  # on a GPU, this also waits for the step
        speed = sum(s.logical_tokens for s in stats) / (time.perf_counter() - start)
        predicted = max(s.estimated_required_bytes for s in stats)
        print(
            f"{step:4}  {mean_reward:6.3f}  {len(stats):13}  {predicted / 2**20:13.1f}  "
            f"{tracker.peak_bytes / 2**20:12.1f}  {speed:8.0f}",
            flush=True,
        )


if __name__ == "__main__":
    try:
        main()
    except TrainerRankMemoryError as error:
        raise SystemExit(str(error)) from None
