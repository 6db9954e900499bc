"""Router logits and scores on the simulated card."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import simulated_card
from tests.architectures import build
from tests.isolated import run_isolated
from tests.reference import tokens
from trainer_rank import ForwardInput, TrainerRank
from trainer_rank.outputs import floating_tensors

pytestmark = pytest.mark.cuda_build


def launches_and_waits():
    options = dict(auto=AutoModelForSequenceClassification, num_labels=1, head_dim=64)
    rank = TrainerRank(build("qwen3_moe", attention="sdpa", **options).to("cuda", torch.bfloat16))

    def step(count, **fields):
        sequences = (torch.cat([tokens(60, 0), tokens(9, i + 1)]) for i in range(count))
        item = [ForwardInput(input_tokens=ids, hidden_states=True, **fields) for ids in sequences]
        with simulated_card.counting() as counts:
            for batch in rank.forward_micro_batches([item]):
                tensors = zip(*map(floating_tensors, batch.outputs[0]), strict=True)
                sum(torch.cat(alike).sum() for alike in tensors).backward()
        return counts

    step(2, router_logits=True, scores=True)  # the self-check, the probes and the first gradients
    added = []
    for count in (8, 48):
        without, with_both = step(count), step(count, router_logits=True, scores=True)
        assert with_both.synchronizations == without.synchronizations
        added.append(with_both.launches - without.launches)
    assert 0 < added[1] <= added[0], added


def test_they_add_no_wait_and_no_launch_for_each_request(simulated_h100):
    run_isolated(launches_and_waits, env=simulated_h100)
