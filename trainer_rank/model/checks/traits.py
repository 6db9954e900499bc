"""What the self-check has found out about a model, and which plans are right for it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainer_rank.carry.carry import StateSize
from trainer_rank.head.protocol import Transform
from trainer_rank.model.logit_transform import LogitTransforms
from trainer_rank.model.tallies import TallyPlace
from trainer_rank.planning.tree import PackingOptions


@dataclass(frozen=True)
class ModelTraits:
    """Each `why` is None while the model passes, and otherwise completes "... because"."""

    transform: Transform  # what the model did to its head's output in the self-check
    transforms: LogitTransforms  # which finds the same for each later forward
    router_row_bytes: int  # of one row's logits from all the routers
    runs_users_code: bool
    padded_block_rows: int  # as padded rows, a recurrent layer pads each sequence to a multiple
    packed_block_rows: int | None = None  # in a tree, it pads each segment to a multiple
    has_varlen_kernel: bool = False  # its scans can take a tree's segments end to end
    why_not_packed: str | None = None
    why_alone: str | None = None  # not even padded rows are right
    why_not_chunked: str | None = None
    why_unchecked: str | None = None  # a long request in chunks, for now
    carried_sizes: tuple[StateSize, ...] | None = None  # until chunks have been tried
    # Past this length, a sequence's results depend on the longest one in its forward.
    length_limit: int | None = None
    tallies: tuple[TallyPlace, ...] = ()
    why_unshared: str | None = None
    draws_for_whole_sequences: bool = False
    trains_other_tensors: bool = False  # such as a steering vector in a hook's closure
    has_two_way_media: bool = False  # among those of the call, whose rows see later ones

    @property
    def packed(self) -> bool:
        return self.why_not_packed is None and self.why_alone is None

    @property
    def can_chunk(self) -> bool:
        return self.packed and not (self.why_not_chunked or self.why_unchecked)

    @property
    def varlen_scans(self) -> bool:
        return self.packed and self.has_varlen_kernel

    @property
    def block_rows(self) -> int | None:
        return self.packed_block_rows if self.packed else self.padded_block_rows

    def restrict(self, wanted: PackingOptions) -> PackingOptions:
        """The user's options, less whatever would not be right for this model."""
        limits = [wanted.rope_length_limit, self.length_limit]
        if self.why_unshared and not self.packed:
            limits.append(0)  # only requests of one length go together, so none is padded
        return replace(
            wanted,
            packed=self.packed,
            keeps_media_whole=self.has_two_way_media,
            share_prefixes=wanted.share_prefixes and self.why_unshared is None,
            max_child_tokens=1 if self.why_alone else wanted.max_child_tokens,
            rope_length_limit=min((limit for limit in limits if limit is not None), default=None),
        )

    def downgrades(self) -> Iterator[str]:
        """What the model goes without, and why. Each sentence lacks its subject."""
        if self.why_alone:
            yield f"runs each request in a forward of its own, because {self.why_alone}."
            return
        if self.why_not_packed:
            yield f"runs as padded rows, without shared prefixes, because {self.why_not_packed}."
        elif self.why_unshared:
            yield f"shares no prefixes, because {self.why_unshared}."
        if self.packed and not self.can_chunk:
            because = self.why_not_chunked or self.why_unchecked
            yield f"runs no request in chunks, because {because}."
        if self.length_limit is not None:
            yield (
                f"runs a request of more than {self.length_limit:,} tokens whole, and only beside "
                "others of its length, because its results depend on the longest in a forward."
            )
