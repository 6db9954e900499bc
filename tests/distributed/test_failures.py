"""Trouble on one rank is raised on all of them, and the next call works."""

import os
import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.distributed.engines import (
    assert_one_process_gradients,
    assert_usable,
    engines,
    in_second_layer,
    is_last,
    loss_of,
    one_process,
    own,
    pair,
    ragged,
    train,
)
from tests.reference import allocate, request
from trainer_rank import ForwardInput, TrainerRank, TrainerRankMemoryError
from trainer_rank.testing import cpu_memory_limit


def bad_input(engine):
    model, twin = pair(engine)
    rank, bad = TrainerRank(model, data="local"), ForwardInput(input_tokens=[5, 999])
    whose = "^" if is_last() else "^Rank 2 failed: "
    for call in (rank.forward_micro_batches, rank.forward):
        with pytest.raises(ValueError, match=whose + r"inputs\[0\].*999"):
            call([bad if is_last() else request(4, 1)])
    assert_usable(model, twin, rank)


@engines
def test_bad_input_on_one_rank_raises_on_all_at_the_call(three, engine):
    three.run(bad_input, engine)


def different_inputs(engine):
    model, twin = pair(engine)
    rank = TrainerRank(model)
    ids = request(5, 1).input_tokens
    for differing in (
        [ragged(2), ragged(1)],
        [ragged(2), ragged(2, 5)],
        [[], ragged(1)],
        [[ForwardInput(input_tokens=ids, target_tokens=[target] * 5)] for target in (3, 4)],
    ):
        with pytest.raises(ValueError, match=r'inputs must be the same.*data="local"'):
            rank.forward_micro_batches(own(differing))
    with pytest.raises(ValueError, match="yield_empty must be the same on every rank"):
        rank.forward_micro_batches([], yield_empty=is_last())
    with pytest.raises(ValueError, match="rank 0 has 'local' and rank 1 has 'replicated'"):
        TrainerRank(model, data=own(["local", "replicated"])).forward_micro_batches([])
    assert_usable(model, twin, TrainerRank(model, data="local"))


@engines
def test_different_replicated_inputs_are_pointed_to_local(two, engine):
    two.run(different_inputs, engine)


def refusal(engine, budget):
    model, twin = pair(engine)
    rank = TrainerRank(model, data="local", memory_budget=budget if is_last() else None)
    with pytest.raises(TrainerRankMemoryError) as caught:
        train(rank, [request(500 if is_last() else 9, 1, logits=True)])
    assert_usable(model, twin, rank)
    error = caught.value
    return str(error), error.predicted_peak_bytes, error.usable_limit_bytes


@engines
@pytest.mark.parametrize(
    ("budget", "text"), [("1MB", "Item 0 does not fit"), (2000, "Measuring the model")]
)
def test_a_refusal_on_one_rank_raises_on_all(two, engine, budget, text):
    (other, *figures), (message, *own_figures) = two.run(refusal, engine, budget)
    assert message.startswith(text)
    assert other == f"Rank 1 failed: {message}"
    assert figures == own_figures


def refused_midway(engine):
    model, twin = pair(engine, chunks=False)
    earlier, items = ragged(2, 40), [request(30 + i, i) for i in range(4)]
    rank = TrainerRank(model, memory_budget="4MB", max_child_tokens=40)
    train(rank, earlier, one_process(twin, earlier))
    kept = []

    def loop():
        for batch in rank.forward_micro_batches(items):
            loss_of(batch.outputs).backward()
            kept.append(allocate(3.9e6 * is_last()))

    with pytest.raises(TrainerRankMemoryError) as caught:
        loop()
    completed = caught.value.completed_indices
    assert 1 <= len(completed) <= 3
    one_process(twin, [items[index] for index in completed])
    assert_one_process_gradients(model, twin)
    return completed


@engines
def test_after_a_refusal_every_rank_has_the_gradient_of_the_completed_items(two, engine):
    first, second = two.run(refused_midway, engine)
    assert first == second


def failed_forward(engine, rows):
    model, twin = pair(engine)
    rank = TrainerRank(model, data="local")

    def fail(found, _):
        if found == rows:
            raise KeyError("broken layer")

    kind, text = (KeyError, "") if is_last() else (RuntimeError, "Rank 1 failed: KeyError: ")
    with in_second_layer(model, fail), pytest.raises(kind, match=f"^{text}'broken layer'"):
        train(rank, [request(33, 1)])
    assert_usable(model, twin, rank)


@engines
@pytest.mark.parametrize("rows", [7, 5, 33], ids=["self-check", "probe", "child"])
def test_a_forward_that_fails_halfway_on_one_rank_raises_on_all(two, engine, rows):
    two.run(failed_forward, engine, rows)


def out_of_memory(engine, retries):
    model, twin = pair(engine)
    rank = TrainerRank(model, data="local", oom_retries=retries)
    everyone = [ragged(2), [request(100, seed) for seed in range(4)]]
    expected = own([one_process(twin, items) for items in everyone])

    def greedy(rows, _):
        allocate(2**30 * (rows > 200))

    outcome = nullcontext() if retries else pytest.raises(TrainerRankMemoryError, match="ran out")
    warning = pytest.warns(match="ran out") if retries and is_last() else nullcontext()
    with in_second_layer(model, greedy), cpu_memory_limit("100MB"), outcome, warning:
        train(rank, own(everyone), expected)
        assert_one_process_gradients(model, twin)
    assert_usable(model, twin, rank)


@engines
@pytest.mark.parametrize("retries", [0, 2])
def test_running_out_of_memory_on_one_rank_is_retried_or_raised_on_all(two, engine, retries):
    two.run(out_of_memory, engine, retries)


def out_of_memory_after_the_last_gather(retries):
    model, twin = pair("fsdp")
    rank = TrainerRank(model, data="local", oom_retries=retries)

    def greedy(rows, _):
        allocate(2**30 * (rows == 300))

    outcome = nullcontext() if retries else pytest.raises(TrainerRankMemoryError, match="ran out")
    warning = pytest.warns(match="ran out") if retries and is_last() else nullcontext()
    with in_second_layer(model, greedy), cpu_memory_limit("100MB"), outcome, warning:
        loss_of([rank.forward(request(300, 1))]).backward()
        one_process(twin, [request(300, 1)] * 2)
        assert_one_process_gradients(model, twin)
    assert_usable(model, twin, rank)


def test_forward_raises_on_a_rank_that_had_finished_when_another_ran_out_of_memory(two):
    two.run(out_of_memory_after_the_last_gather, 0)


def test_a_rank_that_had_finished_joins_anothers_retry_in_chunks(two):
    two.run(out_of_memory_after_the_last_gather, 2)


def failed_backward(engine):
    model, twin = pair(engine)
    rank = TrainerRank(model, data="local")

    def fail_later(rows, output):
        if rows == 33:
            output.register_hook(lambda _: allocate(2**30))

    kind, text = (torch.OutOfMemoryError, "") if is_last() else (RuntimeError, "^Rank 1 ")
    with (
        in_second_layer(model, fail_later),
        cpu_memory_limit("100MB"),
        pytest.raises(kind, match=text or None),
    ):
        train(rank, [request(33, 1)])
    assert_usable(model, twin, rank)


@engines
def test_a_backward_that_fails_halfway_on_one_rank_raises_on_all(two, engine):
    two.run(failed_backward, engine)


def leaving(engine, how):
    model, twin = pair(engine)
    rank = TrainerRank(model, data="local", max_child_tokens=40)

    def loop():
        for batch in rank.forward_micro_batches(ragged(3 * (dist.get_rank() > 0))):
            if is_last() and how == "error":
                raise KeyError("in the loss")
            loss_of(batch.outputs).backward()
            if is_last():
                break

    outcome = pytest.raises(KeyError, match="in the loss") if how == "error" else nullcontext()
    with outcome if is_last() else pytest.raises(RuntimeError, match="Rank 2 left the loop early"):
        loop()
    assert_usable(model, twin, rank)


@engines
@pytest.mark.parametrize("how", ["break", "error"])
def test_a_rank_that_leaves_the_loop_makes_the_others_raise(three, engine, how):
    three.run(leaving, engine, how)


def all_leave(engine):
    model, twin = pair(engine)
    rank, items = TrainerRank(model, max_child_tokens=40), ragged(4)
    train(rank, items, one_process(twin, items))
    done = torch.zeros(len(items))
    batches = rank.forward_micro_batches(items, yield_empty=True)
    batch = next(batches)  # and it stays suspended, until the next call ends it
    loss_of(batch.outputs).backward()
    done[batch.indices] = 1
    rest = [item for item, flag in zip(items, rank.reduce(done), strict=True) if not flag]
    train(rank, rest)
    one_process(twin, items)
    assert_one_process_gradients(model, twin)
    with pytest.raises(RuntimeError, match="ended by a later"):
        next(batches)
    assert_usable(model, twin, TrainerRank(model, data="local"))


@engines
def test_when_all_ranks_leave_the_next_call_completes_the_gradient(two, engine):
    two.run(all_leave, engine)


def prompt():
    rank = TrainerRank(pair("ddp")[0], data="local", max_child_tokens=10)
    items, yielded = [request(9, seed) for seed in range(200)], 0
    with nullcontext() if is_last() else pytest.raises(RuntimeError, match="left the loop"):
        for _ in rank.forward_micro_batches(items, no_grad=True):
            yielded += 1
            if is_last():
                break
            time.sleep(0.1)
    return yielded


def test_a_ddp_rank_hears_of_a_failure_without_finishing_its_own_items(two):
    assert two.run(prompt)[0] < 100


def reduce_out_of_step(engine):
    model, twin = pair(engine)
    rank = TrainerRank(model, data="local")

    def loop():
        for _ in rank.forward_micro_batches(own([ragged(1), []])):
            rank.reduce(torch.zeros(()))

    with pytest.raises(RuntimeError, match=r"rank 0 is at reduce\(\).*yield_empty=True"):
        loop()
    assert_usable(model, twin, rank)


@engines
def test_reduce_in_a_body_that_not_all_ranks_run_is_an_error_and_no_hang(two, engine):
    two.run(reduce_out_of_step, engine)


def early_step(leaves):
    model, _ = pair("ddp")
    rank, optimizer = TrainerRank(model), torch.optim.SGD(model.parameters(), lr=0.1)

    def steps():
        for batch in rank.forward_micro_batches(ragged(2), yield_empty=True):
            loss_of(batch.outputs).backward()
            optimizer.step()
            if leaves:
                break
        train(rank, ragged(2))

    with pytest.raises(RuntimeError, match="The ranks' weights differ"):
        steps()


@pytest.mark.parametrize("leaves", [False, True])
def test_a_ddp_step_on_gradients_that_were_not_summed_is_noticed(two, leaves):
    two.run(early_step, leaves)


def nested_loops():
    model, twin = pair("ddp")
    outer, inside = (TrainerRank(model, data="local") for _ in range(2))

    def loop():
        for batch in outer.forward_micro_batches(ragged(1)):
            train(inside, batch.inputs)
            loss_of(batch.outputs).backward()

    with pytest.raises(RuntimeError, match="summed inside this loop"):
        loop()
    assert_usable(model, twin, outer)


def test_ddp_refuses_to_sum_again_what_a_loop_in_the_body_has_summed(two):
    two.run(nested_loops)


def step_on_some_shards():
    model, _ = pair("fsdp")
    rank, optimizer = TrainerRank(model), torch.optim.SGD(model.parameters(), lr=0.1)

    def steps(items):
        for batch in rank.forward_micro_batches(items):
            loss_of(batch.outputs).backward()
            optimizer.step()

    steps(ragged(2))  # one micro-batch each
    with pytest.raises(RuntimeError, match="must not step inside"):
        steps(ragged(1))


def test_an_fsdp2_step_that_a_rank_without_items_missed_is_noticed(two):
    two.run(step_on_some_shards)


def second_backward():
    model, twin = pair("fsdp")
    rank = TrainerRank(model, data="local")
    for batch in rank.forward_micro_batches(ragged(1)):
        loss_of(batch.outputs).backward()
        with pytest.raises(RuntimeError, match="exactly one backward"):
            loss_of(batch.outputs).backward()
    [late] = rank.forward_micro_batches(ragged(1))
    with pytest.raises(RuntimeError, match="inside the loop body"):
        loss_of(late.outputs).backward()
    assert_usable(model, twin, rank)


def test_under_fsdp2_a_second_or_late_backward_is_refused(two):
    two.run(second_backward)


def absent(path):
    dist.destroy_process_group()
    size, rank = (int(os.environ[name]) for name in ("WORLD_SIZE", "RANK"))
    dist.init_process_group("gloo", f"file://{path}", timedelta(seconds=5), size, rank)
    model, twin = pair("ddp")
    trainer = TrainerRank(model, data="local")
    assert_usable(model, twin, trainer)
    if not is_last():
        with pytest.raises(RuntimeError, match=r"did not come to forward_micro_batches.* in 5 s"):
            trainer.forward_micro_batches([])


def test_a_rank_that_never_comes_costs_the_process_groups_timeout(two, tmp_path):
    two.run(absent, tmp_path / "store")
    two.stop()
