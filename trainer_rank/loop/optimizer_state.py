"""Finds how much memory the optimizers of a model hold, for the text of a refusal."""

import gc
from collections.abc import Iterable

import torch


def optimizer_state_bytes(parameters: Iterable[torch.Tensor], device: torch.device) -> int:
    """The bytes on `device` that any optimizer keeps for these parameters.

    We are never given the optimizer, so this looks through all live objects. That is too slow for
    every call, and fast enough for an error.
    """
    own = set(map(id, parameters))
    tensors: dict[int, torch.Tensor] = {}
    for found in gc.get_objects():
        if issubclass(type(found), torch.optim.Optimizer):
            # A wrapper, such as accelerate's, has no state of its own.
            for parameter, state in vars(found).get("state", {}).items():
                if id(parameter) in own and isinstance(state, dict):
                    tensors |= {id(one): one for one in state.values() if torch.is_tensor(one)}
    shards = (one.to_local() if hasattr(one, "to_local") else one for one in tensors.values())
    return sum(shard.nbytes for shard in shards if shard.device == device)
