"""TRL's `RewardTrainer`, which calls a sequence classifier for one score of each row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import trl
from transformers.modeling_outputs import SequenceClassifierOutputWithPast

from trainer_rank import reading
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.trl.base import BudgetedTrainer
from trainer_rank.integrations.trl.keywords import check_keywords
from trainer_rank.integrations.trl.passes import Call, field_of
from trainer_rank.integrations.trl.seam import Diverted
from trainer_rank.outputs import ForwardOutput
from trainer_rank.sharding.protocol import accelerates_autocast
from trainer_rank.utils.precision import concatenate

# TRL passes the whole batch to the model, and reads `margin` itself.
_KEYS = {"input_ids", "attention_mask", "margin", "use_cache"}


class RewardTrainer(BudgetedTrainer, trl.RewardTrainer):  # type: ignore[misc]
    """TRL's `RewardTrainer`, which also takes `memory_budget` and `rank_options`."""

    def _is_for_requests(self, diverted: Diverted) -> bool:
        return True

    def _read(self, model: Any, keywords: Mapping[str, Any], only_log_probs: bool) -> Call:
        return _ClassifierCall(model, keywords)


class _ClassifierCall:
    """`model(input_ids=..., attention_mask=...)`, whose `logits` are `[B, labels]`.

    transformers scores a row at its last token that is not `pad_token_id`, whatever the mask says.
    So if padding and EOS are one token, that is the token before a final EOS.
    """

    def __init__(self, model: Any, given: Mapping[str, Any]) -> None:
        check_keywords(given, _KEYS)
        ids = reading.padded_ids("input_ids", given["input_ids"])
        real = np.ones(ids.shape, np.bool_)
        if "attention_mask" in given:
            real = reading.padded_mask("attention_mask", given["attention_mask"], ids.shape)
        self.width = ids.shape[1]
        self._returns_float32 = accelerates_autocast(model) is not None

        columns = np.arange(self.width)
        scored = np.where(ids != model.config.get_text_config().pad_token_id, columns, 0).max(
            axis=1
        )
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

    def answer(self, outputs: Sequence[ForwardOutput]) -> SequenceClassifierOutputWithPast:
        logits = concatenate(field_of(outputs, "scores"))
        return SequenceClassifierOutputWithPast(
            logits=logits.float() if self._returns_float32 else logits
        )
