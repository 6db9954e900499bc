"""`map_logits` under each engine."""

import pytest
import torch
import torch.distributed as dist

from tests.distributed.engines import assert_one_process_gradients, device, own, pair
from tests.reference import tokens
from trainer_rank import ForwardInput, TrainerRank, TrainerRankRuntimeSupportError

REQUESTS = [ForwardInput(input_tokens=tokens(9 + 4 * i, i), hidden_states=True) for i in range(3)]


def log_sum(logits):
    return logits.logsumexp(-1)


def loss_of(rank, outputs):
    return sum(rank.map_logits(log_sum, output.hidden_states).sum() for output in outputs)


def summed_gradients(name, only_head):
    model, twin = pair("ddp", name)
    for one in (model.module, twin):
        one.model.requires_grad_(not only_head)

    def expect():
        sum(log_sum(twin(r.input_tokens[None]).logits).sum() for r in REQUESTS).backward()

    rank, uneven = TrainerRank(model), own([REQUESTS[:1], REQUESTS[1:]])
    for batch in rank.forward_micro_batches(REQUESTS):
        loss_of(rank, batch.outputs).backward()
    expect()
    assert_one_process_gradients(model, twin)

    cases = [("replicated", REQUESTS, None), ("replicated", uneven, None), ("local", uneven, None)]
    if only_head:
        cases += [("replicated", REQUESTS, True), ("local", uneven, True)]
    for data, requests, no_grad in cases:
        rank = TrainerRank(model, data=data)
        for _ in range(2):  # the second backward adds to gradients that are already summed
            loss_of(rank, rank.forward(requests, no_grad=no_grad)).backward()
            expect()
        assert_one_process_gradients(model, twin)


@pytest.mark.parametrize(("name", "only_head"), [("qwen2", False), ("phi", False), ("phi", True)])
def test_ddp_gives_the_summed_gradient_in_a_loop_and_after_forward(two, name, only_head):
    two.run(summed_gradients, name, only_head)


def refused():
    rank = TrainerRank(pair("fsdp2")[0])
    if dist.get_rank() == 0:
        with pytest.raises(TrainerRankRuntimeSupportError, match="not supported under FSDP2"):
            rank.map_logits(log_sum, torch.zeros(4, 32, device=device()))


def test_fsdp2_is_refused_by_name_without_waiting_for_other_ranks(two):
    two.run(refused)
