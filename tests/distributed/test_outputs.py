"""Router logits, scores and `map_logits` give the one-process gradient under each engine."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForTokenClassification

from tests.architectures import build
from tests.distributed.engines import (
    assert_one_process_gradients,
    device,
    mesh,
    one_process,
    own,
    pair,
    ragged,
    recompute_for,
    train,
    under,
)
from tests.model.test_scores import classifier
from tests.reference import tokens, with_lora
from trainer_rank import ForwardInput, TrainerRank, TrainerRankRuntimeSupportError


def branches(count, length, **fields):
    sequences = (torch.cat([tokens(20, 0), tokens(length, i + 1)]) for i in range(count))
    return [ForwardInput(input_tokens=ids, **fields) for ids in sequences]


def sharded(model, head_apart):
    for module in list(model.modules()):
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh(2))
    if head_apart:
        fully_shard(model.score, mesh=mesh(2))
    return fully_shard(model, mesh=mesh(2))


def one_rank_replays(engine, output, peft):
    """The loss has only this output, so a router's gradient passes through no last layer."""
    twin = classifier() if output == "scores" else build("mixtral")
    twin = with_lora(twin, task_type="SEQ_CLS") if peft else twin
    model = copy.deepcopy(twin)
    model = under(engine, model) if engine == "ddp" else sharded(model, engine == "head apart")
    everyone = [[branches(6, 110, **{output: True})], [branches(2, 5, **{output: True})]]
    rank = TrainerRank(model, data="local")
    for _ in range(2):  # a library may make its workspace in the first
        [(_, stats)] = train(rank, own(everyone))
    fraction = 0.4 if output == "scores" else 0.3  # less than recomputing every layer takes
    rank.memory_budget = own([fraction * stats.estimated_required_bytes, None])
    model.zero_grad()
    expected = own([one_process(twin, items) for items in everyone])
    [(_, stats)] = train(rank, own(everyone), expected)
    assert_one_process_gradients(model, twin)
    return stats.replayed_count


@pytest.mark.parametrize(
    ("engine", "output", "peft"),
    [
        ("ddp", "router_logits", False),
        ("fsdp", "router_logits", False),
        ("ddp", "scores", True),
        ("fsdp", "scores", True),
        ("head apart", "scores", False),
    ],
)
def test_one_rank_replays_and_another_does_not(two, engine, output, peft):
    first, second = two.run(one_rank_replays, engine, output, peft)
    assert first > second == 0


def unlike_ranks(engine, output, **options):
    """Rank 0 has two micro-batches with only this output. Rank 1 has one with another, or none."""
    model, twin = pair(engine, **options)
    others = ragged(1) if output == "router_logits" else []
    everyone = [[branches(2, length, **{output: True}) for length in (9, 8)], others]
    rank = TrainerRank(model, data="local", max_child_tokens=40, recompute=recompute_for(options))
    seen = train(rank, own(everyone), own([one_process(twin, items) for items in everyone]))
    assert_one_process_gradients(model, twin)
    return len(seen)


TOKEN_SCORES = {"auto": AutoModelForTokenClassification, "num_labels": 3}


@pytest.mark.parametrize(
    ("engine", "output", "options"),
    [
        ("ddp", "router_logits", dict(name="mixtral")),
        ("fsdp", "router_logits", dict(name="mixtral", head="tail", checkpointing="plain")),
        ("fsdp", "router_logits", dict(name="mixtral", checkpointing="reentrant")),
        ("ddp", "scores", dict(config=TOKEN_SCORES)),
        ("fsdp", "scores", dict(config=TOKEN_SCORES, head="own")),
    ],
    ids=["ddp routers", "checkpointed", "reentrant", "ddp scores", "fsdp scores"],
)
def test_one_rank_may_ask_for_an_output_that_another_does_not(two, engine, output, options):
    first, second = two.run(unlike_ranks, engine, output, **options)
    assert first == 2 > second


REQUESTS = [ForwardInput(input_tokens=tokens(9 + 4 * i, i), hidden_states=True) for i in range(3)]


def log_sum(logits):
    return logits.logsumexp(-1)


def mapped_loss(rank, outputs):
    return sum(rank.map_logits(log_sum, output.hidden_states).sum() for output in outputs)


def mapped_gradients(name, only_head):
    model, twin = pair("ddp", name)
    for module in (model.module, twin):
        module.model.requires_grad_(not only_head)

    def expect():
        sum(log_sum(twin(r.input_tokens[None]).logits).sum() for r in REQUESTS).backward()

    rank, uneven = TrainerRank(model), own([REQUESTS[:1], REQUESTS[1:]])
    for batch in rank.forward_micro_batches(REQUESTS):
        mapped_loss(rank, batch.outputs).backward()
    expect()
    assert_one_process_gradients(model, twin)

    cases = [("replicated", REQUESTS, None), ("replicated", uneven, None), ("local", uneven, None)]
    if only_head:
        cases += [("replicated", REQUESTS, True), ("local", uneven, True)]
    for data, requests, no_grad in cases:
        rank = TrainerRank(model, data=data)
        for _ in range(2):  # the second backward adds to gradients that are already summed
            mapped_loss(rank, rank.forward(requests, no_grad=no_grad)).backward()
            expect()
        assert_one_process_gradients(model, twin)


@pytest.mark.parametrize(("name", "only_head"), [("qwen2", False), ("phi", False), ("phi", True)])
def test_map_logits_under_ddp_gives_the_summed_gradient_in_a_loop_and_after_forward(
    two, name, only_head
):
    two.run(mapped_gradients, name, only_head)


def map_logits_is_refused():
    rank = TrainerRank(pair("fsdp2")[0])
    if dist.get_rank() == 0:
        with pytest.raises(TrainerRankRuntimeSupportError, match="not supported under FSDP2"):
            rank.map_logits(log_sum, torch.zeros(4, 32, device=device()))


def test_map_logits_under_fsdp2_is_refused_without_waiting_for_other_ranks(two):
    two.run(map_logits_is_refused)
