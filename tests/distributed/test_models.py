"""Models with buffers, compiled layers, a changing logit transform or code of the user's."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.parallel import DistributedDataParallel

from tests.architectures import build
from tests.distributed.engines import (
    assert_one_process_gradients,
    engines,
    inner,
    loss_of,
    one_process,
    own,
    pair,
    ragged,
    train,
    under,
)
from tests.model.test_users_code import BY_ROW, inject_a_loss, on_a_layer
from tests.reference import group
from trainer_rank import TrainerRank, TrainerRankRuntimeSupportError


def buffers_after(call, **options):
    model, number = build("llama"), dist.get_rank()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["ignored"])
    starts = dict(
        count=torch.zeros(()), flags=torch.zeros(3, 2, dtype=bool).T, ignored=torch.zeros(2)
    )
    for name, start in starts.items():
        model.register_buffer(name, start)
    rank = TrainerRank(DistributedDataParallel(model, **options))
    model.register_buffer("ragged", torch.zeros(1 + number))
    names = *starts, "ragged"
    for name in names:
        model.get_buffer(name).fill_(number)
    earlier_graph = torch.ones((), requires_grad=True) * model.count

    if call == "forward":
        loss_of(rank.forward(ragged(2))).backward()
    elif call == "loop":
        train(rank, ragged(2))
    else:
        list(rank.forward_micro_batches(ragged(2), no_grad=True))
    earlier_graph.backward()
    return {name for name in names if not model.get_buffer(name).any()}


@pytest.mark.parametrize(
    ("call", "options", "broadcast"),
    [
        ("loop", {}, {"count", "flags"}),
        ("forward", {}, {"count", "flags"}),
        ("without gradients", {}, set()),
        ("loop", {"broadcast_buffers": False}, set()),
    ],
)
def test_a_call_with_gradients_broadcasts_the_buffers(two, call, options, broadcast):
    assert two.run(buffers_after, call, **options) == [
        {"count", "flags", "ignored", "ragged"},
        broadcast,
    ]


def compiled_and_checkpointed(engine):
    torch.compiler.reset()
    (model, twin), items, backend = pair(engine, checkpointing="on"), ragged(3), CompileCounter()
    for layer in inner(model).model.layers:
        layer.compile(backend=backend, fullgraph=True)
    train(TrainerRank(model, recompute="model"), items, one_process(twin, items))
    assert_one_process_gradients(model, twin)
    assert backend.frame_count == 1


@engines
def test_compiled_layers_give_one_process_gradients_from_one_graph(two, engine):
    two.run(compiled_and_checkpointed, engine)


def with_trained_scale():
    def scale(model, _, output):
        output.logits = output.logits * model.log_scale.exp()

    model = build("gemma2", tie_word_embeddings=False)
    model.log_scale = torch.nn.Parameter(torch.tensor([0.3]))
    model.register_forward_hook(scale)
    return model


def trained_scale_and_changing_softcap(engine, head):
    plain, twin, items = with_trained_scale(), with_trained_scale(), ragged(3)
    model = under(engine, plain, head=head)
    rank = TrainerRank(model)
    for softcap in (30.0, 1.0):
        plain.config.final_logit_softcapping = twin.config.final_logit_softcapping = softcap
        train(rank, items, one_process(twin, items))
        assert_one_process_gradients(model, twin)


@pytest.mark.parametrize(("engine", "head"), [("ddp", "root"), ("fsdp", "root"), ("fsdp", "own")])
def test_a_trained_scale_after_a_softcap_that_changes(two, engine, head):
    two.run(trained_scale_and_changing_softcap, engine, head)


ITEMS = [[group(60, [10, 30], 1)], [group(12, [3, 9], 2)]]


def with_a_steering_vector(engine):
    model, twin = pair(engine)
    vector, twins_vector = (nn.Parameter(torch.linspace(-1, 1, 32)) for _ in range(2))
    on_a_layer(inner(model), lambda out: out + vector)
    on_a_layer(twin, lambda out: out + twins_vector)
    gradients = []
    for items in ITEMS:
        one_process(twin, items)
        gradients.append(twins_vector.grad)
        twins_vector.grad = None
    [(_, stats)] = train(TrainerRank(model, data="local"), own(ITEMS))
    assert_one_process_gradients(model, twin)
    torch.testing.assert_close(vector.grad, own(gradients), atol=1e-5, rtol=1e-4)
    return stats.packed_tokens < stats.logical_tokens


@engines
def test_a_steering_vector_gets_its_own_ranks_gradient(two, engine):
    assert two.run(with_a_steering_vector, engine) == [True, True]


def with_a_hook_that_only_one_ranks_rows_reach():
    model, twin = pair("fsdp")
    for module in model, twin:
        on_a_layer(module, BY_ROW["past 100 rows"])
    expected = own([one_process(twin, items) for items in ITEMS])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(TrainerRank(model, data="local"), own(ITEMS), expected)
    assert_one_process_gradients(model, twin)
    return any("padded rows" in str(warning.message) for warning in caught)


def test_one_rank_may_pad_while_the_other_shares(two):
    assert two.run(with_a_hook_that_only_one_ranks_rows_reach) == [True, False]


def count_tokens(model):
    embeddings = model.get_input_embeddings()
    embeddings.register_buffer("load", torch.zeros(()))
    embeddings.register_forward_pre_hook(lambda m, x: setattr(m, "load", m.load + x[0].numel()))


def refusal_of(attach):
    model, _ = pair("fsdp")
    attach(model)
    with pytest.raises(TrainerRankRuntimeSupportError) as caught:
        train(TrainerRank(model, data="local"), own(ITEMS))
    assert all(parameter.grad is None for parameter in model.parameters())
    return str(caught.value)


@pytest.mark.parametrize(
    ("attach", "cause"), [(inject_a_loss, "not linear"), (count_tokens, "keeps count in")]
)
def test_under_fsdp2_every_rank_refuses(two, attach, cause):
    assert all(cause in message for message in two.run(refusal_of, attach))
