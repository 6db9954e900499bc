"""The keys of a profile: that of the whole file, and those of its probes and floors.

Files store these keys, so a set-up or a plan that has a key must keep it. Otherwise existing
profiles would start cold, and their floors would stop gating their plans. A new feature therefore
adds to a key only where it is in use, which is the reason for every condition in this file.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from trainer_rank.planning.plan import Child, ForwardKey
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Request
from trainer_rank.utils.keys import digest, stable_str

# Entries of a config that loading, saving and trainers change, and that memory does not depend on.
_INCIDENTAL = ("architectures", "dtype", "transformers_version", "use_cache")
_CONFIG_DIGEST_LENGTH = 12


def identity(
    name: str, config: Any, dtypes: Sequence[str], device: torch.device, uses_peft: bool
) -> dict[str, str]:
    """The key of a whole profile. It is readable, so that a warning can say which part differs."""
    entries = {
        key: value
        for key, value in config.to_dict().items()
        if not (key.startswith("_") or key.endswith("_token_id") or key in _INCIDENTAL)
    }
    text = json.dumps(entries, sort_keys=True, default=stable_str)
    libraries = ["torch", "transformers"]
    if uses_peft:
        libraries.append("peft")
    return {
        "model": f"{name} {digest(text)[:_CONFIG_DIGEST_LENGTH]}",
        "dtype": ", ".join(dtypes),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        **{library: str(sys.modules[library].__version__) for library in libraries},
    }


class OwnCheckpointing(NamedTuple):
    """What the model's own settings would checkpoint, if we did not choose the layers.

    A probe or a plan that checkpoints just those layers has no count of layers in its key. It thus
    shares the key with `recompute="model"`, and with files from releases that had only that.
    """

    layers: int | None = 0  # None if it is some layers, and not all
    is_like_ours: bool = True  # whether it is non-reentrant, and so takes the same memory


class _Description(list[object]):
    """A list that makes its `repr` once. All the chunked plans of a tree have it in their keys."""

    @cached_property
    def _text(self) -> str:
        return super().__repr__()

    def __repr__(self) -> str:
        return self._text


@dataclass(frozen=True)
class ProfileKeys:
    """Names the profile's entries for the model as it is now."""

    settings: str  # from `CausalLM.mode`
    packed: bool
    plain_head: bool
    past_window: bool  # whether padded rows are longer than the model's sliding window
    fused_kernels: Sequence[str]
    varlen_scans: bool
    is_hybrid: bool
    own_checkpointing: OwnCheckpointing
    _trees: dict[PrefixTree, tuple[_Description, _Description]] = field(
        default_factory=dict, compare=False, repr=False
    )

    @cached_property
    def mode(self) -> str:
        """A digest of what the model's memory depends on, which every probe and floor has in its
        key. Kernels are left out, because stored floors name none."""
        return digest((self.settings, self.packed, self.plain_head, self.past_window))

    def probe(self, key: ForwardKey, recomputed_layers: int) -> str:
        """The key of the probe for one adapter and gradient mode."""
        kernels = list(self.fused_kernels)
        if self.varlen_scans:
            kernels.append("varlen scans")
        name = self._probe_without_kernels(key, recomputed_layers)
        return digest((name, *kernels)) if kernels else name

    def related_probes(self, key: ForwardKey, recomputed_layers: int) -> set[str]:
        """The other keys that this probe may have in an older file: under the model's own
        checkpointing, without its kernels, or from a release that ran hybrids as padded rows.

        Their figures do not apply, but a loss that was seen with them is still known.
        """
        names = {digest((self.mode, key)), self._probe_without_kernels(key, recomputed_layers)}
        if self.packed and self.is_hybrid:
            for past_window in (False, True):
                padded = replace(self, packed=False, past_window=past_window)
                names.add(digest((padded.mode, key)))
        return names - {self.probe(key, recomputed_layers)}

    def floor(self, children: Sequence[Child], new_gradient_bytes: int) -> str:
        """The key of a plan's floor. It ignores the children's order and the requests' tokens."""
        composition = sorted(map(self._describe_child, children))
        return digest((composition, (self.mode, new_gradient_bytes)))

    def _probe_without_kernels(self, key: ForwardKey, recomputed_layers: int) -> str:
        _, grad = key
        own = self.own_checkpointing
        if not grad or (own.is_like_ours and own.layers == recomputed_layers):
            return digest((self.mode, key))
        return digest((self.mode, key, recomputed_layers))

    def _describe_child(self, child: Child) -> tuple[object, ...]:
        # A chunk's pieces follow from its tree and its place, so only the last names the requests.
        tree = child.tree if child.chunk is None else child.chunk.whole
        requests, shared = self._describe_tree(tree) if child.requests else ([], [])
        replay_level = 2 if child.head_replayed else int(child.replayed)
        parts: list[object] = [requests, replay_level, tree.packed, shared]
        if child.chunk is not None:
            parts.append((child.chunk.index, child.tree.rows, child.offloaded))
        if child.grad and child.recomputed_layers != self.own_checkpointing.layers:
            parts.append(("recomputed", child.recomputed_layers))
        if child.encoder:
            parts.append(("encoder", int(child.encoder)))
        return tuple(parts)

    def _describe_tree(self, tree: PrefixTree) -> tuple[list[object], list[object]]:
        if tree not in self._trees:
            requests = sorted(map(_describe_request, tree.requests))
            self._trees[tree] = _Description(requests), _Description(sorted(tree.shared.tolist()))
        return self._trees[tree]


def item_key(requests: Iterable[Request]) -> str:
    """The key that all the plans of one item, or of the same items split together, have."""
    return digest(sorted(map(_describe_request, requests)))


def _describe_request(request: Request) -> tuple[object, ...]:
    spec = request.spec
    parts = request.place, request.adapter, request.grad, spec.kinds, tuple(spec.sizes)
    if request.media is None:
        return parts
    return *parts, len(request.media.placeholders), repr(request.media.content.sizes)
