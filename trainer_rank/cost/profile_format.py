"""A profile as JSON. docs/files.md describes it; every released version must stay readable."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer_rank.cost.bounds import Bounds
from trainer_rank.cost.floors import Floor, Floors, LossMemory
from trainer_rank.cost.profile import LossProfile, ModelProfile, Profile
from trainer_rank.cost.scaling import Peaks, ProbeInfo, Scaling, Shape
from trainer_rank.utils.digest import digest

FORMAT = "trainer_rank profile"
VERSION = 2
_LAWS_IN_VERSION_1 = 10


class UnusableProfileError(Exception):
    """Its message completes "The profile ..."."""


def encode(profile: Profile, key: Mapping[str, str]) -> bytes:
    learned = {
        "models": {name: _encode_model(memory) for name, memory in profile.models.items()},
        "callers": [
            {"mix": sorted(signature), "loss": list(loss.seen), "backward": list(backward.seen)}
            for signature, (loss, backward) in profile.losses.items()
        ],
        "floors": profile.floors.oldest_first(),
    }
    header = {"format": FORMAT, "version": VERSION, "key": key, "checksum": _checksum(learned)}
    return json.dumps(header | {"learned": learned}, separators=(",", ":")).encode() + b"\n"


def decode(data: bytes, key: Mapping[str, str], max_floors: int) -> Profile:
    """With the `max_floors` most recently used floors."""
    try:
        stored = json.loads(data)
    except (ValueError, RecursionError):
        raise UnusableProfileError("is cut short, or is not JSON") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise UnusableProfileError("was not written by trainer_rank")
    if stored.get("version") not in range(1, VERSION + 1):
        raise UnusableProfileError(
            f"has format version {stored.get('version')!r}, and the newest that this release of "
            f"trainer_rank reads is {VERSION}"
        )
    learned, theirs = stored.get("learned"), stored.get("key")
    if stored.get("checksum") != _checksum(learned) or not isinstance(theirs, dict):
        raise UnusableProfileError("is damaged: its contents do not match its checksum")
    if theirs != key:
        differing = [name for name in {**theirs, **key} if theirs.get(name) != key.get(name)]
        changes = (f"{name} {theirs.get(name)} (now {key.get(name)})" for name in differing)
        raise UnusableProfileError(f"is stale: it was measured with {', '.join(changes)}")

    assert learned is not None
    if stored["version"] == 1:
        _add_blocked_rows(learned)
    floors = learned["floors"][-max_floors:]
    return Profile(
        floors=Floors(
            Floor(name, item, peak, LossMemory(*share)) for name, item, peak, share in floors
        ),
        models={name: _decode_model(one) for name, one in learned["models"].items()},
        losses={
            frozenset(one["mix"]): LossProfile(Bounds(one["loss"]), Bounds(one["backward"]))
            for one in learned["callers"]
        },
    )


def _add_blocked_rows(learned: dict[str, Any]) -> None:
    """Version 1 has no coefficient for that law."""
    for model in learned["models"].values():
        for moments in model["envelopes"].values():
            for moment in moments:
                moment.insert(_LAWS_IN_VERSION_1, 0.0)


def _checksum(learned: object) -> str:
    return digest(json.dumps(learned, sort_keys=True))


def _encode_model(memory: ModelProfile) -> dict[str, Any]:
    measured = memory.scaling
    moments = (envelope.tolist() for envelope in measured.peak_candidates)
    return {
        "probed": measured.probed,
        "chunk_rows": measured.chunk_rows,
        "kernels": measured.attention_calls,
        "envelopes": dict(zip(Peaks._fields, moments, strict=True)),
        "facts": measured.info._asdict(),
        "forward_excess": list(memory.forward_excess.seen),
        "retained_excess": list(memory.retained_excess.seen),
        "mixes_seen": sorted(map(sorted, memory.signatures_seen)),
    }


def _decode_model(stored: dict[str, Any]) -> ModelProfile:
    measured = Scaling(
        probed=Shape(*stored["probed"]),
        chunk_rows=stored["chunk_rows"],
        attention_calls=tuple(map(tuple, stored["kernels"])),
        peak_candidates=tuple(
            np.array(stored["envelopes"][name], np.float64) for name in Peaks._fields
        ),
        info=ProbeInfo(**stored["facts"]),
    )
    corrections = Bounds(stored["forward_excess"]), Bounds(stored["retained_excess"])
    return ModelProfile(
        measured, *corrections, set(map(frozenset, stored["mixes_seen"])), saved=True
    )
