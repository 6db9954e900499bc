"""The survey's prefix tree, and how far a result on it is from the plain model's."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from scripts.survey.processor import Processor
from scripts.survey.shrink import FIRST_SPECIAL_TOKEN
from tests import reference
from trainer_rank import ForwardInput, ForwardOutput
from trainer_rank.media import is_per_token

_SEGMENT_LENGTHS = 66, 19, 40, 12, 1, 1
DISTINCT_ROWS = sum(_SEGMENT_LENGTHS)
_FIRST_TOKEN = 3  # those before it are often special
_FIRST_PLAIN_TOKEN = 200  # some multimodal models give earlier ones a meaning
_TOLERANCE = 1e-4
# A model that amplifies rounding may differ by a multiple of its own noise, up to a limit.
_NOISE_MULTIPLE, _WIDEST_TOLERANCE = 4, 1e-2


class MismatchError(Exception):
    """A result is not the plain model's."""


class Results(NamedTuple):
    outputs: list[ForwardOutput]
    gradients: dict[str, torch.Tensor]


def tree() -> list[ForwardInput]:
    """Three levels, two one-token branches, a duplicate, and a prefix of the other sequences.

    No token occurs twice. A model that picks keys by their scores would meet ties, and which of
    two equal scores `topk` takes depends on the length of the row.
    """
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(FIRST_SPECIAL_TOKEN - _FIRST_TOKEN, generator=generator)
    tokens = order[:DISTINCT_ROWS] + _FIRST_TOKEN
    root, middle, long, short, early, late = tokens.split(_SEGMENT_LENGTHS)
    tails = [[], [early], [middle, long], [middle, short], [middle, late], [middle, short]]
    sequences = [torch.cat([root, *tail]) for tail in tails]
    return [
        ForwardInput(input_tokens=ids, target_tokens=reference.tokens(len(ids), seed))
        for seed, ids in enumerate(sequences)
    ]


def media_tree(processors: Sequence[Processor]) -> list[ForwardInput]:
    """For each modality: the same media with two answers, others with the same tokens, and larger
    ones. Then come both modalities together, and text alone. All have the same beginning."""
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(FIRST_SPECIAL_TOKEN - _FIRST_PLAIN_TOKEN, generator=generator)
    root, question, long, short = (order[:50] + _FIRST_PLAIN_TOKEN).split([5, 7, 30, 8])
    asked = [
        processor(size, seed, root, torch.cat([question, answer]))
        for processor in processors
        for size, seed, answer in [(1, 0, long), (1, 0, short), (1, 1, short), (2, 2, long)]
    ]
    if len(processors) == 2:
        first = processors[0](1, 0, root, question)
        both = first | processors[1](1, 3, first["input_ids"][0], short)
        for name in filter(is_per_token, first):
            both[name][:, : first[name].shape[1]] = first[name]
        asked.append(both)
    asked.append({"input_ids": torch.cat([root, long])[None]})
    return [
        ForwardInput(input_tokens=ids, target_tokens=reference.tokens(len(ids), seed), media=media)
        for seed, media in enumerate(asked)
        for ids in media["input_ids"]
    ]


class PlainModel:
    """What a model gives for each of these requests alone."""

    def __init__(self, model: torch.nn.Module, requests: list[ForwardInput]) -> None:
        self.model, self.requests = model, requests
        self._expected = _train_plain(model, requests)

    def check(self, found: Results, plan: str) -> None:
        if found.gradients.keys() != self._expected.gradients.keys():
            name = min(found.gradients.keys() ^ self._expected.gradients.keys())
            raise MismatchError(f"only one side has a gradient of {name}, with {plan}")
        for name, error in _errors(found, self._expected).items():
            if not (error <= _TOLERANCE or error <= self._wider_tolerance):
                raise MismatchError(f"{name} is off by {error:.1e}, with {plan}")

    @cached_property
    def _wider_tolerance(self) -> float:
        """From how far the results move when only the last bit of each weight changes."""
        twin = copy.deepcopy(self.model)
        with torch.no_grad():
            for weight in twin.parameters():
                weight.copy_(weight.nextafter(torch.randn_like(weight)))
        noise = max(_errors(_train_plain(twin, self.requests), self._expected).values())
        return min(_NOISE_MULTIPLE * noise, _WIDEST_TOLERANCE)


def _train_plain(model: torch.nn.Module, requests: list[ForwardInput]) -> Results:
    outputs = []
    for request in requests:
        entries = {"input_ids": request.input_tokens[None], **(request.media or {})}
        logits = model(**copy.deepcopy(entries), use_cache=False).logits[0]
        fields = reference.from_logits(logits, target_tokens=request.target_tokens)
        outputs.append(ForwardOutput(**fields))
    reference.coupled_loss(outputs).backward()
    gradients = reference.take_gradients(model)
    if not all(gradient.isfinite().all() for gradient in gradients.values()):
        raise FloatingPointError("its gradients are not finite")
    return Results(outputs, gradients)


@torch.no_grad()
def _errors(found: Results, expected: Results) -> dict[str, float]:
    """Absolute for logprobs. Relative for a gradient, unless it is zero up to rounding."""
    ours, theirs = (
        torch.cat([o.target_logprobs for o in result.outputs]) for result in (found, expected)
    )
    errors = {"a logprob": float((ours - theirs).abs().max())}
    largest = max(gradient.norm() for gradient in expected.gradients.values())
    for name, gradient in expected.gradients.items():
        scale = max(gradient.norm(), 1e-3 * largest)
        errors[f"the gradient of {name}"] = float((found.gradients[name] - gradient).norm() / scale)
    return errors
