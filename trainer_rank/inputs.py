"""`ForwardInput`: what the caller asks for."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final, Self, TypeAlias, TypedDict, Unpack

import numpy as np
import torch

from trainer_rank import reading
from trainer_rank.reading import MAX_LENGTH, NestingReader, as_array, leaves, naming
from trainer_rank.requests import IGNORE
from trainer_rank.utils.messages import short_repr

Values = torch.Tensor | np.ndarray | Iterable[int] | Iterable[Iterable[int]]
"""Token ids or a mask, in any of the forms that a caller may pass."""

Nested: TypeAlias = "ForwardInput | Iterable[Nested]"
"""A request, or lists or tuples of them to any depth."""


class UnsetType(enum.Enum):
    """The type of `Unset`. It is an enum so that copies and pickles are the same object."""

    UNSET = enum.auto()

    def __repr__(self) -> str:
        return "Unset"


Unset: Final = UnsetType.UNSET
"""No choice of adapter at this level. `None` is a choice: the base model."""


class RequestOptions(TypedDict, total=False):
    """The fields of a `ForwardInput` besides its tokens and targets."""

    top_k: int | None
    logits: bool
    hidden_states: bool
    entropy: bool
    router_logits: bool
    scores: bool
    temperature: float
    no_grad: bool | None
    adapter: str | UnsetType | None
    output_mask: Values | None
    media: Mapping[str, Any] | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ForwardInput:
    """One request: a sequence of T tokens, and the outputs wanted for it.

    Token ids and masks may be tensors on any device, NumPy arrays, sequences or generators, with
    or without a leading axis of one. They are checked and copied when the request is passed to a
    call. The answer is a `ForwardOutput`.

    Attributes:
        input_tokens: `[T]` token ids, without padding. T is at most 16,777,216.
        target_tokens: `[T]` ids whose logprobs are wanted, or `[T, K]` for K at each position.
            They are not shifted: row `i` is scored under the distribution that follows
            `input_tokens[: i + 1]`. -100 is ignored. `from_completion` does the shift for you.
        top_k: How many of the likeliest tokens to return at each position, with their logprobs.
        logits: Whether to return the model's logits. They are as wide as the vocabulary, so they
            take far more memory than any other output.
        hidden_states: Whether to return the input of the model's head.
        entropy: Whether to return the entropy at each position that has a target, or at every
            position if `target_tokens` is `None`.
        router_logits: Whether to return the logits of every router of a mixture of experts.
        scores: Whether to return a classification model's scores, such as rewards or values.
        temperature: Divides the logits before the softmax, for target logprobs, top-k and entropy.
            The returned `logits` are not divided.
        no_grad: True runs this request without gradients, and False with them. `None` follows
            the call.
        adapter: The name of the PEFT adapter to run with, or `None` for the base model. `Unset`
            follows the call, and then the model's active adapter.
        output_mask: `[T]` booleans. Every output but the target logprobs and the entropy is
            returned only for the positions where it is true.
        media: The processor's output for this one request's images, video or audio, such as
            `pixel_values`. `input_ids`, `attention_mask` and `labels` in it are ignored. An entry
            with a value for each token may cover only the prompt, and the rest is then text.
    """

    input_tokens: Values
    target_tokens: Values | None = None
    top_k: int | None = None
    logits: bool = False
    hidden_states: bool = False
    entropy: bool = False
    router_logits: bool = False
    scores: bool = False
    temperature: float = 1.0
    no_grad: bool | None = None
    adapter: str | UnsetType | None = Unset
    output_mask: Values | None = None
    media: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("input_tokens", "target_tokens", "output_mask"):
            values = getattr(self, name)
            if isinstance(values, Iterator):  # it is read more than once
                object.__setattr__(self, name, as_array(name, values, MAX_LENGTH).tolist())
        targets: Any = self.target_tokens
        if _is_one_by_one(self.input_tokens) and _is_one_by_one(targets):
            object.__setattr__(self, "target_tokens", targets[0])  # [1, T], and not [T, K]

    def __repr__(self) -> str:
        changed = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if type(value) is not type(field.default) or value != field.default:
                changed[field.name] = value
        return short_repr(self, changed)

    @classmethod
    def from_completion(
        cls,
        prompt: Values,
        completion: Values,
        *,
        completion_mask: Values | None = None,
        **fields: Unpack[RequestOptions],
    ) -> Self:
        """A request that scores `completion` after `prompt`.

        Its input is `prompt + completion[:-1]`, and its targets are shifted to match, so
        `output.target_logprobs[request.target_mask]` has one logprob for each scored token.

        Args:
            prompt: At least one token id. These tokens are not scored.
            completion: The token ids to score. It may be empty.
            completion_mask: One boolean for each completion token. False leaves it unscored.
            **fields: Any other field of `ForwardInput`, such as `entropy` or `adapter`.
        """
        prompt_ids = reading.token_ids("prompt", prompt)
        scored = reading.token_ids("completion", completion)
        if len(prompt_ids) == 0:
            raise ValueError("prompt is empty; expected at least one token for the first target")
        tokens = np.concatenate([prompt_ids, scored[:-1]])
        if completion_mask is not None:
            scored[~reading.mask("completion_mask", completion_mask, len(scored))] = IGNORE
        targets = np.full_like(tokens, IGNORE)
        targets[len(tokens) - len(scored) :] = scored
        return cls(
            input_tokens=torch.from_numpy(tokens), target_tokens=torch.from_numpy(targets), **fields
        )

    @property
    def target_mask(self) -> torch.Tensor:
        """True where a target is not ignored, in the shape of `target_logprobs`."""
        length = len(reading.token_ids("input_tokens", self.input_tokens))
        targets = self.target_tokens
        if targets is None:
            return torch.from_numpy(np.zeros(length, np.bool_))
        present = torch.from_numpy(reading.target_ids(targets, length) != IGNORE)
        return present.to(targets.device) if isinstance(targets, torch.Tensor) else present


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DetailedInput(ForwardInput):
    """A request with targets and the further fields that TRL's trainers need. It is not public.

    A position's *label* is its target, or the first of its K.

    Attributes:
        statistics: The names of the fields of `DetailedOutput` that are wanted. With any, the
            answer is a `DetailedOutput`.
        support_tokens: `[T, S]` ids, aligned with the targets, that a sampler could draw at each
            position. Negative ids are padding, and a repeated id counts once. The position's target
            logprobs are then normalised over these and its label, and not over the vocabulary.
            No other output changes.
    """

    statistics: tuple[str, ...] = ()
    support_tokens: Values | None = None


def count_targets(inputs: Nested) -> int:
    """The number of targets that are not ignored, over any nesting.

    It uses up any iterator in `inputs`, which a call then refuses. Make lists of those first.
    """
    total = 0
    for place, request in leaves(NestingReader(ForwardInput).read(inputs)):
        with naming(place):
            total += int(request.target_mask.sum())
    return total


def _is_one_by_one(values: object) -> bool:
    if isinstance(values, list | tuple):
        return len(values) == 1 and isinstance(values[0], list | tuple) and len(values[0]) == 1
    return getattr(values, "shape", None) == (1, 1)
