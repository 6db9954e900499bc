"""Refusals come before any gradient, and each of their suggestions works."""

import json
import pickle
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.architectures import build
from tests.reference import (
    allocate,
    assert_matches_plain_model,
    group,
    request,
    take_gradients,
    train,
    unchunkable,
    with_lora,
)
from trainer_rank import ForwardInput, TrainerRank, TrainerRankMemoryError
from trainer_rank.carry.offload import Offload
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.testing import cpu_memory_limit

MB = 10**6
SHORT = [request(9 + i, i) for i in range(6)]


def refusal(rank, items, body=None, **options):
    with pytest.raises(TrainerRankMemoryError) as caught:
        train(rank, items, body, **options)
    return caught.value


def gradient_heavy():
    """Its gradients take 5.2 MB, and a token's activations 7 kB, or 3 kB when recomputed."""
    return unchunkable(build("llama", vocab_size=20_000))


def budget_for_the_smallest_plan(model, item):
    return 1.02 * refusal(TrainerRank(model, memory_budget=6 * MB), [item]).predicted_peak_bytes


def test_every_item_that_cannot_fit_is_named_before_any_forward_of_the_call():
    model = build("llama")
    items = [*SHORT[:3], request(1200, 0), [], [SHORT[3], request(1000, 1)], *SHORT[4:]]
    rank = TrainerRank(model, memory_budget=MB // 2)
    error = refusal(rank, items)
    assert not take_gradients(model)
    assert (error.refused_indices, error.completed_indices) == ((3, 5), ())
    assert "Item 3 does not fit" in str(error) and "for activations" in str(error)
    assert error.predicted_peak_bytes > MB // 2 >= error.usable_limit_bytes

    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    rest = [item for index, item in enumerate(items) if index not in error.refused_indices]
    assert_matches_plain_model(model, rank, rest)


def test_an_item_is_not_taken_to_fit_because_one_with_a_longer_no_grad_request_does():
    def item(trained, untrained):
        return [request(trained, 0), request(untrained, 1, no_grad=True)]

    rank = TrainerRank(unchunkable(build("llama")), memory_budget=4 * MB)
    error = refusal(rank, [item(9, 9), item(60, 1500), item(1400, 50)])
    assert (error.refused_indices, error.completed_indices) == ((2,), ())


def test_an_item_is_not_taken_to_fail_because_one_with_its_outputs_in_one_request_does():
    def item(*returned):
        masks = (torch.arange(400) >= 400 - rows for rows in returned)
        return [
            ForwardInput(input_tokens=[3 + i] * 400, logits=True, output_mask=mask, no_grad=True)
            for i, mask in enumerate(masks)
        ]

    rank = TrainerRank(build("llama", vocab_size=400), memory_budget=1.1 * MB)
    uneven, even, largest = item(397, 1, 1, 1), item(100, 100, 100, 101), item(*[400] * 4)
    train(rank, [even])
    assert refusal(rank, [uneven, even, even[:1], largest]).refused_indices == (0, 3)


def test_forward_has_no_item_to_drop():
    with pytest.raises(TrainerRankMemoryError, match=r"input of forward\(\) does not") as caught:
        TrainerRank(build("llama"), memory_budget=MB // 2).forward([SHORT[0], request(1000, 0)])
    assert caught.value.refused_indices == () and "refused_indices" not in str(caught.value)


def test_an_item_that_fits_only_before_the_gradients_exist_goes_first():
    model, long = gradient_heavy(), request(2000, 0)
    rank = TrainerRank(model, memory_budget=budget_for_the_smallest_plan(model, long))
    batches = rank.forward_micro_batches([*SHORT, long])
    assert next(batches).indices == [6]
    batches.close()
    assert sum(stats.logical_tokens for stats in train(rank, [*SHORT, long])) == 2069

    model.zero_grad()
    error = refusal(rank, [*SHORT, long, request(2000, 1)])
    assert not take_gradients(model)
    assert len(error.refused_indices) == 1 and error.refused_indices[0] in (6, 7)
    assert "once the other items have made 5.0 MiB of gradients" in str(error)


@pytest.mark.filterwarnings("ignore:.*runs as padded rows")
def test_padding_does_not_part_items_that_must_go_first_together():
    model = build("bloom", vocab_size=200_000)
    items = [request(150, 0), *(request(4, seed) for seed in range(1, 4))]
    budget = 2.3 * sum(parameter.nbytes for parameter in model.parameters())
    [stats] = train(TrainerRank(model, memory_budget=budget), items)
    assert stats.logical_tokens == 162


def test_speed_does_not_part_items_that_must_go_first_together():
    model, items = gradient_heavy(), [request(600, 0), request(600, 1)]
    [stats] = train(TrainerRank(model, memory_budget=9 * MB), items)
    assert stats.recomputed_layers and stats.logical_tokens == 1200


def test_items_that_go_first_together_are_logged_as_limited_by_memory(tmp_path):
    model, pair, log = gradient_heavy(), group(1990, [10, 10], 0), tmp_path / "log.jsonl"
    budget = 1.03 * budget_for_the_smallest_plan(model, request(2000, 0))
    train(TrainerRank(model, memory_budget=budget, log=log), [*SHORT, *pair])
    first, *_ = map(json.loads, log.read_text().splitlines())
    assert (first["items"], first["limited_by"]) == (2, "memory")


def test_a_refusal_that_only_the_loop_body_causes_keeps_the_earlier_gradients():
    model, kept = unchunkable(build("llama")), []
    rank = TrainerRank(model, memory_budget=6 * MB)
    items = [SHORT[0], request(1100, 1)]
    error = refusal(rank, items, lambda _: kept.append(allocate(3 * MB)))
    assert (error.completed_indices, error.refused_indices) == ((0,), (1,))
    assert "Free the 2.9 MiB that earlier" in error.suggestion
    assert "del batch" not in error.suggestion
    assert take_gradients(model)


@pytest.mark.parametrize("in_chunks", [True, False])
def test_the_suggested_budget_and_length_both_work(in_chunks):
    model, long = build("llama") if in_chunks else unchunkable(build("llama")), request(800, 0)
    rank = TrainerRank(model, memory_budget=0.5 * MB if in_chunks else 2 * MB)
    suggestion = refusal(rank, [*SHORT, long]).suggestion
    assert "on the device" not in suggestion
    length = int(re.search(r"to ([\d,]+) tokens", suggestion)[1].replace(",", ""))
    train(rank, [*SHORT, request(length, 0)])
    model.zero_grad()
    refusal(rank, [*SHORT, request(length * 11 // 10, 0)])
    rank.memory_budget = re.search(r"memory_budget to ([\d.]+ \w+)", suggestion)[1]
    train(rank, [*SHORT, long])


def just_enough_for(item, name, **options):
    """A rank whose budget is what this item's smallest plan needs."""
    rank = TrainerRank(build(name), **options)
    train(rank, [request(9, 0, no_grad=item[0].no_grad)])
    rank.memory_budget = 20_000
    rank.memory_budget = 1.01 * refusal(rank, [item]).predicted_peak_bytes
    return rank


def test_a_group_that_fits_only_in_small_chunks_is_not_refused_by_the_first_check():
    item = group(60, [40, 200, 3, 200, 200], 0, no_grad=True)
    rank = just_enough_for(item, "llama")
    assert refusal(rank, [item, request(2000, 0, no_grad=True)]).refused_indices == (1,)


def test_a_group_needs_no_more_room_to_offload_than_its_plan_uses(tmp_path):
    item = group(60, [200, 200, 200, 3, 40], 0, no_grad=True)
    rank = just_enough_for(item, "llama", offload=tmp_path)
    used_bytes = next(rank.forward_micro_batches([item])).stats.offloaded_bytes
    with mock.patch.object(Offload, "limit_bytes", return_value=used_bytes):
        assert next(rank.forward_micro_batches([item])).stats.offloaded_bytes == used_bytes > 0


def test_a_budget_is_not_what_to_raise_when_the_device_is_full():
    with cpu_memory_limit(MB // 2):
        error = refusal(TrainerRank(build("llama"), memory_budget="1GiB"), [request(1000, 0)])
    assert "on the device" in error.suggestion and "memory_budget" not in str(error)


def test_checkpointing_is_suggested_only_where_it_is_off_and_would_be_enough():
    model = unchunkable(build("llama", num_hidden_layers=8))
    rank = TrainerRank(model, memory_budget=12 * MB, recompute="model")
    suggestion = refusal(rank, [request(1000, 0)]).suggestion
    assert "Use activation checkpointing" in suggestion and "recompute='auto'" in suggestion
    automatic = TrainerRank(model, memory_budget=12 * MB)
    assert train(automatic, [request(1000, 0)])[0].recomputed_layers
    assert "checkpointing" not in refusal(automatic, [request(3000, 0)]).suggestion
    assert "checkpointing" not in refusal(rank, [request(9000, 0)]).suggestion
    assert "checkpointing" not in refusal(rank, [request(19_000, 0)], no_grad=True).suggestion
    model.gradient_checkpointing_enable()
    assert "Call model.train()" in refusal(rank, [request(1000, 0)]).suggestion
    model.train()
    train(rank, [request(1000, 0)])
    assert "checkpointing" not in refusal(rank, [request(3000, 0)]).suggestion


def test_logits_are_blamed_only_where_doing_without_them_is_enough():
    rank = TrainerRank(with_lora(gradient_heavy()), memory_budget=10 * MB)
    wide = request(300, 0, logits=True)
    assert "map_logits" in refusal(rank, [wide]).suggestion
    train(rank, [replace(wide, logits=False, hidden_states=True)])
    suggestion = refusal(rank, [request(5000, 0, logits=True)]).suggestion
    assert "map_logits" not in suggestion and "LoRA" not in suggestion


@pytest.mark.slow
def test_a_group_that_needs_a_second_copy_of_the_gradients_is_told_how_to_avoid_it():
    model, item = gradient_heavy(), [request(300, i, hidden_states=True) for i in range(12)]
    rank = TrainerRank(model, memory_budget=11.5 * MB)
    next(rank.forward_micro_batches([item] * 8))
    for parameter in model.parameters():  # only hooks make it need that copy
        parameter.register_hook(lambda gradient: None)
    suggestion = refusal(rank, [item] * 8).suggestion  # too many to go first together
    assert "pass each as an item" in suggestion and "as with LoRA" in suggestion
    train(rank, item * 8)
    train(TrainerRank(with_lora(model), memory_budget=11.5 * MB), [item] * 8)


def test_del_batch_is_suggested_where_the_last_outputs_are_all_that_is_in_the_way():
    rank = TrainerRank(build("llama", vocab_size=20_000))
    items = [ForwardInput(input_tokens=[3 + i] * 100, logits=True) for i in range(2)]
    with cpu_memory_limit(12 * MB):
        with pytest.raises(TrainerRankMemoryError, match="del batch") as caught:
            for _ in rank.forward_micro_batches(items, no_grad=True):
                pass
        assert "LoRA" not in caught.value.suggestion
        del _, caught
        for batch in rank.forward_micro_batches(items, no_grad=True):
            del batch


def test_the_optimizers_state_is_named_when_it_took_the_room():
    model, items = gradient_heavy(), [request(3000, 0)]
    rank = TrainerRank(model)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    with cpu_memory_limit(22 * MB):
        assert "optimizer" not in str(refusal(rank, [request(9000, 0)]))
        train(rank, items)
        optimizer.step()
        optimizer.zero_grad()
        error = refusal(rank, items)
        assert "The optimizer's state has taken 9.9 MiB" in str(error)
        assert "optimizer with less state" in error.suggestion
        assert "optimizer" not in str(refusal(rank, [request(9000, 0)]))


def children_estimated(rank, items):
    """The refusal of these items, and how many children were estimated on the way."""
    estimate = MemoryModel.estimate
    with mock.patch.object(MemoryModel, "estimate", autospec=True, side_effect=estimate) as spy:
        error = refusal(rank, items)
    return error, sum(len(call.args[1]) for call in spy.call_args_list)


def test_refusing_twenty_items_takes_little_more_than_refusing_the_worst():
    rank = TrainerRank(build("llama"), memory_budget=MB // 2)
    items = [request(4000 - 20 * (i * 7 % 20), i) for i in range(20)][::-1]
    worst, for_one = children_estimated(rank, items[-1:])
    error, for_all = children_estimated(rank, items)
    assert error.refused_indices == tuple(range(20)) and "Item 19 does not" in str(error)
    assert error.predicted_peak_bytes == worst.predicted_peak_bytes
    assert for_all < 1.5 * for_one
