"""One micro-batch, from its admission until its record is written."""

import time
from dataclasses import asdict

from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.memory.monitor import MemoryMonitor
from trainer_rank.outputs import MicroBatchStats
from trainer_rank.planning.plan import Plan

Miss = dict[str, object]


class MicroBatchRecord:
    """A micro-batch of empty items has no `cost`, and gets no `monitor`."""

    def __init__(self, plan: Plan, available_bytes: int, cost: MemoryModel | None = None) -> None:
        self.plan, self.cost = plan, cost
        self.monitor: MemoryMonitor | None = None
        self.misses: list[Miss] = []  # its own, and those of the plans it replaces
        self.stats = MicroBatchStats(
            logical_tokens=sum(int(child.tree.lengths.sum()) for child in plan.children),
            packed_tokens=sum(child.tree.rows for child in plan.children),
            subforward_count=len(plan.children),
            replayed_count=sum(child.replayed for child in plan.children),
            estimated_required_bytes=plan.required_bytes,
            floor_bytes=plan.estimate.floor_bytes,
            available_bytes=available_bytes,
            cold_start=cost is not None and cost.is_cold(plan.children),
        )
        self._started = time.perf_counter()

    def missed(self, finished_children: int, error: str) -> None:
        self.misses.append(
            {
                "estimated_required_bytes": self.plan.required_bytes,
                "packed_tokens": self.stats.packed_tokens,
                "finished_children": finished_children,
                "error": error,
            }
        )

    def record(self) -> dict[str, object]:
        estimate = self.plan.estimate
        return {
            "items": len(self.plan.items),
            **asdict(self.stats),
            "predicted_bytes": estimate.peak_bytes,
            "output_bytes": estimate.output_bytes,
            "gradient_bytes": estimate.gradient_bytes,
            "caller_bytes": estimate.caller_bytes,
            "peak_bytes": self.monitor and self.monitor.peak_bytes,
            "limited_by": self.plan.limited_by,
            "seconds": time.perf_counter() - self._started,
            "misses": self.misses,
        }
