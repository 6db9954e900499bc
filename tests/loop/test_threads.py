"""What the library changes or watches in the process concerns only the thread that calls it."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils

from tests.architectures import build
from tests.reference import (
    allocate,
    assert_matches,
    group,
    in_children,
    plain_results,
    request,
    take_gradients,
    train,
)
from trainer_rank import TrainerRank
from trainer_rank.attention.layout import AttentionCall
from trainer_rank.profiling.allocation_trace import AllocationTrace
from trainer_rank.utils.patching import on_this_thread, patched

TIMEOUT_SECONDS = 120


def elsewhere(function):
    with ThreadPoolExecutor(1) as other:
        return other.submit(function).result()


def padded_llama():
    """A model whose own attention runs, because it cannot take a packed row."""

    def no_positions(_module, _args, keywords):
        keywords.pop("position_ids", None)

    model = build("llama", attention="sdpa")
    model.model.register_forward_pre_hook(no_positions, with_kwargs=True)
    return model


@pytest.mark.parametrize("first_to_leave", [0, 1])
def test_two_threads_patch_one_function_and_leave_in_any_order(first_to_leave):
    space = {"size": len}
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        threads = [first, second]
        blocks = [
            patched([on_this_thread(space, "size", lambda size, x, n=n: n * size(x))])
            for n in (10, 100)
        ]

        def answers():
            return [thread.submit(space["size"], "ab").result() for thread in threads]

        for thread, block in zip(threads, blocks, strict=True):
            thread.submit(block.__enter__).result()
        assert (answers(), space["size"]("ab")) == ([20, 200], 2)
        threads[first_to_leave].submit(blocks[first_to_leave].__exit__, None, None, None).result()
        assert answers() == [[2, 200], [20, 2]][first_to_leave]
        last = 1 - first_to_leave
        threads[last].submit(blocks[last].__exit__, None, None, None).result()
    assert space == {"size": len}


@pytest.mark.filterwarnings("ignore:.*runs as padded rows")
@pytest.mark.parametrize("make", [lambda: build("llama"), padded_llama], ids=["packed", "padded"])
def test_another_thread_keeps_pytorchs_attention_and_transformers_masks(make):
    model, own, seen = make(), F.scaled_dot_product_attention, []
    two_sequences = torch.tensor([[0, 1, 0, 1]])

    def look():
        found = masking_utils.find_packed_sequence_indices(two_sequences).tolist()
        return F.scaled_dot_product_attention is own, found

    model.model.embed_tokens.register_forward_hook(lambda *_: seen.append(elsewhere(look)))
    train(TrainerRank(model), [request(20, 0)])
    assert len(seen) > 3
    assert all(found == (True, [[0, 0, 1, 1]]) for found in seen)


def test_a_probe_follows_the_attention_that_its_backward_recomputes():
    def attend(rows):
        return F.scaled_dot_product_attention(rows, rows, rows).sin()

    rows = torch.ones(1, 2, 9, 8, requires_grad=True)
    with AllocationTrace.on(rows.device) as trace:
        checkpoint(attend, rows, use_reentrant=False).sum().backward(inputs=[rows])
    calls = [AttentionCall(*fields) for fields in trace.events().attention_calls.values()]
    assert [call.backward for call in calls] == [False, False, True]


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_two_threads_train_a_model_each_and_leave_the_libraries_as_they_were(name):
    models, items = [build(name), build(name)], [group(12, [5, 7], 0)]
    expected = plain_results(models[0], items)
    spaces = [vars(F), vars(masking_utils), vars(sys.modules[type(models[0]).__module__])]
    before = [dict(space) for space in spaces]
    both_inside = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def run(model):
        def meet(*_):
            with contextlib.suppress(threading.BrokenBarrierError):
                both_inside.wait()

        model.model.embed_tokens.register_forward_hook(meet)
        rank = TrainerRank(model)
        try:
            for _ in range(3):
                assert_matches(model, rank, items, *expected)
        finally:
            both_inside.abort()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, models))
    for space, was in zip(spaces, before, strict=True):
        assert [key for key, value in was.items() if space[key] is not value] == []


@pytest.mark.parametrize("budget", [None, 800_000], ids=["whole", "recomputed chunks"])
def test_another_threads_random_numbers_are_not_drawn_again(budget):
    model, drawn = build("llama").train(), []

    def draw(*_):
        drawn.append(elsewhere(lambda: torch.rand(()).item()))

    model.model.layers[0].mlp.register_forward_pre_hook(draw)
    torch.manual_seed(0)
    [stats] = train(TrainerRank(model, memory_budget=budget), [request(300, 0)])
    draw()
    assert bool(stats.replayed_count) == bool(budget)
    torch.manual_seed(0)
    assert drawn == [torch.rand(()).item() for _ in drawn]


def test_the_models_own_draws_are_still_undone_after_a_probe_and_repeated_in_a_replay():
    def add_noise(_module, args):
        noise = torch.randn(())  # every second one comes from a cache in the generator
        return args[0] + noise if args[0].shape[1] == 200 else None

    model, item = build("llama").train(), [request(200, i) for i in range(3)]
    model.model.norm.register_forward_pre_hook(in_children(add_noise))
    rank = TrainerRank(model, max_child_tokens=1)
    gradients = []
    for budget in (None, 1_500_000):
        rank.memory_budget = budget
        torch.manual_seed(0)
        [stats] = train(rank, [item])
        gradients.append((take_gradients(model), torch.rand(())))
    assert stats.replayed_count
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("leaves", [False, True], ids=["completed", "break"])
def test_another_threads_failed_allocation_is_not_the_loops(leaves):
    rank = TrainerRank(build("llama"), memory_budget="8MB")
    items = [request(30, i) for i in range(40)]

    def fail():
        with pytest.raises(torch.OutOfMemoryError) as caught:
            allocate(2**60)
        assert not hasattr(caught.value, "__notes__")

    train(rank, items, no_grad=True)
    before = len(train(rank, items, no_grad=True))
    for _ in rank.forward_micro_batches(items, no_grad=True):
        elsewhere(fail)
        if leaves:
            break
    assert len(train(rank, items, no_grad=True)) == before
