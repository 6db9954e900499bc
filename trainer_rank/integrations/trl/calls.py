"""Reads TRL's calls of a model as requests, and makes the model's answer from their outputs.

SFT, DPO, KTO, GRPO and RLOO get all their log-probs from the fused call,
`model(input_ids=..., labels=..., fused_lm_head=True)`, for the policy and the reference alike. It
takes padded or packed `[B, T]` tensors, and returns a value for each label. `RewardTrainer` calls
a sequence classifier, for one score of each row.

The fused call is served by the `forward` that TRL's `add_fused_lm_head` gives a model. TRL keeps
that function's arguments, and the model's earlier `forward`, only in a closure. This is the one
module that looks into it.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import partial
from types import CellType, MethodType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from trainer_rank import reading
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head.module import project_in_float32
from trainer_rank.inputs import DetailedInput, ForwardInput, Unset
from trainer_rank.integrations.batch import KEYS, CollatedBatch
from trainer_rank.integrations.loss import RouterLoss
from trainer_rank.integrations.padded import read_padded
from trainer_rank.model.adapters import Adapters
from trainer_rank.model.discovery import without_peft
from trainer_rank.model.media.batches import media_names
from trainer_rank.model.routers import has_routers
from trainer_rank.outputs import DetailedOutput, ForwardOutput
from trainer_rank.requests import IGNORE, STATISTICS, Ints
from trainer_rank.sharding.wrappers import accelerates_autocast
from trainer_rank.utils.cleanup import Undo
from trainer_rank.utils.device import upload
from trainer_rank.utils.patching import patched, shadow
from trainer_rank.utils.precision import concatenate

_FUSED_KEYS = KEYS | {
    "fused_lm_head",
    "num_items_in_batch",
    "output_router_logits",
    "router_aux_loss_coef",
    "score_ids",
    "support_ids",
    "use_cache",  # which TRL turns off, whatever is passed
}
# TRL passes the whole batch to a classifier, and reads `margin` itself.
_CLASSIFIER_KEYS = {"input_ids", "attention_mask", "margin", "use_cache"}

Fields = dict[str, torch.Tensor]  # the outputs of several requests, joined along their positions


class ModelCall(Protocol):
    """One of TRL's calls of the model, read as requests."""

    height: int  # the rows of its tensors
    width: int  # and their columns
    rows: Ints  # for each request, the row that it comes from
    lengths: list[int]  # of each request's outputs
    has_router_loss: bool
    device: torch.device

    @property
    def requests(self) -> Sequence[ForwardInput]: ...

    def blank(self) -> Fields:
        """Zeros in place of all the requests' outputs."""

    def answer(self, outputs: Sequence[ForwardOutput]) -> Any:
        """What the model would have returned, given the outputs of `requests` in their order, or
        one output that joins them."""


def answer_from(call: ModelCall, fields: Fields) -> Any:
    return call.answer([DetailedOutput(**fields)])  # type: ignore[arg-type]


def fields_of(outputs: Sequence[ForwardOutput]) -> Fields:
    """Joins outputs of one kind, of which there may be none."""
    names = [name for name, v in vars(outputs[0]).items() if v is not None] if outputs else []
    return {name: concatenate(_field_of(outputs, name)) for name in names}


class FusedCall:
    """A fused call: its `requests`, and the `answer` that their outputs make.

    With `only_log_probs`, the caller is known to read nothing else, so nothing else is computed.

    TRL's head takes its scale and softcap from the config, and ours from the model's forward. The
    two differ for a model whose forward ignores its config, as `Gemma3ForConditionalGeneration`
    does with `final_logit_softcapping`.
    """

    def __init__(self, model: Any, given: Mapping[str, Any], only_log_probs: bool) -> None:
        self._given = given
        media = set(media_names(model, given.keys() - _FUSED_KEYS))
        check_keywords(given, _FUSED_KEYS | media)
        head, self._config = _fused_head_of(model), model.config.get_text_config()
        self._float32_head = model.get_output_embeddings() if head.cast_lm_head_to_fp32 else None
        self._temperature = head.temperature
        # What the answer has for each token, besides the log-probs.
        self._extras = [name for name in head.outputs if name != "log_probs" and not only_log_probs]
        by_config = getattr(self._config, "output_router_logits", False) and not only_log_probs
        self._wants_router_loss = bool(given.get("output_router_logits", by_config))
        self.has_router_loss = self._wants_router_loss and has_routers(model)

        tensors = {key: given[key] for key in given.keys() & (KEYS | media)}
        if "shift_labels" in tensors:
            tensors.setdefault("labels", tensors["shift_labels"])
        self.batch = CollatedBatch.read(tensors, model, keep_unscored=self.has_router_loss)
        self.height, self.width = given["input_ids"].shape
        self.rows, self.lengths = self.batch.starts // self.width, [*map(len, self.batch.tokens)]
        self.device, self._is_shifted = given["input_ids"].device, "shift_labels" in given
        support, scored = self._per_sequence("support_ids"), self._per_sequence("score_ids")
        parts = self.batch.tokens, self.batch.targets, self.batch.media, support, scored
        self.requests = [self._request(*own) for own in zip(*parts, strict=True)]

    @contextmanager
    def precision(self) -> Iterator[None]:
        """The requests run inside this. Afterwards the head is TRL's again, for generation."""
        if self._float32_head is None:
            yield
            return
        with patched([shadow(self._float32_head, "forward", None)]):
            project_in_float32(self._float32_head)
            yield

    def blank(self) -> Fields:
        count, scored = sum(self.lengths), self._given.get("score_ids")
        zeros = partial(torch.zeros, dtype=torch.float32, device=self.device)
        fields = {name: zeros(count) for name in self._extras}
        if "is_top1" in fields:
            fields["is_top1"] = zeros(count, dtype=torch.bool)
        if self.has_router_loss:  # whose sums take logits of any shape
            fields["router_logits"] = zeros(1, 1, self._config.num_experts_per_tok)
        shape = (count,) if scored is None else (count, 1 + scored.shape[-1])
        return {"target_logprobs": zeros(shape), **fields}

    def answer(self, outputs: Sequence[ForwardOutput]) -> Any:
        """Equals what TRL's own head returns."""
        from transformers.utils import ModelOutput
        from trl.trainer import utils

        fields = self._per_token(outputs)
        count = self._given.get("num_items_in_batch", max(1, self.batch.target_count))
        loss = -fields["log_probs"].sum() / count
        if self.has_router_loss:
            coefficient = getattr(self._config, "router_aux_loss_coef", 0.0)
            coefficient = self._given.get("router_aux_loss_coef", coefficient)
            router = RouterLoss(self._config.num_experts_per_tok, coefficient)
            sums = map(router.sums, _field_of(outputs, "router_logits"))
            fields["aux_loss"] = router.unweighted(sums)
            loss = loss + coefficient * fields["aux_loss"]
        elif self._wants_router_loss:  # some dense models have the config of one with experts
            fields["aux_loss"] = loss.new_zeros(())
        return getattr(utils, "FusedCausalLMOutput", ModelOutput)(loss=loss, **fields)

    def _request(
        self,
        tokens: Ints,
        targets: Ints,
        media: Mapping[str, Any] | None,
        support: Ints | None,
        scored: Ints | None,
    ) -> DetailedInput:
        if scored is not None:  # they become further targets, after the label
            ignored = (scored < 0) | (targets == IGNORE)[:, None]
            targets = np.column_stack([targets, np.where(ignored, IGNORE, scored)])
        return DetailedInput(
            input_tokens=tokens,
            target_tokens=targets,
            temperature=self._temperature,
            entropy="entropy" in self._extras,
            statistics=tuple(name for name in STATISTICS if name in self._extras),
            support_tokens=support,
            router_logits=self.has_router_loss,
            media=media,
        )

    def _per_sequence(self, key: str) -> Sequence[Ints | None]:
        """Cuts `[B, T, K]` ids that line up with the labels, so that they line up with targets."""
        if key not in self._given:
            return [None] * len(self.batch.tokens)
        given = self._given[key]
        if given.ndim != 3 or given.shape[:2] != (self.height, self.width):
            raise ValueError(
                f"{key} must have shape [{self.height}, {self.width}, K], as input_ids has; found "
                f"{list(given.shape)}"
            )
        ids = reading.padded_ids(key, given.flatten(0, 1))
        if not self._is_shifted:  # a row's last position has no target, so any ids will do there
            ids = np.roll(ids, -1, axis=0)
        return [ids[span] for span in self._spans()]

    def _spans(self) -> list[slice]:
        """Where each sequence lies in the flattened batch."""
        pairs = zip(self.batch.starts, self.batch.tokens, strict=True)
        return [slice(start, start + len(tokens)) for start, tokens in pairs]

    def _per_token(self, outputs: Sequence[ForwardOutput]) -> dict[str, torch.Tensor]:
        """The answer's `[B, T - 1, ...]` fields. They have T columns if the labels were shifted."""
        logprobs = concatenate(_field_of(outputs, "target_logprobs"))
        device = logprobs.device
        flat = {name: concatenate(_field_of(outputs, name)) for name in self._extras}
        flat["label_mask"] = upload(np.concatenate(self.batch.targets) != IGNORE, device)
        if "score_ids" in self._given:
            flat["log_probs"], flat["score_log_probs"] = logprobs[:, 0], logprobs[:, 1:]
        else:
            flat["log_probs"] = logprobs

        indices = [np.arange(span.start, span.stop) for span in self._spans()]
        places = upload(np.concatenate(indices), device)
        columns = self.width if self._is_shifted else self.width - 1

        def padded(values: torch.Tensor) -> torch.Tensor:
            zeros = values.new_zeros(self.height * self.width, *values.shape[1:])
            filled = torch.unflatten(zeros.index_put_((places,), values), 0, (self.height, -1))
            return filled[:, :columns].contiguous()

        return {name: padded(values) for name, values in flat.items()}


class ClassifierCall:
    """A call `model(input_ids=..., attention_mask=...)`, whose `logits` are `[B, labels]`.

    transformers scores a row at its last token that is not `pad_token_id`, whatever the mask says.
    So if padding and EOS are one token, that is the token before a final EOS.
    """

    has_router_loss = False

    def __init__(self, model: Any, given: Mapping[str, Any]) -> None:
        check_keywords(given, _CLASSIFIER_KEYS)
        ids, real = read_padded(given["input_ids"], given.get("attention_mask"))
        self.height, self.width = ids.shape
        self.rows, self.lengths = np.arange(self.height), [1] * self.height
        self._returns_float32 = accelerates_autocast(model) is not None
        self.device, self._labels = given["input_ids"].device, model.config.num_labels

        columns = np.arange(self.width)
        pad_id = model.config.get_text_config().pad_token_id
        scored = np.where(ids != pad_id, columns, 0).max(axis=1)
        self.requests = []
        for row, last in enumerate(scored):
            if not real[row, : last + 1].all():
                raise TrainerRankRuntimeSupportError(
                    f"input_ids[{row}] has padding at or before the token that is scored. Pad on "
                    "the right, with the model's pad_token_id, as TRL's own collator does."
                )
            tokens = ids[row, real[row]]
            is_scored = columns[: len(tokens)] == last
            self.requests.append(
                ForwardInput(input_tokens=tokens, scores=True, output_mask=is_scored)
            )

    def blank(self) -> Fields:
        return {"scores": torch.zeros(self.height, self._labels, device=self.device)}

    def answer(self, outputs: Sequence[ForwardOutput]) -> Any:
        from transformers.modeling_outputs import SequenceClassifierOutputWithPast

        logits = concatenate(_field_of(outputs, "scores"))
        return SequenceClassifierOutputWithPast(
            logits=logits.float() if self._returns_float32 else logits
        )


def _field_of(outputs: Sequence[ForwardOutput], name: str) -> list[torch.Tensor]:
    """Each output's value of a field that all the requests asked for."""
    return [getattr(output, name) for output in outputs]


def active_adapter(model: torch.nn.Module) -> str:
    """Names the adapter that a call of the model would run with, or the absence of one."""
    return Adapters(list(model.modules())).label(Unset)


def check_keywords(given: Iterable[str], known: Set[str]) -> None:
    """Refuses a call that has a keyword whose effect would be lost."""
    unknown = sorted(set(given) - known)
    if unknown:
        raise TrainerRankRuntimeSupportError(
            f"The trainer passes {', '.join(unknown)} to the model, which trainer_rank does not "
            "know for it and will not ignore. If the model does not need it, leave it out of the "
            "collator's batch. Otherwise use the stock trainer."
        )


class _FusedHead(NamedTuple):
    """What a trainer passed to `add_fused_lm_head`, under the same names.

    The trainer's attributes would not do: TRL's head keeps its temperature when they change.
    """

    temperature: float
    cast_lm_head_to_fp32: bool
    outputs: tuple[str, ...]


def _fused_head_of(model: Any) -> _FusedHead:
    """Reads the head's settings, and raises if it has one whose effect would be lost."""
    from trl.trainer import utils

    cells = _closure(model)
    missing = [name for name in _FusedHead._fields if name not in cells]
    if missing:
        raise TrainerRankRuntimeSupportError(
            f"{type(without_peft(model)).__name__} was called with fused_lm_head=True, but its "
            f"forward does not have the {', '.join(missing)} of TRL's add_fused_lm_head(). Do "
            "not replace it after the trainer is built. If you have not, this release of TRL "
            "needs a newer trainer_rank."
        )
    # The arguments that a later release has gained must be at their defaults.
    add_head = getattr(utils, "add_fused_lm_head", lambda model: None)
    _model, *arguments = inspect.signature(add_head).parameters.items()
    for name, argument in arguments:
        is_new = name not in _FusedHead._fields
        if is_new and name in cells and cells[name].cell_contents != argument.default:
            raise TrainerRankRuntimeSupportError(
                f"TRL's fused head has {name}={cells[name].cell_contents!r}, which "
                "trainer_rank does not know and will not ignore. Use the stock trainer."
            )
    head = _FusedHead(*(cells[name].cell_contents for name in _FusedHead._fields))
    unknown = sorted(set(head.outputs) - {"log_probs", "entropy", *STATISTICS})
    if unknown:
        raise TrainerRankRuntimeSupportError(
            f"TRL's fused head is set to return {', '.join(unknown)}, which trainer_rank does "
            "not compute. Use the stock trainer."
        )
    return head


@contextmanager
def running_own_forward(model: Any) -> Iterator[None]:
    """Inside the block, TRL's `forward` passes plain calls on to that of the model's class.

    The fused call goes straight to the backbone, and we answer it with plain calls. Those would
    run whatever was the model's `forward` before: in a deep copy that is the original model, and
    after an earlier trainer it may have that one's autocast.
    """
    cell = _closure(model).get("original_forward", CellType(None))
    base, earlier = without_peft(model), cell.cell_contents
    with Undo(lambda: setattr(cell, "cell_contents", earlier)):
        cell.cell_contents = MethodType(type(base).forward, base)
        yield


def _closure(model: Any) -> dict[str, CellType]:
    """The variables of the latest `forward` that TRL gave the model, if it gave it one."""
    function = vars(without_peft(model)).get("forward")
    while function is not None:  # accelerate may have wrapped it
        plain = getattr(function, "__func__", function)
        if inspect.isfunction(plain):
            cells = dict(zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True))
            if not cells.keys().isdisjoint(_FusedHead._fields):
                return cells
        function = getattr(function, "__wrapped__", None)
    return {}
