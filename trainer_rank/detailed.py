"""A request with the further fields that TRL's trainers need. It is not public."""

from dataclasses import dataclass

from trainer_rank.inputs import ForwardInput, Values


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DetailedInput(ForwardInput):
    """A request with targets, which can ask more of the head.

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
