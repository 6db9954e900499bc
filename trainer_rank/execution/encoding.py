"""Runs the encoders for a micro-batch's media, before its first child.

Each distinct content is encoded once for every adapter and gradient mode, however many requests and
children read it. Backward sums the features' gradients from all of those, and reaches the encoders
last. The media are on the device only while they are encoded.
"""

from collections.abc import Iterable, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from trainer_rank.execution.replay import Replays
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checkpointing import (
    checkpointing_layers,
    recomputing_under,
    rows_to_compare,
)
from trainer_rank.model.media.encoding import Encoding, encode
from trainer_rank.model.media.pieces import Pieces
from trainer_rank.planning.plan import EncoderPlan, requests_to_encode
from trainer_rank.requests import Request
from trainer_rank.utils.patching import Args, Function, Kwargs, Patch, call_patched, last_hook
from trainer_rank.utils.precision import gradient_mode


class CutFeature(NamedTuple):
    """A feature with its graph, and the leaf that the children read in its place."""

    key: object  # the requests' `encoding_key`
    feature: torch.Tensor
    leaf: torch.Tensor


class Encodings:
    """The encodings of some requests' media.

    Args:
        divisible: The towers that may be called for one image at a time.
        replays: Is needed unless `plan` keeps the activations.
        more: Patches to apply besides the usual ones.
    """

    def __init__(
        self,
        model: CausalLM,
        requests: Iterable[Request],
        plan: EncoderPlan,
        divisible: Set[nn.Module],
        replays: Replays | None,
        more: Sequence[Patch] = (),
    ) -> None:
        self._by_content: dict[object, Encoding] = {}
        patches: dict[str, list[Patch]] = {}  # by adapter
        for request in requests_to_encode(requests):
            assert request.media is not None
            if request.adapter not in patches:
                patches[request.adapter] = [*_patches(model, request.adapter, plan), *more]
            is_replayed = request.grad and plan is not EncoderPlan.KEPT
            run = _TowerRunner(
                patches[request.adapter], divisible, replays if is_replayed else None
            )
            arguments = model.front_end, request.media.up_to_its_end(), model.device, run
            with gradient_mode(request.grad):
                encoding = call_patched(patches[request.adapter], encode, *arguments)[0]
            self._by_content[request.encoding_key] = encoding

    def of(self, request: Request) -> Encoding:
        return self._by_content[request.encoding_key]

    def trained_features(self) -> list[torch.Tensor]:
        encodings = self._by_content.values()
        return [part for encoding in encodings for part in encoding.features if part.requires_grad]

    def cut_from_the_encoders(self) -> list[CutFeature]:
        """Makes the children's backwards stop at the features, and leave their gradients there."""
        cuts: list[CutFeature] = []

        def cut(key: object, feature: torch.Tensor) -> torch.Tensor:
            if not feature.requires_grad:
                return feature
            cuts.append(CutFeature(key, feature, feature.detach().requires_grad_()))
            return cuts[-1].leaf

        for key, encoding in self._by_content.items():
            self._by_content[key] = encoding.with_features(partial(cut, key))
        return cuts


class _TowerRunner:
    def __init__(
        self, patches: Sequence[Patch], divisible: Set[nn.Module], replays: Replays | None
    ) -> None:
        self._patches, self._divisible, self._replays = patches, divisible, replays

    def __call__(self, tower: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> Any:
        pieces = Pieces.of(args, kwargs) if tower in self._divisible else None
        if pieces is None:
            return self._run(call, args, kwargs)
        return pieces.one_by_one(lambda *arguments: self._run(call, *arguments))

    def _run(self, call: Function, args: Args, kwargs: Kwargs) -> Any:
        if self._replays is None:
            return call(*args, **kwargs)
        patches = self._patches
        first: list[Any] | None = []

        def forward() -> list[torch.Tensor]:
            output = call_patched(patches, call, *args, **kwargs)
            if first is not None:
                first.append(output)
            return rows_to_compare(output)

        self._replays.run(forward, keep=False, parts=1)
        assert first is not None
        [output], first = first, None
        return output


def _patches(model: CausalLM, adapter: str, plan: EncoderPlan) -> list[Patch]:
    """The towers' own checkpointing is off, since the plan decides what they keep."""
    patches = [*model.snapshot(adapter, packed=False), *model.without_checkpointing()]
    patches += [last_hook(table, _without_a_graph) for table in model.front_end.patch_embeddings]
    if plan is EncoderPlan.RECOMPUTED:
        patches += checkpointing_layers(model.front_end.layers, patches, model.device)
        patches = [*patches, *recomputing_under(patches, (), model.device)]
    return patches


def _without_a_graph(_module: object, _args: object, output: Any) -> Any:
    """`enable_input_require_grads()` would make even a frozen tower build a graph."""
    is_marked = isinstance(output, torch.Tensor) and output.is_leaf and output.requires_grad
    return output.detach() if is_marked else None
