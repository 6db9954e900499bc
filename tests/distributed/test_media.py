"""Requests with media under each engine, against one process on the plain model."""

import copy
from itertools import chain

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import GradientCheckpointingLayer

from tests.distributed.engines import (
    assert_all_same_outputs,
    assert_one_process_gradients,
    engines,
    inner,
    is_last,
    loss_of,
    mesh,
    one_process,
    own,
    train,
    under,
    whole_gradients,
)
from tests.media.families import build, group, prompt, text
from tests.media.test_generate import GREEDY, batch, seeded
from trainer_rank import ForwardInput, PeakTracker, TrainerRank, TrainerRankRuntimeSupportError


def sharded(model, layout, **options):
    """Each layer of the text and of the tower is a unit. `layout` says what else is."""
    options["mesh"] = mesh(dist.get_world_size())
    for module in list(model.modules()):
        if isinstance(module, GradientCheckpointingLayer):
            fully_shard(module, **options)
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if layout == "accelerate":
        tied = [embeddings] if head.weight is embeddings.weight else []
        fully_shard([model.get_decoder().norm, *tied, head], **options)
        if not tied:
            fully_shard(embeddings, **options)
    elif layout == "nested":
        for module in (embeddings, *model.model.children(), model.model):
            fully_shard(module, **options)
    return fully_shard(model, **options)


def pair(engine, name, trained="all", config=None, **options):
    twin = build(name, **config or {})
    if trained == "lora":
        lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        torch.manual_seed(0)
        twin = peft.get_peft_model(twin, lora)
    elif trained == "encoders":
        for path, parameter in twin.named_parameters():
            parameter.requires_grad_("language_model" not in path and "lm_head" not in path)
    model = copy.deepcopy(twin)
    return under(engine, model) if engine == "ddp" else sharded(model, engine, **options), twin


def words(seed):
    return [ForwardInput.from_completion(text(3, 0), text(8, seed))]


def shares(name, lengths=(3, 6)):
    """For each of two ranks. The first has no image."""
    images = [group(prompt(name, seed, size), lengths) for seed, size in enumerate([1, 2, 1])]
    return [[words(9)], [images[0], images[1] + words(5), images[2]]]


def trains_as_one_process(engine, name, trained="all", data="local", **options):
    model, twin = pair(engine, name, trained, **options)
    everyone = shares(name)
    expected = [one_process(twin, items) for items in everyone]
    if data == "local":
        train(TrainerRank(model, data=data), own(everyone), own(expected))
    else:
        train(TrainerRank(model), [*chain(*everyone)], [*chain(*expected)])
    assert_one_process_gradients(model, twin)


@pytest.mark.parametrize(
    ("engine", "name", "trained", "data"),
    [
        ("nested", "qwen3_vl", "encoders", "replicated"),
        ("accelerate", "llava", "lora", "local"),
    ],
)
@pytest.mark.slow
def test_ranks_with_any_number_of_images_train_as_one_process(two, engine, name, trained, data):
    two.run(trains_as_one_process, engine, name, trained, data)


def keeps_a_tight_budget(engine, name, trained="all", fraction=0.7, **options):
    model, twin = pair(engine, name, trained, **options)
    everyone, rank = shares(name, (20, 45)), TrainerRank(model, data="local")
    items = [[*chain(*own(everyone))]]
    [(_, loose)] = train(rank, items)
    model.zero_grad()
    rank.memory_budget = int(loose.estimated_required_bytes * (fraction if is_last() else 1.05))
    with PeakTracker("cpu") as tracker:
        [(_, tight)] = train(rank, items)
    assert tracker.peak_bytes <= rank.memory_budget
    assert is_last() or tracker.peak_bytes <= tight.estimated_required_bytes
    for theirs in everyone:
        one_process(twin, [[*chain(*theirs)]])
    assert_one_process_gradients(model, twin)


def test_a_budget_holds_the_gathered_tower_on_ranks_with_and_without_images(two):
    wide = dict(vision=dict(intermediate_size=1024))
    two.run(keeps_a_tight_budget, "layers", "llava", config=wide)


def follows_the_precision_policy(engine="layers", name="llava"):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, twin = pair(engine, name, mp_policy=policy)
    everyone, seen = shares(name), set()

    def note(_, args, kwargs):
        seen.update(x.dtype for x in (*args, *kwargs.values()) if torch.is_tensor(x))

    next(model.model.children()).register_forward_pre_hook(note, with_kwargs=True)
    train(TrainerRank(model, data="local"), own(everyone))
    assert torch.float32 not in seen and (torch.bfloat16 in seen) == (dist.get_rank() > 0)
    for items in everyone:
        one_process(twin, items)
    found = whole_gradients(model)
    wanted = {path: p.grad for path, p in twin.named_parameters() if p.grad is not None}
    assert found.keys() == wanted.keys()
    for of_text in (True, False):
        paths = [path for path in wanted if ("language_model" in path) == of_text]
        a, b = (torch.cat([some[path].flatten() for path in paths]) for some in (found, wanted))
        assert (a - b).norm() < 0.1 * b.norm()


def test_fsdp2s_mixed_precision_reaches_the_pixels(two):
    two.run(follows_the_precision_policy)


def fails_on_every_rank(engine):
    model, twin = pair("layers" if engine == "fsdp" else engine, "llava")
    everyone, rank = shares("llava"), TrainerRank(model, data="local", oom_retries=0)
    faults = []

    def run_out(phase):
        if phase in faults:
            raise torch.OutOfMemoryError(f"in the tower's {faults.pop()}")

    def watch(_module, _args, output):
        run_out("forward")
        if output.requires_grad:
            output.register_hook(lambda _: run_out("backward"))

    inner(model).model.vision_tower.encoder.layers[0].mlp.register_forward_hook(watch)
    one_more = prompt("llava", 0) | {"pixel_values": prompt("llava", 0, 2)["pixel_values"]}
    with pytest.raises(ValueError, match=r"inputs\[1\].*placeholders"):
        train(rank, [words(1), group(one_more) if is_last() else words(2)])
    assert not whole_gradients(model)

    train(rank, own(everyone))  # so that the faults come in no probe
    for phase, message in ("forward", "ran out of memory"), ("backward", "tower's|left the loop"):
        faults[:] = [phase]
        with pytest.raises(RuntimeError, match=message):
            train(rank, own(everyone))
    faults.clear()
    model.zero_grad()
    expected, outputs = (
        [one_process(twin, items) for items in everyone],
        rank.forward(own(everyone)),
    )
    loss_of(outputs).backward()
    assert_all_same_outputs(outputs, own(expected))
    assert_one_process_gradients(model, twin)


@engines
def test_bad_media_or_a_lack_of_memory_raises_on_all_ranks_and_forward_then_works(two, engine):
    two.run(fails_on_every_rank, engine)


def samples_as_one_process(engine, name="llava", trained="all"):
    model, twin = pair(engine, name, trained)
    rank, ids = TrainerRank(model, data="local"), text(9, 5)[None]
    images = batch(prompt(name, 0), prompt(name, 1, 2), prompt(name, 0))
    inputs = images if is_last() else dict(input_ids=ids, attention_mask=torch.ones_like(ids))
    options = GREEDY | dict(return_dict_in_generate=True, output_logits=True)
    found, expected = (seeded(sampler, inputs, **options)[0] for sampler in (rank, twin))
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)
    if engine != "ddp":
        with pytest.raises(TrainerRankRuntimeSupportError, match="output_attentions"):
            rank.generate(**inputs, **options, output_attentions=is_last())


@pytest.mark.slow
def test_one_of_fsdp2s_ranks_samples_with_images_and_one_without(two):
    two.run(samples_as_one_process, "accelerate")


def compares_the_pixels():
    model, _ = pair("ddp", "llava")
    with pytest.raises(ValueError, match="inputs must be the same on every rank"):
        train(TrainerRank(model), [group(prompt("llava", dist.get_rank()))])


def test_replicated_inputs_must_have_the_same_images(two):
    two.run(compares_the_pixels)
