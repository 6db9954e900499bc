"""Supervised fine-tuning with LoRA, and no batch size.

Each line of --data is {"prompt": TEXT, "completion": TEXT}. Only completions are scored.
"""

import common
import torch

from trainer_rank import ForwardInput, MicroBatchStats, TrainerRank, count_targets


def accumulate_gradients(
    rank: TrainerRank, requests: list[ForwardInput]
) -> tuple[float, list[MicroBatchStats]]:
    # Dividing by the whole step's tokens makes the gradient the same under any budget.
    total = count_targets(requests)
    step_loss, stats = torch.zeros(()), []
    for batch in rank.forward_micro_batches(requests):
        loss = -torch.cat([output.target_logprobs for output in batch.outputs]).sum() / total
        loss.backward()
        step_loss = step_loss + loss.detach()
        stats.append(batch.stats)
    return rank.reduce(step_loss).item(), stats


def main() -> None:
    args = common.start(common.flags(__doc__, "answers.jsonl", per_step=8))
    records = common.read_records(args.data, prompt=str, completion=str)
    model, tokenizer = common.load_with_lora(args)
    requests = [common.exchange(tokenizer, r["prompt"], r["completion"]) for r in records]

    rank = TrainerRank(common.distributed(model.train()), memory_budget=args.budget)
    steps = common.Steps(model, args, "loss")
    for drawn in common.draws(requests, args):
        steps.take(accumulate_gradients, rank, drawn)


if __name__ == "__main__":
    common.run(main)
