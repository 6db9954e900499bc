"""Direct preference optimisation with LoRA, no batch size, and no second model.

Each line of --data is {"prompt": TEXT, "chosen": TEXT, "rejected": TEXT}. The reference is the same
model without its adapter.
"""

from dataclasses import replace

import common
import torch
from torch.nn.functional import logsigmoid

from trainer_rank import ForwardInput, MicroBatchStats, TrainerRank


def accumulate_gradients(
    rank: TrainerRank, pairs: list[list[ForwardInput]], beta: float
) -> tuple[float, list[MicroBatchStats]]:
    # An item always arrives whole: here, a pair under the policy and under the reference.
    items = []
    for pair in pairs:
        reference = [replace(request, adapter=None, no_grad=True) for request in pair]
        items.append([*pair, *reference])
    step_loss, stats = torch.zeros(()), []
    for batch in rank.forward_micro_batches(items):
        sums = torch.stack([o.target_logprobs.sum() for item in batch.outputs for o in item])
        chosen, rejected, reference_chosen, reference_rejected = sums.view(-1, 4).T
        margins = (chosen - reference_chosen) - (rejected - reference_rejected)
        # Dividing by the whole step's pairs makes the gradient the same under any budget.
        loss = -logsigmoid(beta * margins).sum() / len(pairs)
        loss.backward()
        step_loss = step_loss + loss.detach()
        stats.append(batch.stats)
    return rank.reduce(step_loss).item(), stats


def main() -> None:
    parser = common.flags(__doc__, "preferences.jsonl", per_step=6)
    parser.add_argument("--beta", type=float, default=0.1, help="higher stays nearer the reference")
    args = common.start(parser)
    records = common.read_records(args.data, prompt=str, chosen=str, rejected=str)
    model, tokenizer = common.load_with_lora(args)  # left in eval mode: dropout would blur margins
    pairs = [
        [common.exchange(tokenizer, r["prompt"], r[side]) for side in ("chosen", "rejected")]
        for r in records
    ]

    rank = TrainerRank(common.distributed(model), memory_budget=args.budget)
    steps = common.Steps(model, args, "loss")
    for drawn in common.draws(pairs, args):
        steps.take(accumulate_gradients, rank, drawn, args.beta)


if __name__ == "__main__":
    common.run(main)
