"""SmolLM2-135M with LoRA: one long request, in a small part of the memory that it takes whole.

Targets, for 8,192 tokens: it trains in a fifth of its whole peak with no setting, and in a
twentieth with `offload=`, in process memory too. Both take at most 1.5 times the time of the fully
checkpointed step. With `offload=`, four times the length takes at most 1.2 times the memory beyond
outputs.

Each part is one step, which is timed and measured at once:

    plain      The plain model with every layer checkpointed: the reference for time and gradients.
    fifth      No setting, in a fifth of the whole peak.
    twentieth  Offloaded to files, in a twentieth.
    quarter    A quarter of the length, with the setting and the memory of `twentieth`.
    whole      Nothing recomputed, to measure the whole peak. It runs only if asked for. Otherwise
               a short request's activations are scaled up, which is a little too low, and so
               makes the targets harder.
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from common import ProcessGrowth, describe_machine, load_lora_model, seconds

from trainer_rank import ForwardInput, PeakTracker, TrainerRank
from trainer_rank.testing import cpu_memory_limit

MIB = 2**20
PARTS = "whole", "plain", "fifth", "twentieth", "quarter"
SHORT = 256
# A limit counts only tensors. This one leaves the rest of a twentieth to the graph and to BLAS.
OFFLOADED_PARTS = 25


class Step(NamedTuple):
    seconds: float
    peak_bytes: int  # of tensors, above the start
    process_bytes: int  # the same for the process's resident memory
    gradient: torch.Tensor


def loss_of(logprobs: torch.Tensor) -> torch.Tensor:
    """It couples all the positions, so no chunk's gradient is known before the last has run."""
    return logprobs.mean().square()


def plain_step(model: Any, request: ForwardInput) -> str:
    model.gradient_checkpointing_enable()
    logits = model(torch.as_tensor(request.input_tokens)[None], use_cache=False).logits[0]
    targets = torch.as_tensor(request.target_tokens)
    loss = loss_of(-torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    del logits
    loss.backward()
    model.gradient_checkpointing_disable()
    model.disable_input_require_grads()
    return "every layer checkpointed"


def our_step(rank: TrainerRank, request: ForwardInput, limit_bytes: int = 2**62) -> str:
    with cpu_memory_limit(limit_bytes):
        for batch in rank.forward_micro_batches([request]):
            loss_of(batch.outputs[0].target_logprobs).backward()
    stats = batch.stats
    return (
        f"{stats.chunk_count} chunks, {stats.recomputed_layers} layers recomputed, "
        f"{stats.offloaded_bytes / MIB:,.0f} MiB offloaded, "
        f"{stats.estimated_required_bytes / 1.1 / MIB:,.0f} MiB predicted"
    )


def measure(name: str, model: Any, step: Callable[[], str]) -> Step:
    model.zero_grad()
    process, plans = ProcessGrowth(), []
    with PeakTracker("cpu") as tracker:
        taken = seconds(lambda: plans.append(step()))
    process_bytes = process.peak_bytes
    print(
        f"{name:10}{taken:7.1f} s, tensors {tracker.peak_bytes / MIB:6,.0f} MiB, "
        f"process {process_bytes / MIB:6,.0f} MiB: {plans[0]}",
        flush=True,
    )
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    return Step(taken, tracker.peak_bytes, process_bytes, gradient)


def activation_bytes(rank: TrainerRank, request: ForwardInput) -> int:
    with PeakTracker("cpu") as tracker:
        _output = rank.forward(request)
        return tracker.current_bytes


def report(steps: dict[str, Step], whole_bytes: int, length: int) -> None:
    for name in (name for name in ("fifth", "twentieth") if name in steps):
        step = steps[name]
        line = (
            f"{name}: 1/{whole_bytes / step.peak_bytes:.1f} of the whole peak in tensors, and "
            f"1/{whole_bytes / step.process_bytes:.1f} in process memory"
        )
        if plain := steps.get("plain"):
            error = (step.gradient - plain.gradient).norm() / plain.gradient.norm()
            line += f"; {step.seconds / plain.seconds:.2f}x the time; gradient's error {error:.1e}"
        print(line)
    if {"twentieth", "quarter"} <= steps.keys():
        long = steps["twentieth"].peak_bytes - length * torch.float32.itemsize
        short = steps["quarter"].peak_bytes - length // 4 * torch.float32.itemsize
        print(f"Four times the length takes {long / short:.2f}x the memory beyond outputs")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[1:])
    parser.add_argument("--layers", type=int, help="keep only this many, for a quicker run")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="it must be on a disk")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "`gradient_checkpointing_", FutureWarning)
    model = load_lora_model().train()
    if args.layers:
        backbone = model.get_base_model().model
        backbone.layers = backbone.layers[: args.layers]
        model.config.num_hidden_layers = args.layers
    print(f"{describe_machine()}; {args.length:,} tokens, {model.config.num_hidden_layers} layers")

    tokens = torch.randint(40_000, (args.length + 1,))

    def request(length: int) -> ForwardInput:
        return ForwardInput.from_completion(tokens[:1], tokens[1 : length + 1])

    rank = TrainerRank(model, oom_retries=0)
    to_files = TrainerRank(model, oom_retries=0, offload=args.folder)
    for cold in (rank, to_files):  # the self-check and the probes are not timed
        our_step(cold, request(16))
    long, steps = request(args.length), {}
    if "whole" in args.parts:
        whole_bytes = measure("whole", model, partial(our_step, rank, long)).peak_bytes
    else:
        whole_bytes = activation_bytes(rank, request(SHORT)) * args.length // SHORT
        print(f"The whole peak is at least {whole_bytes / MIB:,.0f} MiB")
    offloaded_limit = whole_bytes // OFFLOADED_PARTS
    parts = {
        "plain": partial(plain_step, model, long),
        "fifth": partial(our_step, rank, long, whole_bytes // 5),
        "twentieth": partial(our_step, to_files, long, offloaded_limit),
        "quarter": partial(our_step, to_files, request(args.length // 4), offloaded_limit),
    }
    for name in (name for name in parts if name in args.parts):
        steps[name] = measure(name, model, parts[name])
    report(steps, whole_bytes, args.length)


if __name__ == "__main__":
    main()
