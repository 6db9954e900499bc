"""Calls whose memory is alive together share one budget, on whichever `TrainerRank` they are."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.architectures import build
from tests.reference import assert_same_outputs, plain_output, request, train
from trainer_rank import PeakTracker, TrainerRank, TrainerRankWarning

BUDGET = 3_000_000
ITEM = [request(200, i) for i in range(3)]
LONGER = [request(300, i) for i in range(8)]


def ranks(budget=BUDGET):
    policy, other = TrainerRank(build("llama"), memory_budget=BUDGET), build("llama")
    return policy, TrainerRank(other, memory_budget=budget), other


def summed(outputs):
    return sum(output.target_logprobs.sum() for output in outputs)


def peak_of(function):
    with PeakTracker("cpu") as tracker:
        function()
    return tracker.peak_bytes


@pytest.mark.parametrize("budget", [BUDGET, None])
def test_a_reference_model_in_a_loops_body_keeps_to_that_loops_budget(budget):
    policy, reference, model = ranks(budget)
    found = []

    def body(_batch):
        found[:] = reference.forward(LONGER, no_grad=True)

    for _ in range(3):  # the later steps have learned the reference as a part of the loss
        assert peak_of(lambda: train(policy, [ITEM], body)) <= BUDGET
    assert_same_outputs(found[0], plain_output(model, LONGER[0]))
    assert peak_of(lambda: body(None)) > BUDGET / 2  # alone, it has all of its own again


@pytest.mark.filterwarnings("ignore:.*runs as padded rows")
@pytest.mark.parametrize("name", ["bloom", "llama"])
def test_measuring_a_reference_model_keeps_to_the_loops_budget_too(name):
    """Padded rows have large probes, and a hook has the self-check try the call's sizes."""
    model = build(name)
    model.get_input_embeddings().register_forward_hook(lambda _module, _args, out: 2 * out)
    policy, reference = ranks()[0], TrainerRank(model)
    inputs = LONGER if name == "llama" else request(9, 0)

    def body(_batch):
        reference.forward(inputs, no_grad=True)

    assert peak_of(lambda: train(policy, [ITEM], body)) <= BUDGET


def test_a_call_that_cannot_fit_in_what_is_left_runs_and_the_loop_learns_of_it():
    policy, reference, _ = ranks()

    def body(_batch):
        reference.forward(request(1000, 0, logits=True), no_grad=True)

    with pytest.warns(TrainerRankWarning, match="over the memory_budget"):
        train(policy, [ITEM], body)
    assert peak_of(lambda: train(policy, [ITEM], body)) <= BUDGET


@pytest.mark.parametrize("same_rank", [False, True])
def test_a_forward_leaves_room_for_a_graph_that_waits_for_its_backward(same_rank):
    first, second, _ = ranks()
    second = first if same_rank else second

    def both():
        loss = summed(first.forward(ITEM[:2]))
        (loss + summed(second.forward(ITEM[:2]))).backward()
        return loss

    alone = peak_of(lambda: summed(second.forward(ITEM[:2])).backward())
    assert BUDGET / 2 < alone <= peak_of(both) <= BUDGET
    _kept = both()  # a graph that has had its backward takes nothing from a later call
    assert peak_of(lambda: summed(second.forward(ITEM[:2])).backward()) > 0.95 * alone


def test_another_threads_call_has_its_own_budget():
    policy, reference, _ = ranks()

    def evaluate():
        with torch.no_grad():
            return train(reference, [LONGER])[0].subforward_count

    alone = evaluate()
    loop = policy.forward_micro_batches([ITEM])
    _batch = next(loop)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(evaluate).result() == alone < evaluate()
    with pytest.warns(TrainerRankWarning, match="over the memory_budget"):
        loop.close()
