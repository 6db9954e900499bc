"""The memory of `map_logits`, from real allocations."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from tests.architectures import build
from tests.logit_map.test_values import ROWS, SMALL_TILES, WIDTH, kl, log_sum, sample
from tests.reference import tokens, with_lora
from trainer_rank import ForwardInput, PeakTracker, TrainerRank
from trainer_rank.testing import cpu_memory_limit

MIB = 2**20


def test_forward_kl_over_a_real_vocabulary_takes_under_64_mib():
    student, teacher = (build("llama", seed, vocab_size=49_152) for seed in (0, 1))
    hidden, taught = sample(400, WIDTH).requires_grad_(), sample(400, WIDTH, seed=1)
    rank, head = TrainerRank(student), teacher.lm_head.requires_grad_(False)
    with PeakTracker("cpu") as tracker:
        loss = rank.map_logits(lambda x, h: kl(x, head(h)), hidden, taught).sum()
        assert tracker.current_bytes < MIB / 16
        loss.backward()
    assert 16 * MIB < tracker.peak_bytes < 48 * MIB


@pytest.mark.parametrize("copies", [1, 8])
@pytest.mark.parametrize("limit", ["budget", "device"])
def test_tiles_are_sized_by_fn_and_by_what_is_left(limit, copies):
    rank = TrainerRank(build("llama", vocab_size=4096).requires_grad_(False))
    hidden = sample(200, WIDTH).requires_grad_()
    rank.map_logits(log_sum, hidden[:1])
    rank.memory_budget = 16 * MIB if limit == "budget" else None
    with cpu_memory_limit(4 * MIB if limit == "device" else 2**30), PeakTracker("cpu") as tracker:
        rank.map_logits(
            lambda x: sum(log_sum(x * i) for i in range(copies)), hidden
        ).sum().backward()
    assert 1.5 * MIB < tracker.peak_bytes < 2.2 * MIB


def test_a_loop_stays_in_its_budget_and_its_micro_batches_do_not_shrink():
    rank = TrainerRank(with_lora(build("llama", vocab_size=4096)), memory_budget=3 * MIB)
    requests = [ForwardInput(input_tokens=tokens(40, i), hidden_states=True) for i in range(24)]
    counts = []
    for _ in range(3):
        counts.append(0)
        with PeakTracker("cpu") as tracker:
            for batch in rank.forward_micro_batches(requests):
                hidden = torch.cat([output.hidden_states for output in batch.outputs])
                rank.map_logits(log_sum, hidden).sum().backward()
                counts[-1] += 1
        assert tracker.peak_bytes <= 3 * MIB
    assert 1 < counts[2] <= counts[1] <= len(requests) / 3


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "autocast", "hooked"])
def test_a_trained_head_has_one_gradient_and_no_temporary_of_its_size(kind):
    model = build("llama", vocab_size=2**16)
    model, head = model.bfloat16() if kind == "bfloat16" else model, model.lm_head
    if kind == "hooked":
        head.register_forward_hook(lambda *_: None)
    rank, hidden = TrainerRank(model), sample(12, WIDTH).to(head.weight.dtype)
    with torch.autocast("cpu", torch.bfloat16, kind == "autocast"):
        rank.map_logits(log_sum, hidden[:1])
        rank.memory_budget = 8 * MIB
        with Calls(head.weight.shape) as calls:
            rank.map_logits(log_sum, hidden).sum().backward()
    assert calls.allocated == [torch.float32, *([torch.bfloat16] if kind == "bfloat16" else [])]


class Calls(TorchDispatchMode):
    """Notes the new tensors of one shape, and counts the values that the host reads."""

    def __init__(self, shape=()):
        super().__init__()
        self.shape, self.allocated, self.reads = sorted(shape), [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.reads += func is torch.ops.aten._local_scalar_dense.default
        is_new = torch.is_tensor(result) and func._schema.returns[0].alias_info is None
        if is_new and sorted(result.shape) == self.shape:
            self.allocated.append(result.dtype)
        return result


def test_more_tiles_do_not_wait_for_the_device_more_often():
    rank, reads = TrainerRank(build("llama"), memory_budget=SMALL_TILES), []
    for rows in (5, 5, 2 * ROWS):
        with Calls() as calls:
            rank.map_logits(log_sum, sample(rows, WIDTH)).sum().backward()
        reads.append(calls.reads)
    assert 0 < reads[1] == reads[2]


@pytest.mark.parametrize("partial", [False, True])
def test_no_tiles_logits_survive_into_the_next(partial):
    model, seen = build("llama"), []
    rank, weight = (
        TrainerRank(model, memory_budget=SMALL_TILES),
        torch.ones((), requires_grad=True),
    )
    hidden = sample(ROWS, WIDTH).requires_grad_()

    def none_is_alive(*_):
        assert all(storage.expired() for storage in seen)

    def fn(logits):
        seen.append(StorageWeakRef(logits.untyped_storage()))
        return (logits.square() * weight)[:, 0]  # a view of something vocabulary-wide

    model.lm_head.register_forward_pre_hook(none_is_alive)
    loss = rank.map_logits(fn, hidden).sum()
    none_is_alive()
    forwards = len(seen)
    torch.autograd.grad(loss, weight if partial else hidden, retain_graph=partial)
    assert len(seen) > forwards + 1
