"""The same loop gives the one-process gradient. Each case runs on every rank of a world."""

import pytest
import torch
import torch.distributed as dist

from tests.architectures import build
from tests.distributed.engines import (
    assert_all_same_outputs,
    assert_one_process_gradients,
    engines,
    loss_of,
    one_process,
    own,
    pair,
    ragged,
    recompute_for,
    recorded_collectives,
    train,
    under,
)
from tests.reference import group, request, tokens, with_lora
from trainer_rank import ForwardInput, TrainerRank, count_targets


def replicated(engine, count=7, **options):
    model, twin = pair(engine, **options)
    items = [*ragged(count), [], request(9, 50, top_k=3, entropy=True, hidden_states=True)]
    seen = train(TrainerRank(model, max_child_tokens=60), items, one_process(twin, items))
    assert_one_process_gradients(model, twin)
    return [index for indices, _ in seen for index in indices]


@engines
@pytest.mark.parametrize("size", [2, 3])
def test_replicated_items_are_assigned_and_give_the_one_process_gradient(worlds, size, engine):
    parts = worlds[size].run(replicated, engine)
    assert all(len(part) >= 2 for part in parts)
    assert sorted(index for part in parts for index in part) == list(range(9))


def local(engine, counts, **options):
    model, twin = pair(engine, **options)
    everyone = [ragged(count, 20 * i + 1) for i, count in enumerate(counts)]
    expected = own([one_process(twin, items) for items in everyone])
    rank = TrainerRank(model, data="local", max_child_tokens=40, recompute=recompute_for(options))
    with recorded_collectives() as calls:
        seen = train(rank, own(everyone), expected)
    assert_one_process_gradients(model, twin)
    return len(seen), calls


@engines
@pytest.mark.parametrize("counts", [(3, 1), (3, 0), (0, 2), (1, 0, 3)], ids=str)
def test_ranks_with_unequal_numbers_of_micro_batches_make_the_same_collectives(
    worlds, engine, counts
):
    batches, calls = zip(*worlds[len(counts)].run(local, engine, counts), strict=True)
    assert batches == counts
    assert calls[0]
    assert all(theirs == calls[0] for theirs in calls)


def test_ddp_reduces_once_a_call(two):
    [(_, few), _], [(_, many), _] = (two.run(local, "ddp", counts) for counts in [(1, 1), (5, 3)])
    model = build("llama")
    broadcasts = [("broadcast", buffer.nbytes) for buffer in model.buffers()]
    assert few == many == [*broadcasts, ("allreduce", sum(p.numel() for p in model.parameters()))]


def free_body():
    """What a sum during the last backward would break."""
    model, twin = pair("ddp")
    everyone = [ragged(2), ragged(1, 9)]
    rank = TrainerRank(model, data="local", max_child_tokens=40)
    for batch in rank.forward_micro_batches(own(everyone)):
        for _ in range(2):
            loss_of(batch.outputs).backward(retain_graph=True)
            one_process(twin, batch.inputs)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)
    one_process(twin, own(everyone[::-1]) * 2)
    assert_one_process_gradients(model, twin)


def test_a_ddp_body_may_take_two_backwards_and_sees_only_its_own_gradient(two):
    two.run(free_body)


def one_rank_replays(engine):
    model, twin = pair(engine, chunks=False)
    everyone = [[group(20, [150] * 8, 1)], ragged(1)]
    rank = TrainerRank(model, data="local")
    for _ in range(2):  # a library may make its workspace in the first
        [(_, stats)] = train(rank, own(everyone))
    rank.memory_budget = own([stats.estimated_required_bytes // 3, None])
    model.zero_grad()
    expected = own([one_process(twin, items) for items in everyone])
    [(_, stats)] = train(rank, own(everyone), expected)
    assert_one_process_gradients(model, twin)
    return stats.replayed_count


@engines
def test_a_rank_may_replay_while_another_keeps_its_child(two, engine):
    first, second = two.run(one_rank_replays, engine)
    assert first > second == 0


def two_calls(engine):
    model, twin = pair(engine)
    rank = TrainerRank(model)
    for step in range(2):
        optimizers = [torch.optim.SGD(trained.parameters(), lr=0.05) for trained in (model, twin)]
        for items in (ragged(4, step + 1), ragged(1, step + 9)):
            train(rank, items, one_process(twin, items))
        for optimizer in optimizers:
            optimizer.step()
        assert_one_process_gradients(model, twin)


@engines
def test_two_calls_before_one_step_accumulate(three, engine):
    three.run(two_calls, engine)


def after_the_engines_own_steps(engine, options):
    model, twin = pair(engine, **options)
    ids = [tokens(7, seed)[None] for seed in range(dist.get_world_size())]

    def plain_step():
        model(own(ids)).logits.square().mean().backward()
        twin(torch.cat(ids)).logits.square().mean().backward()

    plain_step()
    with torch.no_grad():
        model(own(ids))
    if engine == "ddp":
        model(own(ids))  # its reducer now waits for a backward
    items = ragged(3)
    train(TrainerRank(model), items, one_process(twin, items))
    plain_step()
    assert_one_process_gradients(model, twin)


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("ddp", {}),
        ("ddp", dict(find_unused_parameters=True, gradient_as_bucket_view=True)),
        ("ddp", dict(static_graph=True)),
        ("fsdp", {}),
    ],
    ids=str,
)
def test_the_engine_averages_as_ever_before_and_after_a_call(two, engine, options):
    two.run(after_the_engines_own_steps, engine, options)


def after_no_sync():
    model, twin = pair("ddp")
    rank, items, ids = TrainerRank(model), ragged(2), [tokens(7, seed)[None] for seed in range(2)]
    train(rank, items, one_process(twin, items))
    with model.no_sync():
        model(own(ids)).logits.square().mean().backward()
    twin(torch.cat(ids)).logits.square().mean().backward()
    train(rank, items, one_process(twin, items))
    assert_one_process_gradients(model, twin)


def test_a_backward_under_no_sync_is_averaged_and_earlier_gradients_count_once(two):
    two.run(after_no_sync)


def ignored_targets(engine):
    model, twin = pair(engine)
    ignored = ForwardInput(input_tokens=tokens(8, 1), target_tokens=[-100] * 8)
    everyone = [ragged(1), [ignored]]
    expected = own([one_process(twin, items) for items in everyone])
    rank = TrainerRank(model, data="local")
    train(rank, own(everyone), expected)
    assert_one_process_gradients(model, twin)
    assert rank.reduce(torch.tensor(count_targets(own(everyone)))) == count_targets(everyone)


@engines
def test_a_rank_whose_targets_are_all_ignored_adds_zero(two, engine):
    two.run(ignored_targets, engine)


def adapters(engine, checkpointing):
    def adapted():
        model = build("llama")
        for seed, name in enumerate(["a", "b", "unused"]):
            layers = {"layers_to_transform": [1], "target_modules": ["q_proj"]} if seed else {}
            model = with_lora(model, name, seed, **layers)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora_" in name)
        return model

    model, twin = adapted(), adapted()
    if checkpointing:
        model.gradient_checkpointing_enable()
        model.train()
    model = under(engine, model)
    reference = request(7, 3, adapter=None, no_grad=True)
    everyone = [
        [group(5, [4, 6], 1, adapter="a"), [reference, request(7, 3, adapter="b")]],
        [request(9, 4, adapter="b")],
    ]
    expected = own([one_process(twin, items) for items in everyone])
    rank = TrainerRank(model, data="local", recompute="model" if checkpointing else "auto")
    train(rank, own(everyone), expected)
    assert_one_process_gradients(model, twin)  # and the unused adapter has none


@engines
@pytest.mark.parametrize("checkpointing", [False, True])
def test_ranks_may_train_different_adapters(two, engine, checkpointing):
    two.run(adapters, engine, checkpointing)


def in_step(engine):
    model, twin = pair(engine)
    everyone = [ragged(3), [], ragged(1, 30)]
    one_process(twin, [item for items in everyone for item in items])
    rank, counts = TrainerRank(model, data="local", max_child_tokens=40), []
    for batch in rank.forward_micro_batches(own(everyone), yield_empty=True):
        if batch.indices:
            loss_of(batch.outputs).backward()
        counts.append(int(rank.reduce(torch.tensor(len(batch.indices)))))
    assert_one_process_gradients(model, twin)
    assert [batch.indices for batch in rank.forward_micro_batches([], yield_empty=True)] == [[]]
    assert list(rank.forward_micro_batches([])) == []
    return counts


@engines
def test_yield_empty_gives_every_rank_as_many_micro_batches(three, engine):
    assert three.run(in_step, engine) == [[2, 1, 1]] * 3


def reductions(engine):
    rank, value = TrainerRank(pair(engine)[0]), dist.get_rank() + 1.0
    strided = torch.full((2, 2), value)[:, 0]
    assert rank.reduce(strided) is strided
    ops = dist.ReduceOp.MAX, dist.ReduceOp.AVG
    with pytest.raises(ValueError, match="one type and shape on every rank"):
        rank.reduce(torch.zeros(dist.get_rank()))
    return strided.tolist() + [rank.reduce(torch.tensor(value), op).item() for op in ops]


@engines
def test_reduce_works_in_place(three, engine):
    assert three.run(reductions, engine) == [[6, 6, 3, 2]] * 3


def forward(engine, data):
    model, twin = pair(engine)
    rank = TrainerRank(model, data=data)
    everyone = [ragged(2), ragged(1, 9)] if data == "local" else [ragged(2)]
    mine = dist.get_rank() % len(everyone)
    for _ in range(2):
        expected = [one_process(twin, items) for items in everyone][mine]
        outputs = rank.forward(everyone[mine])
        assert_all_same_outputs(outputs, expected)
        loss_of(outputs).backward()
    assert_one_process_gradients(model, twin)


@engines
@pytest.mark.parametrize("data", ["replicated", "local"])
def test_forward_and_its_backward_give_the_one_process_gradient(two, engine, data):
    two.run(forward, engine, data)


def forward_in_the_body(engine):
    model, twin = pair(engine, lora={})
    everyone = [ragged(2), [], ragged(1, 30)]
    items = [item for part in everyone for item in part]
    one_process(twin, items + items)
    rank = TrainerRank(model, data="local", max_child_tokens=40)
    for batch in rank.forward_micro_batches(own(everyone)):
        reference = rank.forward(batch.inputs, adapter=None, no_grad=True)
        with twin.disable_adapter(), torch.no_grad():
            expected = one_process(twin, batch.inputs)
        assert_all_same_outputs(reference, expected)
        (loss_of(batch.outputs) + loss_of(rank.forward(batch.inputs))).backward()
    assert_one_process_gradients(model, twin)


@engines
def test_forward_in_the_body_needs_nothing_from_a_rank_without_items(three, engine):
    three.run(forward_in_the_body, engine)


def without_gradients(engine):
    model, twin = pair(engine)
    items, indices = ragged(5), []
    with torch.no_grad():
        expected = one_process(twin, items)
    for batch in TrainerRank(model, max_child_tokens=40).forward_micro_batches(items, no_grad=True):
        assert_all_same_outputs(batch.outputs, batch.select(expected))
        indices += batch.indices
    assert all(parameter.grad is None for parameter in model.parameters())
    return indices


@engines
def test_a_call_without_gradients_makes_none(two, engine):
    first, second = two.run(without_gradients, engine)
    assert sorted(first + second) == list(range(5))
