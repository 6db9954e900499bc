"""The doctor's three tests. Each returns a line that says what it found, or raises."""

import importlib.util

import torch

from trainer_rank.head.project import project_head
from trainer_rank.inputs import ForwardInput
from trainer_rank.memory.tracker import PeakTracker
from trainer_rank.model.from_config import tiny_config, with_dummy_weights
from trainer_rank.rank import TrainerRank
from trainer_rank.utils.sizes import format_bytes

_TOLERANCE = 1e-4
_BLOCK_BYTES = 1000


def tracker(device: torch.device) -> str:
    with PeakTracker(device) as measured:
        torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device=device)
    if (measured.peak_bytes, measured.current_bytes) != (_BLOCK_BYTES, 0):
        raise RuntimeError(f"{_BLOCK_BYTES} bytes that came and went were measured as {measured}")
    return "ok: the tracker counts to the byte"


def head(device: torch.device) -> str:
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (
        torch.randn(rows, 16, generator=generator).to(device).requires_grad_() for rows in (9, 3001)
    )
    targets = torch.randint(len(weight), (len(hidden),), generator=generator).to(device)
    found = project_head(hidden, weight, target_tokens=targets).target_logprobs
    assert found is not None
    expected = _target_logprobs(hidden @ weight.T, targets)
    for name, a, b in zip(
        ("logprobs", "hidden gradient", "weight gradient"),
        (found, *torch.autograd.grad(found.sum(), (hidden, weight))),
        (expected, *torch.autograd.grad(expected.sum(), (hidden, weight))),
        strict=True,
    ):
        _compare(f"the head's {name}", a, b)
    return "ok: the head gives the values and gradients of full logits"


def loop(device: torch.device) -> str:
    if importlib.util.find_spec("transformers") is None:
        return "not run: the loop needs transformers"
    config = tiny_config()
    model = with_dummy_weights(config, device)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (12, 61), generator=generator).to(device)
    tokens[:, :20] = tokens[0, :20].clone()  # a shared prefix
    loss = _target_logprobs(model(input_ids=tokens[:, :-1]).logits, tokens[:, 1:]).sum()
    expected = torch.autograd.grad(loss, list(model.parameters()))

    requests = [ForwardInput(input_tokens=row[:-1], target_tokens=row[1:]) for row in tokens]
    # Halfway between what one request and all of them need, whatever the device's fixed costs.
    rank = TrainerRank(model)
    budget_bytes = (max(_step(rank, requests[:1])) + max(_step(rank, requests))) // 2
    rank.memory_budget = budget_bytes
    model.zero_grad()
    with PeakTracker(device) as measured:
        count = len(_step(rank, requests))
    found = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    _compare("the loop's gradient", torch.cat(found), torch.cat([g.flatten() for g in expected]))
    used = f"{format_bytes(measured.peak_bytes)} of {format_bytes(budget_bytes)}"
    if measured.peak_bytes > budget_bytes:
        raise RuntimeError(f"the loop took {used}")
    return f"ok: {count} micro-batches give the plain model's gradient, in {used}"


def _step(rank: TrainerRank, requests: list[ForwardInput]) -> list[int]:
    """Runs one training step, and returns the bytes that each micro-batch was admitted for."""
    required = []
    for batch in rank.forward_micro_batches(requests):
        torch.cat([output.target_logprobs for output in batch.outputs]).sum().backward()
        required.append(batch.stats.estimated_required_bytes)
    return required


def _target_logprobs(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).gather(-1, targets[..., None]).squeeze(-1)


def _compare(name: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    error = float(((found - expected).norm() / expected.norm()).detach())
    if not error <= _TOLERANCE:
        raise RuntimeError(f"{name} is off by {error:.1e} of its size")
