"""Inside a forward or a backward, FSDP2 runs as it does without us, and the ranks seldom meet.

If one fails there, or runs other units, all get an error, and the next call works.
"""

import collections
import json
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as defaults

from tests.architectures import build
from tests.distributed.engines import (
    assert_one_process_gradients,
    assert_usable,
    device,
    is_last,
    mesh,
    one_process,
    own,
    pair,
    ragged,
    recompute_for,
    train,
    under,
)
from tests.reference import request, tokens
from trainer_rank import TrainerRank


@contextmanager
def counted_store_calls():
    """And the bytes that they return. Polling and cleaning up depend on timing, so are left out."""
    counts = collections.Counter()

    def counting(name):
        original = getattr(dist.Store, name)

        def method(store, key, *args):
            result = original(store, key, *args)
            if name != "check" and args != (0,):
                counts["calls"] += 1
                counts["bytes"] += len(result) if isinstance(result, bytes) else 0
            return result

        return method

    names = ("add", "append", "check", "compare_set", "get", "set", "wait")
    with mock.patch.multiple(dist.Store, **{name: counting(name) for name in names}):
        yield counts


def store_calls(engine, layers):
    model, twin = pair(engine, config={"num_hidden_layers": layers})
    rank, items, found = TrainerRank(model, data="local"), ragged(1), []
    rank.reduce(torch.zeros(()))  # the ranks' very first meeting takes more
    for _ in ("with the first pass of each kind", "without"):
        with counted_store_calls() as counts:
            train(rank, items)
        found.append(counts["calls"])
    one_process(twin, items * 2 * dist.get_world_size())
    assert_one_process_gradients(model, twin)
    return found


@pytest.mark.parametrize("engine", ["fsdp", "hybrid"])
def test_the_store_is_called_no_more_for_more_layers(two, engine):
    few, many = (two.run(store_calls, engine, layers) for layers in (2, 8))
    assert [warm for _, warm in few] == [warm for _, warm in many]
    assert all(0 < warm < cold for cold, warm in few)


def store_bytes():
    rank, items = TrainerRank(pair("fsdp")[0], data="local"), ragged(1)
    train(rank, items)
    with counted_store_calls() as counts:
        train(rank, items)
    return counts["bytes"]


def test_a_rank_reads_no_more_from_the_store_beside_more_ranks_that_agree(two, three):
    # Reading every rank's message would be half as much again. A round's number may gain a digit.
    assert 0 < max(three.run(store_bytes)) < 1.02 * min(two.run(store_bytes))


def prefetch(model, count):
    layers = list(model.model.layers)
    for index, layer in enumerate(layers):
        layer.set_modules_to_forward_prefetch(layers[index + 1 :][:count])
        layer.set_modules_to_backward_prefetch(layers[:index][::-1][:count])
    model.set_modules_to_forward_prefetch(layers[:count])
    model.set_modules_to_backward_prefetch(layers[::-1][:count])


class Noted:
    """A custom all-gather or reduce-scatter, which notes that it ran."""

    def __init__(self, real, events, name):
        self.real, self.note = real, lambda: events.append(name)
        self.allocate = real.allocate

    def __call__(self, *args, **options):
        self.note()
        return self.real(*args, **options)


def watched(model):
    """A list that gets each collective, and each layer's forward and backward, as it begins."""
    events = []
    for name, unit in model.named_modules(prefix="root"):
        if isinstance(unit, FSDPModule):
            short = name.rpartition(".")[2]
            gather, scatter = defaults.DefaultAllGather(), defaults.DefaultReduceScatter()
            unit.set_custom_all_gather(Noted(gather, events, f"gather {short}"))
            unit.set_custom_reduce_scatter(Noted(scatter, events, f"scatter {short}"))
    for index, layer in enumerate(model.model.layers):

        def ran(_module, _args, output, name=index):
            events.append(f"forward {name}")
            if output.requires_grad:
                output.register_hook(lambda _: events.append(f"backward {name}"))

        layer.mlp.register_forward_hook(ran)
    return events


def orders(count, **options):
    model, _ = pair("fsdp", config={"num_hidden_layers": 4}, reshard_after_forward=True, **options)
    prefetch(model, count)
    events, rank = (
        watched(model),
        TrainerRank(model, data="local", recompute=recompute_for(options)),
    )
    model(tokens(9, 1)[None]).logits.sum().backward()
    stock = events[:]
    for _ in range(2):  # the first has the self-check too
        events.clear()
        train(rank, [request(9, 1)])
    return stock, events


@pytest.mark.parametrize(
    ("count", "options"),
    [(0, {}), (2, {}), (0, dict(head="own")), (1, dict(checkpointing="plain"))],
    ids=str,
)
def test_the_collectives_fall_among_the_layers_as_the_stock_models_do(two, count, options):
    for stock, ours in two.run(orders, count, **options):
        if "head" in options:  # we apply the head ourselves, which moves these two
            moved = "gather root", "scatter lm_head"
            stock, ours = (
                [event for event in both if event not in moved] for both in (stock, ours)
            )
        assert ours == stock
        ahead = max(count, 1)  # FSDP2's own choice in backward is one
        before_backward = ours[: ours.index("backward 3")]
        assert before_backward.count(f"gather {3 - ahead}") == 2
        assert ours.index(f"gather {count}") < ours.index("forward 0")


def prefetched_memory(count, log):
    # A layer is 0.8 MB. The peak is the head's backward, which no probe shows at its real size.
    config = dict(hidden_size=128, intermediate_size=400, num_hidden_layers=5, vocab_size=4001)
    model, _ = pair("fsdp", config=config, lora={"target_modules": ["q_proj", "lm_head"]})
    layers = list(model.base_model.model.model.layers)
    model.set_modules_to_backward_prefetch(layers[::-1][:count])
    train(TrainerRank(model, data="local", log=log), [request(120, 1, entropy=True)])


def test_prefetched_weights_are_in_the_prediction(two, tmp_path):
    """Of the first call. A later one would have learnt what the first had missed."""
    peaks = []
    for count in (1, 4):
        log = tmp_path / f"{count}.jsonl"
        two.run(prefetched_memory, count, log)
        record = json.loads(log.read_text().splitlines()[0])
        assert 0.9 < record["peak_bytes"] / record["predicted_bytes"] < 1.02
        peaks.append(record["peak_bytes"])
    assert peaks[1] - peaks[0] > 1_600_000


def failing_among_prefetches(engine, in_backward):
    """With asynchronous all-gathers the others are several collectives ahead, as under NCCL."""
    model, twin = pair(engine, config={"num_hidden_layers": 5})
    prefetch(model, 3)
    model._set_unshard_async_op(True)
    for layer in model.model.layers:
        layer.set_all_reduce_hook(lambda _: dist.all_reduce(torch.zeros(3, device=device())))
    rank = TrainerRank(model, data="local")

    def fail(_=None):
        raise KeyError("broken layer")

    def hook(_module, _args, output):
        if is_last() and output.shape[1] == 33:
            output.register_hook(fail) if in_backward else fail()

    kind, text = (KeyError, "") if is_last() else (RuntimeError, "Rank . failed: KeyError: ")
    where = model.model.layers[3].mlp if in_backward else model.model.embed_tokens
    with where.register_forward_hook(hook), pytest.raises(kind, match=f"^{text}'broken layer'"):
        train(rank, [request(33, 1)])
    assert_usable(model, twin, rank)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(("engine", "size"), [("fsdp", 3), ("hybrid", 4)])
def test_a_rank_that_fails_finishes_what_the_others_have_started(worlds, engine, size, in_backward):
    worlds[size].run(failing_among_prefetches, engine, in_backward)


def other_order():
    model, twin = pair("fsdp")
    rank = TrainerRank(model, data="local")
    assert_usable(model, twin, rank)
    layers = list(model.model.layers)
    with (
        mock.patch.dict(vars(model.model), layers=own([layers, layers[::-1]])),
        pytest.raises(RuntimeError, match="units in different orders"),
    ):
        rank.forward(request(9, 1), no_grad=True)
    assert_usable(model, twin, rank)


def test_ranks_that_gather_different_layers_get_an_error_and_no_outputs(two):
    two.run(other_order)


def head_that_nobody_uses():
    model, twin = pair("fsdp", config={"tie_word_embeddings": False})
    everyone = [[request(9, 1, hidden_states=True)], []]
    twin.model(everyone[0][0].input_tokens[None]).last_hidden_state.sin().sum().backward()
    for batch in TrainerRank(model, data="local").forward_micro_batches(own(everyone)):
        batch.outputs[0].hidden_states.sin().sum().backward()
    assert model.lm_head.weight.grad is None
    assert_one_process_gradients(model, twin)


def test_a_weight_that_every_loss_ignores_gets_no_gradient(two):
    two.run(head_that_nobody_uses)


def idle_weight():
    model, twin = build("llama"), build("llama")
    model.model.layers[0].idle = torch.nn.Parameter(torch.ones(4))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model, items = under("fsdp", model.train()), ragged(2)
    train(TrainerRank(model, recompute="model"), items, one_process(twin, items))
    assert_one_process_gradients(model, twin)


def test_an_unused_weight_that_a_reentrant_checkpoint_hides_gets_no_gradient(two):
    two.run(idle_weight)


THREE_LAYERS = {"num_hidden_layers": 3}


def raises_on_every_rank():
    return pytest.raises(RuntimeError, match="different numbers of FSDP2's units")


def running(model, indices):
    layers = [model.model.layers[index] for index in indices]
    return mock.patch.dict(vars(model.model), layers=layers)


def skipping(engine, head, odd_layers, usual_layers, *, warm=True, ahead=0):
    model, twin = pair(engine, head=head, config=THREE_LAYERS)
    if ahead:  # the others then run on without waiting, as under NCCL
        prefetch(model, ahead)
        model._set_unshard_async_op(True)
    rank = TrainerRank(model, data="local")
    if warm:
        with running(model, usual_layers):
            train(rank, ragged(1))
    with running(model, odd_layers if is_last() else usual_layers), raises_on_every_rank():
        train(rank, ragged(1))
    assert_usable(model, twin, rank)


@pytest.mark.parametrize(
    ("odd", "usual", "head", "warm"),  # the tail is of another size than a layer
    [
        ([0, 1], [0, 1, 2], "root", True),
        ([0, 1], [0, 1, 2], "tail", False),
        ([0, 2], [0, 1, 2], "root", False),
        ([0, 2], [0, 1, 2], "tail", True),
        ([0, 1, 2], [0, 1], "root", False),
        ([0, 1, 2], [0, 1], "tail", True),
    ],
    ids=str,
)
def test_a_rank_runs_fewer_or_more_layers(two, head, odd, usual, warm):
    two.run(skipping, "fsdp", head, odd, usual, warm=warm)


@pytest.mark.parametrize(("engine", "size", "ahead"), [("fsdp", 3, 1), ("hybrid", 4, 0)])
def test_a_rank_runs_fewer_layers_among_prefetches_or_replicas(worlds, engine, size, ahead):
    worlds[size].run(skipping, engine, "tail", [0], [0, 1, 2], ahead=ahead)


def detaching():
    """The forwards are alike, but one rank's backward does not go through one unit."""
    model, twin = (build("llama") for _ in range(2))
    mlp = fully_shard(model.model.layers[1].mlp, mesh=mesh(2))
    rank = TrainerRank(under("fsdp", model), data="local")
    assert_usable(model, twin, rank)
    with (
        mlp.register_forward_hook(lambda _, args, out: out.detach() if is_last() else None),
        raises_on_every_rank(),
    ):
        train(rank, ragged(1))
    assert_usable(model, twin, rank)


def test_a_ranks_backward_skips_a_unit(two):
    two.run(detaching)


@contextmanager
def slow_on_the_last_rank(module):
    """For long enough that it is taken for stalled."""
    with module.register_forward_pre_hook(lambda *_: time.sleep(0.6) if is_last() else None):
        yield


def changing_together():
    model, twin = pair("fsdp", head="tail", config=THREE_LAYERS)
    rank = TrainerRank(model, data="local")
    assert_usable(model, twin, rank)
    everyone = [[request(9, seed)] for seed in range(dist.get_world_size())]
    for indices in ([0, 2], [0, 1, 2], [0], [2, 1]):
        with running(twin, indices):
            expected = own([one_process(twin, items) for items in everyone])
        with running(model, indices):
            train(rank, own(everyone), expected)
        assert_one_process_gradients(model, twin)
    with slow_on_the_last_rank(model.model.embed_tokens), torch.no_grad():
        rank.forward(own(everyone))
    assert_usable(model, twin, rank)


def test_all_ranks_may_change_their_layers_together(two):
    two.run(changing_together)
