"""Inputs that can be read only once, that never end, or that are far larger than they look."""

import copy
import gc
import itertools
import tracemalloc
import weakref
from collections import deque

import numpy as np
import pytest
import torch
from tqdm import tqdm

from tests.architectures import build
from tests.reference import flatten, group, request
from trainer_rank import ForwardInput, TrainerRank, count_targets, project_head
from trainer_rank.integrations import from_padded

GROUP = group(5, [3, 4], 0)
TARGETS = 7


@pytest.fixture(scope="module")
def rank():
    return TrainerRank(build("llama"))


class Stream:
    """Another library's iterator, which does not say whether it has been read."""

    def __init__(self, values):
        self._values = deque(values)

    def __iter__(self):
        return self

    def __next__(self):
        if not self._values:
            raise StopIteration
        return self._values.popleft()


PYTHONS_OWN = {
    "generator": lambda values: (value for value in values),
    "list iterator": iter,
    "tuple iterator": lambda values: iter(tuple(values)),
    "map": lambda values: map(copy.copy, values),
    "map of a range": lambda values: map(values.__getitem__, range(len(values))),
    "map of a generator": lambda values: map(copy.copy, (value for value in values)),
    "filter": lambda values: filter(None, values),
    "zip": zip,
}
ONE_SHOT = {
    **PYTHONS_OWN,
    "chain": itertools.chain,
    "islice": lambda values: itertools.islice(values, 99),
    "dict values": lambda values: iter(dict(enumerate(values)).values()),
    "another library's": Stream,
    "a wrapped iterator": lambda values: tqdm(iter(values), disable=True),
}
PLACES = {
    "inputs": lambda part: part,
    "inputs[1]": lambda part: [GROUP, part],
    "inputs[0][1][0]": lambda part: [(GROUP, deque([part]))],
}


@pytest.mark.parametrize("form", ONE_SHOT.values(), ids=ONE_SHOT)
def test_what_was_used_up_is_refused_wherever_it_is(rank, form):
    readers = [count_targets, rank.forward_micro_batches]
    if form in PYTHONS_OWN.values():  # these show that the caller has read them, too
        readers.append(flatten)
    for (place, nest), first_reader in itertools.product(PLACES.items(), readers):
        inputs = nest(form(GROUP))
        first_reader(inputs)
        for reader in (count_targets, rank.forward_micro_batches, rank.forward):
            with pytest.raises(ValueError, match=r"used up, perhaps by count_targets") as caught:
                reader(inputs)
            assert str(caught.value).startswith(f"{place} is a ")


@pytest.mark.parametrize("form", ONE_SHOT.values(), ids=ONE_SHOT)
def test_an_iterator_is_read_whole_once_but_not_twice_in_one_call(rank, form):
    assert count_targets([form(GROUP), [form(GROUP)]]) == 2 * TARGETS
    with pytest.raises(ValueError, match=r"inputs\[1\] .* used up"):
        rank.forward_micro_batches([form(GROUP)] * 2)


@pytest.mark.parametrize(
    "form",
    [
        *PYTHONS_OWN.values(),
        list,
        tuple,
        deque,
        lambda values: tqdm(values, disable=True),
        lambda values: dict(enumerate(values)).values(),
    ],
)
def test_what_is_truly_empty_is_allowed(rank, form):
    assert list(rank.forward_micro_batches(form([]))) == []
    [batch] = rank.forward_micro_batches([form([])])
    assert flatten(batch.outputs) == [] and batch.indices == [0]


@pytest.mark.parametrize("form", PYTHONS_OWN.values(), ids=PYTHONS_OWN)
def test_a_completion_may_be_truly_empty(form):
    assert count_targets(ForwardInput.from_completion([1], form([]))) == 0


@pytest.mark.parametrize(
    "form", [itertools.chain, lambda values: itertools.islice(values, 9), Stream]
)
def test_an_empty_iterator_that_cannot_show_its_history_is_refused(rank, form):
    with pytest.raises(ValueError, match=r"yields nothing.* Make a list"):
        rank.forward_micro_batches(form([]))


@pytest.mark.parametrize(
    "form",
    [*ONE_SHOT.values(), lambda values: dict(enumerate(values)).values()],
    ids=[*ONE_SHOT, "a dict's view"],
)
def test_no_input_is_kept_alive(rank, form):
    given = ForwardInput(input_tokens=torch.arange(5), target_tokens=torch.arange(5))
    alive = weakref.ref(given.input_tokens)
    assert len(list(rank.forward_micro_batches([form([given])], no_grad=True))) == 1
    del given
    gc.collect()
    assert alive() is None


def test_a_filter_may_keep_nothing():
    assert count_targets([filter(lambda _: False, GROUP), GROUP]) == TARGETS


def test_groups_that_last_only_until_the_next_one_is_made_are_read_in_time(rank):
    groups = (members for _, members in itertools.groupby([*GROUP, request(2, 0)], GROUP.count))
    batches = rank.forward_micro_batches(groups, no_grad=True)
    assert sorted(len(item) for batch in batches for item in batch.inputs) == [1, 2]


@pytest.mark.parametrize("form", [iter, Stream, lambda ids: map(int, ids)])
def test_a_used_up_completion_does_not_pass_for_an_empty_one(form):
    completion = form([4, 5, 6])
    assert count_targets(ForwardInput.from_completion([1], completion)) == 3
    with pytest.raises(ValueError, match=r"completion is a .* used up"):
        ForwardInput.from_completion([1], completion)


def test_a_long_iterator_keeps_its_values_and_its_rows():
    ids = np.arange(100_000)
    rows = np.stack([ids, ids + 1], axis=1).tolist()
    given = ForwardInput(input_tokens=iter(ids), target_tokens=iter(rows))
    assert (given.input_tokens, given.target_tokens) == (ids.tolist(), rows)
    with pytest.raises(ValueError, match="rectangular"):
        ForwardInput(input_tokens=[1, 2], target_tokens=iter([[1, 2], [3]]))


def circular():
    values = []
    values.append(values)
    return values


TOO_LARGE = {
    "range": lambda: range(10**9),
    "a range without a len": lambda: range(10**30),
    "a row": lambda: [range(10**9)],
    "a later row": lambda: [[1], range(10**9)],
    "many rows": lambda: [range(10**6)] * 10**4,
    "an expanded tensor": lambda: torch.ones(1, dtype=torch.long).expand(10**9),
    "a list of one": lambda: [torch.ones(1, dtype=torch.long).expand(10**9)],
    "a broadcast array": lambda: np.broadcast_to(1, (10**5, 10**5)),
    "an iterator of one": lambda: iter([range(10**9)]),
    "circular": circular,
}


@pytest.mark.parametrize("make", TOO_LARGE.values(), ids=TOO_LARGE)
def test_values_are_sized_before_they_are_copied(rank, make):
    hidden = torch.ones(1, 4)
    uses = [
        lambda: rank.forward(ForwardInput(input_tokens=make())),
        lambda: rank.forward(ForwardInput(input_tokens=[1], target_tokens=make())),
        lambda: rank.forward(ForwardInput(input_tokens=[1], output_mask=make())),
        lambda: count_targets([ForwardInput(input_tokens=make())]),
        lambda: ForwardInput.from_completion(make(), [1]),
        lambda: ForwardInput.from_completion([1], make()),
        lambda: ForwardInput.from_completion([1], [1], completion_mask=make()),
        lambda: from_padded(make()),
        lambda: from_padded([[1]], make()),
        lambda: from_padded([[1]], labels=make()),
        lambda: project_head(hidden, hidden, target_tokens=make()),
    ]
    tracemalloc.start()
    try:
        for use in uses:
            with pytest.raises(ValueError, match=r"expected at most|rectangular|circular"):
                use()
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()


def test_endless_values_are_refused():
    with pytest.raises(ValueError, match="input_tokens is a cycle that yields more than 16,777,2"):
        ForwardInput(input_tokens=itertools.cycle([1, 2]))
    with pytest.raises(ValueError, match="input_ids is a generator that yields more than 16,777"):
        from_padded(np.ones(4096, int) for _ in itertools.count())


@pytest.mark.slow
def test_endless_requests_are_refused_by_their_tokens_or_by_their_number(rank):
    long = request(10_000, 0)
    for inputs in (itertools.cycle([long]), [itertools.cycle([long])], itertools.repeat([long])):
        with pytest.raises(ValueError, match="more than 100,000,000 tokens"):
            rank.forward_micro_batches(inputs)
    with pytest.raises(ValueError, match="more than 5,000,000 requests and groups"):
        count_targets(itertools.repeat(request(1, 0)))


def test_a_list_is_held_only_to_the_limit_for_a_call():
    long = request(10**5, 0)
    assert count_targets([long] * 1001) > 10**8
    with pytest.raises(ValueError, match="more than 4,294,967,296 tokens"):
        count_targets([long] * 50_000)


def test_a_request_of_exactly_the_longest_length_is_allowed():
    ids = np.broadcast_to(1, 2**24)
    assert count_targets(ForwardInput(input_tokens=ids, target_tokens=ids)) == 2**24
