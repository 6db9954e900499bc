"""The encoders run once for each distinct media, and inside the budget."""

import gc
import json
import re
import traceback
from contextlib import contextmanager

import pytest
import torch

from tests.media.families import VIDEO, build, group, prompt, text
from tests.reference import assert_matches, coupled_loss, plain_results, train, with_lora
from trainer_rank import ForwardInput, PeakTracker, TrainerRank, TrainerRankMemoryError

WIDE = dict(intermediate_size=4096, depth=4)  # a tower that takes most of the memory


@contextmanager
def tower_calls(layer):
    """The rows of each call of this layer of a tower, and whether it built a graph. Those that
    only check or measure the model are left out."""
    calls = []

    def note(_module, _args, output):
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
        if not any("/profiling/" in file for file in files):
            calls.append((output.shape[:-1].numel(), output.requires_grad))

    with layer.mlp.register_forward_hook(note):
        yield calls


def within_budget(model, rank, items, expected):
    """Returns the stats and the peak."""
    with PeakTracker("cpu") as tracker:
        stats = assert_matches(model, rank, items, *expected)
    assert tracker.peak_bytes <= (rank.memory_budget or tracker.peak_bytes)
    return stats, tracker.peak_bytes


def qwen_prompt(*grids, seed=0):
    """Each grid is that of an image, or of a video if it has several frames."""
    generator, ids, media = torch.Generator().manual_seed(seed), [text(3, 0)], {}
    for grid in map(torch.tensor, grids):
        is_video, patches = grid[0] > 1, int(grid.prod())
        names = "pixel_values", "image_grid_thw"
        names = ("pixel_values_videos", "video_grid_thw") if is_video else names
        values = torch.randn(patches, 96, generator=generator), grid[None]
        for name, value in zip(names, values, strict=True):
            media[name] = torch.cat([media[name], value]) if name in media else value
        frame = [202, *[VIDEO if is_video else 200] * (patches // 4 // int(grid[0])), 203]
        ids.append(torch.tensor(frame * int(grid[0])))
    ids = torch.cat([*ids, text(4, 1)])[None]
    return media | dict(input_ids=ids, mm_token_type_ids=(ids == 200) + 2 * (ids == VIDEO))


def test_equal_media_are_encoded_once_across_items_chunks_and_splits(tmp_path):
    model = build("qwen3_vl")
    model.model.visual.requires_grad_(False)
    # Each prompt is another object, and all have the same tokens.
    items = [
        group(prompt("qwen3_vl", seed), (60, 70), index) for index, seed in enumerate([0, 0, 1])
    ]
    expected, together = plain_results(model, items), plain_results(model, [items])
    with tower_calls(model.model.visual.blocks[0]) as calls:
        rank = TrainerRank(model, offload=tmp_path)
        train(rank, items)
        model.zero_grad()
        calls.clear()
        [stats] = assert_matches(model, rank, items, *expected)
        assert len(calls) == 2
        # The second image shares only the three tokens before it.
        assert stats.packed_tokens == 3 + 2 * (6 + 4) + 3 * (59 + 69)

        calls.clear()
        rank.memory_budget = stats.estimated_required_bytes // 7
        [stats], _ = within_budget(model, rank, [items], together)
        assert stats.chunk_count > 2 and len(calls) == 2

        calls.clear()
        rank = TrainerRank(model, max_child_tokens=1)
        [stats] = assert_matches(model, rank, [items], *together)
        assert stats.subforward_count >= 6 and len(calls) == 2


def test_video_images_and_both_in_one_request_are_exact():
    model, video, image = build("qwen3_vl"), (2, 4, 6), (1, 4, 4)
    prompts = qwen_prompt(video), qwen_prompt(image, video, (1, 6, 2)), qwen_prompt(image)
    items = [[group(media, (20, 30)) for media in prompts]]
    # A policy may sample any token, and the model takes this one as text.
    ids = prompts[2]["input_ids"]
    items[0].append(ForwardInput.from_completion(ids, [5, VIDEO, 6, 7], media=prompts[2]))
    expected, rank = plain_results(model, items), TrainerRank(model)
    [stats] = assert_matches(model, rank, items, *expected)
    assert stats.subforward_count == 1 and stats.packed_tokens < stats.logical_tokens - 60
    rank.memory_budget = stats.estimated_required_bytes // 2
    within_budget(model, rank, items, expected)


IMAGE = (1, 12, 12)


@pytest.mark.slow
def test_a_trained_tower_is_kept_then_replayed_by_image_and_then_recomputed():
    """One request has two images, and the others of its item one each."""
    prompts = qwen_prompt(IMAGE, IMAGE), qwen_prompt(IMAGE, seed=1), qwen_prompt(IMAGE, seed=2)
    model, items = build("qwen3_vl", vision=WIDE), [list(map(group, prompts))]
    expected = plain_results(model, items)
    with tower_calls(model.model.visual.blocks[0]) as calls:
        rank = TrainerRank(model)
        for forwards, fraction in (1, 0.5), (2, 0.75), (3, 1):
            calls.clear()
            [stats], peak_bytes = within_budget(model, rank, items, expected)
            assert [rows for rows, _ in calls] == [144] * 4 * forwards
            assert stats.estimated_required_bytes < 1.3 * peak_bytes
            rank.memory_budget = int(fraction * peak_bytes)


def test_a_first_call_leaves_room_for_a_towers_graph_to_be_retained():
    model = build("gemma3", vision=dict(intermediate_size=2048))
    model = with_lora(model, target_modules=["fc1", "fc2", "q_proj"])
    items = [group(prompt("gemma3", 0))]
    [stats] = train(TrainerRank(model), items)
    model.zero_grad()
    required_bytes = stats.estimated_required_bytes
    with PeakTracker("cpu") as tracker:
        for batch in TrainerRank(model, memory_budget=required_bytes).forward_micro_batches(items):
            coupled_loss(batch.outputs).backward(retain_graph=True)
    assert tracker.peak_bytes <= required_bytes


def only_the_projector(model):
    model.requires_grad_(False).model.multi_modal_projector.requires_grad_()


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize(
    "set_up",
    [
        lambda model: model.gradient_checkpointing_enable(),
        lambda model: model.enable_input_require_grads(),
        only_the_projector,
    ],
)
def test_a_frozen_tower_builds_no_graph_and_takes_one_images_memory(set_up):
    model = build("gemma3", vision=dict(intermediate_size=2**14, image_size=16))
    model.model.vision_tower.requires_grad_(False)
    set_up(model)
    items, one_layer_bytes = [group(prompt("gemma3", 0, 8))], 2 * 16 * 2**14 * 4
    expected = plain_results(model, items)
    layer = next(m for m in model.model.vision_tower.modules() if hasattr(m, "mlp"))
    with tower_calls(layer) as calls:
        within_budget(model, TrainerRank(model, memory_budget=3 * one_layer_bytes), items, expected)
    assert calls == [(16, False)] * 8


@pytest.mark.filterwarnings("error:Gradients were asked for")
def test_a_trained_projector_is_not_called_frozen_when_only_text_is_left():
    model, words = build("llava"), ForwardInput.from_completion([199, 5, 6], text(3, 1))
    only_the_projector(model)
    items = [group(prompt("llava", 0)), [words], [words]]
    *_, last = train(TrainerRank(model, max_child_tokens=1), items)
    assert last.logical_tokens == 5


def test_larger_and_smaller_images_than_the_first_are_predicted():
    model = build("qwen3_vl", vision=WIDE)
    rank = TrainerRank(model)
    train(rank, [group(qwen_prompt(IMAGE))])
    for grid in (1, 12, 10), (1, 16, 14), (1, 14, 12), (1, 4, 6):
        train(rank, items := [group(qwen_prompt(grid))])
        with PeakTracker("cpu") as tracker:  # without the probe, if one was due
            [stats] = train(rank, items)
        assert 1 <= stats.estimated_required_bytes / tracker.peak_bytes < 1.3


@pytest.mark.parametrize("is_trained", [True, False])
def test_an_image_that_cannot_fit_is_refused_alone_and_the_advice_works(is_trained):
    """The first is more than half as large, and fits."""
    model = build("qwen3_vl", vision=WIDE)
    model.model.visual.requires_grad_(is_trained)
    items = [group(qwen_prompt(grid)) for grid in (IMAGE, (1, 12, 20), (1, 4, 4))]
    rank = TrainerRank(model, memory_budget="17MiB" if is_trained else "7MiB")
    with pytest.raises(TrainerRankMemoryError, match=r"Item 1 .*encoder") as refusal:
        train(rank, items)
    assert list(refusal.value.refused_indices) == [1]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert "Cut its requests" not in refusal.value.suggestion
    within_budget(model, rank, items[::2], plain_results(model, items[::2]))
    if is_trained:  # its encoder fits, but not beside the gradients
        rank.memory_budget = re.search(r"memory_budget to (\S+ \w+)", refusal.value.suggestion)[1]
    else:
        assert "smaller. Or raise memory_budget." in refusal.value.suggestion
        rank.memory_budget *= 2
    within_budget(model, rank, items, plain_results(model, items))


def test_an_image_is_not_taken_to_fit_because_a_longer_text_does():
    model = build("llava", vision=dict(intermediate_size=2048))
    words = [ForwardInput.from_completion(text(length, 0), text(5, 1)) for length in (3, 70)]
    items = [*words, *group(prompt("llava", 0, 3), [3])]
    with pytest.raises(TrainerRankMemoryError) as refusal:
        train(TrainerRank(model, memory_budget=1_500_000), items)
    assert (refusal.value.refused_indices, refusal.value.completed_indices) == ((2,), ())


def test_a_floor_serves_other_images_of_its_size_and_no_other_size(tmp_path):
    model, path = build("llava", vision=dict(intermediate_size=4096)), tmp_path / "profile.json"
    rank = TrainerRank(model, memory_budget="5MiB", profile=path)

    def floor_bytes(seed, images=5):
        [stats] = train(rank, [group(prompt("llava", seed, images))])
        model.zero_grad()
        return stats.floor_bytes

    assert not floor_bytes(0)
    assert floor_bytes(1)
    assert len(json.loads(path.read_text())["learned"]["floors"]) == 1
    assert not floor_bytes(0, 6)


def mirror(keywords):
    pixels = keywords.get("pixel_values")
    return keywords if pixels is None else keywords | dict(pixel_values=pixels.flip(-1))


@pytest.mark.parametrize("way", ["hook", "forward"])
def test_the_encoder_gets_the_media_as_the_users_code_on_the_model_leaves_them(way):
    model, items = build("llava"), [group(prompt("llava", 0))]
    if way == "hook":
        model.register_forward_pre_hook(lambda _, a, k: (a, mirror(k)), with_kwargs=True)
    else:
        usual = model.forward
        model.forward = lambda *args, **keywords: usual(*args, **mirror(keywords))
    [stats] = assert_matches(model, TrainerRank(model), items, *plain_results(model, items))
    assert stats.packed_tokens < stats.logical_tokens


def test_a_tower_that_mixes_its_frames_gets_them_together_even_if_the_first_two_are_equal():
    model, media = build("llava"), prompt("llava", 0, 3)
    media["pixel_values"][1] = media["pixel_values"][0]
    mlp = model.model.vision_tower.encoder.layers[0].mlp
    mlp.register_forward_hook(lambda _, args, rows: (rows + rows.mean(0)) / 2)
    items = [group(media)]
    assert_matches(model, TrainerRank(model), items, *plain_results(model, items))


def test_the_checks_leave_no_cast_of_a_weight_in_autocasts_cache():
    rank, item = TrainerRank(build("llava")), group(prompt("llava", 0, 2), no_grad=True)
    with torch.autocast("cpu"), PeakTracker("cpu") as tracker:
        rank.forward(item)
    assert tracker.current_bytes == 0


def test_a_call_leaves_no_tensor_and_no_trace_on_the_model():
    model, items = build("qwen3_vl", vision=WIDE), [group(qwen_prompt(*[(1, 6, 6)] * 3))]
    rank = TrainerRank(model, memory_budget="12MiB")
    model.model.rope_deltas = deltas = torch.tensor([[5]])
    gc.disable()
    try:
        with PeakTracker("cpu") as tracker:
            train(rank, items)
            rank.forward([ForwardInput.from_completion(text(3, 0), text(3, 1)), *items])
            model.zero_grad()
    finally:
        gc.enable()
    assert tracker.current_bytes == 0
    assert model.model.rope_deltas is deltas
