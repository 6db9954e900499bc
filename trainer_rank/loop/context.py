"""What outlives a call."""

from dataclasses import dataclass

from trainer_rank.carry.offload import Offload
from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.loop.log import Log
from trainer_rank.planning.tree import PackingOptions
from trainer_rank.profiling.profiler import Profiler
from trainer_rank.profiling.self_checks import SelfChecks
from trainer_rank.utils.messages import WarnOnce


@dataclass(frozen=True)
class Context:
    """The settings of one `TrainerRank`, and all that its calls have learned so far."""

    packing: PackingOptions
    oom_retries: int
    offload: Offload
    log: Log
    store: ProfileStore
    self_checks: SelfChecks
    profiler: Profiler
    warn_once: WarnOnce
