"""Under a budget, malloc's unused heap is given back: during the call, and only when it must be."""

import resource

import pytest

from tests.architectures import build
from tests.isolated import run_isolated
from tests.memory.test_free import MIB, process_bytes
from tests.reference import allocate, request, train
from trainer_rank import TrainerRank, native
from trainer_rank.memory.free import RESERVE_BYTES
from trainer_rank.testing import cpu_memory_limit

BUDGET = 16 * MIB
ALLOWED = 2 * BUDGET + RESERVE_BYTES
ITEMS = [request(20, 0)]


class Holes:
    """Frees memory as chunks do: between small blocks that stay, where no tensor fits."""

    def __init__(self):
        self.pins, self.growth_bytes = [], 0

    def __call__(self, *_):
        start, blocks = process_bytes(), []
        for _ in range(1000):
            blocks.append(b"x" * (100 * 1024 + len(self.pins)))
            if len(blocks) % 10 == 0:
                self.pins.append(blocks[-1])
        del blocks
        for _ in range(3):
            allocate(2 * MIB).fill_(1)
        self.growth_bytes = process_bytes() - start


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def growth_in(run):
    """How much of about 100 MiB stays resident, when `run` has the holes made."""
    native.extension().trim_heap()
    run(holes := Holes())
    return holes.growth_bytes


def heap_under_a_budget():
    allocate(24 * MIB)  # once this is freed, glibc takes smaller blocks from its heap
    model = build("llama")
    train(rank := TrainerRank(model, memory_budget=BUDGET), ITEMS)

    def in_a_backward(holes):
        output = rank.forward(ITEMS[0]).target_logprobs
        output.grad_fn.register_hook(holes)
        output.sum().backward()

    def after_memory_that_no_trim_frees(holes):
        def body(_):
            _kept = b"x" * (8 * BUDGET)
            allocate(6 * MIB)
            holes()

        train(rank, ITEMS, body)

    def after_a_failed_backward(holes):
        output = rank.forward(ITEMS[0]).target_logprobs
        output.grad_fn.register_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            output.sum().backward()
        holes()

    assert growth_in(lambda holes: train(rank, ITEMS, holes)) < ALLOWED
    assert growth_in(after_memory_that_no_trim_frees) < ALLOWED
    assert growth_in(in_a_backward) < ALLOWED
    with cpu_memory_limit(BUDGET):
        assert growth_in(lambda holes: train(TrainerRank(model), ITEMS, holes)) < ALLOWED
    assert growth_in(lambda holes: holes()) > ALLOWED  # the calls have ended
    assert growth_in(after_a_failed_backward) > ALLOWED
    assert growth_in(lambda holes: train(TrainerRank(model), ITEMS, holes)) > ALLOWED

    # A heap that the budget allows is reused from call to call, and is not paged in again.
    pins = []

    def fills_the_budget(_):
        blocks = [allocate(MIB).fill_(1) for _ in range(12)]
        pins.append(b"x" * 2 * MIB if len(pins) < 3 else len(blocks))

    for _ in range(5):
        train(rank, ITEMS, fills_the_budget)
    before = page_faults()
    for _ in range(10):
        train(rank, ITEMS, fills_the_budget)
    assert (page_faults() - before) * resource.getpagesize() < 10 * 12 * MIB / 4


@pytest.mark.slow
def test_the_process_keeps_to_twice_its_budget_for_as_long_as_the_call_lasts():
    run_isolated(heap_under_a_budget)
