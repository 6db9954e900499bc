"""PPO with LoRA and a value head, and no batch size, on the task of grpo.py.

Each line of --data is {"question": TEXT, "answer": INTEGER}. Completions are sampled and rewarded,
a critic turns the rewards into an advantage for each token, and two clipped steps are taken on
them. The critic is a linear layer on the policy's hidden states. Under torchrun, each process
samples for its share of the questions.
"""

from dataclasses import replace
from typing import NamedTuple

import common
import grpo
import torch
from torch import Tensor, nn

from trainer_rank import ForwardInput, ForwardOutput, MicroBatchStats, TrainerRank

EPOCHS = 2  # steps of the optimizer on each set of samples
CLIP, VALUE_WEIGHT, KL_PENALTY, GAE_LAMBDA = 0.2, 0.1, 0.05, 0.95


class Rollout(NamedTuple):
    """One completion. Each tensor has an entry for each of its tokens."""

    request: ForwardInput
    logprobs: Tensor  # under the policy that sampled it
    advantages: Tensor
    returns: Tensor


def accumulate_gradients(
    rank: TrainerRank, value_head: nn.Linear, rollouts: list[Rollout]
) -> list[MicroBatchStats]:
    total = rank.reduce(torch.tensor(sum(len(rollout.returns) for rollout in rollouts)))
    stats = []
    for batch in rank.forward_micro_batches([rollout.request for rollout in rollouts]):
        logprobs, values = logprobs_and_values(batch.outputs, value_head)
        _, *columns = zip(*batch.select(rollouts), strict=True)
        old_logprobs, advantages, returns = map(torch.cat, columns)
        ratios = (logprobs - old_logprobs).exp()
        gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        loss = (VALUE_WEIGHT * (values - returns).square() - gains).sum() / total
        loss.backward()
        stats.append(batch.stats)
    # The loop has summed the model's gradients over the processes. The value head is outside it.
    for parameter in value_head.parameters():
        own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = rank.reduce(own)
    return stats


def logprobs_and_values(
    outputs: list[ForwardOutput], value_head: nn.Linear
) -> tuple[Tensor, Tensor]:
    """Of the completions' tokens, end to end. A token's value is that of the state before it."""
    logprobs = torch.cat([o.target_logprobs[-len(o.hidden_states) :] for o in outputs])
    hidden_states = torch.cat([o.hidden_states for o in outputs])
    return logprobs, value_head(hidden_states.float()).squeeze(1)


@torch.no_grad()
def roll_out(
    rank: TrainerRank, value_head: nn.Linear, requests: list[ForwardInput], rewards: Tensor
) -> list[Rollout]:
    """The reference for the KL penalty is the same model without its adapter."""
    policy = [replace(r, hidden_states=True, output_mask=r.target_mask) for r in requests]
    pairs = zip(policy, [replace(r, adapter=None) for r in requests], strict=True)
    rollouts = []
    for batch in rank.forward_micro_batches(pairs):
        for index, (own, reference) in zip(batch.indices, batch.outputs, strict=True):
            logprobs, values = logprobs_and_values([own], value_head)
            token_rewards = KL_PENALTY * (reference.target_logprobs[-len(values) :] - logprobs)
            token_rewards[-1] += rewards[index]
            advantages = generalized_advantages(token_rewards, values)
            rollouts.append(Rollout(policy[index], logprobs, advantages, advantages + values))

    # Advantages are normalised over all the processes' tokens.
    every = torch.cat([rollout.advantages for rollout in rollouts])
    count = rank.reduce(torch.tensor(len(every)))
    mean = rank.reduce(every.sum()) / count
    deviation = (rank.reduce((every - mean).square().sum()) / count).sqrt() + 1e-8
    return [r._replace(advantages=(r.advantages - mean) / deviation) for r in rollouts]


def generalized_advantages(rewards: Tensor, values: Tensor) -> Tensor:
    """GAE without a discount. The state after the last token has no value."""
    errors = rewards + nn.functional.pad(values[1:], (0, 1)) - values
    steps = torch.arange(len(values), device=values.device)
    return (GAE_LAMBDA ** (steps - steps[:, None])).triu() @ errors


def main() -> None:
    args = common.start(common.flags(__doc__, "arithmetic.jsonl", per_step=6))
    problems = grpo.read_problems(args)
    model, tokenizer = common.load_with_lora(args)
    value_head = nn.Linear(model.get_output_embeddings().in_features, 1, device=args.device)
    for parameter in value_head.parameters():
        nn.init.zeros_(parameter)  # and so the same in every process

    rank = TrainerRank(common.distributed(model), memory_budget=args.budget, data="local")
    steps = common.Steps(model, args, "reward", value_head.parameters())

    def accumulate(rollouts: list[Rollout], rewards: Tensor) -> tuple[float, list[MicroBatchStats]]:
        return grpo.mean_reward(rank, rewards), accumulate_gradients(rank, value_head, rollouts)

    for step, drawn in enumerate(common.draws(problems, args)):
        if step % EPOCHS == 0:
            mine = drawn[common.PROCESS :: common.PROCESSES]
            groups, rewards = grpo.sample_groups(rank, tokenizer, mine, model.device)
            requests = [request for group in groups for request in group]
            rollouts = roll_out(rank, value_head, requests, rewards.flatten())
        steps.take(accumulate, rollouts, rewards)


if __name__ == "__main__":
    common.run(main)
