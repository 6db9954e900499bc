"""Reads and checks one call's inputs against the model, before anything runs."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch

from trainer_rank import reading
from trainer_rank.inputs import DetailedInput, ForwardInput, UnsetType
from trainer_rank.media import MediaReader
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import ForwardOutput
from trainer_rank.reading import NestingReader, Place, has_iterator, leaves, map_leaves, naming
from trainer_rank.requests import Request


@dataclass(frozen=True, eq=False)
class RequestBatch:
    """The inputs of one call, checked and copied, so that the caller may go on to change theirs.

    Attributes:
        model: The model that they were checked against.
        inputs: Each item as the caller gave it. One that had an iterator in it is a copy.
        nesting: A private copy of each item's containers, which gives its outputs their nesting.
        items: Each item's requests, flattened in order.
        is_one_item: Whether they came from `forward()`, whose caller has no item indices.
    """

    model: CausalLM
    inputs: list[Any]
    nesting: list[Any]
    items: list[list[Request]]
    is_one_item: bool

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
        """Reads `inputs` as a list of items or, for `forward()`, as one item."""
        label = model.adapters.label(adapter)
        grad = torch.is_grad_enabled() if no_grad is None else not reading.flag("no_grad", no_grad)
        if as_one_item:
            given, nesting = [inputs], [NestingReader(ForwardInput).read(inputs)]
        else:
            given, nesting = NestingReader(ForwardInput).read_items(inputs)
        items: list[list[Request]] = []
        media = MediaReader(model.placeholder_ids.values(), model.name, model.sharding.input_dtype)
        for index, item in enumerate(nesting):
            items.append([])
            for place, request in leaves(item):
                with naming(place if as_one_item else (index, *place)):
                    items[index].append(_check(model, request, index, place, label, grad, media))
            if has_iterator(given[index]):
                given[index] = map_leaves(item, lambda request: request)
        return cls(model, given, nesting, items, as_one_item)

    @property
    def requests(self) -> Iterable[Request]:
        return itertools.chain.from_iterable(self.items)

    def naming(self, request: Request) -> AbstractContextManager[None]:
        """A block whose errors about bad input begin with the place of `request`."""
        return naming(request.place if self.is_one_item else (request.item, *request.place))

    @property
    def leaves_out_router_loss(self) -> bool:
        """Whether the model's own loss would balance its experts, and the caller's cannot."""
        if not getattr(self.model.config, "output_router_logits", False):
            return False
        trained = [request.spec.router_logits for request in self.requests if request.grad]
        return bool(self.model.routers and trained) and not any(trained)

    def nest(self, indices: Sequence[int], outputs: Mapping[Request, ForwardOutput]) -> list[Any]:
        """The outputs of these items, nested as their inputs are."""
        in_order = (outputs[request] for index in indices for request in self.items[index])
        return [map_leaves(self.nesting[index], lambda _: next(in_order)) for index in indices]


def _check(
    model: CausalLM,
    given: ForwardInput,
    item: int,
    place: Place,
    adapter: str,
    grad: bool,
    media_reader: MediaReader,
) -> Request:
    """Checks and copies one request. `adapter` and `grad` are the call's defaults."""
    tokens = reading.token_ids("input_tokens", given.input_tokens)
    if len(tokens) == 0:
        raise ValueError("input_tokens is empty; expected at least one token")
    media, text = media_reader.read(given.media, tokens), tokens
    if media is not None:  # a placeholder's id may lie beyond the embeddings
        text = tokens.copy()
        text[media.placeholders] = 0
    reading.check_range("input_tokens", text, model.input_vocabulary)
    if model.max_positions is not None and len(tokens) > model.max_positions:
        raise ValueError(
            f"input_tokens has {len(tokens)} tokens; expected at most {model.max_positions}, the "
            "positions that the model has embeddings for"
        )
    _check_model_gives(model, given)
    spec = reading.spec(
        len(tokens),
        model.vocabulary,
        target_tokens=given.target_tokens,
        top_k=given.top_k,
        logits=given.logits,
        hidden_states=given.hidden_states,
        entropy=given.entropy,
        router_logits=given.router_logits,
        scores=given.scores,
        temperature=given.temperature,
        output_mask=given.output_mask,
    )
    if isinstance(given, DetailedInput):
        spec = reading.with_details(spec, model.vocabulary, given.statistics, given.support_tokens)
    if not isinstance(given.adapter, UnsetType):
        adapter = model.adapters.label(given.adapter)
    if given.no_grad is not None:
        grad = not reading.flag("no_grad", given.no_grad)
    return Request(item, place, tokens, spec, adapter, grad, media)


def _check_model_gives(model: CausalLM, given: ForwardInput) -> None:
    """Refuses the outputs that this kind of model does not have."""
    if reading.flag("router_logits", given.router_logits) and not model.routers:
        raise ValueError(
            f"router_logits=True needs a mixture of experts, and {model.name} has no router that "
            "transformers takes logits from"
        )
    if reading.flag("scores", given.scores) and not model.is_classifier:
        raise ValueError(
            f"scores=True needs a classification model, and {model.name} is a causal LM. Load it "
            "with AutoModelForSequenceClassification, or ask for hidden_states=True and apply a "
            "head of your own in the loss"
        )
    if model.is_classifier:
        for name in ("target_tokens", "top_k", "logits", "entropy"):
            value = getattr(given, name)
            if value is not None and value is not False:
                raise ValueError(
                    f"{name} needs a vocabulary head, and {model.name} is a classification model. "
                    "Ask for scores=True, or load it with AutoModelForCausalLM"
                )
