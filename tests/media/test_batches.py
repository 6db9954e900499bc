"""A processor's output for a batch is divided into what it would have given for each row."""

import numpy as np
import pytest
import torch

from tests.media.families import FAMILIES, PLACEHOLDER, VIDEO
from trainer_rank.model.media.batches import divide, split_by_rows

IDS = {"image": PLACEHOLDER, "video": VIDEO}


def row(*runs, token=PLACEHOLDER):
    return np.array([5, *(t for run in runs for t in [token] * run + [6])])


def joined(parts):
    parts = [part for part in parts if part]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts else {}


@pytest.mark.parametrize("is_adjacent", [False, True])
@pytest.mark.parametrize(
    "name", ["qwen2_vl", "gemma3", "gemma4", "llava_next", "lfm2_vl", "qwen2_audio"]
)
def test_images_that_lie_end_to_end_go_to_their_rows(name, is_adjacent):
    ids = {"audio": PLACEHOLDER} if name == "qwen2_audio" else IDS
    for sizes in [[1], [2], [1]], [[1, 2], [], [1]], [[], [2, 1]], [[1, 1], [1], [], [3, 1, 1]]:
        drawn = [[FAMILIES[name].draw(size) for size in of_row] for of_row in sizes]
        expected = [joined(entries for entries, _ in images) for images in drawn]
        runs = [[count for _, count in images] for images in drawn]
        rows = [row(sum(own)) if is_adjacent else row(*own) for own in runs]
        batch = joined(expected)
        torch.testing.assert_close(split_by_rows(batch, rows, ids), expected)
        again = {key: entry.joined() for key, entry in divide(batch, rows, ids).items()}
        torch.testing.assert_close(again, batch)


@pytest.mark.parametrize("tiles", [[2, 1, 3], [0, 1, 2], [0, 2], [1, 0, 0]])
@pytest.mark.parametrize("has_every_row", [False, True])
def test_stacks_of_tiles_go_to_their_rows_with_their_padding(tiles, has_every_row):
    stacks = torch.rand(len(tiles), 3, 3, 2, 2)
    stacks[torch.arange(3) >= torch.tensor(tiles)[:, None]] = 0
    given = stacks if has_every_row else stacks[torch.tensor(tiles) > 0]
    found = split_by_rows({"pixel_values": given}, [row(*[4] * n) for n in tiles], IDS)
    expected = [{"pixel_values": stacks[i, None]} if n else {} for i, n in enumerate(tiles)]
    torch.testing.assert_close(found, expected)


def test_a_black_image_is_not_taken_for_padding():
    images = {"pixel_values": torch.zeros(2, 3, 2, 2)}
    torch.testing.assert_close(split_by_rows(images, [row(4, 4), row()], IDS), [images, {}])


@pytest.mark.parametrize("counts", [[2, 0, 2], [2, 2]])
def test_videos_lists_and_entries_for_each_row_are_divided_too(counts):
    pixels, frames = torch.rand(4, 3, 2, 2), torch.rand(2, 2, 3, 2, 2)
    batch = dict(pixel_values=pixels, batch_num_images=counts, image_scale=torch.tensor(2))
    batch |= dict(pixel_values_videos=frames, second_per_grid_ts=[0.5, 1.0])
    clip = row(3, 3, token=VIDEO)
    rows = [np.append(row(4, 9), clip), clip, row(4, 4)]
    images = dict(batch_num_images=[2], image_scale=torch.tensor(2))
    expected = [
        images | dict(pixel_values=pixels[:2], pixel_values_videos=frames[:1]),
        dict(pixel_values_videos=frames[1:], second_per_grid_ts=[1.0]),
        images | dict(pixel_values=pixels[2:]),
    ]
    expected[0]["second_per_grid_ts"] = [0.5]
    torch.testing.assert_close(split_by_rows(batch, rows, IDS), expected)


def test_adjacent_images_of_any_size_go_by_the_processors_own_count():
    pixels, sizes = torch.rand(3, 5, 3, 2, 2), torch.tensor([[30, 40], [20, 20], [50, 10]])
    batch = dict(pixel_values=pixels, image_sizes=sizes, batch_num_images=torch.tensor([2, 1]))
    found = split_by_rows(batch, [row(34), row(90)], IDS)
    torch.testing.assert_close([own["pixel_values"] for own in found], [pixels[:2], pixels[2:]])


@pytest.mark.parametrize("rows", [[row(), row()], [row(4), row(3)]])
def test_placeholders_that_were_cut_off_are_named(rows):
    with pytest.raises(ValueError, match=r"pixel_values cannot be divided.*max_length"):
        split_by_rows({"pixel_values": torch.rand(3, 3, 2, 2)}, rows, IDS)
