"""Forward KL from a teacher's hidden states, through `map_logits` and through full logits.

The memory is the peak of the loss and its backward, above the models and the hidden states.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from common import describe_machine, median_seconds
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from trainer_rank import PeakTracker, TrainerRank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--width", type=int, default=576, help="a multiple of 64")
    parser.add_argument("--vocabulary", type=int, default=49_152)
    parser.add_argument("--train-head", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=args.vocabulary,
        hidden_size=args.width,
        intermediate_size=args.width,
        num_hidden_layers=1,
        num_attention_heads=args.width // 64,
        tie_word_embeddings=True,
    )
    with args.device:
        student, teacher = (LlamaForCausalLM(config).requires_grad_(False) for _ in range(2))
        hidden, teacher_hidden = torch.randn(2, args.rows, args.width)
    leaves = [hidden.requires_grad_()]
    if args.train_head:
        leaves.append(student.lm_head.weight.requires_grad_())
    rank = TrainerRank(student)

    def kl(logits: Tensor, teacher_hidden: Tensor) -> Tensor:
        taught = teacher.lm_head(teacher_hidden).log_softmax(-1)
        return (taught.exp() * (taught - logits.log_softmax(-1))).sum(-1)

    def step(losses: Callable[[], Tensor]) -> Tensor:
        return torch.autograd.grad(losses().sum(), leaves)[0]

    methods = {
        "full logits": partial(step, lambda: kl(student.lm_head(hidden), teacher_hidden)),
        "map_logits": partial(step, lambda: rank.map_logits(kl, hidden, teacher_hidden)),
    }
    peaks, gradients = {}, []
    for name, method in methods.items():
        with PeakTracker(args.device) as tracker:
            gradients.append(method())
        peaks[name] = tracker.peak_bytes / 2**20
    print(f"{describe_machine()}; {args.rows} rows of {args.vocabulary:,} logits on {args.device}")
    for name, took in median_seconds(methods, args.rounds).items():
        print(f"  {name:12} {peaks[name]:8.1f} MiB {took:8.3f} s")
    difference = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
    print(f"  The hidden states' gradients differ by {difference:.1e}.")


if __name__ == "__main__":
    main()
