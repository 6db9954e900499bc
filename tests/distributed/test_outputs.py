"""Router logits and scores give the one-process gradient under each engine."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForTokenClassification

from tests.architectures import build
from tests.distributed.engines import (
    assert_one_process_gradients,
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
from trainer_rank import ForwardInput, TrainerRank


def branches(count, length, **fields):
    sequences = (torch.cat([tokens(20, 0), tokens(length, i + 1)]) for i in range(count))
    return [ForwardInput(input_tokens=one, **fields) for one in sequences]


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
    rank = TrainerRank(model, data="local", recompute="model")
    for _ in range(2):  # a library may make its workspace in the first
        [(_, stats)] = train(rank, own(everyone))
    rank.memory_budget = own([0.7 * stats.estimated_required_bytes, None])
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
