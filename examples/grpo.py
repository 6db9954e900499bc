"""GRPO with LoRA, and no batch size: teach a small chat model to answer sums briefly and correctly.

Each line of --data is {"question": TEXT, "answer": INTEGER}. Each step samples a group of
completions for a few questions, rewards them, and moves the policy towards the better ones of each
group. Under torchrun, each process samples for its share of the questions.
"""

import argparse
import re
from typing import Any

import common
import torch

from trainer_rank import ForwardInput, MicroBatchStats, TrainerRank, count_targets

GROUP_SIZE = 8
MAX_NEW_TOKENS = 16


def accumulate_gradients(
    rank: TrainerRank, groups: list[list[ForwardInput]], rewards: torch.Tensor
) -> tuple[float, list[MicroBatchStats]]:
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    # Dividing by the whole step's tokens, on all processes, makes the gradient the same under any
    # budget and for any number of them.
    total = rank.reduce(torch.tensor(count_targets(groups)))
    stats = []
    for batch in rank.forward_micro_batches(groups):
        logprobs = torch.stack([o.target_logprobs.sum() for group in batch.outputs for o in group])
        # Each sample is used once, so the importance ratio is 1 and needs no clipping.
        loss = -(batch.select(advantages).flatten() * logprobs).sum() / total
        loss.backward()
        stats.append(batch.stats)
    return mean_reward(rank, rewards), stats


def mean_reward(rank: TrainerRank, rewards: torch.Tensor) -> float:
    return (rank.reduce(rewards.sum()) / rank.reduce(torch.tensor(rewards.numel()))).item()


def reward(text: str, answer: int) -> float:
    """Three quarters for ending on the right number, and a quarter for brevity."""
    numbers = re.findall(r"(?<!\d)-?\d+(?:,\d{3}\b)*(?:\.\d+)?", text)
    correct = bool(numbers) and float(numbers[-1].replace(",", "")) == answer
    return 0.75 * correct + 0.25 * max(0.0, 1 - len(text) / 40)


def sample_groups(
    rank: TrainerRank, tokenizer: Any, problems: list[dict[str, Any]], device: torch.device
) -> tuple[list[list[ForwardInput]], torch.Tensor]:
    texts = [f"{problem['question']} Answer with just the number." for problem in problems]
    prompts = [common.prompt_tokens(tokenizer, text) for text in texts]
    padded = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(device)
    sequences = rank.generate(
        **padded,
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        num_return_sequences=GROUP_SIZE,
        max_new_tokens=MAX_NEW_TOKENS,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    sampled = sequences[:, padded.input_ids.shape[1] :].unflatten(0, (-1, GROUP_SIZE)).tolist()

    groups, rewards = [], []
    for problem, prompt, samples in zip(problems, prompts, sampled, strict=True):
        completions = [until(tokenizer.eos_token_id, tokens) for tokens in samples]
        groups.append([ForwardInput.from_completion(prompt, tokens) for tokens in completions])
        replies = tokenizer.batch_decode(completions, skip_special_tokens=True)
        rewards.append([reward(reply, problem["answer"]) for reply in replies])
    return groups, torch.tensor(rewards, device=device)


def until(end: int, tokens: list[int]) -> list[int]:
    return tokens[: tokens.index(end) + 1] if end in tokens else tokens


def read_problems(args: argparse.Namespace) -> list[dict[str, Any]]:
    problems = common.read_records(args.data, question=str, answer=int)
    if min(args.per_step, len(problems)) < common.PROCESSES:
        raise ValueError(
            f"--per-step and --data need a question for each of {common.PROCESSES} processes"
        )
    return problems


def main() -> None:
    args = common.start(common.flags(__doc__, "arithmetic.jsonl", per_step=6))
    problems = read_problems(args)
    model, tokenizer = common.load_with_lora(args)

    rank = TrainerRank(common.distributed(model), memory_budget=args.budget, data="local")
    steps = common.Steps(model, args, "reward")
    for drawn in common.draws(problems, args):
        mine = drawn[common.PROCESS :: common.PROCESSES]
        steps.take(accumulate_gradients, rank, *sample_groups(rank, tokenizer, mine, model.device))


if __name__ == "__main__":
    common.run(main)
