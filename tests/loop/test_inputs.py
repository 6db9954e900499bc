import array
import copy
import dataclasses
from collections import deque

import numpy as np
import pytest
import torch

from tests.architectures import build
from tests.reference import flatten, group, request, tokens, train, warmed, with_lora
from trainer_rank import ForwardInput, TrainerRank, count_targets


@pytest.fixture(scope="module")
def rank():
    return warmed(TrainerRank(build("gpt2", n_positions=80)))


@pytest.fixture
def nothing_runs():
    def fail(*_):
        pytest.fail("a module ran")

    with torch.nn.modules.module.register_module_forward_pre_hook(fail):
        yield


class Column:
    """As pandas has it: `[]` goes by labels, which a shuffle has put out of order."""

    def __init__(self, values):
        self.iloc = values

    def __len__(self):
        return len(self.iloc)

    def __getitem__(self, label):
        return self.iloc[-1 - label]

    def __array__(self, dtype=None, copy=None):
        return np.array(self.iloc, dtype)


FORMS = {
    "list": lambda t: t.tolist(),
    "tuple": lambda t: tuple(t.tolist()),
    "list of tensors": list,
    "numpy": lambda t: t.numpy().astype(np.uint16),
    "int32": lambda t: t.int(),
    "[1, T]": lambda t: t[None],
    "strided": lambda t: t.repeat_interleave(2)[::2],
    "reversed numpy": lambda t: t.flip(0).numpy()[::-1],
    "[1, T] list": lambda t: [t.tolist()],
    "generator": lambda t: (token for token in t.tolist()),
    "array.array": lambda t: array.array("i", t.tolist()),
    "objects": lambda t: np.array(t.tolist(), object),
    "column": lambda t: Column(t.tolist()),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("length", [9, 1])
def test_every_form_of_tokens_gives_one_result(rank, form, length):
    given = request(length, 0)
    other = ForwardInput(
        input_tokens=form(given.input_tokens), target_tokens=form(given.target_tokens)
    )
    assert torch.equal(rank.forward(other).target_logprobs, rank.forward(given).target_logprobs)
    assert other.target_mask.tolist() == [True] * length


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_completions_and_masks_gives_one_result(rank, form):
    parts = tokens(4, 0), tokens(3, 1), torch.tensor([1, 0, 1]), torch.tensor([0, 1, 0, 0, 1, 1])

    def run(prompt, completion, scored, returned):
        fields = {"completion_mask": scored, "output_mask": returned, "logits": True}
        output = rank.forward(ForwardInput.from_completion(prompt, completion, **fields))
        return output.target_logprobs, output.logits

    torch.testing.assert_close(run(*map(form, parts)), run(*parts), rtol=0, atol=0)


@pytest.mark.parametrize("form", [tuple, deque, iter, lambda xs: (x for x in xs)])
def test_every_container_gives_one_result(rank, form):
    items = [group(5, [3, 4], 0), [], [group(4, [2], 1)]]
    [expected] = rank.forward_micro_batches(items)
    [found] = rank.forward_micro_batches(form([form(items[0]), form([]), deque([form(*items[2])])]))
    assert [list(found.inputs[0]), list(found.inputs[1]), [list(*found.inputs[2])]] == items
    assert not found.outputs[1]
    pairs = zip(flatten(found.outputs), flatten(expected.outputs), strict=True)
    assert all(torch.equal(a.target_logprobs, b.target_logprobs) for a, b in pairs)


def test_counting_names_a_bad_request():
    bad = ForwardInput(input_tokens=[1], target_tokens=[1, 2])
    with pytest.raises(ValueError, match=r"inputs\[1\]\[0\]: target_tokens must have shape"):
        count_targets([request(5, 0), [bad]])


@pytest.mark.parametrize("form", [torch.tensor, np.array, list])
def test_inputs_are_never_changed(rank, form):
    values = [form(v) for v in ([5, 6, 7], [6, -100, 8], [True, False, True])]
    before = copy.deepcopy(values)
    ids, targets, mask = values
    given = ForwardInput(input_tokens=ids, target_tokens=targets, output_mask=mask, top_k=2)
    items = [
        [given, dataclasses.replace(given)],
        ForwardInput.from_completion(ids, ids, completion_mask=mask),
    ]
    nesting = [list(items[0]), items[1]]
    given.target_mask.zero_()
    train(rank, items)
    assert items == nesting
    assert (
        given.input_tokens is ids and given.target_tokens is targets and given.output_mask is mask
    )
    assert all(np.array_equal(*pair) for pair in zip(values, before, strict=True))


def test_select_goes_by_position_and_names_what_it_cannot_take():
    rank = TrainerRank(build("llama"), max_child_tokens=1)
    for batch in rank.forward_micro_batches([request(5, 0), request(9, 1)], no_grad=True):
        for values in ((10, 11), np.array([10, 11]), range(10, 12), Column([10, 11])):
            assert batch.select(values) == [10 + index for index in batch.indices]
    for values in ({0: 10, 1: 11}, "ab", iter([10, 11]), torch.tensor(1.0), 5):
        with pytest.raises(TypeError, match="one value for each item; found"):
            batch.select(values)
    with pytest.raises(ValueError, match="2 items; found 3"):
        batch.select([1, 2, 3])


def test_from_completion_shifts_and_masks():
    completion = np.array([7, 8, 9])
    given = ForwardInput.from_completion([1, 2, 3], completion, completion_mask=[1, 0, 1], top_k=2)
    assert given.input_tokens.tolist() == [1, 2, 3, 7, 8]
    assert given.target_tokens.tolist() == [-100, -100, 7, -100, 9]
    assert given.target_mask.tolist() == [False, False, True, False, True]
    assert (given.top_k, completion.tolist()) == (2, [7, 8, 9])
    nothing = ForwardInput.from_completion([1, 2], [])
    assert nothing.target_tokens.tolist() == [-100, -100]
    several = ForwardInput(input_tokens=[1], target_tokens=[[4, -100, 5]])
    assert count_targets([given, (nothing, [several, ForwardInput(input_tokens=[1])])]) == 4
    with pytest.raises(ValueError, match="prompt is empty"):
        ForwardInput.from_completion([], [1])


def test_the_call_reads_everything_at_once(rank):
    given = request(9, 0)
    expected = rank.forward(given).target_logprobs
    listed = [given]
    batches = rank.forward_micro_batches(item for item in [listed, (r for r in [given])])
    given.input_tokens.zero_()
    given.target_tokens.zero_()
    listed.clear()
    [batch] = batches
    assert batch.inputs[1] == [given]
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
        ({"input_tokens": torch.ones(2).bfloat16()}, TypeError, "found torch.bfloat16"),
        ({"input_tokens": [True, False]}, TypeError, "found bool"),
        ({"input_tokens": torch.zeros(1, 0, dtype=int)}, ValueError, "input_tokens is empty"),
        ({"input_tokens": np.array(3)}, ValueError, r"input_tokens must .* found \[\]"),
        ({"input_tokens": tokens(2, 0).to("meta")}, TypeError, "ordinary tensor"),
        ({"input_tokens": np.ma.masked_equal([1, 0], 0)}, TypeError, "masked array"),
        ({"input_tokens": {"input_ids": [1]}}, TypeError, "found dict"),
        ({"input_tokens": "text"}, TypeError, "found str"),
        ({"input_tokens": [[1, 2], [3, 4]]}, ValueError, r"\[T\] or \[1, T\]; found \[2, 2\]"),
        ({"input_tokens": [[1, 2], [3]]}, ValueError, "rectangular"),
        ({"input_tokens": [1, 257]}, ValueError, r"\[1\] is 257; expected an id from 0 to 256"),
        ({"input_tokens": [-100]}, ValueError, "is -100"),
        ({"input_tokens": tokens(81, 0)}, ValueError, "81 tokens; expected at most 80"),
        ({"target_tokens": [1, 2, 3]}, ValueError, r"shape \[2\] or \[2, K\].*found \[3\]"),
        ({"target_tokens": [1, -1]}, ValueError, "is -1; .* or -100"),
        ({"target_tokens": [1, 257]}, ValueError, r"target_tokens\[1\] is 257"),
        ({"target_tokens": [1.0, 2.0]}, TypeError, "target_tokens must hold integer"),
        ({"target_tokens": np.array([1, -100]).astype(np.uint64)}, ValueError, "found 18446"),
        ({"top_k": 258}, ValueError, "from 1 to 257; found 258"),
        ({"top_k": 0}, ValueError, "from 1 to 257; found 0"),
        ({"top_k": True}, TypeError, "top_k must be an integer"),
        ({"temperature": -1.0}, ValueError, "positive"),
        ({"temperature": 0}, ValueError, "positive"),
        ({"temperature": float("nan")}, ValueError, "finite"),
        ({"temperature": float("inf")}, ValueError, "finite"),
        ({"logits": "no"}, TypeError, "True or False"),
        ({"output_mask": [True]}, ValueError, r"shape \[2\]; found \[1\]"),
        ({"output_mask": [0, 2]}, ValueError, "booleans"),
        ({"adapter": "lora"}, ValueError, "unknown"),
    ],
)
def test_a_bad_request_is_named_at_the_call(rank, nothing_runs, fields, kind, message):
    bad = ForwardInput(**{"input_tokens": [1, 2], **fields})
    with pytest.raises(kind, match=rf"inputs\[1\]\[0\]: .*{message}"):
        rank.forward_micro_batches([request(5, 0), [bad]])
    with pytest.raises(kind, match=rf"inputs\[1\]: .*{message}"):
        rank.forward([request(5, 0), bad])


def test_the_limits_themselves_are_allowed(rank):
    nested = request(80, 0, top_k=257, target_tokens=[256] * 80)
    for _ in range(32):
        nested = [nested]
    [batch] = rank.forward_micro_batches(nested)
    assert flatten(batch.outputs)[0].top_k.tokens.shape == (80, 257)
    with pytest.raises(ValueError, match="more than 32 levels deep"):
        rank.forward_micro_batches([nested])


def test_an_unknown_adapter_for_the_call_is_named_with_the_known_ones(nothing_runs):
    rank = TrainerRank(with_lora(build("llama"), "policy"))
    with pytest.raises(ValueError, match=r"'polciy' is unknown; expected one of \['policy', None"):
        rank.forward_micro_batches([], adapter="polciy")


def test_bad_nesting_is_named_at_the_call(rank, nothing_runs):
    circular = []
    circular.append(circular)
    with pytest.raises(ValueError, match=r"inputs\[0\] is circular"):
        rank.forward_micro_batches([circular])
    for bad in ("text", {"input_tokens": [1]}, 5, torch.ones(2)):
        with pytest.raises(TypeError, match=rf"inputs\[0\]\[0\] is a {type(bad).__name__}"):
            rank.forward_micro_batches([[bad]])
    for bad in (request(5, 0), "text", {"a": request(5, 0)}):
        with pytest.raises(TypeError, match=f"list of items; found {type(bad).__name__}"):
            rank.forward_micro_batches(bad)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("1.5GiB", 3 * 2**29),
        ("800 MB", 8 * 10**8),
        ("2GB", 2 * 10**9),
        ("2 gib", 2**31),
        ("2e9", 2 * 10**9),
        ("100 bytes", 100),
        (np.int64(5000), 5000),
        ("4.35kb", 4350),
        (1e9, 10**9),
    ],
)
def test_budgets_as_people_write_them(given, expected):
    assert TrainerRank(build("llama"), memory_budget=given).memory_budget == expected


@pytest.mark.parametrize(
    "budget", [0, -5, 0.5, "0GB", "-1GB", "", "lots", "2G", "1,5 GB", "1e999", True, float("nan")]
)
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
