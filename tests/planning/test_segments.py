"""How a tree's segments are batched for a scan."""

import random

import numpy as np
import pytest
import torch

from trainer_rank.attention.layout import lay_out
from trainer_rank.model.recurrence import Operand, Scan, Walk, scan_along
from trainer_rank.planning.segments import MAX_BATCH_BLOCKS, Forks, launches
from trainer_rank.planning.tree import PackingOptions, PrefixIndex
from trainer_rank.requests import OutputSpec, Request

CPU = torch.device("cpu")


def tree_of(sequences):
    requests = [
        Request(0, (), np.array(tokens), OutputSpec(len(tokens)), "", True) for tokens in sequences
    ]
    return PrefixIndex(requests, PackingOptions(packed=True)).trees(requests)[0]


def random_sequences(rng):
    sequences = [[1]]
    for _ in range(rng.randrange(12)):
        start = rng.choice(sequences)[: rng.randrange(40)]
        sequences.append(start + rng.choices(range(1, 4), k=rng.choice([1, 2, 9, 30, 60])))
    return sequences


def blocks_in(planned):
    return sum(len(launch.segments) * launch.blocks for launch in planned)


def launches_of_a_running_sum(tree, *, varlen, heads=1, block_rows=8):
    """The segments and the rows of each, once the sums are seen to be each sequence's own."""
    seen = []

    def running_sum(steps, state, cu_seqlens=None, **_):
        seen.append((len(state), steps.shape[0] * steps.shape[1]))
        segments = steps if cu_seqlens is None else steps[0].split(cu_seqlens.diff().tolist())
        sums = [first + segment.cumsum(0) for first, segment in zip(state, segments, strict=True)]
        return torch.cat(sums).view(steps.shape), torch.stack([segment[-1] for segment in sums])

    layout = lay_out(tree)
    walk, steps = Walk(layout, CPU), torch.tensor(layout.tokens).float()
    operands = [Operand(steps[..., None].expand(-1, -1, heads), 1.0)]
    [sums] = scan_along(walk, 0, Scan(running_sum, operands, {}, (heads,), block_rows, varlen))
    for request, rows in zip(tree.requests, layout.rows, strict=True):
        assert sums[rows, 0].tolist() == request.tokens.cumsum().tolist()
    assert Forks.of(tree) == walk.forks  # the memory model plans from the tree alone
    return seen


@pytest.mark.parametrize("varlen", [False, True])
def test_a_scan_along_any_tree_equals_each_sequence_alone(varlen):
    rng = random.Random(0)
    for _ in range(100):
        launches_of_a_running_sum(tree_of(random_sequences(rng)), varlen=varlen)


def test_a_varlen_kernel_takes_one_launch_for_each_level_without_padding():
    prompts = [[group] * (7 + 5 * group) for group in range(4)]
    tails = [[20 + index] * (1 + 6 * index) for index in range(3)]
    tree = tree_of([prompt + tail for prompt in prompts for tail in tails])
    assert launches_of_a_running_sum(tree, varlen=True) == [(4, 58), (12, 84)]


@pytest.mark.parametrize("varlen", [False, True])
def test_no_launch_has_more_segments_and_heads_than_a_grid_takes(varlen):
    tree = tree_of([[1] * 8 + [2 + index] for index in range(2199)])
    seen = launches_of_a_running_sum(tree, varlen=varlen, heads=32)
    assert 32 * max(segments for segments, _ in seen) <= 65_535


def test_a_batch_is_cut_where_32_bit_offsets_could_overflow():
    tree = tree_of([[1] * 1100, [2] * 1100, [3] * 3])
    seen = launches_of_a_running_sum(tree, varlen=False, block_rows=1)
    assert max(rows for _, rows in seen) == MAX_BATCH_BLOCKS


def test_sharing_never_adds_blocks_and_adding_work_never_removes_any():
    rng = random.Random(1)
    for _ in range(100):
        sequences, before = random_sequences(rng), 0
        for count in range(1, len(sequences) + 1):
            blocks = blocks_in(launches(Forks.of(tree_of(sequences[:count])), 8))
            assert before <= blocks <= sum(-(-len(tokens) // 8) for tokens in sequences[:count])
            before = blocks


def test_many_groups_take_few_launches_and_no_block_of_padding():
    prompts = [[group] * (70 + 55 * group) for group in range(16)]
    tails = [[20 + index] * (10 + 60 * index) for index in range(8)]
    planned = launches(
        Forks.of(tree_of([prompt + tail for prompt in prompts for tail in tails])), 64
    )
    assert len(planned) == 4 + 3  # the bits of up to 14 blocks, and of up to 7
    assert blocks_in(planned) == sum(-(-len(tokens) // 64) for tokens in prompts + 16 * tails)


def test_a_first_token_that_is_shared_by_chance_takes_no_launch():
    prompt = [1] * 128
    completions = [[2 + index // 2] + [9 + index] * 63 for index in range(8)]
    planned = launches(Forks.of(tree_of([prompt + completion for completion in completions])), 64)
    assert [(len(segments), blocks) for segments, blocks in planned] == [(1, 2), (8, 1)]
