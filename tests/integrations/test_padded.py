import pytest
import torch

from tests.architectures import build
from tests.reference import assert_same_gradients, from_logits, take_gradients, tokens
from trainer_rank import ForwardOutput, PeakTracker, TrainerRank, count_targets
from trainer_rank.integrations import from_padded, to_padded

# Left-padded prompts of 6 columns, then right-padded completions of 5, as RL code holds them.
MASK = torch.tensor(
    [
        [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1],
        [0, 0, 0, 1, 1, 1, 1, 1, 0, 0, 0],
        [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1],
        [0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0],
    ]
)
IDS = tokens(MASK.numel(), 0).view(MASK.shape) * MASK
LABELS = IDS.masked_fill((MASK == 0) | (torch.arange(11) < 6), -100)


@pytest.fixture(scope="module")
def model():
    return build("gpt2")  # learned positions, so padding that was not taken out would show


def padded_forward(model):
    positions = (MASK.cumsum(1) - 1).clamp(min=0)
    return model(IDS, attention_mask=MASK, position_ids=positions, output_hidden_states=True)


def test_every_output_lines_up_with_the_padded_models(model):
    plain = padded_forward(model)
    fields = {"top_k": 3, "entropy": True, "temperature": 0.7}
    expected = from_logits(
        plain.logits.roll(1, 1).flatten(0, 1), target_tokens=LABELS.flatten(), **fields
    )
    top_k = (plain.logits / 0.7).log_softmax(-1).topk(3)

    requests = from_padded(IDS, MASK, LABELS, logits=True, hidden_states=True, **fields)
    found = to_padded(TrainerRank(model).forward(requests), MASK)
    for name in ("target_logprobs", "entropy"):
        torch.testing.assert_close(getattr(found, name), expected[name].view(4, 11).float())
    real = MASK[..., None]
    torch.testing.assert_close(found.logits, plain.logits * real)
    torch.testing.assert_close(found.hidden_states, plain.hidden_states[-1] * real)
    torch.testing.assert_close(tuple(found.top_k), (top_k.values * real, top_k.indices * real))


def test_a_loop_over_padded_tensors_gives_the_padded_models_gradient(model):
    weights = torch.randn(4, 5, generator=torch.Generator().manual_seed(0)) * MASK[:, -5:]
    logprobs = padded_forward(model).logits[:, -6:-1].log_softmax(-1)
    (logprobs.gather(2, IDS[:, -5:, None])[..., 0] * weights).sum().backward()
    expected, count = take_gradients(model), 0

    rank = TrainerRank(model, max_child_tokens=16)
    for batch in rank.forward_micro_batches(from_padded(IDS, MASK, LABELS)):
        found = to_padded(batch.outputs, batch.select(MASK))
        assert found.entropy is found.top_k is found.logits is None
        (found.target_logprobs[:, -5:] * batch.select(weights)).sum().backward()
        count += 1
    assert count > 1
    assert_same_gradients(take_gradients(model), expected)


@pytest.mark.parametrize("form", [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.int])
def test_padding_and_first_tokens_are_never_scored_and_gaps_are_closed(form):
    ids, mask = torch.tensor([[9, 4, 5, 9, 6, 9]]), torch.tensor([[0, 1, 1, 0, 1, 0]])
    [request] = from_padded(form(ids), form(mask), form(ids))
    assert request.input_tokens.tolist() == [4, 5, 6]
    assert request.target_tokens.tolist() == [5, 6, -100]
    assert ids.tolist() == [[9, 4, 5, 9, 6, 9]]
    output = ForwardOutput(target_logprobs=torch.tensor([-1.0, -2.0, 0.0]))
    padded = to_padded([output], form(mask))
    assert padded.target_logprobs.tolist() == [[0, 0, -1, 0, -2, 0]]


def test_the_mask_and_the_labels_may_be_left_out():
    requests = from_padded(IDS)
    assert [request.input_tokens.tolist() for request in requests] == IDS.tolist()
    assert count_targets(requests) == 0
    assert from_padded(IDS[:0], MASK[:0]) == []
    assert to_padded([], MASK[:0]).target_logprobs is None


def test_padding_takes_no_memory_but_the_result_and_backward_copies_nothing():
    rows = [torch.randn(length, 4096, requires_grad=True) for length in MASK.sum(1).tolist()]
    with PeakTracker("cpu") as forward:
        logits = to_padded([ForwardOutput(logits=row) for row in rows], MASK).logits
    assert logits.nbytes <= forward.peak_bytes <= logits.nbytes + rows[0][0].nbytes
    gradient = torch.randn_like(logits)
    with PeakTracker("cpu") as backward:
        found = torch.autograd.grad(logits, rows, gradient)
    assert backward.peak_bytes == 0
    assert torch.equal(torch.cat(found), gradient[MASK == 1])


def test_any_mask_puts_values_and_gradients_in_their_columns():
    mask = torch.rand(40, 5, generator=torch.Generator().manual_seed(0)) < 0.5
    mask = mask[mask.any(1)]
    values = torch.randn(*mask.shape, 2, requires_grad=True)
    rows = [row[real] for row, real in zip(values, mask, strict=True)]
    found = to_padded([ForwardOutput(logits=row, target_logprobs=row) for row in rows], mask)
    assert torch.equal(found.logits, values * mask[..., None])
    predicted, predicting = mask & (mask.cumsum(1) > 1), mask & (mask.cumsum(1) < mask.sum(1, True))
    assert torch.equal(found.target_logprobs[predicted], values[predicting])
    assert not found.target_logprobs[~predicted].any()
    (found.logits.sum() + found.target_logprobs.sum()).backward()
    assert torch.equal(values.grad[..., 0], mask.float() + predicting)


def test_rows_of_one_token_score_nothing_but_can_be_differentiated():
    row = torch.ones(1, requires_grad=True)
    to_padded([ForwardOutput(target_logprobs=row)], [[0, 1]]).target_logprobs.sum().backward()
    assert row.grad.tolist() == [0]


SEVEN = ForwardOutput(entropy=torch.ones(7))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: from_padded(IDS[0]), ValueError, r"input_ids must have shape \[B, T\]"),
        (lambda: from_padded(IDS.float()), TypeError, "integer token ids"),
        (lambda: from_padded(IDS, MASK[:, 1:]), ValueError, r"shape \[4, 11\].*found \[4, 10\]"),
        (lambda: from_padded(IDS, MASK, LABELS[:, -5:]), ValueError, "labels must have shape"),
        (lambda: from_padded(IDS, MASK * 2), ValueError, "attention_mask must hold booleans"),
        (lambda: from_padded(IDS[:, :3], MASK[:, :3]), ValueError, r"input_ids\[1\] has no token"),
        (lambda: from_padded(IDS, output_mask=MASK), TypeError, "does not take output_mask"),
        (lambda: to_padded([SEVEN], MASK), ValueError, r"pass batch.select\(attention_mask\)"),
        (lambda: to_padded([SEVEN], MASK[:1]), ValueError, "7 positions; expected 11"),
        (lambda: to_padded([[SEVEN]], MASK[:1]), TypeError, "flat list"),
        (lambda: to_padded([SEVEN, ForwardOutput()], MASK[:2]), ValueError, "has no entropy"),
    ],
)
def test_mistakes_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
