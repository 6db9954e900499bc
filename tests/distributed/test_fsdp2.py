"""What is particular to FSDP2: where the head is, what a loss ignores, and what is left behind."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tests.architectures import build
from tests.distributed.engines import (
    assert_one_process_gradients,
    engines,
    loss_of,
    mesh,
    one_process,
    own,
    pair,
    ragged,
    recorded_collectives,
    train,
    under,
    whole_gradients,
)
from tests.distributed.test_gradients import local, replicated
from tests.reference import (
    assert_same_gradients,
    coupled_loss,
    plain_output,
    request,
    tokens,
)
from trainer_rank import PeakTracker, TrainerRank

LORAS = {"full": None, "lora": {}, "lora on the head": {"target_modules": ["q_proj", "lm_head"]}}


@pytest.mark.parametrize("head", ["root", "own", "tail"])
@pytest.mark.parametrize(
    ("tied", "lora"),
    [(False, "full"), (True, "full"), (False, "lora on the head"), (True, "lora")],
)
def test_the_head_may_be_in_any_unit(two, head, tied, lora):
    config = {"tie_word_embeddings": tied}
    two.run(local, "fsdp", (2, 1), head=head, config=config, lora=LORAS[lora])


@pytest.mark.parametrize(
    "options",
    [
        dict(checkpointing="plain"),
        dict(checkpointing="reentrant", lora={}),
        dict(reshard_after_forward=False),
        dict(name="qwen3_moe"),
        dict(name="gemma2"),
        dict(lora={"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}, head="own"),
    ],
    ids=str,
)
def test_other_models_and_options(two, options):
    two.run(local, "fsdp", (2, 1), **options)


@pytest.mark.parametrize("size", [2, 4])
def test_a_hybrid_mesh_sums_over_both_dimensions(worlds, size):
    worlds[size].run(replicated, "hybrid", head="own")


def hybrid_without_items():
    batches, calls = local("hybrid", (2, 0, 0, 1))
    total = TrainerRank(pair("hybrid")[0]).reduce(torch.tensor(batches))
    return int(total), calls


def test_a_hybrid_mesh_has_ranks_without_items_and_reduces_over_all(worlds):
    first, *others = worlds[4].run(hybrid_without_items)
    assert first[0] == 3
    assert all(other == first for other in others)


def padded():
    with pytest.warns(match="padded rows"):
        local("fsdp", (2, 0), name="bloom")


def test_a_model_that_runs_as_padded_rows(two):
    two.run(padded)


@engines
def test_a_model_with_recurrent_layers(two, engine):
    two.run(local, engine, (2, 0), name="falcon_h1")


def head_tiles():
    model, twin = pair("fsdp", lora=LORAS["lora on the head"], head="own")
    everyone = [[request(4, 1)], [request(500, seed) for seed in range(9)]]  # 1 and 5 tiles
    expected = own([one_process(twin, items) for items in everyone])
    rank, tiles = TrainerRank(model, data="local"), []
    train(rank, [request(4, 1)], no_grad=False)
    model.zero_grad()
    with (
        model.get_output_embeddings().base_layer.register_forward_hook(lambda *_: tiles.append(1)),
        recorded_collectives() as calls,
    ):
        train(rank, own(everyone), expected)
    assert_one_process_gradients(model, twin, 1e-3)
    return len(tiles) // 2, calls


def test_more_head_tiles_make_no_more_collectives(two):
    (few, first), (many, second) = two.run(head_tiles)
    assert (few, many) == (1, 5)
    assert first == second


def ignoring():
    """Rank 0 ignores a child and the head, rank 1 all but one output, and rank 2 everything."""
    model, twin = pair("fsdp")
    everyone = [[request(30, 10 * i + j, hidden_states=True) for j in range(2)] for i in range(3)]
    losses = [lambda item: item[0].hidden_states.square().sum(), lambda item: coupled_loss(item[1])]
    for loss, item in zip(losses, everyone, strict=False):
        loss([plain_output(twin, asked) for asked in item]).backward()
    rank = TrainerRank(model, data="local", max_child_tokens=30)
    for batch in rank.forward_micro_batches([own(everyone)]):
        assert batch.stats.subforward_count == 2
        if dist.get_rank() < 2:
            own(losses)(batch.outputs[0]).backward()
    assert_one_process_gradients(model, twin)


def test_a_loss_may_ignore_a_child_an_output_or_everything(three):
    three.run(ignoring)


def left_as_it_was():
    model, twin = pair("fsdp", head="tail")
    parameters, ids = list(model.parameters()), tokens(6, 1)[None]
    items, fired = ragged(1), []
    parameters[-1].register_post_accumulate_grad_hook(fired.append)
    rank, random = TrainerRank(model, data="local"), torch.get_rng_state()
    with PeakTracker("cpu") as tracker:
        with torch.inference_mode():
            rank.forward(items)
        for batch in rank.forward_micro_batches(items):
            assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
            assert all(isinstance(p, DTensor) and p.grad is None for p in parameters)
            assert not fired
            with torch.no_grad():
                torch.testing.assert_close(model(ids).logits, twin(ids).logits)
            batch.outputs[0][0].target_logprobs.mul_(1)  # an output may be changed in place
            loss_of(batch.outputs).backward()
        model.zero_grad()
        del batch
    assert len(fired) == 1
    assert torch.equal(torch.get_rng_state(), random)
    assert tracker.current_bytes <= 0, tracker.current_bytes


def test_the_model_is_sharded_and_unchanged_whenever_the_caller_runs(two):
    two.run(left_as_it_was)


def beside_a_plain_forward():
    model, twin = pair("fsdp")
    items, ids = ragged(2), tokens(6, 1)[None]
    one_process(twin, items)
    twin(ids).logits.square().mean().backward()
    batches = TrainerRank(model).forward_micro_batches(items)
    plain = model(ids).logits.square().mean()  # older, so that backward reaches it last
    for batch in batches:
        (loss_of(batch.outputs) + plain).backward()
    assert_one_process_gradients(model, twin)


def test_a_loss_may_include_a_plain_forward_which_fsdp2_averages(two):
    two.run(beside_a_plain_forward)


def mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    (model, _), (reference, _) = (pair("fsdp", head="own", mp_policy=policy) for _ in range(2))
    asked = request(20, dist.get_rank() + 1)
    (coupled_loss(plain_output(reference, asked)) * dist.get_world_size()).backward()
    train(TrainerRank(model, data="local"), [asked])
    assert_same_gradients(whole_gradients(model), whole_gradients(reference), 0.05)


def test_mixed_precision_gives_the_gradient_of_fsdp2s_own_step(two):
    two.run(mixed_precision)


def without_sync():
    model, twin = pair("fsdp")
    model.set_requires_gradient_sync(False)
    items = ragged(2)
    train(TrainerRank(model), items, one_process(twin, items))
    assert_one_process_gradients(model, twin)


def test_gradients_are_reduced_even_inside_no_sync(two):
    two.run(without_sync)


def units_inside_the_head():
    model, twin = (build("llama") for _ in range(2))
    for llama in (model, twin):
        llama.lm_head = torch.nn.Sequential(llama.lm_head)
    for module in (model.lm_head[0], model.model.layers[0].mlp, model.model, model):
        fully_shard(module, mesh=mesh(2))
    items = ragged(3)
    train(TrainerRank(model), items, one_process(twin, items))
    assert_one_process_gradients(model, twin)


def test_units_may_be_anywhere_even_inside_the_head(two):
    two.run(units_inside_the_head)


def unit_that_never_runs():
    model, twin = (build("llama") for _ in range(2))
    model.vision_tower = fully_shard(torch.nn.Linear(4, 4), mesh=mesh(2))
    model, items = under("fsdp", model), ragged(2)
    train(TrainerRank(model), items, one_process(twin, items))
    assert_one_process_gradients(model, twin)


def test_a_trained_unit_that_never_runs_gets_no_gradient(two):
    two.run(unit_that_never_runs)


def teacher():
    (model, twin), (other, others_twin) = pair("fsdp"), pair("fsdp", name="qwen2")
    everyone = [[], ragged(2)]
    one_process(twin, everyone[1])
    rank, second = TrainerRank(model, data="local"), TrainerRank(other, data="local")
    for batch in rank.forward_micro_batches(own(everyone), yield_empty=True):
        taught = second.forward(batch.inputs, no_grad=True)
        if batch.inputs:
            with torch.no_grad():
                expected = one_process(others_twin, batch.inputs)
            torch.testing.assert_close(loss_of(taught), loss_of(expected).float())
            loss_of(batch.outputs).backward()
        second.forward(batch.inputs, no_grad=True)  # from here, rank 0 joins that backward
    assert_one_process_gradients(model, twin)


def test_a_second_sharded_model_may_run_in_the_body(two):
    two.run(teacher)
