"""Reads and checks one call's inputs against the model, before anything runs."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from trainer_rank.inputs import (
    ForwardInput,
    Place,
    UnsetType,
    describe,
    is_container,
    is_rereadable,
    map_requests,
)
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import ForwardOutput
from trainer_rank.requests import Request
from trainer_rank.utils import validation


@dataclass(frozen=True, eq=False)
class RequestBatch:
    model: CausalLM
    inputs: list[Any]  # each item as the caller gave it, with any generator read into a list
    nesting: list[Any]  # a copy of each item's containers, which the caller cannot change
    items: list[list[Request]]

    @classmethod
    def read(
        cls,
        model: CausalLM,
        inputs: object,
        adapter: str | UnsetType | None,
        no_grad: bool | None,
        *,
        as_one_item: bool = False,
    ) -> Self:
        label = model.adapters.label(adapter)
        grad = (
            torch.is_grad_enabled() if no_grad is None else not validation.flag("no_grad", no_grad)
        )
        if as_one_item:
            given = [inputs]
        elif is_container(inputs):
            given = list(inputs)
        else:
            raise TypeError(f"inputs must be a list of items; found {type(inputs).__name__}")
        items: list[list[Request]] = []

        def check(request: ForwardInput, place: Place) -> ForwardInput:
            within = place if as_one_item else place[1:]
            try:
                items[-1].append(_check(model, request, len(items) - 1, within, label, grad))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"{describe(place)}: {error}") from None
            return request

        nesting = []
        for index, item in enumerate(given):
            items.append([])
            nesting.append(map_requests(item, check, () if as_one_item else (index,)))
            if not is_rereadable(item):
                given[index] = map_requests(nesting[-1], lambda request, _: request)
        return cls(model, given, nesting, items)

    @property
    def requests(self) -> Iterable[Request]:
        return itertools.chain.from_iterable(self.items)

    def nest(self, indices: Sequence[int], outputs: Mapping[Request, ForwardOutput]) -> list[Any]:
        """The outputs of these items, nested as their inputs are."""
        in_order = (outputs[request] for index in indices for request in self.items[index])
        return [map_requests(self.nesting[index], lambda *_: next(in_order)) for index in indices]


def _check(
    model: CausalLM, given: ForwardInput, item: int, place: Place, adapter: str, grad: bool
) -> Request:
    tokens = validation.token_ids("input_tokens", given.input_tokens)
    if len(tokens) == 0:
        raise ValueError("input_tokens is empty; expected at least one token")
    validation.check_range("input_tokens", tokens, model.input_vocabulary)
    if model.max_positions is not None and len(tokens) > model.max_positions:
        raise ValueError(
            f"input_tokens has {len(tokens)} tokens; expected at most {model.max_positions}, the "
            "positions that the model has embeddings for"
        )
    spec = validation.spec(
        len(tokens),
        model.vocabulary,
        target_tokens=given.target_tokens,
        top_k=given.top_k,
        logits=given.logits,
        hidden_states=given.hidden_states,
        entropy=given.entropy,
        temperature=given.temperature,
        output_mask=given.output_mask,
    )
    if not isinstance(given.adapter, UnsetType):
        adapter = model.adapters.label(given.adapter)
    if given.no_grad is not None:
        grad = not validation.flag("no_grad", given.no_grad)
    return Request(item, place, tokens, spec, adapter, grad)
