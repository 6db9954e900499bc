"""Finds rotary embeddings whose frequencies depend on the longest sequence of a forward.

Past the model's original context, LongRoPE switches to other factors and dynamic RoPE rescales. A
request's result then depends on its neighbours' lengths, so planning must keep such requests apart.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn


class LengthDependence(NamedTuple):
    limit: int | None  # up to this length, every forward uses the same frequencies
    dynamic_ropes: list[nn.Module]  # these also remember the longest sequence that they have seen


def find_length_dependence(modules: Iterable[nn.Module]) -> LengthDependence:
    limits, dynamic_ropes = [], []
    for module in modules:
        attributes = vars(module)
        # A model with several types of layer has a dict of RoPE types, one for each.
        declared = attributes.get("rope_type", {})
        rope_types = declared if isinstance(declared, dict) else {None: declared}
        for layer_type, rope_type in rope_types.items():
            if rope_type == "longrope":
                parameters = attributes["config"].rope_parameters
                if layer_type is not None:
                    parameters = parameters[layer_type]
                limits.append(parameters["original_max_position_embeddings"])
            elif "dynamic" in str(rope_type):
                limits.append(attributes["original_max_seq_len"])
                dynamic_ropes.append(module)
    return LengthDependence(min(limits, default=None), dynamic_ropes)
