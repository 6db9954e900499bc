"""The file behind `profile=`, which several processes may share. docs/api.md has its format.

Every released version must stay readable, and `tests/samples` has one of each. The names in the
file are its own, so that renaming a field in the code cannot change it.
"""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from trainer_rank.cost.bounds import UNKNOWN, Bounds, Corrections, Observation
from trainer_rank.cost.loss_profile import LossMemory, LossProfile, OutputSignature, Overrun
from trainer_rank.cost.profile import MAX_FLOORS, Floor, Floors, ModelProfile, Profile
from trainer_rank.cost.scaling import ProbeInfo, Scaling, Shape
from trainer_rank.utils.keys import digest

_FORMAT = "trainer_rank profile"
_VERSION = 3
_TERMS_IN_VERSION_1 = 10
_LOSS_SIZES_IN_VERSION_3 = 10  # and one for each entry, if the signature has several
# Fewer than a table holds, so that a full table does not outlive its process.
_LOADED_FLOORS = MAX_FLOORS // 2
_LOCK_SECONDS = 30
# The file's names for the fields of `Peaks`, in their order.
_PEAKS = (
    "forward",
    "retained",
    "replayed_forward",
    "replayed_retained",
    "backward",
    "first_backward",
    "backward_alone",
)

_Json = dict[str, Any]


class ProfileStore:
    """Holds the profile that is in use, and keeps it in step with the file if there is one.

    A file that cannot be used is never written to. What is learned then goes to one beside it,
    named after the key. Trouble with either is a warning: it must not end a training run.
    """

    def __init__(self, path: Path | None, warn: Callable[[str], None]) -> None:
        self.profile = Profile()
        self._path, self._warn = path, warn
        self._key: Mapping[str, str] = {}
        self._paths: list[Path] = []  # those that may be usable. The first is in use

    def load(self, identity: Callable[[], Mapping[str, str]]) -> None:
        """Reads the file at the first call, and again when the model's `identity` has changed,
        as it does when the model moves to another type or device."""
        if self._path is None:
            self._key = self._key or identity()
            return
        path, key = self._path, identity()
        if key != self._key:
            self.save()
            beside = path.with_name(f"{path.stem}.{digest(sorted(key.items()))[:8]}{path.suffix}")
            self._key, self._paths = key, [path, beside]
            self.profile = self._read(_LOADED_FLOORS)

    def save(self) -> None:
        """Adds what has been learned since the last load or save to what the file has now."""
        if self._paths and self.profile.has_unsaved and self._update(self.profile.add_unsaved_to):
            self.profile.mark_saved()

    def reset(self) -> None:
        self.profile = Profile()
        self._update(Profile.clear)

    def snapshot(self) -> _Json:
        """The whole profile as it is now, in the file's format."""
        return _encode(self.profile, self._key)

    def restore(self, snapshot: object, name: str) -> None:
        """Goes back to a snapshot, or warns that the profile of this `name` cannot be used.

        Later overruns stay, so that what ended a run does not recur. None of the snapshot counts as
        newly learned, so the file loses nothing to it and counts nothing twice.
        """
        try:
            restored = _decode(snapshot, self._key, MAX_FLOORS)
        except _UnusableProfileError as error:
            self._warn(f"The profile {name} {error}. None of it is used.")
            return
        self.save()
        restored.take_overruns_from(self.profile)
        restored.mark_saved()
        self.profile = restored

    def _read(self, max_floors: int) -> Profile:
        problems, profile = [], None
        while self._paths:
            try:
                data = self._paths[0].read_bytes()
                profile = _decode(_parse(data), self._key, max_floors) if data else None
                break
            except FileNotFoundError:
                break
            except OSError as error:
                problems.append(f"{self._paths.pop(0)} cannot be read ({error.strerror})")
            except _UnusableProfileError as error:
                problems.append(f"{self._paths.pop(0)} {error}")
        if problems and profile is None:
            kept = f"goes to {self._paths[0]}" if self._paths else "is not saved"
            self._warn(
                f"The profile {', and '.join(problems)}. It is left as it is, and none of it is "
                f"used. What is learned {kept}."
            )
        return profile or Profile()

    def _update(self, change: Callable[[Profile], None]) -> bool:
        if not self._paths:
            return False
        path = self._paths[0]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS):
                stored = self._read(MAX_FLOORS)
                if self._paths[:1] == [path]:
                    change(stored)
                    text = json.dumps(_encode(stored, self._key), separators=(",", ":"))
                    _replace(path, text.encode() + b"\n")
                    return True
        except OSError as error:  # a lock's timeout is one
            self._warn(f"The profile {path} cannot be written ({error.strerror or error}).")
            return False
        return self._update(change)  # another process took the file for another key


def _replace(path: Path, data: bytes) -> None:
    """A reader, or a crash, finds the old file or the new one. The lock guards the draft's name."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class _UnusableProfileError(Exception):
    """Its message completes "The profile ..."."""


def _encode(profile: Profile, key: Mapping[str, str]) -> _Json:
    learned = {
        "models": {name: _encode_model(model) for name, model in profile.models.items()},
        "losses": [_encode_loss(*entry) for entry in profile.losses.items()],
        "floors": profile.floors.oldest_first(),
    }
    header = {"format": _FORMAT, "version": _VERSION, "key": key, "checksum": _checksum(learned)}
    return header | {"learned": learned}


def _parse(data: bytes) -> object:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise _UnusableProfileError("is cut short, or is not JSON") from None


def _decode(stored: object, key: Mapping[str, str], max_floors: int) -> Profile:
    """Reads a file of any version, and keeps its `max_floors` most recently used floors."""
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise _UnusableProfileError("was not written by trainer_rank")
    if stored.get("version") not in range(1, _VERSION + 1):
        raise _UnusableProfileError(
            f"has format version {stored.get('version')!r}, and the newest that this release of "
            f"trainer_rank reads is {_VERSION}"
        )
    learned, theirs = stored.get("learned"), stored.get("key")
    if stored.get("checksum") != _checksum(learned) or not isinstance(theirs, dict):
        raise _UnusableProfileError("is damaged: its contents do not match its checksum")
    if theirs != key:
        differing = [name for name in {**theirs, **key} if theirs.get(name) != key.get(name)]
        changes = (f"{name} {theirs.get(name)} (now {key.get(name)})" for name in differing)
        raise _UnusableProfileError(f"is stale: it was measured with {', '.join(changes)}")

    assert learned is not None
    if stored["version"] == 1:
        _add_scratch_term(learned)
    if stored["version"] <= 2:
        _add_loss_sizes(learned)
    floors = learned["floors"][-max_floors:]
    return Profile(
        floors=Floors(
            Floor(name, item, peak, LossMemory(*loss)) for name, item, peak, loss in floors
        ),
        models={name: _decode_model(model) for name, model in learned["models"].items()},
        losses={frozenset(loss["signature"]): _decode_loss(loss) for loss in learned["losses"]},
    )


def _checksum(learned: object) -> str:
    return digest(json.dumps(learned, sort_keys=True))


def _encode_observations(bounds: Bounds) -> list[list[int]]:
    return [[*sizes, nbytes] for sizes, nbytes in bounds.seen]


def _decode_observations(rows: list[list[int]]) -> list[Observation]:
    return [Observation(tuple(sizes), nbytes) for *sizes, nbytes in rows]


def _encode_loss(signature: OutputSignature, loss: LossProfile) -> _Json:
    stored: _Json = {
        "signature": sorted(signature),
        "loss": _encode_observations(loss.loss),
        "padded": _encode_observations(loss.padded),
        "backward": _encode_observations(loss.backward),
        "after_backward": _encode_observations(loss.after_backward),
        "leftover": _encode_observations(loss.leftover),
        "overruns": [[sizes, memory, assumed] for sizes, memory, assumed in loss.overruns],
    }
    if loss.repeats_backward:
        stored["repeats_backward"] = True
    if loss.retains_graph:
        stored["retains_graph"] = True
    if loss.cached_bytes:
        stored["cached_bytes"] = loss.cached_bytes
    return stored


def _decode_loss(stored: _Json) -> LossProfile:
    return LossProfile(
        loss=Bounds(_decode_observations(stored["loss"])),
        padded=Bounds(_decode_observations(stored["padded"])),
        backward=Bounds(_decode_observations(stored["backward"])),
        after_backward=Bounds(_decode_observations(stored["after_backward"])),
        leftover=Bounds(_decode_observations(stored["leftover"])),
        repeats_backward=stored.get("repeats_backward", False),
        retains_graph=stored.get("retains_graph", False),
        cached_bytes=stored.get("cached_bytes", 0),
        overruns=[
            Overrun(tuple(sizes), LossMemory(*memory), assumed_bytes)
            for sizes, memory, assumed_bytes in stored["overruns"]
        ],
    )


def _encode_model(model: ModelProfile) -> _Json:
    scaling, info = model.scaling, model.scaling.info
    candidates = (moments.tolist() for moments in scaling.peak_candidates)
    stored: _Json = {
        "probed": scaling.probed,
        "chunk_rows": scaling.block_rows,
        "varlen": scaling.varlen,
        "kernels": scaling.attention_calls,
        "envelopes": dict(zip(_PEAKS, candidates, strict=True)),
        "retained_from_layers": scaling.retained_from_layers,
        "facts": {
            "gradients": info.gradients,
            "hidden_width": info.hidden_width,
            "hidden_dtype": info.hidden_dtype,
            "head_chunk": info.head_tile,
        },
        "forward_excess": _encode_observations(model.forward_excess),
        "retained_excess": _encode_observations(model.retained_excess),
        "mixes_seen": sorted(map(sorted, model.signatures_seen)),
    }
    for optional in ("varlen", "retained_from_layers"):
        if not stored[optional]:
            del stored[optional]
    return stored


def _decode_model(stored: _Json) -> ModelProfile:
    facts = stored["facts"]
    scaling = Scaling(
        probed=Shape(*stored["probed"]),
        block_rows=stored["chunk_rows"],
        attention_calls=tuple(map(tuple, stored["kernels"])),
        peak_candidates=tuple(np.array(stored["envelopes"][name], np.float64) for name in _PEAKS),
        info=ProbeInfo(
            gradients=facts["gradients"],
            hidden_width=facts["hidden_width"],
            hidden_dtype=facts["hidden_dtype"],
            head_tile=facts["head_chunk"],
        ),
        retained_from_layers=tuple(map(tuple, stored.get("retained_from_layers", ()))),
        varlen=stored.get("varlen", False),
    )
    return ModelProfile(
        scaling,
        forward_excess=Corrections(_decode_observations(stored["forward_excess"])),
        retained_excess=Corrections(_decode_observations(stored["retained_excess"])),
        signatures_seen=set(map(frozenset, stored["mixes_seen"])),
        saved=True,
    )


def _add_scratch_term(learned: _Json) -> None:
    """From version 1 to 2, which has one more scaling term."""
    for model in learned["models"].values():
        for candidates in model["envelopes"].values():
            for candidate in candidates:
                candidate.insert(_TERMS_IN_VERSION_1, 0.0)


def _add_loss_sizes(learned: _Json) -> None:
    """From version 2 to 3, which holds a loss against more sizes than the first three."""

    def measured(rows: list[list[int]]) -> list[list[int]]:
        """Version 2 aged a table by adding rows of ones that took nothing."""
        return [row for row in rows if row != [1] * (len(row) - 1) + [0]]

    for model in learned["models"].values():
        for name in ("forward_excess", "retained_excess"):
            model[name] = measured(model[name])
    learned["losses"] = []
    for old in learned.pop("callers"):
        signature = frozenset(old["mix"])
        size_count = _LOSS_SIZES_IN_VERSION_3 + (len(signature) if len(signature) > 1 else 0)
        loss = _encode_loss(signature, LossProfile())
        for name in ("loss", "backward"):
            for total, item, request, nbytes in measured(old[name]):
                # Assuming that it had no padding is the cautious reading for a loss that pads.
                sizes = [total, item, request, total]
                sizes += [UNKNOWN] * (size_count - len(sizes))
                loss[name].append([*sizes, nbytes])
        learned["losses"].append(loss)
