"""Carries the profiles of a trainer's roles in its checkpoints.

Plans follow from the profile, and dropout's draws follow from the plans. So a resumed run equals
the uninterrupted one only if it knows what that one knew. Each process learns from its own batches,
and has its own file, as it has for its random state.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainer_rank.rank import TrainerRank, profile_store_of


class CheckpointedProfiles:
    """Writes and reads this process's file, which has a profile under the name of each role.

    A role is made at its first use, which may come after later checkpoints, and after
    `save_total_limit` has deleted this one. So the file is read at once, and each profile waits
    here for its role. Trouble with the file is a warning, since the run only has to measure again.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._waiting: dict[str, Any] = {}
        self._source: Path | None = None

    def save(self, checkpoint: str, process: int, ranks: Mapping[str, TrainerRank]) -> None:
        learned = {role: profile_store_of(rank).snapshot() for role, rank in ranks.items()}
        path = _file_in(checkpoint, process)
        try:
            path.write_text(json.dumps(learned | self._waiting, separators=(",", ":")) + "\n")
        except OSError as error:
            self._warn(f"The profiles in {path} cannot be written ({error.strerror}).")

    def load(self, checkpoint: str, process: int) -> None:
        """A checkpoint without the file, such as the stock trainer's, is like a first start."""
        self._source, self._waiting = _file_in(checkpoint, process), {}
        try:
            stored = json.loads(self._source.read_bytes())
        except FileNotFoundError:
            return
        except OSError as error:
            self._warn(f"The profiles in {self._source} cannot be read ({error.strerror}).")
            return
        except (ValueError, RecursionError):
            stored = None
        if isinstance(stored, dict):
            self._waiting = stored
        else:
            self._warn(f"The profiles in {self._source} are damaged. None of them is used.")

    def restore(self, role: str, rank: TrainerRank) -> None:
        """Gives the role its profile, if one is waiting."""
        if role in self._waiting:
            snapshot = self._waiting.pop(role)
            profile_store_of(rank).restore(snapshot, f"of the {role} in {self._source}")


def _file_in(checkpoint: str, process: int) -> Path:
    return Path(checkpoint, f"memory_profiles_{process}.json")
