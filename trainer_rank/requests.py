"""Requests as the rest of the library sees them: checked, copied, and free of torch."""

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

IGNORE = -100  # a target that is not scored, as in PyTorch's cross-entropy
STATISTICS = ("is_top1", "mean_logits", "log_sum_sq_probs")  # see `DetailedOutput`

Ints = NDArray[np.int64]
T = TypeVar("T")


def _made_of(kind: type[T], values: Mapping[str, object], **changes: object) -> T:
    """As `dataclasses.replace`, in a quarter of its time. Planning makes many thousands."""
    made = object.__new__(kind)
    vars(made).update(values, **changes)
    return made


@dataclass(frozen=True, eq=False)
class OutputSpec:
    """The outputs wanted for one sequence, and the positions that each of them needs.

    The fields are those of `DetailedInput` after checking, with `top_k=0` for none. The head reads
    the properties to know which rows to project onto the vocabulary, and the memory model reads
    them to predict what that will take.
    """

    length: int
    targets: Ints | None = None  # [length] or [length, K]
    top_k: int = 0
    logits: bool = False
    hidden_states: bool = False
    entropy: bool = False
    router_logits: bool = False
    scores: bool = False
    temperature: float = 1.0
    output_mask: NDArray[np.bool_] | None = None
    statistics: tuple[str, ...] = ()  # in the order of `STATISTICS`
    # [length, S]: the different ids that a scored position is normalised over, and `IGNORE`.
    support: Ints | None = None

    def between(self, start: int, stop: int) -> Self:
        """The same outputs, for only the positions from `start` up to `stop`."""
        rows, inside = slice(start, stop), (1 << stop - start) - 1
        return _made_of(
            type(self),
            self._same_in_every_part,
            length=stop - start,
            targets=None if self.targets is None else self.targets[rows],
            output_mask=None if self.output_mask is None else self.output_mask[rows],
            support=None if self.support is None else self.support[rows],
            # These properties follow from the whole's far sooner than from the arrays.
            pooled_bits=self.pooled_bits >> start & inside,
            projected_bits=self.projected_bits >> start & inside,
        )

    def form_between(self, start: int, stop: int) -> Hashable:
        """All of that part but the ids. Parts of one form take the same time and memory."""
        targets, support, mask = self.targets, self.support, self.output_mask
        return (
            stop - start,
            self.kinds,
            self.temperature,
            self.top_k,
            None if targets is None else (targets[start:stop] != IGNORE).tobytes(),
            None if support is None else (support[start:stop] != IGNORE).tobytes(),
            None if mask is None else mask[start:stop].tobytes(),
        )

    @cached_property
    def first_needed(self) -> int:
        """The first position that has an output, or the last position if none has."""
        return int(min([self.length - 1, *self.scored[:1], *self.returned[:1]]))

    @cached_property
    def scored(self) -> Ints:
        """The positions that get a target logprob or an entropy, ascending."""
        if self.targets is None:
            return np.arange(self.length if self.entropy else 0)
        present = self.targets != IGNORE
        return np.flatnonzero(present if present.ndim == 1 else present.any(axis=1))

    @cached_property
    def labels(self) -> Ints:
        """The target of each `scored` position, or the first of its K."""
        assert self.targets is not None
        return self.targets.reshape(self.length, -1)[self.scored, :1].ravel()

    @cached_property
    def returned(self) -> Ints:
        """The positions that get the outputs which `output_mask` applies to, ascending."""
        wanted = self.top_k, self.logits, self.hidden_states, self.router_logits, self.scores
        if not any(wanted):
            return np.arange(0)
        if self.output_mask is None:
            return np.arange(self.length)
        return np.flatnonzero(self.output_mask)

    @cached_property
    def target_count(self) -> int:
        """How many target logits are read: one for each target that is not ignored."""
        return 0 if self.targets is None else int(np.count_nonzero(self.targets != IGNORE))

    @cached_property
    def support_count(self) -> int:
        """How many more logits are read, to normalise the targets over their support."""
        return 0 if self.support is None else int(np.count_nonzero(self.support != IGNORE))

    @cached_property
    def pool(self) -> tuple[float, int] | None:
        """The temperature and top-k of this request's softmax.

        The head projects the requests of one pool together, so a row that they share is projected
        once. It is `None` for a request that needs no softmax. It is also `None` for one that
        wants the logits of every position, whose other outputs come from those logits.
        """
        if self.logits and self.output_mask is None:
            return None
        wants_softmax = self.targets is not None or self.entropy or self.top_k
        return (self.temperature, self.top_k) if wants_softmax else None

    @cached_property
    def pooled_bits(self) -> int:
        """The positions that are projected for a target, an entropy or a top-k, as a bit set.

        Bit `i` stands for position `i`. The memory model takes unions of these over shared
        prefixes for every plan that it tries, and Python's integers do that quickly.
        """
        return self._bits(self.scored) | (self._bits(self.returned) if self.top_k else 0)

    @cached_property
    def projected_bits(self) -> int:
        """The bit set of all projected positions: `pooled_bits`, and those that return logits."""
        return self.pooled_bits | (self._bits(self.returned) if self.logits else 0)

    @cached_property
    def kinds(self) -> str:
        """Which outputs are wanted, whatever their sizes, as in "targets+entropy".

        Profiles store this in their keys, so the names and their order must not change.
        """
        wanted = {
            "targets": self.targets is not None,
            "top_k": self.top_k,
            "logits": self.logits,
            "hidden_states": self.hidden_states,
            "entropy": self.entropy,
            "router_logits": self.router_logits,
            "scores": self.scores,
        }
        names = [name for name, is_wanted in wanted.items() if is_wanted]
        return "+".join([*names, *self.statistics])

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The length, the targets (ignored ones too), the scored and returned positions, and k.

        With `kinds`, this is all that the memory of the outputs depends on. The keys of stored
        floors are made of it, so it must stay a plain tuple in this order. A support adds its size.
        """
        target_count = 0 if self.targets is None else self.targets.size
        sizes = self.length, target_count, len(self.scored), len(self.returned), self.top_k
        return sizes if self.support is None else (*sizes, self.support_count)

    @cached_property
    def _same_in_every_part(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in (*self.__dataclass_fields__, "kinds", "pool")}

    def _bits(self, positions: Ints) -> int:
        mask = np.zeros(self.length, bool)
        mask[positions] = True
        return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


@dataclass(frozen=True, eq=False)
class MediaContent:
    """A processor's output for the images, video or audio of a request, without its tokens."""

    values: Mapping[str, Any]  # the model's keywords, with their tensors on the host
    sizes: tuple[tuple[object, ...], ...]  # the name, type and shape of each. Floors' keys have it
    form: bytes  # a digest of those and of all that is not floating-point, such as a grid
    digest: bytes  # of everything

    @property
    def kind(self) -> tuple[str, ...]:
        return tuple(self.values)


@dataclass(frozen=True, eq=False)
class Media:
    """A request's media, and their place in it. A piece of a request has those of the whole."""

    content: MediaContent
    tokens: Ints
    per_token: Mapping[str, NDArray[Any]]  # such as `token_type_ids`. Zeros stand for text
    placeholders: Ints  # the positions that stand for the content, ascending

    @cached_property
    def blocks(self) -> list[range]:
        """The runs of consecutive placeholders."""
        cuts = [0, *(np.flatnonzero(np.diff(self.placeholders) > 1) + 1), len(self.placeholders)]
        return [
            range(self.placeholders[a], self.placeholders[b - 1] + 1) for a, b in pairwise(cuts)
        ]

    @cached_property
    def signature(self) -> bytes:
        """A digest of all that decides whether the content suits its placeholders."""
        digest = hashlib.sha256(self.content.form + repr(list(map(len, self.blocks))).encode())
        digest.update(self.tokens[self.placeholders].tobytes())
        for name, values in self.per_token.items():
            digest.update(f"{name} {np.count_nonzero(values)}".encode())
            digest.update(values[self.placeholders].tobytes())
        return digest.digest()

    @cached_property
    def keys(self) -> Ints:
        """The tokens, with other numbers where equal tokens do not make equal rows. The first row
        of a block has the content and the whole block in its number, since it may see all that."""
        keys = self.tokens.copy()
        for block in self.blocks:
            rows = slice(block.start, block.stop)
            described = (
                values[rows].tobytes() for values in (self.tokens, *self.per_token.values())
            )
            keys[block.start] = _beyond_tokens(self.content.digest, *described)
        for name, values in self.per_token.items():
            marked = np.flatnonzero(values.reshape(len(values), -1).any(1))
            for position in np.setdiff1d(marked, self.placeholders).tolist():
                before, own = keys[position].tobytes(), values[position].tobytes()
                keys[position] = _beyond_tokens(before, name.encode(), own)
        return keys

    def up_to_its_end(self) -> Self:
        """The same media in a request that ends one token after them, or sooner."""
        marked = (np.nonzero(values)[0] for values in self.per_token.values())
        stop = int(max(rows.max(initial=0) for rows in (self.placeholders, *marked))) + 2
        per_token = {name: values[:stop] for name, values in self.per_token.items()}
        return replace(self, tokens=self.tokens[:stop], per_token=per_token)

    def after_at_most(self, count: int) -> Self:
        """The same media in a request that has no more than `count` tokens before them."""
        start = max(0, int(self.placeholders[0]) - count)
        per_token = {name: values[start:] for name, values in self.per_token.items()}
        tokens, placeholders = self.tokens[start:], self.placeholders - start
        return replace(self, tokens=tokens, per_token=per_token, placeholders=placeholders)

    def followed_by(self, text: Ints) -> Self:
        per_token = {
            name: np.concatenate([values, np.zeros((len(text), *values.shape[1:]), values.dtype)])
            for name, values in self.per_token.items()
        }
        return replace(self, tokens=np.append(self.tokens, text), per_token=per_token)


def _beyond_tokens(*parts: bytes) -> int:
    """A number for these bytes that is larger than any token's id."""
    return 2**62 | int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:8]) >> 2


@dataclass(frozen=True, eq=False)
class Request:
    """One `ForwardInput` of a call, with the call's defaults filled in.

    Requests are compared and hashed by identity: two with the same tokens are still two requests,
    and each is the key of its own outputs.

    Attributes:
        item: The position of its item in the call's `inputs`.
        place: Its path inside that item, such as `(1, 0)`. It is empty if it is the item.
        tokens: The input token ids.
        spec: The outputs wanted.
        adapter: The label that `model.adapters` gave to the adapters it runs with.
        grad: Whether it runs with gradients.
        media: Its images, video or audio, if it has any.
    """

    item: int
    place: tuple[int, ...]
    tokens: Ints
    spec: OutputSpec
    adapter: str
    grad: bool
    media: Media | None = None

    def with_part(self, tokens: Ints, spec: OutputSpec) -> Self:
        """A request like this one, for some of its tokens."""
        return _made_of(type(self), vars(self), tokens=tokens, spec=spec)

    @property
    def keys(self) -> Ints:
        """Requests share a row only if these are equal up to it."""
        return self.tokens if self.media is None else self.media.keys[: len(self.tokens)]

    @property
    def encoding_key(self) -> tuple[str, bool, bytes]:
        """Requests with one of these share the encoding of their media."""
        assert self.media is not None
        return self.adapter, self.grad, self.media.content.digest
