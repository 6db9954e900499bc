"""The file behind `profile=`, which several processes may share."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from filelock import FileLock

from trainer_rank.cost.floors import MAX_FLOORS
from trainer_rank.cost.profile import Profile
from trainer_rank.cost.profile_format import UnusableProfileError, decode, encode
from trainer_rank.utils.digest import digest

# Fewer than a table holds, so that a full table does not outlive its process.
LOADED_FLOORS = MAX_FLOORS // 2
_LOCK_SECONDS = 30


class ProfileStore:
    """Holds the profile that is in use, and keeps it in step with the file if there is one."""

    def __init__(self, path: Path | None, warn: Callable[[str], None]) -> None:
        self.profile = Profile()
        self._path, self._warn = path, warn
        self._file: ProfileFile | None = None

    def load(self, identity: Callable[[], Mapping[str, str]]) -> None:
        """Reads the file at the first call, and again when the model's `identity` has changed,
        as it does when the model moves to another type or device."""
        if self._path is None:
            return
        key = identity()
        if self._file is None or self._file.key != key:
            self.save()
            self._file = ProfileFile(self._path, key, self._warn)
            self.profile = self._file.load()

    def save(self) -> None:
        if self._file is not None:
            self._file.save(self.profile)

    def reset(self) -> None:
        self.profile = Profile()
        if self._file is not None:
            self._file.reset()


class ProfileFile:
    """A file that cannot be used is never written to. What is learned then goes to one beside it,
    named after the key. Trouble with either is a warning: it must not end a training run."""

    def __init__(self, path: Path, key: Mapping[str, str], warn: Callable[[str], None]) -> None:
        self.key = key
        self._warn = warn
        beside = path.with_name(f"{path.stem}.{digest(sorted(key.items()))[:8]}{path.suffix}")
        self._paths = [path, beside]  # the first is in use

    def load(self) -> Profile:
        return self._read(LOADED_FLOORS)

    def save(self, profile: Profile) -> None:
        """Adds what `profile` has learned since it was loaded or saved to what is there now."""
        if profile.has_unsaved and self._update(profile.add_unsaved_to):
            profile.mark_saved()

    def reset(self) -> None:
        self._update(Profile.clear)

    def _read(self, max_floors: int) -> Profile:
        problems, profile = [], None
        while self._paths:
            try:
                data = self._paths[0].read_bytes()
                profile = decode(data, self.key, max_floors) if data else None
                break
            except FileNotFoundError:
                break
            except OSError as error:
                problems.append(f"{self._paths.pop(0)} cannot be read ({error.strerror})")
            except UnusableProfileError as error:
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
                    _replace(path, encode(stored, self.key))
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
