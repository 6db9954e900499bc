"""Distillation into a LoRA, with no batch size, and without holding either model's full logits.

Each line of --data is {"prompt": TEXT, "completion": TEXT}. At each token of a completion, the
student learns the teacher's distribution over that teacher's k likeliest tokens, or with
--full-vocabulary over all of them.
"""

from dataclasses import replace
from functools import partial

import common
import torch

from trainer_rank import ForwardInput, MicroBatchStats, TrainerRank

DEFAULT_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"

# The student's request, and for each scored row the teacher's k logprobs or its hidden state.
Lesson = tuple[ForwardInput, torch.Tensor]


def teach(teacher: TrainerRank, requests: list[ForwardInput], k: int) -> list[Lesson]:
    questions = [
        replace(r, target_tokens=None, top_k=k, output_mask=r.target_mask) for r in requests
    ]
    lessons = {}
    for batch in teacher.forward_micro_batches(questions, no_grad=True):
        for index, question, output in zip(batch.indices, batch.inputs, batch.outputs, strict=True):
            targets = torch.full((len(question.input_tokens), k), -100)
            targets[question.output_mask] = output.top_k.tokens.cpu()
            logprobs = output.top_k.logprobs.log_softmax(-1)  # so that the k add up to one
            lessons[index] = replace(requests[index], target_tokens=targets), logprobs.cpu()
    return [lessons[index] for index in range(len(requests))]


def accumulate_gradients(
    rank: TrainerRank, lessons: list[Lesson]
) -> tuple[float, list[MicroBatchStats]]:
    requests, taught = zip(*lessons, strict=True)
    # Dividing by the whole step's positions makes the gradient the same under any budget.
    total = sum(map(len, taught))
    step_loss, stats = torch.zeros(()), []
    for batch in rank.forward_micro_batches(requests):
        pairs = zip(batch.inputs, batch.outputs, strict=True)
        student = torch.cat([output.target_logprobs[r.target_mask] for r, output in pairs])
        teacher = torch.cat(batch.select(taught)).flatten().to(student.device)
        loss = (teacher.exp() * (teacher - student)).sum() / total  # KL(teacher || student)
        loss.backward()
        step_loss = step_loss + loss.detach()
        stats.append(batch.stats)
    return rank.reduce(step_loss).item(), stats


def teach_full(teacher: TrainerRank, requests: list[ForwardInput]) -> list[Lesson]:
    """Keeps the teacher's hidden states, which are far smaller than its logits."""
    questions = [
        replace(r, target_tokens=None, hidden_states=True, output_mask=r.target_mask)
        for r in requests
    ]
    states = {}
    for batch in teacher.forward_micro_batches(questions, no_grad=True):
        for index, output in zip(batch.indices, batch.outputs, strict=True):
            states[index] = output.hidden_states.cpu()
    return [(question, states[index]) for index, question in enumerate(questions)]


def accumulate_full_gradients(
    rank: TrainerRank, lessons: list[Lesson], teacher: TrainerRank
) -> tuple[float, list[MicroBatchStats]]:
    def divergence(logits: torch.Tensor, teacher_states: torch.Tensor) -> torch.Tensor:
        """KL(teacher || student) for each row of one tile."""
        with torch.no_grad():
            taught = teacher.map_logits(lambda tile: tile.float().log_softmax(-1), teacher_states)
        return (taught.exp() * (taught - logits.float().log_softmax(-1))).sum(-1)

    requests, states = zip(*lessons, strict=True)
    total = sum(map(len, states))
    step_loss, stats = torch.zeros(()), []
    for batch in rank.forward_micro_batches(requests):
        hidden = torch.cat([output.hidden_states for output in batch.outputs])
        teacher_states = torch.cat(batch.select(states)).to(hidden.device)
        loss = rank.map_logits(divergence, hidden, teacher_states).sum() / total
        loss.backward()
        step_loss = step_loss + loss.detach()
        stats.append(batch.stats)
    return rank.reduce(step_loss).item(), stats


def main() -> None:
    parser = common.flags(__doc__, "answers.jsonl", per_step=8)
    parser.add_argument("--teacher", default=DEFAULT_TEACHER, help="with the model's vocabulary")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--top-k", type=int, default=16)
    mode.add_argument("--full-vocabulary", action="store_true", help="keeps the teacher loaded")
    args = common.start(parser)
    records = common.read_records(args.data, prompt=str, completion=str)
    model, tokenizer = common.load_with_lora(args)
    requests = [common.exchange(tokenizer, r["prompt"], r["completion"]) for r in records]

    teacher, teachers_tokenizer = common.load(args.teacher, args.device)
    if teachers_tokenizer.get_vocab() != tokenizer.get_vocab():
        raise ValueError(f"{args.teacher} has another vocabulary than {args.model}; see --teacher")
    teacher = TrainerRank(teacher, memory_budget=args.budget)
    if args.full_vocabulary:
        lessons = teach_full(teacher, requests)
        accumulate = partial(accumulate_full_gradients, teacher=teacher)
    else:
        lessons, accumulate = teach(teacher, requests, args.top_k), accumulate_gradients
    del teacher

    rank = TrainerRank(common.distributed(model.train()), memory_budget=args.budget)
    steps = common.Steps(model, args, "KL")
    for drawn in common.draws(lessons, args):
        steps.take(accumulate, rank, drawn)


if __name__ == "__main__":
    common.run(main)
