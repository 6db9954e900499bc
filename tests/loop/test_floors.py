"""Floors, seen from outside: through `stats.floor_bytes`, later plans and refusals."""

import gc

import pytest
import torch

from tests.architectures import build
from tests.reference import (
    allocate,
    assert_matches_plain_model,
    coupled_loss,
    group,
    in_children,
    request,
    train,
    unchunkable,
    with_lora,
)
from trainer_rank import PeakTracker, TrainerRank, TrainerRankMemoryError, TrainerRankWarning
from trainer_rank.cost.profile import MAX_FLOORS

MB = 10**6


def make_group(seed=0, lengths=(100, 100, 100, 100), **fields):
    """No two share a first token, so the geometry does not depend on the seed."""
    group = [request(length, 10 * seed + i, **fields) for i, length in enumerate(lengths)]
    for i, member in enumerate(group):
        member.input_tokens[0] = 3 + (i + seed) % len(group)
    return group


GROUP = make_group()


def spike(nbytes):
    allocate(nbytes)


def warm_rank(model=None, **options):
    """Probed, with gradients in place, and with no floor."""
    rank = TrainerRank(model or build("llama"), **{"max_child_tokens": 1, **options})
    train(rank, [request(5, 0)])
    gc.collect()
    return rank


def floor(rank, item=GROUP, **options):
    batches = rank.forward_micro_batches([item], **options)
    return next(batches).stats.floor_bytes


def test_the_floor_is_the_peak_from_the_first_childs_baseline_through_backward():
    rank = warm_rank()
    with PeakTracker("cpu") as tracker:
        [first] = train(rank, [GROUP], lambda _: allocate(9 * MB))
    assert (first.subforward_count, first.floor_bytes) == (4, 0)
    assert floor(rank) == tracker.peak_bytes > 10 * MB


def test_an_earlier_childs_peak_survives_the_later_ones():
    model = build("llama")
    rank = warm_rank(model)
    sizes = [20 * MB, 0, 0, 0]
    with model.register_forward_pre_hook(in_children(lambda *_: spike(sizes.pop(0)))):
        train(rank, [GROUP])
    assert 20 * MB <= floor(rank) < 21 * MB


def test_the_floor_is_a_maximum_and_the_margin_is_applied_once():
    rank = warm_rank()
    train(rank, [GROUP], lambda _: allocate(50 * MB))
    seen = floor(rank)
    for _ in range(40):
        [stats] = train(rank, [GROUP])
    assert stats.floor_bytes == seen
    assert 1.1 * seen <= stats.estimated_required_bytes < 1.11 * seen
    assert train(rank, [request(100, 9)])[0].estimated_required_bytes < 5 * MB
    rank.reset_profile()
    assert floor(rank) == 0


def test_freeing_older_memory_never_lowers_it():
    floors = []
    for older in ([], [allocate(30 * MB)]):
        rank = warm_rank()
        train(rank, [GROUP], lambda _, older=older: (older.clear(), allocate(9 * MB)))
        floors.append(floor(rank))
    assert floors[0] == floors[1] > 9 * MB


def test_each_micro_batch_records_on_resumption_the_last_one_too():
    rank = warm_rank()
    items = [GROUP, make_group(lengths=(50, 60))]
    train(rank, items)
    assert all(stats.floor_bytes > 0 for stats in train(rank, items))


def test_items_of_one_long_prompt_are_split_together_and_have_a_floor():
    model, items = build("llama"), group(1500, (9, 10, 11, 12), 0)
    rank = warm_rank(model, max_child_tokens=None, memory_budget=3 * MB)
    train(rank, items[:1])
    model.zero_grad()
    [first] = assert_matches_plain_model(model, rank, items)
    assert first.chunk_count > 1 and first.packed_tokens < 1600 and not first.floor_bytes
    [again] = assert_matches_plain_model(model, rank, items)
    assert 2 * MB < again.floor_bytes < 3 * MB


def test_only_split_micro_batches_have_floors():
    rank = warm_rank(max_child_tokens=None)
    mixed = [*GROUP, request(9, 0, no_grad=True)]
    for item in (GROUP, mixed):
        train(rank, [item])
        assert floor(rank, item) == 0


@pytest.mark.parametrize("how", ["break", "close", "throw", "error", "second loop", "forward"])
def test_nothing_is_recorded_without_a_normal_resumption(how):
    rank = warm_rank()
    if how == "forward":
        coupled_loss(rank.forward(GROUP)).backward()
    elif how == "break":
        for batch in rank.forward_micro_batches([GROUP]):
            coupled_loss(batch.outputs).backward()
            break
    elif how == "error":
        with pytest.raises(ZeroDivisionError):
            train(rank, [GROUP], lambda _: 1 / 0)
    else:
        batches = rank.forward_micro_batches([GROUP])
        coupled_loss(next(batches).outputs).backward()
        if how == "close":
            batches.close()
        elif how == "throw":
            with pytest.raises(KeyError):
                batches.throw(KeyError())
        else:
            train(rank, [request(5, 0)])
            with pytest.raises(RuntimeError, match="ended by a later forward_micro_batches"):
                next(batches)
    assert floor(rank) == 0


def test_the_key_ignores_tokens_and_child_order_but_not_the_composition():
    rank = warm_rank()
    train(rank, [GROUP])
    assert floor(rank, make_group(seed=1)) == floor(rank) > 0
    for other in (
        make_group(lengths=(100, 100, 100, 101)),
        make_group(entropy=True),
        make_group(no_grad=True),
        [GROUP[:2], GROUP[2:]],
    ):
        assert floor(rank, other) == 0


def test_the_key_has_the_geometry():
    rank = warm_rank(max_child_tokens=200)
    train(rank, [GROUP])
    sharing = make_group()
    sharing[1].input_tokens[:5] = sharing[0].input_tokens[:5]
    assert floor(rank) > floor(rank, sharing) == 0


MODE_CHANGES = {
    "dtype": lambda model: model.double(),
    "checkpointing": lambda model: model.gradient_checkpointing_enable(),
    "train mode": lambda model: model.eval(),
    "what is trained": lambda model: model.lm_head.requires_grad_(False),
    "gradients": lambda model: model.zero_grad(),
}


@pytest.mark.parametrize("change", MODE_CHANGES.values(), ids=MODE_CHANGES)
def test_the_key_has_the_models_mode(change):
    model = build("llama").train()
    rank = warm_rank(model)
    train(rank, [GROUP])
    assert floor(rank) > 0
    change(model)
    assert floor(rank) == 0


def test_the_key_has_the_adapter_and_autocast():
    rank = warm_rank(with_lora(build("llama")))
    train(rank, [GROUP], no_grad=True)
    assert floor(rank, no_grad=True) > floor(rank, no_grad=True, adapter=None) == 0
    with torch.autocast("cpu", torch.bfloat16):
        assert floor(rank, no_grad=True) == 0


@pytest.mark.slow
def test_a_full_table_says_so_and_keeps_what_it_has():
    rank = warm_rank(build("llama", num_hidden_layers=1))
    items = [make_group(lengths=(1 + i // 33, 1 + i % 33)) for i in range(MAX_FLOORS + 1)]
    for _ in rank.forward_micro_batches(items[:-1], no_grad=True):
        pass
    with pytest.warns(TrainerRankWarning, match=r"floors is full \(1,024\)"):
        train(rank, items[-1:], no_grad=True)
    assert floor(rank, items[-1], no_grad=True) == 0
    train(rank, items[:1], lambda _: allocate(MB), no_grad=True)
    assert floor(rank, items[0], no_grad=True) > MB


def heavy(where, model, nbytes):
    """A loop body whose own memory comes at one moment, or stays throughout."""

    def body(batch):
        held = allocate(nbytes) if where == "throughout" else None
        if where == "loss":
            spike(nbytes)
        loss = coupled_loss(batch.outputs)
        hooked = {
            "early": [output.target_logprobs for output in batch.outputs[0]],
            "late": [model.model.embed_tokens.weight],
        }
        hooks = [t.register_hook(lambda _: spike(nbytes)) for t in hooked.get(where, [])]
        loss.backward()
        if where == "after":
            spike(nbytes)
        for hook in hooks:
            hook.remove()
        del held

    return body


@pytest.mark.parametrize(
    ("where", "cap"),  # without a cap, whole requests are split by the budget
    [(where, None) for where in ("loss", "throughout", "late")]
    + [(where, 200) for where in ("loss", "early", "after")],
)
@pytest.mark.slow
def test_a_repeat_of_a_heavy_split_goes_finer_or_is_refused_on_every_plan(where, cap):
    model = build("llama") if cap else unchunkable(build("llama"))
    # Without a cap, recomputed layers would keep the item in one child, and it must be split.
    options = {"max_child_tokens": cap, "recompute": "auto" if cap else "model"}
    group = make_group(lengths=[100] * 8)
    body = heavy(where, model, 12 * MB)
    unsplit = train(warm_rank(model, max_child_tokens=None), [group])[0].estimated_required_bytes
    outcomes = set()
    for share in (1.05, 0.95, 0.9, 0.8, 0.6, 0.3):
        rank = warm_rank(model, memory_budget=0.97 * unsplit, **options)
        with PeakTracker("cpu") as tracker, pytest.warns(TrainerRankWarning, match="over"):  # noqa: PT031
            for first in rank.forward_micro_batches([group]):
                body(first)
        assert first.stats.subforward_count > 1
        assert tracker.peak_bytes > first.stats.estimated_required_bytes
        rank.memory_budget = share * tracker.peak_bytes
        try:
            with PeakTracker("cpu") as tracker:
                for repeat in rank.forward_micro_batches([group]):
                    body(repeat)
        except TrainerRankMemoryError as error:
            outcomes.add("refused")
            assert error.predicted_peak_bytes > 12 * MB  # noqa: PT017
            continue
        outcomes.add("finer")
        assert repeat.stats.replayed_count > first.stats.replayed_count
        assert tracker.peak_bytes <= repeat.stats.estimated_required_bytes <= rank.memory_budget
    assert "refused" in outcomes
    assert "finer" in outcomes or where in ("late", "after")


def test_a_refusal_names_the_floor_that_decided():
    model = build("llama")
    rank = warm_rank(model)
    rank.forward(GROUP, no_grad=True)
    with model.register_forward_pre_hook(lambda *_: spike(20 * MB)):
        train(rank, [GROUP], no_grad=True)
    for _ in range(40):  # which contradict all but the floor
        train(rank, [request(100, 0)], no_grad=True)
    rank.memory_budget = 15 * MB
    with pytest.raises(TrainerRankMemoryError, match=r"A floor decided.*19\.1 MiB"):
        rank.forward(GROUP, no_grad=True)
