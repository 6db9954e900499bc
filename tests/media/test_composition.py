"""Media beside the library's other features. `random_calls.py` draws many more combinations."""

import copy
import random
import re
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from transformers.integrations.neftune import neftune_post_forward_hook

from tests.media.families import PLACEHOLDER, build, group, mixed, prompt, text
from tests.media.random_calls import MediaScenario, steer_the_first_rows
from tests.media.test_encoders import within_budget
from tests.model.test_interrupts import Interrupter, state
from tests.reference import (
    assert_matches,
    coupled_loss,
    plain_results,
    take_gradients,
    train,
    with_lora,
)
from trainer_rank import PeakTracker, TrainerRank

LARGE = dict(vision=dict(image_size=32), mm_tokens_per_image=64)


def gemma_prompt(seed, images=2, rows=64):
    """Its images are larger than the smallest chunks."""
    pixels = torch.randn(images, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    ids = torch.cat([text(5, 0), torch.tensor([*[PLACEHOLDER] * rows, 7] * images), text(4, 1)])[
        None
    ]
    return dict(input_ids=ids, pixel_values=pixels, token_type_ids=(ids == PLACEHOLDER).long())


def test_images_that_attend_both_ways_use_the_fused_kernel_and_no_square_mask():
    model, item = build("gemma3", text=dict(sliding_window=512), **LARGE), group(gemma_prompt(0))
    rank = TrainerRank(model)
    [stats] = assert_matches(model, rank, [item], *plain_results(model, [item]))
    with torch.profiler.profile(record_shapes=True) as profile:
        train(rank, [item])
    calls = [(event.name, shape) for event in profile.events() for shape in event.input_shapes]
    # The two images' reversed rows are 63 each.
    assert any("attention_for_cpu_backward" in name and 63 in shape for name, shape in calls)
    lengths = {63, stats.packed_tokens, *(len(request.input_tokens) for request in item)}
    assert not [shape for _, shape in calls if len(shape) > 1 and lengths >= set(shape[-2:])]


def test_an_image_that_is_larger_than_the_window_and_the_chunks_is_never_cut(tmp_path):
    model = build("gemma3", **LARGE)
    items = [[group(gemma_prompt(0), (30, 90)), group(gemma_prompt(1, 3), (5,))]]
    expected, rank = plain_results(model, items), TrainerRank(model, offload=tmp_path)
    [loose] = assert_matches(model, rank, items, *expected)
    rank.memory_budget = loose.estimated_required_bytes // 4
    [tight], _ = within_budget(model, rank, items, expected)
    assert tight.chunk_count > 5


def test_an_image_after_a_long_text_needs_no_forward_of_all_that_text(tmp_path):
    model, media = build("qwen3_vl"), prompt("qwen3_vl", 0)
    ids = torch.cat([text(800, 3)[None], media["input_ids"]], 1)
    media |= dict(input_ids=ids, attention_mask=torch.ones_like(ids))
    items = [group(media | dict(mm_token_type_ids=(ids == PLACEHOLDER).long()))]
    expected = plain_results(model, items)
    rank = TrainerRank(model, memory_budget="1.8MiB", offload=tmp_path)
    [stats], _ = within_budget(model, rank, items, expected)
    assert stats.chunk_count > 4


def test_dropout_inside_an_image_has_the_gradient_of_its_own_draws():
    """The tower has dropout too, and both are replayed."""
    dropout = dict(attention_dropout=0.3)
    model = build("gemma3", vision=dropout | dict(intermediate_size=4096), text=dropout).double()
    item, rank = group(prompt("gemma3", 0, 6)), TrainerRank(model)
    [loose] = train(rank, [item])
    rank.memory_budget = loose.estimated_required_bytes * 2 // 3
    model.zero_grad()
    weight = next(model.model.vision_tower.parameters())
    direction = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))

    def loss(step):
        weight.data += step * direction
        torch.manual_seed(0)
        total = coupled_loss(rank.forward(item))
        total.backward()
        weight.data -= step * direction
        return total.item(), (take_gradients(model)[name] * direction).sum().item()

    name = next(name for name, parameter in model.named_parameters() if parameter is weight)
    slope = (loss(1e-3)[0] - loss(-1e-3)[0]) / 2e-3
    assert loss(0)[1] == pytest.approx(slope, rel=0.02)


def leak_the_image_into_the_first_rows(model):
    """A front end that adds the mean of its request's placeholders to every row."""
    inner = model.model
    usual = inner.forward

    def forward(input_ids=None, pixel_values=None, **keywords):
        rows = inner.get_input_embeddings()(input_ids)
        if pixel_values is not None:
            features = inner.multi_modal_projector(inner.vision_tower(pixel_values)[0][:, 1:])
            rows = rows.masked_scatter((input_ids == PLACEHOLDER)[..., None], features)
            rows = rows + features.mean((0, 1))
        return usual(**keywords | dict(inputs_embeds=rows))

    inner.forward = forward


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (leak_the_image_into_the_first_rows, "its results change when requests with media are"),
        (steer_the_first_rows, "its text cannot be packed"),
    ],
)
def test_a_model_that_cannot_share_is_exact_in_its_own_forward_and_says_so_once(change, reason):
    model, items = build("llava"), [mixed("llava", lengths=(20, 45))]
    change(model)
    expected, rank = plain_results(model, items), TrainerRank(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        [loose] = assert_matches(model, rank, items, *expected)
        rank.memory_budget = loose.estimated_required_bytes // 2
        [tight], _ = within_budget(model, rank, items, expected)
    [warning] = [str(each.message) for each in caught if "With media" in str(each.message)]
    assert reason in warning
    assert loose.subforward_count == len(items[0]) and loose.packed_tokens == loose.logical_tokens
    assert tight.replayed_count or tight.recomputed_layers


def test_adapters_on_the_tower_and_the_text_each_get_their_own_encoding():
    model = with_lora(build("qwen3_vl"), target_modules=["qkv"])
    model = with_lora(model, "text", seed=1, target_modules=["q_proj"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    media = prompt("qwen3_vl", 0)
    fields = [dict(), dict(adapter="text"), dict(adapter=None, no_grad=True), dict(no_grad=True)]
    items = [[group(media, **each) for each in fields]]
    assert_matches(model, TrainerRank(model), items, *plain_results(model, items))


@pytest.mark.parametrize(("name", "autocast"), [("qwen3_vl", False), ("gemma3", True)])
def test_sixteen_bits_are_as_close_to_float32_as_the_plain_model_is(name, autocast):
    exact, items = build(name, vision=dict(intermediate_size=1024)), [mixed(name, (40,))[1:]]
    model = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    _, wanted = plain_results(exact, items)

    def error(gradients):
        return sum((gradients[name] - part).square().sum() for name, part in wanted.items()).sqrt()

    def step():
        with torch.autocast("cpu", enabled=autocast), PeakTracker("cpu") as tracker:
            for batch in rank.forward_micro_batches(items):
                coupled_loss(batch.outputs).backward()
        assert error(take_gradients(model)) < 2 * plain_error
        return tracker.peak_bytes, batch.stats.estimated_required_bytes

    with torch.autocast("cpu", enabled=autocast):
        plain_error = error(plain_results(model, items)[1])
    rank = TrainerRank(model)
    rank.memory_budget = step()[1] * 2 // 3
    assert step()[0] <= rank.memory_budget


def test_compiled_layers_serve_other_media_without_compiling_again():
    name = "gemma3"
    model, backend, items = build(name), CompileCounter(), [mixed(name)]
    others = [group(prompt(name, 5, 3))]
    expected = [plain_results(model, each) for each in (items, others)]
    for layer in model.model.language_model.layers:
        layer.compile(backend=backend, fullgraph=True)
    rank = TrainerRank(model)
    assert_matches(model, rank, items, *expected[0])
    graphs = backend.frame_count
    assert_matches(model, rank, others, *expected[1])
    assert backend.frame_count == graphs > 0


def test_neftune_adds_its_noise_to_the_text_alone_and_once_for_a_shared_row():
    model, rows = build("llava"), []
    embeddings, item = model.get_input_embeddings(), group(prompt("llava", 0))
    embeddings.neftune_noise_alpha = 0
    embeddings.register_forward_hook(neftune_post_forward_hook)
    first = model.model.language_model.layers[0]
    first.register_forward_pre_hook(lambda _, args: rows.append(args[0][0].detach()))
    rank = TrainerRank(model)
    rank.forward(item)
    clean = rows[-1]
    embeddings.neftune_noise_alpha = 5
    rank.forward(item)
    noise = (rows[-1] - clean).abs().amax(1)
    assert not noise[3:19].any() and noise[:3].all() and noise[19:].all()
    assert noise.max() <= 5 / clean.numel() ** 0.5


def test_without_shared_prefixes_every_row_is_computed():
    model, items = build("gemma3"), [mixed("gemma3")]
    rank = TrainerRank(model, share_prefixes=False)
    [stats] = assert_matches(model, rank, items, *plain_results(model, items))
    assert stats.packed_tokens == stats.logical_tokens


def test_an_interrupt_in_the_code_for_media_leaves_the_model_as_it_was():
    model = build("llava", vision=dict(intermediate_size=4096))
    items = [group(prompt("llava", 0, 3))]
    expected, rank = plain_results(model, items), TrainerRank(model)
    [loose] = train(rank, items)
    rank.memory_budget = loose.estimated_required_bytes * 2 // 3
    train(rank, items)
    before, counter = state(model), Interrupter()
    counter.run(lambda: train(rank, items))
    lines = sorted(line for line in counter.visits if re.search(r"/media/|/encoding", line[0]))
    for line in random.Random(0).sample(lines, 6):
        interrupt = Interrupter((line, 1)).run(lambda: train(rank, items))
        assert interrupt and state(model) == before, line
        del interrupt
    model.zero_grad()
    within_budget(model, rank, items, expected)


@pytest.mark.filterwarnings("ignore")
def test_random_calls_are_exact_and_within_budget_down_to_the_smallest_admitted():
    calls = list(MediaScenario(45).calls())
    assert [call for call in calls if call.wrong or call.is_over_budget] == []
