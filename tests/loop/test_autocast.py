"""Weights of one 16-bit type under the other's autocast, which some operators refuse."""

import pytest
import torch

from tests.architectures import build
from tests.reference import flatten, group, plain_output, request, take_gradients
from trainer_rank import TrainerRank
from trainer_rank.integrations.padded import to_padded

MIXED = [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)]
ITEM = group(60, [40, 50], 1, hidden_states=True, top_k=3, entropy=True)


def whole_gradient(model):
    return torch.cat([grad.float().flatten() for grad in take_gradients(model).values()])


@pytest.mark.parametrize(("weights", "autocast"), MIXED)
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_replayed_chunks_train(name, weights, autocast):
    model = build(name).to(weights)
    with torch.autocast("cpu", autocast):
        for given in ITEM:
            plain_output(model, given).target_logprobs.sum().backward()
    expected = whole_gradient(model)
    with torch.autocast("cpu", autocast):
        for batch in TrainerRank(model, max_child_tokens=64).forward_micro_batches([ITEM]):
            sum(output.target_logprobs.sum() for output in flatten(batch.outputs)).backward()
    assert batch.stats.replayed_count
    assert (whole_gradient(model) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(("weights", "autocast"), MIXED)
def test_outputs_in_the_weights_type_are_padded_mapped_and_differentiated(weights, autocast):
    model = build("llama").to(weights)
    rank = TrainerRank(model)
    outputs = rank.forward([request(9, 0, hidden_states=True), request(5, 1, hidden_states=True)])
    mask = torch.arange(9) < torch.tensor([[9], [5]])
    with torch.autocast("cpu", autocast):
        hidden = to_padded(outputs, mask).hidden_states
        mapped = rank.map_logits(lambda logits: logits.float().logsumexp(-1), hidden)
        expected = model.lm_head(hidden).float().logsumexp(-1)
        mapped.sum().backward()
    assert hidden.dtype == weights
    torch.testing.assert_close(mapped, expected, rtol=0.02, atol=0)
    assert whole_gradient(model).isfinite().all()
