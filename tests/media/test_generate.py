"""`rank.generate` with media gives what the model's own does, and encodes each of them once."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.media.families import PLACEHOLDER, VIDEO, build, prompt, text
from tests.reference import with_lora
from tests.sampling.prompts import records
from trainer_rank import PeakTracker, TrainerRank, TrainerRankMemoryError, TrainerRankWarning
from trainer_rank.model.media.batches import ByRow

SAMPLING = dict(max_new_tokens=4, do_sample=True, top_k=0, eos_token_id=list(range(2, 50)))
GREEDY = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False)
LOGITS = GREEDY | dict(return_dict_in_generate=True, output_logits=True)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


def batch(*rows):
    """What a processor gives for these prompts together, with padding on the left."""
    joined = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        parts = [row[name] for row in rows if name in row]
        if name.endswith(("input_ids", "token_type_ids")) or name == "attention_mask":
            parts = [row.get(name, row["input_ids"] * 0)[0] for row in rows]
            joined[name] = pad_sequence(parts, batch_first=True, padding_side="left")
        elif len({part.shape[1:] for part in parts}) > 1:  # tiles, which are padded for every row
            parts = [row[name][0] if name in row else parts[0][0, :0] for row in rows]
            joined[name] = pad_sequence(parts, batch_first=True)
        else:
            joined[name] = torch.cat(parts)
    return joined


def words(length):
    ids = text(length, 5)[None]
    return dict(input_ids=ids, attention_mask=torch.ones_like(ids))


def mixed(name, question=60):
    """One image with two questions, another with the first's tokens, text alone, and a larger image
    or two of them."""
    first, other = (prompt(name, seed, question=question) for seed in (0, 1))
    larger, again = prompt(name, 2, 2, question=question), prompt(name, 0, question=question - 9)
    return first, other, words(9), larger, again, first


def seeded(sampler, inputs, **options):
    torch.manual_seed(1)
    with PeakTracker("cpu") as tracker:
        return sampler.generate(**inputs, **options), tracker.peak_bytes


def assert_stock_in_one_wave_and_in_several(model, rows, log):
    """The reference has each row three times, since `num_return_sequences` in transformers 5.17
    mixes up the images of a row that has several."""
    rank, inputs = TrainerRank(model, log=log), batch(*rows)
    expected, _ = seeded(model, batch(*(row for row in rows for _ in range(3))), **SAMPLING)
    assert torch.equal(seeded(rank, inputs, **SAMPLING, num_return_sequences=3)[0], expected)
    [wave] = records(log)
    assert wave["packed_tokens"] < wave["logical_tokens"] / 2

    expected, _ = seeded(model, inputs, **LOGITS)
    rank.memory_budget = wave["estimated_required_bytes"] // 4
    found, peak_bytes = seeded(rank, inputs, **LOGITS)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)
    assert peak_bytes <= rank.memory_budget
    assert len(records(log)) > 1 or records(log)[0]["chunk_count"]
    return rank


def calls_of(module):
    """A list that gets the shape of each call's first argument."""
    calls = []
    module.register_forward_pre_hook(lambda _, args: calls.append(args[0].shape))
    return calls


@pytest.mark.slow
def test_qwens_positions_and_later_features_are_right_for_images_and_video_in_every_wave(log):
    video = prompt("qwen3_vl", 3, question=30)
    video["pixel_values_videos"] = video.pop("pixel_values")
    video["video_grid_thw"] = video.pop("image_grid_thw")
    video["input_ids"][video["input_ids"] == PLACEHOLDER] = VIDEO
    video["mm_token_type_ids"] *= 2
    model = with_lora(build("qwen3_vl"))
    rank = assert_stock_in_one_wave_and_in_several(model, [*mixed("qwen3_vl"), video], log)

    rows = [prompt("qwen3_vl", size, size) for size in (1, 2)]
    for row in rows:  # the model's own beam search counts a row's images by this token
        row["input_ids"][0, 2] = model.config.vision_start_token_id
    inputs = batch(*rows)
    with model.disable_adapter():
        expected, _ = seeded(model, inputs, **GREEDY, num_beams=2)
    rank.memory_budget = None
    assert torch.equal(seeded(rank, inputs, **GREEDY, num_beams=2, adapter=None)[0], expected)


def test_no_chunk_cuts_a_two_way_image(log):
    model, inputs = build("gemma3").eval(), prompt("gemma3", 0, size=10, question=90)
    for name in ("input_ids", "token_type_ids"):  # so that the image is not in the first chunk
        inputs[name] = inputs[name].roll(50, 1)
    rank = TrainerRank(model, log=log)
    expected, _ = seeded(model, inputs, **LOGITS)
    seeded(rank, inputs, **LOGITS)
    rank.memory_budget = records(log)[0]["estimated_required_bytes"] * 6 // 10
    found, peak_bytes = seeded(rank, inputs, **LOGITS)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)
    assert records(log)[0]["chunk_count"] > 2 and peak_bytes <= rank.memory_budget


def test_each_image_is_encoded_once_in_several_waves_and_its_encoder_is_in_the_budget(log):
    model = build("llava", vision=dict(intermediate_size=4096)).eval()
    asked = [prompt("llava", seed % 2, question=20 + 9 * seed) for seed in range(4)]
    inputs, options = batch(*asked * 8), GREEDY | dict(min_new_tokens=2, max_new_tokens=2)
    expected, stock_bytes = seeded(model, inputs, **options)
    rank = TrainerRank(model, log=log, memory_budget="1.1MiB")
    encoded = calls_of(model.model.vision_tower)
    seeded(rank, inputs, **options)  # which also checks and measures
    encoded.clear()
    found, peak_bytes = seeded(rank, inputs, **options)
    assert torch.equal(found, expected) and len(records(log)) > 1
    assert len(encoded) == 2 and peak_bytes <= rank.memory_budget < stock_bytes / 10

    rank.memory_budget = "600KiB"
    with pytest.raises(TrainerRankMemoryError, match="media smaller"):
        rank.generate(**inputs, **options)


def test_neither_the_masks_of_pixels_nor_the_padding_of_text_rows_is_copied():
    model = build("idefics3", vision=dict(image_size=128, patch_size=32)).eval()
    pixels, mask = torch.randn(1, 2, 3, 128, 128), torch.ones(1, 2, 128, 128, dtype=torch.long)
    asked = prompt("idefics3", 0) | dict(pixel_values=pixels, pixel_attention_mask=mask)
    inputs, rank = batch(asked, *[words(9)] * 31), TrainerRank(model, memory_budget="4MiB")
    seeded(rank, inputs, **GREEDY)  # which also checks and measures
    assert seeded(rank, inputs, **GREEDY)[1] <= rank.memory_budget

    # TRL's trainers give a group's rows one copy of their image.
    inputs = batch(*[asked] * 32)
    inputs |= {name: ByRow([asked[name]] * 32, [8] * 32) for name in asked if "pixel" in name}
    assert seeded(rank, inputs, **GREEDY)[1] <= rank.memory_budget


def test_what_cannot_be_planned_is_the_models_own_call_and_bad_media_are_named():
    model, inputs = build("llava").eval(), batch(prompt("llava", 0), prompt("llava", 1))
    rank = TrainerRank(model)
    with pytest.warns(TrainerRankWarning, match="a cache that cannot be forked"):
        found, _ = seeded(rank, inputs, **GREEDY, use_cache=False)
    assert torch.equal(found, seeded(model, inputs, **GREEDY)[0])

    cut = inputs["input_ids"].clone()
    cut[1, 3] = 5
    with pytest.raises(ValueError, match=r"input_ids\[1\].*15 placeholders"):
        rank.generate(**inputs | {"input_ids": cut}, **GREEDY)
    with pytest.raises(ValueError, match="pixel_values cannot be divided among the 2 rows"):
        rank.generate(**inputs | {"pixel_values": torch.randn(3, 3, 16, 16)}, **GREEDY)

    def shift(_module, args, kwargs):  # a wave keeps the positions that generate gave it
        has_media = kwargs.get("pixel_values") is not None or kwargs.get("mm_encoder_outputs")
        if has_media and kwargs.get("position_ids") is not None:
            return args, kwargs | {"position_ids": kwargs["position_ids"] * 3}

    model.model.register_forward_pre_hook(shift, with_kwargs=True)
    with pytest.warns(TrainerRankWarning, match="media, because anything else changes its logits"):
        found, _ = seeded(TrainerRank(model), inputs, **LOGITS)
    torch.testing.assert_close(found.logits, seeded(model, inputs, **LOGITS)[0].logits)
