"""A rank that is interrupted, or drops its generator, never makes the others wait for a timeout.

The worlds' timeout is longer than a case may take, so any such wait fails its test.
"""

import signal
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.distributed.engines import (
    assert_one_process_gradients,
    assert_usable,
    engines,
    in_second_layer,
    inner,
    is_last,
    loss_of,
    one_process,
    pair,
    ragged,
    train,
)
from tests.reference import assert_same_outputs, plain_output, request
from trainer_rank import ForwardInput, TrainerRank
from trainer_rank.distributed.rendezvous import Rendezvous, Step
from trainer_rank.utils import interrupts


def raises_on_last(interrupt):
    if is_last():
        return pytest.raises(interrupt)
    return pytest.raises(RuntimeError, match="Rank 1 left the call early")


def interrupted(engine):
    model, twin = pair(engine)

    def inputs():
        yield request(4, 1)
        if is_last():
            raise SystemExit

    def interrupt(rows, output):
        raise KeyboardInterrupt

    for data in ("replicated", "local"):
        rank = TrainerRank(model, data=data)
        for call in (lambda items: train(rank, items), rank.forward):  # noqa: B023
            with raises_on_last(SystemExit):
                call(inputs())
            with in_second_layer(model, interrupt), raises_on_last(KeyboardInterrupt):
                call([request(4, 1)])  # in the self-check
    assert_usable(model, twin, rank)
    with in_second_layer(model, interrupt), raises_on_last(KeyboardInterrupt):
        train(rank, ragged(1))  # in a child
    assert_usable(model, twin, rank)


@engines
def test_an_interrupt_on_one_rank_raises_on_the_others(two, engine):
    two.run(interrupted, engine)


def never_started(engine):
    model, twin = pair(engine)
    rank = TrainerRank(model, data="local")
    for closes in (False, True):
        batches = rank.forward_micro_batches(ragged(1))
        if not is_last():
            with pytest.raises(RuntimeError, match=r"Rank 2 left.*without starting it"):
                next(batches)
        elif closes:
            batches.close()
        else:
            del batches
        dist.barrier()  # the others learn of it without another call from that rank
    kept = rank.forward_micro_batches(ragged(1))
    with pytest.raises(RuntimeError, match=r"out of step.*rank 2 is at reduce"):
        rank.reduce(torch.zeros(())) if is_last() else next(kept)

    # Generators that no rank starts do no harm, whenever each is dropped.
    unused = [rank.forward_micro_batches(ragged(1))]
    if is_last():
        unused.clear()
    assert_usable(model, twin, rank)


@engines
def test_a_generator_that_one_rank_never_starts_raises_on_the_others(three, engine):
    three.run(never_started, engine)


def made_together(engine):
    model, twin = pair(engine)
    rank, parts = TrainerRank(model), [ragged(2), ragged(1, 9)]
    for batches in [rank.forward_micro_batches(items) for items in parts]:
        for batch in batches:
            loss_of(batch.outputs).backward()
    one_process(twin, parts[0] + parts[1])
    assert_one_process_gradients(model, twin)


@engines
def test_generators_may_be_made_first_and_run_later(two, engine):
    two.run(made_together, engine)


def evaluating_alone():
    model, twin = pair("ddp")
    rank, frozen = TrainerRank(model, data="local"), request(9, 1, no_grad=True)
    if is_last():
        for found in (
            rank.forward(frozen),
            rank.forward(iter([request(9, 1, no_grad=np.True_)]))[0],
            rank.forward(request(9, 1), no_grad=np.True_),
        ):
            assert_same_outputs(found, plain_output(twin, frozen))
        with pytest.raises(ValueError, match="999"):
            rank.forward([[ForwardInput(input_tokens=[999], no_grad=True)]])
    dist.barrier()
    assert_usable(model, twin, rank)

    # A request with gradients needs the other ranks, whatever the call says.
    bad = ForwardInput(input_tokens=[999 if is_last() else 1], no_grad=False)
    with pytest.raises(ValueError, match="999"):
        rank.forward(bad, no_grad=True)


def test_under_ddp_the_requests_decide_whether_forward_needs_other_ranks(two):
    two.run(evaluating_alone)


def failed_backward_of_forward():
    model, twin = pair("ddp")
    rank = TrainerRank(model, data="local")
    loss = loss_of(rank.forward(ragged(1)))

    def fail(_):
        if is_last():
            raise KeyError("in the backward")

    kind, text = (KeyError, "in the backward") if is_last() else (RuntimeError, "Rank 1 left a b")
    embeddings = inner(model).get_input_embeddings().weight
    with embeddings.register_hook(fail), pytest.raises(kind, match=text):
        loss.backward()
    dist.barrier()
    assert_usable(model, twin, rank)


def test_under_ddp_a_failed_backward_outside_a_loop_raises_on_the_others(two):
    two.run(failed_backward_of_forward)


def bad_reduce(engine):
    rank = TrainerRank(pair(engine)[0])
    with pytest.raises(TypeError, match="expects a tensor"):
        rank.reduce(1 if is_last() else torch.ones(()))
    with pytest.raises(TypeError, match="needs a floating tensor"):
        rank.reduce(torch.tensor(1 if is_last() else 1.0), dist.ReduceOp.AVG)
    assert rank.reduce(torch.ones(())) == 2


@engines
def test_a_bad_argument_to_reduce_on_one_rank_raises_on_all(two, engine):
    two.run(bad_reduce, engine)


def interrupted_while_waiting():
    rank = TrainerRank(pair("ddp")[0])
    rank.reduce(torch.ones(()))
    ctrl_c = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    if is_last():
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            ctrl_c.start()
            rank.reduce(torch.ones(()))
    dist.barrier()
    if not is_last():
        with raises_on_last(KeyboardInterrupt):
            rank.reduce(torch.ones(()))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert rank.reduce(torch.ones(())) == 2


def test_a_rank_that_is_interrupted_while_it_waits_is_not_counted_as_present(two):
    two.run(with_default_sigint, interrupted_while_waiting)


def interrupted_before_a_collective():
    rendezvous, total = Rendezvous((0, 1)), torch.ones(())
    with pytest.raises(KeyboardInterrupt) if is_last() else nullcontext(), interrupts.held():
        rendezvous.exchange(Step.ALL_REDUCE)
        if is_last():
            signal.raise_signal(signal.SIGINT)
        dist.all_reduce(total)
    assert total == 2


def test_an_interrupt_waits_for_a_collective_that_the_ranks_have_agreed_on(two):
    two.run(with_default_sigint, interrupted_before_a_collective)


def with_default_sigint(case):
    """A process that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        case()
    finally:
        signal.signal(signal.SIGINT, before)
