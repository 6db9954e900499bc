"""Counts the bytes of attention's temporaries.

They depend on the tree's shape and on a kernel's block sizes, so they do not grow smoothly with the
rows and cannot be extrapolated. A probe leaves them out, and notes an `AttentionCall` in their
place. The back end that served the call then counts them for each child that is planned.
"""

from trainer_rank.attention.call import AttentionCall
from trainer_rank.attention.choice import BACKENDS
from trainer_rank.attention.tiled.cost import cpu_workspace_bytes
from trainer_rank.planning.tree import PrefixTree


def temporary_bytes(call: AttentionCall, tree: PrefixTree) -> int:
    if not call.tree:
        return cpu_workspace_bytes(call, tree.longest, tree.longest)
    return BACKENDS[call.kernel].workspace_bytes(call, tree)
