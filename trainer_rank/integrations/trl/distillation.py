"""TRL's `DistillationTrainer`, whose student learns a teacher's distribution over its own samples.

Importing this needs TRL, and imports vLLM if that is installed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainer_rank.attention.layout import pad
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head.protocol import Transform
from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.batch import (
    TOKEN_TYPE_KEYS,
    CollatedBatch,
    raising_on_every_rank,
    with_media_divided,
)
from trainer_rank.integrations.core import Role, explaining_memory_errors
from trainer_rank.integrations.settings import check_model
from trainer_rank.integrations.trl.base import stock_trainer
from trainer_rank.integrations.trl.calls import check_keywords
from trainer_rank.integrations.trl.divergence import (
    Divergence,
    answering_divergences,
    check_divergence,
)
from trainer_rank.integrations.trl.sampling import SamplingTrainer
from trainer_rank.loop.budget import Budget, sharing
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.trials import Trials, sample_tokens
from trainer_rank.model.logit_transform import RecordedTransform
from trainer_rank.model.media.batches import ByRow, media_names
from trainer_rank.model.neftune import noise_at_width
from trainer_rank.model.no_trace import restoring_state
from trainer_rank.outputs import ForwardOutput, MicroBatch
from trainer_rank.requests import IGNORE
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils.checking import Tolerances
from trainer_rank.utils.cleanup import Undo
from trainer_rank.utils.diverting import Diverted, diverting_calls
from trainer_rank.utils.patching import patched
from trainer_rank.utils.precision import concatenate

_SAMPLE_TOKENS = 2


class _Call(NamedTuple):
    """One of TRL's calls for a model's hidden states."""

    model: nn.Module
    tensors: dict[str, Any]

    def read(self, rows: Tensor, is_scored: Tensor) -> CollatedBatch:
        """Reads some of its rows. `is_scored` covers their last columns."""
        tensors: dict[str, Any] = {
            key: value.of_rows(rows.tolist()) if isinstance(value, ByRow) else value[rows]
            for key, value in with_media_divided(self.tensors, self.model).items()
        }
        ids = tensors["input_ids"]
        is_scored = nn.functional.pad(is_scored, (ids.shape[1] - is_scored.shape[1], 0))
        labels = ids.masked_fill(is_scored == 0, IGNORE)
        return CollatedBatch.read({**tensors, "labels": labels}, self.model)


@dataclass(eq=False)
class _Lesson:
    """One teacher's part of a batch, and the sums over those of its rows that have been run."""

    teacher: nn.Module
    teachers_batch: CollatedBatch
    students_batch: CollatedBatch
    divergence: Divergence
    token_count: Tensor
    denominator: Tensor | float
    states: dict[int, Tensor] = field(default_factory=dict)  # the teacher's, in host memory
    loss: Any = 0
    entropy: Any = 0

    def add(self, states: Mapping[int, Tensor], budget: Budget) -> Tensor:
        """Returns the loss of these rows, from the student's hidden states for each."""
        student = concatenate(list(states.values()))
        teacher = concatenate(
            [self.states.pop(row).to(student.device, non_blocking=True) for row in states]
        )
        divergence, entropy = self.divergence.sums(student, teacher, budget)
        loss = divergence / self.denominator
        self.loss, self.entropy = self.loss + loss.detach(), self.entropy + entropy
        return loss


class DistillationTrainer(SamplingTrainer, stock_trainer("DistillationTrainer")):  # type: ignore[misc]
    """TRL's `DistillationTrainer`, which also takes `memory_budget` and `rank_options`.

    TRL's loss asks each model for a whole batch's hidden states, and gives them to its divergence,
    once for each teacher. Here it runs twice, and computes neither time:

    1. In the first run, its calls get placeholders, and are noted. That shows each teacher's rows,
       the tokens that count and the settings of the divergence.
    2. The teachers run. Their hidden states wait in host memory.
    3. The student runs in micro-batches. The loss is a sum over tokens, so each of those gets its
       divergence and its backward at once. A subclass's loss may be any function of that sum, so
       its batch runs as one item, and waits for TRL's backward.
    4. In the second run, the divergence answers with the sums, and TRL makes its metrics from them.
    """

    _LOSS_IS_LIGHT = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_divergence()
        if self._is_overridden("_get_last_hidden_state"):
            raise _outside_trls_loss("overrides _get_last_hidden_state")
        self.__calls: list[_Call] | None = None  # while TRL's loss runs
        self.__differentiated: Tensor | None = None  # the loss of the micro-batches' backwards
        super().__init__(*args, **kwargs)
        self._forward_redirection = self.__without_wrapper
        if not self._other_models() and not self._is_overridden("compute_loss"):
            raise ValueError("DistillationTrainer needs a teacher_model; found None")
        for teacher in self._other_models().values():
            assert teacher is not None
            check_model(teacher, is_placed=not self.is_fsdp_enabled)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | int | None = None
    ) -> Tensor:
        """Runs TRL's step, and checks its loss against the one that was differentiated."""
        loss = super().training_step(model, inputs, num_items_in_batch)
        summed, self.__differentiated = self.__differentiated, None
        if summed is not None and not torch.allclose(
            loss, summed, rtol=Tolerances.SUMMED_LOSS, atol=0, equal_nan=True
        ):
            raise TrainerRankRuntimeSupportError(
                f"TRL's loss is {loss.item()}, but the gradient is that of its divergence alone, "
                f"{summed.item()}. Override compute_loss in a subclass, and whatever it returns is "
                "differentiated."
            )
        return loss

    def _check_arguments(self, given: Mapping[str, Any]) -> None:
        super()._check_arguments(given)
        teachers = given.get("teacher_model")
        for teacher in teachers.values() if isinstance(teachers, Mapping) else [teachers]:
            if isinstance(teacher, nn.Module):
                check_model(teacher)

    def _prepared_batches(self, batches: Sequence[Any]) -> Sequence[Mapping[str, Any]]:
        return []  # its loss makes no call that a rehearsal could answer

    def _other_models(self) -> dict[str, nn.Module | None]:
        teachers = getattr(self, "teacher_models", None)
        if teachers is None:  # TRL 1.15 has only one
            teachers = {None: self.teacher_model}
        return {
            "teacher" if key is None else f"teacher {key}": teacher
            for key, teacher in teachers.items()
            if teacher is not None
        }

    def _get_last_hidden_state(
        self,
        unwrapped_model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        image_inputs: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> Tensor:
        """Notes the call. A placeholder has the numbers of its call and its row, as integers."""
        if self.__calls is None:
            raise _outside_trls_loss("calls _get_last_hidden_state")
        given = {key: v for key, v in {**(image_inputs or {}), **more}.items() if v is not None}
        check_keywords(given, {*TOKEN_TYPE_KEYS, *media_names(unwrapped_model, given)})
        rows = torch.arange(len(input_ids), device=input_ids.device)
        numbers = torch.stack([torch.full_like(rows, len(self.__calls)), rows], dim=1)
        given |= {"input_ids": input_ids, "attention_mask": attention_mask}
        self.__calls.append(_Call(unwrapped_model, given))
        return numbers[:, None].expand(-1, logits_to_keep, -1)

    def _compute_loss(self, unwrapped_student: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Returns what TRL's method does."""
        stock_loss, student = super()._compute_loss, unwrapped_student
        role, lessons = self._role_of(student), list[_Lesson]()

        def run(answer: Callable[[dict[str, Any]], Any]) -> Any:
            with Undo(self.__forget_calls), answering_divergences(answer), self._sharing_images():
                self.__calls = []
                return stock_loss(student, *args, **kwargs)

        def note(arguments: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
            lessons.append(self.__read_lesson(arguments))
            zero = torch.zeros((), device=self.args.device)
            return zero, zero, lessons[-1].token_count

        def answer(_: object) -> tuple[Tensor, Tensor, Tensor]:
            lesson = lessons.pop(0)
            return lesson.loss, lesson.entropy, lesson.token_count

        models = [student, *(model for model in self._other_models().values() if model is not None)]
        units: list[Any] = [part for model in models for part in model.modules() if is_unit(part)]
        for unit in units:
            unit.reshard()  # a head that is left gathered would lose its memory in the next pass
        with raising_on_every_rank(role.rank):
            run(note)
        with (
            diverting_calls(models, Diverted.pass_on),  # these calls are our own
            closing(Budget(self.args.device, role.rank.memory_budget)) as budget,
            sharing(budget) if self._training_loop is None else nullcontext(),  # as a step does
            explaining_memory_errors(),
        ):
            for lesson in lessons:
                self.__teach(lesson)
            self.__learn(role, lessons, budget)
        return run(answer)

    def __forget_calls(self) -> None:
        self.__calls = None

    def __without_wrapper(
        self, _wrapper: nn.Module, _model: nn.Module, method: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """TRL would run `method` as the model's forward, for DDP's and FSDP2's hooks.

        Our passes do that work themselves. Any other forward would be left without it.
        """
        result, loop = method(*args, **kwargs), self._training_loop
        if torch.is_grad_enabled() and loop is not None and not loop.has_begun:
            raise _outside_trls_loss(f"computes its loss in its own {method.__name__}")
        return result

    def __read_lesson(self, arguments: dict[str, Any]) -> _Lesson:
        is_scored, count = arguments.pop("completion_mask"), arguments.pop("num_items_in_batch")

        def read(side: str) -> tuple[nn.Module, CollatedBatch]:
            assert self.__calls is not None
            calls, rows = arguments.pop(f"{side}_hidden_states")[:, 0].T
            call = self.__calls[int(calls[0])]
            return call.model, call.read(rows, is_scored)

        (_, students_batch), (teacher, teachers_batch) = read("student"), read("teacher")
        token_count = is_scored.count_nonzero()
        denominator = token_count.clamp(min=1) if count is None else count
        divergence = Divergence(arguments)
        return _Lesson(
            teacher, teachers_batch, students_batch, divergence, token_count, denominator
        )

    def __teach(self, lesson: _Lesson) -> None:
        """Computes the teacher's hidden states."""
        teacher, batch = lesson.teacher, lesson.teachers_batch
        name = self._name_of_other(teacher)
        role = self._role(name, teacher)
        with torch.no_grad(), self.accelerator.autocast(), self._running(teacher):
            self._warn_of_layout(role, batch)
            lesson.divergence.use_transform("teacher", _transform_of(role))
            with self._step_log.naming(name):
                for part in role.rank.forward_micro_batches(_requests(batch)):
                    lesson.states |= {
                        row: _states_of(output).to("cpu", non_blocking=True)
                        for row, output in zip(part.indices, part.outputs, strict=True)
                    }
                    del part

    def __learn(self, role: Role, lessons: Sequence[_Lesson], budget: Budget) -> None:
        """Runs the student, and leaves each lesson with its sums."""
        student, loop = unwrap(role.model).module, self._training_loop
        requests = [request for lesson in lessons for request in _requests(lesson.students_batch)]
        places = [(lesson, row) for lesson in lessons for row in range(len(lesson.states))]

        def losses(indices: Sequence[int], states: Iterable[Tensor]) -> dict[_Lesson, Tensor]:
            parts: dict[_Lesson, dict[int, Tensor]] = {}
            for index, of_row in zip(indices, states, strict=True):
                lesson, row = places[index]
                parts.setdefault(lesson, {})[row] = of_row
            return {lesson: lesson.add(part, budget) for lesson, part in parts.items()}

        def take(batch: MicroBatch) -> None:
            """The divergence has a backward of its own, which ends before the model's begins.

            In a single one, a tied head's gradient would be held until the embeddings' came.
            """
            states = [_states_of(output) for output in batch.outputs]
            cut = [part.detach().requires_grad_(part.requires_grad) for part in states]
            loss = sum(losses(batch.indices, cut).values())
            if trains:
                # A head's weight may be computed, as by weight_norm, once for all micro-batches.
                self.accelerator.backward(loss, retain_graph=True)
                del loss
                if reached := [i for i, part in enumerate(cut) if part.grad is not None]:
                    gradients: list[Any] = [cut[i].grad for i in reached]
                    torch.autograd.backward([states[i] for i in reached], gradients)

        def add_up(batches: Iterator[MicroBatch]) -> None:
            for batch in batches:
                take(batch)
                del batch

        trains = torch.is_grad_enabled()
        if trains and (loop is None or role is not loop.role):
            raise TrainerRankRuntimeSupportError(
                "The loss may have gradients only for the trainer's own model, in trainer_rank's "
                "training_step. If you override that method, call it through super()."
            )
        is_sum = not any(map(self._is_overridden, ("compute_loss", "_compute_loss")))
        noise = noise_at_width(student.get_input_embeddings(), lessons[0].students_batch.width)
        with self._running(student), ExitStack() as stack:
            for lesson in lessons:
                self._warn_of_layout(role, lesson.students_batch)
                lesson.divergence.use_transform("student", _transform_of(role))
                lesson.divergence.gather_heads()
                if trains and is_sum:
                    stack.enter_context(lesson.divergence.summing_gradients())
            stack.enter_context(patched(noise))
            if loop is None:
                add_up(role.rank.forward_micro_batches(requests))
            elif trains and is_sum:
                add_up(loop.begin(requests))
                self.__differentiated = torch.stack([lesson.loss for lesson in lessons]).sum()
                lessons[0].loss.requires_grad_()  # TRL's own backward ends here
            else:
                if trains and not loop.has_begun:
                    outputs = next(loop.begin([requests])).outputs[0]
                else:
                    outputs = role.rank.forward(requests)
                for lesson, loss in losses(range(len(requests)), map(_states_of, outputs)).items():
                    lesson.loss = loss


def _requests(batch: CollatedBatch) -> list[ForwardInput]:
    return [
        ForwardInput(
            input_tokens=tokens, hidden_states=True, output_mask=targets != IGNORE, media=media
        )
        for tokens, targets, media in zip(batch.tokens, batch.targets, batch.media, strict=True)
    ]


def _states_of(output: ForwardOutput) -> Tensor:
    assert output.hidden_states is not None
    return output.hidden_states


def _transform_of(role: Role) -> Transform:
    """The scale and softcap that the model's own forward applies after its head."""
    if Transform not in role.measured:
        model = CausalLM(unwrap(role.model).module)
        trials, tokens = (
            Trials(model, torch.is_grad_enabled()),
            sample_tokens(model, _SAMPLE_TOKENS),
        )
        with restoring_state(model), model.precision():
            trials.run(pad([tokens]), np.arange(len(tokens)))
            found = model.logit_transforms().of(trials.response)
        if isinstance(found, RecordedTransform):
            raise TrainerRankRuntimeSupportError(
                f"{model.name} does more to its logits than a fixed scale and softcap, which is "
                "all that TRL's divergence applies. Write the loop yourself, with map_logits()."
            )
        role.measured[Transform] = found
    transform: Transform = role.measured[Transform]
    return transform


def _outside_trls_loss(found: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"This subclass of DistillationTrainer {found}, and trainer_rank runs the models only for "
        "TRL's own divergence. Override compute_loss and call it through super(), write the loop "
        "yourself with map_logits(), or use the stock trainer."
    )
