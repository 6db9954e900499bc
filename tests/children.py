"""Runs and predicts children that a test has laid out itself, in place of the planner's."""

from contextlib import closing

from tests.reference import coupled_loss
from trainer_rank import PeakTracker
from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.inputs import Unset
from trainer_rank.loop.request_batch import RequestBatch
from trainer_rank.memory.tracker import MemoryMonitor
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import floating_tensors
from trainer_rank.planning.plan import Child
from trainer_rank.planning.tree import PackingOptions, PrefixIndex
from trainer_rank.profiling.profiler import Profiler
from trainer_rank.profiling.self_checks import SelfChecks

AMPLE = 2**32


class OneChild:
    """An item as one child. The keywords of each method are the fields of `Child`."""

    def __init__(self, module, item, profile=None, recompute="auto"):
        self.model, self.warnings = CausalLM(module, recompute), []
        [self.requests] = RequestBatch.read(self.model, [item], Unset, None).items
        self.runner = SelfChecks(self.warnings.append).runner(self.model, AMPLE)
        packing = PackingOptions(self.runner.packed)
        [self.tree] = PrefixIndex(self.requests, packing).trees(self.requests)
        self.store = ProfileStore(profile, self.warnings.append)
        self.store.load(self.model.identity)
        self.profiler = Profiler(self.store, self.warnings.append)

    def memory_model(self):
        keys = {Child(self.tree).key}
        return self.profiler.memory_model(self.runner, keys, self.tree.longest, AMPLE)

    def estimate(self, **fields):
        return self.memory_model().estimate([Child(self.tree, **fields)])

    def forward(self, **fields):
        return self.run_children([Child(self.tree, **fields)])

    def run_children(self, children):
        with closing(MemoryMonitor(self.model.device, lambda: None)) as monitor:
            outputs = self.runner.run(children, monitor)
        return [outputs[request] for request in self.requests]

    def train(self, **fields):
        coupled_loss(outputs := self.forward(**fields)).backward()
        return outputs

    def peak_bytes(self, **fields):
        with PeakTracker(self.model.device) as tracker:
            outputs = self.forward(**fields)
            sum(
                tensor.sum() for output in outputs for tensor in floating_tensors(output)
            ).backward()
        self.model.module.zero_grad()
        return tracker.peak_bytes
