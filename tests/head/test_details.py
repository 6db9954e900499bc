"""Statistics and supports, against the plain expression in float64."""

import dataclasses

import numpy as np
import pytest
import torch

from tests.head.test_values import ROWS, VOCABULARY, module_head, operands, plain, targets
from trainer_rank import ForwardOutput, PeakTracker, TrainerRankRuntimeSupportError
from trainer_rank.head import reference
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.protocol import Transform
from trainer_rank.head.readout import read_outputs
from trainer_rank.head.tiles import Tiling
from trainer_rank.head.vocab_parallel import VocabParallelHead
from trainer_rank.inputs import DetailedInput
from trainer_rank.profiling.probe import measure_tile
from trainer_rank.reading import with_details
from trainer_rank.requests import STATISTICS, OutputSpec

HEADS = {
    "compiled": lambda *parts: LinearHead(*parts, Tiling(8, 100, torch.float32)),
    "plain": lambda *parts: LinearHead(*parts, Tiling(8, 100, torch.float32, reference)),
    "module": module_head,
}


def expected_details(logits, request):
    """The target logprobs and every statistic that `request` would get from these logits."""
    ids = torch.as_tensor(request.target_tokens)
    table, logits = ids.view(len(ids), -1), logits / request.temperature
    scored, allowed = (table != -100).any(1), torch.ones_like(logits, dtype=torch.bool)
    if request.support_tokens is not None:
        for row in scored.nonzero().flatten().tolist():
            tokens = [*request.support_tokens[row].tolist(), int(table[row, 0])]
            allowed[row] = False
            allowed[row, [token for token in tokens if token >= 0]] = True
    logprobs = logits - logits.masked_fill(~allowed, -torch.inf).logsumexp(1, keepdim=True)
    return {
        "target_logprobs": logprobs.gather(1, table.clamp(min=0)).view(ids.shape) * (ids != -100),
        "is_top1": logits.argmax(1) == table[:, 0],
        "mean_logits": logits.detach().mean(1) * scored,
        "log_sum_sq_probs": logits.detach().softmax(1).square().sum(1).log() * scored,
    }


def assert_details(output, expected, statistics, tolerance=1e-5):
    for name, values in expected.items():
        found = getattr(output, name, None)
        if name not in ("target_logprobs", *statistics):
            assert found is None
            continue
        values = values.float() if values.is_floating_point() else values
        torch.testing.assert_close(found, values, atol=tolerance, rtol=tolerance)
        assert name == "target_logprobs" or not found.requires_grad


def support(rows, width=6, vocabulary=VOCABULARY):
    """Ragged, with a repeated id in each row. Few rows have their label."""
    ids = torch.randint(vocabulary, (rows, width), generator=torch.Generator().manual_seed(2))
    ids[:, 1] = ids[:, 0]
    return ids.masked_fill(torch.arange(width) > torch.arange(rows)[:, None] % width, -1)


def detailed(ids, **fields):
    return DetailedInput(input_tokens=[0] * len(ids), target_tokens=ids, **fields)


def spec_of(request):
    ids = None if request.target_tokens is None else np.asarray(request.target_tokens)
    options = {"temperature": request.temperature, "logits": request.logits}
    spec = OutputSpec(len(request.input_tokens), ids, **options)
    return with_details(spec, VOCABULARY, request.statistics, request.support_tokens)


def read(head, hidden, requests):
    rows = [np.arange(len(request.input_tokens)) for request in requests]
    return read_outputs(head, hidden, list(map(spec_of, requests)), rows)


@pytest.mark.parametrize("transform", [Transform(), Transform(-1.7, 9.0)], ids=["as is", "capped"])
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("head", HEADS)
def test_requests_that_share_rows_each_get_what_they_asked_for(head, frozen, transform):
    tensors = operands()
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    leaves = 1 if frozen else 3
    tensors[leaves:] = [tensor.detach() for tensor in tensors[leaves:]]
    logits = plain(*wide, logits=True, scale=transform.scale, softcap=transform.softcap).logits
    often_right = torch.where(torch.arange(ROWS) % 2 == 0, logits.argmax(1), targets(ROWS))
    with_label = torch.cat([support(ROWS), often_right[:, None]], 1)
    requests = [
        detailed(often_right, statistics=STATISTICS, support_tokens=with_label, temperature=0.7),
        detailed(targets(20), temperature=0.7),
        detailed(targets(ROWS, 2), support_tokens=support(ROWS), statistics=("is_top1",)),
        detailed(targets(30), statistics=("log_sum_sq_probs",), temperature=0.7),
        detailed(targets(12), statistics=("mean_logits",), support_tokens=support(12), logits=True),
        detailed(torch.full((3,), -100), statistics=STATISTICS, support_tokens=support(3)),
    ]
    outputs = read(HEADS[head](*tensors[1:], transform), tensors[0], requests)
    loss, generator = 0, torch.Generator().manual_seed(0)
    for request, output in zip(requests, outputs, strict=True):
        expected = expected_details(logits[: len(request.input_tokens)], request)
        assert_details(output, expected, request.statistics)
        weights = torch.randn(output.target_logprobs.shape, generator=generator)
        loss += (weights * (output.target_logprobs + expected["target_logprobs"])).sum()
    assert type(outputs[1]) is ForwardOutput
    assert 0 < outputs[0].is_top1.sum() < ROWS
    loss.backward()
    for found, expected in zip(tensors[:leaves], wide, strict=False):
        assert (found.grad - expected.grad).norm() < 1e-5 * expected.grad.norm()


@pytest.mark.parametrize("head", HEADS)
def test_only_the_first_of_equal_maxima_is_top1(head):
    bias = torch.zeros(VOCABULARY)
    bias[[130, 131, 199, 700]] = 1
    made = HEADS[head](torch.zeros(VOCABULARY, 4), bias, Transform())
    request = detailed(torch.tensor([700, 130, 131, 199, 0]), statistics=("is_top1",))
    [output] = read(made, torch.ones(5, 4), [request])
    assert output.is_top1.tolist() == [False, True, False, False, False]


@pytest.mark.parametrize("head", HEADS)
def test_a_support_far_below_the_maximum_is_normalised_and_a_lone_token_is_certain(head):
    bias = torch.zeros(VOCABULARY)
    bias[0], bias[8] = 200, -torch.inf
    made = HEADS[head](torch.zeros(VOCABULARY, 4), bias, Transform())
    ids = torch.tensor([[5, 6, 7], [5, -1, -1], [-1, -1, -1], [8, 9, -1]])
    [output] = read(made, torch.ones(4, 4), [detailed(torch.full((4,), 5), support_tokens=ids)])
    assert output.target_logprobs.exp().tolist() == pytest.approx([1 / 3, 1, 1, 1 / 2], rel=1e-4)


@pytest.mark.parametrize("head", ["compiled", "module"])
def test_a_wide_support_is_counted(head):
    hidden, weight, bias = operands(rows=200)
    made, ids = HEADS[head](weight, bias, Transform()), torch.arange(1000).repeat(200, 1)
    request = detailed(ids[:, 0], support_tokens=ids, statistics=STATISTICS)
    measured = measure_tile(made, hidden) if head == "module" else {}
    weight.grad = bias.grad = None
    counted = made.cost(hidden, measured).of([spec_of(request)], [0], 200, True)
    with PeakTracker("cpu") as tracker:
        [output] = read(made, hidden, [request])
        forward, retained = tracker.peak_bytes, tracker.current_bytes
        tracker.reset_child()
        output.target_logprobs.sum().backward()
    assert forward <= counted.forward < 1.5 * forward
    assert counted.outputs + counted.saved == pytest.approx(retained, rel=0.01)
    backward = counted.outputs + counted.saved + counted.output_gradients + counted.backward
    assert 0.99 * tracker.child_peak_bytes <= backward < 1.5 * tracker.child_peak_bytes


def test_a_head_that_is_sharded_by_vocabulary_refuses_statistics_by_name():
    hidden, weight, bias = operands()
    head = VocabParallelHead(LinearHead(weight, bias, Transform()), shards=None)
    with pytest.raises(TrainerRankRuntimeSupportError, match="gives no mean_logits"):
        read(head, hidden, [detailed(targets(ROWS), statistics=("mean_logits",))])


def test_a_request_without_details_keeps_its_keys():
    ids = targets(ROWS).numpy()
    spec, ordinary = spec_of(detailed(ids)), OutputSpec(ROWS, ids)
    assert (spec.kinds, spec.sizes) == ("targets", ordinary.sizes)
    assert spec_of(detailed(ids, statistics=STATISTICS)).kinds != spec.kinds
    assert spec_of(detailed(ids, support_tokens=support(ROWS))).sizes != spec.sizes


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"statistics": ("top1",)}, r"statistics must be among .* found \('top1',\)"),
        ({"statistics": STATISTICS, "target_tokens": None}, "need target_tokens"),
        ({"support_tokens": [[1]] * 3}, r"must have shape \[2, S\].* found \[3, 1\]"),
        ({"support_tokens": [[1], [VOCABULARY]]}, r"support_tokens\[1, 0\] is 1303"),
        ({"support_tokens": [[1], [-1]]}, r"support_tokens\[1\] is all padding"),
    ],
)
def test_bad_details_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        spec_of(dataclasses.replace(detailed([[1, 2], [-100, 3]]), **fields))
