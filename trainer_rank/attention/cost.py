"""The temporaries of attention. They follow its blocks and tiles, and not the rows, so a probe
leaves them out, and notes a `AttentionCall` in their place."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from trainer_rank.attention.reference import TILE_KEYS, TILE_QUERIES


class AttentionCall(NamedTuple):
    """Profiles store these, so a new field goes last and has a default."""

    kernel: str  # "cpu", "flash", "efficient", or "plain" when none is fused
    heads: int
    key_heads: int
    width: int
    value_width: int
    itemsize: int
    backward: bool = False
    softcap: bool = False
    dropout: bool = False
    reach: int | None = None  # of a sliding or chunked layer
    tree: bool = True  # or else the model's own call, whose results the probe counts

    @classmethod
    def of(cls, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kernel: str) -> "AttentionCall":
        return cls(kernel, q.shape[1], k.shape[1], q.shape[-1], v.shape[-1], q.element_size())


def temporary_bytes(call: AttentionCall, longest: int, forks: Sequence[tuple[int, int]]) -> int:
    """The most that one step takes, in a tree with the longest branch first."""
    if not call.tree:
        return _cpu_workspace(call, longest, longest)
    reach = min(longest, call.reach or longest)
    blocks = [(rows, min(depth, reach)) for depth, rows in forks]
    most = 0
    if call.kernel != "plain":
        most = max(_fused_step(call, *block) for block in [(reach, reach), *blocks])
    if call.kernel == "plain" or reach < longest:
        # The first tile of a run of rows is square, and later ones look back.
        first, later = min(longest, TILE_QUERIES), max(0, longest - TILE_QUERIES)
        second = min(later, TILE_QUERIES)
        blocks += [(first, first), (second, second + min(TILE_QUERIES, reach - 1))]
        tiles = [(min(queries, TILE_QUERIES), min(keys, TILE_KEYS)) for queries, keys in blocks]
        most = max(most, *(_plain_step(call, *tile) for tile in tiles))
    return most


def _plain_step(call: AttentionCall, queries: int, keys: int) -> int:
    wide, narrow = max(4, call.itemsize), call.itemsize < 4
    scores = 2 + call.backward * (call.softcap + call.dropout)
    width = max(call.width, call.value_width)
    per_query, per_key = 3 * wide, narrow * width * wide
    if call.backward:  # the queries and the incoming gradient, grouped, and the three results
        per_query, per_key = 3 * width * wide, per_key + 2 * width * wide
    pairs = queries * keys * (scores * call.heads * wide + 1)
    return pairs + queries * call.heads * per_query + keys * call.key_heads * per_key


def _fused_step(call: AttentionCall, queries: int, keys: int) -> int:
    row = call.width * call.itemsize
    results = queries * call.heads * (row + 4 * (not call.backward))
    results += call.backward * 2 * keys * call.key_heads * row
    merging = queries * call.heads * (12 + (call.itemsize < 4) * 4 * call.width)
    if call.kernel == "cpu":
        return results + max(_cpu_workspace(call, queries, keys), (not call.backward) * merging)
    # A bound: both may repeat keys and values for each head, and round their float32 sums up.
    repeated = 2 * keys * call.heads * row
    if not call.backward:
        return results + merging + (call.kernel == "efficient") * repeated
    sums = (queries + 128) * call.heads * 4 * (call.width + 64)
    return results + sums + (3 if call.kernel == "efficient" else 1) * repeated


def _cpu_workspace(call: AttentionCall, queries: int, keys: int) -> int:
    """Each thread has one block of scores, which grows at 192 and at 768 queries."""
    rows = min(queries, 256 if queries >= 768 else 64 if queries >= 192 else 32)
    columns = min(keys, 512)
    wide, narrow = max(4, call.itemsize), call.itemsize * (call.itemsize < 4)
    if call.backward:
        scores = torch.get_num_threads() * rows * 2 * columns * (wide + narrow)
        return scores + (_onednn_scratch(call, rows, columns) if narrow else 0)
    return torch.get_num_threads() * rows * (columns * (wide + narrow) + (2 + call.width) * wide)


def _onednn_scratch(call: AttentionCall, rows: int, columns: int) -> int:
    """Fitted to backward's 16-bit products on AVX-512. Each busy thread takes room for them all."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return 0
    threads = torch.get_num_threads()
    busy = min(threads, call.key_heads) if call.tree else threads
    one = 150 * columns + 250 * rows + 3 * rows * columns // 4
    return busy * threads * one * (128 + min(call.width, 64)) // 192
