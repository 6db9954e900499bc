"""Counts the temporaries of the tiled back end's largest step."""

from collections.abc import Sequence

import torch

from trainer_rank.attention.call import FLOAT32_BYTES, AttentionCall
from trainer_rank.attention.tiled.reference import TILE_KEYS, TILE_QUERIES
from trainer_rank.utils.torch_internals import onednn_has_bfloat16

_MASK_BYTES = torch.bool.itemsize
# Merging a step into the result takes a merged log-sum-exp, a difference and a weight.
_MERGE_SCALARS = 3
# The CPU kernel's block of scores: its rows, by the fewest queries that get them, and its columns.
_CPU_BLOCK_ROWS = {768: 256, 192: 64, 0: 32}
_CPU_BLOCK_COLUMNS = 512
# Beside each row of that block, the CPU kernel's forward keeps a running maximum and a sum.
_CPU_RUNNING_SCALARS = 2
# oneDNN's scratch space for one 16-bit matmul, fitted on AVX-512 at head widths up to 64.
_ONEDNN_BYTES_PER_COLUMN, _ONEDNN_BYTES_PER_ROW, _ONEDNN_BYTES_PER_SCORE = 150, 250, 0.75
_ONEDNN_FULL_WIDTH, _ONEDNN_WIDTH_OFFSET = 64, 128


def step_bytes(call: AttentionCall, longest: int, forks: Sequence[tuple[int, int]]) -> int:
    """The most that any one step of the call takes, in a tree with the longest branch first.

    `forks` has, for each fork of the tree, its depth and the rows that branch off there.
    """
    visible = min(longest, call.window_size or longest)
    blocks = [(rows, min(depth, visible)) for depth, rows in forks]
    most = 0
    if call.kernel != "plain":
        most = max(_fused_step_bytes(call, *block) for block in [(visible, visible), *blocks])
    if call.kernel == "plain" or visible < longest:
        # The first tile of a run of rows is square, and later ones look back.
        first, later = min(longest, TILE_QUERIES), max(0, longest - TILE_QUERIES)
        second = min(later, TILE_QUERIES)
        blocks += [(first, first), (second, second + min(TILE_QUERIES, visible - 1))]
        tiles = [(min(queries, TILE_QUERIES), min(keys, TILE_KEYS)) for queries, keys in blocks]
        most = max(most, *(_reference_step_bytes(call, *tile) for tile in tiles))
    return most


def block_bytes(call: AttentionCall, queries: int, keys: int, whole: bool) -> int:
    """The most that attention to one block of carried keys takes, with its results."""
    if whole and call.kernel != "plain":
        return _fused_step_bytes(call, queries, keys)
    tile = min(queries, TILE_QUERIES), min(keys, TILE_KEYS)
    if call.backward:
        totals = queries * call.heads * call.width
        totals += keys * call.key_heads * (call.width + call.value_width)
    else:
        totals = queries * call.heads * (call.value_width + 1)
    return totals * call.sum_itemsize + _reference_step_bytes(call, *tile)


def _reference_step_bytes(call: AttentionCall, queries: int, keys: int) -> int:
    wide_row = max(call.width, call.value_width) * call.sum_itemsize
    score_copies = 2  # the scores, and the copy in `logsumexp` or their gradient
    per_key = wide_row if call.is_16_bit else 0  # the keys or the values, widened
    if call.backward:
        if call.softcap:
            score_copies += 1  # its derivative
        if call.dropout:
            score_copies += 1  # its factors
        per_query = 3 * wide_row  # the grouped queries, the incoming gradient and the outgoing one
        per_key += 2 * wide_row  # the gradients of the keys and the values
    else:
        per_query = _MERGE_SCALARS * call.sum_itemsize
    per_pair = score_copies * call.heads * call.sum_itemsize + _MASK_BYTES
    pairs = queries * keys * per_pair
    return pairs + queries * call.heads * per_query + keys * call.key_heads * per_key


def _fused_step_bytes(call: AttentionCall, queries: int, keys: int) -> int:
    row = call.width * call.itemsize
    query_heads = queries * call.heads
    workspace = cpu_workspace_bytes(call, queries, keys)
    if call.backward:
        return query_heads * row + 2 * keys * call.key_heads * row + workspace

    results = query_heads * (row + FLOAT32_BYTES)  # the output and its log-sum-exp
    merging = query_heads * _MERGE_SCALARS * FLOAT32_BYTES
    if call.is_16_bit:
        merging += query_heads * call.width * FLOAT32_BYTES  # the output, widened
    return results + max(workspace, merging)


def cpu_workspace_bytes(call: AttentionCall, queries: int, keys: int) -> int:
    """PyTorch's CPU kernel gives each thread one block of scores."""
    block_rows = next(rows for fewest, rows in _CPU_BLOCK_ROWS.items() if queries >= fewest)
    rows, columns = min(queries, block_rows), min(keys, _CPU_BLOCK_COLUMNS)
    scores = rows * columns * call.sum_itemsize
    if call.is_16_bit:
        scores += rows * columns * call.itemsize  # rounded again, for the next matmul
    if not call.backward:
        running = rows * (_CPU_RUNNING_SCALARS + call.width) * call.sum_itemsize
        return torch.get_num_threads() * (scores + running)
    scores_and_gradients = torch.get_num_threads() * 2 * scores
    if call.is_16_bit:
        return scores_and_gradients + _onednn_scratch_bytes(call, rows, columns)
    return scores_and_gradients


def _onednn_scratch_bytes(call: AttentionCall, rows: int, columns: int) -> int:
    """For backward's 16-bit matmuls. Each busy thread takes scratch space for all the threads."""
    if not onednn_has_bfloat16():
        return 0
    threads = torch.get_num_threads()
    busy = min(threads, call.key_heads) if call.tree else threads
    at_full_width = _ONEDNN_BYTES_PER_COLUMN * columns + _ONEDNN_BYTES_PER_ROW * rows
    at_full_width += int(_ONEDNN_BYTES_PER_SCORE * rows * columns)
    width = _ONEDNN_WIDTH_OFFSET + min(call.width, _ONEDNN_FULL_WIDTH)
    return busy * threads * at_full_width * width // (_ONEDNN_WIDTH_OFFSET + _ONEDNN_FULL_WIDTH)
