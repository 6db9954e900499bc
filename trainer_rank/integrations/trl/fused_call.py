"""TRL's fused call, `model(input_ids=..., labels=..., fused_lm_head=True)`, as requests.

SFT, DPO, KTO, GRPO and RLOO get all their log-probs from that call, for the policy and the
reference alike. It takes padded or packed `[B, T]` tensors, and returns a value for each label.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers.utils import ModelOutput
from trl.trainer import utils

from trainer_rank import reading
from trainer_rank.detailed import DetailedInput
from trainer_rank.head.module import project_in_float32
from trainer_rank.integrations.hf_trainer.batch import KEYS, CollatedBatch
from trainer_rank.integrations.hf_trainer.router_loss import RouterLoss
from trainer_rank.integrations.trl.fused_head import HeadSettings
from trainer_rank.integrations.trl.keywords import check_keywords
from trainer_rank.integrations.trl.passes import field_of
from trainer_rank.model.routers import has_routers
from trainer_rank.outputs import ForwardOutput
from trainer_rank.requests import IGNORE, STATISTICS, Ints
from trainer_rank.utils.device import upload
from trainer_rank.utils.patching import patched, shadow
from trainer_rank.utils.precision import concatenate

_OTHER_KEYS = {
    "fused_lm_head",
    "num_items_in_batch",
    "output_router_logits",
    "router_aux_loss_coef",
    "score_ids",
    "support_ids",
    "use_cache",  # which TRL turns off, whatever is passed
}


class FusedCall:
    """One call: its `requests`, and the `answer` that their outputs make.

    With `only_log_probs`, the caller is known to read nothing else, so nothing else is computed.
    """

    def __init__(self, model: Any, given: Mapping[str, Any], only_log_probs: bool) -> None:
        self._given = given
        check_keywords(given, KEYS | _OTHER_KEYS)
        head, self._config = HeadSettings.of(model), model.config.get_text_config()
        self._float32_head = model.get_output_embeddings() if head.cast_lm_head_to_fp32 else None
        self._head = replace(head, outputs=()) if only_log_probs else head
        by_config = getattr(self._config, "output_router_logits", False) and not only_log_probs
        self._wants_router_loss = bool(given.get("output_router_logits", by_config))
        self.has_router_loss = self._wants_router_loss and has_routers(model)

        tensors = {key: given[key] for key in given.keys() & KEYS}
        if "shift_labels" in tensors:
            tensors.setdefault("labels", tensors["shift_labels"])
        self.batch = CollatedBatch.read(tensors, keep_unscored=self.has_router_loss)
        self._rows, self.width = given["input_ids"].shape
        self._is_shifted = "shift_labels" in given
        support, scored = self._per_sequence("support_ids"), self._per_sequence("score_ids")
        self.requests = [
            self._request(*parts)
            for parts in zip(self.batch.tokens, self.batch.targets, support, scored, strict=True)
        ]

    @contextmanager
    def precision(self) -> Iterator[None]:
        """The requests run inside this. Afterwards the head is TRL's again, for generation."""
        if self._float32_head is None:
            yield
            return
        with patched([shadow(self._float32_head, "forward", None)]):
            project_in_float32(self._float32_head)
            yield

    def answer(self, outputs: Sequence[ForwardOutput]) -> Any:
        """Equals what TRL's own head returns, given the outputs of `requests` in their order."""
        fields = self._per_token(outputs)
        count = self._given.get("num_items_in_batch", max(1, self.batch.target_count))
        loss = -fields["log_probs"].sum() / count
        if self.has_router_loss:
            coefficient = getattr(self._config, "router_aux_loss_coef", 0.0)
            coefficient = self._given.get("router_aux_loss_coef", coefficient)
            router = RouterLoss(self._config.num_experts_per_tok, coefficient)
            sums = map(router.sums, field_of(outputs, "router_logits"))
            fields["aux_loss"] = router.unweighted(sums)
            loss = loss + coefficient * fields["aux_loss"]
        elif self._wants_router_loss:  # some dense models have the config of one with experts
            fields["aux_loss"] = loss.new_zeros(())
        return getattr(utils, "FusedCausalLMOutput", ModelOutput)(loss=loss, **fields)

    def _request(
        self, tokens: Ints, targets: Ints, support: Ints | None, scored: Ints | None
    ) -> DetailedInput:
        if scored is not None:  # they become further targets, after the label
            ignored = (scored < 0) | (targets == IGNORE)[:, None]
            targets = np.column_stack([targets, np.where(ignored, IGNORE, scored)])
        return DetailedInput(
            input_tokens=tokens,
            target_tokens=targets,
            temperature=self._head.temperature,
            entropy="entropy" in self._head.outputs,
            statistics=tuple(name for name in STATISTICS if name in self._head.outputs),
            support_tokens=support,
            router_logits=self.has_router_loss,
        )

    def _per_sequence(self, key: str) -> Sequence[Ints | None]:
        """Cuts `[B, T, K]` ids that line up with the labels, so that they line up with targets."""
        if key not in self._given:
            return [None] * len(self.batch.tokens)
        given = self._given[key]
        if given.ndim != 3 or given.shape[:2] != (self._rows, self.width):
            raise ValueError(
                f"{key} must have shape [{self._rows}, {self.width}, K], as input_ids has; found "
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
        logprobs = concatenate(field_of(outputs, "target_logprobs"))
        device = logprobs.device
        flat = {name: concatenate(field_of(outputs, name)) for name in self._extra_outputs()}
        flat["label_mask"] = upload(np.concatenate(self.batch.targets) != IGNORE, device)
        if "score_ids" in self._given:
            flat["log_probs"], flat["score_log_probs"] = logprobs[:, 0], logprobs[:, 1:]
        else:
            flat["log_probs"] = logprobs

        spans = self._spans()
        places = upload(np.concatenate([np.arange(one.start, one.stop) for one in spans]), device)
        columns = self.width if self._is_shifted else self.width - 1

        def padded(values: torch.Tensor) -> torch.Tensor:
            zeros = values.new_zeros(self._rows * self.width, *values.shape[1:])
            filled = torch.unflatten(zeros.index_put_((places,), values), 0, (self._rows, -1))
            return filled[:, :columns].contiguous()

        return {name: padded(values) for name, values in flat.items()}

    def _extra_outputs(self) -> list[str]:
        return [name for name in self._head.outputs if name != "log_probs"]
