"""Counts the bytes of attention's temporaries.

They depend on the tree's shape and on a kernel's block sizes, so they do not grow smoothly with the
rows and cannot be extrapolated. A probe leaves them out, and notes an `AttentionCall` in their
place. The back end that served the call then counts them for each child that is planned.
"""

from trainer_rank.attention.call import AttentionCall
from trainer_rank.attention.choice import BACKENDS
from trainer_rank.attention.tiled.cost import cpu_workspace_bytes
from trainer_rank.planning.chunks import Chunk
from trainer_rank.planning.tree import PrefixTree


def temporary_bytes(
    call: AttentionCall, tree: PrefixTree, chunk: Chunk | None = None, offloaded: bool = False
) -> int:
    if not call.tree:
        return cpu_workspace_bytes(call, tree.longest, tree.longest)
    own = BACKENDS[call.kernel].workspace_bytes(call, tree)
    return own if chunk is None else max(own, _carried_bytes(call, chunk, offloaded))


def _carried_bytes(call: AttentionCall, chunk: Chunk, offloaded: bool) -> int:
    """What `carried.py` takes for its largest block, which has no more rows than this chunk."""
    pieces, window = chunk.pieces, call.window_size
    keys = min(chunk.path_length, pieces.rows, window or pieces.rows)
    one_start = bool((chunk.starts == chunk.path_length).all())
    whole = one_start and (window is None or chunk.path_length + pieces.longest <= window)
    row = call.heads * (call.width if call.backward else call.value_width) * call.sum_itemsize
    widened = pieces.rows * row if call.is_16_bit else 0  # the total that the blocks are added to
    if not keys:
        return widened
    fetched = 0
    if offloaded:  # this block and the next, and in backward the sums of this one's gradients
        each = 2 * call.itemsize + (call.sum_itemsize if call.backward else 0)
        fetched = keys * call.key_heads * (call.width + call.value_width) * each
    return widened + fetched + BACKENDS[call.kernel].sight_bytes(call, pieces.rows, keys, whole)
