"""Measures, on a few tokens, whether a sequence's stock result depends on where in its batch it is.

We compute each sequence as if it were alone. The model's own forward may not: learned positions
count left padding, a recurrent layer leaks between packed sequences, and some kinds of RoPE follow
the batch's width. The mixin refuses such a batch, and TRL's trainers warn of it.
"""

import inspect
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.integrations.batch import BOUNDARY_KEYS, KEYS, TOKEN_TYPE_KEYS, CollatedBatch
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.packing import DEPENDS_ON_ROW
from trainer_rank.model.checks.self_check import self_check
from trainer_rank.model.checks.traits import ModelTraits
from trainer_rank.model.checks.trials import sample_tokens, without_saving
from trainer_rank.model.discovery import without_peft
from trainer_rank.model.draws import without_randomness
from trainer_rank.model.media.front_end import placeholder_ids
from trainer_rank.model.neftune import no_noise
from trainer_rank.model.no_trace import restoring_state
from trainer_rank.profiling.self_checks import SelfChecks, can_run_in_advance
from trainer_rank.utils.checking import Tolerances, attempt, holds
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.patching import patched
from trainer_rank.utils.precision import gradient_mode, matmul_dtype

LENGTH = 6  # tokens in the sample sequence
OFFSET = 9  # tokens of padding, or of another sequence, that are put before it
_COLUMNS = 1024  # of the logits are compared. Each depends on the whole of the hidden state.
_WINDOW_SIZE = 4  # replaces the model's attention window, which is longer than the sample


@dataclass(frozen=True)
class StockLogits:
    """What a batch's predictions have to know of the model's own forward."""

    dtype: torch.dtype
    vocabulary: int
    treats_one_row_otherwise: bool  # as models do that mask padding only in batches of several
    rope_length_limit: int | None  # past this, RoPE's frequencies follow the longest row


class _Sample(NamedTuple):
    logits: torch.Tensor  # some columns of the sample sequence's
    vocabulary: int


class StockLayout:
    """What the model's own forward does with the rows of batches that have a given set of keys.

    Each answer is measured when a batch first needs it, so ask in the context in which the model
    runs. FSDP2's ranks have to measure together, so they do all of it in the constructor.

    `checks` are those of the model's `TrainerRank`, and `keywords` go to every forward.
    """

    def __init__(
        self, model: CausalLM, checks: SelfChecks, keys: Set[str], **keywords: Any
    ) -> None:
        self._module, self._name, self._checks, self._keys = model.module, model.name, checks, keys
        self._uses_cache = keywords.get("use_cache", getattr(model.config, "use_cache", False))
        self._rope_length_limit = model.rope_length_limit
        self._dynamic_rope = bool(model.dynamic_ropes)  # it changes with every further position
        self._keywords = keywords
        if "logits_to_keep" in inspect.signature(without_peft(model.module).forward).parameters:
            keywords["logits_to_keep"] = LENGTH
        self._depends_on_offset: bool | None = None
        self._logits: StockLogits | None = None
        for key in keys & set(TOKEN_TYPE_KEYS):
            self._check_token_types(model, key)
        if model.under_fsdp2:
            self._offsets_matter()
            self.logits()

    def difference(self, batch: CollatedBatch) -> str | None:
        """Why a sequence of `batch` gets other logits in it than it gets alone, if one does."""
        if batch.has_offsets and self._offsets_matter():
            layout = "left padding" if "attention_mask" in batch.keys else "a flattened batch"
            return (
                f"In the stock Trainer, {layout} changes what {self._name} computes for a sequence."
            )
        limit = self._rope_length_limit
        if limit is not None and batch.position_count > limit:
            same_rope_from = batch.position_count if self._dynamic_rope else limit + 1
            if any(len(tokens) < same_rope_from for tokens in batch.tokens):
                return (
                    f"Past {limit} positions, the RoPE of {self._name} follows the batch's width "
                    f"({batch.position_count})."
                )
        return None

    def check(self, batch: CollatedBatch) -> None:
        """Raises if there is a `difference`, with advice on how to avoid it."""
        difference = self.difference(batch)
        if difference is None:
            return
        if batch.has_offsets and self._offsets_matter():
            cure = "Use a collator that gives each sequence a row and pads on the right."
            if self._uses_cache and "attention_mask" not in batch.keys:
                cure += (
                    " Or set use_cache=False: with a cache, transformers lets the sequences mix."
                )
        else:
            cure = (
                "Use batches of one sequence, neither padded nor packed, with gradient "
                "accumulation. Each sequence then gets the RoPE of its own length."
            )
        raise TrainerRankRuntimeSupportError(
            f"{difference} trainer_rank runs each sequence as if alone. {cure}"
        )

    @interruptible
    def logits(self) -> StockLogits:
        if self._logits is None:
            model = CausalLM(self._module)
            one = self._at_offset(model, 1) if self._keys.isdisjoint(BOUNDARY_KEYS) else None
            two = one and self._at_offset(model, 2)
            differs = one is not None and two is not None and _differ(model, two, one)
            logits, vocabulary = one or self._alone(model)
            self._logits = StockLogits(logits.dtype, vocabulary, differs, self._rope_length_limit)
        return self._logits

    @interruptible
    def _offsets_matter(self) -> bool:
        """Whether what comes before a sequence in its row changes its logits."""
        if self._depends_on_offset is None:
            model = CausalLM(self._module)
            alone, found = self._alone(model), self._at_offset(model, 1)
            self._depends_on_offset = found is not None and (
                _differ(model, found, alone) or _counts_columns(model, self._checks)
            )
        return self._depends_on_offset

    @interruptible
    def _check_token_types(self, model: CausalLM, key: str) -> None:
        sequence, alone = sample_row(model)[:, OFFSET:], self._alone(model)
        found = self._run(model, {"input_ids": sequence, key: torch.zeros_like(sequence)})
        if _differ(model, found, alone):
            raise TrainerRankRuntimeSupportError(
                f"{model.name} computes with the batch's {key}, which trainer_rank cannot pass "
                "on, so training would lose their effect. If the model will be used without them, "
                "tokenize with return_token_type_ids=False. Otherwise use the stock Trainer."
            )

    def _alone(self, model: CausalLM) -> _Sample:
        return self._run(model, {"input_ids": sample_row(model)[:, OFFSET:]})

    def _at_offset(self, model: CausalLM, rows: int) -> _Sample | None:
        """The sample after padding or another sequence, in a batch of `rows` such rows. If the
        model cannot run that, there is no stock result that ours could differ from."""
        batch = _offset_batch(sample_row(model), self._keys)
        if batch is None:
            return None
        if rows > 1:
            batch = {key: value.repeat(rows, 1) for key, value in batch.items()}

        def trial() -> _Sample:
            with model.sharding.forward():  # which leaves FSDP2 in order if the forward raises
                return self._run(model, batch)

        found = attempt(trial)
        if isinstance(found, Exception):
            return None
        # No other rank took part in that trial, so under FSDP2 it was not on the real weights.
        return self._run(model, batch) if model.under_fsdp2 else found

    @torch.no_grad()
    def _run(self, model: CausalLM, batch: dict[str, Any]) -> _Sample:
        with model.precision():
            logits = run_sample(model, **batch, **self._keywords).logits
        vocabulary = logits.shape[-1]
        return _Sample(logits[0, -LENGTH:, :: max(1, vocabulary // _COLUMNS)].clone(), vocabulary)


def _differ(model: CausalLM, sample: _Sample, reference: _Sample) -> bool:
    dtypes = {p.dtype for p in model.parameters.values()} | {reference.logits.dtype}
    with model.precision():
        dtypes.add(matmul_dtype(reference.logits))
    tolerance = Tolerances.LAYOUT.of(*dtypes, tf32=model.device.type == "cuda")
    found, expected = (logits.float().log_softmax(-1) for logits, _ in (sample, reference))
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    return not holds(bool((found - expected).norm() <= tolerance * spread), model.device)


def kind_of_batch(keys: Set[str], model: Any) -> frozenset[str]:
    """The keys for which an unwrapped model is measured. Samples are text, so these leave out the
    media and the types of their tokens, which only some ranks' batches may have."""
    marks_media = TOKEN_TYPE_KEYS if placeholder_ids(model.config) else ()
    return KEYS.intersection(keys).difference(marks_media)


def sample_row(model: CausalLM) -> torch.Tensor:
    """Returns `[1, OFFSET + LENGTH]` made-up token ids."""
    return torch.from_numpy(sample_tokens(model, OFFSET + LENGTH)).to(model.device)[None]


def run_sample(model: CausalLM, **batch: Any) -> Any:
    """Runs the model's own forward in its present mode, with no dropout, noise or trace left."""
    patches = model.without_checkpointing() + no_noise(model.embeddings)
    outputs: list[Any] = []
    with (
        restoring_state(model),
        patched([*patches, *model.compiled.uncompiled, *model.narrowed_window(_WINDOW_SIZE)]),
        without_randomness(model.modules),
        gradient_mode(_has_gradients(model)),
        without_saving(),
        # The output is taken before FSDP2's hook, which may round the loss to 16 bits.
        model.module.register_forward_hook(lambda *a: outputs.append(a[2]), prepend=True),
    ):
        model.module(**batch, return_dict=True)
    return outputs[0]


def _has_gradients(model: CausalLM) -> bool:
    """Whether a sample runs with gradients. A layer that sees none may set itself up for inference.

    FSDP2 would wait for the backward of such a forward.
    """
    return model.module.training and not model.under_fsdp2


def _offset_batch(tokens: torch.Tensor, keys: Set[str]) -> dict[str, Any] | None:
    """A batch with `keys` in which the sample follows left padding or another sequence.

    Returns `None` if these keys can express neither.
    """
    columns = torch.arange(tokens.shape[1], device=tokens.device)[None]
    in_sample = columns >= OFFSET
    positions = torch.where(in_sample, columns - OFFSET, columns)
    offered: dict[str, Any]
    if "attention_mask" in keys:
        offered = {
            "attention_mask": in_sample.long(),
            "position_ids": positions.where(in_sample, 0),
        }
    elif "position_ids" in keys:
        ends = tokens.new_tensor([0, OFFSET, OFFSET + LENGTH], dtype=torch.int32)
        marks = (ends, ends, OFFSET, OFFSET, in_sample.int())
        offered = {"position_ids": positions, **dict(zip(BOUNDARY_KEYS, marks, strict=True))}
    else:
        return None
    return {"input_ids": tokens} | {key: value for key, value in offered.items() if key in keys}


def _counts_columns(model: CausalLM, checks: SelfChecks) -> bool:
    """Whether the model computes with a token's column, and not only with its position.

    Llama 4 scales attention every 8,192 columns, which no short sample shows. The self-check does.
    """
    traits: ModelTraits | None
    with model.precision():
        if can_run_in_advance(model):
            grad = torch.is_grad_enabled() and model.module.training
            traits = checks.in_advance(model, grad=grad)
        else:
            with torch.no_grad(), restoring_state(model), patched(no_noise(model.embeddings)):
                traits = self_check(model, _has_gradients(model), chunks=False)
    return traits is not None and traits.why_not_packed == DEPENDS_ON_ROW
