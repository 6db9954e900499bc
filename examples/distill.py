"""Top-k distillation into a LoRA, with no batch size, and no full logits from either model.

Each line of --data is {"prompt": TEXT, "completion": TEXT}. At each token of a completion, the
student learns the teacher's distribution over that teacher's k likeliest tokens.
"""

from dataclasses import replace

import common
import torch

from trainer_rank import ForwardInput, MicroBatchStats, TrainerRank

DEFAULT_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"

Lesson = tuple[ForwardInput, torch.Tensor]  # [T, k] targets, and their [scored, k] logprobs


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


def main() -> None:
    parser = common.flags(__doc__, "answers.jsonl", per_step=8)
    parser.add_argument("--teacher", default=DEFAULT_TEACHER, help="with the model's vocabulary")
    parser.add_argument("--top-k", type=int, default=16)
    args = common.start(parser)
    records = common.read_records(args.data, prompt=str, completion=str)
    model, tokenizer = common.load_with_lora(args)
    requests = [common.exchange(tokenizer, r["prompt"], r["completion"]) for r in records]

    teacher, teachers_tokenizer = common.load(args.teacher, args.device)
    if teachers_tokenizer.get_vocab() != tokenizer.get_vocab():
        raise ValueError(f"{args.teacher} has another vocabulary than {args.model}; see --teacher")
    lessons = teach(TrainerRank(teacher, memory_budget=args.budget), requests, args.top_k)
    del teacher

    rank = TrainerRank(common.distributed(model.train()), memory_budget=args.budget)
    steps = common.Steps(model, args, "KL")
    for drawn in common.draws(lessons, args):
        steps.take(accumulate_gradients, rank, drawn)


if __name__ == "__main__":
    common.run(main)
