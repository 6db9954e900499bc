import numpy as np
import pytest
import torch

from tests.architectures import build
from tests.reference import request, tokens
from trainer_rank import ForwardInput, TrainerRank, count_targets


@pytest.fixture(scope="module")
def rank():
    return TrainerRank(build("gpt2", n_positions=80))


FORMS = {
    "list": lambda t: t.tolist(),
    "tuple": lambda t: tuple(t.tolist()),
    "list of tensors": list,
    "numpy": lambda t: t.numpy().astype(np.uint16),
    "int32": lambda t: t.int(),
    "[1, T]": lambda t: t[None],
    "strided": lambda t: t.repeat_interleave(2)[::2],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_tokens_gives_one_result(rank, form):
    given = request(9, 0)
    other = ForwardInput(
        input_tokens=form(given.input_tokens), target_tokens=form(given.target_tokens)
    )
    assert torch.equal(rank.forward(other).target_logprobs, rank.forward(given).target_logprobs)
    assert other.target_mask.tolist() == [True] * 9


def test_from_completion_shifts_and_masks():
    completion = np.array([7, 8, 9])
    one = ForwardInput.from_completion([1, 2, 3], completion, completion_mask=[1, 0, 1], top_k=2)
    assert one.input_tokens.tolist() == [1, 2, 3, 7, 8]
    assert one.target_tokens.tolist() == [-100, -100, 7, -100, 9]
    assert one.target_mask.tolist() == [False, False, True, False, True]
    assert (one.top_k, completion.tolist()) == (2, [7, 8, 9])
    nothing = ForwardInput.from_completion([1, 2], [])
    assert nothing.target_tokens.tolist() == [-100, -100]
    several = ForwardInput(input_tokens=[1], target_tokens=[[4, -100, 5]])
    assert count_targets([one, (nothing, [several, ForwardInput(input_tokens=[1])])]) == 4
    with pytest.raises(ValueError, match="prompt is empty"):
        ForwardInput.from_completion([], [1])


def test_the_call_reads_everything_at_once(rank):
    one = request(9, 0)
    expected = rank.forward(one).target_logprobs
    listed = [one]
    batches = rank.forward_micro_batches(item for item in [listed, (r for r in [one])])
    one.input_tokens.zero_()
    one.target_tokens.zero_()
    listed.clear()
    [batch] = batches
    assert batch.inputs[1] == [one]
    assert all(torch.equal(item[0].target_logprobs, expected) for item in batch.outputs)


def test_empty_calls_and_groups(rank):
    assert list(rank.forward_micro_batches([])) == []
    [batch] = rank.forward_micro_batches([], yield_empty=True)
    assert (batch.indices, batch.outputs, batch.select(torch.ones(0)).tolist()) == ([], [], [])
    [batch] = rank.forward_micro_batches([[], ()])
    assert (batch.indices, batch.outputs, batch.stats.subforward_count) == ([0, 1], [[], ()], 0)


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"input_tokens": []}, ValueError, "input_tokens is empty"),
        ({"input_tokens": [1.0, 2.0]}, TypeError, "integer token ids; found float64"),
        ({"input_tokens": "text"}, TypeError, "found str"),
        ({"input_tokens": [[1, 2], [3, 4]]}, ValueError, r"\[T\] or \[1, T\]; found \[2, 2\]"),
        ({"input_tokens": [[1, 2], [3]]}, ValueError, "rectangular"),
        ({"input_tokens": [1, 257]}, ValueError, r"\[1\] is 257; expected an id from 0 to 256"),
        ({"input_tokens": [-100]}, ValueError, "is -100"),
        ({"input_tokens": tokens(81, 0)}, ValueError, "81 tokens; expected at most 80"),
        ({"target_tokens": [1, 2, 3]}, ValueError, r"shape \[2\] or \[2, K\].*found \[3\]"),
        ({"target_tokens": [1, -1]}, ValueError, "is -1; .* or -100"),
        ({"top_k": 0}, ValueError, "from 1 to 257; found 0"),
        ({"top_k": True}, TypeError, "top_k must be an integer"),
        ({"temperature": -1.0}, ValueError, "positive"),
        ({"temperature": float("inf")}, ValueError, "finite"),
        ({"logits": "no"}, TypeError, "True or False"),
        ({"output_mask": [True]}, ValueError, r"shape \[2\]; found \[1\]"),
        ({"output_mask": [0, 2]}, ValueError, "booleans"),
        ({"adapter": "lora"}, ValueError, "unknown"),
    ],
)
def test_a_bad_request_is_named_at_the_call(rank, fields, kind, message):
    bad = ForwardInput(**{"input_tokens": [1, 2], **fields})
    with pytest.raises(kind, match=rf"inputs\[1\]\[0\]: .*{message}"):
        rank.forward_micro_batches([request(5, 0), [bad]])


def test_bad_nesting_is_named_at_the_call(rank):
    circular = []
    circular.append(circular)
    with pytest.raises(ValueError, match=r"inputs\[0\] is circular"):
        rank.forward_micro_batches([circular])
    for bad in ("text", {"input_tokens": [1]}, 5, torch.ones(2)):
        with pytest.raises(TypeError, match=rf"inputs\[0\]\[0\] is a {type(bad).__name__}"):
            rank.forward_micro_batches([[bad]])
    with pytest.raises(TypeError, match="list of items; found ForwardInput"):
        rank.forward_micro_batches(request(5, 0))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("1.5GiB", 3 * 2**29),
        ("800 MB", 8 * 10**8),
        ("2 gib", 2**31),
        ("4.35kb", 4350),
        (1e9, 10**9),
    ],
)
def test_budgets_as_people_write_them(given, expected):
    assert TrainerRank(build("llama"), memory_budget=given).memory_budget == expected


@pytest.mark.parametrize("budget", [0, -5, 0.5, "0GB", "lots", "2G", "1,5 GB", True, float("nan")])
def test_an_unusable_budget_is_refused_and_the_old_one_stays(rank, budget):
    with pytest.raises((TypeError, ValueError), match="memory_budget must be a positive number"):
        rank.memory_budget = budget
    assert rank.memory_budget is None


@pytest.mark.parametrize(
    "option", [{"data": "sharded"}, {"max_child_tokens": 0}, {"oom_retries": -1}]
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        TrainerRank(build("llama"), **option)
