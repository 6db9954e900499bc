"""Gives each request its outputs: the head's, and its rows of the scores and the router logits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trainer_rank.head.parts import gather
from trainer_rank.head.protocol import Head
from trainer_rank.head.readout import read_outputs
from trainer_rank.outputs import ForwardOutput
from trainer_rank.requests import Ints, OutputSpec


def read_child(
    head: Head,
    hidden: torch.Tensor,
    router_logits: torch.Tensor | None,
    specs: Sequence[OutputSpec],
    rows: Sequence[Ints],
) -> list[ForwardOutput]:
    """`hidden` and `router_logits` have the child's rows, and each request has its `rows` of them.

    Scores and router logits are narrow. So each is one table for all the rows, from which one
    gather serves every request. `cost/output_cost.py` counts this, and has to change with it.
    """
    if head.transform.cut is not None:
        _check_within(head.transform.cut.kept, specs)
    if any(spec.scores for spec in specs):
        whole, every_row = OutputSpec(len(hidden), logits=True), np.arange(len(hidden))
        table, *outputs = read_outputs(head, hidden, [whole, *specs], [every_row, *rows])
        assert table.logits is not None
        _hand_out("scores", table.logits, specs, rows, outputs)
        del table
    else:
        outputs = read_outputs(head, hidden, specs, rows)
    if router_logits is not None:
        _hand_out("router_logits", router_logits, specs, rows, outputs)
    return outputs


def _check_within(vocabulary: int, specs: Sequence[OutputSpec]) -> None:
    """The inputs were checked against the whole head, before a forward showed where it is cut."""
    for spec in specs:
        ids = [int(one.max(initial=0)) for one in (spec.targets, spec.support) if one is not None]
        if (needed := max(spec.top_k - 1, 0, *ids) + 1) > vocabulary:
            raise ValueError(
                f"A request's target_tokens or top_k need {needed} logits, but the model cuts its "
                f"head's output to the first {vocabulary}."
            )


def _hand_out(
    name: str,
    table: torch.Tensor,
    specs: Sequence[OutputSpec],
    rows: Sequence[Ints],
    outputs: list[ForwardOutput],
) -> None:
    asking = [index for index, spec in enumerate(specs) if getattr(spec, name)]
    parts = gather(table, [rows[index][specs[index].returned] for index in asking])
    for index, part in zip(asking, parts, strict=True):
        field: dict[str, Any] = {name: part}
        outputs[index] = replace(outputs[index], **field)
